"""A live worker: "start this case, run N steps, tell me the time". Everything is its client."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from benchbed.spec import Case
from benchbed.spec.record import Allocations, Check, Usage
from benchbed.sweep.processes import Child
from benchbed.worker.protocol import Block, Diagnosis, Opening, Origin, Score

BLOCK_SECONDS = 0.05
_FIRST_STEPS = 3


class LiveWorker:
    """The typed face of `worker.session.Session`."""

    def __init__(self, child: Child, case: Case, adapter: str) -> None:
        self.child, self.case, self._adapter = child, case, adapter
        self.step_s = 0.0  # of the last block

    def open(self) -> Opening:
        """Compile and verify. Comes before any timing."""
        self.child.call("start")
        opening: Opening = self.child.call("open", Opening)
        self.warm_up(_FIRST_STEPS)
        opening.compile_s = max(opening.start_s, opening.compile_s - _FIRST_STEPS * self.step_s)
        return opening

    def block_steps(self, seconds: float = BLOCK_SECONDS) -> int:
        """The steps that take about this long, going by the last block."""
        return max(1, min(self.case.longest_block, round(seconds / self.step_s)))

    def warm_up(self, steps: int) -> None:
        """An untimed block, which also shows whether `wait` waits."""
        self.step_s = self.child.call("check_wait", steps=steps)

    def train(self, steps: int) -> Block:
        block: Block = self.child.call("train", Block, steps=steps)
        self.step_s = block.seconds / steps
        return block

    def close(self) -> list[Check]:
        """Verify again. No timing counts until this has returned."""
        self.warm_up(self.block_steps())
        return self.child.call("close", list[Check])

    def begin_metering(self) -> None:
        self.child.call("begin_metering")

    def end_metering(self) -> Usage:
        return self.child.call("end_metering", Usage)

    def count_allocations(self, usage: Usage) -> None:
        counted = self.child.call("allocations", Allocations | str)
        if isinstance(counted, str):
            usage.unmeasured["allocs"] = counted
        else:
            usage.allocations = counted

    def freed_by_collection(self) -> int:
        return self.child.call("freed_by_collection", int)

    def evaluate(self) -> Score | None:
        return self.child.call("evaluate", Score | None)

    def weights(self) -> bytes:
        return self.child.call("weights", bytes)

    def diagnose(self, epochs: int) -> Diagnosis:
        self.child.call("start")
        return self.child.call("diagnose", Diagnosis, epochs=epochs)

    def profile(self, path: str, steps: int) -> Block:
        return self.child.call("profile", Block, path=path, steps=steps)

    def origin(self) -> Origin:
        return self.child.call("origin", Origin, adapter=self._adapter)

    def pause(self) -> None:
        """Idle thread pools spin for a while, which would slow a worker that is timed next."""
        self.child.signal(signal.SIGSTOP)

    @contextmanager
    def resumed(self) -> Iterator["LiveWorker"]:
        self.child.signal(signal.SIGCONT)
        yield self
        self.pause()
