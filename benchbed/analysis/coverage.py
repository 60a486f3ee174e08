"""Says which steps of a user's code an answer rests on."""

from collections.abc import Sequence

from benchbed.analysis.heap_luck import STEADY_HEAP_VARIABLES
from benchbed.analysis.recompiles import NOTABLE_SHARE, keeps_compiling
from benchbed.analysis.row import Row
from benchbed.spec.sweep import LONG_STRETCH_STEPS


def timed_steps(rows: Sequence[Row]) -> str | None:
    """A phrase such as "steps 12 to 1,011". None if no row records its steps."""
    spans = {(row.first_timed_step, row.last_timed_step) for row in rows}
    known = sorted((last - first + 1, first, last) for first, last in spans if first and last)
    if not known:
        return None
    (fewest, first, last), (most, *_) = known[0], known[-1]
    if len(known) == 1:
        return f"steps {first:,} to {last:,}" if fewest > 1 else f"step {first:,} alone"
    count = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
    return f"{count} steps of each case, after warm-up"


def limits_of(rows: Sequence[Row], names: Sequence[str] = ()) -> list[str]:
    """Sentences on the passes that were timed, and on what the timed steps may have missed.

    `names` are the rows' names, for where only some of them have a limit.
    """
    covered = [row for row in rows if row.first_timed_step]
    with_batches = [row for row in covered if row.timed_passes is not None and not _is_to_end(row)]
    partial = [row for row in with_batches if (row.timed_passes or 0) < 1]
    sentences = []
    if partial:
        where = ""
        if names and len(partial) < len(covered):
            others = f" and {len(partial) - 1} more" if len(partial) > 1 else ""
            where = f" for {names[list(rows).index(partial[0])]}{others}"
        sentences.append(
            f"No whole pass over the batches was timed{where}, so later batches and the loader's "
            "restart may be slower."
        )
    elif with_batches:
        where = "" if len(with_batches) == len(covered) else ", where there are any"
        sentences.append(
            f"The timed steps include a whole pass over the batches and its restart{where}."
        )
    if covered:
        fewest = (
            min((row.last_timed_step or 0) - (row.first_timed_step or 0) for row in covered) + 1
        )
        rare = "does not come in every step"
        if fewest > 1:
            rare = f"comes less often than every {fewest:,} steps"
        sentences.append(f"Work that {rare} may be missed.")
    shares = [row.recompile_share or 0 for row in covered if not keeps_compiling(row)]
    if max(shares, default=0) >= NOTABLE_SHARE:
        sentences.append(
            f"Compiling took {'up to ' if len(covered) > 1 else ''}{max(shares):.0%} of the timed "
            "steps' time. It happened only a few times, so a long run is faster."
        )
    return sentences


def _is_to_end(row: Row) -> bool:
    """Whether a script was timed up to its last step, so that no later batches can differ."""
    return bool(row.record and row.record.ends_after == row.last_timed_step)


def about_comparison(rows: Sequence[Row]) -> str:
    """What a search's speeds rest on."""
    sentences = [f"The speeds cover {timed_steps(rows)}.", *limits_of(rows)]
    if any(row.get("heap") == "steady" and not row.on_gpu for row in rows):
        sentences.append(
            "The speeds were measured with a steady heap, and the default heap may make some runs "
            f"slower. For a steady heap, start Python with {STEADY_HEAP_VARIABLES}."
        )
    return " ".join(sentences)


def is_cut_short(row: Row) -> bool:
    """Whether fewer steps were timed than benchbed takes by default."""
    if not (row.first_timed_step and row.last_timed_step):
        return False
    lacks_pass = row.timed_passes is not None and row.timed_passes < 1
    return lacks_pass or row.last_timed_step - row.first_timed_step + 1 < LONG_STRETCH_STEPS


def how_to_cover_more(has_fixed_seconds: bool) -> str:
    if has_fixed_seconds:
        return "Leave out --seconds, or raise it, to time more steps."
    return "A new run with a larger --budget times more steps."
