"""Drives the step: op by op, as a `tf.function`, or as one compiled loop over the block."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow import Tensor

from benchbed.backends.tensorflow.network import Network
from benchbed.backends.tensorflow.toolkit import TensorFlowToolkit
from benchbed.backends.toolkit import ToolkitTrainer
from benchbed.spec import Case, Dataset, Evidence, Inspection, Model
from benchbed.spec.backend import unroll_limit

_ALIGNMENT = 64  # bytes, which TensorFlow's kernels rely on
_SPARSE_ROUTES = {
    "ell": "ELL gathers",
    "csr": "CSR product, gathered gradient",
    "bsr": "batched products of blocks",
}


def _sharing_memory(array: NDArray) -> Tensor:
    """A tensor on the array's own memory, as the other frameworks make one. TensorFlow's usual
    ways copy the data twice."""
    if array.ctypes.data % _ALIGNMENT or not array.flags.c_contiguous:
        return tf.identity(array)
    # DLPack refuses a read-only array, although nothing will write to this one.
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    alias = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return tf.experimental.dlpack.from_dlpack(alias.__dlpack__())


class TensorFlowTrainer(ToolkitTrainer):
    def __init__(self, case: Case, model: Model, data: Dataset, toolkit: TensorFlowToolkit) -> None:
        self.case, self.network, self.toolkit = case, Network(case, model), toolkit
        self.device = self.network.steps.device
        self.streams = case.feed == "stream"
        labels = data.labels.astype(np.int64) if model.loss == "cross-entropy" else data.labels
        self.data: tuple[Any, Any] = data.inputs.astype(case.dtype, copy=False), labels
        if not self.streams and case.task == "train":
            place = tf.identity if case.device != "cpu" else _sharing_memory
            self.data = place(self.data[0]), tf.identity(self.data[1])
        self.loops = case.mode == "tuned" and not self.streams and case.task == "train"
        self.unroll = unroll_limit(case, model) if self.network.uses_xla else 1
        self.forward = self._compile(lambda x: self.network.forward(self.network.named(), x)[0])
        self.step = self._compile(self.network.step if self.streams else self._resident_step)
        self.block = self._compile(self._block)
        self.trace = self._compile(self._trace)
        self.losses: Any = []
        self.steps_queued = 0

    def _compile(self, function: Callable) -> Callable:
        if self.case.mode == "eager":
            return function
        return tf.function(function, jit_compile=self.network.uses_xla, autograph=False)

    def _gather(self, rows: Any) -> tuple[Tensor, Tensor]:
        if self.streams:
            return tf.identity(self.data[0][rows]), tf.identity(self.data[1][rows])
        return tf.gather(self.data[0], rows), tf.gather(self.data[1], rows)

    def _resident_step(self, rows: Tensor) -> Tensor:
        return self.network.step(*self._gather(rows))

    def _block(self, batches: Tensor, count: Tensor) -> Tensor:
        """A loop whose length is an argument, so that one program serves every block."""

        def steps(length: int) -> Callable:
            def body(done: Tensor, losses: Tensor) -> tuple[Tensor, Tensor]:
                places = [done + step for step in range(length)]
                new = [self._resident_step(tf.gather(batches, place)) for place in places]
                return done + length, tf.tensor_scatter_nd_update(
                    losses, [[p] for p in places], new
                )

            return body

        carry = tf.zeros_like(count), tf.zeros(batches.shape[0], self.case.dtype)
        if self.unroll > 1:
            # Each turn of a GPU loop waits for the host, so a turn takes several steps.
            carry = tf.while_loop(
                lambda done, _: done + self.unroll <= count, steps(self.unroll), carry
            )
        return tf.while_loop(lambda done, _: done < count, steps(1), carry)[1]

    def train(self, batches: NDArray) -> None:
        self.steps_queued = len(batches)
        with tf.device(self.device):
            if self.loops:
                # As int64, since TensorFlow keeps int32 tensors in host memory.
                padded = np.zeros((self.case.longest_block, self.case.batch_size), np.int64)
                padded[: len(batches)] = batches
                self.losses = self.block(tf.constant(padded), tf.constant(len(batches)))
            elif self.streams:
                self.losses = tf.stack([self.step(*self._gather(rows)) for rows in batches])
            else:
                # One copy for the block, since each copy to a GPU blocks.
                by_step = tf.unstack(tf.constant(batches, tf.int64))
                self.losses = tf.stack([self.step(rows) for rows in by_step])

    def wait(self) -> NDArray:
        # A GPU runs kernels in order, so this copy follows the last update.
        return self.losses.numpy()[: self.steps_queued]

    def predict(self, inputs: NDArray) -> NDArray:
        with tf.device(self.device):
            return self.forward(tf.constant(inputs)).numpy()

    def state(self) -> Model:
        network = self.network
        params, first, second = (
            [variable.numpy() for variable in group]
            for group in (network.params, network.first, network.second)
        )
        return network.packing.state(params, first, second, int(network.steps.numpy()))

    def holdings(self) -> dict[str, Any]:
        network, named = self.network, self.network.packing.by_name
        return {
            "weights": named(network.params),
            "optimizer": [named(network.first), named(network.second)],
            "data": self.data,
            "structure": network.fixed,
        }

    def evidence(self) -> Evidence:
        network = self.network
        moments = network.first + network.second
        live = network.params + moments
        computed = [self.losses] if self.steps_queued else []
        picks = any(getattr(layer, "entries", None) is not None for layer in network.fixed.values())
        parts = [
            "op by op" if self.case.mode == "eager" else "tf.function",
            "XLA" if network.uses_xla else None,
            "loop over the block" if self.loops else None,
            _SPARSE_ROUTES.get(network.layout),
            "gradient picked from a dense product" if picks and self.case.task == "train" else None,
        ]
        return Evidence(
            device=",".join(sorted(set(map(self.toolkit.device_of, live + computed)))),
            dtype=",".join(sorted({variable.dtype.name for variable in live})),
            layout=network.layout,
            stored_values=sum(variable.shape.num_elements() for variable in network.params),
            optimizer_values=sum(variable.shape.num_elements() for variable in moments),
            tensors=len(network.params),
            technique=", ".join(filter(None, parts)),
        )

    def inspect(self, rows: NDArray) -> Inspection:
        with tf.device(self.device):
            batch = self._gather(rows)
            traced = self.trace(*batch)
        (inputs, labels), (activations, gradients) = tf.nest.map_structure(
            lambda tensor: tensor.numpy(), (batch, traced)
        )
        return Inspection(inputs, labels, activations, self.network.packing.unpack(gradients))

    def _trace(self, inputs: Tensor, labels: Tensor) -> tuple[dict[str, Tensor], list[Tensor]]:
        turn = tf.transpose if self.case.weights == "sparse" else tf.identity
        activations = {
            name: tf.cast(turn(values), self.case.dtype)
            for name, values in self.network.forward(self.network.named(), inputs)[1].items()
        }
        return activations, self.network.differentiate(inputs, labels)[1]
