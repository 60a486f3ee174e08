"""Works out from a script's first steps which size in a model's inputs is its samples."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from benchbed.observer.seen import Call, SeenStep


class Place(NamedTuple):
    """An axis of one input of one model."""

    model: int
    input: str
    axis: int

    def sizes(self, step: SeenStep) -> list[int]:
        """Its size in each call that the step trained on."""
        shapes = [call.inputs[self.input].shape for call in self.calls(step)]
        return [shape[self.axis] for shape in shapes]

    def calls(self, step: SeenStep) -> list[Call]:
        found = []
        for call in step.calls:
            is_trained = call.model == self.model and call.backward_pass is not None
            given = call.inputs.get(self.input)
            if is_trained and given and len(given.shape) > self.axis:
                found.append(call)
        return found


class Counting(NamedTuple):
    place: Place | None  # None if only the loader shows the samples
    uses: int = 1  # how often the model sees each sample, as a siamese network does twice
    is_assumed: bool = False  # nothing shows that a sequence's first axis holds the samples

    def batches(self, step: SeenStep) -> list[float]:
        """The samples in each of the step's batches."""
        if self.place is None:
            return [fetch.rows or 0 for fetch in step.fetches]
        sizes = self.place.sizes(step)
        if self.uses > 1:
            count = max(1, len(sizes) // self.uses)
            return [sum(sizes) / self.uses / count] * count if sizes else []
        return list(sizes)


def find_rule(steps: Sequence[SeenStep], batch_size: int | None) -> Counting | str:
    """The rule, or why there is none. `batch_size` is what the script was told, if anything."""
    places = _places(steps)
    loaded = [[fetch.rows or 0 for fetch in step.fetches] for step in steps]
    # A loader that gives one item at a time may be giving ready-made batches.
    has_loader = max((rows for step in loaded for rows in step), default=0) > 1
    if has_loader and places:
        return _by_loader(steps, places, loaded)
    if has_loader and all(fetch.is_exact for step in steps for fetch in step.fetches):
        return Counting(None)
    if not places:
        return "no call of a model was seen"
    for step in steps:
        if len(set(Counter(step.updates).values())) > 1:
            return "its optimisers take different numbers of steps, and it has no DataLoader"
    return (batch_size and _by_batch_size(steps, places, batch_size)) or _by_layout(steps, places)


def _places(steps: Sequence[SeenStep]) -> list[Place]:
    """Those that occur in every step, in the order of the calls. Data comes before what another
    model has computed."""
    is_computed: dict[Place, bool] = {}
    for step in steps:
        for call in step.calls:
            for name, given in call.inputs.items():
                for axis in given.sample_axes:
                    is_computed.setdefault(Place(call.model, name, axis), given.is_computed)
    places = [place for place in is_computed if all(place.calls(step) for step in steps)]
    return sorted(places, key=is_computed.__getitem__)


def _by_loader(
    steps: Sequence[SeenStep], places: list[Place], loaded: list[list[int]]
) -> Counting | str:
    """The model's inputs give the count, since a loader may run a batch ahead of the training."""
    batch_rows = {rows for step in loaded for rows in step}
    largest, total = max(batch_rows), sum(map(sum, loaded))
    found: list[tuple[bool, int, bool, Place]] = []
    sees_every_batch = False
    for place in places:
        sizes = [place.sizes(step) for step in steps]
        every_size = [size for step in sizes for size in step]
        matches = _is_most([size in batch_rows for size in every_size])
        is_related = [size and not (size % largest and largest % size) for size in every_size]
        ratios = Counter(
            sum(mine) / sum(rows) for mine, rows in zip(sizes, loaded, strict=True) if sum(rows)
        )
        ratio, votes = ratios.most_common(1)[0]
        is_multiple = ratio.is_integer() and ratio >= 1 and votes > len(steps) / 2
        is_unconfirmed = not _is_confirmed(place, steps)
        if (matches or _is_most(is_related)) and abs(sum(every_size) - total) <= largest:
            found.append((not matches, 1, is_unconfirmed, place))
        elif is_multiple and (matches or place.axis == 0):
            found.append((not matches, int(ratio), is_unconfirmed, place))
        # As in a GAN whose critic takes several batches a step, the calls need be no multiple.
        sees_every_batch |= set(every_size) <= batch_rows and sum(every_size) >= total
    is_exact = all(fetch.is_exact for step in steps for fetch in step.fetches)
    if not found and sees_every_batch and is_exact:
        return Counting(None)
    if not found:
        return (
            f"its loader gives batches of {largest:,} samples, but a step calls a model "
            f"{_describe_calls(places[0], steps[-1])}"
        )
    _, uses, _, place = min(found, key=lambda option: option[:3])
    return Counting(place, uses)


def _by_batch_size(
    steps: Sequence[SeenStep], places: list[Place], batch_size: int
) -> Counting | None:
    found = []
    for place in places:
        sizes = [place.sizes(step) for step in steps]
        is_whole = _is_most([sum(step) == batch_size for step in sizes])
        is_accumulated = _is_most([size == batch_size for step in sizes for size in step])
        if is_whole or (is_accumulated and _has_new_data_in_each_call(place, steps)):
            is_unconfirmed = not _is_confirmed(place, steps)
            found.append((_total(place, steps), is_unconfirmed, place))
    return Counting(min(found, key=lambda option: option[:2])[2]) if found else None


def _by_layout(steps: Sequence[SeenStep], places: list[Place]) -> Counting | str:
    """With nothing to compare with, each model's first input is read as torch's layers read it."""
    by_model: dict[int, list[Place]] = defaultdict(list)
    for place in places:
        if _has_new_data_in_each_call(place, steps):
            by_model[place.model].append(place)
    rules = []
    for own_places in by_model.values():
        place, inner = own_places[0], _inner_batch_size(own_places[0], steps)
        on_second_axis = place._replace(axis=1)
        first_call = place.calls(steps[0])[0]
        shape = first_call.inputs[place.input].shape
        if on_second_axis in own_places and shape[0] != inner == shape[1]:
            rules.append(Counting(on_second_axis))
        else:
            rules.append(
                Counting(place, is_assumed=on_second_axis in own_places and shape[0] != inner)
            )
    if not rules:
        calls = _describe_calls(places[0], steps[-1])
        return f"a step calls the model {calls}, and the calls may share their samples"

    # Layers that the script calls one by one each count as a model, and most must agree.
    rules.sort(key=lambda rule: rule.is_assumed)
    sizes = [rule.batches(steps[0])[0] for rule in rules]
    size, votes = Counter(sizes).most_common(1)[0]
    if votes <= len(rules) / 2:
        return f"its models are given batches of different sizes ({sizes[0]:,} and {sizes[-1]:,})"
    agreeing = [rule for rule, own in zip(rules, sizes, strict=True) if own == size]
    return min(agreeing, key=lambda rule: sum(rule.batches(steps[0])))


def _has_new_data_in_each_call(place: Place, steps: Sequence[SeenStep]) -> bool:
    """Accumulation gives each call a backward pass of its own, from the same weights."""
    for step in steps:
        calls = place.calls(step)
        if len({call.backward_pass for call in calls}) < len(calls):
            return False
        if len({(call.weights_version, call.updates_before) for call in calls}) > 1:
            return False
    return True


def _inner_batch_size(place: Place, steps: Sequence[SeenStep]) -> int | None:
    return place.calls(steps[0])[0].inner_batch_size


def _is_confirmed(place: Place, steps: Sequence[SeenStep]) -> bool:
    """Whether a layer inside the model saw a batch of this size."""
    return place.sizes(steps[0])[0] == _inner_batch_size(place, steps)


def _total(place: Place, steps: Sequence[SeenStep]) -> int:
    return sum(sum(place.sizes(step)) for step in steps)


def _is_most(votes: Sequence[object]) -> bool:
    return sum(map(bool, votes)) >= len(votes) / 2


def _describe_calls(place: Place, step: SeenStep) -> str:
    calls = place.calls(step)
    times = "once" if len(calls) == 1 else f"{len(calls)} times"
    return f"{times} with shape {tuple(calls[0].inputs[place.input].shape)}"


def token_shape(call: Call) -> tuple[int, ...] | None:
    """The shape of the call's token ids, if it is given any."""
    if not call.has_embedding:
        return None
    inputs = [call.inputs["input_ids"]] if "input_ids" in call.inputs else call.inputs.values()
    first = next((given for given in inputs if len(given.shape) > 1), None)
    return tuple(first.shape) if first and first.is_integer and len(first.shape) == 2 else None
