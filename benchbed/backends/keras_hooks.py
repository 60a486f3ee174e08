"""Finds the steps of a Keras 3 `fit`, on any of its backends."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

from benchbed.backends.hooks import Hooks, Listener, SeenStep, Training


class KerasHooks(Hooks):
    """It joins the list that calls the callbacks. A callback of its own would make Keras wait for
    the device in every step, or be called on another thread."""

    priority = 1

    def __init__(self, listener: Listener) -> None:
        super().__init__(listener)
        self._keras = sys.modules["keras"]
        self._model: Any = None
        self._last_batch = -1
        self._is_in_epoch = False
        self._epoch_samples = self._unreported_samples = 0
        if not self._keras.__version__.startswith("2."):
            self.framework = self._keras.backend.backend()
            self._join("on_epoch_begin", self._begin_epoch)
            self._join("on_train_batch_end", self._end_batch)
            self._join("on_test_begin", self._end_epoch)
            self._join("on_epoch_end", self._end_epoch)

    def _join(self, event: str, handler: Callable[..., None]) -> None:
        callback_list = self._keras.callbacks.CallbackList
        original = getattr(callback_list, event)

        @functools.wraps(original)
        def joined(callbacks: Any, *arguments: Any, **keywords: Any) -> None:
            handler(callbacks, *arguments, **keywords)
            original(callbacks, *arguments, **keywords)

        setattr(callback_list, event, joined)

    def _begin_epoch(self, callbacks: Any, *_: Any, **__: Any) -> None:
        if callbacks.model is None:
            return
        self.listener.take_over(self)
        self._model = model = callbacks.model
        self._last_batch, self._epoch_samples, self._is_in_epoch = -1, 0, True
        if batches := (callbacks.params or {}).get("steps"):
            self.pass_steps = math.ceil(batches / model.steps_per_execution)
        if not type(model).train_step.__module__.startswith("keras."):
            self.why_uncounted = "the model has a train_step of its own"

    def _end_batch(self, callbacks: Any, batch: int, logs: Any = None) -> None:
        is_last = batch + 1 >= ((callbacks.params or {}).get("steps") or math.inf)
        is_due = is_last or batch - self._last_batch >= self.listener.batches_a_step
        if not (self._is_in_epoch and is_due):
            return
        step = self.listener.step
        step.batches, self._last_batch = batch - self._last_batch, batch
        # Keras gives the mean loss of the epoch so far.
        step.losses = [logs["loss"]] if logs and "loss" in logs else []
        self.listener.end_step(self)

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
        if not self._is_in_epoch:
            return
        self._read_count()
        if not self.why_uncounted and all(step.samples is None for step in steps):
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
