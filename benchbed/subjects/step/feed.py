"""A user's batches, pass after pass."""

from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any

from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed

_NOTHING = object()


class Feed:
    def __init__(self, batches: Iterable[Any]) -> None:
        _require_iterable(batches)
        self._batches = batches
        self.can_restart = not isinstance(batches, Iterator)
        self.waited_s = 0.0
        self._stated_length = _length_of(batches)
        self._seen_length: int | None = None
        self.restart()

    def restart(self) -> None:
        """Make the next batch the first of a new pass."""
        self._pass: Iterator[Any] | None = None
        self._next: Any = _NOTHING
        self.position = 0  # the batches taken so far in this pass

    @property
    def pass_steps(self) -> int | None:
        """The batches in one pass. Until a pass has ended, `len` is believed while it holds."""
        if self._seen_length:
            return self._seen_length
        if self._stated_length and self.position <= self._stated_length:
            return self._stated_length
        return None

    def take(self) -> Any:
        if self.at_end():
            self._begin_next_pass()
        batch, self._next = self._next, _NOTHING
        self.position += 1
        return batch

    def at_end(self) -> bool:
        """Whether the pass is over. It fetches the next batch to find out."""
        if self._next is not _NOTHING:
            return False
        began = perf_counter()
        if self._pass is None:
            self._pass = iter(self._batches)
        self._next = next(self._pass, _NOTHING)
        self.waited_s += perf_counter() - began
        if self._next is not _NOTHING:
            return False
        self._seen_length = self.position or self._seen_length
        return True

    def _begin_next_pass(self) -> None:
        self.restart()
        if not self.at_end():
            return
        if self.can_restart:
            reason = "batches is empty: is the batch size larger than the data?"
            raise CaseFailed(Status.UNSUPPORTED, reason)
        reason = "batches has run out, and an iterator cannot be started again"
        raise CaseFailed(Status.CRASHED, reason)


def _require_iterable(batches: Any) -> None:
    # `iter` is not tried, since that would start a loader's processes.
    if isinstance(batches, Iterable) or hasattr(batches, "__getitem__"):
        return
    reason = f"batches is {type(batches).__name__}, not an iterable such as a list or a DataLoader"
    if callable(batches):
        name = getattr(batches, "__name__", "")
        call = f"{name if name.isidentifier() else 'function'}()"
        reason = (
            f"batches is a function, not an iterable. Give `batches={call}` if it never ends. "
            f"Otherwise give `batches=list({call})`, or an object whose `__iter__` calls it"
        )
    raise CaseFailed(Status.CRASHED, reason)


def _length_of(batches: Any) -> int | None:
    try:
        return len(batches)
    except (TypeError, NotImplementedError):
        return None
