"""Counts the updates that gradient scalers skip."""

from collections import deque
from functools import cache
from typing import Any

from torch import Tensor

from benchbed.observer.events import subscribe
from benchbed.observer.torch import events, private

_UPDATES_KEPT = 2000


class SkippedUpdates:
    """Keeps each update's overflow flag where it is, so that no step waits for the device."""

    def __init__(self) -> None:
        self._flags: deque[list[Tensor]] = deque(maxlen=_UPDATES_KEPT)
        self.subscriptions = subscribe({events.scaler_step.after: self._note_step})

    def _note_step(self, _: Any, scaler: Any, optimizer: Any, *others: Any, **named: Any) -> None:
        if scaler.is_enabled():
            self._flags.append(private.overflow_flags(scaler, optimizer))

    def take_counts(self) -> tuple[int, int]:
        """The updates since the last call, and how many of them were skipped."""
        counts = len(self._flags), sum(any(map(bool, flags)) for flags in self._flags)
        self._flags.clear()
        return counts


@cache
def skipped_updates() -> SkippedUpdates:
    return SkippedUpdates()
