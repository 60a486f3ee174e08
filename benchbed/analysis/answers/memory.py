"""Which case allocates the most, and what garbage collection costs."""

from collections.abc import Iterator

from benchbed.analysis.answers.phrases import Section, named
from benchbed.analysis.labels import alike_but_for, case_name, differing, group, varying
from benchbed.analysis.row import Row
from benchbed.spec.text import format_bytes, joined

_SMALL_GC_SHARE = 0.01


def allocations(rows: list[Row]) -> Iterator[Section]:
    # A backend may allocate the most with sparse weights, and the least with dense ones.
    parts = list(group(rows, ["weights"]).values())
    if len(parts) > 1 and all(varying(part, ["backend"]) for part in parts):
        lines = []
        for part in parts:
            if sentences := " ".join(_most_allocated(part)):
                lines.append(named(case_name(part[0], ["weights"]), sentences))
    else:
        lines = list(_most_allocated(rows))
    title = "Allocations" if lines else "GC"
    lines += _garbage_collection(rows)
    if lines:
        yield Section(title, lines)


def _bytes_a_step(row: Row) -> float:
    return row.alloc_bytes_per_step or 0


def _most_allocated(rows: list[Row]) -> Iterator[str]:
    measured = [row for row in rows if row.alloc_bytes_per_step is not None]
    if not measured:
        return
    most = max(measured, key=_bytes_a_step)
    amount = f"{format_bytes(_bytes_a_step(most))} a step"
    if any(row.on_gpu for row in measured):
        amount += " on the host"
    if len(measured) < len(rows):
        amount += f", of the {len(measured)} cases whose allocations were traced"

    [same_work] = [one for one in alike_but_for(measured, "backend") if most in one]
    if len(measured) == 1:
        name = case_name(most, differing(rows))
        yield f"{name} allocates {amount}." if name else f"{amount}."
    elif len(same_work) == 1:
        yield f"{case_name(most, differing(measured))} allocates the most, {amount}."
    else:
        work = case_name(most, differing(measured, "backend"))
        text = f"{most.backend} allocates the most, {amount}"
        yield f"{text} ({work})." if work else f"{text}."
        others = sorted((row for row in same_work if row is not most), key=_bytes_a_step)
        amounts = [f"{row.backend} {format_bytes(_bytes_a_step(row))}" for row in others[::-1]]
        yield f"For the same work: {joined(amounts)}."


def _garbage_collection(rows: list[Row]) -> Iterator[str]:
    measured = [row for row in rows if row.gc_share is not None]
    if not measured:
        return
    most = max(measured, key=lambda row: row.gc_share or 0)
    if (most.gc_share or 0) < _SMALL_GC_SHARE:
        where = " in every case" if len(rows) > 1 else ""
        if len(measured) < len(rows):
            where = " wherever it was measured"
        yield f"Garbage collection takes under {_SMALL_GC_SHARE:.0%} of the time{where}."
    elif name := case_name(most, differing(rows)):
        yield f"Garbage collection takes up to {most.gc_share:.1%} of the time ({name})."
    else:
        yield f"Garbage collection takes {most.gc_share:.1%} of the time."
