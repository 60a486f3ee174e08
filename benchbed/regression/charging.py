"""Moves a sample's time from the line that was running to the line that is to blame for it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from benchbed.regression.moves import Frame, Function, Line, Tree, following_moves
from benchbed.spec.protocol import TimeSample

Call = tuple[Function, Function]  # caller and callee
ChangedLines = Callable[[str], set[int]]


class Block(NamedTuple):
    steps: int
    samples: list[TimeSample]


def _stack(sample: TimeSample) -> list[Frame]:
    return [*sample.callers, (sample.file, sample.line, sample.function)] if sample.file else []


def _samples(blocks: list[Block]) -> list[TimeSample]:
    return [sample for block in blocks for sample in block.samples]


def _frames(blocks: list[Block]) -> set[Frame]:
    return {frame for sample in _samples(blocks) for frame in _stack(sample)}


def _functions(tree: Tree, blocks: list[Block]) -> set[Function]:
    return {tree.function(file, name) for file, _, name in _frames(blocks)}


def on_equal_terms(
    sides: Sequence[tuple[Tree, list[Block]]], changed: ChangedLines
) -> list[tuple[Tree, list[Block]]]:
    """The base and the head, in a form in which they can be subtracted line by line."""
    (old_tree, old_blocks), (tree, blocks) = sides
    base = following_moves(old_tree, _frames(old_blocks), tree, _frames(blocks)), old_blocks
    head = tree, _charged_to_new_calls([base, sides[1]], changed)
    return [base, (tree, _without_wrapped_work([base, head]))]


def _charged_to_new_calls(
    sides: Sequence[tuple[Tree, list[Block]]], changed: ChangedLines
) -> list[Block]:
    """The head's blocks, in which a new call of an old function is charged to the calling line.

    An extra forward pass spends its time in the model, but the model is not what has changed.
    """
    (old_tree, old_blocks), (tree, blocks) = sides
    old_functions = _functions(old_tree, old_blocks)
    old_sites, sites = (_call_sites(*side) for side in sides)
    given_up_s = defaultdict[Function, float](float)  # of a function's time, by its old callers
    for (caller, callee), before in old_sites.items():
        given_up_s[callee] += max(0, sum(before.values()) - sum(sites[caller, callee].values()))

    def is_new(frame: Frame, callee: Function) -> bool:
        caller, text = tree.line(*frame)
        if callee not in old_functions:
            return False
        before, now = old_sites[caller, callee], sites[caller, callee]
        if not before:  # the call may only have been moved here
            return sum(now.values()) > 2 * given_up_s[callee]
        # A line that was only edited or moved makes the same call as before.
        old_texts, texts = ([text for text, _ in lines] for lines in (before, now))
        is_added = len(now) > len(before) and texts.count(text) > old_texts.count(text)
        return is_added and frame[1] in changed(str(caller[0]))

    def charged(sample: TimeSample) -> TimeSample:
        for depth, (frame, callee) in enumerate(itertools.pairwise(_stack(sample))):
            if is_new(frame, tree.function(callee[0], callee[2])):
                (file, line, name), callers = frame, sample.callers[:depth]
                return replace(sample, file=file, line=line, function=name, callers=callers)
        return sample

    return [Block(block.steps, list(map(charged, block.samples))) for block in blocks]


def _without_wrapped_work(sides: Sequence[tuple[Tree, list[Block]]]) -> list[Block]:
    """The head's blocks, in which a new function gives back the time that its calling line lost.

    That line did the work itself before, as when a library's model is wrapped in a class.
    """
    (old_tree, old_blocks), (tree, blocks) = sides
    old_functions = _functions(old_tree, old_blocks)
    lost_s, wrapped_s = (defaultdict[tuple[str, Line], float](float) for _ in range(2))
    for sign, (own_tree, own_blocks) in zip((1, -1), sides, strict=True):
        for one in _samples(own_blocks):
            lost_s[one.phase, own_tree.line(one.file, one.line, one.function)] += sign * one.seconds

    def calling_line(sample: TimeSample) -> Frame | None:
        for frame, callee in reversed(list(itertools.pairwise(_stack(sample)))):
            if tree.function(callee[0], callee[2]) in old_functions:
                break
            if lost_s[sample.phase, tree.line(*frame)] > 0:
                return frame
        return None

    for one in _samples(blocks):
        if frame := calling_line(one):
            wrapped_s[one.phase, tree.line(*frame)] += one.seconds

    def parts(sample: TimeSample) -> list[TimeSample]:
        if not (frame := calling_line(sample)):
            return [sample]
        key, (file, line, name) = (sample.phase, tree.line(*frame)), frame
        old_s = sample.seconds * min(1, lost_s[key] / wrapped_s[key])
        given_back = replace(sample, file=file, line=line, function=name, seconds=old_s)
        return [given_back, replace(sample, seconds=sample.seconds - old_s)]

    return [Block(steps, [p for one in samples for p in parts(one)]) for steps, samples in blocks]


def _call_sites(tree: Tree, blocks: list[Block]) -> dict[Call, dict[tuple[str, int], float]]:
    """The text and number of each line that makes a call, with the seconds that it takes there."""
    sites: dict[Call, dict[tuple[str, int], float]] = defaultdict(lambda: defaultdict(float))
    for sample in _samples(blocks):
        for frame, callee in itertools.pairwise(_stack(sample)):
            caller, text = tree.line(*frame)
            sites[caller, tree.function(callee[0], callee[2])][text, frame[1]] += sample.seconds
    return sites
