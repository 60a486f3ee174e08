"""The statistics of the timed part of a round, and the passes that look at memory."""

import gc
import time
from contextlib import suppress

import psutil

from benchbed import backends
from benchbed.observer.ranks import is_other_rank
from benchbed.probes import gpu, heap
from benchbed.spec.errors import wrong
from benchbed.spec.protocol import Block
from benchbed.spec.ranks import RankUse
from benchbed.spec.record import Usage
from benchbed.stats.trends import rise, rises_in_jumps, steady_rise
from benchbed.subjects import kind_of
from benchbed.subjects.base import Subject

_GROWTH_BLOCKS = 6
_HELPERS_EVERY_S = 1.0  # of training. A look takes milliseconds, in which a loader runs ahead


class Meter:
    """Collects a round's statistics from the moment when it is made, which is after compiling."""

    def __init__(self, subject: Subject) -> None:
        self._subject, self._case, self._stats = subject, subject.case, subject.job.stats
        self._rss_with_free_heap = heap.rss()
        self._rss_by_epoch: list[int] = []
        self._allocated_by_epoch: list[int] = []
        heap.release_freed_memory()
        self._kernel_keeps_peak = heap.reset_peak_rss()
        self._largest_rss = self._samples = self._steps = 0
        self._training_s = self._cpu_s = 0.0
        self._helpers_bytes = 0
        self._next_look_s = 0.0
        card = gpu.find_card(self._case.device_index) if self._stats and self._case.on_gpu else None
        self._gpu = gpu.GpuMeter(card) if card else None

    def add(self, block: Block, busy_cores: float) -> None:
        self._samples += block.samples
        self._steps += block.steps
        self._training_s += block.seconds
        self._cpu_s += busy_cores * block.seconds
        self._largest_rss = max(self._largest_rss, block.rss_bytes or 0)
        if self._subject.job.by_epochs and block.ends_epoch and block.rss_bytes:
            self._rss_by_epoch.append(block.rss_bytes)
            self._allocated_by_epoch.append(heap.allocated())
        if self._gpu:
            self._gpu.sample()
        if self._stats and self._training_s >= self._next_look_s:
            self._next_look_s = self._training_s + _HELPERS_EVERY_S
            self._helpers_bytes = max(self._helpers_bytes, _helpers_bytes())

    def read(self) -> Usage:
        usage = self._read_own()
        if facts := self._subject.rank_facts():
            own = RankUse(facts=facts, steps=self._steps, samples=self._samples)
            own.peak_rss_bytes = usage.peak_rss_bytes
            own.peak_device_bytes = usage.device_memory.peak if usage.device_memory else None
            usage.ranks = [own]
        return usage

    def _read_own(self) -> Usage:
        usage, case = Usage(), self._case
        self._check_threads()
        usage.refilled_free_heap = self._refilled_free_heap()
        if not self._stats:
            usage.unmeasured["statistics"] = "turned off"
            return usage
        own_peak = heap.peak_rss() if self._kernel_keeps_peak else self._largest_rss
        usage.helpers_bytes = max(self._helpers_bytes, _helpers_bytes())
        usage.peak_rss_bytes = own_peak and own_peak + usage.helpers_bytes
        usage.device_memory = self._subject.toolkit.memory()
        if self._gpu:
            usage.gpu = self._gpu.read(self._samples, self._training_s, usage.unmeasured)
        elif case.on_gpu:
            usage.unmeasured["gpu_utilization"] = "NVML does not know this device"
        if case.on_gpu and not usage.device_memory:
            usage.unmeasured["peak_device_bytes"] = "the adapter has no memory() method"
        return usage

    def _refilled_free_heap(self) -> bool:
        """The RSS climbs as the allocator wanders through free heap: back to its level before that
        was given back, and past it in a few jumps. A leak shows in what is allocated or, outside
        the heap, rises in most epochs or by more than the heap has free."""
        rss = self._rss_by_epoch
        if not rss or (climb := rise(rss)) <= 0 or rise(self._allocated_by_epoch) >= climb / 10:
            return False
        if self._largest_rss <= self._rss_with_free_heap:
            return True
        return rises_in_jumps(rss) and climb <= heap.unallocated()

    def _check_threads(self) -> None:
        asked = self._case.threads
        if self._case.on_gpu or not asked or not self._subject.job.sets_threads:
            return
        for toolkit in backends.toolkits():
            if (size := toolkit.threads() or 0) > asked:
                raise wrong(f"threads is {asked}, and the framework's pool was set to {size}")
        # One more may hand out the work. A user's loader may have threads of its own.
        busy = self._cpu_s / max(self._training_s, 1e-9)
        has_no_helpers = kind_of(self._case).allows_process_settings
        if has_no_helpers and self._training_s > 0.1 and busy > asked + 1.2:
            raise wrong(f"threads is {asked}, and the process kept {busy:.1f} cores busy")


def _helpers_bytes() -> int:
    """What child processes, such as a loader's, hold beside the pages that they share."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # it has just ended
            total += 0 if is_other_rank(child.pid) else child.memory_full_info().uss
    return total


def freed_by_collection(subject: Subject) -> int:
    """Bytes on the case's device that only the cycle collector gives back."""
    pool = backends.host_pool()  # what goes back to it stays in the RSS

    def held() -> int:
        heap.release_freed_memory()
        if on_device := subject.toolkit.memory():
            return on_device.in_use
        return heap.rss() + (pool.in_use() if pool else 0)

    before = held()
    gc.collect()
    return max(0, before - held())


def held_per_step(subject: Subject, steps: int) -> float:
    """Bytes a step that stay allocated, on the host and the device together."""
    if not gc.isenabled():
        return _rise_per_step(subject, steps)
    # Each collection would otherwise walk all the modules of a framework again.
    gc.collect()
    gc.freeze()
    try:
        return _rise_per_step(subject, steps)
    finally:
        gc.unfreeze()


def _rise_per_step(subject: Subject, steps: int) -> float:
    pool = backends.host_pool()
    levels = []
    for _ in range(_GROWTH_BLOCKS):
        with subject.phase("running"):
            subject.run(steps)
        if gc.isenabled():  # garbage that is waiting its turn is no leak
            gc.collect()
        time.sleep(0.002)  # for frees that other threads have still to make
        on_device = subject.toolkit.memory()
        elsewhere = (pool.in_use() if pool else 0) + (on_device.in_use if on_device else 0)
        levels.append(heap.allocated() + elsewhere)
    return steady_rise(levels) / steps
