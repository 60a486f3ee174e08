"""One case in one process. The public methods are the requests that a driver can make."""

import copy
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from benchbed import backends
from benchbed.probes import gpu, heap, software
from benchbed.probes.allocations import count_allocations
from benchbed.probes.churn import measure_churn
from benchbed.spec import Backend, BenchbedError, Case, Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.record import Allocations, Check, Usage
from benchbed.worker import process, protocol
from benchbed.worker.checks import Verifier, check_wait, finite_state
from benchbed.worker.diagnosis import Diagnoser
from benchbed.worker.meter import Meter, device_memory, freed_by_collection
from benchbed.worker.protocol import Block, Diagnosis, Job, Opening, Origin, Phase, Score, Survey
from benchbed.worker.scoring import score
from benchbed.worker.trial import Phases, Trial, wrong
from benchbed.workloads.batches import BatchOrder, Stream
from benchbed.workloads.catalog import WORKLOADS
from benchbed.workloads.models import build_model, encode_weights, read_weights, useful_flops

_WAIT_TRIALS = 4
_LARGE_CASE = 2**30  # weights times rows: a step is then too long for a lock in malloc to show


class Session:
    def __init__(self, announce: Callable[[Phase], None]) -> None:
        self._phase = Phases(announce)
        self._meter: Meter | None = None
        self._unmeasured: dict[str, str] = {}
        self._contention: str | None = None

    def survey(self, adapter: str) -> Survey:
        with self._phase("compiling"):
            backend = self._load(adapter)
            devices = backend.devices()
            why = getattr(backend, "why_no_gpu", None)
            return Survey(devices=devices, why_no_gpu=why and why(), origin=self.origin(adapter))

    def origin(self, adapter: str) -> Origin:
        module = backends.target(adapter).partition(":")[0]
        modules = software.own_modules(module)
        found = software.describe_software(modules)
        return Origin(software=found, adapter_module=module, modules=modules)

    def prepare(self, job: Job) -> None:
        """Set up the process and load the adapter, which may decline the case."""
        self._job, case = job, job.case
        self._phase.capped = bool(job.memory_limit)
        if not process.flush_denormals():
            self._unmeasured["denormals"] = "not flushed: that needs glibc on x86-64 or Arm"
        if case.heap == "steady" and not heap.keep_freed_memory():
            self._unmeasured["heap"] = "left at the system's default: a steady one needs glibc"
        process.set_threads(case.threads or 1, job.pinned_cpu)
        card = gpu.find_card(case.device_index) if case.on_gpu else None
        if card and (others := gpu.process_count(card)):
            self._contention = f"{others} other process(es) held the GPU"
        with self._phase("compiling"):
            self._backend = self._load(job.adapter)
            if reason := _impossible(case) or self._backend.unsupported(case):
                raise CaseFailed(Status.UNSUPPORTED, reason)

    def start(self) -> None:
        job, case = self._job, self._job.case
        with self._phase("checking"):
            workload, folder = WORKLOADS[case.workload], Path(job.data) if job.data else None
            data, test = workload.load(folder, case.seed)
            shape = workload.shape(folder)
            saved = read_weights(Path(job.init), case, shape) if job.init else None
            model = build_model(case, shape, saved)
        is_large = model.dense_size * max(case.batch_size, 256) >= _LARGE_CASE
        if is_large and case.heap == "steady" and not case.on_gpu:
            heap.share_one_arena()
        with self._phase("compiling"):
            if job.memory_limit and case.on_gpu and hasattr(self._backend, "limit_memory"):
                self._backend.limit_memory(case, job.memory_limit)
            # Its own copy, so that training in place cannot move the reference's start.
            own = copy.deepcopy(model)
            began = time.perf_counter()
            trainer = self._backend.start(case, own, data)
            self._start_s = time.perf_counter() - began
        self._trial = Trial(case, model, data, test, trainer, self._phase)
        self._verifier = Verifier(self._trial, Path(job.scratch))
        self._order = BatchOrder(shape.rows, case.batch_size, case.seed, Stream.TRAINING)
        self._spare_order = BatchOrder(shape.rows, case.batch_size, case.seed, Stream.WARM_UP)

    def open(self) -> Opening:
        evidence, checks, first_predict_s, first_block_s = self._verifier.opening()
        return Opening(
            evidence=evidence,
            checks=checks,
            start_s=self._start_s,
            compile_s=self._start_s + first_block_s,
            first_predict_s=first_predict_s,
            flops_per_step=useful_flops(self._trial.model, self._job.case.batch_size),
            steps_per_epoch=self._order.steps_per_epoch,
        )

    def train(self, steps: int) -> Block:
        job, batches = self._job, self._order.take(steps)
        with measure_churn() if job.stats else nullcontext() as churn:
            seconds, losses = self._trial.run_finite(batches)
        block = Block(steps=steps, seconds=seconds, loss=float(losses.mean()), churn=churn)
        if job.stats or job.memory_limit:
            memory = device_memory(self._trial)
            block.rss_bytes, block.device_bytes = heap.rss(), memory.in_use if memory else None
            self._enforce_limit(block.device_bytes if job.case.on_gpu else block.rss_bytes)
        if self._meter:
            self._meter.add(block)
        return block

    def check_wait(self, steps: int) -> float:
        """Refuse a `wait` that returns early. Gives the seconds a step of an untimed block."""
        for _ in range(_WAIT_TRIALS):
            seconds, _losses = self._trial.run_finite(self._spare_order.take(steps))
            # Not "checking", whose end may release memory: a first state() would then be slow
            # for having to fault it back in.
            with self._phase("compiling"):
                suspicion = check_wait(self._trial, seconds)
            if not suspicion:
                return seconds / steps
        raise wrong(str(suspicion))

    def begin_metering(self) -> None:
        self._meter = Meter(self._trial, self._job.stats)

    def end_metering(self) -> Usage:
        assert self._meter
        usage, self._meter = self._meter.read(), None
        usage.unmeasured |= self._unmeasured
        usage.contention = self._contention or usage.contention
        return usage

    def freed_by_collection(self) -> int:
        return freed_by_collection(self._trial)

    def allocations(self) -> Allocations | str:
        """From a pass of its own, whose length depends on the case alone; or why there are none."""
        flops = useful_flops(self._trial.model, self._job.case.batch_size)
        batches = self._spare_order.take(max(2, min(16, int(2e9 / flops))))
        try:
            with self._phase("checking"):
                return count_allocations(self._trial.run_finite, batches, backends.host_pool())
        except (ImportError, OSError) as error:
            return f"memray cannot run here: {error}"

    def evaluate(self) -> Score | None:
        test = self._trial.test
        return score(self._trial.predict(test.inputs), test.labels) if test else None

    def weights(self) -> bytes:
        with self._phase("checking"):
            return encode_weights(finite_state(self._trial))

    def close(self) -> list[Check]:
        return self._verifier.closing()

    def diagnose(self, epochs: int) -> Diagnosis:
        return Diagnoser(self._verifier, self._order).run(epochs)

    def profile(self, path: str, steps: int) -> Block:
        profiling = self._trial.optional("profile")
        if not profiling:
            raise CaseFailed(Status.UNSUPPORTED, "the adapter has no profile() method")
        with self._phase("compiling"), profiling(Path(path)):
            return self.train(steps)

    def _enforce_limit(self, used: int | None) -> None:
        limit = self._job.memory_limit
        if limit and used and used > limit:
            raise protocol.over_limit(used, limit)

    @staticmethod
    def _load(adapter: str) -> Backend:
        try:
            return backends.get(adapter)
        except (ImportError, AttributeError, BenchbedError) as error:
            missing = getattr(error, "name", None)
            hint = f"; {backends.install_hint(missing)}" if missing in backends.FRAMEWORKS else ""
            raise CaseFailed(Status.UNAVAILABLE, f"cannot load {adapter}: {error}{hint}") from None


def _impossible(case: Case) -> str | None:
    if case.precision == "tf32" and not case.on_gpu:
        return "TF32 exists on NVIDIA GPUs only"
    if WORKLOADS[case.workload].unit_columns and case.weights != "dense":
        return f"workload {case.workload} constrains dense weights only"
    return None
