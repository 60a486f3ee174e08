"""From what density sparse weights pay, and against which dense step."""

from collections.abc import Iterable, Iterator

from benchbed.analysis import payback
from benchbed.analysis.answers.phrases import (
    Section,
    named,
    short_ratio,
    shortened,
    times_as_fast,
)
from benchbed.analysis.answers.verdicts import (
    comparable,
    seems,
    series_along,
    verdicts,
)
from benchbed.analysis.crossover import crossover
from benchbed.analysis.labels import case_name, differing, group, varying
from benchbed.analysis.rankings import Pair
from benchbed.analysis.row import Row
from benchbed.analysis.speedups import mean_ratio
from benchbed.spec.text import joined
from benchbed.stats.speedups import Interval
from benchbed.stats.standing import Standing, is_open, standing

_MOST_CROSSOVERS = 8
_CLEARLY_DENSER = 1.25  # times the density that was asked for
_WITHOUT_BFLOAT16 = {"numpy", "native"}


def sparse_weights(rows: list[Row]) -> Iterator[Section]:
    pairs = sparse_pairs(rows)
    if not pairs:
        return
    conditions = [_conditions(pairs), *_least_density(pairs), *_untried_precisions(rows, pairs)]
    lines = _findings(pairs)
    if against_fastest := pairs_with_faster_dense(rows):
        lines = [*shortened(lines, _MOST_CROSSOVERS // 2), " ".join(conditions)]
        lines.append(f"Against the fastest dense step, in {joined(_precisions(against_fastest))}:")
        lines += [f"- {line}" for line in shortened(_findings(against_fastest), 3)]
    else:
        lines = [*shortened(lines, _MOST_CROSSOVERS), " ".join(conditions)]
    yield Section("Sparse weights", lines)


def sparse_pairs(rows: list[Row]) -> list[Pair]:
    """Each sparse case with the dense one of its own precision."""
    return _sparse_only(payback.sparse_and_dense(rows))


def pairs_with_faster_dense(rows: list[Row]) -> list[Pair]:
    """Each sparse case with the fastest dense one, where that has another precision."""
    pairs = _sparse_only(payback.sparse_and_fastest_dense(rows))
    return [(row, dense) for row, dense in pairs if row.get("precision") != dense.get("precision")]


def _sparse_only(pairs: Iterable[Pair]) -> list[Pair]:
    return [pair for pair in comparable(pairs) if pair[0].get("weights") == "sparse"]


def has_densities(pairs: list[Pair]) -> bool:
    return bool(varying([row for row, _ in pairs], ["density"]))


def _precisions(pairs: list[Pair]) -> list[str]:
    return list(dict.fromkeys(dense.get("precision") for _, dense in pairs))


def _findings(pairs: list[Pair]) -> list[str]:
    is_mixed = any(row.get("precision") != dense.get("precision") for row, dense in pairs)
    also_named = ["precision"] if is_mixed else []
    if not has_densities(pairs):
        return verdicts(pairs, "dense", *also_named)
    series = series_along(pairs, "density")
    axes = dict.fromkeys([*differing([one[0][0] for one in series], "density"), *also_named])
    return [named(case_name(one[0][0], axes), _paying_densities(one)) for one in series]


def _conditions(pairs: list[Pair]) -> str:
    precisions = _precisions(pairs)
    against = "against dense weights in each case's own precision"
    if len(precisions) == 1 and precisions[0]:
        against = f"against dense weights in {precisions[0]}"
    if has_densities(pairs):
        return f"This is {against}."
    return (
        f"This is at density {pairs[0][0].get('density'):g}, {against}. "
        "To find where they start to pay, give --density several values."
    )


def _least_density(pairs: list[Pair]) -> Iterator[str]:
    """Blocks cannot always be as sparse as was asked for."""
    with_blocks = [pair for pair in pairs if pair[0].get("block_size")]
    if not with_blocks:
        return
    row, dense = min(with_blocks, key=lambda pair: pair[0].get("density"))
    if not (row.record and row.record.evidence and dense.record and dense.record.evidence):
        return
    share = row.record.evidence.stored_values / dense.record.evidence.stored_values
    if share > _CLEARLY_DENSER * row.get("density"):
        axes = varying([one for one, _ in with_blocks], ["hidden", "block_size"])
        model = f"the model with {case_name(row, axes) or 'blocks'}"
        yield (
            f"At density {row.get('density'):g}, {model} stores {share:.1%} as many values as "
            "the dense one. Every output keeps at least one block, and blocks at a layer's edge "
            "are filled up with zeros."
        )


def _untried_precisions(rows: list[Row], pairs: list[Pair]) -> Iterator[str]:
    compared = {dense for _, dense in pairs}
    dense_rows = [row for row in rows if row.get("weights") == "dense" and row.is_ranked]
    for on_device in group(dense_rows, ["machine", "device"]).values():
        first = next((row for row in on_device if row in compared), None)
        tried = {row.get("precision") for row in on_device}
        if not (first and first.record and first.record.machine) or "bfloat16" in tried:
            continue
        machine = first.record.machine
        has_bfloat16 = machine.gpu_has_bfloat16 if first.on_gpu else machine.cpu_has_bfloat16
        device = "This GPU has" if first.on_gpu else "This CPU has"
        if has_bfloat16 is None and first.on_gpu:
            has_bfloat16 = True
            device = "Most GPUs have"
        if not (has_bfloat16 or tried == {"float64"}):
            continue

        faster = "bfloat16" if has_bfloat16 else "float32"
        flags = f"--precision {first.get('precision')},{faster}"
        if has_bfloat16 and {row.backend for row in on_device} <= _WITHOUT_BFLOAT16:
            flags += " --backend torch"
        yield (
            f"{device} faster arithmetic in {faster}, which was not measured. To compare with "
            f"that dense step, give {flags}."
        )


def _paying_densities(series: list[Pair]) -> str:
    ratios = {row.get("density"): mean_ratio([(row, base)]) for row, base in series}
    best_density = max(ratios, key=lambda density: ratios[density].value)
    sentences = [_where_they_pay(ratios)]
    if not is_open(ratios[best_density]):
        sentences.append(f"At {best_density:g} they are {times_as_fast(ratios[best_density])}.")
    tied = []
    untold = []
    for density, found in ratios.items():
        if standing(found) == Standing.TIED:
            tied.append(density)
        elif is_open(found):
            untold.append(f"{density:g} ({short_ratio(found)})")
    if tied:
        sentences.append(f"They are tied with dense at {_listed(tied)}.")
    if untold:
        sentences.append(f"This run cannot tell which is faster at {joined(untold)}.")
    return " ".join(sentences)


def _where_they_pay(ratios: dict[float, Interval]) -> str:
    densities = list(ratios)
    if len(densities) == 1:
        return f"only density {densities[0]:g} was tried."
    gains = []
    losses = []
    for density, found in ratios.items():
        if seems(found, Standing.FASTER):
            gains.append(density)
        elif seems(found, Standing.SLOWER):
            losses.append(density)

    if losses == densities:
        return f"slower than dense at every density tried, down to {densities[0]:g}."
    if not gains:
        slower = f", and slower at {_listed(losses)}" if losses else ""
        return f"not shown to be faster than dense at any density tried{slower}."
    if gains == densities:
        return f"faster than dense at every density tried, up to {densities[-1]:g}."
    at = crossover([(density, found.value) for density, found in ratios.items()])
    shown = f"faster than dense at density {_listed(gains)}."
    if not (at and ratios[densities[0]].value > 1 and max(gains) < at):
        return shown
    if gains == [density for density in densities if density < at]:
        return f"faster than dense below a density of about {at:.2g}."
    return f"{shown} By the estimates alone, that holds up to about {at:.2g}."


def _listed(densities: list[float]) -> str:
    return joined([f"{density:g}" for density in densities])
