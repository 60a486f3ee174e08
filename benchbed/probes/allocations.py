"""Native allocations, through memray: `tracemalloc` sees no framework's tensors."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchbed.spec.backend import HostPool
from benchbed.spec.record import Allocations

Blocks = Callable[[int], Callable[[], object]]  # prepares the work of that many steps
_is_tracking = False


@contextmanager
def tracking(capture: Path) -> Iterator[None]:
    """Record every allocation in this file. Raises ImportError without memray."""
    import memray

    global _is_tracking
    with memray.Tracker(destination=memray.FileDestination(capture, compress_on_exit=False)):
        _is_tracking = True
        try:
            yield
        finally:
            _is_tracking = False


def follow_resumed_frames() -> None:
    """Call it in a greenlet that has just been resumed.

    From Python 3.12 on, a profiler is not told of the returns of frames that were suspended when it
    started. memray would then read frames that have been freed, and crash.
    """
    if sys.version_info >= (3, 12) and _is_tracking:
        sys.monitoring.restart_events()


def count_allocations(blocks: Blocks, steps: int, pool: HostPool | None) -> Allocations:
    """What a block asks of malloc, mmap and the pool, in all threads.

    Raises ImportError without memray.
    """
    import memray

    count, size = _from_pool(blocks, steps, pool) if pool else (0, 0)
    passing = pool.passing_bytes(blocks(1)) if pool else 0
    kinds = memray.AllocatorType
    releases = {kinds.FREE, kinds.MUNMAP, kinds.PYMALLOC_FREE}
    with tempfile.TemporaryDirectory() as folder:
        capture, work = Path(folder) / "allocations", blocks(steps)
        with tracking(capture):
            work()
        with memray.FileReader(capture) as reader:
            sizes = [r.size for r in reader.get_allocation_records() if r.allocator not in releases]
            held = sum(record.size for record in reader.get_leaked_allocation_records())
            passing += max(0, reader.metadata.peak_memory - held)
    return Allocations(
        steps=steps, count=count + len(sizes), bytes=size + sum(sizes), passing_bytes=passing
    )


def _from_pool(blocks: Blocks, steps: int, pool: HostPool) -> tuple[int, int]:
    """Watching a pool is slow, and allocates, so it gets two short blocks of its own. They tell
    what each step asks for from what a block asks for once."""
    one, two = pool.requests(blocks(1)), pool.requests(blocks(2))

    def whole_block(one_step: int, two_steps: int) -> int:
        return one_step + (steps - 1) * max(0, two_steps - one_step)

    return whole_block(len(one), len(two)), whole_block(sum(one), sum(two))
