"""What `benchbed faster` found: a row for each try, and the data that is stored for its answer."""

from pathlib import Path
from typing import Any

from benchbed.analysis.answers.levers import LIMITING_SHARE
from benchbed.analysis.lever_rounds import PLAIN, Combination, peak_bytes
from benchbed.analysis.payback import payback_steps
from benchbed.analysis.recompiles import keeps_compiling
from benchbed.analysis.row import Row
from benchbed.search.combinations import is_slow_to_build
from benchbed.search.levers import Found
from benchbed.spec.protocol import OTHER_PHASE
from benchbed.spec.record import LeverSearch

_MOST_SLOW_LINES = 3


def lever_rows(found: Found) -> list[dict[str, Any]]:
    """A row for each combination that was tried: the finalists, and then the fastest first."""
    tries, rows = found.tries, []
    finalists = [one for one in tries.tried if tries.fresh_rounds(one)]
    for one in sorted(tries.records, key=lambda one: (one not in finalists, -tries.gain(one))):
        (row, plain), record = tries.shown_rows(one), tries.records[one]
        speedup = tries.speedup(one)
        value, low, high = speedup or (None, None, None)
        pays_after = payback_steps(row, plain) if is_slow_to_build(one) else None
        rows.append(
            {
                "levers": tries.name(one),
                "speedup": value,
                "speedup_low": low if one else 1.0,
                "speedup_high": high if one else 1.0,
                "training": record.training and record.training.verdict.value,
                "recommended": one == found.best,
                "status": row.status,
                "reason": _reason(row, has_speedup=bool(speedup)),
                "step_s": row.step_s,
                "samples_per_s": row.samples_per_s,
                "peak_memory_bytes": peak_bytes(row),
                "compile_s": row.compile_s,
                "payback_steps": pays_after,
                "rounds": row.rounds,
                "training_note": record.training and record.training.note,
                "lines": _lines(found, one),
                "id": record.id,
            }
        )
    return rows


def _reason(row: Row, has_speedup: bool) -> str | None:
    if not row.verified:
        return row.reason
    if not has_speedup:
        return row.speed_note or "its steps hold other work than those of the plain code"
    if keeps_compiling(row):
        return f"it keeps compiling, for {row.recompile_share:.0%} of the timed steps' time"
    return None


def _lines(found: Found, combination: Combination) -> str:
    """A script's patch. For a Step, the arguments of one call are gathered into one line."""
    if patch := found.patches.get(combination) or found.survey.patch(combination):
        return patch.text()
    if combination and found.survey.may_end:
        return f"benchbed watch --levers {found.tries.name(combination)} -- COMMAND"
    calls: dict[str, list[str]] = {}
    for name in combination:
        offer = found.survey.offers.get(name)
        lines = offer.lines if offer else f"# {name}"
        call, has_arguments, arguments = lines.partition("(..., ")
        calls.setdefault(call, []).extend([arguments.removesuffix(")")] if has_arguments else [])
    return "\n".join(
        f"{call}(..., {', '.join(arguments)})" if arguments else call
        for call, arguments in calls.items()
    )


def lever_search(found: Found) -> LeverSearch:
    tries = found.tries
    search = LeverSearch(
        recommended=tries.name(found.best) if found.best else None,
        best_same=tries.name(found.best_same) if found.best_same else None,
        code={tries.name(one): _lines(found, one) for one in tries.tried},
        compiling=[tries.name(one) for one in tries.tried if is_slow_to_build(one)],
        unchecked=list(map(tries.name, found.unchecked)),
        skipped=list(map(tries.name, tries.skipped)),
        enough_budget_s=found.enough_budget_s,
        has_patch=found.best in found.patches,
        has_levers=bool(found.survey.offers),
        host_syncs=found.survey.host_syncs,
    )
    for name, offer in found.survey.offers.items():
        why = "the code already runs that way" if offer.is_used else offer.why_not
        if why := why or found.left_out.get(name):
            search.not_tried[name] = why

    # No lever touches these lines, so they take as long as they did.
    step_s = tries.rows(found.best or PLAIN)[0].step_s or 1
    for line in found.survey.split.get("lines", ()):
        is_slow = line["phase"] == OTHER_PHASE and line["s_per_step"] >= LIMITING_SHARE * step_s
        if is_slow and len(search.slow_lines) < _MOST_SLOW_LINES:
            place = f"{Path(line['file']).name}:{line['line']} in {line['function']}"
            search.slow_lines[place] = line["s_per_step"]
    return search
