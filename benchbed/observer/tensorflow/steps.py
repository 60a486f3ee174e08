"""Finds the steps of a loop around a `GradientTape`, which may be inside a `tf.function`.

Python runs a compiled function only to trace it. What it did then is taken to happen in each later
call. An update that is written by hand cannot be seen, so a step ends where the next one begins.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from importlib import import_module
from typing import Any

import tensorflow as tf

from benchbed.observer.batches import rows_in, shapes_in
from benchbed.observer.events import Event, subscribe
from benchbed.observer.finder import StepFinder, Steps
from benchbed.observer.objects import instances
from benchbed.observer.rhythm import Rhythm
from benchbed.observer.seen import Training
from benchbed.observer.tensorflow.events import (
    compiled_calls,
    gradients,
    loading,
    tape_entry,
    tape_exit,
)
from benchbed.observer.tensorflow.private import function_graph
from benchbed.observer.tensorflow.traces import Work

_MOST_ACCUMULATED = 256  # gradients. After so many, the script's optimiser is not in use
_MOST_MODELS = 4  # the latest ones. A script may train one after another


class TapeSteps(StepFinder):
    framework = "tensorflow"

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self._rhythm = Rhythm(self)
        self._thread = threading.get_ident()
        self._eager = Work()  # under the last tape
        self._tracing: list[Work] = []  # for each compiled call that is under way
        self._known: weakref.WeakKeyDictionary[Any, dict] = weakref.WeakKeyDictionary()
        self._open_tapes = self._layer_depth = self._gradient_count = 0
        self._inputs: Any = None  # of the first layer under the last tape
        self._counted_inputs: dict[Hashable, Any] = {}
        self._variables: dict[Hashable, list[weakref.ref]] = {}  # by model
        self._optimizers: dict[int, str] = {}
        self._has_optimizer = False
        self._newest_step = 0  # in which a model last appeared
        self._last_optimizer: weakref.ref | None = None
        self._holder: tuple[Hashable, Any] = None, None
        handlers: dict[Event, Callable] = {
            tape_entry.before: self._open_tape,
            tape_exit.after: self._close_tape,
            gradients.before: self._note_gradient,
            compiled_calls.began: self._begin_call,
            compiled_calls.ended: self._end_call,
            loading.waited: self._note_wait,
            loading.fetched: self._note_fetch,
        }
        self.subscriptions = subscribe(handlers)

    def watch_keras(self) -> None:
        events = import_module("benchbed.observer.keras.events")
        handlers: dict[Event, Callable] = {
            events.optimizer_creation.before: self._note_optimizer,
            events.updates.after: self._note_update,
            events.layer_calls.began: self._begin_layer,
            events.layer_calls.ended: self._end_layer,
        }
        self.subscriptions.enter_context(subscribe(handlers))

    @property
    def has_unfinished_step(self) -> bool:
        return self._rhythm.is_due

    @property
    def _is_own_thread(self) -> bool:
        """An input pipeline runs layers and compiled functions on threads of its own."""
        return threading.get_ident() == self._thread

    def _note_wait(self, seconds: float) -> None:
        if self._is_own_thread:
            self.steps.current.input_wait_s += seconds

    def _note_fetch(self, fetch: Any) -> None:
        if self._is_own_thread:
            self.steps.last_fetch = fetch

    def _work(self) -> Work | None:
        """What the running code belongs to. None for a graph that no call is waiting for."""
        if not self._is_own_thread:
            return None
        if tf.executing_eagerly():
            return self._eager
        if not self._tracing:
            return None
        graph = function_graph(len(self._tracing))[0]
        if self._tracing[-1].graph is not graph:  # a first call traces its function twice
            self._tracing[-1] = Work(graph)
        return self._tracing[-1]

    def _open_tape(self, _: Any) -> None:
        if not self._is_own_thread:
            return
        if not self._open_tapes and tf.executing_eagerly():
            self._end_due_step()
            self._eager = Work()
            self._inputs = None
        self._open_tapes += 1

    def _close_tape(self, *_: Any) -> None:
        if self._is_own_thread and self._open_tapes:
            self._open_tapes -= 1

    def _begin_layer(self, layer: Any, *arguments: Any, **keywords: Any) -> None:
        if not self._is_own_thread:
            return
        self._layer_depth += 1
        if self._layer_depth > 1:
            return
        self.steps.model_calls += 1
        inputs = arguments[0] if arguments else list(keywords.values())
        if self._open_tapes and (work := self._work()):
            work.layer_rows.update(shape[0] for shape in shapes_in(inputs)[:1] if shape)
            if work is self._eager and self._inputs is None:
                self._inputs = inputs

    def _end_layer(self, *_: Any, **__: Any) -> None:
        if self._is_own_thread and self._layer_depth:
            self._layer_depth -= 1

    def _note_optimizer(self, *_: Any, **__: Any) -> None:
        self._has_optimizer = self.steps.has_optimizer = True

    def _note_update(self, _: Any, optimizer: Any, *others: Any, **named: Any) -> None:
        self._optimizers[id(optimizer)] = type(optimizer).__name__
        self._last_optimizer = weakref.ref(optimizer)
        work = self._work()
        if work is self._eager:
            self._rhythm.note_update(id(optimizer))
        elif work:
            work.optimizers.append(id(optimizer))

    def _note_gradient(self, tape: Any, target: Any, sources: Any, *_: Any, **__: Any) -> None:
        """A gradient for the inputs, as in a gradient penalty, trains nothing."""
        variables = [one for one in tf.nest.flatten(sources) if getattr(one, "trainable", False)]
        if not variables or not (work := self._work()):
            return
        model = id(variables[0]), len(variables)
        if model not in self._variables or self._variables[model][0]() is not variables[0]:
            if self.steps.count > 1 and not self.steps.may_wait:
                self.begin_training()
                if self._newest_step < self.steps.count - 1:
                    self._variables.clear()
                    self._optimizers.clear()
            self._newest_step = self.steps.count
            self._variables[model] = list(map(weakref.ref, variables))
            for old in list(self._variables)[:-_MOST_MODELS]:
                del self._variables[old]
        losses = [target] if tf.is_tensor(target) and target.shape.rank == 0 else []
        if work is not self._eager:
            work.models.append(model)
            work.losses += losses
            work.is_in_loop |= function_graph(len(self._tracing))[1]
            return
        fetch = self.steps.last_fetch
        rows = work.rows(fetch.rows if fetch else None, is_certain=bool(fetch and fetch.is_exact))
        self.steps.current.losses += losses
        self._note_training([model], rows, self._inputs)

    def _begin_call(self, function: Any, *arguments: Any, **keywords: Any) -> None:
        if not self._is_own_thread:
            return
        if not self._tracing:
            self.steps.model_calls += 1
            known = self._known.get(function, {}).get(_variant(arguments, keywords))
            if known and known.models:
                self._end_due_step()
        self._tracing.append(Work())

    def _end_call(self, result: Any, function: Any, *arguments: Any, **keywords: Any) -> None:
        if not (self._is_own_thread and self._tracing):
            return
        work: Work | None = self._tracing.pop()
        variant = _variant(arguments, keywords)
        if work and (work.models or work.optimizers):
            work.finish_tracing(given_rows=rows_in([arguments, keywords]))
            self._known.setdefault(function, {})[variant] = work
        elif not (work and work.layer_rows):
            work = self._known.get(function, {}).get(variant)
        if work is None or not (outer := self._work()):
            return
        if outer is not self._eager:
            outer.add(work, is_in_loop=function_graph(len(self._tracing))[1])
            return
        if work.models:
            self._end_due_step()  # only in a first call, whose work was not known when it began
            if work.loss_outputs:
                outputs = tf.nest.flatten(result)
                self.steps.current.losses += [outputs[at] for at in work.loss_outputs]
            given = rows_in([arguments, keywords])
            self._note_training(work.models, work.rows(given, is_certain=True), inputs=None)
        for optimizer in work.optimizers:
            self._rhythm.note_update(optimizer)

    def _note_training(self, models: list[Hashable], rows: int | str, inputs: Any) -> None:
        self.steps.take_last_fetch()
        self._gradient_count += 1
        if isinstance(rows, str):
            self.give_up_counting(rows)
        elif inputs is None or inputs is not self._counted_inputs.get(models[0]):
            self._rhythm.note_batch(models[0], rows)  # and not a second look at the same batch
        self._counted_inputs[models[0]] = inputs
        waits_for_optimizer = self._has_optimizer and self._gradient_count < _MOST_ACCUMULATED
        if not (self._last_optimizer or waits_for_optimizer):
            for model in models:
                self._rhythm.note_update(model)

    def _end_due_step(self) -> None:
        if self._rhythm.is_due:
            self._counted_inputs = {}
            self._rhythm.end_step()

    def _trained_variables(self) -> list[Any]:
        found = {}
        for references in self._variables.values():
            for variable in (reference() for reference in references):
                if variable is not None:
                    found[id(variable)] = variable
        return list(found.values())

    def weights(self) -> Any:
        """The search for the models is slow, so it is repeated only for other variables."""
        variables = self._trained_variables()
        key = tuple(map(id, variables))
        if key != self._holder[0]:
            self._holder = key, list(map(weakref.ref, _models_of(variables)))
        models = [model for reference in self._holder[1] if (model := reference()) is not None]
        owned = {id(weight) for model in models for weight in model.weights}
        loose = [variable for variable in variables if id(variable) not in owned]
        if len(models) == 1 and not loose:
            return models[0]
        return [*models, *loose] or None

    def learning_rate(self, is_cheap: bool) -> Any:
        optimizer = None if is_cheap or not self._last_optimizer else self._last_optimizer()
        return optimizer and float(optimizer.learning_rate.numpy())

    def training(self) -> Training:
        found = self.weights()
        members = found if isinstance(found, list) else [found]
        models = [one for one in members if hasattr(one, "trainable_weights")]
        optimizers = list(self._optimizers.values()) or ["an update of its own"]
        dtypes = {layer.compute_dtype for one in models for layer in getattr(one, "layers", [one])}
        return Training([type(model).__name__ for model in models], optimizers, sorted(dtypes))

    def why_no_step(self) -> str | None:
        if self._gradient_count:
            return f"It took {self._gradient_count:,} gradients, but no update followed them"
        return None


def _variant(arguments: tuple, keywords: dict) -> tuple:
    """An argument such as `training=False` gives the function another graph."""
    return tuple(value for value in (*arguments, *keywords.values()) if type(value) in (bool, str))


def _models_of(variables: list[Any]) -> list[Any]:
    """The outermost Keras layers that hold any of these variables, in the variables' order."""
    layer_class = getattr(getattr(sys.modules.get("keras"), "layers", None), "Layer", None)
    if not (variables and layer_class):
        return []
    layers = instances(layer_class)
    layers.sort(key=lambda layer: (-len(layer.weights), not hasattr(layer, "layers")))
    waiting = {id(variable): position for position, variable in enumerate(variables)}
    found = {}
    for layer in layers:
        held = [waiting.pop(id(weight)) for weight in layer.weights if id(weight) in waiting]
        if held:
            found[min(held)] = layer
    return [found[position] for position in sorted(found)]
