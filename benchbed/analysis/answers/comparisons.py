"""Whether the GPU, sparse weights and compiling pay, and what a baseline shows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from benchbed.analysis import payback
from benchbed.analysis.answers.phrases import (
    Section,
    baseline_name,
    named,
    short_ratio,
    shortened,
    times_as_fast,
)
from benchbed.analysis.crossover import crossover
from benchbed.analysis.labels import alike_but_for, case_name, differing, varying
from benchbed.analysis.row import Row
from benchbed.analysis.speedups import beats, mean_ratio, ratio
from benchbed.analysis.training import caveat
from benchbed.spec.text import format_count, joined

Pair = tuple[Row, Row]  # a case, and the one that it is compared with

_ANSWERED_ANYWAY = ("", "mode=eager", "device=cpu", "weights=dense")
_MOST_CROSSOVERS = 8
_MOST_RATIOS = 6


def comparisons(rows: list[Row], baseline: Mapping[str, Any]) -> Iterator[Section]:
    if pairs := _comparable(payback.gpu_and_cpu(rows)):
        lines = _verdicts(pairs, "the CPU") + _payback(pairs, "gpu_payback_steps")
        yield Section("GPU", lines)

    with_dense = _comparable(payback.sparse_and_dense(rows))
    if pairs := [pair for pair in with_dense if pair[0].get("weights") == "sparse"]:
        yield Section("Sparse weights", _sparse_weights(pairs))

    if pairs := _comparable(payback.compiled_and_eager(rows)):
        lines = _verdicts(pairs, "eager", "mode")
        yield Section("Modes", lines + _payback(pairs, "compile_payback_steps"))

    name = baseline_name(baseline)
    if name not in _ANSWERED_ANYWAY:
        # A case with a verdict on its training has a line of its own in another answer.
        others = [row for row in rows if row.baseline is not row and not row.training]
        if pairs := _comparable((row, row.baseline) for row in others if row.baseline):
            yield Section(f"Against {name}", _verdicts(pairs, "the baseline", *baseline))


def _comparable(pairs: Iterable[Pair]) -> list[Pair]:
    return [pair for pair in pairs if ratio(*pair)]


def _series(pairs: list[Pair], along: str) -> list[list[Pair]]:
    """Pairs that differ in one axis alone, in the order of that axis."""
    bases = {id(row): base for row, base in pairs}
    series = []
    for alike in alike_but_for([row for row, _ in pairs], along):
        ordered = sorted(alike, key=lambda row: row.get(along) or 0)
        series.append([(row, bases[id(row)]) for row in ordered])
    return series


def _verdicts(pairs: list[Pair], rival: str, *also_named: str) -> list[str]:
    """Names what is faster than the rival, what is slower and what is tied with it."""
    if "batch_size" in also_named:
        series, axes = [[pair] for pair in pairs], differing([row for row, _ in pairs])
    else:
        series = _series(pairs, "batch_size")
        axes = differing([one[0][0] for one in series], "batch_size")
    axes = list(dict.fromkeys([*axes, *also_named]))

    by_verdict: dict[str, list[tuple[float, str]]] = defaultdict(list)
    mixed = []
    for one in series:
        name = case_name(one[0][0], axes)
        doubt = next(filter(None, (caveat(row) for row, base in one if row.baseline is base)), "")
        gains = [str(row.batch_size) for row, base in one if beats(row, base)]
        losses = [str(row.batch_size) for row, base in one if beats(base, row)]
        if gains and losses:
            text = f"faster than {rival} at batch {joined(gains)}, slower at {joined(losses)}"
            mixed.append(f"{named(name, text)}{doubt}.")
            continue
        mean = mean_ratio(one)
        if mean.low and mean.high and mean.low <= 1 <= mean.high:
            verdict = "Tied with"
        else:
            verdict = "Faster than" if mean.value > 1 else "Slower than"
        entry = f"{name} ({short_ratio(mean)}{doubt})" if name else times_as_fast(mean) + doubt
        by_verdict[verdict].append((mean.value, entry))

    lines = []
    for verdict in ("Faster than", "Tied with", "Slower than"):
        if entries := [entry for _, entry in sorted(by_verdict[verdict], reverse=True)]:
            lines.append(f"{verdict} {rival}: {joined(entries, _MOST_RATIOS)}.")
    if lines and any(len(one) > 1 for one in series):
        lines.append("Each ratio is the mean over the batch sizes.")
    return shortened(mixed, 3) + lines


def _payback(pairs: list[Pair], column: str) -> list[str]:
    steps = sorted(value for row, _ in pairs if (value := row.get(column)) is not None)
    if not any(steps):
        return []
    when = f"about {format_count(steps[-1])} steps{' at the latest' if steps[1:] else ''}"
    return [f"Where it is faster, the set-up pays after {when} (no interval)."]


def _sparse_weights(pairs: list[Pair]) -> list[str]:
    rows = [row for row, _ in pairs]
    if not varying(rows, ["density"]):
        lines = _verdicts(pairs, "dense")
        heading = f"This is at density {rows[0].get('density'):g}."
        return [
            *lines,
            f"{heading} To find where they start to pay, give --density several values.",
        ]
    series = _series(pairs, "density")
    axes = differing([one[0][0] for one in series], "density")
    lines = [named(case_name(one[0][0], axes), _paying_densities(one)) for one in series]
    return shortened(lines, _MOST_CROSSOVERS)


def _paying_densities(series: list[Pair]) -> str:
    ratios = {row.get("density"): mean_ratio([(row, base)]) for row, base in series}
    densities = list(ratios)
    # Without intervals the ratios are taken as they are, and the text says so.
    gains = [density for density, found in ratios.items() if (found.low or found.value) > 1]
    best_density = max(densities, key=lambda density: ratios[density].value)
    best = f"At {best_density:g} they are {times_as_fast(ratios[best_density])}."

    if len(series) == 1:
        return f"only density {best_density:g} was tried. {best}"
    if all((found.high or found.value) < 1 for found in ratios.values()):
        return f"slower than dense at every density tried, down to {densities[0]:g}. {best}"
    if not gains:
        return f"not shown to be faster than dense at any density tried. {best}"
    if gains == densities:
        return f"faster than dense at every density tried, up to {densities[-1]:g}. {best}"
    at = crossover([(density, found.value) for density, found in ratios.items()])
    if at and ratios[densities[0]].value > 1 and max(gains) < at:
        return f"faster than dense below a density of about {at:.2g}. {best}"
    return f"faster than dense at density {joined([f'{one:g}' for one in gains])}. {best}"
