"""The rate at which a device multiplies large matrices, which no step can beat."""

import time
from collections.abc import Callable

from benchbed import backends
from benchbed.probes import heap
from benchbed.probes.cpu import has_fast_arithmetic
from benchbed.spec.protocol import Job
from benchbed.worker import process

_SIZES = {"cpu": (512, 1024), "gpu": (8192,)}
_LEAST_TRIES, _SECONDS_A_ROUTE = 3, 0.12


def measure_peak(job: Job, precisions: list[str]) -> float | None:
    """FLOP/s, by the best single product, since noise can only slow one down."""
    case, threads = job.case, job.case.threads or 1
    heap.keep_freed_memory()
    process.set_threads(threads)
    backends.load(job.adapter)
    framework = backends.framework(job.adapter)
    if framework and framework.toolkit:
        toolkit = backends.toolkit_of(job.adapter)
    elif case.on_gpu and not backends.imported():
        return None
    else:  # a user's adapter is held against the framework that it is built on
        toolkit = backends.toolkits()[0]
    toolkit.use(case)
    sizes = _SIZES["gpu" if case.on_gpu else "cpu"]
    if not case.on_gpu:
        precisions = [one for one in precisions if has_fast_arithmetic(one)]
        if threads > 4:
            sizes = (*sizes[1:], 3072)

    rates = []
    for precision in precisions:
        for size in sizes:
            for product in toolkit.products(size, precision):
                rates.append(2 * size**3 / _best_seconds(product))
    return max(rates, default=None)


def _best_seconds(product: Callable[[], object]) -> float:
    product()  # it may compile
    deadline, times = time.perf_counter() + _SECONDS_A_ROUTE, list[float]()
    while len(times) < _LEAST_TRIES or time.perf_counter() < deadline:
        began = time.perf_counter()
        product()
        times.append(time.perf_counter() - began)
    return min(times)
