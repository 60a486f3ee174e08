"""Counts the samples and tokens in a user's steps, or finds the reason why that cannot be done."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from benchbed.observer.seen import Call
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.record import Uncounted
from benchbed.subjects.step import shapes
from benchbed.subjects.step.shapes import Place


class StatedCount:
    """The `samples` or `tokens` of a Step: a number, or a function of the batch."""

    def __init__(self, name: str, given: Any, has_batches: bool) -> None:
        self._name = name
        self._least = 1 if name == "samples" else 0
        self.function: Callable[[Any], Any] | None = given if callable(given) else None
        if self.function and not has_batches:
            reason = f"{name} is a function of the batch, but the Step has no batches. "
            raise CaseFailed(Status.CRASHED, f"{reason}Give {name} as a number")
        self._each_step = 0 if self.function else self._checked(given)

    def total(self, steps: int, batches: list[Any]) -> int:
        if self.function is None:
            return steps * self._each_step
        return sum(self._checked(self.function(batch)) for batch in batches)

    def _checked(self, value: Any) -> int:
        verb = "gives" if self.function else "is"
        return checked_count(f"the Step's {self._name}", value, self._least, verb)


def checked_count(name: str, value: Any, least: int, verb: str = "is") -> int:
    try:
        is_count = not isinstance(value, str | bool) and int(value) == value
    except (TypeError, ValueError, OverflowError, RuntimeError):
        is_count = False
    if is_count and least <= int(value) < 2**40:
        return int(value)
    raise CaseFailed(
        Status.CRASHED,
        f"{name} {verb} {repr(value)[:60]}, but {name.split()[-1]} must be a whole number of at "
        f"least {least}",
    )


class InferredSamples:
    """Counts samples from the batches' shapes, for a Step that does not state them.

    `batch_size` is None if the subject declares none. The first batch settles which size is read.
    Reading that one size is then all the work that a timed step does here.
    """

    def __init__(self, batch_size: int | None, has_batches: bool) -> None:
        self.batch_size = batch_size
        self.first_batch: int | None = batch_size  # what it seems to hold, even if in doubt
        self._has_seen_batch = not has_batches
        self._place: Place | None = None
        self._shapes = ""
        self._reason: str | None = None  # why no count can be given
        self._doubt: str | None = None  # the same, unless the model's inputs bear the count out
        self._short_batch: int | None = None
        self._is_square = False  # its first two axes both have the batch size
        if not has_batches and batch_size is None:
            self._reason = "the subject has no batch_size and no batches"

    def count(self, batch: Any, starts_pass: bool) -> int:
        """The samples in this batch. Where they are unknown, it gives a stand-in."""
        if not self._has_seen_batch:
            self._read_first_batch(batch)
        expected = self.batch_size or 1
        if self._place is None or self._reason:
            return expected
        try:
            found = int(self._place.read(batch))
        except (LookupError, AttributeError, TypeError):
            self._reason = "its batches are not all laid out alike"
            return expected

        if self._short_batch is not None and not starts_pass:
            self._reason = self._other_size(self._short_batch)
        if not 0 < found <= expected:
            self._reason = self._other_size(found)
            return expected
        if found < expected and self._is_square:
            self._reason = f"either axis of a batch of shapes {self._shapes} could hold its samples"
        self._short_batch = found if found < expected else None
        return found

    def _other_size(self, found: int) -> str:
        return f"some batches seem to hold {found:,} samples, and others {self.batch_size:,}"

    def _read_first_batch(self, batch: Any) -> None:
        self._has_seen_batch = True
        self._shapes = shapes.describe(batch)
        sizes, shared = shapes.sizes_in(batch), shapes.shared_first_axis(batch)
        if self.batch_size is None:
            if shared is None or shapes.shares_second_axis(batch):
                self._reason = "the subject has no batch_size to compare its batches with"
                return
            self.batch_size = self.first_batch = shared
        if not sizes:
            return  # a batch such as an index has no shapes, so it is as if there were no batches

        matches: dict[str, Place] = {}
        for place, size in sizes.items():
            if size == self.batch_size:
                matches.setdefault(place.size, place)
        has_both_axes = "first axis" in matches and "second axis" in matches
        self._is_square = has_both_axes and shapes.shares_second_axis(batch)
        self._place = matches.get("first axis") or matches.get("length")
        if self._place is None and "second axis" in matches:
            self._place = matches["second axis"]
            self._doubt = f"a batch of shapes {self._shapes} is time-major, or holds micro-batches"
        elif self._place is None:
            self.first_batch = shared
            found = self._shapes or f"length {next(iter(sizes.values()))}"
            self._reason = f"batch_size is {self.batch_size:,}, but a batch has shapes {found}"
        elif self._place.size == "first axis" and shapes.could_be_micro_batches(batch):
            self._doubt = f"a batch of shapes {self._shapes} may hold several micro-batches"

    def judge(self, calls: list[Call], samples: int) -> Uncounted | None:
        """None if the count stands. `calls` are the model's calls in one step of `samples`."""
        reason = self._reason
        received = self._received(calls)
        if not reason and not received:
            reason = self._doubt
        elif not reason and samples not in received:
            inputs = shapes.describe(list(calls[0].inputs.values()))
            times = sum(call.model == calls[0].model for call in calls)
            reason = (
                f"a step should hold {samples:,} samples, but the model is called "
                f"{'once' if times == 1 else f'{times} times'} with shapes {inputs}"
            )
        if not reason:
            return None
        # With batches, the model's inputs vary with the step that happened to be watched.
        model_inputs = len(calls) if self._shapes else sorted(set(received))
        return Uncounted(reason, f"{self._shapes} {model_inputs}")

    def is_assumed(self, calls: list[Call]) -> bool:
        """Whether the count is only `batch_size`, with no shapes to confirm it."""
        return self._place is None and not self._reason and not self._received(calls)

    def _received(self, calls: list[Call]) -> list[int]:
        """For each model and each size in its inputs, the sum of that size over the calls."""
        may_be_time_major = self._place is None or self._place.size == "second axis"
        totals: Counter[tuple[int, str, int]] = Counter()
        for call in calls:
            for name, given in call.inputs.items():
                for axis in given.sample_axes if may_be_time_major else given.sample_axes[:1]:
                    totals[call.model, name, axis] += given.shape[axis]
        return list(totals.values())
