"""One round of one case: a fresh process, verified, timed and verified again."""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from benchbed.probes.machine import allowed_cpus
from benchbed.spec import BenchbedError, Case, Status
from benchbed.spec.errors import CaseFailed, too_few_steps
from benchbed.spec.protocol import Block, Opening, Origin, Score
from benchbed.spec.record import Level, Record, Round
from benchbed.subjects.base import Subject
from benchbed.supervisor import twins
from benchbed.supervisor.host import Host
from benchbed.supervisor.live import LiveWorker
from benchbed.supervisor.passes import Extras, Passes
from benchbed.supervisor.stretches import Length
from benchbed.worker.session import Session

_LATE_CRASH_S = 0.5
_MOST_RECOMPILES = 20
_PASS_TOLERANCE = 0.1  # batches that are packed at random vary a little in number


def new_record(host: Host, case: Case) -> Record:
    return Record(
        id=case.id,
        case=host.settings.resolve(case),
        status=Status.OK,
        machine=host.cards.machine_of(case),
        software=host.servers.software(case.backend),
    )


def core_to_pin(case: Case) -> int | None:
    """One thread on one core is the quietest way to compare."""
    return allowed_cpus()[-1] if case.threads == 1 else None


class Member:
    """A worker that adds a round to a record. It is paused unless it is `awake`.

    A failure marks the record and kills the worker. Nothing is raised, so the others go on.
    """

    worker: LiveWorker
    opening: Opening

    def __init__(self, host: Host, record: Record) -> None:
        self.host, self.record = host, record
        self._round_number: int | None = len(record.rounds)
        self.is_first = not record.rounds
        self.round = Round(compile_s=0)
        self.built_beside = 0  # the most other members that were building at the same time
        self.weights: bytes | None = None
        self.score: Score | None = None
        self.ends_after = record.ends_after  # as far as that is known before it starts
        self._has_missed_passes = False
        self._has_failed = False  # another round of the record may take its own failure back
        self._stack = ExitStack()

    def __enter__(self) -> "Member":
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        self._stack.close()

    @property
    def ok(self) -> bool:
        return self.record.status == Status.OK and not self._has_failed

    @property
    def can_step(self) -> bool:
        return self.ok and not self.worker.ended_after

    def open(self, admit: Callable[[Origin], None] | None = None) -> None:
        """Start, compile and verify. `admit` sees what the worker has imported."""
        self.start()
        self.build(admit)
        self.settle()

    def start(self, is_probed: bool = False) -> None:
        """Take the device's lock and fork the worker. The same thread must `end` the member."""
        case, core = self.record.planned_case, core_to_pin(self.record.case)
        try:
            self.worker = self._stack.enter_context(
                self.host.spawn(case, core, is_probed, self._round_number)
            )
            self.worker.ends_after = self.ends_after
        except CaseFailed as failure:
            self._fail(failure)

    def build(self, admit: Callable[[Origin], None] | None = None) -> None:
        """Load, compile and verify. Any thread may do this, beside other members."""
        if self._has_failed:
            return
        with self.awake() as worker:
            worker.prepare()
            try:
                self.opening = worker.build()
            except CaseFailed:  # it may have failed because it loaded the wrong code
                self._admit(admit)
                raise
            self._admit(admit)
            if worker.is_launched:  # no survey has seen its environment
                self.record.software = worker.call(Session.origin).software

    def _admit(self, admit: Callable[[Origin], None] | None) -> None:
        if admit and not self.worker.child.ended:
            admit(self.worker.call(Session.origin))

    def settle(self) -> None:
        """Finish opening, while the other members are paused."""
        if not self.ok:
            self.end()
            return
        opening = self.opening
        if not self.is_first:
            self._require_same_data()
        with self.awake() as worker:
            worker.settle(opening)
            self.round = Round(
                compile_s=opening.compile_s,
                compiled_beside=self.built_beside,
                first_predict_s=opening.first_predict_s,
                checks=opening.checks,
                opening_pass_steps=opening.pass_steps,
            )
            if self.is_first:
                self._keep_cold_compile()
            self.record.rounds.append(self.round)  # now, so that a failure keeps earlier blocks
            if self.is_first:
                self._describe(opening)
        if self.ok and opening.wants_fresh_start:
            self._start_afresh(is_probed=True)  # an adapter need not be able to start twice
        if not self.ok:
            self.end()

    def _keep_cold_compile(self) -> None:
        """A first round that is repeated finds the cache that the earlier try has filled."""
        own = self.round.compile_s, self.round.compiled_beside
        cold = self.host.cold_compiles.setdefault(self.record.id, own)
        self.round.compile_s, self.round.compiled_beside = cold

    def _start_afresh(self, is_probed: bool) -> None:
        """Open the case again, in a new process."""
        self.end()
        self._round_number = None  # its server is already one of this round's own
        self.start(is_probed)
        if self.ok:
            with self.awake() as worker:
                worker.prepare()
                worker.open()

    def _describe(self, opening: Opening) -> None:
        record = self.record
        record.evidence, record.flops_per_step = opening.evidence, opening.flops_per_step
        record.verification = opening.verification
        record.observed_axes, record.first_batch = opening.observed_axes, opening.first_batch
        record.has_batches, record.late_variables = opening.has_batches, opening.late_variables
        record.description, record.weights_unseen = opening.description, opening.weights_unseen
        record.ranks = opening.ranks

    def check_twin(self) -> None:
        """After a first round on a GPU, once the worker has ended."""
        record = self.record
        if not (self.ok and self.is_first and twins.needs_twin(record.case)):
            return
        try:
            record.why_no_twin = twins.check_twin(
                self.host, record.planned_case, self.opening.device_bytes
            )
        except CaseFailed as failure:
            self._fail(failure)
            return
        if record.why_no_twin is None:
            record.verification = Level.TWIN

    @contextlib.contextmanager
    def awake(self) -> Iterator[LiveWorker]:
        """Only for a member that is still `ok`."""
        self.worker.resume()
        try:
            yield self.worker
            self.record.ends_after = self.worker.ended_after or self.record.ends_after
            self.worker.pause()
        except CaseFailed as failure:
            self._post_mortem(failure)
            self._fail(failure)

    def warm_up_to(self, step: int, most_s: float = math.inf) -> None:
        """Take untimed steps until so many have been taken in all, or the time is up."""
        spent_s = 0.0
        with self.awake() as worker:
            while worker.steps_taken < step and spent_s < most_s and not worker.ended_after:
                block = worker.run_up_to(min(step - worker.steps_taken, worker.block_steps()))
                spent_s += block.seconds if block else 0

    def begin_timing(self, refill_steps: int = 0) -> None:
        """Start the statistics. That releases free memory, so some untimed steps take it back."""
        if not self.ok:
            return
        with self.awake() as worker:
            worker.call(Session.begin_metering)
            if refill_steps:
                worker.run_up_to(refill_steps)

    def add(self, block: Block) -> None:
        measured = self.round
        measured.first_step = measured.first_step or block.first_step
        measured.pass_steps = block.pass_steps
        if block.tokens is not None:
            measured.tokens = (measured.tokens or 0) + block.tokens
        measured.block_steps.append(block.steps)
        measured.block_seconds.append(round(block.seconds, 9))
        measured.block_samples.append(block.samples)
        measured.block_rss_bytes.append(block.rss_bytes)
        measured.block_device_bytes.append(block.device_bytes)
        if block.churn:
            measured.churn = measured.churn + block.churn if measured.churn else block.churn
        if block.input_wait_s is not None:
            measured.input_wait_s = (measured.input_wait_s or 0) + block.input_wait_s
        if block.recompile_s is not None:
            measured.recompile_s = (measured.recompile_s or 0) + block.recompile_s
            measured.compiling_blocks = (measured.compiling_blocks or 0) + bool(block.recompile_s)
        if block.recompiles:
            distinct = dict.fromkeys([*measured.recompiles, *block.recompiles])
            measured.recompiles = list(distinct)[:_MOST_RECOMPILES]
        if block.evaluation_s:
            measured.evaluation_s = (measured.evaluation_s or 0) + block.evaluation_s

    def read(self, extras: Extras) -> None:
        """Read the statistics, and take the measurements that need the others to be paused."""
        with self.awake() as worker:
            usage = self.round.usage = worker.call(Session.end_metering)
            if extras.weights:
                self.weights = worker.call(Subject.snapshot)
            if extras.score:
                self.score = worker.call(Subject.evaluate)
            if extras.collection:
                usage.freed_by_collection_bytes = worker.call(Session.freed_by_collection)
            passes = Passes(worker, self.record, usage, extras)
            passes.read_roles()
            passes.measure_energy()
            passes.measure_growth(self.round)
            passes.split_time(self.round.steps)
            worker.check_waiting()

    def close(self, extras: Extras) -> None:
        """Count what is not timed, and verify again. Any thread may do this, beside others."""
        if not self.ok:
            return
        with self.awake() as worker:
            passes = Passes(worker, self.record, self.round.usage, extras)
            passes.count_allocations()
            if self.is_first:
                self.record.symptoms = worker.call(Subject.find_symptoms)
            passes.observe()
            has_passes = self.is_first or extras.allocations or extras.growth
            self._has_missed_passes = has_passes and bool(worker.ended_after)
            self._close()
            passes.find_leak()

    def make_up_passes(self, extras: Extras) -> None:
        """If a script had no steps left for the untimed passes, run it again for them alone."""
        if not (self.ok and self._has_missed_passes):
            return
        self.ends_after = self.record.ends_after
        self._start_afresh(is_probed=False)
        if self.ok:
            with self.awake() as worker:
                passes = Passes(worker, self.record, self.round.usage, extras)
                # The most useful come first, since the steps may not last for all.
                if self.is_first:
                    passes.add_symptoms()
                passes.count_allocations()
                passes.measure_growth(self.round)
                passes.split_time(self.round.steps)
                passes.observe()
                passes.find_leak()
        self.end()

    def _close(self) -> None:
        closing, record, measured = self.worker.close(), self.record, self.round
        measured.checks += closing.checks
        if self.is_first:
            measured.loss_curve = closing.loss_curve
        measured.missed_updates = closing.missed_updates
        measured.stopped_updating = closing.stopped_updating
        earlier = closing.unmoved if self.is_first else record.unmoved
        record.unmoved = [name for name in closing.unmoved if name in earlier]
        record.count_is_assumed = closing.count_is_assumed
        record.uncounted = record.uncounted or closing.uncounted
        record.sources |= self.worker.child.sources
        record.failed_resume = record.log = record.stacks = None

    def needs_shorter_start(self) -> bool:
        """A script may end before any step is timed. Its round is then taken back, so that it can
        be repeated with fewer untimed steps. If it already had those, the case fails."""
        if not self.ok or self.round.block_steps or not self.worker.ended_after:
            return False
        if self.ends_after:
            self._fail(too_few_steps(self.worker.ended_after))
            return False
        self.take_back()
        return True

    def forgive_late_crash(self, length: Length) -> bool:
        """Code may allow only so many steps, as a one-cycle schedule does. If it crashed well into
        its first long stretch, reset the record for a try with fewer steps, and say so."""
        record = self.record
        is_late = length.is_limit and self.round.seconds >= _LATE_CRASH_S
        if record.status != Status.CRASHED or not (is_late and self.is_first) or record.crash:
            return False
        record.crashed_after, record.crash = self.worker.steps_taken, record.reason
        self.take_back()
        return True

    def take_back(self) -> None:
        """Remove this round and its failure from the record, so that the round can be repeated."""
        record = self.record
        record.rounds = [one for one in record.rounds if one is not self.round]
        record.status, record.reason, record.log = Status.OK, None, None

    def _require_same_data(self) -> None:
        first, now = self.record.rounds[0], self.opening.pass_steps
        before = first.opening_pass_steps or first.pass_steps
        if before and now and not math.isclose(before, now, rel_tol=_PASS_TOLERANCE):
            raise BenchbedError(
                f"the data of {self.record.planned_case} has changed: a pass had {before:,} "
                f"batches, and now has {now:,}. Restore it, or start a new run."
            )

    def _post_mortem(self, failure: CaseFailed) -> None:
        if self.round.epochs:
            failure.reason += f" (after epoch {len(self.round.epochs)})"
        if self.round.block_steps and failure.status == Status.OUT_OF_MEMORY:
            with contextlib.suppress(CaseFailed):  # it may be past answering
                self.round.usage.freed_by_collection_bytes = self.worker.call(
                    Session.freed_by_collection
                )
        self.record.log, self.record.stacks = self.worker.child.log(), self.worker.child.stacks

    def _fail(self, failure: CaseFailed) -> None:
        self.host.require_scratch_space()
        self._has_failed = True
        self.record.status, self.record.reason = failure.status, failure.reason
