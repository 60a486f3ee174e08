"""The events of Keras's training loops, layers and optimisers, on any of its backends."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import keras

from benchbed.observer.events import Event, FunctionCalls, NestedCalls, Source
from benchbed.observer.keras.private import epoch_enumeration, reads_arrays
from benchbed.observer.patches import Patches


class _Loading(Source):
    """On TensorFlow, a batch is taken from `tf.data`, whose own events tell of that."""

    def __init__(self) -> None:
        super().__init__()
        self.pass_began = Event(self)  # with whether the data are arrays in memory
        self.waited = Event(self)  # with the seconds
        self.fetched = Event(self)  # with the batch

    def install(self, patches: Patches) -> None:
        patches.wrap(*epoch_enumeration(), self._enumerate)

    def _enumerate(self, original: Callable, epochs: Any) -> Iterator:
        self.pass_began.publish(reads_arrays(epochs))
        is_tensorflow = keras.backend.backend() == "tensorflow"
        for *numbers, batches in original(epochs):
            yield *numbers, batches if is_tensorflow else _WatchedBatches(batches, self)


class _WatchedBatches:
    def __init__(self, batches: Iterator, loading: _Loading) -> None:
        self._batches = batches
        self._loading = loading

    def __iter__(self) -> "_WatchedBatches":
        return self

    def __next__(self) -> Any:
        began = time.perf_counter()
        try:
            batch = next(self._batches)
        finally:
            self._loading.waited.publish(time.perf_counter() - began)
        self._loading.fetched.publish(batch)
        return batch


class _Compiling(Source):
    def __init__(self) -> None:
        super().__init__()
        self.began = Event(self)  # with the keywords of a model's `compile`, which may be changed

    def install(self, patches: Patches) -> None:
        patches.wrap(keras.Model, "compile", self._compile)

    def _compile(self, original: Callable, *arguments: Any, **keywords: Any) -> Any:
        self.began.publish(keywords)
        return original(*arguments, **keywords)


# These patch the list that calls the callbacks. A callback of our own would make Keras wait for the
# device in every step, or be called on another thread.
epoch_begins = FunctionCalls(keras.callbacks.CallbackList, "on_epoch_begin")
batch_ends = FunctionCalls(keras.callbacks.CallbackList, "on_train_batch_end")
epoch_ends = FunctionCalls(keras.callbacks.CallbackList, "on_epoch_end")
evaluation = NestedCalls(keras.Model, "evaluate")
single_batches = FunctionCalls(keras.Model, "train_on_batch")
layer_calls = NestedCalls(keras.layers.Layer, "__call__")
optimizer_creation = FunctionCalls(keras.optimizers.Optimizer, "__init__")
updates = FunctionCalls(keras.optimizers.Optimizer, "apply")
loading = _Loading()
compiling = _Compiling()
