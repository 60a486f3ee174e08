"""Which of its finalists `benchbed tune` recommends, and how sure that is."""

from benchbed.analysis.rankings import Comparison, sizes_against_best
from benchbed.analysis.row import Row
from benchbed.analysis.speedups import ranked
from benchbed.stats.standing import Standing, is_open

NEARLY = 0.95  # of the fastest size's speed


def recommended(finalists: list[Row]) -> Row:
    """The smallest that is nearly as fast as the fastest, going by the estimates."""
    near = [ranked(finalists)[0]]
    for found in sizes_against_best(finalists):
        if found.ratio.value >= NEARLY:
            near.append(found.row)
    return min(near, key=lambda row: row.batch_size)


def _deciding(finalists: list[Row]) -> list[Comparison]:
    """The recommended size and the smaller ones, against the fastest. The largest comes first."""
    chosen = recommended(finalists).batch_size
    deciding = [found for found in sizes_against_best(finalists) if found.row.batch_size <= chosen]
    return sorted(deciding, key=lambda found: -found.row.batch_size)


def is_unsettled(finalists: list[Row]) -> bool:
    """Whether the recommendation depends on a comparison that is still open."""
    if not all(row.is_ranked and row.samples_per_s for row in finalists):
        return False
    return any(is_open(found.ratio) for found in _deciding(finalists))


def comparison(finalists: list[Row]) -> str:
    sentences = [_sentence(found) for found in _deciding(finalists)]
    return " ".join(sentences) or "No smaller size came near the fastest in its one try."


def _sentence(found: Comparison) -> str:
    size = found.row.batch_size
    fastest = f"the fastest size, {found.other.batch_size}"
    value, low, high = found.ratio
    if low is None or high is None:
        return (
            f"Batch {size} had {value:.0%} of the speed of {fastest}. The budget allowed too few "
            "rounds for an interval."
        )
    share = f"it has {value:.0%} of that speed ({low:.0%} to {high:.0%})"
    if found.standing == Standing.TIED:
        return f"Batch {size} is tied with {fastest}: {share}."
    if found.standing == Standing.CANNOT_TELL:
        return f"The search cannot tell whether batch {size} is slower than {fastest}: {share}."
    return f"Batch {size} is slower than {fastest}: {share}."
