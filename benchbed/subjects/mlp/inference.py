"""The MLP's forward pass alone: rows from the host in, logits on the host out."""

import itertools

import numpy as np
from numpy.typing import NDArray

from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed, wrong
from benchbed.spec.protocol import Closing, Diagnosis, Opening
from benchbed.spec.record import Check
from benchbed.subjects.base import Done, Work
from benchbed.subjects.mlp.checks import Predictions
from benchbed.subjects.mlp.subject import MlpSubject

_MOST_BATCHES, _ROWS_IN_ALL, _CHECKED_ROWS = 7, 4096, 64


class MlpInference(MlpSubject):
    """A few batches take turns, and every call's logits are held against the reference's."""

    def open(self) -> Opening:
        if self.job.by_epochs:
            raise CaseFailed(Status.UNSUPPORTED, "task infer has no epochs: give seconds")
        start_s, size = self._build(), self.case.batch_size
        trial = self._trial
        count = min(_MOST_BATCHES, max(3, _ROWS_IN_ALL // size))
        self._checked = np.unique(np.linspace(0, size - 1, _CHECKED_ROWS).astype(int))
        with self.phase("checking"):
            self._verifier.probes.require_unchanged_data()
            batches = [
                trial.data.inputs[rows].astype(self.case.dtype) for rows in self._order.take(count)
            ]
            expected = [Predictions(self.case, trial.model, x[self._checked]) for x in batches]
        self._turns = itertools.cycle(zip(batches, expected, strict=True))
        self._unchecked: list[tuple[NDArray, Predictions]] = []
        self._worst = Check("logits", 0, 1)
        with self.phase("compiling"):
            first_s, _ = self.run(1)
        self.run(count)
        return Opening(
            evidence=self._verifier.evidence(),
            start_s=start_s,
            compile_s=start_s + first_s,
            compiling_steps=1,
            flops_per_step=self._flops,
            trains=False,
        )

    def block(self, steps: int, counted: bool) -> Work:
        calls, predict = list(itertools.islice(self._turns, steps)), self._trial.trainer.predict

        def work() -> Done:
            # A copy, which makes a lazy result real and is safe from a buffer that is used again.
            self._unchecked += [(np.array(predict(rows)), expected) for rows, expected in calls]
            self.steps += steps
            return Done(np.zeros(steps), steps * self.case.batch_size)

        return work

    def accept(self, done: Done) -> None:
        shape = self.case.batch_size, self._trial.model.layers[-1].outputs
        while self._unchecked:
            logits, expected = self._unchecked.pop()
            if logits.shape != shape:
                raise wrong(f"predict() gave shape {logits.shape}, not {shape}")
            found = expected.judge(logits[self._checked].astype(np.float64))
            if found.error / found.limit > self._worst.error / self._worst.limit:
                self._worst = Check("logits of every call", found.error, found.limit)

    def unfinished_work(self, block_seconds: float) -> None:
        """There can be none: each call's logits are on the host, and checked."""

    def close(self, steps: int) -> Closing:
        self.run(1)
        self._verifier.evidence()
        return Closing(checks=[self._worst])

    def diagnose(self, epochs: int, ends_after: int | None) -> Diagnosis:
        self.job.by_epochs = False
        evidence = self.open().evidence
        return Diagnosis(steps=self.steps, evidence=evidence)

    def evaluate(self) -> None:
        """Nothing is learnt, and scoring would compile another shape."""
