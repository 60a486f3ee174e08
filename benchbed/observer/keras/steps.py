"""Finds the steps of a Keras 3 `fit`, on any of its backends."""

import math
import weakref
from typing import Any

import keras

from benchbed.observer.events import FunctionCalls, subscribe
from benchbed.observer.finder import StepFinder, Steps
from benchbed.observer.seen import SeenStep, Training

# These patch the list that calls the callbacks. A callback of our own would make Keras wait for the
# device in every step, or be called on another thread.
_EPOCH_BEGINS = FunctionCalls(keras.callbacks.CallbackList, "on_epoch_begin")
_BATCH_ENDS = FunctionCalls(keras.callbacks.CallbackList, "on_train_batch_end")
_VALIDATION_BEGINS = FunctionCalls(keras.callbacks.CallbackList, "on_test_begin")
_EPOCH_ENDS = FunctionCalls(keras.callbacks.CallbackList, "on_epoch_end")


class KerasSteps(StepFinder):
    priority = 1
    replaces_others = True  # on torch, `fit` is built from what torch's finder watches

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self.framework = keras.backend.backend()
        self._model: Any = None
        self._first_fit: weakref.ref | None = None  # its list of callbacks
        self._last_batch = -1
        self._is_in_epoch = False
        self._epoch_samples = self._unreported_samples = 0
        self.subscriptions = subscribe(
            {
                _EPOCH_BEGINS.before: self._begin_epoch,
                _BATCH_ENDS.before: self._end_batch,
                _VALIDATION_BEGINS.before: self._end_epoch,
                _EPOCH_ENDS.before: self._end_epoch,
            }
        )

    def _begin_epoch(self, callbacks: Any, epoch: int, logs: Any = None) -> None:
        if callbacks.model is None:
            return
        self.steps.offer_lead(self)
        self._model = model = callbacks.model
        self._last_batch = -1
        self._epoch_samples = 0
        self._is_in_epoch = True
        if batches := (callbacks.params or {}).get("steps"):
            self.pass_steps = math.ceil(batches / model.steps_per_execution)
        if self._first_fit is None:
            self._first_fit = weakref.ref(callbacks)
        self.planned_steps = None
        epochs = (callbacks.params or {}).get("epochs")
        if epochs and self.pass_steps and self._first_fit() is callbacks:
            self.planned_steps = self.steps.count + (epochs - epoch) * self.pass_steps
        if not type(model).train_step.__module__.startswith("keras."):
            self.why_uncounted = "the model has a train_step of its own"

    def _end_batch(self, callbacks: Any, batch: int, logs: Any = None) -> None:
        is_last = batch + 1 >= ((callbacks.params or {}).get("steps") or math.inf)
        is_due = is_last or batch - self._last_batch >= self.steps.batches_a_step
        if not (self._is_in_epoch and is_due):
            return
        step = self.steps.current
        step.batches = batch - self._last_batch
        self._last_batch = batch
        # Keras gives the mean loss of the epoch so far.
        step.losses = [logs["loss"]] if logs and "loss" in logs else []
        self.steps.end(self)

    def _end_epoch(self, callbacks: Any, *_: Any, **__: Any) -> None:
        """Validation resets the metrics, so they are read before it."""
        if self._is_in_epoch and callbacks.model is self._model:
            self._read_count()
            self._is_in_epoch = False
            self.pass_steps = math.ceil((self._last_batch + 1) / self._model.steps_per_execution)

    def _read_count(self) -> None:
        """Keras weights each batch's loss by its samples, so the loss metric counts them."""
        self._attach_state()
        if self.why_uncounted:
            return
        tracker = next(metric for metric in self._model.metrics if metric.name == "loss")
        count = round(float(tracker.count.numpy()))
        if count <= self._epoch_samples and not self._epoch_samples:
            self.why_uncounted = "Keras did not count them in its loss metric"
        self._unreported_samples += count - self._epoch_samples
        self._epoch_samples = count

    def _attach_state(self) -> None:
        """On JAX, `fit` keeps the variables outside the model until it is asked for them."""
        if self.framework == "jax":
            self._model.jax_state_sync()

    def finish_block(self, steps: list[SeenStep]) -> None:
        if self._is_in_epoch:
            self._read_count()
        elif not self.steps.are_over:
            return
        if self._unreported_samples and all(step.samples is None for step in steps):
            for step in steps:
                step.samples = 0
            steps[-1].samples = self._unreported_samples
        self._unreported_samples = 0

    def weights(self) -> Any:
        if self._model is not None:
            self._attach_state()
        return self._model

    def training(self) -> Training:
        model = self._model
        optimizers = [type(model.optimizer).__name__] if model.optimizer is not None else []
        dtypes = {layer.compute_dtype for layer in [model, *model.layers] if layer.weights}
        return Training([type(model).__name__], optimizers, sorted(dtypes))
