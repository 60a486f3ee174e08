"""Finds where two profiles differ: in the user's functions, in operators, and in allocations."""

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from benchbed.analysis.traces import Operator
from benchbed.regression.charging import Block, ChangedLines, on_equal_terms
from benchbed.regression.moves import Function, Tree, following_moves
from benchbed.spec.memory import ROLE_NAMES, HeldAt, MemoryPeak
from benchbed.spec.protocol import MemoryLine, TimeSample

_LEAST_SHARE = 0.1  # of the regression
_STANDARD_ERRORS = 3
_LEAST_BURST_S = 0.003  # three samples. Anything shorter is seen only now and then by chance
_LEAST_PERIOD = 3
_MOST_CAUSES = 4
_WAITING = "waiting for the GPU"


class Cause(msgspec.Struct, kw_only=True):
    """One place that takes more on the head. `amount` is a step's seconds or bytes."""

    kind: Literal[
        "time", "operator", "kernel", "copy", "allocated", "kept", "peak", "role", "module"
    ]
    amount: float
    phase: str | None = None
    file: str | None = None  # from the top of the repository, if it lies there
    line: int | None = None
    function: str | None = None
    is_changed: bool = False  # the line is new, or differs from the base's
    period: int | None = None  # in steps
    each_time_s: float | None = None  # for work that comes only now and then
    name: str | None = None  # of an operator, a role or a module
    more_calls: float | None = None


def time_causes(
    sides: Sequence[tuple[Tree, list[Block]]], slowdown_s: float, changed: ChangedLines
) -> list[Cause]:
    """`sides` are the base and the head, whose blocks were taken in turns over the same steps."""
    sides = on_equal_terms(sides, changed)
    tree, blocks = sides[1]
    steps = sum(block.steps for block in blocks)
    by_block: dict[Function, list[float]] = defaultdict(lambda: [0.0] * len(blocks))
    by_line: dict[Function, dict] = defaultdict(lambda: defaultdict(float))
    seen: dict[tuple, list[TimeSample]] = defaultdict(list)
    for sign, (own_tree, own_blocks) in zip((-1, 1), sides, strict=True):
        for index, block in enumerate(own_blocks):
            for sample in block.samples:
                function, text = own_tree.line(sample.file, sample.line, sample.function)
                line = sample.phase, text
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
        _add_period(cause, own, sample.line, steps)
        error = statistics.stdev(differences) / math.sqrt(len(differences)) if blocks[1:] else 0
        if cause.each_time_s or amount > _STANDARD_ERRORS * error:
            _add_place(cause, tree.name(sample.file), sample.line, sample.function, changed)
            causes.append(cause)
    return _in_order(causes)


def with_waits(work: list[Cause], as_it_runs: list[Cause], slowdown_s: float) -> list[Cause]:
    """A GPU's causes: the extra work, and the changed lines that keep the host from running ahead.

    `work` is from a profile in which every launch waits for its kernel. In the profile of the code
    as it runs, a line that waits is also given the time of the kernels before it, so it is
    charged only with the part of the slowdown that the work leaves unexplained.
    """
    causes = list(work)
    for cause in as_it_runs:
        unexplained_s = slowdown_s - sum(one.amount for one in causes)
        place = cause.file, cause.function
        working_s = sum(one.amount for one in work if (one.file, one.function) == place)
        waiting_s = min(cause.amount - working_s, unexplained_s)
        if cause.is_changed and waiting_s >= _LEAST_SHARE * slowdown_s:
            causes.append(replace(cause, amount=waiting_s, phase=_WAITING))
    return _in_order(causes)


def _in_order(causes: list[Cause]) -> list[Cause]:
    causes = sorted(causes, key=lambda cause: -cause.amount)
    # The backward pass has no lines of its own. It grows with the model or the loss.
    if any(cause.phase == "forward" or cause.is_changed for cause in causes):
        causes.sort(key=lambda cause: cause.phase == "backward")
    return causes[:_MOST_CAUSES]


def _add_period(cause: Cause, samples: list[TimeSample], line: int, steps: int) -> None:
    """A function that also runs in every step is judged by the line that has grown most."""
    for some in (samples, [sample for sample in samples if sample.line == line]):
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


def operator_causes(
    traces: Sequence[tuple[list[Operator], list[Operator]]], slowdown_s: float
) -> list[Cause]:
    """The host's operator and the device's kernel that have grown most, in every pair of traces.

    One short trace may hold a hiccup, or work that comes only now and then. The profiler adds time
    of its own, so an operator is charged with no more than `slowdown_s`.
    """
    found = [_grown_operators(base, head, slowdown_s) for base, head in traces]
    causes: dict[bool, Cause] = {}
    for key in set(found[0]).intersection(*found):
        cause = min((one[key] for one in found), key=lambda cause: cause.amount)
        is_on_host = cause.kind == "operator"
        if is_on_host not in causes or cause.amount > causes[is_on_host].amount:
            causes[is_on_host] = cause
    largest_first = sorted(causes.values(), key=lambda cause: -cause.amount)
    return [replace(one, amount=min(one.amount, slowdown_s)) for one in largest_first]


def _grown_operators(
    base: list[Operator], head: list[Operator], slowdown_s: float
) -> dict[tuple[str, str], Cause]:
    """Those that are called more often or take twice as long, by their name and kind."""
    before = {(one["name"], one["kind"]): one for one in base}
    grown: dict[tuple[str, str], Cause] = {}
    for one in head:
        key = one["name"], one["kind"]
        old = before.get(key)
        old_s, old_calls = (old["self_s_per_step"], old["calls_per_step"]) if old else (0, 0)
        amount, more_calls = one["self_s_per_step"] - old_s, one["calls_per_step"] - old_calls
        if amount >= _LEAST_SHARE * slowdown_s and (more_calls >= 0.5 or amount >= old_s):
            fields = {"kind": one["kind"], "name": one["name"], "more_calls": more_calls}
            grown[key] = msgspec.convert(fields | {"amount": amount}, Cause)
    return grown


def in_a_usual_step(
    short: list[MemoryLine], long: list[MemoryLine], steps: tuple[int, int]
) -> list[MemoryLine]:
    """What each line allocates and leaks in both of two profiles, of so many steps.

    Work that comes now and then falls into one of them. The last step's results are still held
    after either, so only what grows with the number of steps is a leak.
    """
    in_short = {(one.file, one.line, one.function): one for one in short}
    lines = []
    for one in long:
        if other := in_short.get((one.file, one.line, one.function)):
            more = one.held_bytes_per_step * steps[1] - other.held_bytes_per_step * steps[0]
            leaked = max(0, min(other.held_bytes_per_step, more / (steps[1] - steps[0])))
            allocated = min(one.bytes_per_step, other.bytes_per_step)
            lines.append(replace(one, bytes_per_step=allocated, held_bytes_per_step=leaked))
    return lines


def memory_causes(
    sides: Sequence[tuple[Tree, list[HeldAt]]],
    kind: Literal["allocated", "kept", "peak"],
    least_bytes: float,
    changed: ChangedLines,
) -> list[Cause]:
    old, new = ([(one.file, one.line, one.function) for one in lines] for _, lines in sides)
    sides = [(following_moves(sides[0][0], old, sides[1][0], new), sides[0][1]), sides[1]]
    by_function: dict[Function, dict] = defaultdict(lambda: defaultdict(float))
    numbers: dict[tuple, int] = {}
    for sign, (tree, lines) in zip((-1, 1), sides, strict=True):
        for one in lines:
            function, text = tree.line(one.file, one.line, one.function)
            by_function[function][text] += sign * one.bytes
            numbers[function, text] = one.line
    causes = []
    for function, by_text in by_function.items():
        if (amount := sum(by_text.values())) >= least_bytes:
            cause = Cause(kind=kind, amount=amount)
            rises = {numbers[function, text]: size for text, size in by_text.items() if size > 0}
            # A larger tensor also makes larger gradients, which fall on the backward pass's line.
            edited = rises.keys() & changed(function[0]) if kind == "peak" and function[0] else ()
            line = max(edited or rises, key=rises.__getitem__)
            _add_place(cause, function[0], line, function[1], changed)
            causes.append(cause)
    return sorted(causes, key=lambda cause: -cause.amount)[:_MOST_CAUSES]


def peak_causes(
    sides: Sequence[tuple[Tree, MemoryPeak]], measured_rise: float, changed: ChangedLines
) -> list[Cause]:
    """The roles, the modules and the lines that hold more at the head's peak."""
    (_, old), (_, new) = sides
    rise = new.bytes - old.bytes
    if rise <= max(0, _LEAST_SHARE * measured_rise):
        return []
    least = _LEAST_SHARE * rise
    causes = []
    for role, amount in _grown(old.parts, new.parts, least):
        causes.append(Cause(kind="role", amount=amount, name=ROLE_NAMES[role], phase=new.phase))
    for module, amount in _grown(old.modules, new.modules, least):
        causes.append(Cause(kind="module", amount=amount, name=module))
    lines = [(tree, peak.lines) for tree, peak in sides]
    return causes + memory_causes(lines, "peak", least, changed)


def _grown(old: dict[str, int], new: dict[str, int], least: float) -> list[tuple[str, int]]:
    rises = (Counter(new) - Counter(old)).most_common(_MOST_CAUSES - 1)
    return [(name, amount) for name, amount in rises if amount >= least]
