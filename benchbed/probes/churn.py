"""Python's collector, and what plays its part for tensors: page faults and system time."""

import gc
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchbed.spec.record import Churn


@contextmanager
def measure_churn() -> Iterator[Churn]:
    """Fills in the result when the block ends."""
    churn, collections, began = Churn(), [0, 0, 0], 0.0

    def on_collection(phase: str, info: dict[str, int]) -> None:
        nonlocal began
        if phase == "start":
            began = time.perf_counter()
        else:
            churn.gc_s += time.perf_counter() - began
            collections[info["generation"]] += 1

    before = resource.getrusage(resource.RUSAGE_SELF)
    gc.callbacks.append(on_collection)
    try:
        yield churn
    finally:
        gc.callbacks.remove(on_collection)
    after = resource.getrusage(resource.RUSAGE_SELF)
    churn.gc_collections = (collections[0], collections[1], collections[2])
    churn.page_faults = after.ru_minflt + after.ru_majflt - before.ru_minflt - before.ru_majflt
    churn.system_s = after.ru_stime - before.ru_stime
