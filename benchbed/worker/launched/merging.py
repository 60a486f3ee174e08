"""Makes the job's answer from those of its ranks: all their samples, the slowest one's time, and
the fullest one's memory."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from benchbed.spec.memory import MemoryPeak
from benchbed.spec.protocol import (
    Block,
    Closing,
    Diagnosis,
    MemoryLine,
    Observation,
    Opening,
    Origin,
    TimeSample,
)
from benchbed.spec.ranks import SHARED_SAMPLES, WHY_UNCOUNTED
from benchbed.spec.record import Allocations, GpuUse, Uncounted, Usage


class Merger:
    """A method merges the results of the request of the same name. `counted` are the ranks whose
    samples add up, or None if that is not known."""

    def __init__(self) -> None:
        self.counted: list[int] | None = [0]

    def merge(self, request: str, results: list[Any]) -> Any:
        if len(results) == 1:
            return results[0]
        if request in ("run", "warm_up") and None in results:  # a rank has ended
            return None
        first: Callable[[list], Any] = lambda results: results[0]  # noqa: E731
        return getattr(self, request, first)(results)

    warm_up = held_per_step = freed_by_collection = staticmethod(max)

    def open(self, openings: list[Opening]) -> Opening:
        job = openings[0]
        job.compile_s = max(one.compile_s for one in openings)
        job.prefetches = True  # its ranks need long turns, and a core each
        job.description = self._description(job.description, len(openings))
        # Ranks may share one GPU.
        job.device_bytes = sum(one.device_bytes or 0 for one in openings) or None
        return job

    def _description(self, of_one: str | None, ranks: int) -> str:
        words = f"{str(of_one).removesuffix('.')} on each of {ranks} ranks."
        if self.counted and len(self.counted) < ranks:
            words += f" {SHARED_SAMPLES}"
        return words

    def run(self, blocks: list[Block]) -> Block | None:
        job = blocks[0]
        if any(one.steps != job.steps for one in blocks):
            return None
        counted = [blocks[rank] for rank in self.counted or [0]]
        job.samples = sum(one.samples for one in counted)
        if job.tokens is not None:
            job.tokens = sum(one.tokens or 0 for one in counted) if self.counted else None
        job.loss = fmean(one.loss for one in blocks)
        for name in ("seconds", "input_wait_s", "recompile_s", "rss_bytes", "device_bytes"):
            values = [getattr(one, name) for one in blocks]
            setattr(job, name, max((one for one in values if one is not None), default=None))
        job.recompiles = [found for one in blocks for found in one.recompiles]
        return job

    def end_metering(self, usages: list[Usage]) -> Usage:
        ranks = [rank for one in usages for rank in one.ranks]
        job = max(usages, key=lambda one: one.peak_rss_bytes or 0)
        on_devices = [one.device_memory for one in usages if one.device_memory]
        job.device_memory = max(on_devices, key=lambda memory: memory.peak, default=None)
        job.ranks = ranks
        if job.gpu:
            job.gpu = GpuUse(memory_bytes=job.gpu.memory_bytes, throttled=job.gpu.throttled)
            job.unmeasured["gpu_utilization"] = "it is not measured for several ranks"
        return job

    measure_energy = end_metering

    def count_allocations(self, counts: list[Allocations | str]) -> Allocations | str:
        """Those of the rank that allocates the most, or why one could not count them."""
        return max(counts, key=lambda one: float("inf") if isinstance(one, str) else one.bytes)

    def profile_memory(self, profiles: list[list[MemoryLine]]) -> list[MemoryLine]:
        return max(profiles, key=lambda lines: sum(line.held_bytes_per_step for line in lines))

    def trace_peak(self, peaks: list[MemoryPeak | None]) -> MemoryPeak | None:
        return max(peaks, key=lambda one: one.bytes if one else 0)

    find_peak = trace_peak

    def sample_time(self, samples: list[list[TimeSample]]) -> list[TimeSample]:
        for rank, own in enumerate(samples):
            for sample in own:
                sample.rank = rank
        return [sample for own in samples for sample in own]

    def observe(self, observations: list[Observation]) -> Observation:
        job = observations[0]
        counts = [one.flops_per_step or 0 for one in observations]
        job.flops_per_step = sum(counts) if all(counts) else None
        return job

    def close(self, closings: list[Closing]) -> Closing:
        job = closings[0]
        job.uncounted = next(filter(None, (one.uncounted for one in closings)), None)
        if self.counted is None:
            job.uncounted = Uncounted(WHY_UNCOUNTED, f"{len(closings)} ranks")
        job.unmoved = [name for name in job.unmoved if all(name in one.unmoved for one in closings)]
        job.missed_updates = any(one.missed_updates for one in closings)
        job.stopped_updating = any(one.stopped_updating for one in closings)
        return job

    def diagnose(self, diagnoses: list[Diagnosis]) -> Diagnosis:
        job = diagnoses[0]
        job.description = self._description(job.description, len(diagnoses))
        return job

    def origin(self, origins: list[Origin]) -> Origin:
        job = origins[0]
        for one in origins[1:]:
            job.modules |= one.modules
            job.borrowed |= one.borrowed
            job.opened = sorted({*job.opened, *one.opened})
        return job
