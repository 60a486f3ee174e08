"""Says in words why code was compiled during its timed steps, and what to do about it."""

from collections.abc import Sequence

from benchbed.analysis.row import Row
from benchbed.spec.record import Recompile, Round

NOTABLE_SHARE = 0.01  # of the timed steps' time
_MOST_CAUSES = 2
_MOST_SET_UP_BLOCKS, _LARGEST_SET_UP_SHARE = 3, 0.25  # of a round's blocks
_CAUSES = {
    "shape": "is compiled for each new shape of {argument}. Pad it, and drop a short last batch.",
    "number": "is compiled for each new value of the Python number {argument}. Pass a tensor.",
    "object": "is compiled for each new value of {argument}. Pass a tensor, or the same object.",
    "closure": "is a new function or closure each time. Define and compile it once, outside the "
    "loop, or compile the code around it.",
    "keras": "is Keras's own, which each call of fit or predict and each new model compiles anew. "
    "Keep the model, and call fit once, or use train_on_batch and predict_on_batch.",
    "first": "was compiled for the first time, which a long run pays for only once.",
}


def keeps_compiling(row: Row) -> bool:
    rounds = row.record.rounds if row.record else []
    return (row.recompile_share or 0) >= NOTABLE_SHARE and not all(map(is_set_up, rounds))


def is_set_up(timed: Round) -> bool:
    """Whether the round compiled only what a long run compiles once, such as the program for a
    short last batch or for the first evaluation."""
    causes, most_blocks = {one.cause for one in timed.recompiles}, float(_MOST_SET_UP_BLOCKS)
    if causes != {"first"}:  # a few blocks cannot show that new shapes are rare
        most_blocks = min(most_blocks, _LARGEST_SET_UP_SHARE * len(timed.block_steps))
    is_rare = timed.compiling_blocks is not None and timed.compiling_blocks <= most_blocks
    return is_rare and causes <= {"first", "shape"}


def recompile_sentences(found: Sequence[Recompile]) -> str:
    """A function's first compilation counts only if nothing was compiled again."""
    again = [one for one in found if one.cause != "first"]
    by_place = {(one.place, one.cause): one for one in reversed(again or found)}
    sentences = []
    for one in list(reversed(by_place.values()))[:_MOST_CAUSES]:
        argument = f"`{one.argument}`" if one.argument else "an argument"
        if one.argument and one.argument.isdigit():
            argument = f"its argument {int(one.argument) + 1}"
        place = f" at {one.place}" if one.place else ""
        sentences.append(f"`{one.function}`{place} {_CAUSES[one.cause].format(argument=argument)}")
    return " ".join(sentences) or "benchbed did not see which function it was."
