"""A live worker: "start this case, run N steps, tell me the time". Everything is its client."""

import signal
import sys
from collections.abc import Callable
from typing import Any, Concatenate

from benchbed.analysis.time_split import seconds_with_other_ranks
from benchbed.spec.errors import CaseFailed, too_few_steps
from benchbed.spec.protocol import (
    NEEDS_LAUNCH,
    Block,
    Closing,
    Job,
    MemoryLine,
    Opening,
    TimeSample,
)
from benchbed.subjects import kind_of
from benchbed.supervisor.child import Arguments, Child, Result
from benchbed.worker.scout import Scout
from benchbed.worker.server import Worker
from benchbed.worker.session import Session

BLOCK_SECONDS = 0.05
FIRST_STEPS = 2  # that `settle` takes
_LONGEST_CHECK_S = 0.5


class LiveWorker:
    """The driver's interface to a worker. `call` is for requests that need no bookkeeping."""

    def __init__(
        self,
        child: Child,
        job: Job,
        lacks_device: CaseFailed | None,
        launch: Callable[[], tuple[Child, Job]],
    ) -> None:
        """`launch` gives another worker, for a script that turns out to train elsewhere."""
        self.child, self.case, self._job, self._lacks_device = child, job.case, job, lacks_device
        self._launch = launch
        self.samples_by_rank: dict[int | None, list[TimeSample]] = {}  # the latest
        self.step_s = 0.0  # lately
        self.steps_taken = 0
        self.ends_after: int | None = None  # a script's steps, from an earlier run. Set it at once
        self.cores: int | None = None  # its share while it opens and closes beside others
        self._longest_block = kind_of(job.case).longest_block(job.case)
        self._longest_timed = 1
        self._is_paused = False

    @property
    def is_launched(self) -> bool:
        return self._job.launch is not None

    def call(
        self,
        method: Callable[Concatenate[Any, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        try:
            return self.child.call(method, *arguments, **keywords)
        except CaseFailed as failure:
            if failure.reason != NEEDS_LAUNCH:
                raise
        self.child.end()
        self.child, self._job = self._launch()
        self.prepare()
        return self.child.call(method, *arguments, **keywords)

    @property
    def ended_after(self) -> int | None:
        """The steps that a script has taken, once it has ended."""
        return self.child.script_ended_after

    @property
    def steps_left(self) -> int:
        return self.ends_after - self.steps_taken if self.ends_after else sys.maxsize

    def affordable(self, steps: int, parts: int) -> int:
        """So many steps, or fewer if they would be more than one such part of those left."""
        return max(1, min(steps, self.steps_left // parts))

    def require_more_steps(self) -> None:
        """For work that means nothing if the script has ended during it."""
        if self.ended_after:
            raise too_few_steps(self.ended_after)

    def untimed_pass(self, method: Callable[..., Result], *arguments: Any) -> Result | None:
        """None if a script ends before the pass does."""
        if self.ended_after:
            return None
        found = self.call(method, *arguments)
        return None if self.ended_after else found

    def prepare(self) -> None:
        """Load the subject. An adapter may decline the case, which says more than a missing
        device would."""
        self.call(Worker.prepare, self._job)
        if self._lacks_device:
            raise self._lacks_device

    def open(self) -> Opening:
        """Compile and verify. It comes before any timing."""
        opening = self.build()
        self.settle(opening)
        return opening

    def build(self) -> Opening:
        """The first half of `open`, during which other workers may run."""
        opening = self.call(Session.open, self.cores, self.ends_after)
        self.steps_taken = opening.steps_taken
        return opening

    def settle(self, opening: Opening) -> None:
        """The second half, which times a step, and so needs the others to be paused."""
        self.warm_up(self.affordable(FIRST_STEPS, parts=4))
        steps_s = opening.compiling_steps * self.step_s
        opening.compile_s = max(opening.start_s, opening.compile_s - steps_s)

    def block_steps(self, seconds: float = BLOCK_SECONDS) -> int:
        """The steps that take about this long."""
        if not self.step_s:  # a script has ended before a step could be timed
            return 1
        return max(1, min(self._longest_block, round(seconds / self.step_s)))

    def warm_up(self, steps: int) -> None:
        """An untimed block, which also shows whether the clock covers all the work."""
        step_s = self.untimed_pass(Session.warm_up, steps)
        self.step_s = step_s or self.step_s
        self.steps_taken += steps

    def run(self, steps: int) -> Block:
        """A timed block of exactly so many steps."""
        block = self.run_up_to(steps)
        self.require_more_steps()
        assert block
        return block

    def run_up_to(self, steps: int, lead_in: int = 0) -> Block | None:
        """A timed block. If a script ends, it has fewer steps, or there is none."""
        block = self.call(Session.run, steps, lead_in)
        if block is None:
            return None
        self.steps_taken += lead_in + block.steps
        self._longest_timed = max(self._longest_timed, steps)
        # A hiccup should not shorten the next block by much.
        self.step_s = min(block.seconds / block.steps, 1.5 * self.step_s)
        return block

    def check_waiting(self) -> None:
        """Show again that the clock covers all the work, with a block like the timed ones."""
        self.warm_up(min(self._longest_timed, self.block_steps(_LONGEST_CHECK_S)))

    def close(self) -> Closing:
        """Verify again. No timing counts until this has returned."""
        return self.call(Session.close, self._longest_timed, self.cores)

    def measure_peak(self, precisions: list[str]) -> float | None:
        """In place of `prepare`."""
        if self._lacks_device:
            raise self._lacks_device
        return self.call(Scout.measure_peak, self._job, precisions)

    def profile(self, path: str, steps: int) -> None:
        self.call(Session.profile, path, steps)
        self.require_more_steps()

    def profile_memory(self, path: str, steps: int) -> list[MemoryLine]:
        lines = self.call(Session.profile_memory, path, steps)
        self.require_more_steps()
        return lines

    def sample_time(self, steps: int, waits_for_gpu: bool = True) -> list[TimeSample]:
        """Of several ranks, those of the slowest. There are none if a script ends meanwhile."""
        self.steps_taken += steps
        self.samples_by_rank = {}
        for sample in self.untimed_pass(Session.sample_time, steps, waits_for_gpu) or []:
            self.samples_by_rank.setdefault(sample.rank, []).append(sample)
        return min(self.samples_by_rank.values(), key=seconds_with_other_ranks, default=[])

    def pause(self) -> None:
        """Idle thread pools spin for a while, which would slow a worker that is timed next."""
        self._is_paused = True
        self.child.signal(signal.SIGSTOP)

    def resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self.child.signal(signal.SIGCONT)
