"""The events of TensorFlow's tapes, compiled functions and input pipelines."""

import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from benchbed.observer.batches import is_new, shapes_in, shared_rows
from benchbed.observer.events import Event, FunctionCalls, NestedCalls, Source, shielded
from benchbed.observer.patches import Patches
from benchbed.observer.seen import Fetch
from benchbed.observer.tensorflow.private import dataset_of, iterator_class

_PASS_ATTRIBUTE = "benchbed_pass"


class _Loading(Source):
    """An iterator that is advanced inside a compiled function publishes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.waited = Event(self)  # with the seconds
        self.fetched = Event(self)  # with the Fetch

    def install(self, patches: Patches) -> None:
        iterator = iterator_class()
        patches.wrap(iterator, "__next__", self._fetch)
        patches.wrap(iterator, "get_next", self._fetch)
        patches.wrap(iterator, "get_next_as_optional", self._wait_for)  # as Keras does

    def _wait_for(self, original: Callable, iterator: Any) -> Any:
        if not tf.executing_eagerly():
            return original(iterator)
        began = time.perf_counter()
        try:
            return original(iterator)
        finally:
            self.waited.publish(time.perf_counter() - began)

    def _fetch(self, original: Callable, iterator: Any) -> Any:
        batch = self._wait_for(original, iterator)
        is_wanted = self.fetched.handlers and tf.executing_eagerly()
        if is_wanted and (fetch := shielded(_describe, iterator, batch)):
            self.fetched.publish(fetch)
        return batch


def _describe(iterator: Any, batch: Any) -> Fetch:
    dataset = dataset_of(iterator)
    starts_pass = not hasattr(iterator, _PASS_ATTRIBUTE)
    if starts_pass:
        length = -1 if dataset is None else int(dataset.cardinality())
        setattr(iterator, _PASS_ATTRIBUTE, length if length > 0 else None)
    shapes = shapes_in(batch)
    # One tensor alone may as well be a single sample.
    is_exact = sum(map(bool, shapes)) > 1
    batches = getattr(iterator, _PASS_ATTRIBUTE)
    return Fetch(
        id(dataset),
        shared_rows(shapes),
        is_exact,
        batches,
        starts_pass,
        False,
        starts_pass and is_new(dataset),
    )


tape_entry = FunctionCalls(tf.GradientTape, "__enter__")
tape_exit = FunctionCalls(tf.GradientTape, "__exit__")
gradients = FunctionCalls(tf.GradientTape, "gradient")
compiled_calls = NestedCalls(type(tf.function(print)), "__call__")
loading = _Loading()
