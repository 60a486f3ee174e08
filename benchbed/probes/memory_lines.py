"""Allocations by line of source, through memray."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchbed.observer.places import is_ours, is_users
from benchbed.probes.allocations import tracking
from benchbed.spec.protocol import MemoryLine

Place = tuple[str, str, int]  # function, file and line
_NO_PYTHON: Place = ("", "(threads that run no Python)", 0)


def profile_memory(work: Callable[[], object], steps: int, capture: Path) -> list[MemoryLine]:
    """By falling bytes. Raises ImportError without memray."""
    import memray

    with tracking(capture):
        work()
    kinds = memray.AllocatorType
    releases = {kinds.FREE, kinds.MUNMAP, kinds.PYMALLOC_FREE}
    with memray.FileReader(capture) as reader:
        asked = _by_place(r for r in reader.get_allocation_records() if r.allocator not in releases)
        held = _by_place(reader.get_leaked_allocation_records(merge_threads=True))
    lines = [
        MemoryLine(
            file=place[1],
            line=place[2],
            function=place[0],
            bytes_per_step=size / steps,
            allocs_per_step=count / steps,
            held_bytes_per_step=held[place][0] / steps,
        )
        for place, (size, count) in asked.items()
    ]
    return sorted(lines, key=lambda line: -line.bytes_per_step)


def _by_place(records: Iterable[Any]) -> dict[Place, list[int]]:
    totals: dict[Place, list[int]] = defaultdict(lambda: [0, 0])
    places: dict[int, Place | None] = {}
    for record in records:
        if record.stack_id not in places:
            places[record.stack_id] = _place(record.stack_trace())
        if place := places[record.stack_id]:
            totals[place][0] += record.size
            totals[place][1] += record.n_allocations
    return totals


def _place(stack: list[Place]) -> Place | None:
    """The innermost frame that the reader could change: theirs, or an adapter's. None for
    benchbed's own work between the steps."""
    for frame in stack:
        if is_users(frame[1]) or _is_adapters(frame[1]):
            return frame
    if any(is_ours(frame[1]) for frame in stack):
        return None
    return stack[0] if stack else _NO_PYTHON


def _is_adapters(file: str) -> bool:
    return "/benchbed/backends/" in file and not file.endswith("toolkit.py")
