"""Which cases get another round, with which others, and when to stop."""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from benchbed.analysis import answers
from benchbed.analysis.heap_luck import LEAST_ROUNDS_WITH_LUCK
from benchbed.analysis.row import Row
from benchbed.analysis.rows import record_row
from benchbed.analysis.speedups import add_speedups, share_noise
from benchbed.analysis.training import pairs_to_compare
from benchbed.spec import Case, Status
from benchbed.spec.record import Record
from benchbed.spec.sweep import Sweep
from benchbed.spec.text import plus_minus
from benchbed.stats.speedups import Interval, rounds_needed
from benchbed.stats.standing import settling_width
from benchbed.supervisor.console import warn
from benchbed.supervisor.groups import MOST_MEMBERS, Keep, add_rounds
from benchbed.supervisor.host import Host
from benchbed.supervisor.member import new_record
from benchbed.supervisor.peaks import Peaks
from benchbed.supervisor.stretches import is_long, round_length
from benchbed.supervisor.training import Baseline, Version, curve_seconds
from benchbed.sweep.progress import Progress

FIRST_STAGE = 3  # rounds
_USUAL_OPENING_S = 0.5
_LONGEST_ADVISED_S = 7200
_BUDGET_A_CASE_S, _LONG_BUDGET_A_CASE_S = 5.5, 15


def default_budget(sweep: Sweep, cases: int) -> float:
    """The seconds after which no more rounds are added."""
    if sweep.budget:
        return sweep.budget
    if is_long(sweep):
        return _LONG_BUDGET_A_CASE_S * cases
    return _BUDGET_A_CASE_S * cases * max(1, sweep.round_seconds / 0.5)


def rival_sets(cases: Iterable[Case], sweep: Sweep) -> list[list[list[Case]]]:
    """For each device, the cases that differ in backend or baseline alone. They share a group."""
    devices: dict[tuple, dict[tuple, list[Case]]] = {}
    for case in cases:
        free = ["backend", *sweep.baseline]
        if "subject" in sweep.baseline:
            free += [name for name, _ in case.own_axes]
        key = tuple(value for axis, value in case.axes.items() if axis not in free)
        devices.setdefault((case.device,), {}).setdefault(key, []).append(case)
    return [list(sets.values()) for sets in devices.values()]


class Goal(NamedTuple):
    """Cases that get their further rounds together, until each has had so many."""

    cases: list[Case]
    rounds: int


class Schedule:
    """Records are fetched with `load` for a round, and handed to `keep` after it."""

    def __init__(
        self,
        host: Host,
        cases: list[Case],
        load: Callable[[Case], Record | None],
        keep: Keep,
        progress: Progress | None = None,
    ) -> None:
        self._host, self._sweep = host, host.sweep
        self._load, self._keep, self._progress = load, keep, progress
        self._length = round_length(host.sweep)
        self._peaks = Peaks(host, cases)
        self._cases = {case.id: case for case in cases}
        self._rows: dict[Case, Row] = {}  # of the cases that are ok so far
        self._rounds = dict.fromkeys(cases, 0)  # of the cases that may get more
        self._cost_s: dict[Case, float] = {}
        self._known_widths: dict[Case, float] | None = None  # until the next record comes in
        for case in cases:
            if record := load(case):
                self._note(record)

    def run(self, began: float, budget_s: float) -> None:
        """`began` is on the monotonic clock. The first stage may overrun the budget."""
        sweep, fixed = self._sweep, self._sweep.fixed_rounds
        planned_rounds = (fixed or FIRST_STAGE) * max(1, len(self._cases))
        self._length = round_length(sweep, budget_s if sweep.budget else None, planned_rounds)
        # A budget that the user gives may cut the first stage to the two rounds of an interval.
        least = fixed or (2 if sweep.budget else FIRST_STAGE)
        was_finished = not self._owed(least)
        self._on_plan(sum(max(0, least - count) for count in self._rounds.values()))
        while due := self._owed(least):
            self._add_round(due, planned=least)
            if least > 1 and set(self._rounds.values()) == {1}:
                self._show_first_answer()
        if not (fixed or sweep.budget or was_finished):
            self._pursue(self._goals_of_heap_luck(), math.inf)
        self._compare_trainings()
        if not fixed and (sweep.budget or not was_finished):
            self._sharpen(began + budget_s)

    def _show_first_answer(self) -> None:
        rows = list(self._rows.values())
        is_unchecked = any(pairs_to_compare(rows, self._sweep.baseline))
        caveat = ", and before checking that they train alike" if is_unchecked else ""
        counted = [row for row in rows if row.samples_per_s and row.is_ranked]
        for title, lines in answers.fastest(counted) if self._progress else ():
            warn(f"Provisional, after one round{caveat}. {title}: {lines[0]}")

    def _compare_trainings(self) -> None:
        """Find whether each case trains like its baseline, unless its record already says so."""
        owed: dict[Case, list[Record]] = {}
        for row, base in pairs_to_compare(list(self._rows.values()), self._sweep.baseline):
            record = self._record(self._cases[str(row.id)])
            if not (record.training and record.training.baseline == base.id):
                owed.setdefault(self._cases[str(base.id)], []).append(record)
        self._on_plan(sum(map(len, owed.values())))
        for base_case, records in owed.items():
            with Baseline(Version(self._host, base_case), curve_seconds(self._sweep)) as baseline:
                for record in records:
                    found = baseline.compare(Version(self._host, self._cases[record.id]))
                    record.training = replace(found, baseline=base_case.id)
                    self._keep(record, None)

    def _sharpen(self, deadline: float) -> None:
        """Settle what the answer leaves open, and then narrow the speed-ups, while time is left."""
        first_stage = [Goal(cases, FIRST_STAGE) for cases in self._families()]
        self._pursue(first_stage, deadline)
        while True:
            if self._pursue(self._goals_of_open_comparisons(), deadline):
                continue
            if not self._pursue(self._goals_of_wide_speedups(), deadline):
                break
        # The last look may have been narrow by luck. One more round makes up for stopping there.
        if not self._goals_of_wide_speedups():
            compared = [cases for cases in self._families() if len(cases) > 1]
            self._add_affordable_round(compared, deadline)

    def _pursue(self, goals: list[Goal], deadline: float) -> bool:
        """Gives whether any round was added.

        It does not look at the intervals on the way, since stopping at the first lucky one would
        make them too narrow.
        """
        has_added = False
        while True:
            unmet = [goal.cases for goal in goals if self._is_unmet(goal)]
            if not self._add_affordable_round(unmet, deadline):
                return has_added
            has_added = True

    def _is_unmet(self, goal: Goal) -> bool:
        """A case that has failed meanwhile is owed nothing."""
        return any(self._rounds.get(case, goal.rounds) < goal.rounds for case in goal.cases)

    def _goals_of_heap_luck(self) -> list[Goal]:
        goals = []
        for cases in self._families():
            if any(self._rows[case].heap_luck for case in cases):
                goals.append(Goal(cases, LEAST_ROUNDS_WITH_LUCK))
        return goals

    def _goals_of_open_comparisons(self) -> list[Goal]:
        self._widths()  # it finds the noise and the baselines
        rows = [row for row in self._rows.values() if row.is_ranked]
        same_baseline: dict[Row, list[Case]] = {}
        for case, row in self._rows.items():
            same_baseline.setdefault(row.baseline or row, []).append(case)

        goals = []
        for found in answers.open_comparisons(rows, self._sweep.baseline):
            width = found.ratio.half_width or 0
            if width <= self._sweep.within:
                continue
            # The cases that share a baseline stay together, so that they meet the same drift.
            bases = {row.baseline or row for pair in found.pairs for row in pair}
            cases = [case for base in bases for case in same_baseline[base]]
            rounds = self._least_rounds(cases)
            needed = rounds_needed(rounds, width, settling_width(found.ratio))
            # One stalled round asks for far more rounds than it takes to outweigh it.
            goals.append(Goal(cases, min(max(needed, rounds + 1), 2 * rounds)))
        return goals

    def _goals_of_wide_speedups(self) -> list[Goal]:
        targets = self._targets()
        goals = []
        for cases in self._families():
            more = max(targets.get(case, 0) - self._rounds[case] for case in cases)
            if more > 0:
                goals.append(Goal(cases, self._least_rounds(cases) + more))
        return goals

    def _families(self) -> list[list[Case]]:
        """The cases that share a named baseline, or else a device. The least measured come first.

        A family meets the same drift, so that its throughputs compare as its speed-ups do.
        """
        self._widths()  # it finds the baselines
        families: dict[str | None, list[Case]] = {}
        for case, row in self._rows.items():
            key = (row.baseline or row).id if self._sweep.baseline else case.device
            families.setdefault(key, []).append(case)
        return sorted(families.values(), key=self._least_rounds)

    def _least_rounds(self, cases: list[Case]) -> int:
        return min(self._rounds[case] for case in cases)

    def _add_affordable_round(self, wanted: list[list[Case]], deadline: float) -> bool:
        """Each list of cases is taken whole or not at all, in their order, as the time allows."""
        left_s = deadline - time.monotonic()
        chosen: set[Case] = set()
        for cases in wanted:
            new = (set(cases) & self._rounds.keys()) - chosen
            cost_s = sum(self._cost_s[case] for case in new)
            if cost_s <= left_s:
                chosen |= new
                left_s -= cost_s
        if chosen:
            self._on_plan(len(chosen))
            self._add_round([case for case in self._rounds if case in chosen])
        return bool(chosen)

    def _on_plan(self, more_rounds: int) -> None:
        if self._progress:
            self._progress.extend(more_rounds)

    def _owed(self, rounds: int) -> list[Case]:
        return [case for case, count in self._rounds.items() if count < rounds]

    def _widths(self) -> dict[Case, float]:
        """The relative half-width of each speed-up's interval."""
        if self._known_widths is None:
            rows = list(self._rows.values())
            share_noise(rows)
            add_speedups(rows, self._sweep.baseline)
            self._known_widths = {}
            for case, row in self._rows.items():
                if row.speedup and row.baseline is not row:
                    interval = Interval(row.speedup, row.speedup_low, row.speedup_high)
                    self._known_widths[case] = interval.half_width or 0
        return self._known_widths

    def _targets(self) -> dict[Case, int]:
        return {
            case: rounds_needed(self._rounds[case], width, self._sweep.within)
            for case, width in self._widths().items()
        }

    def _add_round(self, due: list[Case], planned: int = 0) -> None:
        def keep(record: Record, weights: bytes | None) -> None:
            if record.status != Status.OK:
                self._on_plan(-max(0, planned - self._rounds[self._cases[record.id]] - 1))
            elif record.flops_per_step and self._sweep.stats and record.ranks == 1:
                record.peak_flops_per_s = record.peak_flops_per_s or self._peaks.of(record.case)
            self._keep(record, weights)
            self._note(record)

        # In a new order each time, so that drift spreads over all the groups.
        batches = list(self._batches(due))
        for sets in random.Random().sample(batches, len(batches)):
            began, cases = time.monotonic(), [case for rivals in sets for case in rivals]
            add_rounds(
                self._host,
                [list(map(self._record, rivals)) for rivals in sets],
                keep,
                self._length,
                self._progress.opened if self._progress else lambda _: None,
            )
            self._cost_s |= dict.fromkeys(cases, (time.monotonic() - began) / len(cases))

    def _batches(self, due: list[Case]) -> Iterator[list[list[Case]]]:
        """Split the cases into groups, in the same way in every round, so that pairs repeat."""
        for sets in rival_sets(due, self._sweep):
            batch: list[list[Case]] = []
            for rivals in sets:
                if batch and sum(map(len, batch)) + len(rivals) > MOST_MEMBERS:
                    yield batch
                    batch = []
                batch.append(rivals)
            yield batch

    def _record(self, case: Case) -> Record:
        stored = self._load(case) if self._rounds[case] else None
        return stored or new_record(self._host, case)

    def _note(self, record: Record) -> None:
        case, self._known_widths = self._cases[record.id], None
        if record.status == Status.OK:
            self._rounds[case], self._rows[case] = len(record.rounds), record_row(record)
            self._rows[case].record = None  # a long sweep's records stay on disk
            timed_s = record.rounds[-1].seconds
            self._cost_s.setdefault(case, timed_s + _USUAL_OPENING_S)
        else:
            self._rounds.pop(case, None)
            self._rows.pop(case, None)

    def outcome(self) -> str | None:
        """What was reached, and what the target would take. None if no precision was asked for."""
        widths, within = self._widths(), self._sweep.within
        if self._sweep.fixed_rounds or not widths:
            return None
        usual, widest = (plus_minus(f(widths.values())) for f in (statistics.median, max))
        reached = f"The speed-ups' intervals are typically {usual}, and {widest} at the widest"
        if usual == widest:
            reached = f"Each speed-up's interval is {usual} or narrower"
        if max(widths.values()) <= within:
            return f"{reached}."
        targets = self._targets()
        more_rounds = max(targets[case] - self._rounds[case] for case in targets)
        more_s = more_rounds * sum(self._cost_s[case] for case in self._rounds)
        if more_s > _LONGEST_ADVISED_S:
            return f"{reached}. Narrowing them to {plus_minus(within)} would take hours here."
        return (
            f"{reached}. To narrow them to {plus_minus(within)}, add rounds with --resume "
            f"--budget {math.ceil(more_s)}, and give this run's folder as --out."
        )
