"""Which batch size to use."""

from collections.abc import Callable, Iterator

from benchbed.analysis.answers.phrases import MOST_LINES, Section, named, shortened
from benchbed.analysis.labels import alike_but_for, case_name, differing, varying
from benchbed.analysis.row import Row
from benchbed.analysis.speedups import beats, ranked
from benchbed.spec.text import format_seconds, joined


def best_batch_size(rows: list[Row]) -> Iterator[Section]:
    series = [one for one in alike_but_for(rows, "batch_size") if len(one) > 1]
    scored = [
        one for one in series if any(r.accuracy is not None or r.time_to_target_s for r in one)
    ]
    timed = [one for one in series if one not in scored]
    lines = []
    if scored:
        lines += _lines(scored, _soonest, rows)
        lines.append("These reach the target accuracy soonest (no intervals).")
    if timed:
        lines += _lines(timed, _fastest, rows)
        if any(len(_unbeaten_sizes(one)) > 1 for one in timed):
            lines.append("Where several sizes are named, they are tied within the noise.")
    if lines:
        yield Section("Best batch size", lines)


def _lines(
    series: list[list[Row]], describe: Callable[[list[Row]], str], rows: list[Row]
) -> list[str]:
    """A line for each kind of work, which names each backend's size."""
    by_first_row = {id(one[0]): one for one in series}
    firsts = [one[0] for one in series]
    axes = differing(firsts, "backend", "batch_size") or varying(rows, ["run"])
    has_several_backends = len({row.backend for row in firsts}) > 1
    lines = []
    for alike in alike_but_for(firsts, "backend", "batch_size"):
        clauses = []
        for row in alike:
            sizes = describe(by_first_row[id(row)])
            clauses.append(f"{row.backend} {sizes}" if has_several_backends else sizes)
        lines.append(named(case_name(alike[0], axes), "; ".join(clauses)))
    return shortened(lines, 3 if varying(rows, ["run"]) else MOST_LINES)


def _unbeaten_sizes(series: list[Row]) -> list[int]:
    first, *rest = ranked(series)
    tied = [row for row in rest if row.samples_per_s_low and not beats(first, row)]
    return sorted(row.batch_size for row in (first, *tied))


def _fastest(series: list[Row]) -> str:
    best = _unbeaten_sizes(series)
    between = [row for row in series if best[0] <= row.batch_size <= best[-1]]
    if len(best) > 2 and len(between) == len(best):
        return f"{best[0]} to {best[-1]}"
    return joined([str(size) for size in best], most=6).replace(" and ", " or ")


def _soonest(series: list[Row]) -> str:
    reached = [row for row in series if row.time_to_target_s]
    if not reached:
        return "none (no size reached the target)"
    best = min(reached, key=lambda row: row.time_to_target_s or 0)
    missed = [str(row.batch_size) for row in series if not row.time_to_target_s]
    never = f", and {joined(missed)} never did" if missed else ""
    return f"{best.batch_size} (in {format_seconds(best.time_to_target_s or 0)}{never})"
