"""The questions that a sweep answers, each in a sentence with its interval or its doubt."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator

from benchbed.analysis import payback
from benchbed.analysis.labels import (
    alike_but_for,
    differing,
    group,
    identity,
    label,
    own_axes,
    varying,
)
from benchbed.analysis.row import Row
from benchbed.analysis.speedups import baseline_pairs, beats, ranked, ratio, speed_half_width
from benchbed.analysis.training import caveat
from benchbed.spec.text import format_count, format_seconds, listed, plus_minus
from benchbed.subjects import kind_of

_MOST_CLAUSES, _MOST_VERSIONS = 2, 5


def _joined(clauses: list[str], most: int = _MOST_CLAUSES) -> str:
    more = f"; and {len(clauses) - most} more in the table" if len(clauses) > most else ""
    return "; ".join(clauses[:most]) + more


def fastest(rows: list[Row]) -> Iterator[str]:
    """For each device: the fastest case, and which backend leads at its own best batch size."""
    for (device,), on_device in list(group(rows, ["device"]).items())[:2]:
        contests = [ranked(rivals) for rivals in alike_but_for(on_device, "backend", "batch_size")]
        leaders = [rivals[0] for rivals in contests]
        axes = differing(leaders, "backend", "batch_size")
        clauses = [
            f"{label(rivals[0], axes)}: {_verdict(rivals)}".removeprefix(": ")
            for rivals in sorted(contests, key=lambda rivals: -(rivals[0].samples_per_s or 0))
        ]
        yield f"On the {device}, {_joined(clauses)}."


def _verdict(rivals: list[Row]) -> str:
    first, *rest = (by_backend[0] for by_backend in group(rivals, ["backend"]).values())
    if not rest:
        return f"{first.backend} reaches {_speed(first)}"
    lead = ratio(first, rest[0])
    if not (lead and lead.low):
        return f"{first.backend} leads with {_speed(first)}, and one round gives no verdict"
    if close := [row for row in rest if not beats(first, row)]:
        names = ", ".join(str(row.backend) for row in (first, *close))
        return f"too close to call between {names}, and {first.backend} reaches {_speed(first)}"
    return (
        f"{first.backend} is fastest, {lead.value:.2f} times {rest[0].backend} "
        f"({lead.low:.2f} to {lead.high:.2f}), with {_speed(first)}"
    )


def _speed(row: Row) -> str:
    width = speed_half_width(row)
    doubt = "no interval" if width is None else plus_minus(width)
    speed = f"{format_count(row.samples_per_s or 0)} samples/s ({doubt})"
    return f"{speed} at batch {row.batch_size}{caveat(row)}"


def against_baseline(rows: list[Row], baseline: dict) -> Iterator[str]:
    """A ranking of a user's versions, each with the verdict on its training."""
    versions = [row for row in rows if kind_of(row).is_users_code]
    if not baseline:
        yield from _suggest_baseline(versions)
        return
    named = ",".join(f"{axis}={value}" for axis, value in baseline.items())
    axes = differing(versions)
    compared = sorted((row for row in versions if row.training), key=lambda r: -(r.speedup or 0))
    clauses = [f"{label(row, axes)} {_gain(row)}{_trains(row)}" for row in compared]
    if clauses:
        yield f"Against {named}: {_joined(clauses, _MOST_VERSIONS)}."
    paired = {id(row) for row, _ in baseline_pairs(versions, baseline)}
    if alone := [label(row, axes) for row in versions if id(row) not in paired]:
        yield (
            f"No speed-up for {listed(alone, 2)}: no case with {named} was timed on the same "
            "device, at the same batch size and with the other axes alike."
        )


def _gain(row: Row) -> str:
    if not row.speedup:
        return "is not ranked"
    interval = "no interval"
    if row.speedup_low and row.speedup_high:
        interval = f"{row.speedup_low:.3g} to {row.speedup_high:.3g}"
    return f"is {row.speedup:.3g} times as fast ({interval})"


def _trains(row: Row) -> str:
    alike = {"same": " and trains the same", "close": " and trains alike, in a lower precision"}
    return alike.get(str(row.training)) or caveat(row).replace(" from the baseline", "")


def _suggest_baseline(rows: list[Row]) -> Iterator[str]:
    trained = [row for row in rows if row.get("task") != "infer"]
    for axis in varying(trained, ["subject", *own_axes(trained)])[:1]:
        value = next(row.get(axis) for row in trained if row.get(axis) is not None)
        yield (
            "These cases were not checked against each other, and a faster one may do less. "
            f"To see whether they train alike, add --baseline {shlex.quote(f'{axis}={value}')}."
        )


def best_batch_size(rows: list[Row]) -> Iterator[str]:
    series = [one for one in alike_but_for(rows, "batch_size") if len(one) > 1]
    if not series:
        return
    if any(row.accuracy is not None or row.time_to_target_s for one in series for row in one):
        yield _soonest(series)
        return

    winners, unbeaten_sizes, clear_wins = [], [], 0
    for one in series:
        first, *rest = ranked(one)
        winners.append(first)
        unbeaten_sizes = [str(row.batch_size) for row in rest if not beats(first, row)]
        clear_wins += not unbeaten_sizes
    if len(series) > 1:
        doubt = f"it is clear of the noise in {clear_wins} of these {len(series)}"
    elif unbeaten_sizes:
        doubt = f"not shown to beat {', '.join(unbeaten_sizes[:5])}"
    else:
        doubt = "clear of the noise"
    yield f"Fastest batch size: {_winners(winners)}; {doubt}. `benchbed tune` searches further."


def _soonest(series: list[list[Row]]) -> str:
    reached = [[row for row in one if row.time_to_target_s] for one in series]
    winners = [min(one, key=lambda row: row.time_to_target_s or 0) for one in reached if one]
    if not winners:
        return "No batch size reached the target accuracy, so none is recommended."
    best = min(row.time_to_target_s or 0 for row in winners)
    never = sum(map(len, series)) - sum(map(len, reached))
    missed = f"; {never} case(s) never reached it" if never else ""
    return (
        f"Soonest to the target accuracy: batch {_winners(winners)}, in {format_seconds(best)} at "
        f"best (no interval){missed}."
    )


def _winners(rows: list[Row]) -> str:
    counts = Counter(row.batch_size for row in rows).most_common()
    if len(counts) == 1:
        return str(counts[0][0])
    axes = differing(rows, "batch_size")
    names = {
        size: [label(row, axes) for row in rows if row.batch_size == size] for size, _ in counts
    }
    return ", ".join(
        f"{size} for {names[size][0] if count == 1 else f'{count} series'}"
        for size, count in counts[:4]
    )


def comparisons(rows: list[Row], baseline: dict) -> Iterator[str]:
    """Whether the GPU, sparse weights and compiling pay, and what the baseline shows."""
    sparse = [pair for pair in payback.sparse_and_dense(rows) if pair[0].get("weights") == "sparse"]
    questions: list[tuple[str, Iterable[tuple[Row, Row]], str | None]] = [
        ("The GPU against the CPU", payback.gpu_and_cpu(rows), "gpu_payback_steps"),
        ("Sparse weights against dense", sparse, None),
        (
            "Compiled or tuned against eager",
            payback.compiled_and_eager(rows),
            "compile_payback_steps",
        ),
    ]
    named = ",".join(f"{axis}={value}" for axis, value in baseline.items())
    if named not in ("", "mode=eager", "device=cpu", "weights=dense"):  # those are answered above
        against = [(row, row.baseline) for row in rows if row.baseline and row.baseline is not row]
        against = [pair for pair in against if not pair[0].training]  # each of those is named
        questions.append((f"Against {named}", against, None))

    for title, all_pairs, payback_column in questions:
        pairs = [pair for pair in all_pairs if ratio(*pair)]
        if pairs:
            paid = _payback([row for row, _ in pairs], payback_column)
            doubts = (caveat(row) for row, base in pairs if row.baseline is base)
            yield f"{title}: {_spread(pairs)}{next(filter(None, doubts), '')}{paid}."


def _spread(pairs: list[tuple[Row, Row]]) -> str:
    found = [interval for pair in pairs if (interval := ratio(*pair))]
    text = f"{_span((one.value for one in found), '{:.3g}')} times as fast"
    if not any(one.low for one in found):
        return f"{text} (no intervals)"
    if len(found) == 1:
        return f"{text} ({found[0].low:.3g} to {found[0].high:.3g})"
    faster = [row for row, base in pairs if beats(row, base)]
    slower = sum(beats(base, row) for row, base in pairs)
    backends = sorted({str(row.backend) for row in faster})
    who = (
        f" ({', '.join(backends)})"
        if 0 < len(backends) < len({r.backend for r, _ in pairs})
        else ""
    )
    gains = f"a gain in {len(faster)} of {len(pairs)} cases{who}"
    return f"{text}; the intervals show {gains}, and a loss in {slower}"


def _payback(rows: list[Row], column: str | None) -> str:
    steps = [value for row in rows if column and (value := row.get(column)) is not None]
    if not any(steps):
        return ""
    return f". The set-up pays after about {_span(steps, '{:,.0f}')} steps (no interval)"


def _span(values: Iterable[float], style: str) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(style.format(value) for value in (ordered[0], ordered[-1])))


def latency(rows: list[Row]) -> Iterator[str]:
    if timed := [row for row in rows if row.latency_p50_s]:
        best = min(timed, key=lambda row: row.latency_p50_s or 0)
        tail = (
            f"{format_seconds(best.latency_p99_s)} at p99"
            if best.latency_p99_s
            else "too few calls for p99"
        )
        median = format_seconds(best.latency_p50_s or 0)
        name = label(best, varying(timed, identity(timed)))
        yield (
            f"Lowest latency{f', {name}' if name else ''}: {median} "
            f"at the median, and {tail} (no intervals)."
        )


def set_up(rows: list[Row]) -> Iterator[str]:
    slowest = max(rows, key=lambda row: row.compile_s or 0, default=None)
    if slowest and slowest.compile_s and slowest.compile_s >= 3:
        who = label(slowest, ("subject", "backend", "device"))
        beside = slowest.compiled_beside
        how = f"timed once, while {beside} other case(s) compiled" if beside else "timed once"
        yield (
            f"The speeds leave out set-up and compiling, which took up to "
            f"{format_seconds(slowest.compile_s)} ({who}; {how})."
        )
