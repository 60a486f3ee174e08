"""How well a job uses more ranks, and where the rest of their time goes."""

from collections.abc import Iterator
from statistics import fmean

from benchbed.analysis.answers.phrases import Section, shortened
from benchbed.analysis.labels import case_name, differing, group
from benchbed.analysis.ranks import WaitSplit, split_waits
from benchbed.analysis.row import Row
from benchbed.analysis.speedups import ratio
from benchbed.spec.text import joined

_LEAST_SHOWN_SHARE = 0.005
_MOST_LINES = 8


def add_scaling(rows: list[Row]) -> None:
    for row, base in _pairs(rows):
        if found := ratio(row, base):
            row.scaling_efficiency = found.value * base.ranks / row.ranks


def _pairs(rows: list[Row]) -> Iterator[tuple[Row, Row]]:
    """Each row with the one that has the fewest ranks, and differs from it in one axis at most."""
    timed = [row for row in rows if row.samples_per_s and row.is_ranked]
    for alike in group(timed, ("run", "machine", "subject", "backend", "device")).values():
        if len({row.ranks for row in alike}) > 1:
            for row in alike:
                rivals = [other for other in alike if _axes_apart(row, other) <= 1]
                yield row, min(rivals, key=lambda one: (one.ranks, _axes_apart(row, one)))


def _axes_apart(row: Row, other: Row) -> int:
    """Of those that were given. A launcher may choose the threads by the ranks."""
    cases = [one.record.planned_case.axes if one.record else one.axes for one in (row, other)]
    return sum(value != cases[1].get(name) for name, value in cases[0].items())


def scaling_answer(rows: list[Row]) -> Iterator[Section]:
    axes, lines = differing(rows), []
    for row, base in _pairs(rows):
        found, factor = ratio(row, base), base.ranks / row.ranks
        if row is base or not found:
            continue
        words = f"{row.ranks} ranks train {found.value:.2f} times as many samples a second as "
        words += f"{base.ranks}, which is an efficiency of {found.value * factor:.0%}"
        if found.low and found.high:
            words += f" ({found.low * factor:.0%} to {found.high * factor:.0%})"
        name = f"{case_name(row, axes)}: " if len(rows) > 2 else ""
        lines.append(f"{name}{words}.{_loss(row, base, found.value * factor)}")
    if lines:
        yield Section("Scaling", shortened(lines, _MOST_LINES))


def _shares(row: Row) -> WaitSplit | None:
    """Of a step's time."""
    if row.ranks == 1:
        return WaitSplit(0, 0, row.input_wait_share or 0)
    shares = []
    for timed in row.record.rounds if row.record else ():
        if found := split_waits([one.facts for one in timed.usage.ranks]):
            shares.append([seconds / timed.step_s for seconds in found])
    return WaitSplit(*map(fmean, zip(*shares, strict=True))) if shares else None


def _loss(row: Row, base: Row, efficiency: float) -> str:
    own, usual = _shares(row), _shares(base)
    if 1 - efficiency < _LEAST_SHOWN_SHARE:
        return ""
    if not (own and usual):
        return " benchbed cannot see the collectives of split weights, so it cannot say why."
    # With perfect scaling, each part would take the same time for a sample as with fewer ranks.
    names = "communication", "waiting for a slower rank", "waiting for data"
    parts = {name: own[at] - efficiency * usual[at] for at, name in enumerate(names)}
    shown = [f"{max(0, share):.0%} to {name}" for name, share in parts.items()]
    words = f" Of a step's time, {joined(shown).replace(' to ', ' goes to ', 1)}."
    if (rest := 1 - efficiency - sum(parts.values())) >= _LEAST_SHOWN_SHARE:
        words += f" Another {rest:.0%} is lost because each rank needs longer for a sample, as "
        words += "with smaller batches or shared cores."
    return words
