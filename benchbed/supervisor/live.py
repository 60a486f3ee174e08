"""A live worker: "start this case, run N steps, tell me the time". Everything is its client."""

import signal

from benchbed.spec import requests
from benchbed.spec.errors import CaseFailed
from benchbed.spec.levers import Offer
from benchbed.spec.protocol import (
    STEPS_FOR_SYMPTOMS,
    Block,
    Closing,
    Diagnosis,
    Job,
    MemoryLine,
    Observation,
    Opening,
    Origin,
    Score,
    TimeSample,
)
from benchbed.spec.record import Allocations, Usage
from benchbed.spec.training import Replay, Symptoms, Trace
from benchbed.subjects import kind_of
from benchbed.supervisor.processes import Child

BLOCK_SECONDS = 0.05
_FIRST_STEPS = 2
_LONGEST_CHECK_S = 0.5


class LiveWorker:
    """The driver's interface to a worker. `spec/requests.py` gives the order of the calls."""

    def __init__(self, child: Child, job: Job, lacks_device: CaseFailed | None = None) -> None:
        self.child, self.case, self._job, self._lacks_device = child, job.case, job, lacks_device
        self.step_s = 0.0  # lately
        self.steps_taken = 0
        self.is_near_end = False  # of a script, so the checks take as few steps as they can
        self.cores: int | None = None  # its share while it opens and closes beside others
        self._longest_block = kind_of(job.case).longest_block(job.case)
        self._longest_timed = 1
        self._is_paused = False

    def prepare(self) -> None:
        """Load the subject. An adapter may decline the case, which says more than a missing
        device would."""
        self.child.call(requests.Prepare(self._job))
        if self._lacks_device:
            raise self._lacks_device

    def open(self) -> Opening:
        """Compile and verify. It comes before any timing."""
        opening = self.build()
        self.settle(opening)
        return opening

    def build(self) -> Opening:
        """The first half of `open`, during which other workers may run."""
        opening: Opening = self.child.call(requests.Open(self.cores), Opening)
        self.steps_taken = opening.steps_taken
        return opening

    def settle(self, opening: Opening) -> None:
        """The second half, which times a step, and so needs the others to be paused."""
        self.warm_up(_FIRST_STEPS)
        steps_s = opening.compiling_steps * self.step_s
        opening.compile_s = max(opening.start_s, opening.compile_s - steps_s)

    def block_steps(self, seconds: float = BLOCK_SECONDS) -> int:
        """The steps that take about this long."""
        return max(1, min(self._longest_block, round(seconds / self.step_s)))

    def warm_up(self, steps: int) -> None:
        """An untimed block, which also shows whether the clock covers all the work."""
        self.step_s = self.child.call(requests.WarmUp(steps))
        self.steps_taken += steps

    def run(self, steps: int, lead_in: int = 0) -> Block:
        block: Block = self.child.call(requests.Run(steps, lead_in), Block)
        self.steps_taken += lead_in + block.steps
        self._longest_timed = max(self._longest_timed, steps)
        # A hiccup should not shorten the next block by much.
        self.step_s = min(block.seconds / block.steps, 1.5 * self.step_s)
        return block

    def time_calls(self, count: int) -> list[float]:
        return self.child.call(requests.TimeCalls(count), list[float])

    def check_waiting(self) -> None:
        """Show again that the clock covers all the work, with a block like the timed ones."""
        steps = min(self._longest_timed, self.block_steps(_LONGEST_CHECK_S))
        self.warm_up(1 if self.is_near_end else steps)

    def close(self) -> Closing:
        """Verify again. No timing counts until this has returned."""
        return self.child.call(requests.Close(self._longest_timed, self.cores), Closing)

    def begin_metering(self) -> None:
        self.child.call(requests.BeginMetering())

    def end_metering(self) -> Usage:
        return self.child.call(requests.EndMetering(), Usage)

    def count_allocations(self, usage: Usage) -> None:
        counted = self.child.call(requests.CountAllocations(), Allocations | str)
        if isinstance(counted, str):
            usage.unmeasured["allocs"] = counted
        else:
            usage.allocations = counted

    def held_per_step(self) -> float:
        steps = 2 if self.is_near_end else min(32, max(2, self.block_steps(0.03)))
        return self.child.call(requests.MeasureGrowth(steps), float)

    def measure_energy(self) -> Usage:
        return self.child.call(requests.MeasureEnergy(self.block_steps()), Usage)

    def observe(self) -> Observation:
        return self.child.call(requests.Observe(), Observation)

    def find_symptoms(self) -> Symptoms | None:
        steps = 2 if self.is_near_end else STEPS_FOR_SYMPTOMS
        return self.child.call(requests.FindSymptoms(steps), Symptoms | None)

    def offer_levers(self, names: list[str]) -> list[Offer]:
        return self.child.call(requests.OfferLevers(names), list[Offer])

    def freed_by_collection(self) -> int:
        return self.child.call(requests.Collect(), int)

    def evaluate(self) -> Score | None:
        return self.child.call(requests.Evaluate(), Score | None)

    def snapshot(self) -> bytes | None:
        return self.child.call(requests.Snapshot(), bytes | None)

    def diagnose(self, epochs: int) -> Diagnosis:
        return self.child.call(requests.Diagnose(epochs), Diagnosis)

    def record_training(self, replay: Replay) -> Trace:
        return self.child.call(requests.RecordTraining(replay), Trace)

    def measure_peak(self, precisions: list[str]) -> float | None:
        """In place of `prepare`."""
        if self._lacks_device:
            raise self._lacks_device
        return self.child.call(requests.MeasurePeak(self._job, precisions), float | None)

    def profile(self, path: str, steps: int) -> None:
        self.child.call(requests.Profile(path, steps))

    def profile_memory(self, path: str, steps: int) -> list[MemoryLine]:
        return self.child.call(requests.ProfileMemory(path, steps), list[MemoryLine])

    def sample_time(self, steps: int, waits_for_gpu: bool = True) -> list[TimeSample]:
        samples = self.child.call(requests.SampleTime(steps, waits_for_gpu), list[TimeSample])
        self.steps_taken += steps
        return samples

    def origin(self) -> Origin:
        return self.child.call(requests.ReadOrigin(), Origin)

    def pause(self) -> None:
        """Idle thread pools spin for a while, which would slow a worker that is timed next."""
        self._is_paused = True
        self.child.signal(signal.SIGSTOP)

    def resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self.child.signal(signal.SIGCONT)
