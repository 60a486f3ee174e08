"""Matches the base's functions and lines with the head's, across renaming and moving.

Otherwise all the time and memory of code that was only moved would count as extra.
"""

import itertools
import linecache
from collections import defaultdict
from collections.abc import Collection, Mapping
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

Function = tuple[str | None, str]  # file and name
Frame = tuple[str | None, int, str]  # file, line and function
Line = tuple[Function, str]  # by its text, since a commit shifts the lines' numbers

_LEAST_LIKENESS = 0.7  # of two lines' texts. A move often drops a `self.`, or renames a variable


class Tree(NamedTuple):
    """Where one side's files lie, and what the head calls its functions and lines."""

    root: Path | None
    moved: Mapping[Function, Function] = {}
    moved_lines: Mapping[Line, Line] = {}

    def function(self, file: str | None, name: str) -> Function:
        found = self.name(file), name
        return self.moved.get(found, found)

    def line(self, file: str | None, number: int, name: str) -> Line:
        found = self.function(file, name), linecache.getline(file, number).strip() if file else ""
        return self.moved_lines.get(found, found)

    def name(self, file: str | None) -> str | None:
        if file and self.root and Path(file).is_relative_to(self.root):
            return str(Path(file).relative_to(self.root))
        return file and Path(file).name


def following_moves(
    old_tree: Tree, old_frames: Collection[Frame], tree: Tree, frames: Collection[Frame]
) -> Tree:
    """The base's tree, in which functions and lines are known by their places on the head."""
    new = {tree.line(*frame) for frame in frames}
    old = {old_tree.line(*frame) for frame in old_frames}
    old_tree = old_tree._replace(moved=_moved_functions(old, new))
    old = {old_tree.line(*frame) for frame in old_frames}
    return old_tree._replace(moved_lines=_moved_lines(old, new))


def _moved_functions(old_lines: set[Line], new_lines: set[Line]) -> dict[Function, Function]:
    old, new = defaultdict[Function, set[str]](set), defaultdict[Function, set[str]](set)
    for texts, lines in ((old, old_lines), (new, new_lines)):
        for function, text in lines:
            texts[function].add(text)
    likeness = {}
    for gone, added in itertools.product(old.keys() - new.keys(), new.keys() - old.keys()):
        if shared := len(old[gone] & new[added] - {""}) + (gone[1] == added[1]):
            likeness[gone, added] = float(shared)
    return _best_pairs(likeness)


def _moved_lines(old: set[Line], new: set[Line]) -> dict[Line, Line]:
    """Lines that were edited, or moved to another function, as when a loop's body is extracted."""
    likeness = {}
    for gone, added in itertools.product(old - new, new - old):
        texts = SequenceMatcher(None, gone[1], added[1])
        if gone[1] and texts.quick_ratio() >= _LEAST_LIKENESS and texts.ratio() >= _LEAST_LIKENESS:
            likeness[gone, added] = texts.ratio()
    return _best_pairs(likeness)


def _best_pairs(likeness: dict) -> dict:
    pairs: dict = {}
    for gone, added in sorted(likeness, key=lambda pair: (-likeness[pair], str(pair))):
        if gone not in pairs and added not in pairs.values():
            pairs[gone] = added
    return pairs
