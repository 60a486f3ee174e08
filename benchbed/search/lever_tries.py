"""Times combinations of levers against the code as it is, and stores them as a run."""

import time
from contextlib import ExitStack
from statistics import fmean

from benchbed.analysis.lever_rounds import PLAIN, Combination, JudgedTries, peak_bytes
from benchbed.search.combinations import (
    adds_workers,
    is_slow_to_build,
    may_harm_later,
    precision_of,
)
from benchbed.search.lever_budget import LeverBudget
from benchbed.search.tries import Tries
from benchbed.spec import Case, Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.levers import with_levers
from benchbed.spec.record import Record
from benchbed.stats.standing import LEAST_GAIN
from benchbed.supervisor.groups import Meanwhile, add_rounds
from benchbed.supervisor.host import Host
from benchbed.supervisor.member import new_record
from benchbed.supervisor.passes import Extras
from benchbed.supervisor.stretches import Length
from benchbed.sweep.progress import Progress

_MORE_MEMORY = 1.2  # a smaller rise in the peak decides nothing
_BUILDING_DOUBT = 3  # a try may take so many times as long to build as the plain code
# A short round leaves out the start of a loader's processes, which comes again in each epoch.
WORKERS_FLATTERY = 1.1
_FAR_SLOWER = 0.6  # than the plain code. What such a try costs says little of the others


class LeverTries(JudgedTries):
    def __init__(
        self,
        tries: Tries,
        plain: Case,
        stored: list[Record],
        progress: Progress,
        budget: LeverBudget,
    ) -> None:
        self.budget = budget
        self.unaffordable: list[Combination] = []
        self._tries, self._plain, self._progress = tries, plain, progress
        self.length: Length = tries.length
        super().__init__({})
        for record in stored:
            names = tuple(tries.host.settings.levers(record.case) or ())
            if record.id == self.case(names).id and (names or record.status == Status.OK):
                self.records[names] = record

    @property
    def skipped(self) -> list[Combination]:
        """Those that the budget has not reached."""
        return [one for one in dict.fromkeys(self.unaffordable) if one not in self.records]

    def round_s(self, combinations: list[Combination], rounds: int = 1) -> float:
        """What so many rounds of these tries and of the plain code are likely to take."""
        return self.budget.rounds_s(rounds * (len(combinations) + 1), self._timed_s(combinations))

    def _timed_s(self, combinations: list[Combination]) -> float:
        """Of one worker, on average."""
        if not self.length.later_steps:
            return self.length.seconds
        return self.length.later_steps * fmean(map(self.step_s, (PLAIN, *combinations)))

    def step_s(self, combination: Combination) -> float:
        """For as many samples as a step of the plain code has."""
        rounds = self.records[combination].rounds
        return rounds[-1].step_s / self.step_size(combination) if rounds else 0.0

    def step_size(self, combination: Combination) -> int:
        """In steps of the plain code. Under `steps-per-execution`, a step is several of those."""
        firsts = [one for key in (combination, PLAIN) for one in self.records[key].rounds[:1]]
        sizes = [sum(one.block_samples) / one.steps for one in firsts if one.steps]
        return max(1, round(sizes[0] / sizes[1])) if len(sizes) == 2 else 1

    def case(self, combination: Combination) -> Case:
        return with_levers(self._plain, list(combination))

    def try_once(
        self,
        combinations: list[Combination],
        seconds: float,
        host: Host | None = None,
        meanwhile: Meanwhile | None = None,
    ) -> None:
        """Give a round to those that have none, in turns with the plain code. If they do not all
        fit into `seconds`, those with the most levers go first. A search gets at least one try."""
        new = [one for one in combinations if one not in self.records]
        new.sort(key=lambda one: (not is_slow_to_build(one), may_harm_later(one), -len(one)))
        room = len(new)
        while room > (0 if self.tried else 1) and self.round_s(new[:room]) > seconds:
            room -= 1
        # A short time is spent in parts, so that the first can correct the plan.
        is_tight = _BUILDING_DOUBT * self.round_s(new[:room]) > seconds
        if (
            is_tight
            and not is_slow_to_build(new[0] if new else ())
            and room > (first := self.budget.at_once // 2) > 0
        ):
            began = time.monotonic()
            self.add_rounds(new[:first], 1, host, meanwhile)
            self.try_once(new[first:], seconds - (time.monotonic() - began), host)
            return
        self.unaffordable += new[room:]
        new = new[:room]
        if new or PLAIN not in self.records:
            self.add_rounds(new, 1, host, meanwhile)

    def add_rounds(
        self,
        combinations: list[Combination],
        count: int,
        host: Host | None = None,
        meanwhile: Meanwhile | None = None,
    ) -> None:
        """Raises CaseFailed if the plain code fails."""
        host, group = host or self._tries.host, []
        for one in (PLAIN, *combinations):
            if one not in self.records:
                self.records[one] = new_record(host, self.case(one))
            group.append(self.records[one])
        self._progress.extend(count * len(group))
        extras = Extras(twin=False)  # the plain code is what each is compared with
        opened, worker_s = self._progress.opened, self.budget.worker_s
        with ExitStack() as stack:
            does_more = meanwhile and self.budget.has_many_cores
            if not (does_more or any(map(is_slow_to_build, combinations))):
                timed_s = self._timed_s(combinations)
                stack.enter_context(self.budget.learning_from(count * len(group), timed_s))
            add_rounds(host, [group] * count, self._keep, self.length, opened, extras, meanwhile)
        plain = self.records[PLAIN]
        if plain.status != Status.OK:
            raise CaseFailed(plain.status, str(plain.reason))
        if any(self.gain(one) < _FAR_SLOWER for one in combinations):
            self.budget.worker_s = min(worker_s, self.budget.worker_s)

    def _keep(self, record: Record, _: bytes | None) -> None:
        self.keep(record)
        self._progress.finished(record)

    def keep(self, record: Record) -> None:
        self._tries.keep(record)

    def fresh_rounds(self, combination: Combination) -> int:
        """Leaves out the first round, because the try may have been chosen for a lucky one."""
        return max(0, len(self.records[combination].rounds) - 1)

    def _likely_gain(self, combination: Combination) -> float:
        is_flattered = adds_workers(combination) and not self.fresh_rounds(combination)
        return self.gain(combination) / (WORKERS_FLATTERY if is_flattered else 1)

    def best(self, candidates: list[Combination]) -> Combination | None:
        """Of those that are nearly as fast as the fastest, the one that changes least."""
        gains = {one: self._likely_gain(one) for one in candidates if self.gain(one) >= LEAST_GAIN}
        if not gains:
            return None

        def change(one: Combination) -> tuple:
            is_large = (peaks[one] or 0) > _MORE_MEMORY * least_bytes
            is_low = precision_of(one) != "float32"
            return is_low, is_large, is_slow_to_build(one), len(one), -gains[one]

        good = [one for one in gains if gains[one] >= max(gains.values()) / LEAST_GAIN]
        peaks = {one: peak_bytes(self.rows(one)[0]) for one in good}
        least_bytes = min(filter(None, peaks.values()), default=0)
        return min(good, key=change)
