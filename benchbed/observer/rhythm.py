"""Puts the updates of several optimisers, as in a GAN, together into one step."""

from collections import Counter
from collections.abc import Hashable

from benchbed.observer.finder import StepFinder

MOST_UPDATES_A_STEP = 64  # beyond this, the optimiser that ended the steps is no longer in use
_UNEQUAL = "its models are trained on different numbers of batches, which may share their samples"


class Rhythm:
    """A step ends with the update of the optimiser that was the last to appear. Its samples are
    those of the model that is trained first."""

    def __init__(self, finder: StepFinder) -> None:
        self._finder = finder
        self._known: set[Hashable] = set()
        self._last: Hashable = None
        self._updates = Counter[Hashable]()
        self._batches: dict[Hashable, list[int]] = {}
        self._has_new_one_alone = False
        self.is_due = False

    @property
    def has_updated(self) -> bool:
        return bool(self._known)

    def note_batch(self, model: Hashable, rows: int) -> None:
        step = self._finder.steps.current
        if step.samples is None:  # a mark may have ended the last step
            self._batches = {}
        self._batches.setdefault(model, []).append(rows)
        first = next(iter(self._batches.values()))
        step.samples = sum(first)
        step.batches = len(first)

    def note_update(self, updater: Hashable) -> None:
        self._updates[updater] += 1
        is_new = updater not in self._known
        self._has_new_one_alone = is_new and self._updates.total() == 1
        if is_new or self._updates[updater] > MOST_UPDATES_A_STEP:
            self._known.add(updater)
            self._last = updater
        self.is_due |= updater == self._last

    def end_step(self) -> None:
        is_settled = self._finder.steps.count > 2
        if is_settled and len({len(batches) for batches in self._batches.values()}) > 1:
            self._finder.give_up_counting(_UNEQUAL)
        self.is_due = False
        self._updates.clear()
        self._finder.steps.end(self._finder, self._has_new_one_alone)
