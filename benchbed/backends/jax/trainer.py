"""Drives the step: op by op, compiled, or as one XLA loop over the block."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from benchbed.backends.jax.network import Fixed, Network, State
from benchbed.backends.jax.sparse import take
from benchbed.backends.jax.toolkit import JaxToolkit
from benchbed.backends.toolkit import ToolkitTrainer
from benchbed.spec import Case, Dataset, Evidence, Inspection, Model
from benchbed.spec.backend import device_name, unroll_limit

Data = tuple[Any, Any]  # inputs and labels

_BYTES_A_COPY, _RUNS_AHEAD = 4 * 2**20, 4
_SPARSE_ROUTES = {
    "ell": "ELL gathers",
    "csr": "BCSR product, gathered gradient",
    "coo": "BCOO",
    "bsr": "batched products of blocks",
}


def _block_options(case: Case) -> dict[str, str] | None:
    """XLA's own candidates for a product are large tiles, made for tensor cores. True float32
    cannot use those cores, and such tiles then take up to a minute to compile, and lose."""
    reads_tiles = jax.__version_info__ >= (0, 11)  # the format is untested on earlier ones
    if not (case.on_gpu and case.precision == "float32" and reads_tiles):
        return None
    tiles = Path(__file__).with_name("float32_tiles.txtpb")
    return {"xla_gpu_gemm_autotuner_override_file": str(tiles)}


class JaxTrainer(ToolkitTrainer):
    def __init__(self, case: Case, model: Model, data: Dataset, toolkit: JaxToolkit) -> None:
        self.case, self.network = case, Network(case, model)
        self.toolkit, self.device = toolkit, toolkit.device
        self.current, self.fixed = jax.device_put(self.network.initial(), self.device)
        self.streams = case.feed == "stream"
        self.data: Data = data.inputs.astype(case.dtype, copy=False), data.labels
        if not self.streams and case.task == "train":
            self.data = jax.device_put(self.data, self.device)
        self.loops = (
            case.mode == "tuned" and case.task == "train" and (case.on_gpu or not self.streams)
        )
        self.unroll = unroll_limit(case, model)
        # Each call from Python costs more than a small step, so a stream sends several at once.
        step_bytes = case.batch_size * self.data[0][0].nbytes
        self.run_length = max(1, min(8, _BYTES_A_COPY // step_bytes))
        in_order = np.arange(self.run_length * case.batch_size, dtype=np.int32)
        self.rows_in_order = jax.device_put(in_order.reshape(self.run_length, -1), self.device)
        self.uploader = ThreadPoolExecutor(min(_RUNS_AHEAD, case.threads or 1))
        self.forward = self._forward
        self.step: Callable = self.network.step if self.streams else self._resident_step
        if case.mode != "eager":
            # In training only the checks predict. Tuning Triton's kernels for them takes seconds.
            is_for_checks = case.on_gpu and case.task == "train"
            options = {"xla_gpu_enable_triton_gemm": False} if is_for_checks else None
            self.forward = jax.jit(self.forward, compiler_options=options)
            self.step = jax.jit(self.step, donate_argnums=0)
        self.block = jax.jit(self._block, donate_argnums=0, compiler_options=_block_options(case))
        self.trace = self._trace if case.mode == "eager" else jax.jit(self._trace)
        self.losses: Any = []
        self.steps_queued = 0

    def _forward(self, params: list[Array], fixed: Fixed, inputs: Array) -> Array:
        return self.network.forward(self.network.named(params), fixed, inputs)[0]

    def _resident_step(
        self, state: State, fixed: Fixed, data: Data, rows: Array
    ) -> tuple[State, Array]:
        return self.network.step(state, fixed, take(data[0], rows), take(data[1], rows))

    def _block(
        self, state: State, fixed: Fixed, data: Data, batches: Array, count: Array
    ) -> tuple[State, Array]:
        """A scan whose length is an argument, so that one program serves every block."""

        def steps(length: int) -> Any:
            def body(turn: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
                state, losses = carry
                rows = lax.dynamic_slice_in_dim(batches, turn * length, length)
                state, new = lax.scan(
                    lambda state, rows: self._resident_step(state, fixed, data, rows),
                    *(state, rows),
                    unroll=True,
                )
                return state, lax.dynamic_update_slice_in_dim(losses, new, turn * length, 0)

            return body

        carry, done = (state, jnp.zeros(len(batches), self.case.dtype)), 0
        if 1 < self.unroll <= len(batches):
            # Each turn of a GPU loop waits for the host, so a turn takes several steps.
            carry = lax.fori_loop(0, count // self.unroll, steps(self.unroll), carry)
            done = count // self.unroll * self.unroll
        return lax.fori_loop(done, count, steps(1), carry)

    def train(self, batches: NDArray) -> None:
        self.steps_queued = len(batches)
        if self.loops and self.streams:
            self._stream(batches)
            return
        if self.loops:
            padded = np.zeros((self.case.longest_block, self.case.batch_size), np.int32)
            padded[: len(batches)] = batches
            arguments = self.fixed, self.data, padded, np.int32(len(batches))
            self.current, self.losses = self.block(self.current, *arguments)
            return
        self.losses = []
        for rows in batches:
            batch = self._gather(rows) if self.streams else (self.data, rows)
            self.current, loss = self.step(self.current, self.fixed, *batch)
            loss.copy_to_host_async()
            self.losses.append(loss)

    def _stream(self, batches: NDArray) -> None:
        """The host gathers and copies runs of steps ahead of the device, on a few threads."""
        runs = np.split(batches, range(self.run_length, len(batches), self.run_length))
        uploads = deque(self.uploader.submit(self._upload, run) for run in runs[:_RUNS_AHEAD])
        self.losses = []
        for index, run in enumerate(runs, _RUNS_AHEAD):
            uploads.extend(self.uploader.submit(self._upload, r) for r in runs[index : index + 1])
            arguments = uploads.popleft().result(), self.rows_in_order, np.int32(len(run))
            self.current, losses = self.block(self.current, self.fixed, *arguments)
            losses.copy_to_host_async()
            self.losses.append(losses)

    def _upload(self, run: NDArray) -> Data:
        rows = np.resize(run, self.rows_in_order.size)  # one shape, so that it compiles once
        data = self.data[0].take(rows, axis=0), self.data[1].take(rows, axis=0)
        return jax.block_until_ready(jax.device_put(data, self.device))

    def _gather(self, rows: NDArray) -> Any:
        if self.streams:
            return self.data[0][rows], self.data[1][rows]
        return take(self.data[0], rows), take(self.data[1], rows)

    def wait(self) -> NDArray:
        jax.block_until_ready(self.current)
        return np.ravel(jax.device_get(self.losses))[: self.steps_queued]

    def predict(self, inputs: NDArray) -> NDArray:
        return np.asarray(self.forward(self.current.params, self.fixed, inputs))

    def state(self) -> Model:
        # New handles on the same buffers, since an array keeps its first copy to the host.
        handles = jax.tree.map(
            lambda a: jax.make_array_from_single_device_arrays(a.shape, a.sharding, [a]),
            self.current,
        )
        params, first, second, step = jax.tree.map(np.array, jax.device_get(handles))
        return self.network.packing.state(params, first, second, int(step))

    def holdings(self) -> dict[str, Any]:
        params, first, second, _ = self.current
        named = self.network.packing.by_name
        return {
            "weights": named(params),
            "optimizer": [named(first), named(second)],
            "data": self.data,
            "structure": self.fixed,
        }

    def evidence(self) -> Evidence:
        params, first, second, _ = self.current
        live = params + first + second
        devices = {device for array in live for device in array.devices()}
        structure = self.fixed.get(self.network.model.layers[0].name)
        layout = "dense" if structure is None else getattr(structure, "layout", "masked")
        technique = "op by op" if self.case.mode == "eager" else "jit"
        if self.loops:
            technique += ", loop over the block"
        if self.case.mode == "tuned" and layout in _SPARSE_ROUTES:
            technique += f", {_SPARSE_ROUTES[layout]}"
        if self.case.task == "train" and getattr(structure, "entries", None) is not None:
            technique += ", gradient picked from a dense product"
        return Evidence(
            device=",".join(sorted(device_name(d.platform, d.id) for d in devices)),
            dtype=",".join(sorted({array.dtype.name for array in live})),
            layout=layout,
            stored_values=sum(array.size for array in params),
            optimizer_values=sum(array.size for array in first + second),
            tensors=len(params),
            technique=technique,
        )

    def inspect(self, rows: NDArray) -> Inspection:
        inputs, labels = jax.device_put(self._gather(rows), self.device)
        activations, gradients = jax.device_get(
            self.trace(self.current.params, self.fixed, inputs, labels)
        )
        gradients = self.network.packing.unpack(gradients)
        return Inspection(np.asarray(inputs), np.asarray(labels), activations, gradients)

    def _trace(self, params: list[Array], fixed: Fixed, inputs: Array, labels: Array) -> Any:
        _, activations = self.network.forward(self.network.named(params), fixed, inputs)
        wide = {name: values.astype(self.case.dtype) for name, values in activations.items()}
        return wide, self.network.differentiate(params, fixed, inputs, labels)[1]
