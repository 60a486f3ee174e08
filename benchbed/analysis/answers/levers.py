"""What `benchbed faster` found, in words."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from benchbed.analysis import coverage
from benchbed.analysis.answers.phrases import short_ratio, times_as_fast
from benchbed.analysis.lever_rounds import PLAIN, Combination, JudgedTries, peak_bytes
from benchbed.analysis.payback import payback_steps
from benchbed.analysis.row import Row
from benchbed.observer.levers import all_levers
from benchbed.spec.levers import AXIS, split_levers
from benchbed.spec.record import LeverSearch, Record
from benchbed.spec.sweep import PERIODIC_WORK_STEPS
from benchbed.spec.text import format_bytes, format_count, format_ratio, format_seconds, listed
from benchbed.spec.training import Training
from benchbed.stats.speedups import Interval
from benchbed.stats.standing import LEAST_GAIN, Standing, is_open, standing

PATCH_FILE, SAME_PATCH_FILE = "faster.patch", "same.patch"
_BEST_SAME = "The best that trains the same"
LIMITING_SHARE = 0.1  # of a step's time


class Part(NamedTuple):
    """A part of the answer. One without a title gives the search's result in its headline."""

    title: str = ""
    headline: str = ""
    sentences: Sequence[str] = ()
    code: str = ""

    @property
    def heading(self) -> str:
        return ": ".join(filter(None, [self.title, self.headline]))

    @property
    def lines(self) -> list[str]:
        return [*self.sentences, *self.code.splitlines()]


def lever_answer(search: LeverSearch, records: Iterable[Record]) -> list[Part]:
    """The recommendation, the lines for it, what still limits the speed, and what was left out."""
    tries = JudgedTries({_combination(one.case.axes.get(AXIS)): one for one in records})
    best = _combination(search.recommended)
    untold = _untold(tries, best) + _unchecked(tries, search, best)
    if best:
        about = _about(tries, best, search.recommended in search.compiling)
        parts = [Part("Recommended", _headline(tries, best), about)]
        title = (
            f"The patch that was measured, in {PATCH_FILE}"
            if search.has_patch
            else "Add to your code"
        )
        code = search.code[tries.name(best)]
        parts.append(Part(title, sentences=list(_about_patch(code)), code=code))
    elif untold:
        plain = tries.rows(PLAIN)[0]
        lines = [*untold, coverage.about_comparison([plain]), *_busy_machine(plain)]
        parts = [Part(headline="No lever was shown to help, but one may.", sentences=lines)]
    else:
        parts = [Part(headline="Nothing helped.", sentences=_why_nothing(tries, search))]
    if same := search.best_same:
        title = f"{_BEST_SAME}, in {SAME_PATCH_FILE}" if search.has_patch else _BEST_SAME
        code = search.code[same]
        parts.append(
            Part(title, _headline(tries, _combination(same)), list(_about_patch(code)), code)
        )
    elif best and _verdict(tries, best) == Training.CLOSE:
        parts.append(Part(_BEST_SAME, "no try with the verdict `same` was shown to be faster."))

    refused = []
    for one, record in tries.records.items():
        if record.training and record.training.verdict in (Training.DIFFERENT, Training.UNKNOWN):
            is_different = record.training.verdict == Training.DIFFERENT
            why = "trains differently" if is_different else "is not known to train the same"
            factor = format_ratio(tries.gain(one))
            gain = f"{tries.name(one)} seemed {factor} times as fast"
            refused.append(f"{gain}, but it {why}. {record.training.note}")
    others = (
        Part("Still open", sentences=untold if best else []),
        Part("Faster, but not recommended", sentences=refused),
        Part("What still limits the speed", sentences=_limits(tries, search, best)),
        Part("Not tried", sentences=_not_tried(search)),
    )
    return parts + [part for part in others if part.sentences]


def git_flags(patch: str) -> list[str]:
    """`git apply` needs a flag for a patch that has no unchanged lines."""
    return [] if "\n " in patch else ["--unidiff-zero"]


def _about_patch(code: str) -> Iterator[str]:
    if not code.startswith("+++ "):
        return
    if "benchbed.apply(" in code:
        yield "The patched script needs benchbed installed."
    for flag in git_flags(code):
        yield f"A nearby line has a secret, so the patch leaves it out. `git apply` needs {flag}."
    removed, added = ("\n".join(re.findall(rf"(?m)^\{sign}.*", code)) for sign in "-+")
    for name, value in dict(re.findall(r"(\w+) *= *(\d+|True)\b", added)).items():
        variables = re.findall(rf"\b{name} *= *(?!True|False|None)[A-Za-z_][\w.]*", removed)
        if any(one not in added for one in variables):
            yield (
                f"The patch fixes {name} at {value}, so the flag or variable that set it no longer "
                f"has an effect. To keep using it, set it to {value} and leave that line as it is."
            )


def _combination(name: str | None) -> Combination:
    return tuple(split_levers(name)) if name else PLAIN


def _verdict(tries: JudgedTries, combination: Combination) -> Training | None:
    training = tries.records[combination].training
    return training.verdict if training else None


def _alike_finalists(tries: JudgedTries) -> Iterator[tuple[str, Interval]]:
    """The name and the speed-up of each try that was checked, and trains like the plain code."""
    for one in tries.tried:
        speedup = tries.speedup(one)
        if speedup and _verdict(tries, one) in (Training.SAME, Training.CLOSE):
            yield tries.name(one), speedup


def _untold(tries: JudgedTries, best: Combination) -> list[str]:
    """The finalists that are too noisy to judge, if they may beat what is recommended."""
    to_beat = tries.gain(best) if best else 1
    lines = []
    for name, speedup in _alike_finalists(tries):
        if is_open(speedup) and (speedup.high or 0) > to_beat:
            question = f"whether {name} is faster than your code"
            lines.append(f"The search cannot tell {question} ({short_ratio(speedup)}).")
    if lines:
        lines.append("To settle that, search again with a larger --budget, on a quiet machine.")
    return lines


def _unchecked(tries: JudgedTries, search: LeverSearch, best: Combination) -> list[str]:
    to_beat = tries.gain(best) if best else 1
    lines = []
    for name in search.unchecked:
        if (gain := tries.gain(_combination(name))) > to_beat:
            is_checked = _verdict(tries, _combination(name))
            what = "its gain" if is_checked else "its training and its gain"
            lines.append(
                f"{name} seemed {format_ratio(gain)} times as fast, but too little of the "
                f"budget was left to check {what}."
            )
    if search.skipped and not best:
        count = len(search.skipped)
        several = f"{count} combinations, such as " * (count > 1)
        lines.append(f"The budget was too small to try {several}{min(search.skipped, key=len)}.")
    if lines:
        enough = search.enough_budget_s
        budget = f"--budget {enough:.0f}" if enough else "a larger --budget"
        lines.append(f"To go on, give --resume with this run's --out and {budget}.")
    return lines


def _headline(tries: JudgedTries, combination: Combination) -> str:
    speedup = tries.speedup(combination)
    gain = f", {times_as_fast(speedup)}" if speedup else ""
    return f"{tries.name(combination)}{gain}."


def _about(tries: JudgedTries, best: Combination, compiles: bool) -> list[str]:
    row, plain = tries.shown_rows(best)
    training = tries.records[best].training
    assert training and row.step_s and plain.step_s
    lines = [f"Training: {training.verdict}. {training.note}"]
    speeds = []
    if row.samples_per_s and plain.samples_per_s:
        slow, fast = format_count(plain.samples_per_s), format_count(row.samples_per_s)
        speeds.append(f"{slow} → {fast} samples/s")
    if _has_plain_step(row, plain):
        speeds.append(f"{format_seconds(plain.step_s)} → {format_seconds(row.step_s)} a step")
    lines.append(f"Speed: {', or '.join(speeds)}, in {row.rounds} fresh rounds.")
    before, after = peak_bytes(plain), peak_bytes(row)
    if before and after:
        where = "on the GPU" if row.on_gpu else "on the host"
        change = f"{format_bytes(before)} → {format_bytes(after)} ({after / before - 1:+z.0%})"
        warning = " It more than doubles, so check that it still fits." * (after > 2 * before)
        lines.append(f"Peak memory {where}: {change}.{warning}")
    if compiles and (pays_after := payback_steps(row, plain)) is not None:
        extra_s = max(0, (row.compile_s or 0) - (plain.compile_s or 0))
        beside = " while other tries were being built" if row.compiled_beside else ""
        lines.append(
            f"Compiling took {format_seconds(extra_s)}{beside}, and has paid for itself after "
            f"{format_count(round(pays_after))} steps."
        )
    lines.append(
        coverage.about_comparison([row, plain] if _has_plain_step(row, plain) else [plain])
    )
    has_ended = bool(row.record and row.record.ends_after)
    if (row.timed_passes or 0) < 1 and (row.steps or 0) < PERIODIC_WORK_STEPS and not has_ended:
        lines.append(
            "The speed-up is for the training steps alone. Evaluation and checkpoints may gain "
            "less, and a larger --budget reaches them."
        )
    return lines + _busy_machine(row, plain)


def _busy_machine(*rows: Row) -> list[str]:
    found = next(filter(None, (row.contention for row in rows)), None)
    return [f"The machine was busy: {found}. On a quiet one, the answer may differ."] * bool(found)


def _has_plain_step(row: Row, plain: Row) -> bool:
    """Whether its step holds as many samples as that of the plain code."""
    own, plains = ((one.samples_per_s or 0) * (one.step_s or 0) for one in (row, plain))
    return own <= 1.5 * plains


def _why_nothing(tries: JudgedTries, search: LeverSearch) -> list[str]:
    plain = tries.rows(PLAIN)[0]
    count = len(tries.records) - 1
    if not search.has_levers:
        return ["benchbed has levers for torch and for Keras, and this code uses neither."]
    if not count:
        return ["No lever was left to try."]
    if plain.speed_note:
        return [f"No speed could be compared with that of the plain code: {plain.speed_note}."]
    tried = "The one combination tried did not" if count == 1 else f"None of {count} combinations"
    verb = "prove" if count == 1 else "proved"
    lines = [f"{tried} {verb} at least {LEAST_GAIN - 1:.0%} faster with the same training."]
    for name, speedup in _alike_finalists(tries):
        if standing(speedup) == Standing.TIED:
            lines.append(f"{name} is tied with your code ({short_ratio(speedup)}).")
    return [*lines, coverage.about_comparison([plain]), *_busy_machine(plain)]


def _limits(tries: JudgedTries, search: LeverSearch, combination: Combination) -> list[str]:
    row = tries.rows(combination)[0]
    lines = []
    if (row.input_wait_share or 0) >= LIMITING_SHARE:
        who = "With these levers, the code still" if combination else "The code"
        lines.append(f"{who} waits for its data {row.input_wait_share:.0%} of the time.")
    # Only the unchanged code was searched for waits.
    removers = {name for name, one in all_levers().items() if one.removes_waits}
    if search.host_syncs and removers.isdisjoint(combination):
        lines.append(f"In each step, the host waits for the GPU at {listed(search.host_syncs)}.")
    for place, seconds in search.slow_lines.items():
        lines.append(
            f"{place} takes {format_seconds(seconds)} a step outside the model, the optimiser and "
            "the loader."
        )
    return lines


def _not_tried(search: LeverSearch) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, why in search.not_tried.items():
        by_reason.setdefault(why, []).append(name)
    return [f"{', '.join(names)}: {why}." for why, names in by_reason.items()]
