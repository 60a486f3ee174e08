"""The largest batch that fits, the fastest, and the smallest that is nearly as fast."""

import math
import time
from functools import partial

from msgspec.structs import replace

from benchbed.analysis import coverage
from benchbed.analysis.row import Row
from benchbed.analysis.rows import record_row
from benchbed.analysis.speeds import how_to_count
from benchbed.analysis.speedups import ranked, ratio, share_noise
from benchbed.search.budget import Budget
from benchbed.search.size_answer import NEARLY, comparison, is_unsettled, recommended
from benchbed.search.tries import Tries, Tuning
from benchbed.spec import Case, Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.record import Record
from benchbed.supervisor.groups import add_round, add_rounds

MARGIN = 0.05  # below the largest that fitted: a long run needs more memory than a short one
_CLOSE_ENOUGH = 1.03  # between a size that fits and one that does not
_PLATEAU_TRIES, _PLATEAU_GAIN = 3, 1.05
_FALLEN = 0.6  # of the best speed so far. No larger batch is likely to recover from that
_SHARE_FOR_FINALS = 0.35  # of the budget
_UNTIMED_STEPS = 40
_MOST_FINALISTS = 4
_FINAL_ROUNDS = 3
_MOST_FINAL_ROUNDS = 6  # if three cannot tell the recommended size from the fastest


class BatchSizeSearch:
    """Starts at the case's batch size. `most` is the data's size, or the user's bound."""

    def __init__(
        self, tries: Tries, case: Case, most: int, bound_name: str, budget: Budget
    ) -> None:
        self._budget = budget
        self._costs: dict[int, float] = {}  # the seconds that each size's try has taken
        self._is_out_of_time = False
        self._tries, self._case, self._sweep = tries, case, tries.host.sweep
        self._most, self._bound_name = most, bound_name
        self._fits: dict[int, Record] = {}
        self._too_large: list[int] = []
        self._count = 0
        self._last_reason: str | None = None

    def run(self) -> Tuning:
        tuning, size = Tuning(), min(self._case.batch_size, self._most)
        try:
            while size:
                self._try(size)
                size = self._affordable(self._next_size())
            tuning.ended_by = self._ending()
            if not self._fits:
                status = Status.OUT_OF_MEMORY if self._too_large else Status.UNSUPPORTED
                why = f": {self._last_reason}" if self._last_reason else ""
                raise CaseFailed(status, f"not even a batch of 1 can be run{why}")
            largest = max(self._fits)
            if tuning.ended_by == "memory":
                largest = max(1, math.floor(largest * (1 - MARGIN)))
            if tuning.ended_by != "uncounted samples":
                tuning.largest_batch_size = largest
            if uncounted := self._uncounted():
                tuning.reason = (
                    "no batch size is recommended, because the samples could not be counted: "
                    f"{how_to_count(uncounted)}"
                )
            else:
                self._choose(tuning, largest)
        except CaseFailed as failure:
            tuning.status, tuning.reason, tuning.ended_by = (
                failure.status.value,
                failure.reason,
                "error",
            )
        tuning.tries = self._count
        return tuning

    def _try(self, size: int) -> None:
        self._count += 1
        answers = {Status.OUT_OF_MEMORY}
        if self._fits:  # a loader with no whole batch; a first try that is declined is a failure
            answers.add(Status.UNSUPPORTED)
        case = replace(self._case, batch_size=size)
        measure = partial(add_round, self._tries.host, length=self._tries.length)
        began = time.monotonic()
        record = self._tries.record(case, measure, answers)
        stored_s = sum(one.compile_s + one.seconds for one in record.rounds[:1])
        self._costs[size] = max(time.monotonic() - began, stored_s)
        if record.status == Status.OUT_OF_MEMORY:
            self._too_large.append(size)
            self._last_reason = record.reason
        elif record.status == Status.UNSUPPORTED:
            self._most, self._bound_name = max(self._fits), "data"
        elif record.first_batch and record.first_batch < size and self._holds_all_data(record):
            self._most, self._bound_name = record.first_batch, "data"
        else:
            self._fits[size] = record

    def _affordable(self, size: int) -> int:
        """The size, or 0 if its try would leave too little time for the finalists."""
        if not (size and self._fits):
            return size
        reserve_s = _SHARE_FOR_FINALS * self._budget.seconds
        self._is_out_of_time = self._likely_cost(size) > self._budget.left_s - reserve_s
        return 0 if self._is_out_of_time else size

    def _likely_cost(self, size: int) -> float:
        """A larger batch lengthens the untimed steps, of which a try takes a fixed number."""
        largest = max(self._fits)
        more_step_s = self._fits[largest].rounds[0].step_s * max(0, size / largest - 1)
        return self._costs[largest] + _UNTIMED_STEPS * more_step_s

    def _holds_all_data(self, record: Record) -> bool:
        """Whether a first batch that is too small means that the data has no more rows."""
        if record.rounds[0].pass_steps == 1:
            return True
        return any(earlier.first_batch == size for size, earlier in self._fits.items())

    def _uncounted(self) -> Record | None:
        return next((record for record in self._fits.values() if record.uncounted), None)

    def _next_size(self) -> int:
        """The next batch size to try, or 0 if the search is over."""
        if not self._fits:
            return min(self._most, min(self._too_large) // 2 if self._too_large else self._most)
        low, guess = max(self._fits), self._extrapolated_limit()
        if high := min(self._too_large, default=0):
            if high <= max(low + 1, low * _CLOSE_ENOUGH):
                return 0
            only_just_missed = len(self._too_large) == 1 and high > 1.3 * low and guess > 0.9 * high
            return max(low + 1, round(0.92 * high if only_just_missed else math.sqrt(low * high)))
        # Without a limit, the host's memory is everyone's, and is not filled just to find its end.
        has_bound = self._case.on_gpu or self._sweep.memory_limit
        has_peaked = self._is_level() or self._has_fallen()
        if low >= self._most or (not has_bound and (has_peaked or self._uncounted())):
            return 0
        size = low * (8 if self._is_level() else 2)
        if guess < size:
            is_creeping = sum(other > low / 1.1 for other in self._fits) > 1
            size = max(round(0.98 * guess), math.ceil(low * (1.3 if is_creeping else 1.04)))
        return min(size, self._most)

    def _ending(self) -> str:
        if self._is_out_of_time:
            return "budget"
        if self._too_large:
            return "memory"
        if self._uncounted() and max(self._fits) < self._most:
            return "uncounted samples"
        return self._bound_name if max(self._fits, default=0) >= self._most else "plateau"

    def _speeds(self) -> dict[int, float]:
        """The samples a second of each try."""
        speeds = {}
        for size in sorted(self._fits):
            first = self._fits[size].rounds[0]
            speeds[size] = sum(first.block_samples) / first.seconds
        return speeds

    def _is_level(self) -> bool:
        speeds = list(self._speeds().values())
        earlier, latest = speeds[:-_PLATEAU_TRIES], speeds[-_PLATEAU_TRIES:]
        return bool(earlier) and max(latest) <= _PLATEAU_GAIN * max(earlier)

    def _has_fallen(self) -> bool:
        speeds = list(self._speeds().values())
        return speeds[-1] < _FALLEN * max(speeds)

    def _extrapolated_limit(self) -> float:
        """The batch size at which memory would be full, going by two tries."""
        sizes = sorted(self._fits)
        smaller = [size for size in sizes if size <= sizes[-1] / 1.5]
        if not smaller:
            return math.inf
        usages = [self._fits[size].rounds[0].usage for size in (smaller[-1], sizes[-1])]
        used = [u.device_memory.peak if u.device_memory else u.peak_rss_bytes or 0 for u in usages]
        room = self._sweep.memory_limit or (usages[1].gpu.memory_bytes if usages[1].gpu else None)
        if not room or used[1] <= used[0]:
            return math.inf
        return sizes[-1] + (room - used[1]) * (sizes[-1] - smaller[-1]) / (used[1] - used[0])

    def _choose(self, tuning: Tuning, largest: int) -> None:
        if (
            self._speeds()[max(self._fits)] >= NEARLY * max(self._speeds().values())
            and largest not in self._fits
            and self._likely_cost(largest) < self._budget.left_s / 2
        ):
            self._try(largest)
        speeds = {size: speed for size, speed in self._speeds().items() if size <= largest}
        if not speeds:
            raise CaseFailed(Status.OUT_OF_MEMORY, f"batch {largest} fits only now and then")
        fastest = max(speeds, key=speeds.__getitem__)
        near = [size for size, speed in speeds.items() if speed >= 0.85 * speeds[fastest]]
        rivals = [size for size in near[: _MOST_FINALISTS - 1] if size != fastest]
        while len(rivals) > 1 and self._rounds_that_fit([*rivals, fastest]) < _FINAL_ROUNDS:
            rivals.remove(min(rivals, key=speeds.__getitem__))
        rows = self._final_rows(sorted([*rivals, fastest]))
        if coverage.timed_steps(rows):
            tuning.coverage = coverage.about_comparison(rows)
        for row in rows:
            if not (row.is_ranked and row.samples_per_s):
                why = row.speed_note or "its samples could not be counted"
                tuning.reason = f"no batch size is recommended: at batch {row.batch_size}, {why}"
                return

        best = ranked(rows)[0]
        chosen = recommended(rows)
        share = ratio(chosen, best)
        assert share
        tuning.fastest_batch_size = best.batch_size
        tuning.recommended_batch_size = chosen.batch_size
        tuning.samples_per_s = chosen.samples_per_s
        tuning.share_of_fastest = share.value
        tuning.share_of_fastest_low = share.low
        tuning.share_of_fastest_high = share.high
        tuning.comparison = comparison(rows)

    def _final_rows(self, sizes: list[int]) -> list[Row]:
        """A second stage is taken whole, since stopping at a lucky interval would narrow it."""
        rows = self._measure_again(sizes, min(_FINAL_ROUNDS, self._rounds_that_fit(sizes)))
        more_rounds = _MOST_FINAL_ROUNDS - _FINAL_ROUNDS
        if is_unsettled(rows) and self._rounds_that_fit(sizes) >= more_rounds:
            return self._measure_again(sizes, _MOST_FINAL_ROUNDS)
        return rows

    def _rounds_that_fit(self, sizes: list[int]) -> int:
        return max(0, int(self._budget.left_s / sum(self._costs[size] for size in sizes)))

    def _measure_again(self, sizes: list[int], rounds: int) -> list[Row]:
        """Time the finalists in turns. Their first rounds are left out if there are others, because
        a size may have been chosen for a lucky one."""
        # Each is known to fit the limit, and without one they can share a group.
        host = self._tries.host.with_sweep(replace(self._sweep, memory_limit=None))
        records = [self._fits[size] for size in sizes]
        while due := [r for r in records if r.status == Status.OK and len(r.rounds) <= rounds]:
            began = time.monotonic()
            add_rounds(host, [due], self._tries.keep, self._tries.length)
            if time.monotonic() - began > self._budget.most_left_s:
                break
        for record in records:
            if record.status != Status.OK:
                raise CaseFailed(
                    record.status, f"at batch {record.case.batch_size}, {record.reason}"
                )
        rows = [record_row(replace(one, rounds=one.rounds[1:] or one.rounds)) for one in records]
        share_noise(rows)
        return rows
