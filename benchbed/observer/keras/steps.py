"""Finds the steps of Keras 3's `fit` and `train_on_batch`, on any of its backends."""

import math
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import keras

from benchbed.observer.batches import rows_in
from benchbed.observer.events import Event, subscribe
from benchbed.observer.finder import StepFinder, Steps
from benchbed.observer.keras.events import (
    batch_ends,
    epoch_begins,
    epoch_ends,
    evaluation,
    loading,
    single_batches,
)
from benchbed.observer.losses import keep
from benchbed.observer.rhythm import Rhythm
from benchbed.observer.seen import SeenStep, Training

_UNSEEN_BATCHES = "the size of the batches that its train_step gets is not clear"


class KerasSteps(StepFinder):
    priority = 1
    replaces_others = True  # Keras is built from what the other finders watch

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self.framework = keras.backend.backend()
        self._model: Any = None
        self._models: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._first_fit: weakref.ref | None = None  # its list of callbacks
        self._last_batch = -1
        self._is_in_epoch = self._reads_arrays = False
        self._has_own_step = self._counts_batches = False
        self._own_step_calls = ExitStack()
        self._rows: list[int | None] = []  # of this step's batches, for a `train_step` of its own
        self._epoch_samples = self._unreported_samples = 0
        self._evaluation_began = 0.0
        self._rhythm = Rhythm(self)
        handlers: dict[Event, Callable] = {
            epoch_begins.before: self._begin_epoch,
            batch_ends.before: self._end_batch,
            epoch_ends.before: self._end_epoch,
            evaluation.began: self._begin_evaluation,
            evaluation.ended: self._end_evaluation,
            single_batches.before: self._begin_single_batch,
            single_batches.after: self._end_single_batch,
            loading.pass_began: self._begin_pass,
            loading.waited: self._note_wait,
            loading.fetched: self._note_batch,
        }
        self.subscriptions = subscribe(handlers)
        self.subscriptions.enter_context(self._own_step_calls)

    def _take_lead(self, model: Any) -> None:
        if self._model is None and self.framework == "tensorflow":
            self.subscriptions.enter_context(
                subscribe({_tensorflow_events().loading.waited: self._note_wait})
            )
        self.steps.offer_lead(self)
        self._model = model

    def _begin_epoch(self, callbacks: Any, epoch: int, logs: Any = None) -> None:
        if (model := callbacks.model) is None:
            return
        if model is not self._model:
            self.begin_training()
        self._take_lead(model)
        self._models.clear()
        self._last_batch = -1
        self._epoch_samples = 0
        self._is_in_epoch = True
        self._rows = []
        settings = callbacks.params or {}
        if batches := settings.get("steps"):
            self.pass_steps = math.ceil(batches / model.steps_per_execution)
        self._has_own_step = not type(model).train_step.__module__.startswith("keras.")
        # Reading Keras's own count waits for the device.
        sees_batches = model.steps_per_execution == 1 and not model.run_eagerly
        self._counts_batches = self._has_own_step or (sees_batches and not self.steps.may_wait)
        self._own_step_calls.close()
        if self._counts_batches and self.framework == "tensorflow":
            calls = _tensorflow_events().compiled_calls
            self._own_step_calls.enter_context(subscribe({calls.began: self._note_compiled_call}))

        self._first_fit = self._first_fit or weakref.ref(callbacks)
        is_first_fit = self._first_fit() is callbacks
        # A `train_step` may train two networks against each other, and a loop may make new data.
        self.may_change_task = self._has_own_step or not is_first_fit
        self.planned_steps = None
        if (
            (is_first_fit or not self.steps.may_wait)
            and self.steps.batches_a_step == 1
            and self.pass_steps
            and (epochs := settings.get("epochs"))
        ):
            self.planned_steps = self.steps.count + (epochs - epoch) * self.pass_steps

    def _begin_pass(self, reads_arrays: bool) -> None:
        self._reads_arrays = reads_arrays

    def _note_wait(self, seconds: float) -> None:
        """Slicing an array is a part of the step's own overhead, which no loader would remove."""
        if self._is_in_epoch and not self._reads_arrays:
            self.steps.current.input_wait_s += seconds

    def _note_batch(self, batch: Any) -> None:
        if self._counts_batches and self._is_in_epoch:
            is_single = self._model.steps_per_execution == 1
            self._rows.append(rows_in(batch) if is_single else None)

    def _note_compiled_call(self, function: Any, *arguments: Any, **keywords: Any) -> None:
        if not self._rows:  # the outermost call is given the batch
            self._note_batch(arguments)

    def _end_batch(self, callbacks: Any, batch: int, logs: Any = None) -> None:
        if not self._is_in_epoch:
            return
        step = self.steps.current
        if self._counts_batches and self._rows and all(self._rows):
            step.samples = (step.samples or 0) + sum(filter(None, self._rows))
        elif self._counts_batches:
            self.give_up_counting(_UNSEEN_BATCHES)
        elif not self.steps.may_wait:
            step.samples = 0  # they are added at the epoch's end, when Keras waits anyway
        self._rows = []
        is_last = batch + 1 >= ((callbacks.params or {}).get("steps") or math.inf)
        if not (is_last or batch - self._last_batch >= self.steps.batches_a_step):
            return
        step.batches = batch - self._last_batch
        self._last_batch = batch
        # Keras gives the mean loss of the epoch so far.
        step.losses = [logs["loss"]] if logs and "loss" in logs else []
        self.steps.end(self)

    def _begin_evaluation(self, model: Any, *_: Any, **__: Any) -> None:
        """Validation resets the metrics, so they are read before it."""
        if model is self._model:
            self._close_epoch()
        self._evaluation_began = time.perf_counter()

    def _end_evaluation(self, *_: Any, **__: Any) -> None:
        self.steps.current.evaluation_s += time.perf_counter() - self._evaluation_began

    def _end_epoch(self, callbacks: Any, *_: Any, **__: Any) -> None:
        if callbacks.model is self._model:
            self._close_epoch()

    def _close_epoch(self) -> None:
        if self._is_in_epoch:
            self._read_count()
            self._is_in_epoch = False
            self.pass_steps = math.ceil((self._last_batch + 1) / self._model.steps_per_execution)

    def _begin_single_batch(self, model: Any, *_: Any, **__: Any) -> None:
        self._close_epoch()
        if model not in self._models and self.steps.count > 2:
            self.begin_training()
        self._take_lead(model)
        self._models[model] = None
        self.may_change_task = True
        self.pass_steps = self.planned_steps = None

    def _end_single_batch(self, logs: Any, model: Any, x: Any, *_: Any, **__: Any) -> None:
        if rows := rows_in(x):
            self._rhythm.note_batch(id(model), rows)
        else:
            self.give_up_counting("the inputs of its train_on_batch have different lengths")
        if isinstance(logs, dict):
            logs = [logs["loss"]] if "loss" in logs else []
        self.steps.current.losses += list(map(float, logs[:1] if type(logs) is list else [logs]))
        self._rhythm.note_update(id(model))
        if self._rhythm.is_due:
            self._rhythm.end_step()

    def _read_count(self) -> None:
        """Keras weights each batch's loss by its samples, so the loss metric counts them."""
        if self._counts_batches:
            return
        self._attach_state()
        tracker = next(metric for metric in self._model.metrics if metric.name == "loss")
        count = round(float(tracker.count.numpy()))
        if count <= self._epoch_samples and not self._epoch_samples:
            self.give_up_counting("Keras did not count them in its loss metric")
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

    def add_late_samples(self, stretch: Any) -> None:
        stretch.samples += self._unreported_samples
        self._unreported_samples = 0

    def learning_rate(self, is_cheap: bool) -> Any:
        if is_cheap or self._model.optimizer is None:
            return None
        self._attach_state()
        rate = self._model.optimizer.learning_rate
        return keep(getattr(rate, "value", rate))

    def weights(self) -> Any:
        if self._model is not None:
            self._attach_state()
        return list(self._models) if len(self._models) > 1 else self._model

    def training(self) -> Training:
        models = list(self._models) or [self._model]
        optimizers = [type(one.optimizer).__name__ for one in models if one.optimizer is not None]
        layers = [layer for model in models for layer in [model, *model.layers] if layer.weights]
        dtypes = sorted({layer.compute_dtype for layer in layers})
        return Training([type(model).__name__ for model in models], optimizers, dtypes)


def _tensorflow_events() -> Any:
    return import_module("benchbed.observer.tensorflow.events")
