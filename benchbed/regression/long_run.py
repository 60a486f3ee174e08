"""Times a script beyond the gate's usual steps, since a change may begin to cost only later.

One pair runs on to the script's end. If it agrees with the usual pairs, their verdicts stand.
Otherwise more such pairs are timed, and they give the verdict.
"""

from collections.abc import Callable

from benchbed.regression.pairs import Pairs
from benchbed.regression.verdicts import Judgement, Rule, Verdict
from benchbed.stats.changes import FIRST_LOOK
from benchbed.supervisor.console import warn

_METRICS = ("time", "memory")
_MOST_PAIRS = 2 * FIRST_LOOK
_WORTH_A_PAIR = 1.02  # times the steps that have been timed


def judge_long_run(
    usual: Pairs,
    verdicts: list[Judgement],
    rule: Rule,
    seconds: float,
    judge: Callable[[Pairs], list[Judgement]],
) -> tuple[Pairs, list[Judgement]] | None:
    """The long pairs and the case's final verdicts. None if no long pair was needed."""
    wanted = {one.metric for one in verdicts if one.metric in _METRICS}
    has_slowed = any(one.verdict == Verdict.SLOWER for one in verdicts)
    if not (seconds and wanted and usual.is_ok) or has_slowed:
        return None
    if usual.ends_after and usual.ends_after <= _WORTH_A_PAIR * usual.last_timed_step:
        return None
    warn(f"{usual.case}: timing one pair further, towards the script's end")
    long = usual.longer(seconds)
    long.add(wanted)
    if not long.is_ok:
        # A base that fails late takes nothing from what the usual pairs have shown.
        failure = [one for one in judge(long) if one.verdict == Verdict.BROKEN]
        return (long, [*verdicts, *failure]) if failure else None

    departing = {name for name in wanted if rule.departs(name, usual.readings, long.readings[0])}
    if not departing:
        return long, [_with_long_pair(one, long) for one in verdicts]
    warn(f"{usual.case}: the later steps compare differently, so more long pairs are timed")
    while True:
        long.add(departing)
        later = judge(long)
        if not long.is_ok:
            return long, [*verdicts, *later]
        warn(f"{usual.case}: measured long pair {len(long.readings)}")
        decided = {one.metric: one for one in later if one.metric in departing}
        is_open = any(one.verdict == Verdict.INCONCLUSIVE for one in decided.values())
        if not is_open or len(long.readings) == _MOST_PAIRS:
            long.decides = True
            return long, [decided.get(one.metric, one) for one in verdicts]


def _with_long_pair(judgement: Judgement, long: Pairs) -> Judgement:
    if judgement.metric != "time":
        return judgement
    base, head = long.readings[0]
    end = "the script's end" if long.is_whole else f"step {long.last_timed_step:,}"
    further = f"one pair up to {end} gave {head['time'] / base['time'] - 1:+.1%}"
    return judgement._replace(note="; ".join(filter(None, [judgement.note, further])))
