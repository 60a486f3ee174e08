"""The search for the levers that make a user's code fastest and leave its training alone."""

import math
import time
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from benchbed.search import combinations
from benchbed.search.budget import Budget
from benchbed.search.combinations import Combination
from benchbed.search.lever_finals import Finals
from benchbed.search.lever_survey import Survey, survey_code
from benchbed.search.lever_tries import CORES_A_COMPILER, MANY_CORES, PLAIN, LeverTries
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

DEFAULT_BUDGET_S = 300
_BUDGET_TO_TRY = 150  # a try is timed for this part of the budget
_LEAST_TRY_S = 1.0
_LOADING_MATTERS, _LOADING_RULES = 0.05, 0.5  # shares of a step's time
_SHARE_FOR_FINALS = 0.4  # of the budget, at least, for checking and confirming the winner
_LEAST_S_TO_COMPILE = 90
_LONGEST_IMPORT_S = 4.0  # a first import may take far longer than later ones, from a cold disk
_FULL_SETS_AT_FIRST = 3
_MARGIN = 1.5  # on the budget that is suggested for a resume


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
        plain, allowed = _one_case(host)
        software = {plain.backend: found} if (found := host.servers.software(plain.backend)) else {}
        budget_s = sweep.budget or DEFAULT_BUDGET_S
        length = Length(
            sweep.seconds or max(_LEAST_TRY_S, budget_s / _BUDGET_TO_TRY),
            is_limit=not sweep.seconds,
        )
        budget = Budget(budget_s, began)
        budget.server_s = min(time.monotonic() - began, _LONGEST_IMPORT_S)
        if host.machine.cpus >= MANY_CORES:
            budget.at_once = host.machine.cpus // CORES_A_COMPILER
        try:
            with budget.learning_from(workers=1, timed_s=0):
                survey = host.fitted(plain, partial(survey_code, host, plain, allowed))
            with folder.lock(resume), Progress(0) as progress:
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
        survey_s = self._budget.seconds - self._budget.left_s
        with self._finals as finals:
            first_guess_s = finals.least_seconds
            if loading := self._loading_tries():
                tries.try_once(loading, self._seconds_to_try())
            self._try_computing(tries.best(tries.tried) or PLAIN, finals)
            self._try_until_one_gains()
            self._build_on_the_best()
            best = tries.best(tries.tried)
            if best and not combinations.is_slow_to_build(best):
                tries.try_once(combinations.without_each(best), self._seconds_to_refine())
            found.best, found.best_same = finals.choose()
            found.unchecked, found.patches = finals.unchecked, finals.patches
            # A resumed search makes its survey again, and plans by what that has cost.
            needed_s = survey_s + max(first_guess_s, finals.least_seconds)
            needed_s += tries.round_s([PLAIN]) * bool(tries.skipped)
            found.enough_budget_s = round(_MARGIN * max(needed_s, self._budget.seconds), -1)
        unaffordable = [name for one in tries.skipped for name in one]
        self._leave_out(unaffordable, "the budget did not reach so far")
        tried = {name for combination in tries.records for name in combination}
        found.left_out = {name: why for name, why in found.left_out.items() if name not in tried}
        return found

    def _try_until_one_gains(self) -> None:
        """With no finalist, the finals' time is free. One harmful lever may have hidden another."""
        tries = self._tries
        for one in sorted(tries.skipped, key=len):
            hopeful = [other for other in tries.tried if not combinations.may_harm_later(other)]
            if not (tries.best(hopeful) or combinations.is_slow_to_build(one)):
                tries.try_once([one], self._budget.left_s)

    def _build_on_the_best(self) -> None:
        """A loader that was fast enough may be the limit, now that the model is faster."""
        tries = self._tries
        base = tuple(name for name in tries.best(tries.tried) or () if lever(name).speeds_loading)
        gains = {name: self._gain_on(base, name) for name in self._usable}
        threads = self._best_threads(gains, tries.gain(base) if base in tries.records else 1)
        if (best := tries.best(tries.tried)) and threads:
            tries.try_once([combinations.combine(best, threads)], self._seconds_to_refine())
        best = tries.best(tries.tried)
        if (
            best
            and best != base
            and (tries.rows(best)[0].input_wait_share or 0) >= _LOADING_MATTERS
        ):
            tries.try_once(combinations.for_loading(self._usable, best), self._seconds_to_try())

    def _seconds_to_try(self) -> float:
        for_finals_s = max(_SHARE_FOR_FINALS * self._budget.seconds, self._finals.least_seconds)
        return self._budget.left_s - for_finals_s

    def _seconds_to_refine(self) -> float:
        """A true figure for the best try matters more than a slightly better try."""
        return min(self._seconds_to_try(), self._budget.left_s - self._finals.wanted_seconds)

    def _leave_out(self, names: list[str], why: str) -> None:
        self._found.left_out |= dict.fromkeys(names, why)

    def _loading_tries(self) -> list[Combination]:
        survey = self._found.survey
        if survey.loading_share >= _LOADING_MATTERS or not survey.split:
            tries = combinations.for_loading(self._usable)
            if self._host.machine.cpus < MANY_CORES:
                return tries
            # Code that starts slowly may leave time for no other tries.
            harmless = [one for one in tries if not combinations.may_harm_later(one)]
            full = combinations.quick_ones(self._usable, max(harmless, key=len, default=PLAIN))
            return tries and tries + sorted(full, key=len, reverse=True)[:_FULL_SETS_AT_FIRST]
        why = f"loading takes only {survey.loading_share:.0%} of the time"
        self._leave_out([name for name in self._usable if lever(name).speeds_loading], why)
        return []

    def _try_computing(self, base: Combination, finals: Finals) -> None:
        """Try the other levers on top of those for loading."""
        usable, tries = self._usable, self._tries
        base = tuple(name for name in base if lever(name).speeds_loading)
        if self._seconds_to_try() < _LEAST_S_TO_COMPILE:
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
            tries.try_once(quick, self._seconds_to_try())
            return

        helpers = combinations.helpers(usable)
        if self._host.machine.cpus < MANY_CORES:
            # Compiling takes long on few cores, so those tries get only levers that did no harm.
            tries.try_once(quick, self._seconds_to_try())
            quick, par = [], tries.gain(base) / LEAST_GAIN
            gains = {name: self._gain_on(base, name) for name in usable}
            usable = [name for name in usable if name in compilers or gains[name] >= par]
            helpers = [name for name in helpers if name in usable]
            base = combinations.combine(base, self._best_threads(gains, tries.gain(base)))
        most = max(1, self._host.machine.cpus // CORES_A_COMPILER)
        slow = combinations.compiled_ones(usable, combinations.combine(base, helpers))[:most]
        if self._seconds_to_try() < _LEAST_S_TO_COMPILE:
            spent_s = self._budget.seconds - self._budget.left_s
            needed = (spent_s + 1.2 * _LEAST_S_TO_COMPILE) / (1 - _SHARE_FOR_FINALS)
            self._leave_out(
                compilers, f"compiling needs a --budget of about {round(needed, -1):.0f}"
            )
            slow = []
        # A lever that hangs or compiles without end must not take the rest of the budget.
        sweep = self._host.sweep
        timing_s = 2 * len([*slow, *quick]) * tries.length.seconds  # with warm-up and checks
        patience = max(self._seconds_to_try() - timing_s, _LEAST_S_TO_COMPILE)
        patience = min(sweep.start_timeout, patience)
        impatient = self._host.with_sweep(replace(sweep, start_timeout=patience))
        tries.try_once(
            [*slow, *quick], self._seconds_to_try(), impatient, finals.record_plain_ahead
        )

    def _keep_to_the_plain_steps(self) -> None:
        """In the same time, a fast try could reach the script's end, and would cover other steps.

        A prefetching loader keeps the whole time, in which its queue's first fill is negligible.
        """
        survey, tries = self._found.survey, self._tries
        if survey.may_end and survey.step_s and not survey.prefetches:
            steps = math.ceil(tries.length.seconds / survey.step_s)
            tries.length = tries.length._replace(most_steps=steps)

    def _gain_on(self, base: Combination, name: str) -> float:
        combination = combinations.combine(base, [name])
        return self._tries.gain(combination) if combination in self._tries.records else 0.0

    def _best_threads(self, gains: dict[str, float], par: float) -> list[str]:
        names = [n for n in gains if lever(n).rivals == "threads" and gains[n] > LEAST_GAIN * par]
        return sorted(names, key=gains.__getitem__)[-1:]
