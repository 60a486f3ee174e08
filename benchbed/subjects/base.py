"""What the worker needs of a subject: check before, run N steps and wait, check after."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from benchbed.backends.toolkit import Toolkit
from benchbed.probes import heap
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.levers import Offers
from benchbed.spec.memory import MemoryPeak
from benchbed.spec.protocol import (
    Closing,
    Diagnosis,
    Job,
    Observation,
    Opening,
    Phase,
    Score,
)
from benchbed.spec.ranks import RankFacts
from benchbed.spec.training import Replay, Symptoms, Trace
from benchbed.stats.losses import LossCurve
from benchbed.subjects.failures import circumstances


@dataclass
class Done:
    """What a block of steps gave."""

    losses: NDArray
    samples: int
    ends_epoch: bool = False
    input_wait_s: float | None = None
    evaluation_s: float = 0.0
    tokens: int | None = None
    first_step: int | None = None
    pass_steps: int | None = None
    seconds: float | None = None  # where the subject stops the clock for benchbed's own work
    is_timed: bool = True  # false if a script ended, and the time of its last steps is not known


Work = Callable[[], Done]


def timed(work: Work) -> tuple[float, Done]:
    """Time a block of steps, until the device has finished them."""
    began = perf_counter()
    done = work()
    seconds = perf_counter() - began
    return done.seconds or seconds, done


class Phases:
    """Reports the current phase to the driver, so that compiling gets a longer timeout."""

    def __init__(
        self, announce: Callable[[Phase, bool], None], report: Callable[[str, bool], None]
    ) -> None:
        """`announce` is also told whether the other workers must be paused until its next call.
        `report` is given a sentence on a slow start, and whether waiting on is of no use."""
        self.report = report
        self._announce = announce
        self._current: Phase = "running"
        self.capped = False  # under a memory limit, what a check used must be given back
        self.runs_alone = False  # whether the other workers are paused while it takes steps

    @contextmanager
    def __call__(self, phase: Phase, alone: bool = False) -> Iterator[None]:
        outer, self._current = self._current, phase
        self._announce(phase, alone or (self.runs_alone and phase == "running"))
        try:
            yield
            if phase == "checking" and self.capped:
                heap.release_freed_memory()
        finally:
            self._current = outer
            self._announce(outer, False)


class Subject(ABC):
    """Every method raises CaseFailed where the case cannot count."""

    toolkit: Toolkit  # reads the device's memory and runs the profiler, once the subject is open

    def __init__(self, job: Job, phase: Phases) -> None:
        self.job, self.case, self.phase = job, job.case, phase
        self.steps = 0  # taken so far
        self.losses = LossCurve()
        self.ends_after: int | None = None  # the steps that an earlier run of a script has taken
        circumstances.on_gpu = self.case.on_gpu
        circumstances.limit = job.memory_limit
        circumstances.steps = lambda: (self.current_step() or self.steps + 1) - 1
        circumstances.bytes_before_model = heap.rss()

    @property
    def ended_after(self) -> int | None:
        """The steps that a script has taken, once it has ended."""
        return None

    @abstractmethod
    def open(self) -> Opening:
        """Build and compile, and check the first steps."""

    @abstractmethod
    def block(self, steps: int, counted: bool) -> Work:
        """Prepare the next steps, off the clock. The result takes them, and waits for them.

        Only `counted` blocks belong to the epochs, and stop short at the end of one.
        """

    @abstractmethod
    def unfinished_work(self, block_seconds: float) -> str | None:
        """Straight after a block, give the evidence that the clock stopped too soon, or None."""

    @abstractmethod
    def close(self, steps: int) -> Closing:
        """Check again, after timed blocks of up to this many steps."""

    @abstractmethod
    def diagnose(self, epochs: int, ends_after: int | None) -> Diagnosis:
        """In place of `open`: build, then check every step of these epochs."""

    @abstractmethod
    def allocation_pass_steps(self) -> int:
        """The steps whose allocations are counted. Two runs of a case get the same number."""

    def begin_timing(self) -> None:  # noqa: B027
        """Called before the first timed block."""

    def end_timing(self) -> None:  # noqa: B027
        """Called after the last timed block."""

    def current_step(self) -> int | None:
        """The step that a user's code is taking, in the middle of a block."""
        return None

    def device_bytes(self) -> int | None:
        memory = self.toolkit.memory()
        return (memory.reserved or memory.peak) if memory else None

    def observe(self) -> Observation:
        """From untimed steps: the FLOPs of one, and where it stalls a GPU for the host."""
        return Observation()

    def find_symptoms(self) -> Symptoms | None:
        """From untimed steps: the signs of bugs that raise no error."""
        return None

    def trace_peak(self, most_steps: int, seconds: float) -> MemoryPeak | None:
        """From untimed steps: what is alive at the peak. None if the steps cannot be traced."""
        return None

    @abstractmethod
    def lasting_bytes(self) -> dict[str, int]:
        """The memory that outlives a step, by role."""

    def rank_facts(self) -> RankFacts | None:
        """For one of several ranks."""
        return None

    def offer_levers(self, names: list[str]) -> Offers:
        return Offers()

    def record_training(self, replay: Replay) -> Trace:
        """In place of `open`, for a user's code: build, and record the first steps."""
        raise NotImplementedError

    def evaluate(self) -> Score | None:
        """The score on held-out rows, where there are any."""
        return None

    def snapshot(self) -> bytes | None:
        """What has been learnt, as an npz file."""
        return None

    def run(self, steps: int, counted: bool = False) -> tuple[float, Done]:
        """Take a block of steps. Gives its seconds too."""
        seconds, done = timed(self.block(steps, counted))
        self.accept(done)
        self.losses.add(done.losses.tolist())
        return seconds, done

    def accept(self, done: Done) -> None:
        """Check a block, once the clock has stopped."""
        self.require_finite(done.losses)

    def require_finite(self, losses: NDArray) -> None:
        """Refuse the case if a loss of the steps just taken is not finite."""
        if not (finite := np.isfinite(losses)).all():
            step = self.steps - len(losses) + int(finite.argmin()) + 1
            raise CaseFailed(Status.DIVERGED, f"the loss is {losses[~finite][0]} at step {step}")
