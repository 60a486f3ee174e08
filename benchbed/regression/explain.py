"""Profiles both sides of a gate that has found a regression, and says where they differ."""

import math
import random
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache

import msgspec

from benchbed.analysis.rows import record_row
from benchbed.analysis.traces import summarize_trace
from benchbed.regression import causes, trees
from benchbed.regression.causes import Block, Cause, Tree
from benchbed.regression.pairs import Pairs
from benchbed.regression.sides import Side
from benchbed.regression.verdicts import Judgement, Verdict
from benchbed.spec.errors import CaseFailed
from benchbed.spec.metrics import LEAST_LEAK_BYTES
from benchbed.spec.protocol import OTHER_PHASE
from benchbed.spec.record import version_differences
from benchbed.spec.text import format_bytes, format_seconds, listed
from benchbed.supervisor.console import warn
from benchbed.supervisor.live import LiveWorker
from benchbed.supervisor.member import Member, new_record

_SAMPLED_S, _LEAST_SAMPLED_S = 9.0, 0.5  # on the slower side
_BLOCKS = 8
_LEAST_SLOWDOWN = 0.01
_TRACED_STEPS, _TRACED_S = 16, 0.5
_TRACES = 2  # of each side, which share those steps
_STEPS_KEPT = 22  # of a script that ends early, for the trace
_LEAST_MORE_BYTES = 64 * 2**10
_LONGEST_NAME = 80
_TITLES = {
    OTHER_PHASE: "outside the model",
    "allocated": "allocated in a step",
    "kept": "leaked in a step",
}


class Explanation(msgspec.Struct, kw_only=True):
    headline: str
    causes: list[Cause] = []
    share_explained: float | None = None  # of the slowdown, by the user's functions
    remarks: list[str] = []

    def lines(self) -> list[str]:
        return [*map(describe, self.causes), *self.remarks]


def explain(sides: Sequence[Side], pairs: Pairs, judgements: list[Judgement]) -> Explanation | None:
    """None unless a verdict is `slower` or `worse`. A profile that fails is only a remark."""
    worse = {
        one.metric: one for one in judgements if one.verdict in (Verdict.SLOWER, Verdict.WORSE)
    }
    if not worse:
        return None
    found = Explanation(headline=_headline(pairs, worse))
    if read := sides[0].read | sides[1].read:
        found.remarks.append(f"The code reads files that have changed: {listed(sorted(read))}.")
    old, new = (side.about["imported"].get(pairs.case.backend, {}) for side in sides)
    if differences := version_differences(old.get("versions", {}), new.get("versions", {})):
        found.remarks.append(f"The libraries differ: {', '.join(differences)}.")
    if worse.keys() <= {"accuracy"}:
        return found if found.remarks else None
    if pairs.changed_step_size:
        found.remarks.append("The sides were not profiled, since their steps hold different work.")
        return found
    if sides[0].host.is_exclusive(pairs.case):
        found.remarks.append("The sides were not profiled, because the GPU admits one process.")
        return found

    warn(f"{pairs.case}: profiling both sides, to find the cause")
    try:
        with ExitStack() as stack:
            _Profiles(sides, pairs, stack).add_causes(found, worse)
    except CaseFailed as failure:
        found.remarks.append(f"The sides could not be profiled in full: {failure.reason}.")
    if not found.causes:
        found.remarks.append("No difference between their profiles stands clear of the noise.")
    return found


def _headline(pairs: Pairs, worse: dict[str, Judgement]) -> str:
    timing = worse.get("time")
    if timing is None:
        return f"{pairs.case}: worse in {' and '.join(worse)}"
    old, new = (format_seconds(record_row(record).step_s or 0) for record in pairs.records)
    interval = f"{timing.low:.0%} to {timing.high:.0%}"
    if sizes := pairs.changed_step_size:
        return (
            f"{pairs.case}: {timing.change:.0%} slower for each sample ({interval}), where {sizes}"
        )
    return f"{pairs.case}: {timing.change:.0%} slower ({interval}), {old} → {new} a step"


class _Profiles:
    """A fresh worker on each side, which is paused while the other works."""

    def __init__(self, sides: Sequence[Side], pairs: Pairs, stack: ExitStack) -> None:
        self._sides, self._pairs = sides, pairs
        self._trees = [Tree(side.root) for side in sides]
        self._changed_lines = cache(self._find_changed_lines)
        self._workers: list[LiveWorker] = []
        self._prefetches = False
        for side in sides:
            member = stack.enter_context(Member(side.host, new_record(side.host, pairs.case)))
            member.open()
            if not member.ok:
                raise CaseFailed(member.record.status, str(member.record.reason))
            self._workers.append(member.worker)
            self._prefetches |= member.opening.prefetches

    def _find_changed_lines(self, name: str) -> set[int]:
        old, new = (side.root for side in self._sides)
        if not (old and new and name in self._sides[1].changed):
            return set()
        old_files, new_files = (side.files for side in self._sides)
        # A new file may be one of those that have gone, under another name.
        earlier = [name] if name in old_files else sorted(old_files - new_files)
        return trees.changed_lines([old / one for one in earlier], new / name)

    def add_causes(self, found: Explanation, worse: dict[str, Judgement]) -> None:
        is_slower = bool(worse.keys() & {"time", "gc", "latency", "p99"})
        if is_slower:
            self._add_time_causes(found)
        if worse.keys() & {"bytes", "memory", "growth"}:
            self._add_memory_causes(found, worse)
        if not (found.causes or is_slower):
            self._add_periodic_causes(found)

    def _add_periodic_causes(self, found: Explanation) -> None:
        """New work that comes now and then can raise a peak, and miss the short memory profile."""
        step_s = record_row(self._pairs.records[1]).step_s or 0
        samples = list(zip(self._trees, self._sample(step_s), strict=True))
        timed = causes.time_causes(samples, _LEAST_SLOWDOWN * step_s, self._changed_lines)
        found.causes += [cause for cause in timed if cause.each_time_s and cause.is_changed]
        if found.causes:
            found.remarks.append("No usual step takes more memory, so this new work may be why.")

    def _add_time_causes(self, found: Explanation) -> None:
        old_s, new_s = (record_row(record).step_s or 0 for record in self._pairs.records)
        slowdown_s = max(new_s - old_s, _LEAST_SLOWDOWN * old_s)
        samples = list(zip(self._trees, self._sample(max(old_s, new_s)), strict=True))
        found.causes += causes.time_causes(samples, slowdown_s, self._changed_lines)
        if found.causes:
            found.share_explained = sum(cause.amount for cause in found.causes) / slowdown_s
            share = f"about {found.share_explained:.0%}"
            if found.share_explained > 0.9:
                share = "nearly all"
            found.remarks.insert(0, f"These lines account for {share} of the slowdown.")
        if self._pairs.case.backend != "numpy":  # whose trace holds only Python's functions
            traces = [(self._trace(0), self._trace(1)) for _ in range(_TRACES)]
            found.causes += causes.operator_causes(traces, slowdown_s)
        if self._prefetches and any(cause.phase == "loading" for cause in found.causes):
            found.remarks.append(
                "The batches are prepared by other processes or threads, which were not profiled, "
                "so the line named is only where the loop waits. Gate without loader workers to "
                "find the line that has become slower."
            )

    def _sample(self, step_s: float) -> list[list[Block]]:
        """Over the steps that the gate has timed, as far as the time allows."""
        record = self._pairs.records[1]
        timed = record.rounds[0]
        wanted = (timed.first_step or 1) + timed.steps - self._workers[1].steps_taken
        steps = min(max(wanted, math.ceil(_LEAST_SAMPLED_S / step_s)), int(_SAMPLED_S / step_s))
        for other in self._pairs.records:
            if limit := other.ends_after or other.crashed_after:
                steps = min(steps, limit - self._workers[1].steps_taken - _STEPS_KEPT)
        count = min(_BLOCKS, max(steps, 2))
        size = min(max(1, math.ceil(steps / count)), self._workers[1].block_steps(_SAMPLED_S))
        blocks: list[list[Block]] = [[], []]
        for _ in range(count):
            for at in random.Random().sample([0, 1], 2):
                worker = self._workers[at]
                worker.resume()
                blocks[at].append(Block(size, worker.sample_time(size)))
                worker.pause()
        return blocks

    def _trace(self, at: int) -> list:
        worker, path = self._workers[at], self._sides[at].host.scratch / "explain.json"
        steps = min(_TRACED_STEPS // _TRACES, self._workers[1].block_steps(_TRACED_S / _TRACES))
        worker.resume()
        worker.profile(str(path), steps)
        # A script is paused inside the optimiser's step. torch crashes if a range that one
        # profiler has opened is closed under the next, so this step closes it in between.
        worker.run(1)
        worker.pause()
        return summarize_trace(path, steps)[0]

    def _add_memory_causes(self, found: Explanation, worse: dict[str, Judgement]) -> None:
        lines, steps = [], max(8, min(_TRACED_STEPS, self._workers[1].block_steps(_TRACED_S)))
        for side, worker in zip(self._sides, self._workers, strict=True):
            worker.resume()
            lines.append(worker.profile_memory(str(side.host.scratch / "explain.bin"), steps))
            worker.pause()
        profiles = list(zip(self._trees, lines, strict=True))
        kept = causes.memory_causes(profiles, "kept", LEAST_LEAK_BYTES / 2, self._changed_lines)
        if worse.keys() & {"growth", "memory"}:
            found.causes += kept
        if worse.keys() & {"bytes", "memory"}:
            more = causes.memory_causes(
                profiles, "allocated", _LEAST_MORE_BYTES, self._changed_lines
            )
            found.causes += more
        if self._pairs.case.on_gpu:
            found.remarks.append("Only the host's memory is traced, not the GPU's.")


def describe(cause: Cause) -> str:
    if cause.name:
        title, what = f"of which one {cause.kind}", cause.name[:_LONGEST_NAME]
        if abs(cause.more_calls or 0) >= 0.5:
            what += f", {cause.more_calls:+.3g} calls a step"
    else:
        title, what = _TITLES.get(cause.phase or cause.kind, str(cause.phase)), _place(cause)
    show = format_bytes if cause.kind in ("allocated", "kept") else format_seconds
    return f"{title:<22} {'+' + show(cause.amount):>11}   {what}"


def _place(cause: Cause) -> str:
    place = f"{cause.file}:{cause.line} in {cause.function}" if cause.file else "outside your code"
    if cause.is_changed:
        place += " (changed in this commit)"
    if cause.each_time_s:
        when = f"every {cause.period:,} steps" if cause.period else "once in the profile"
        place += f": {when}, {format_seconds(cause.each_time_s)}"
    return place
