"""Runs two versions of a user's code without timing them, to see whether they train alike."""

import contextlib
import tempfile
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from benchbed.spec import Case, Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.sweep import Sweep
from benchbed.spec.training import Comparison, Replay, Trace, Training, Variation
from benchbed.subjects.equivalence.judge import judge
from benchbed.supervisor.host import Host

_CURVE_SECONDS = 4.0
_CURVE_TO_ROUND = 4  # where the rounds are given a length, the curves follow it


class Version(NamedTuple):
    host: Host
    case: Case

    def record(self, replay: Replay) -> Trace:
        with self.host.start(self.case) as worker:
            return worker.record_training(replay)

    @property
    def framework(self) -> str:
        return self.host.workspace.adapter(self.case.backend)


def curve_seconds(sweep: Sweep) -> float:
    return _CURVE_TO_ROUND * sweep.seconds if sweep.seconds else _CURVE_SECONDS


class Baseline:
    """Compares candidates with one baseline, and reuses its runs. Use it in a `with` block."""

    def __init__(self, version: Version, seconds: float) -> None:
        """`seconds` is the length of the baseline's loss curve."""
        self._version, self._seconds = version, seconds
        self._folder = tempfile.TemporaryDirectory(dir=version.host.scratch)
        self._leads: dict[tuple[bool, ...], Replay] = {}
        self._varied: dict[tuple[str, Variation], Trace | None] = {}

    def __enter__(self) -> "Baseline":
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def compare(self, candidate: Version) -> Comparison:
        """A run that fails gives `unknown`."""
        who = "The baseline"
        try:
            self.lead(candidate)
            who = "It"
            return self.follow(candidate)
        except CaseFailed as failure:
            reason = failure.reason.rstrip(".")
            return Comparison(Training.UNKNOWN, f"{who} could not be recorded: {reason}.")

    def lead(self, candidate: Version, without_autocast: bool = False) -> Replay:
        """Record the baseline as this candidate needs it, once. Raises CaseFailed."""
        across_devices = candidate.case.on_gpu != self._version.case.on_gpu
        across_frameworks = candidate.framework != self._version.framework
        key = across_devices, across_frameworks, without_autocast
        if key not in self._leads:
            replay = Replay(
                folder=tempfile.mkdtemp(dir=self._folder.name),
                curve_seconds=0 if without_autocast else self._seconds,
                across_devices=across_devices,
                across_frameworks=across_frameworks,
                without_autocast=without_autocast,
            )
            self._leads[key] = replace(replay, leader=self._version.record(replay))
        return self._leads[key]

    def follow(self, candidate: Version, without_compiler: bool = False) -> Comparison:
        """Raises CaseFailed if the candidate's run fails."""
        found, trace = self._judge(self.lead(candidate), candidate, without_compiler)
        leader = self.lead(candidate).leader
        is_torch = candidate.framework == self._version.framework == "torch"
        is_float32 = leader and leader.precision == trace.precision == "float32"
        if found.verdict != Training.CLOSE or not is_torch or is_float32:
            return found
        # A lower precision can hide a fault that came with it, above all under batch norm.
        with contextlib.suppress(CaseFailed):
            replay = self.lead(candidate, without_autocast=True)
            exact, _ = self._judge(replay, candidate, without_compiler)
            if exact.verdict == Training.DIFFERENT:
                return replace(exact, note=f"{exact.note} That was with autocast switched off.")
            if exact.verdict == Training.SAME:
                remark = "Without autocast, the first steps are the same."
                return replace(found, note=f"{found.note} {remark}")
        return found

    def _judge(
        self, replay: Replay, candidate: Version, without_compiler: bool
    ) -> tuple[Comparison, Trace]:
        assert replay.leader
        own = replace(replay, is_candidate=True, without_compiler=without_compiler)
        trace, vary = candidate.record(own), partial(self._vary, replay)
        return judge(replay.leader, trace, vary, replay.across_frameworks), trace

    def _vary(self, replay: Replay, variation: Variation) -> Trace | None:
        key = replay.folder, variation
        if key not in self._varied:
            host, case = self._version
            seed = (case.seed + variation.seed_offset) % 2**32
            try:
                version = Version(host, replace(case, seed=seed))
                self._varied[key] = version.record(replace(replay, variation=variation))
            except CaseFailed as failure:
                if failure.status == Status.UNAVAILABLE:
                    raise
                self._varied[key] = None
        return self._varied[key]
