"""The measurements of a round that take untimed steps of their own."""

from contextlib import suppress
from dataclasses import dataclass

from benchbed.analysis.time_split import slowest_lines, split_time
from benchbed.spec.errors import CaseFailed
from benchbed.spec.metrics import LEAST_LEAK_BYTES
from benchbed.spec.protocol import Observation
from benchbed.spec.record import Record, Round, TimeSplit, Usage
from benchbed.subjects.base import Subject
from benchbed.supervisor.live import LiveWorker
from benchbed.worker.session import Session

_SAMPLED_S, _MOST_SAMPLED_STEPS = 0.5, 1000
_LEAST_SAMPLED_S = 0.04  # with fewer than about 40 samples, the shares would be mostly chance
_LONGEST_GROWTH_PASS_S = 0.75
_TRACED_S = 0.3
_LEAST_SHARE_OF_LEAK = 0.25
_TOO_SOON = "the script ends too soon"


@dataclass(frozen=True, kw_only=True)
class Extras:
    """What a round measures after its timed blocks, each in a pass of its own."""

    energy: bool = False
    weights: bool = False
    score: bool = False
    collection: bool = False
    allocations: bool = False
    roles: bool = False
    growth: bool = False
    observation: bool = False
    time_split: bool = False
    twin: bool = True


@dataclass
class Passes:
    """Each method does nothing unless `extras` asks for it. A script may end before a pass does,
    and that figure is then left as it was."""

    worker: LiveWorker
    record: Record
    usage: Usage
    extras: Extras

    def measure_energy(self) -> None:
        if not self.extras.energy:
            return
        if alone := self.worker.untimed_pass(Session.measure_energy, self.worker.block_steps()):
            self.usage.gpu = alone.gpu
            self.usage.unmeasured = alone.unmeasured
        else:
            self.usage.gpu = None
            self.usage.unmeasured["gpu_utilization"] = _TOO_SOON

    def measure_growth(self, timed: Round) -> None:
        if not self.extras.growth or self.usage.held_bytes_per_step is not None:
            return
        steps = self.worker.affordable(min(32, max(2, self.worker.block_steps(0.03))), parts=24)
        # What is kept once a pass shows only from the end of one pass to that of the next.
        pass_steps = timed.pass_steps or 0
        is_short = steps < pass_steps and pass_steps * timed.step_s <= _LONGEST_GROWTH_PASS_S
        if is_short and self.worker.affordable(pass_steps, parts=24) == pass_steps:
            steps = pass_steps
        self.usage.held_bytes_per_step = self.worker.untimed_pass(Session.held_per_step, steps)

    def split_time(self, timed_steps: int) -> None:
        if not self.extras.time_split or self.record.crashed_after or self.record.time_split:
            return
        most_steps = max(_MOST_SAMPLED_STEPS, self.worker.block_steps(2 * _LEAST_SAMPLED_S))
        wanted = min(timed_steps, self.worker.block_steps(_SAMPLED_S), most_steps)
        steps = self.worker.affordable(wanted, parts=3)
        if samples := self.worker.sample_time(steps):
            for rank in self.usage.ranks:
                own = self.worker.samples_by_rank.get(rank.facts.rank, [])
                rank.lines = slowest_lines(own, steps)
            phases = split_time(samples, steps)["phases"]
            seconds = {one["phase"]: one["s_per_step"] for one in phases}
            if sum(seconds.values()) * steps >= _LEAST_SAMPLED_S:
                self.record.time_split = TimeSplit(steps, seconds)

    def count_allocations(self) -> None:
        if not self.extras.allocations or self.usage.allocations:
            return
        counted = self.worker.untimed_pass(Session.count_allocations) or _TOO_SOON
        if isinstance(counted, str):
            self.usage.unmeasured["allocs"] = counted
        else:
            self.usage.allocations = counted
            self.usage.unmeasured.pop("allocs", None)

    def read_roles(self) -> None:
        if self.extras.roles:
            self.usage.lasting_bytes = self.worker.call(Subject.lasting_bytes)

    def find_leak(self) -> None:
        """It comes after the closing checks, so a script that fails in the trace still counts."""
        held = self.usage.held_bytes_per_step or 0
        if not self.extras.growth or held < LEAST_LEAK_BYTES:
            return
        with suppress(CaseFailed):
            peak = self.worker.untimed_pass(Subject.trace_peak, _MOST_SAMPLED_STEPS, _TRACED_S)
            if peak and peak.kept and peak.kept[0].bytes >= _LEAST_SHARE_OF_LEAK * held:
                self.usage.kept_at = str(peak.kept[0])

    def add_symptoms(self) -> None:
        found = self.worker.call(Subject.find_symptoms)
        self.record.symptoms = found and found.with_scaler_counts_of(self.record.symptoms)

    def observe(self) -> None:
        if not self.extras.observation:
            return
        found = self.worker.untimed_pass(Subject.observe) or Observation(why_no_flops=_TOO_SOON)
        self.record.flops_per_step = found.flops_per_step
        self.usage.host_syncs = found.host_syncs
        self.usage.unmeasured.pop("flops_per_s", None)
        if found.why_no_flops:
            self.usage.unmeasured["flops_per_s"] = found.why_no_flops
