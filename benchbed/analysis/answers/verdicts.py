"""Says which cases are faster than a rival, tied with it or slower."""

from collections import defaultdict
from collections.abc import Iterable

from benchbed.analysis.answers.phrases import (
    named,
    short_ratio,
    shortened,
    times_as_fast,
)
from benchbed.analysis.labels import alike_but_for, case_name, differing
from benchbed.analysis.rankings import Pair
from benchbed.analysis.speedups import beats, mean_ratio, ratio
from benchbed.analysis.training import caveat
from benchbed.spec.text import joined
from benchbed.stats.speedups import Interval
from benchbed.stats.standing import Standing, standing

_MOST_RATIOS = 6
_MOST_EXAMPLES = 4  # of a list that is too long to give whole
_SEEMS_FASTER = "Seems faster than"
_SEEMS_SLOWER = "Seems slower than"
_OPENINGS = {
    Standing.FASTER: "Faster than",
    Standing.TIED: "Tied with",
    Standing.SLOWER: "Slower than",
    Standing.CANNOT_TELL: "Cannot tell whether faster than",
}


def comparable(pairs: Iterable[Pair]) -> list[Pair]:
    return [pair for pair in pairs if ratio(*pair)]


def series_along(pairs: list[Pair], along: str) -> list[list[Pair]]:
    """Pairs that differ in one axis alone, in the order of that axis."""
    bases = {id(row): base for row, base in pairs}
    series = []
    for alike in alike_but_for([row for row, _ in pairs], along):
        ordered = sorted(alike, key=lambda row: row.get(along) or 0)
        series.append([(row, bases[id(row)]) for row in ordered])
    return series


def averaged_together(pairs: list[Pair], is_each_alone: bool) -> list[list[Pair]]:
    if is_each_alone:
        return [[pair] for pair in pairs]
    return series_along(pairs, "batch_size")


def gains_and_losses(series: list[Pair]) -> tuple[list[str], list[str]]:
    """The batch sizes at which the case is faster, and those at which it is slower."""
    gains = [str(row.batch_size) for row, base in series if beats(row, base)]
    losses = [str(row.batch_size) for row, base in series if beats(base, row)]
    return gains, losses


def verdicts(pairs: list[Pair], rival: str, *also_named: str) -> list[str]:
    """Names what is faster than the rival, tied with it or slower, and what is still open."""
    is_each_alone = "batch_size" in also_named
    series = averaged_together(pairs, is_each_alone)
    firsts = [one[0][0] for one in series]
    axes = differing(firsts) if is_each_alone else differing(firsts, "batch_size")
    axes = list(dict.fromkeys([*axes, *also_named]))

    by_opening: dict[str, list[tuple[float, str]]] = defaultdict(list)
    mixed = []
    for one in series:
        name = case_name(one[0][0], axes)
        doubt = next(filter(None, (caveat(row) for row, base in one if row.baseline is base)), "")
        gains, losses = gains_and_losses(one)
        if gains and losses:
            text = f"faster than {rival} at batch {joined(gains)}, slower at {joined(losses)}"
            mixed.append(f"{named(name, text)}{doubt}.")
            continue
        mean = mean_ratio(one)
        entry = f"{name} ({short_ratio(mean)}{doubt})" if name else times_as_fast(mean) + doubt
        by_opening[_opening(mean)].append((mean.value, entry))

    lines = []
    for opening in (*_OPENINGS.values(), _SEEMS_FASTER, _SEEMS_SLOWER):
        if entries := [entry for _, entry in sorted(by_opening[opening], reverse=True)]:
            most = _MOST_RATIOS if len(entries) <= _MOST_RATIOS else _MOST_EXAMPLES
            lines.append(f"{opening} {rival}: {joined(entries, most)}.")
    if lines and any(len(one) > 1 for one in series):
        lines.append("Each ratio is the geometric mean over the batch sizes.")
    return shortened(mixed, 3) + lines


def _opening(found: Interval) -> str:
    if found.low:
        return _OPENINGS[standing(found)]
    return _SEEMS_FASTER if seems(found, Standing.FASTER) else _SEEMS_SLOWER


def seems(found: Interval, wanted: Standing) -> bool:
    """Without an interval the ratio is taken as it is, and the text says so."""
    if found.low:
        return standing(found) == wanted
    return wanted == (Standing.FASTER if found.value > 1 else Standing.SLOWER)
