"""Puts a difference into words, with its likely cause where the pattern shows one."""

import math

from benchbed.spec.text import listed
from benchbed.spec.training import NOT_FINITE, Start, Trace
from benchbed.subjects.equivalence import tensors
from benchbed.subjects.equivalence.tensors import Excess

_NOUNS = {"gradients": "the gradient of", "updates": "the update of", "outputs": "output"}
_OTHER_SPREAD, _STANDARD_ERRORS = 1.5, 6
_LEAST_NUMBERS_FOR_SPREAD, _LARGEST_RANDOM_START = 4, 2.0
_SAME_CONSTANT = 0.01  # it may be stored in 16 bits
_SAME_LOSS = 3e-7  # at a random start, the loss hardly depends on the forward pass


def describe_excess(leader: Trace, candidate: Trace, found: list[Excess]) -> str:
    first = found[0]
    sentence = (
        f"At step {first.step}, {_NOUNS[first.part]} {first.name} differs by "
        f"{percent(first.error)}, where rounding explains {percent(first.limit)}."
    )
    return " ".join(filter(None, [sentence, _cause(leader, candidate, found)]))


def _cause(leader: Trace, candidate: Trace, found: list[Excess]) -> str | None:
    first, noun = found[0], found[0].part.removesuffix("s")
    index = first.step - leader.first_step
    sentences = []
    mine = tensors.readings(candidate, index, first.part)
    if first.part == "updates" and candidate.used_leaders_gradients:
        sentences.append("The gradients agree and the updates do not, so look at the optimiser.")
    if not any(reading.norm for reading in mine.values()):
        sentences.append(f"Every {noun} is zero.")
    elif factor := tensors.common_scale(leader, candidate, first.part, first.step):
        sentences.append(f"Every {noun} {_times(factor)}.")
    if first.part == "updates":
        sentences.append(changed_settings(leader, candidate, first.name) or "")
    elif not sentences:
        sentences.append(
            changed_dropout(leader, candidate) or _gradient_hint(leader, candidate, first)
        )
    return " ".join(filter(None, sentences))


def _times(factor: float) -> str:
    if math.isclose(factor, -1, rel_tol=0.02):
        return "has the opposite sign"
    reversed_too = ", with the opposite sign" if factor < 0 else ""
    return f"is {abs(factor):.3g} times as large{reversed_too}"


def _gradient_hint(leader: Trace, candidate: Trace, first: Excess) -> str:
    if first.part != "gradients":
        return ""
    index = first.step - leader.first_step
    mine, theirs = candidate.losses[index], leader.losses[index]
    if not math.isclose(mine, theirs, rel_tol=_SAME_LOSS):
        return (
            f"The loss differs too ({mine:.7g} against {theirs:.7g}), so look at the data and the "
            "forward pass."
        )
    return "The loss agrees, so look at how the gradients are cleared, clipped or scaled."


def changed_settings(leader: Trace, candidate: Trace, name: str) -> str | None:
    theirs, mine = leader.settings.get(name, {}), candidate.settings.get(name, {})
    changes = [
        f"{setting} is {mine[setting]} against {theirs[setting]}"
        for setting in theirs
        if mine.get(setting, theirs[setting]) != theirs[setting]
    ]
    return f"For {name}, {' and '.join(changes)}." if changes else None


def same_optimizer_changed(leader: Trace, candidate: Trace) -> str | None:
    """A hyperparameter may be too small to show in the first updates."""
    for name, theirs in leader.settings.items():
        is_same_class = candidate.settings.get(name, {}).get("optimiser") == theirs["optimiser"]
        if is_same_class and (sentence := changed_settings(leader, candidate, name)):
            return f"At step {leader.first_step}, the optimiser's settings differ. {sentence}"
    return None


def changed_dropout(leader: Trace, candidate: Trace) -> str | None:
    def words(trace: Trace) -> str:
        return " and ".join(trace.dropouts) or "off"

    if leader.dropouts == candidate.dropouts:
        return None
    return f"Dropout is {words(candidate)}, and in the baseline it is {words(leader)}."


def other_trained_tensors(leader: Trace, candidate: Trace) -> str | None:
    theirs, mine = tensors.trained_tensors(leader), tensors.trained_tensors(candidate)
    # An update can be too small to change a weight, so a tensor with gradients counts as trained.
    theirs_at_all = theirs | {name for step in leader.steps for name in step.gradients}
    mine_at_all = mine | {name for step in candidate.steps for name in step.gradients}
    stopped = [name for name in leader.weights if name in theirs and name not in mine_at_all]
    started = [name for name in leader.weights if name in mine and name not in theirs_at_all]
    for names, one, several in (
        (stopped, "no longer trains", "no longer train"),
        (started, "trains, and does not in the baseline", "train, and do not in the baseline"),
    ):
        if len(names) == 1:
            return f"From step {leader.first_step} on, {names[0]} {one}."
        if names:
            count = f"these {len(names)} tensors {several}"
            return f"From step {leader.first_step} on, {count}: {listed(names)}."
    return None


def other_initialisation(leader: Trace, candidate: Trace) -> str | None:
    """Two random starts are alike if their means and spreads agree, as far as chance allows."""
    if candidate.start != Start.COPIED:
        return None
    for name, mine in candidate.weights.items():
        theirs, count = leader.weights[name], math.prod(mine.shape)
        if mine.is_state or not count:
            continue
        narrow, wide = sorted([mine.deviation, theirs.deviation])
        chance = _STANDARD_ERRORS / math.sqrt(count)
        if count < _LEAST_NUMBERS_FOR_SPREAD:
            differs = abs(mine.mean - theirs.mean) > _LARGEST_RANDOM_START
        else:
            differs = wide > narrow * max(_OTHER_SPREAD, math.exp(chance))
            tolerance = (0.5 + chance) * wide + _SAME_CONSTANT * abs(theirs.mean)
            differs |= abs(mine.mean - theirs.mean) > tolerance
        if differs:
            return (
                f"It is initialised differently: {name} starts at {mine.mean:.3g} ± "
                f"{mine.deviation:.3g}, against {theirs.mean:.3g} ± {theirs.deviation:.3g}."
            )
    return None


def other_model(leader: Trace, candidate: Trace) -> str | None:
    mine, theirs = (
        sum(math.prod(info.shape) for info in trace.weights.values() if info.is_trainable)
        for trace in (candidate, leader)
    )
    if mine == theirs or not (mine and theirs):
        return None
    return f"It is another model, with {mine:,} trainable parameters against {theirs:,}."


def percent(share: float) -> str:
    if share >= NOT_FINITE**0.5:
        return "an infinite amount"
    return f"{100 * share:,.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"
