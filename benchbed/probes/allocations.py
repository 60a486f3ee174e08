"""Native allocations, through memray: `tracemalloc` sees no framework's tensors."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from benchbed.spec.backend import HostPool
from benchbed.spec.record import Allocations


def count_allocations(work: Callable[[], object], steps: int, pool: HostPool | None) -> Allocations:
    """What `work` asks of malloc, mmap and the pool, in all threads.

    Raises ImportError without memray.
    """
    import memray

    # In a run of its own, since watching the pool allocates.
    pooled = pool.requests(work) if pool else []
    kinds = memray.AllocatorType
    releases = {kinds.FREE, kinds.MUNMAP, kinds.PYMALLOC_FREE}
    with tempfile.TemporaryDirectory() as folder:
        capture = Path(folder) / "allocations"
        with memray.Tracker(destination=memray.FileDestination(capture, compress_on_exit=False)):
            work()
        with memray.FileReader(capture) as reader:
            sizes = [r.size for r in reader.get_allocation_records() if r.allocator not in releases]
    return Allocations(steps=steps, count=len(sizes + pooled), bytes=sum(sizes + pooled))
