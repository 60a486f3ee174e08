"""Runs two versions of a user's code without timing them, to see whether they train alike."""

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from msgspec.structs import replace

from benchbed.spec import BenchbedError, Case
from benchbed.spec.errors import CaseFailed
from benchbed.spec.sweep import Sweep
from benchbed.spec.training import TO_THE_END_S, Comparison, Replay, Trace, Training, Variation
from benchbed.subjects import kind_of
from benchbed.subjects.base import Subject
from benchbed.subjects.equivalence.inquiry import likely_variations
from benchbed.subjects.equivalence.judge import judge, may_compensate
from benchbed.subjects.equivalence.ranks import explained_by_batch_norm, may_be_batch_norm
from benchbed.supervisor.host import Host
from benchbed.supervisor.live import LiveWorker

NOT_RECORDED = "It could not be recorded"
_CURVE_SECONDS = 4.0
SCRIPT_SECONDS = 30.0  # of steps, in which a script is seen to its end if it is short enough
_CURVE_TO_ROUND = 4  # where the rounds are given a length, the curves follow it


class Version(NamedTuple):
    host: Host
    case: Case

    def record(self, replay: Replay) -> Trace:
        with self.host.start(self.case) as worker:
            return worker.call(Subject.record_training, replay)

    @property
    def framework(self) -> str:
        return self.host.workspace.adapter(self.case.backend)


def curve_seconds(sweep: Sweep) -> float:
    return _CURVE_TO_ROUND * sweep.seconds if sweep.seconds else _CURVE_SECONDS


def script_seconds(sweep: Sweep, whole: bool = False, most: float = math.inf) -> float:
    if whole:
        return TO_THE_END_S
    return 0.0 if sweep.seconds else min(SCRIPT_SECONDS, most)


def require_script(cases: Iterable[Case]) -> None:
    """For `--whole`."""
    if not any(kind_of(case).has_end for case in cases):
        raise BenchbedError(
            "--whole runs a script to its end, but a Step or the built-in model has no end"
        )


class _Run(NamedTuple):
    """A follower's run."""

    version: Version
    replay: Replay

    @property
    def key(self) -> tuple:
        replay = self.replay
        options = replay.variation, replay.without_compiler, replay.without_autocast
        return id(self.version.host), self.version.case, replay.folder, replay.is_candidate, options


class OutOfTime(Exception):
    """A comparison needs another run, for which there is no time."""


class Baseline:
    """Compares candidates with one baseline, and reuses its runs. Use it in a `with` block."""

    def __init__(self, version: Version, seconds: float, for_script: float = 0.0) -> None:
        """`seconds` is the length of the baseline's loss curve, and `for_script` that of a script
        which is to be seen to its end."""
        self._script_seconds = for_script
        self.has_time_for: Callable[[Case], bool] = lambda _: True  # a run of this case
        self._version, self._seconds = version, seconds
        self._folder = tempfile.TemporaryDirectory(dir=version.host.exchange)
        self._leads: dict[tuple, Replay] = {}
        self._batches_a_step: dict[Version, int] = {}  # where the two versions' steps differ
        self._traces: dict[tuple, Trace | CaseFailed] = {}

    def __enter__(self) -> "Baseline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._folder.cleanup()

    def compare(self, candidate: Version) -> Comparison:
        """A run that fails gives `unknown`."""
        words = "The baseline could not be recorded"
        try:
            self.lead(candidate)
            words = NOT_RECORDED
            return self.follow(candidate)
        except CaseFailed as failure:
            reason = failure.reason.rstrip(".")
            return Comparison(Training.UNKNOWN, f"{words}: {reason}.")

    def forget(self, candidate: Version) -> None:
        """Its code has changed."""
        self._traces = {key: one for key, one in self._traces.items() if key[1] != candidate.case}

    def lead(
        self, candidate: Version, without_autocast: bool = False, freezes_batch_norm: bool = False
    ) -> Replay:
        """Record the baseline as this candidate needs it, once. Raises CaseFailed."""
        own = self._version
        across_devices = candidate.case.on_gpu != own.case.on_gpu
        across_frameworks = candidate.framework != own.framework
        batches_a_step = self._batches_a_step.get(candidate, 1)
        key = (
            across_devices,
            across_frameworks,
            batches_a_step,
            without_autocast,
            freezes_batch_norm,
        )
        if key not in self._leads:
            replay = Replay(
                folder=tempfile.mkdtemp(dir=self._folder.name),
                curve_seconds=0 if without_autocast else self._seconds,
                script_seconds=self._script_seconds,
                batches_a_step=batches_a_step,
                across_devices=across_devices,
                across_frameworks=across_frameworks,
                without_autocast=without_autocast,
                freezes_batch_norm=freezes_batch_norm,
            )
            self._leads[key] = replace(replay, leader=own.record(replay))
        return self._leads[key]

    def follow(self, candidate: Version, without_compiler: bool = False) -> Comparison:
        """Raises CaseFailed if the candidate's run fails."""
        lead = self.lead(candidate)
        run = _Run(candidate, replace(lead, is_candidate=True, without_compiler=without_compiler))
        assert lead.leader
        sizes = lead.leader.batches_a_step, self._trace(run).batches_a_step
        if sizes[0] != sizes[1] and lead.batches_a_step == 1:
            self._batches_a_step[candidate] = math.lcm(*sizes)
            return self.follow(candidate, without_compiler)
        found = self._judge(lead, run)
        if found.verdict == Training.DIFFERENT and may_be_batch_norm(lead.leader, self._trace(run)):
            frozen = self.lead(candidate, freezes_batch_norm=True)
            again = _Run(candidate, replace(frozen, is_candidate=True))
            return explained_by_batch_norm(self._judge(frozen, again))
        if found.verdict == Training.DIFFERENT and may_compensate(lead.leader, self._trace(run)):
            own = replace(run.replay, variation=Variation(keeps_own_gradients=True))
            by_updates = self._judge(lead, _Run(candidate, own))
            return found if by_updates.verdict == Training.DIFFERENT else by_updates
        is_torch = candidate.framework == self._version.framework == "torch"
        is_float32 = (
            lead.leader and lead.leader.precision == self._trace(run).precision == "float32"
        )
        if found.verdict != Training.CLOSE or not is_torch or is_float32:
            return found
        # A lower precision can hide a fault that came with it, above all under batch norm.
        with contextlib.suppress(CaseFailed):
            exact = self._judge(*self._without_autocast(candidate))
            if exact.verdict == Training.DIFFERENT:
                return replace(exact, note=f"{exact.note} Both ran without autocast for this.")
            if exact.verdict == Training.SAME:
                remark = "In float32, the two versions' first steps agree."
                return replace(found, note=f"{found.note} {remark}")
        return found

    def record_ahead(self, candidates: Mapping[Version, str], at_once: int) -> None:
        """Make side by side the runs that these candidates are likely to need.

        Each is given with the lowest precision that it computes in. A run that fails is tried
        again, alone, when it is needed.
        """
        runs = []
        with contextlib.suppress(CaseFailed):
            for candidate, precision in candidates.items():
                lead = self.lead(candidate)
                runs.append(_Run(candidate, replace(lead, is_candidate=True)))
                runs += [self._varied(lead, one) for one in likely_variations(precision)]
                if precision == "bfloat16" and candidate.framework == "torch":
                    runs.append(self._without_autocast(candidate)[1])
        owed = list({run.key: run for run in runs if run.key not in self._traces}.values())
        for first in range(0, len(owed), at_once):
            self._record_together(owed[first : first + at_once])

    def _record_together(self, runs: list[_Run]) -> None:
        def record(worker: LiveWorker, run: _Run) -> None:
            with contextlib.suppress(CaseFailed):
                worker.prepare()
                self._traces[run.key] = worker.call(Subject.record_training, run.replay)

        # The workers end first, so that an interrupt does not wait for the threads.
        with ThreadPoolExecutor(len(runs)) as threads, contextlib.ExitStack() as stack:
            workers = [stack.enter_context(v.host.spawn(v.case, None)) for v, _ in runs]
            list(threads.map(record, workers, runs))

    def _without_autocast(self, candidate: Version) -> tuple[Replay, _Run]:
        lead = self.lead(candidate)
        if lead.leader and lead.leader.precision != "float32":
            lead = self.lead(candidate, without_autocast=True)
        own = replace(lead, is_candidate=True, without_autocast=True, curve_seconds=0)
        return lead, _Run(candidate, own)

    def _varied(self, lead: Replay, variation: Variation) -> _Run:
        host, case = self._version
        seed = (case.seed + variation.seed_offset) % 2**32
        return _Run(Version(host, replace(case, seed=seed)), replace(lead, variation=variation))

    def _judge(self, lead: Replay, run: _Run) -> Comparison:
        def vary(variation: Variation) -> Trace | None:
            with contextlib.suppress(CaseFailed):
                return self._trace(self._varied(lead, variation))
            return None

        assert lead.leader
        return judge(lead.leader, self._trace(run), vary, lead.across_frameworks)

    def _trace(self, run: _Run) -> Trace:
        if run.key not in self._traces:
            if not self.has_time_for(run.version.case):
                raise OutOfTime
            try:
                self._traces[run.key] = run.version.record(run.replay)
            except CaseFailed as failure:
                self._traces[run.key] = failure
        found = self._traces[run.key]
        if isinstance(found, CaseFailed):
            raise found
        return found
