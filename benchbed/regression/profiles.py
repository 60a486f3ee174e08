"""Profiles both sides of a gate in turns, and gives the places in which they differ."""

import math
import random
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from itertools import accumulate

from benchbed.analysis.rows import record_row
from benchbed.analysis.traces import Operator, summarize_trace
from benchbed.regression import causes, trees
from benchbed.regression.causes import Cause
from benchbed.regression.charging import Block
from benchbed.regression.moves import Tree
from benchbed.regression.pairs import Pairs
from benchbed.regression.sides import Side
from benchbed.spec.errors import CaseFailed
from benchbed.spec.memory import HeldAt
from benchbed.spec.metrics import LEAST_LEAK_BYTES
from benchbed.spec.protocol import MemoryLine
from benchbed.spec.record import Record
from benchbed.supervisor.live import LiveWorker
from benchbed.supervisor.member import Member, new_record
from benchbed.worker.session import Session

_SAMPLED_S, _LEAST_SAMPLED_S = 9.0, 0.5  # on the slower side
_SAMPLED_ON_A_GPU_S = 3.0  # for each of its two profiles
_BLOCKS = 8
_LEAST_SLOWDOWN = 0.01
_TRACED_STEPS, _TRACED_S = 16, 0.5
_TRACES = 2  # of each side, which share those steps
_STEPS_FOR_PEAK, _S_FOR_PEAK = 1000, 3.0
_LEAST_MORE_BYTES = 64 * 2**10


class Profiles:
    """A fresh worker on each side, which is paused while the other works. Use it in a `with` block.

    A launch returns long before its kernel has run. With `blocks_launches` it waits, so that a
    kernel's time is sampled on the line that launched it.
    """

    def __init__(self, sides: Sequence[Side], pairs: Pairs, blocks_launches: bool = False) -> None:
        self._sides, self._pairs = sides, pairs
        self._variables = {"CUDA_LAUNCH_BLOCKING": "1"} if blocks_launches else {}
        self._trees = [Tree(side.root) for side in sides]
        self._changed_lines = cache(self._find_changed_lines)
        self._workers: list[LiveWorker] = []
        self.prefetches = False
        self._onset = pairs.slowdown_onset()
        old_s, new_s = (_step_seconds(record, self._onset) for record in pairs.records)
        self._step_s = max(old_s, new_s)
        self.slowdown_s = max(new_s - old_s, _LEAST_SLOWDOWN * old_s)

    def __enter__(self) -> "Profiles":
        with ExitStack() as stack:
            for side in self._sides:
                host = side.host.with_sweep(side.host.sweep, self._variables)
                member = stack.enter_context(Member(host, new_record(host, self._pairs.case)))
                member.ends_after = self._pairs.ends_after
                member.open()
                if member.ok and self._onset:
                    member.warm_up_to(self._onset)
                if not member.ok:
                    raise CaseFailed(member.record.status, str(member.record.reason))
                self._workers.append(member.worker)
                self.prefetches |= member.opening.prefetches
            self._members = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._members.close()

    def time_causes(self) -> list[Cause]:
        return causes.time_causes(self._sample(), self.slowdown_s, self._changed_lines)

    def new_periodic_work(self) -> list[Cause]:
        least_s = _LEAST_SLOWDOWN * self._step_s
        found = causes.time_causes(self._sample(), least_s, self._changed_lines)
        return [cause for cause in found if cause.each_time_s and cause.is_changed]

    def operator_causes(self, slowdown_s: float) -> list[Cause]:
        if self._pairs.case.backend == "numpy":  # whose trace holds only Python's functions
            return []
        traces = [(self._trace(0), self._trace(1)) for _ in range(_TRACES)]
        return causes.operator_causes(traces, slowdown_s)

    def peak_causes(self) -> tuple[list[Cause], list[Cause]]:
        """The lines whose tensors pile up, and what holds more at the peak."""
        peaks = []
        for tree, worker in zip(self._trees, self._workers, strict=True):
            worker.resume()
            steps = self._workers[0].affordable(_STEPS_FOR_PEAK, parts=2)
            peaks.append((tree, worker.call(Session.find_peak, steps, _S_FOR_PEAK)))
            worker.pause()
        rows = map(record_row, self._pairs.records)
        old, new = (row.peak_device_bytes or row.peak_rss_bytes or 0 for row in rows)
        kept = [(tree, peak.kept) for tree, peak in peaks]
        return (
            causes.memory_causes(kept, "kept", LEAST_LEAK_BYTES / 2, self._changed_lines),
            causes.peak_causes(peaks, new - old, self._changed_lines),
        )

    def host_causes(self) -> tuple[list[Cause], list[Cause]]:
        """The lines that keep more of the host's memory, and those that allocate more."""
        profiles, total = [], max(8, min(_TRACED_STEPS, self._workers[1].block_steps(_TRACED_S)))
        steps = total // 4, total - total // 4
        for side, tree, worker in zip(self._sides, self._trees, self._workers, strict=True):
            worker.resume()
            short, long = (
                worker.profile_memory(str(side.host.exchange / f"explain-{count}.bin"), count)
                for count in steps
            )
            worker.pause()
            profiles.append((tree, causes.in_a_usual_step(short, long, steps)))
        kept = [(tree, _sized(lines, "held_bytes_per_step")) for tree, lines in profiles]
        allocated = [(tree, _sized(lines, "bytes_per_step")) for tree, lines in profiles]
        return (
            causes.memory_causes(kept, "kept", LEAST_LEAK_BYTES / 2, self._changed_lines),
            causes.memory_causes(allocated, "allocated", _LEAST_MORE_BYTES, self._changed_lines),
        )

    def _find_changed_lines(self, name: str) -> set[int]:
        old, new = (side.root for side in self._sides)
        if not (old and new and name in self._sides[1].changed):
            return set()
        old_files, new_files = (side.files for side in self._sides)
        # A new file may be one of those that have gone, under another name.
        earlier = [name] if name in old_files else sorted(old_files - new_files)
        return trees.changed_lines([old / one for one in earlier], new / name)

    def _sample(self) -> list[tuple[Tree, list[Block]]]:
        """Over the steps that the gate has timed, as far as the time allows."""
        head, timed = self._workers[1], self._pairs.records[1].rounds[0]
        most_s = _SAMPLED_ON_A_GPU_S if self._pairs.case.on_gpu else _SAMPLED_S
        wanted = (timed.first_step or 1) + timed.steps - head.steps_taken
        wanted = max(wanted, math.ceil(_LEAST_SAMPLED_S / self._step_s))
        steps = min(wanted, int(most_s / self._step_s))
        for record in self._pairs.records:
            if limit := record.ends_after or record.crashed_after:
                steps = min(steps, (limit - head.steps_taken) // 2)  # the rest is for the trace
        count = min(_BLOCKS, max(steps, 2))
        size = min(max(1, math.ceil(steps / count)), head.block_steps(most_s))
        blocks: list[list[Block]] = [[], []]
        for _ in range(count):
            for at in random.Random().sample([0, 1], 2):
                worker = self._workers[at]
                worker.resume()
                blocks[at].append(Block(size, worker.sample_time(size, waits_for_gpu=False)))
                worker.require_more_steps()
                worker.pause()
        return list(zip(self._trees, blocks, strict=True))

    def _trace(self, at: int) -> list[Operator]:
        worker, path = self._workers[at], self._sides[at].host.exchange / "explain.json"
        steps = min(_TRACED_STEPS // _TRACES, self._workers[1].block_steps(_TRACED_S / _TRACES))
        worker.resume()
        worker.profile(str(path), steps)
        # A script is paused inside the optimiser's step. torch crashes if a range that one
        # profiler has opened is closed under the next, so this step closes it in between.
        worker.run(1)
        worker.pause()
        return summarize_trace(path, steps)[0]


def _sized(lines: list[MemoryLine], field: str) -> list[HeldAt]:
    return [HeldAt(one.file, one.line, one.function, round(getattr(one, field))) for one in lines]


def _step_seconds(record: Record, first_step: int | None) -> float:
    """In the timed steps from this one on."""
    if first_step is None:
        return record_row(record).step_s or 0
    timed = record.rounds[0]
    skipped = list(accumulate(timed.block_steps)).index(first_step - (timed.first_step or 1)) + 1
    return sum(timed.block_seconds[skipped:]) / sum(timed.block_steps[skipped:])
