"""Checks the training of a search's fastest tries, and confirms their speed in fresh rounds."""

import time
from contextlib import suppress

from msgspec.structs import replace

from benchbed.search.combinations import Combination, is_slow_to_build, may_harm_later, precision_of
from benchbed.search.final_length import covering_steps, final_steps, start_of_second_pass
from benchbed.search.lever_budget import RUNS_A_CHECK
from benchbed.search.lever_survey import Survey
from benchbed.search.lever_tries import PLAIN, LeverTries
from benchbed.search.patches import Patch
from benchbed.spec import Case, Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.levers import lever
from benchbed.spec.training import Comparison, Trace, Training
from benchbed.stats.changes import FIRST_LOOK, paired_change
from benchbed.stats.standing import LEAST_GAIN, is_open
from benchbed.subjects import kind_of
from benchbed.supervisor.console import warn
from benchbed.supervisor.host import Host
from benchbed.supervisor.room import Room
from benchbed.supervisor.training import (
    NOT_RECORDED,
    Baseline,
    OutOfTime,
    Version,
    curve_seconds,
    script_seconds,
)

_MOST_FINALS = 4
_NEAR = 0.85  # of the fastest try, which one round may have flattered
_MOST_FRESH_ROUNDS = 8
_WORTH_MORE_TIME = 1.1  # a gain that seems this large is settled, even past the default budget
_FALSE_GAINS = 0.05  # for each finalist, over all the looks at its rounds
_SHARE_FOR_TIMING = 0.6  # of the time that the finals have to spare
_LARGEST_SHARE = 0.6  # of the budget, that is kept for longer rounds
_PAIR_TO_PLAIN = 1.5  # a finalist is taken to be twice as fast
_SHARE_A_RECORDING = 0.08  # of the budget


class Finals:
    """Use it in a `with` block."""

    def __init__(self, host: Host, tries: LeverTries, survey: Survey) -> None:
        self._survey = survey
        self.patches: dict[Combination, Patch] = {}
        self._host, self._tries, self._budget = host, tries, tries.budget
        self._plain = tries.case(PLAIN)
        self.unchecked: list[Combination] = []  # finalists for which the budget ended too soon
        curve_s = curve_seconds(host.sweep)
        for_script = script_seconds(host.sweep, most=_SHARE_A_RECORDING * self._budget.seconds)
        self._baseline = Baseline(Version(host, self._plain), curve_s, for_script)
        self._baseline.has_time_for = self._has_time_to_record
        self._budget.curve_s = (kind_of(self._plain).has_end and for_script) or curve_s

    @property
    def wanted_seconds(self) -> float:
        """With rounds that hold the periodic work, unless that would crowd out the tries."""
        steps = _PAIR_TO_PLAIN * FIRST_LOOK * covering_steps(self._survey.pass_steps)
        wanted_s = self._budget.least_finals_s + steps * self._survey.step_s
        is_affordable = wanted_s <= _LARGEST_SHARE * self._budget.seconds
        return wanted_s if is_affordable else self._budget.least_finals_s

    def _has_time_to_record(self, case: Case) -> bool:
        own = [one for one in self._tries.records.values() if one.id == case.id]
        # The probe changes the graphs, so a recording compiles them again.
        compile_s = own[0].rounds[0].compile_s if own and own[0].rounds else 0
        needed_s = max(self._budget.recording_s, compile_s + self._budget.curve_s)
        is_timed = any(len(one.rounds) > FIRST_LOOK for one in self._tries.records.values())
        return needed_s + self._budget.confirming_s * (not is_timed) < self._budget.most_left_s

    def __enter__(self) -> "Finals":
        return self

    def __exit__(self, *_: object) -> None:
        self._baseline.close()

    def record_plain_ahead(self, building: int) -> None:
        """Record the plain code's training while the tries build, if there is room."""
        if self._budget.has_many_cores and self._spare_workers(building):
            with suppress(CaseFailed):  # it is tried again when it is needed
                began = time.monotonic()
                self._baseline.lead(self._version(PLAIN))
                self._budget.measured_recording_s = time.monotonic() - began

    def choose(self) -> tuple[Combination | None, Combination | None]:
        """The best whose gain holds, and if that is only `close`, the best that is `same`."""
        tries, confirmed = self._tries, list[Combination]()
        unjudged = [one for one in tries.tried if not tries.records[one].training]
        left = [one for one in tries.tried if one in unjudged or self._trains_alike(one)]
        # One that cannot be compiled again in time must not keep a quicker one from being checked.
        compiling = list(filter(is_slow_to_build, left))
        late = [one for one in compiling if not self._has_time_to_record(tries.case(one))]
        left = self._provable([one for one in left if one not in late])
        for _ in range(_MOST_FINALS):
            finalists = self._finalists(left, has_winner=bool(confirmed))
            self._write_patches(finalists)
            self._choose_length(finalists)
            self._check_training([one for one in finalists if not tries.records[one].training])
            confirmed += self._confirm(list(filter(self._trains_alike, finalists)))
            left = [one for one in left if one not in finalists]
            is_late = self.unchecked or (
                confirmed and self._budget.left_s < self._budget.least_finals_s
            )
            if not finalists or is_late or any(map(self._trains_the_same, confirmed)):
                break
        best = tries.best(confirmed)
        if (missed := tries.best(late)) and tries.gain(missed) > tries.gain(best or PLAIN):
            self.unchecked.append(missed)
        if best and not self._trains_the_same(best):
            return best, tries.best(list(filter(self._trains_the_same, confirmed)))
        return best, None

    def _provable(self, candidates: list[Combination]) -> list[Combination]:
        """A lever whose harm can begin at any step is not worth a check unless the plain code's
        recording reaches the script's end."""
        tries = self._tries
        if not any(map(may_harm_later, candidates)) or not tries.best(candidates):
            return candidates
        if (recording := self._plain_recording()) and recording.ended_after:
            return candidates
        if (best := tries.best(candidates)) and may_harm_later(best):
            unseen = _with_later_harm(Comparison(Training.SAME, ""), best)
            tries.records[best].training = replace(unseen, baseline=self._plain.id)
            tries.keep(tries.records[best])
        return [one for one in candidates if not may_harm_later(one)]

    def _plain_recording(self) -> Trace | None:
        """Every check needs it. If it fails, each check says so."""
        with suppress(CaseFailed):
            if self._has_time_to_record(self._plain):
                return self._baseline.lead(self._version(PLAIN)).leader
        return None

    def _finalists(self, left: list[Combination], has_winner: bool) -> list[Combination]:
        """The fastest, the fastest in float32, and a close one that needs no compiler."""
        tries = self._tries
        exact = tries.best([one for one in left if precision_of(one) == "float32"])
        best = None if has_winner else tries.best(left)
        quick = tries.best([one for one in left if not is_slow_to_build(one)])
        if not (best and quick and tries.gain(quick) >= _NEAR * tries.gain(best)):
            quick = None
        finalists = list(dict.fromkeys(one for one in (best, exact, quick) if one))
        each_s = self._budget.recording_s + self._budget.confirming_s / 2
        more = int((self._budget.left_s - self._budget.least_finals_s) / each_s)
        return finalists[: 1 + max(0, more)]

    def _write_patches(self, finalists: list[Combination], is_plain: bool = True) -> None:
        """From now on, a finalist runs as its patched script, with no lever from outside."""
        for one in finalists:
            if patch := self._survey.patch(one, is_plain):
                self.patches[one] = patch
                self._host.patched[self._tries.case(one)] = patch.versions

    def _choose_length(self, finalists: list[Combination]) -> None:
        """All fresh rounds time the same steps, also after a resume."""
        tries, budget = self._tries, self._budget
        sizes = {tries.records[one].id: tries.step_size(one) for one in tries.tried}
        tries.length = tries.length._replace(step_sizes=sizes)
        if not (finalists and tries.length.is_limit) or tries.length.later_steps:
            return
        if earlier := tries.plain_final_rounds():
            steps, untimed = earlier[0].steps, (earlier[0].first_step or 2) - 2
            tries.length = tries.length._replace(later_steps=steps, later_start=untimed)
            return
        compile_s = max(tries.records[one].rounds[0].compile_s for one in finalists)
        compile_s *= any(map(is_slow_to_build, finalists))  # for the recording
        spare_s = budget.left_s - budget.least_finals_s - compile_s
        usual_s = FIRST_LOOK * (len(finalists) + 1) * budget.try_s / 2  # is in the least already
        step_s = FIRST_LOOK * sum(map(tries.step_s, [PLAIN, *finalists]))
        steps = int((_SHARE_FOR_TIMING * max(0, spare_s) + usual_s) / step_s)
        # To reach the periodic work, the rounds may take all the spare time, or an extension.
        most_s = max(spare_s, min(spare_s + budget.extension_s, _LARGEST_SHARE * budget.seconds))
        most_steps = (most_s + usual_s) / step_s
        pass_steps = tries.records[PLAIN].rounds[0].pass_steps or self._survey.pass_steps
        if covering_steps(pass_steps) <= most_steps:
            steps = max(steps, covering_steps(pass_steps))
        # Short steps keep the length of a first round, which may be far more than that.
        least = min(
            tries.records[one].rounds[0].steps * tries.step_size(one) for one in (PLAIN, *finalists)
        )
        steps = max(final_steps(max(1, steps), pass_steps), least)
        start = None
        are_alike = set(sizes.values()) == {1}
        if self._plain.on_gpu and are_alike and pass_steps and pass_steps <= steps:
            can_afford = steps + pass_steps / budget.at_once <= most_steps
            start = start_of_second_pass(
                pass_steps, self._plain_recording() if can_afford else None
            )
        tries.length = tries.length._replace(later_steps=steps, later_start=start)

    def _compare(self, one: Combination) -> Comparison:
        """Plain code may fail where `benchbed.apply` does not."""
        found = self._baseline.compare(self._version(one))
        if found.note.startswith(NOT_RECORDED) and not self._tries.fresh_rounds(one):
            failed = self.patches.get(one)
            self._write_patches([one], is_plain=False)
            if failed and failed.versions != self.patches[one].versions:
                self._baseline.forget(self._version(one))
                found = self._baseline.compare(self._version(one))
        return _with_later_harm(found, one)

    def _check_training(self, owed: list[Combination]) -> None:
        if not owed:
            return
        if not self._has_time_to_record(self._plain):
            self.unchecked += owed
            return
        tries, spare = self._tries, self._spare_workers()
        warn(f"Checking the training with {' and '.join(map(tries.name, owed))}.")
        if self._budget.extension_s and self._budget.left_s < self._budget.least_finals_s:
            warn(
                "That takes longer than the default budget. A --budget of your own is a firm limit."
            )
        precisions = {self._version(one): precision_of(one) for one in owed}
        # Most finalists pass, so their fresh rounds are built while their training is recorded.
        runs = RUNS_A_CHECK * len(owed) + [*precisions.values()].count("bfloat16")
        due = list(filter(self._needs_round, owed))
        if due and (rounds := self._rounds_at_once(due, spare - runs)):
            tries.add_rounds(
                due, rounds, meanwhile=lambda _: self._baseline.record_ahead(precisions, runs)
            )
        elif (at_once := min(spare, self._budget.compilers)) > 1:
            self._baseline.record_ahead(precisions, at_once)
        for one in owed:
            try:
                found = self._compare(one)
            except OutOfTime:
                self.unchecked.append(one)
                continue
            record = tries.records[one]
            record.training = replace(found, baseline=self._plain.id)
            tries.keep(record)

    def _confirm(self, finalists: list[Combination]) -> list[Combination]:
        """Those whose gain holds in fresh rounds."""
        while due := list(filter(self._needs_round, finalists)):
            rounds = self._rounds_at_once(due, self._spare_workers()) or 1
            if self._tries.round_s(due) > self._budget.most_left_s:
                short = [one for one in due if self._tries.fresh_rounds(one) < FIRST_LOOK]
                self.unchecked += short
                finalists = [one for one in finalists if one not in short]
                break
            self._tries.add_rounds(due, rounds)
        return list(filter(self._is_confirmed, finalists))

    def _spare_workers(self, building: int = 0) -> int:
        """How many more workers the cores and the memory have room for."""
        if self._host.cards.is_exclusive(self._plain) or self._host.sweep.memory_limit:
            return 0
        room, count = Room(self._host, self._plain), max(0, self._host.machine.cpus - building)
        while count and not room.fits(self._plain, count, building):
            count -= 1
        return count

    def _rounds_at_once(self, due: list[Combination], workers: int) -> int:
        """The usual fresh rounds that are still owed, as far as so many workers can build them."""
        owed = FIRST_LOOK - min(map(self._tries.fresh_rounds, due))
        return max(0, min(owed, workers // (len(due) + 1))) if self._budget.has_many_cores else 0

    def _needs_round(self, one: Combination) -> bool:
        rounds = self._tries.fresh_rounds(one)
        if self._tries.records[one].status != Status.OK:
            return False
        if rounds < FIRST_LOOK:
            return True
        found = self._tries.speedup(one)
        may_win = self._tries.gain(one) >= LEAST_GAIN or bool(found and is_open(found))
        extension_s = self._budget.extension_s * (self._tries.gain(one) >= _WORTH_MORE_TIME)
        has_time = self._budget.left_s + extension_s > self._tries.round_s([one])
        return may_win and has_time and rounds < _MOST_FRESH_ROUNDS and not self._is_confirmed(one)

    def _is_confirmed(self, one: Combination) -> bool:
        """By the gate's sequential test, so that looking after each round finds no false gain."""
        found, (row, plain) = self._tries.speedup(one), self._tries.rows(one)
        gains = [
            speed - plain.log_speeds[at]
            for at, speed in row.log_speeds.items()
            if at in plain.log_speeds
        ]
        if not found or found.value < LEAST_GAIN or len(gains) < FIRST_LOOK:
            return False
        estimate = paired_change(gains, _FALSE_GAINS)
        return estimate.centre > estimate.change_margin

    def _trains_alike(self, one: Combination) -> bool:
        training = self._tries.records[one].training
        return bool(training and training.verdict in (Training.SAME, Training.CLOSE))

    def _trains_the_same(self, one: Combination) -> bool:
        training = self._tries.records[one].training
        return bool(training and training.verdict == Training.SAME)

    def _version(self, one: Combination) -> Version:
        return Version(self._host, self._tries.case(one))


def _with_later_harm(found: Comparison, combination: Combination) -> Comparison:
    """Agreement so far is no evidence for a lever whose harm can begin at any step."""
    if found.is_whole or found.verdict not in (Training.SAME, Training.CLOSE):
        return found
    for name in combination:
        if harm := lever(name).later_harm:
            return Comparison(Training.UNKNOWN, f"The code was not seen to its end, and {harm}.")
    return found
