"""The search for the levers that make a user's code fastest and leave its training alone."""

import math
import time
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from benchbed.search import combinations
from benchbed.search.combinations import Combination
from benchbed.search.lever_budget import LeverBudget
from benchbed.search.lever_finals import Finals
from benchbed.search.lever_survey import Survey, survey_code
from benchbed.search.lever_tries import PLAIN, WORKERS_FLATTERY, LeverTries
from benchbed.search.patches import Patch
from benchbed.search.tries import Tries
from benchbed.spec import BenchbedError, Case
from benchbed.spec.errors import CaseFailed
from benchbed.spec.levers import (
    AXIS,
    NONE,
    in_order,
    lever,
    read_levers,
    split_levers,
    with_levers,
)
from benchbed.spec.sweep import Sweep
from benchbed.stats.standing import LEAST_GAIN
from benchbed.store.folder import RunFolder
from benchbed.subjects import kind_of
from benchbed.supervisor.console import warn
from benchbed.supervisor.host import Host
from benchbed.supervisor.stretches import Length
from benchbed.sweep.plan import plan
from benchbed.sweep.progress import Progress
from benchbed.sweep.runner import begin_run

_BUDGET_TO_TRY = 150  # a try is timed for this part of the budget
_LEAST_TRY_S = 1.0
_LOADING_MATTERS, _LOADING_RULES = 0.05, 0.5  # shares of a step's time
_LEAST_S_TO_COMPILE = 90
_FULL_SETS_AT_FIRST = 3
_LONGEST_COVERED_PASS_S = 3.0  # with its margin
_MARGIN = 1.5  # on a time that is planned for


@dataclass
class Found:
    survey: Survey
    tries: LeverTries
    best: Combination | None = None
    best_same: Combination | None = None  # if the best is only `close`
    unchecked: list[Combination] = field(default_factory=list)  # finalists, for want of time
    enough_budget_s: float = 0  # to go on with
    patches: dict[Combination, Patch] = field(default_factory=dict)  # that the finals have run
    left_out: dict[str, str] = field(default_factory=dict)  # levers that apply, with the reason


def search_levers(sweep: Sweep, folder: RunFolder, resume: bool) -> Found:
    began = time.monotonic()
    if not kind_of(sweep).takes_levers:
        raise BenchbedError(
            "faster needs your own code: `benchbed faster -- python train.py`, or a file of "
            "subjects. For the built-in model, compare its modes with `benchbed run --mode`."
        )
    if sweep.epochs:
        raise BenchbedError("faster times stretches of steps: leave out epochs")
    folder.check_usable(resume)
    with Host(replace(sweep, baseline={AXIS: NONE}), compares=True) as host:
        # The driver compiles cuDNN's kernels for seconds in each new cache, whatever the levers.
        host.shared_caches = ["CUDA_CACHE_PATH"]
        plain, allowed = _one_case(host)
        software = {plain.backend: found} if (found := host.servers.software(plain.backend)) else {}
        budget = LeverBudget(sweep.budget, began, host.machine.cpus)
        budget.try_s = sweep.seconds or max(_LEAST_TRY_S, budget.seconds / _BUDGET_TO_TRY)
        length = Length(budget.try_s, is_limit=not sweep.seconds)
        try:
            with budget.learning_from(workers=1, timed_s=0):
                survey = host.fitted(plain, partial(survey_code, host, plain, allowed))
            with folder.lock(resume), Progress(0, lambda: budget.left_s) as progress:
                keeper = begin_run(folder, host, [], software, command="faster")
                stored = list(folder.records([], warn))
                tries = LeverTries(
                    Tries(host, folder, keeper, length), plain, stored, progress, budget
                )
                return _Search(host, Found(survey, tries)).run()
        except CaseFailed as failure:
            reason = f"{plain.subject} cannot be timed as it is: {failure.reason}"
            raise CaseFailed(failure.status, reason) from None


def _one_case(host: Host) -> tuple[Case, list[str]]:
    """The case to speed up, and the levers that the user has limited the search to."""
    sweep = host.sweep
    own_axes = {name: values for name, values in sweep.own_axes.items() if name != AXIS}
    typed = ",".join(map(str, sweep.own_axes.get(AXIS, ()))).replace("+", ",").split(",")
    allowed = [name for part in typed if part.strip() for name in split_levers(read_levers(part))]
    cases = plan(host.with_sweep(replace(sweep, own_axes=own_axes)))
    case = next((case for case in cases if case.on_gpu), cases[0])
    for axis in (*sweep.axes, *own_axes):
        if len({one.axes.get(axis) for one in cases if one.subject == case.subject}) > 1:
            raise BenchbedError(f"faster searches for one case: give one value for {axis}")
    if host.settings.takes(case, AXIS):
        raise BenchbedError(f"{case.subject} has an axis of its own named levers: rename it")
    if len(cases) > 1:
        warn(f"Of {len(cases)} cases, this one is searched: {case}")
    return with_levers(case, []), in_order(allowed)


class _Search:
    def __init__(self, host: Host, found: Found) -> None:
        self._host, self._found, self._tries = host, found, found.tries
        self._budget = found.tries.budget
        self._finals = Finals(host, found.tries, found.survey)
        offers = found.survey.offers.values()
        self._usable = [offer.name for offer in offers if not (offer.is_used or offer.why_not)]

    def run(self) -> Found:
        found, tries = self._found, self._tries
        survey_s = self._budget.spent_s
        with self._finals as finals:
            first_guess_s = self._budget.least_finals_s
            if loading := self._loading_tries():
                self._cover_a_short_pass()
                tries.try_once(loading, self._budget.left_for_tries_s)
            self._try_computing(self._loading_base(), finals)
            self._try_until_one_gains()
            self._build_on_the_best()
            best = tries.best(tries.tried)
            if best and not combinations.is_slow_to_build(best):
                tries.try_once(combinations.without_each(best), self._seconds_to_refine())
            found.best, found.best_same = finals.choose()
            if not (found.best or finals.unchecked) and self._try_each_alone():
                found.best, found.best_same = finals.choose()
            found.unchecked, found.patches = finals.unchecked, finals.patches
            # A resumed search makes its survey again, and plans by what that has cost.
            needed_s = survey_s + max(first_guess_s, self._budget.least_finals_s)
            needed_s += tries.round_s([PLAIN]) * bool(tries.skipped)
            found.enough_budget_s = round(_MARGIN * max(needed_s, self._budget.seconds), -1)
        unaffordable = [name for one in tries.skipped for name in one]
        self._leave_out(unaffordable, "the budget was too small")
        tried = {name for combination in tries.records for name in combination}
        found.left_out = {name: why for name, why in found.left_out.items() if name not in tried}
        return found

    def _best_harmless(self) -> Combination | None:
        """Other tries are built on this one, so it must be one that any script can be given."""
        tried = self._tries.tried
        return self._tries.best([one for one in tried if not combinations.may_harm_later(one)])

    def _cover_a_short_pass(self) -> None:
        """The shorter an epoch is, the more it costs to start a loader's processes for each."""
        survey, tries = self._found.survey, self._tries
        needed_s = _MARGIN * (survey.pass_steps or 0) * survey.step_s
        if tries.length.is_limit and tries.length.seconds < needed_s <= _LONGEST_COVERED_PASS_S:
            self._budget.try_s = needed_s
            tries.length = tries.length._replace(seconds=needed_s)

    def _loading_base(self) -> Combination:
        """The levers for loading that the other tries are built on. A gain that may be false would
        hide theirs."""
        best = self._best_harmless() or PLAIN
        base = combinations.loading_part(best)
        return (
            PLAIN if best and best == base and self._tries.gain(base) < WORKERS_FLATTERY else base
        )

    def _try_each_alone(self) -> bool:
        """Before it is said that nothing helps, since a lever may have been tried only with one
        that does harm. It tells whether any was new."""
        tries = self._tries
        names = [name for one in tries.tried for name in one if not lever(name).speeds_loading]
        alone = [combinations.combine([name]) for name in in_order(names)]
        alone = [one for one in alone if not combinations.is_slow_to_build(one)]
        count = len(tries.records)
        tries.length = tries.length._replace(later_steps=None, later_start=None)
        tries.try_once(alone, self._budget.left_s)
        return len(tries.records) > count

    def _try_until_one_gains(self) -> None:
        """With no finalist, the finals' time is free. One harmful lever may have hidden another."""
        tries = self._tries
        for one in sorted(tries.skipped, key=len):
            if not (self._best_harmless() or combinations.is_slow_to_build(one)):
                tries.try_once([one], self._budget.left_s)

    def _build_on_the_best(self) -> None:
        """A loader that was fast enough may be the limit, now that the model is faster."""
        tries = self._tries
        base = combinations.loading_part(self._best_harmless() or PLAIN)
        if (best := self._best_harmless()) and (threads := self._best_threads(base)):
            tries.try_once([combinations.combine(best, threads)], self._seconds_to_refine())
        best = self._best_harmless()
        if (
            best
            and best != base
            and (tries.rows(best)[0].input_wait_share or 0) >= _LOADING_MATTERS
        ):
            tries.try_once(
                combinations.for_loading(self._usable, best), self._budget.left_for_tries_s
            )

    def _seconds_to_refine(self) -> float:
        """A true figure for the best try matters more than a slightly better try."""
        return min(self._budget.left_for_tries_s, self._budget.left_s - self._finals.wanted_seconds)

    def _leave_out(self, names: list[str], why: str) -> None:
        self._found.left_out |= dict.fromkeys(names, why)

    def _loading_tries(self) -> list[Combination]:
        survey = self._found.survey
        if survey.loading_share >= _LOADING_MATTERS or not survey.split:
            tries = combinations.for_loading(self._usable)
            with_room = combinations.with_room_for_workers(self._usable)
            if not self._budget.has_many_cores:
                return with_room + tries
            # Code that starts slowly may leave time for no other tries.
            harmless = [one for one in tries if not combinations.may_harm_later(one)]
            full = combinations.quick_ones(self._usable, max(harmless, key=len, default=PLAIN))
            fullest = sorted(full, key=len, reverse=True)[:_FULL_SETS_AT_FIRST]
            return tries and combinations.distinct(with_room + tries + fullest)
        why = f"loading takes only {survey.loading_share:.0%} of the time"
        self._leave_out([name for name in self._usable if lever(name).speeds_loading], why)
        return []

    def _try_computing(self, base: Combination, finals: Finals) -> None:
        """Try the other levers on top of those for loading."""
        usable, tries = self._usable, self._tries
        if self._budget.left_for_tries_s < _LEAST_S_TO_COMPILE:
            tuners = [name for name in usable if name in combinations.SLOW_TO_START]
            self._leave_out(tuners, "its trials of kernels take too long for this budget")
            usable = [name for name in usable if name not in tuners]
        quick = combinations.quick_ones(usable, base)
        compilers = [name for name in usable if lever(name).is_slow_to_build]
        waiting = self._found.survey.loading_share
        if base in tries.records:
            waiting = tries.rows(base)[0].input_wait_share or 0
        if not base:
            self._keep_to_the_plain_steps()
        if waiting > _LOADING_RULES:
            self._leave_out(compilers, "the code spends most of its time waiting for data")
            tries.try_once(quick, self._budget.left_for_tries_s)
            return

        helpers = combinations.helpers(usable)
        if not self._budget.has_many_cores:
            # Compiling takes long on few cores, so those tries get only levers that did no harm.
            tries.try_once(quick, self._budget.left_for_tries_s)
            quick, par = [], self._gain_of_base(base) / LEAST_GAIN
            usable = [one for one in usable if one in compilers or self._gain_on(base, one) >= par]
            helpers = [name for name in helpers if name in usable]
            base = combinations.combine(base, self._best_threads(base))
        slow = combinations.compiled_ones(usable, combinations.combine(base, helpers))
        del slow[self._budget.compilers :]
        if self._budget.left_for_tries_s < _LEAST_S_TO_COMPILE:
            needed = self._budget.needed_to_try_for(1.2 * _LEAST_S_TO_COMPILE)
            self._leave_out(
                compilers, f"compiling needs a --budget of about {round(needed, -1):.0f}"
            )
            slow = []
        # A lever that hangs or compiles without end must not take the rest of the budget.
        sweep = self._host.sweep
        timing_s = 2 * len([*slow, *quick]) * tries.length.seconds  # with warm-up and checks
        patience = max(self._budget.left_for_tries_s - timing_s, _LEAST_S_TO_COMPILE)
        patience = min(sweep.start_timeout, patience)
        impatient = self._host.with_sweep(replace(sweep, start_timeout=patience))
        tries.try_once(
            [*slow, *quick], self._budget.left_for_tries_s, impatient, finals.record_plain_ahead
        )

    def _keep_to_the_plain_steps(self) -> None:
        """In the same time, a fast try could reach the script's end, and would cover other steps.

        A prefetching loader keeps the whole time, in which its queue's first fill is negligible.
        """
        survey, tries = self._found.survey, self._tries
        if survey.may_end and survey.step_s and not survey.prefetches:
            steps = math.ceil(tries.length.seconds / survey.step_s)
            tries.length = tries.length._replace(most_steps=steps)

    def _gain_of_base(self, base: Combination) -> float:
        """A resumed search may have tried these levers only together with others."""
        return self._tries.gain(base) if base in self._tries.records else 1

    def _gain_on(self, base: Combination, name: str) -> float:
        combination = combinations.combine(base, [name])
        return self._tries.gain(combination) if combination in self._tries.records else 0.0

    def _best_threads(self, base: Combination) -> list[str]:
        """The lever for threads that gains most on top of these, if any does."""
        par = self._gain_of_base(base)
        rivals = [name for name in self._usable if lever(name).rivals == "threads"]
        gaining = [name for name in rivals if self._gain_on(base, name) > LEAST_GAIN * par]
        return sorted(gaining, key=partial(self._gain_on, base))[-1:]
