"""The route for any other model, and for predictions: library products in a CUDA graph."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import cupy
import cupyx
import numpy as np
from numpy.typing import NDArray

from benchbed.backends.native.layout import Card
from benchbed.backends.native.network import THREADS, Network
from benchbed.spec import Dataset

_LIBRARY_TILE = 128 * 64  # about the outputs that one of cuBLAS's thread blocks makes
_SHORTEST_PART = 64  # samples


def _capture(queue: Callable[[], None]) -> Any:
    stream = cupy.cuda.get_current_stream()
    stream.begin_capture()
    queue()
    return stream.end_capture()


class GraphRoute:
    technique = "CUDA graph, cuBLAS products, fused update"

    def __init__(self, network: Network, card: Card, data: Dataset) -> None:
        self._network, self._storage = network, network.storage
        if network.sparse:
            self.technique = "CUDA graph, CSR kernels, fused update"
        case, count = self._storage.case, self._storage.params.size
        self._data, self._labels = cupy.asarray(data.inputs), cupy.asarray(data.labels)
        self._values, self._deltas = (network.activations(case.batch_size) for _ in range(2))
        self._gradients = cupy.zeros((self._parts(card), count), cupy.float32)
        self._cursor = cupy.zeros(2, cupy.int32)
        self._mask = self._make_mask() if case.weights == "masked" else None
        self._side_stream = cupy.cuda.Stream(non_blocking=True)
        self._differentiate()  # libraries set themselves up first, which cannot be captured
        cupy.cuda.Device().synchronize()
        self._graph = _capture(self._step)

    def holdings(self) -> dict[str, Any]:
        return {
            "gradients": self._gradients,
            "activations": self._values,
            "data": [self._data, self._labels],
            "buffers": [self._deltas, self._mask],
        }

    def _parts(self, card: Card) -> int:
        """A small layer's gradient has too few tiles to fill the card, so split the batch."""
        network, batch = self._network, self._storage.case.batch_size
        dense = [x.inputs * x.outputs for x in network.layers if x not in network.sparse]
        wanted = 2 * card.multiprocessors / math.ceil(max(dense, default=2**40) / _LIBRARY_TILE)
        most = int(min(wanted, 8, batch / _SHORTEST_PART))
        return max((parts for parts in range(1, most + 1) if batch % parts == 0), default=1)

    def _make_mask(self) -> Any:
        mask = np.ones(self._storage.params.size, bool)
        for layer in self._network.layers:
            if layer.pattern:
                kept = layer.pattern.mask("bool").ravel()
                self._network.tensor(layer.weight, mask)[: kept.size] = kept
        return cupy.asarray(mask)

    @contextmanager
    def _off_critical_path(self) -> Iterator[None]:
        main = cupy.cuda.get_current_stream()
        self._side_stream.wait_event(main.record())
        self._side_stream.use()
        yield
        main.use()

    def _differentiate(self) -> None:
        network, storage, values, deltas = self._network, self._storage, self._values, self._deltas
        batch, last = storage.case.batch_size, network.layers[-1]
        network.gather(self._data, storage.batches, self._cursor, values[0])
        for depth, layer in enumerate(network.layers):
            network.forward(layer, values[depth], values[depth + 1], with_bias=layer is not last)
        network.launch(
            *("cross_entropy", (math.ceil(batch / 32),), (32,)),
            *(values[-1], network.tensor(last.bias), self._labels, storage.batches, self._cursor),
            *(batch, last.outputs, deltas[-1], storage.losses),
        )
        for depth, layer in reversed(list(enumerate(network.layers))):
            bias_gradient = network.tensor(layer.bias, self._gradients[0])
            finish = "finish_deltas", (layer.outputs,), (THREADS,), deltas[depth + 1]
            if layer.relu:
                network.launch(*finish, values[depth + 1], batch, bias_gradient)
            with self._off_critical_path() if depth else nullcontext():
                if not layer.relu:
                    network.launch(*finish, None, batch, bias_gradient)
                network.gradient(layer, deltas[depth + 1], values[depth], self._gradients)
            if depth:
                network.backward(layer, deltas[depth + 1], deltas[depth])
        if len(network.layers) > 1:
            cupy.cuda.get_current_stream().wait_event(self._side_stream.record())

    def _step(self) -> None:
        self._differentiate()
        parts, count = self._gradients.shape
        self._network.launch(
            *("update", (math.ceil(count / THREADS),), (THREADS,)),
            *(*self._storage.trained, self._gradients, parts, self._mask, count),
            *(self._storage.rules, self._cursor),
        )

    def launch(self, steps: int) -> None:
        self._cursor.data.memset_async(0, self._cursor.nbytes)
        for _ in range(steps):
            self._graph.launch()


class Predictor:
    """The forward pass for one number of rows, with its copies from and to the host."""

    def __init__(self, network: Network, rows: int) -> None:
        self._network, self._values = network, network.activations(rows)
        self._inputs = cupyx.zeros_pinned((rows, network.layers[0].inputs), np.float32)
        self._logits = cupyx.zeros_pinned(self._values[-1].shape, np.float32)
        self._rows = cupy.empty(self._inputs.shape, cupy.float32)
        self._queue()
        cupy.cuda.get_current_stream().synchronize()
        self._graph = _capture(self._queue)

    def _queue(self) -> None:
        network, values, runtime = self._network, self._values, cupy.cuda.runtime
        stream = cupy.cuda.get_current_stream().ptr
        runtime.memcpyAsync(
            self._rows.data.ptr,
            self._inputs.ctypes.data,
            self._inputs.nbytes,
            runtime.memcpyHostToDevice,
            stream,
        )
        network.gather(self._rows, None, None, values[0])
        for depth, layer in enumerate(network.layers):
            network.forward(layer, values[depth], values[depth + 1])
        runtime.memcpyAsync(
            self._logits.ctypes.data,
            values[-1].data.ptr,
            self._logits.nbytes,
            runtime.memcpyDeviceToHost,
            stream,
        )

    def __call__(self, inputs: NDArray) -> NDArray:
        self._inputs[...] = inputs
        self._graph.launch()
        cupy.cuda.get_current_stream().synchronize()
        return self._logits.T.copy()
