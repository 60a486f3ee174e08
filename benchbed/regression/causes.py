"""Finds where two profiles differ: in the user's functions, in operators, and in allocations."""

import itertools
import linecache
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from benchbed.analysis.traces import Operator
from benchbed.spec.protocol import MemoryLine, TimeSample

_LEAST_SHARE = 0.1  # of the regression
_STANDARD_ERRORS = 3
_LEAST_BURST_S = 0.003  # three samples. Anything shorter is seen only now and then by chance
_LEAST_PERIOD = 3
_MOST_CAUSES = 4


class Cause(msgspec.Struct, kw_only=True):
    """One place that takes more on the head. `amount` is a step's seconds or bytes."""

    kind: Literal["time", "operator", "kernel", "copy", "allocated", "kept"]
    amount: float
    phase: str | None = None
    file: str | None = None  # from the top of the repository, if it lies there
    line: int | None = None
    function: str | None = None
    is_changed: bool = False  # the line is new, or differs from the base's
    period: int | None = None  # in steps
    each_time_s: float | None = None  # for work that comes only now and then
    name: str | None = None  # of an operator
    more_calls: float | None = None


class Tree(NamedTuple):
    """Where one side's files lie."""

    root: Path | None

    def name(self, file: str | None) -> str | None:
        if file and self.root and Path(file).is_relative_to(self.root):
            return str(Path(file).relative_to(self.root))
        return file and Path(file).name


class Block(NamedTuple):
    steps: int
    samples: list[TimeSample]


Function = tuple[str | None, str]  # file and name
ChangedLines = Callable[[str], set[int]]


def _text(file: str | None, line: int) -> str:
    """Lines are matched by their text, since a commit shifts their numbers."""
    return linecache.getline(file, line).strip() if file else ""


def time_causes(
    sides: Sequence[tuple[Tree, list[Block]]], slowdown_s: float, changed: ChangedLines
) -> list[Cause]:
    """`sides` are the base and the head, whose blocks were taken in turns over the same steps."""
    tree, blocks = sides[1]
    sides = [sides[0], (tree, _charged_to_new_calls(sides))]
    steps = sum(block.steps for block in blocks)
    by_block: dict[Function, list[float]] = defaultdict(lambda: [0.0] * len(blocks))
    by_line: dict[Function, dict] = defaultdict(lambda: defaultdict(float))
    seen: dict[tuple, list[TimeSample]] = defaultdict(list)
    for sign, (own_tree, own_blocks) in zip((-1, 1), sides, strict=True):
        for index, block in enumerate(own_blocks):
            for sample in block.samples:
                function = own_tree.name(sample.file), sample.function
                line = sample.phase, _text(sample.file, sample.line)
                by_block[function][index] += sign * sample.seconds / block.steps
                by_line[function][line] += sign * sample.seconds / steps
                if sign > 0:
                    seen[function, line].append(sample)

    causes = []
    for function, differences in by_block.items():
        amount = sum(by_line[function].values())
        line = max(by_line[function], key=by_line[function].__getitem__)
        if amount < _LEAST_SHARE * slowdown_s or not seen[function, line]:
            continue
        sample = seen[function, line][0]
        cause = Cause(kind="time", amount=amount, phase=sample.phase)
        own = [one for (key, _), some in seen.items() if key == function for one in some]
        _add_period(cause, own, steps)
        error = statistics.stdev(differences) / math.sqrt(len(differences)) if blocks[1:] else 0
        if cause.each_time_s or amount > _STANDARD_ERRORS * error:
            _add_place(cause, tree.name(sample.file), sample.line, sample.function, changed)
            causes.append(cause)
    causes.sort(key=lambda cause: -cause.amount)
    # The backward pass has no lines of its own. It grows with the forward pass, which comes first.
    if any(cause.phase == "forward" for cause in causes):
        causes.sort(key=lambda cause: cause.phase == "backward")
    return causes[:_MOST_CAUSES]


def _charged_to_new_calls(sides: Sequence[tuple[Tree, list[Block]]]) -> list[Block]:
    """The head's blocks, in which a new call of an old function is charged to the calling line.

    An extra forward pass spends its time in the model, but the model is not what has changed.
    """
    (old_tree, old_blocks), (tree, blocks) = sides

    def frames_of(sample: TimeSample) -> list[tuple[str, int, str]]:
        return [*sample.callers, (sample.file, sample.line, sample.function)] if sample.file else []

    old_functions: set[Function] = set()
    old_calls: set[tuple[Function, Function]] = set()
    for sample in (sample for block in old_blocks for sample in block.samples):
        functions = [(old_tree.name(file), name) for file, _, name in frames_of(sample)]
        old_functions.update(functions)
        old_calls.update(itertools.pairwise(functions))

    def charged(sample: TimeSample) -> TimeSample:
        for (file, line, name), callee in itertools.pairwise(frames_of(sample)):
            call = (tree.name(file), name), (tree.name(callee[0]), callee[2])
            if call not in old_calls and old_functions.issuperset(call):
                return msgspec.structs.replace(sample, file=file, line=line, function=name)
        return sample

    return [Block(block.steps, list(map(charged, block.samples))) for block in blocks]


def _add_period(cause: Cause, samples: list[TimeSample], steps: int) -> None:
    """A function that also runs in every step is judged by its slowest line."""
    by_line: dict[int, list[TimeSample]] = defaultdict(list)
    for sample in samples:
        by_line[sample.line].append(sample)
    slowest = max(by_line.values(), key=lambda some: sum(one.seconds for one in some))
    for some in (samples, slowest):
        numbers = sorted({number for sample in some for number in sample.steps})
        each_time_s = sum(sample.seconds for sample in some) / max(1, len(numbers))
        if numbers and len(numbers) * _LEAST_PERIOD <= steps and each_time_s >= _LEAST_BURST_S:
            gaps = [later - earlier for earlier, later in itertools.pairwise(numbers)]
            cause.each_time_s = each_time_s
            cause.period = round(statistics.median(gaps)) if gaps else None
            return


def _add_place(
    cause: Cause, file: str | None, line: int, function: str, changed: ChangedLines
) -> None:
    if file:
        cause.file, cause.line, cause.function = file, line, function
        cause.is_changed = line in changed(file)


def operator_causes(base: list[Operator], head: list[Operator], slowdown_s: float) -> list[Cause]:
    """A short trace is noisy, so an operator must be called more often or take twice as long."""
    before = {(one["name"], one["kind"]): one for one in base}
    causes: dict[bool, Cause] = {}
    for one in head:
        old = before.get((one["name"], one["kind"]))
        old_s, old_calls = (old["self_s_per_step"], old["calls_per_step"]) if old else (0, 0)
        amount, more_calls = one["self_s_per_step"] - old_s, one["calls_per_step"] - old_calls
        if amount < _LEAST_SHARE * slowdown_s or (more_calls < 0.5 and amount < old_s):
            continue
        is_on_host = one["kind"] == "operator"
        if is_on_host not in causes or amount > causes[is_on_host].amount:
            fields = {"kind": one["kind"], "name": one["name"], "more_calls": more_calls}
            causes[is_on_host] = msgspec.convert(fields | {"amount": amount}, Cause)
    return sorted(causes.values(), key=lambda cause: -cause.amount)


def memory_causes(
    sides: Sequence[tuple[Tree, list[MemoryLine]]],
    kind: Literal["allocated", "kept"],
    least_bytes: float,
    changed: ChangedLines,
) -> list[Cause]:
    by_function: dict[Function, dict] = defaultdict(lambda: defaultdict(float))
    numbers: dict[tuple, int] = {}
    for sign, (tree, lines) in zip((-1, 1), sides, strict=True):
        for one in lines:
            function, text = (tree.name(one.file), one.function), _text(one.file, one.line)
            size = one.bytes_per_step if kind == "allocated" else one.held_bytes_per_step
            by_function[function][text] += sign * size
            numbers[function, text] = one.line
    causes = []
    for function, by_text in by_function.items():
        if (amount := sum(by_text.values())) >= least_bytes:
            cause, line = (
                Cause(kind=kind, amount=amount),
                numbers[function, max(by_text, key=by_text.__getitem__)],
            )
            _add_place(cause, function[0], line, function[1], changed)
            causes.append(cause)
    return sorted(causes, key=lambda cause: -cause.amount)[:_MOST_CAUSES]
