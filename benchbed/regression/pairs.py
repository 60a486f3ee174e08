"""One pair of the gate: a worker on each side, timed in turns on the very same steps."""

import dataclasses
import math
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from benchbed.analysis.rows import record_row
from benchbed.analysis.speeds import unit_of, work_of
from benchbed.regression.sides import Side
from benchbed.regression.verdicts import Readings, readings_of
from benchbed.spec import Case, Status
from benchbed.spec.record import Record
from benchbed.spec.training import Comparison, Training
from benchbed.stats.changes import late_onset
from benchbed.supervisor import turns
from benchbed.supervisor.member import Member, new_record
from benchbed.supervisor.passes import Extras
from benchbed.supervisor.rounds import complete_round
from benchbed.supervisor.stretches import Length
from benchbed.supervisor.training import Baseline, Version, curve_seconds, script_seconds

_SIZE_TOLERANCE = 0.1  # batches that are packed at random vary a little in size


class Pairs:
    """The pairs of one case so far."""

    def __init__(self, sides: tuple[Side, Side], case: Case, length: Length) -> None:
        self._sides, self.case, self._length = sides, case, length
        self.records: list[Record] = [new_record(side.host, case) for side in sides]
        self.readings: list[tuple[Readings, Readings]] = []
        self.decides = not length.runs_on  # false if it has only confirmed the usual pairs

    def longer(self, seconds: float) -> "Pairs":
        """New pairs of the case, which are timed for so long, or up to the script's end."""
        return Pairs(self._sides, self.case, Length(seconds, is_limit=True, runs_on=True))

    def add(self, wanted: set[str]) -> None:
        """Measure one more pair for these metrics. If a side fails, its record says so."""
        extras = Extras(
            score="accuracy" in wanted, allocations="bytes" in wanted, growth="growth" in wanted
        )
        if self.readings:
            with ThreadPoolExecutor(2) as threads:
                list(threads.map(lambda side: side.host.servers.renew([self.case]), self._sides))
        with ExitStack() as stack:
            sides = zip(self._sides, self.records, strict=True)
            members = [stack.enter_context(Member(side.host, record)) for side, record in sides]
            for member in members:
                member.ends_after = self.ends_after
            # At first the base leads, since a head that fails counts only where the base does not.
            order = random.Random().sample([0, 1], 2) if self.readings else [0, 1]
            if self._sides[0].host.cards.is_exclusive(self.case):
                self._measure_one_by_one(members, order, wanted, extras)
            elif all(self._open(members, at) for at in order):
                complete_round(members, partial(self._time, wanted), lambda _: extras)

        # Only the base's crash is forgiven: a head that crashes where the base does not is broken.
        are_ok = all(member.ok for member in members)
        have_ended = [are_ok and member.needs_shorter_start() for member in members]
        if any(have_ended) or members[0].forgive_late_crash(self._length):
            for member in members:
                member.take_back()
            self.add(wanted)
        elif all(member.ok for member in members):
            base, head = map(_readings, members)
            head["time"] *= self._work_ratio()
            self.readings.append((base, head))

    def _open(self, members: list[Member], at: int) -> bool:
        members[at].open(partial(self._sides[at].admit, self.case.backend))
        return members[at].ok

    def _measure_one_by_one(
        self, members: list[Member], order: list[int], wanted: set[str], extras: Extras
    ) -> None:
        """For a GPU that admits one process. The sides' steps are then not quite the same ones,
        so their accuracies are not compared."""
        without_score = dataclasses.replace(extras, score=False)
        for at in order:
            if not self._open(members, at):
                return
            complete_round([members[at]], partial(self._time, wanted), lambda _: without_score)

    def _time(self, wanted: set[str], members: Sequence[Member]) -> None:
        turns.time_in_step(members, self._length)
        if wanted & {"latency", "p99"}:
            turns.time_calls(members, members[0].host.sweep.round_seconds)

    def compare_training(self, whole: bool) -> Comparison | None:
        """Whether the head trains like the base. The built-in model has its reference instead."""
        base, head = (Version(side.host, self.case) for side in self._sides)
        is_inference = record_row(self.records[1]).get("task") == "infer"
        if not self.readings or base.host.kind.has_reference or is_inference:
            return None
        sweep = base.host.sweep
        with Baseline(base, curve_seconds(sweep), script_seconds(sweep, whole)) as baseline:
            found = baseline.compare(head)
        sizes = self.changed_step_size
        if sizes and found.verdict not in (Training.SAME, Training.CLOSE):
            return Comparison(found.verdict, f"The batch size differs: {sizes}.")
        return found

    @property
    def ends_after(self) -> int | None:
        """The steps of the shorter script, if one has been seen to end."""
        return min(filter(None, (record.ends_after for record in self.records)), default=None)

    @property
    def last_timed_step(self) -> int:
        return record_row(self.records[1]).last_timed_step or 0

    @property
    def is_whole(self) -> bool:
        """Whether the timing went on until a script ended."""
        timed = self.records[1].rounds[0]
        # The block in which a script ends is left out if the sides took unequal steps in it.
        unseen_steps = 2 * max(timed.block_steps)
        return bool(self.ends_after and self.ends_after <= self.last_timed_step + unseen_steps)

    def slowdown_onset(self) -> int | None:
        """The step from which the head loses time, if that is well after the first timed one."""
        base, head = (record.rounds[0] for record in self.records)
        onset = late_onset(head.block_steps, base.block_seconds, head.block_seconds)
        return None if onset is None else (head.first_step or 1) + onset

    @property
    def is_ok(self) -> bool:
        return all(record.status == Status.OK for record in self.records)

    @property
    def changed_step_size(self) -> str | None:
        """A clause on the samples in each side's step, if those differ."""
        if not (self.readings and self.is_ok) or any(one.uncounted for one in self.records):
            return None
        old, new = (work_of(one, one.rounds[0]) / one.rounds[0].steps for one in self.records)
        if math.isclose(old, new, rel_tol=_SIZE_TOLERANCE):
            return None
        return f"a step has {old:,.0f} samples on the base and {new:,.0f} on the head"

    @property
    def have_one_unit(self) -> bool:
        """Whether the work in the two sides' steps is known to be comparable."""
        return unit_of(self.records[0]) == unit_of(self.records[1])

    def _work_ratio(self) -> float:
        """The base's work over the head's, so that times are compared for the same work."""
        if not self.have_one_unit:
            return 1.0
        base, head = (work_of(record, record.rounds[-1]) for record in self.records)
        return base / head


def _readings(member: Member) -> Readings:
    readings = readings_of(member.round)
    if not member.host.kind.has_reference:
        readings["start"] = member.round.compile_s
    if member.score:
        readings["accuracy"] = member.score.accuracy
    return readings
