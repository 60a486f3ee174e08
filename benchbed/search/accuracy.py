"""The batch size and learning rate that reach an accuracy soonest. One rate would be unfair to
large batches, so the two are searched together."""

import math
from functools import partial
from statistics import fmean

from msgspec.structs import replace

from benchbed.search.budget import Budget
from benchbed.search.tries import Tries, Tuning
from benchbed.spec import Case, Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.record import Record
from benchbed.subjects.base import Subject
from benchbed.supervisor.member import Member
from benchbed.supervisor.passes import Extras
from benchbed.supervisor.rounds import lone_round

Point = tuple[int, int]  # places among the batch sizes and the rates

SEEDS = 3
_FINALISTS = 3
_SHARE_FOR_SEEDS = 0.3  # of the budget
_CHECKS_AN_EPOCH = 10
_USUAL_EPOCH_STEPS = 1000  # for batches that do not say how many they are
_PATIENCE, _FINALISTS_PATIENCE = 1.25, 3.0  # times the best so far
_MOVES = [(0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, -1)]


class AccuracySearch:
    """Walks the grid from its middle, to the best of each point's neighbours."""

    def __init__(
        self,
        tries: Tries,
        case: Case,
        sizes: list[int],
        rates: list[float],
        rows: int | None,
        budget: Budget,
    ) -> None:
        """`rows` is None for a user's Step, whose batches make an epoch."""
        self._tries, self._case, self._sweep = tries, case, tries.host.sweep
        self._sizes, self._rates, self._rows = sorted(sizes), sorted(rates), rows
        self._budget = budget
        self._is_out_of_time = False
        self._records: dict[Point, list[Record]] = {}
        self._step_s: dict[int, float] = {}  # by batch size

    def run(self) -> Tuning:
        tuning = Tuning()
        try:
            self._walk()
            leaders = sorted(self._records, key=self._rank)[:_FINALISTS]
            finalists = [point for point in leaders if self.cost(point) < math.inf]
            limit = _FINALISTS_PATIENCE * self._best_cost()
            for point in finalists:
                for seed in range(1, SEEDS):
                    if self._has_time(reserve=0):
                        self.try_point(point, seed, limit)
            self._conclude(tuning, min(finalists, key=self._rank, default=None))
        except CaseFailed as failure:
            tuning.status, tuning.reason, tuning.ended_by = (
                failure.status.value,
                failure.reason,
                "error",
            )
        tuning.tries = sum(map(len, self._records.values()))
        return tuning

    def _walk(self) -> None:
        centre, best = None, (len(self._sizes) // 2, len(self._rates) // 2)
        while best != centre:
            centre = best
            for size, rate in [centre, *((centre[0] + a, centre[1] + b) for a, b in _MOVES)]:
                is_on_grid = 0 <= size < len(self._sizes) and 0 <= rate < len(self._rates)
                is_new = is_on_grid and (size, rate) not in self._records
                if is_new and self._has_time(_SHARE_FOR_SEEDS):
                    self.try_point((size, rate), 0, _PATIENCE * self._best_cost())
            best = min(self._records, key=self._rank)

    def _has_time(self, reserve: float) -> bool:
        """Whether a try like the last one would leave this share of the budget."""
        budget = self._budget
        if self._records and budget.left_s - budget.worker_s < reserve * budget.seconds:
            self._is_out_of_time = True
            return False
        return True

    def try_point(self, point: Point, seed: int, limit_s: float) -> None:
        size, rate = self._sizes[point[0]], self._rates[point[1]]
        case = replace(
            self._case, batch_size=size, learning_rate=rate, seed=(self._case.seed + seed) % 2**32
        )
        answers = {Status.DIVERGED, Status.OUT_OF_MEMORY}
        train = partial(self._train, limit_s=limit_s)
        measure = partial(lone_round, self._tries.host, timing=train, extras=Extras())
        with self._budget.learning_from(workers=1, timed_s=0):
            record = self._tries.record(case, measure, answers)
        self._records.setdefault(point, []).append(record)
        if record.status == Status.OK:
            self._step_s[size] = min(self._step_s.get(size, math.inf), record.rounds[0].step_s)

    def _train(self, member: Member, limit_s: float) -> None:
        """Train until the target, the last epoch, or the time past which the try cannot win."""
        steps_an_epoch = member.opening.pass_steps or _USUAL_EPOCH_STEPS
        if self._rows:
            steps_an_epoch = self._rows // member.record.case.batch_size
        most_steps = (self._sweep.epochs or 1) * steps_an_epoch
        measured, accuracy = member.round, 0.0
        member.begin_timing()
        while member.ok and accuracy < self._sweep.target_accuracy:
            self._is_out_of_time |= self._budget.most_left_s < 0
            if measured.steps and self._budget.most_left_s < 0:
                return
            if measured.seconds >= limit_s or measured.steps >= most_steps:
                return
            # Scoring takes time too, so a long try is scored less often.
            interval = max(steps_an_epoch // _CHECKS_AN_EPOCH, measured.steps // 20)
            goal = measured.steps + max(1, min(interval, steps_an_epoch // 2))
            with member.awake() as worker:
                while measured.steps < goal:
                    member.add(worker.run(min(goal - measured.steps, worker.block_steps(0.25))))
                score = worker.call(Subject.evaluate)
                if score is None and not self._rows:
                    raise CaseFailed(
                        Status.UNSUPPORTED, "a target accuracy needs a Step with score="
                    )
                accuracy = score.accuracy if score else 0
                measured.curve.append((measured.steps, round(measured.seconds, 6), accuracy))

    def _reached(self, record: Record) -> tuple[int, float, float] | None:
        curve = record.rounds[0].curve if record.status == Status.OK else []
        return curve[-1] if curve and curve[-1][2] >= self._sweep.target_accuracy else None

    def cost(self, point: Point) -> float:
        """Steps, at the best step time seen for their batch size, so that noise does not choose."""
        steps = [end[0] if (end := self._reached(r)) else math.inf for r in self._records[point]]
        return fmean(steps) * self._step_s.get(self._sizes[point[0]], math.inf)

    def _best_cost(self) -> float:
        return min(map(self.cost, self._records), default=math.inf)

    def _best_accuracy(self, point: Point) -> float:
        rounds = [one for record in self._records[point] for one in record.rounds]
        return max((accuracy for one in rounds for *_, accuracy in one.curve), default=0)

    def _rank(self, point: Point) -> tuple[float, float]:
        return self.cost(point), -self._best_accuracy(point)

    def _conclude(self, tuning: Tuning, best: Point | None) -> None:
        if self._step_s:
            tuning.fastest_batch_size = max(
                self._step_s, key=lambda size: size / self._step_s[size]
            )
        if best is None or self.cost(best) == math.inf:
            tuning.ended_by = "budget" if self._is_out_of_time else "epochs"
            limit = "the budget" if self._is_out_of_time else f"{self._sweep.epochs} epochs"
            reached = max(map(self._best_accuracy, self._records))
            tuning.reason = (
                f"nothing reached {self._sweep.target_accuracy:.2%} on {SEEDS} seeds within "
                f"{limit}; the best accuracy seen was {reached:.2%}"
            )
            return
        rounds = [record.rounds[0] for record in self._records[best]]
        tuning.ended_by = "budget" if self._is_out_of_time else "no better neighbour"
        tuning.recommended_batch_size = self._sizes[best[0]]
        tuning.recommended_learning_rate = self._rates[best[1]] if self._rows else None
        if not self._records[best][0].uncounted:
            tuning.samples_per_s = fmean(sum(one.block_samples) / one.seconds for one in rounds)
        tuning.time_to_target_s = fmean(one.seconds for one in rounds)
        tuning.time_to_target_with_compile_s = fmean(one.seconds + one.compile_s for one in rounds)
