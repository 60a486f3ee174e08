"""Says in words why code was compiled during its timed steps, and what to do about it."""

from collections.abc import Sequence

from benchbed.spec.record import Recompile

_MOST_CAUSES = 2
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
