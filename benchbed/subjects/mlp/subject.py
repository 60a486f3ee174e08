"""The MLP as a subject: an adapter's trainer, with the harness's model, batches and checks."""

import copy
import itertools
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchbed import backends
from benchbed.backends.toolkit import Toolkit
from benchbed.data.batches import BatchOrder, Stream
from benchbed.data.workloads import WORKLOADS
from benchbed.probes import heap
from benchbed.spec import Case, DeviceMemory, Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.memory import MemoryPeak
from benchbed.spec.protocol import Closing, Diagnosis, Job, Opening, Score
from benchbed.subjects.base import Phases, Subject, Work
from benchbed.subjects.failures import circumstances
from benchbed.subjects.mlp.checks import OPENING_STEPS, Verifier, check_wait, finite_state
from benchbed.subjects.mlp.holdings import held_arrays, lasting_roles
from benchbed.subjects.mlp.memory_need import facts_of_need, require_room
from benchbed.subjects.mlp.models import (
    build_model,
    encode_weights,
    plan_chains,
    read_weights,
    useful_flops,
)
from benchbed.subjects.mlp.probes import Probes
from benchbed.subjects.mlp.scoring import score
from benchbed.subjects.mlp.stepwise import StepwiseCheck
from benchbed.subjects.mlp.trial import Trial
from benchbed.subjects.peaks import trace_steps

_LARGE_CASE = 2**30  # weights times rows: a step is then too long for a lock in malloc to show


class MlpSubject(Subject):
    def __init__(self, job: Job, phase: Phases) -> None:
        super().__init__(job, phase)
        self._backend = backends.load(job.adapter)
        if reason := _impossible(self.case) or self._backend.unsupported(self.case):
            raise CaseFailed(Status.UNSUPPORTED, reason)
        # Here, because it has no effect once another thread has started.
        if self.case.heap == "steady" and not self.case.on_gpu and self._is_large():
            heap.share_one_arena()

    def _is_large(self) -> bool:
        shape = WORKLOADS[self.case.workload].shape(Path(self.job.data) if self.job.data else None)
        layers = itertools.chain(*plan_chains(self.case, shape))
        weights = sum(layer.inputs * layer.outputs for layer in layers)
        return weights * max(self.case.batch_size, 256) >= _LARGE_CASE

    def _build(self) -> float:
        """Gives the seconds that the adapter took to start."""
        job, case = self.job, self.case
        with self.phase("checking"):
            workload, folder = WORKLOADS[case.workload], Path(job.data) if job.data else None
            shape = workload.shape(folder)
            require_room(case, shape, job.memory_limit)
            need = facts_of_need(case, shape, job.memory_limit)
            circumstances.own_facts = lambda: need | {"parts": self.lasting_bytes()}
            data, test = workload.load(folder, case.seed)
            probes = Probes(case, data)
            saved = read_weights(Path(job.init), case, shape) if job.init else None
            model = build_model(case, shape, saved)
        with self.phase("compiling"):
            if job.memory_limit and case.on_gpu and hasattr(self._backend, "limit_memory"):
                self._backend.limit_memory(case, job.memory_limit)
            # Its own copy, so that training in place cannot move the reference's start.
            own = copy.deepcopy(model)
            began = time.perf_counter()
            trainer = self._backend.start(case, own, data)
            start_s = time.perf_counter() - began
        self._flops = useful_flops(model, case.batch_size, case.task == "train")
        self._trial = Trial(self, model, data, test, trainer)
        self.toolkit = _AdapterToolkit(self._trial)
        self._order = BatchOrder(shape.rows, case.batch_size, case.seed, Stream.WARM_UP)
        self._verifier = Verifier(self._trial, probes, self._order)
        return start_s

    def open(self) -> Opening:
        job, start_s, verifier = self.job, self._build(), self._verifier
        evidence, checks = (
            verifier.opening_without_probes() if job.is_probed else verifier.opening()
        )
        return Opening(
            evidence=evidence,
            wants_fresh_start=job.by_epochs and not job.is_probed,
            checks=checks,
            start_s=start_s,
            compile_s=start_s + verifier.first_block_s,
            first_predict_s=verifier.first_predict_s,
            flops_per_step=self._flops,
            compiling_steps=OPENING_STEPS,
        )

    def block(self, steps: int, counted: bool) -> Work:
        if not (counted and self.job.by_epochs):
            return partial(self._trial.train, self._order.take(steps))
        left = self._order.left_in_epoch()
        batches = self._order.take(min(steps, left))
        return lambda: replace(self._trial.train(batches), ends_epoch=steps >= left)

    def begin_timing(self) -> None:
        if self.job.by_epochs:
            rows, case = len(self._trial.data.inputs), self.case
            self._order = BatchOrder(rows, case.batch_size, case.seed, Stream.TRAINING)

    def unfinished_work(self, block_seconds: float) -> str | None:
        return check_wait(self._trial, block_seconds)

    def close(self, steps: int) -> Closing:
        return Closing(checks=self._verifier.closing(steps))

    def diagnose(self, epochs: int, ends_after: int | None) -> Diagnosis:
        self._build()
        return StepwiseCheck(self._verifier, self._order).run(epochs)

    def allocation_pass_steps(self) -> int:
        return max(2, min(16, int(2e9 / self._flops)))

    def lasting_bytes(self) -> dict[str, int]:
        return lasting_roles(self._trial) if hasattr(self, "_trial") else {}

    def trace_peak(self, most_steps: int, seconds: float) -> MemoryPeak | None:
        """Its steps are all alike, so a few will do."""
        make_trace = self._trial.optional("peak_trace")
        if not (trace := make_trace and make_trace()):
            return None

        def label() -> None:
            trace.label(reversed(held_arrays(self._trial)))

        if peak := trace_steps(self, trace, most_steps, 0, label):
            peak.ran_eagerly = self.case.mode == "compiled"
        return peak

    def evaluate(self) -> Score | None:
        test = self._trial.test
        return score(self._trial.predict(test.inputs), test.labels) if test else None

    def snapshot(self) -> bytes:
        with self.phase("checking"):
            return encode_weights(finite_state(self._trial))


class _AdapterToolkit(Toolkit):
    """Presents an adapter's optional `memory` and `profile` methods as a toolkit."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    def memory(self) -> DeviceMemory | None:
        memory = self._trial.optional("memory")
        return memory() if memory else None

    def profiler(self, path: Path) -> AbstractContextManager:
        if not (profile := self._trial.optional("profile")):
            raise CaseFailed(Status.UNSUPPORTED, "the adapter has no profile() method")
        return profile(path)


def _impossible(case: Case) -> str | None:
    if case.precision == "tf32" and not case.on_gpu:
        return "TF32 exists on NVIDIA GPUs only"
    if WORKLOADS[case.workload].unit_columns and case.weights != "dense":
        return f"workload {case.workload} constrains dense weights only"
    return None
