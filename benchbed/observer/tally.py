"""Counts the samples, tokens and passes in a script's blocks of steps."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from benchbed.observer.counting import Counting, find_rule, token_shape
from benchbed.observer.finder import StepFinder
from benchbed.observer.seen import Call, SeenStep


class Tally:
    """`steps` are some of the first ones. `batch_size` is what the script was told, if anything.

    `whole` is given the name and the value of a count that the script states, and makes it an int.
    """

    def __init__(
        self,
        steps: Sequence[SeenStep],
        batch_size: int | None,
        leader: StepFinder,
        whole: Callable[[str, Any], int],
    ) -> None:
        self._whole = whole
        self._leader = leader
        self.rule: Counting | None = None
        self.uncounted: tuple[str, str] | None = None  # the reason, and the shapes of the inputs
        self.is_assumed = False
        self._told = batch_size
        self._layout = str([tuple(i.shape) for c in steps[-1].calls for i in c.inputs.values()])
        self._is_stated = any(step.samples is not None for step in steps)
        found = find_rule(steps, batch_size)
        if leader.why_uncounted:
            self._give_up(leader.why_uncounted)
        elif isinstance(found, Counting):
            self.rule = found
        elif not self._is_stated:
            # As for a Step, batch_size is believed where there are no shapes to contradict it.
            is_blind = not any(step.calls or step.fetches for step in steps)
            self.is_assumed = bool(batch_size and is_blind)
            if not self.is_assumed:
                self._give_up(found)
        # The mask does not reach the watched model, so the padding cannot be left out.
        self._hides_mask = any(fetch.has_mask for step in steps for fetch in step.fetches)

    def _give_up(self, reason: str) -> None:
        self.uncounted = self.uncounted or (reason, self._layout)

    def can_count(self, step: SeenStep) -> bool:
        if self._is_stated or not self.rule:
            return step.samples is not None
        return bool(self.rule.batches(step))

    def samples(self, steps: Sequence[SeenStep], least: int = 1) -> int:
        """Where they are unknown, it gives a stand-in."""
        if self._leader.why_uncounted:
            self._give_up(self._leader.why_uncounted)
            return len(steps) * (self._told or 1)
        total = 0.0
        for step in steps:
            if step.samples is not None:
                total += self._whole("samples", step.samples)
            elif self._is_stated:
                self._give_up("some steps state their samples, and others do not")
            elif self.rule:
                batches = self.rule.batches(step)
                if self.rule.place and not batches:
                    self._give_up("a later step did not train the model of the first steps")
                total += sum(batches)
            else:
                total += self._told or 1
        return max(least, round(total))

    def tokens(self, steps: Sequence[SeenStep]) -> Any:
        """An int, None, or a tensor, since reading a mask would wait for its device."""
        if any(step.tokens is not None for step in steps):
            stated = [step.tokens for step in steps if step.tokens is not None]
            return sum(self._whole("tokens", one) for one in stated)
        if not (self.rule and self.rule.place) or self.uncounted:
            return None
        total = 0
        for step in steps:
            for call in self.rule.place.calls(step):
                count = self._tokens_in(call)
                if count is None:
                    return None
                total = total + count
        return total

    def _tokens_in(self, call: Call) -> Any:
        shape = token_shape(call)
        if shape is None or (call.mask is None and self._hides_mask):
            return None
        positions = math.prod(shape)
        if call.mask is None or sorted(call.mask.shape) != sorted(shape):
            return None if self._hides_mask else positions
        marked = call.mask.count_nonzero()
        if call.mask_marks_padding:
            return positions - marked
        if call.mask.is_floating_point():  # it may be one that is added to the scores
            return marked.where(call.mask.min() >= 0, positions - marked)
        return marked

    def usual_step(self, steps: Sequence[SeenStep]) -> list[int]:
        """The samples in each batch of a full step. It is empty if they cannot be counted."""
        step = max(steps, key=lambda step: self.samples([step]))
        if self.uncounted:
            return []
        if self.rule and not self._is_stated:
            return [round(size) for size in self.rule.batches(step)]
        count = step.batches or 1
        return [round(self.samples([step]) / count)] * count

    def describe(self, steps: Sequence[SeenStep]) -> str:
        """What one step is, such as "4 batches of 16 × 512 tokens"."""
        sizes = self.usual_step(steps)
        if not sizes:
            return "of unknown size"
        count, size = len(sizes), max(sizes)
        batch = f"{size:,} sample{'' if size == 1 else 's'}"
        place = self.rule.place if self.rule and not self._is_stated else None
        calls = [call for step in steps for call in place.calls(step)] if place else []
        shapes = [shape for call in calls if (shape := token_shape(call))]
        if place and shapes and self.tokens(steps) is not None:
            lengths = {shape[1 - place.axis] for shape in shapes}
            length = f"{'up to ' if len(lengths) > 1 else ''}{max(lengths):,}"
            batch = f"{size:,} × {length} tokens"
            if any(call.mask is not None for call in calls):
                batch += ", less padding"
            elif any(call.has_padding_token for call in calls):
                batch += ", padding included"
        elif steps[-1].tokens is not None:
            batch += f" ({self.tokens(steps[-1:]):,} tokens)"
        if len(set(sizes)) > 1:
            batch = f"up to {batch} ({sum(sizes):,} samples in all)"
        if place and self.rule and self.rule.is_assumed:
            batch += ", taking the first axis for the samples"
        return f"{count} batch{'' if count == 1 else 'es'} of {batch}"


class Passes:
    """Finds how many steps a pass over the script's loader takes."""

    def __init__(self) -> None:
        self.has_loader = False
        self.data_sets = 0  # that were trained on
        self._steps = 0
        self._last_start: int | None = None
        self._seen: int | None = None
        self._stated_batches: int | None = None
        self._fetches_a_step: list[int] = []

    def add(self, steps: Sequence[SeenStep]) -> None:
        for step in steps:
            self._steps += 1
            if not step.fetches:
                continue
            first = step.fetches[-1]
            self.data_sets += any(fetch.has_new_data for fetch in step.fetches)
            if len(self._fetches_a_step) < 9:
                self._fetches_a_step.append(sum(f.loader == first.loader for f in step.fetches))
                self._stated_batches = first.batches_a_pass
            self.has_loader = self._steps > 1 or self.has_loader
            if any(fetch.starts_pass and fetch.loader == first.loader for fetch in step.fetches):
                if self._last_start is not None:
                    self._seen = self._steps - self._last_start
                self._last_start = self._steps

    @property
    def steps(self) -> int | None:
        """Until a pass has ended, the loader's `len` is believed."""
        if self._seen or not (self.has_loader and self._stated_batches):
            return self._seen
        return math.ceil(self._stated_batches / statistics.median_low(self._fetches_a_step))
