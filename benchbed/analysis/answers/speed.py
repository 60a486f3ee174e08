"""Which case is fastest, and by how much."""

from collections.abc import Iterator
from statistics import geometric_mean

from benchbed.analysis.answers.phrases import (
    Section,
    named,
    shortened,
    speed_interval,
    times_as_fast,
)
from benchbed.analysis.labels import alike_but_for, case_name, differing, group, varying
from benchbed.analysis.row import Row
from benchbed.analysis.speedups import beats, mean_ratio, ranked, ratio
from benchbed.analysis.training import caveat
from benchbed.spec.text import format_count, format_seconds, joined

_MOST_CONTESTS = 4
_LONGEST_TITLE = 24


def fastest(rows: list[Row]) -> Iterator[Section]:
    """Backends are ranked where they did the same work. Other cases just get their speed."""
    contests = _contests(rows)
    axes = differing([rivals[0] for rivals in contests], "backend", "batch_size")
    with_rivals = [rivals for rivals in contests if len(_best_of_each_backend(rivals)) > 1]
    alone = [rivals[0] for rivals in contests if rivals not in with_rivals]

    # The fastest are kept, and shown in the order of the table.
    shown = sorted(with_rivals[:_MOST_CONTESTS], key=lambda rivals: min(map(rows.index, rivals)))
    names = [case_name(rivals[0], axes) for rivals in shown]
    are_titles = all(len(name) <= _LONGEST_TITLE for name in names)
    sections = [] if are_titles else [Section("Fastest", [])]
    for name, rivals in zip(names, shown, strict=True):
        at_best, over_all = _at_best_batch_size(rivals), _over_all_batch_sizes(rivals)
        if are_titles:
            sections.append(
                Section(f"Fastest, {name}" if name else "Fastest", [at_best, *over_all])
            )
        else:
            sections[0].lines.extend([named(name, at_best), *over_all])
    if hidden := len(with_rivals) - len(shown):
        sections[-1].lines.append(f"The table has {hidden:,} more comparisons of backends.")
    yield from sections

    if alone:
        axes = axes if with_rivals else differing(alone, "batch_size")
        axes = list(dict.fromkeys(["backend", *axes])) if with_rivals or not axes else axes
        yield Section("Speed", shortened([named(case_name(r, axes), _speed(r)) for r in alone]))


def _contests(rows: list[Row]) -> list[list[Row]]:
    """Sets of cases that differ only in backend and batch size. The fastest comes first."""
    contests = [ranked(rivals) for rivals in alike_but_for(rows, "backend", "batch_size")]
    return sorted(contests, key=lambda rivals: -(rivals[0].samples_per_s or 0))


def _best_of_each_backend(rivals: list[Row]) -> list[Row]:
    return [by_backend[0] for by_backend in group(rivals, ["backend"]).values()]


def _tied_at_best(rivals: list[Row]) -> list[Row]:
    """The backends that the leader is not shown to beat. Empty where there are no intervals."""
    first, *rest = _best_of_each_backend(rivals)
    lead = ratio(first, rest[0]) if rest else None
    if not (lead and lead.low):
        return []
    return [row for row in rest if not beats(first, row)]


def _at_best_batch_size(rivals: list[Row]) -> str:
    first, second, *_ = _best_of_each_backend(rivals)
    if tied := _tied_at_best(rivals):
        names = joined([str(row.backend) for row in (first, *tied)], most=6)
        where = " at their best" if varying(rivals, ["batch_size"]) else ""
        return f"{names} are tied{where}. {first.backend} reaches {_speed(first)}."
    lead = ratio(first, second)
    assert lead
    speed = f"{first.backend} reaches {_speed(first)}"
    return f"{speed}, {times_as_fast(lead, str(second.backend))}."


def _over_all_batch_sizes(rivals: list[Row]) -> Iterator[str]:
    """A ranking from every batch size that all the backends have, which averages out more noise."""
    series = {
        str(backend): {row.batch_size: row for row in of_backend}
        for (backend,), of_backend in group(rivals, ["backend"]).items()
    }
    sizes = sorted(set.intersection(*(set(by_size) for by_size in series.values())))
    if len(sizes) < 2:
        return

    def mean_speed(backend: str) -> float:
        return geometric_mean(series[backend][size].samples_per_s or 1 for size in sizes)

    first, *rest = sorted(series, key=mean_speed, reverse=True)
    leads = {}
    for other in rest:
        leads[other] = mean_ratio([(series[first][size], series[other][size]) for size in sizes])
    tied = [other for other, lead in leads.items() if lead.low and lead.low <= 1]
    beaten = [other for other in rest if other not in tied]

    is_every_size = all(len(by_size) == len(sizes) for by_size in series.values())
    over = "all batch sizes" if is_every_size else f"batch sizes {joined(list(map(str, sizes)), 8)}"
    if tied:
        text = f"{joined([first, *tied], most=6)} are tied."
        if beaten:
            text += f" {first} is {times_as_fast(leads[beaten[0]], beaten[0])}."
    else:
        text = f"{first} is {times_as_fast(leads[beaten[0]], beaten[0])}."
    if len(beaten) > 1:
        text += f" Then {'comes' if len(beaten) == 2 else 'come'} {joined(beaten[1:])}."
    doubt = next(filter(None, (caveat(row) for row in series[first].values())), "")
    yield f"Over {over}, {text.removesuffix('.')}{doubt.replace('but it', f'but {first}')}."


def _speed(row: Row) -> str:
    speed = f"{format_count(row.samples_per_s or 0)} samples/s ({speed_interval(row)})"
    batch = f" at batch {row.batch_size}" if row.batch_size else ""
    return f"{speed}{batch}{caveat(row)}"


def how_to_settle_ties(rows: list[Row]) -> Iterator[str]:
    if len(rows) > 1 and any(row.samples_per_s_low is None for row in rows):
        yield "One round gives no interval, so a ranking may be luck. Time more with --rounds."
    tied = [rivals[0] for rivals in _contests(rows) if _tied_at_best(rivals)]
    if not tied:
        return
    advice = "To settle a tie, time more rounds with a larger --budget"
    if any(not row.on_gpu and (row.get("threads") or 1) > 1 for row in tied):
        advice += ", or compare with --threads 1, which shared cores disturb less"
    yield f"Tied means that the difference is within the noise. {advice}."


def time_a_step(rows: list[Row]) -> Iterator[Section]:
    """For cases that have no samples/s. They keep the table's order, since they are not ranked."""
    lacking = [row for row in rows if row.step_s and not row.samples_per_s and not row.speed_note]
    axes = differing(rows)
    lines = [named(case_name(row, axes), format_seconds(row.step_s or 0)) for row in lacking]
    if lines:
        yield Section("Time a step", shortened(lines))


def latency(rows: list[Row]) -> Iterator[Section]:
    timed = [row for row in rows if row.latency_p50_s]
    if not timed:
        return
    best = min(timed, key=lambda row: row.latency_p50_s or 0)
    tail = "too few calls for p99"
    if best.latency_p99_s:
        tail = f"{format_seconds(best.latency_p99_s)} at p99"
    text = f"{format_seconds(best.latency_p50_s or 0)} at the median, and {tail} (no intervals)"
    yield Section("Lowest latency", [named(case_name(best, differing(timed)), text + caveat(best))])
