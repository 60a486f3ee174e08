"""A layer's three products, for dense, masked, sparse and block-sparse weights."""

from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from benchbed.spec import Case, Layer


class Buffers:
    """Arrays for `out=`, kept from step to step. In eager mode every one is new."""

    def __init__(self, case: Case) -> None:
        self._dtype = case.dtype
        self._order: Any = "F" if case.weights == "sparse" else "C"  # SciPy wants feature-major
        self._kept: dict[tuple, NDArray] | None = {} if case.mode == "tuned" else None

    def __call__(self, name: str, *shape: int, order: Any = None, dtype: Any = None) -> NDArray:
        kept, key = ({} if self._kept is None else self._kept), (name, shape)
        if key not in kept:
            kept[key] = np.empty(shape, dtype or self._dtype, order or self._order)
        return kept[key]

    def for_batch(self, size: int) -> list[NDArray]:
        """Those that a step uses. The checks predict on batches of another size."""
        kept = (self._kept or {}).items()
        return [one for (name, shape), one in kept if size in shape or name.endswith(".weight")]


class Dense:
    def __init__(self, layer: Layer, weight: NDArray, buffer: Buffers) -> None:
        self.layer, self.weight, self.buffer = layer, weight, buffer
        self.matrix = weight
        self.mask = layer.pattern.mask(weight.dtype.name) if layer.pattern else None
        self.layout = "dense" if self.mask is None else "masked"

    def product(self, inputs: NDArray) -> NDArray:
        if self.mask is not None:
            masked = self.buffer(self.layer.weight, *self.weight.shape)
            self.matrix = np.multiply(self.weight, self.mask, out=masked)
        outputs = self.buffer(self.layer.name, len(inputs), self.layer.outputs)
        return np.matmul(inputs, self.matrix.T, out=outputs)

    def weight_gradient(self, delta: NDArray, inputs: NDArray, out: NDArray) -> None:
        np.matmul(delta.T, inputs, out=out)
        if self.mask is not None:
            out *= self.mask

    def input_gradient(self, delta: NDArray) -> NDArray:
        out = self.buffer(f"{self.layer.name}.delta", len(delta), self.layer.inputs)
        return np.matmul(delta, self.matrix, out=out)


class Sparse:
    def __init__(self, layer: Layer, values: NDArray, buffer: Buffers, case: Case) -> None:
        assert layer.pattern
        self.buffer, self.row_by_row = buffer, case.mode == "tuned"
        self.stored = layer.pattern.transposed if case.layout == "csc" else layer.pattern
        compressed = values, self.stored.columns, self.stored.row_starts
        if case.layout == "csc":
            self.matrix = scipy.sparse.csc_array(compressed, layer.pattern.shape)
        else:
            self.matrix = scipy.sparse.csr_array(compressed, layer.pattern.shape)
        self.matrix = self.matrix.tocoo() if case.layout == "coo" else self.matrix
        self.transpose = self.matrix.T
        self.matrix.data = self.transpose.data = values  # SciPy copies a view of a long vector
        self.layout = self.matrix.format
        spans = list(pairwise(self.stored.row_starts.tolist()))
        self.rows = [(slice(a, b), self.stored.columns[a:b].astype(np.intp)) for a, b in spans]
        self.longest_row = max(b - a for a, b in spans)

    def product(self, inputs: NDArray) -> NDArray:
        return (self.matrix @ inputs.T).T

    def weight_gradient(self, delta: NDArray, inputs: NDArray, out: NDArray) -> None:
        left, right = (inputs.T, delta.T) if self.layout == "csc" else (delta.T, inputs.T)
        if not self.row_by_row:
            np.einsum("nb,nb->n", left[self.stored.rows], right[self.stored.columns], out=out)
            return
        gathered = self.buffer("gathered", self.longest_row, len(delta), order="C")
        for (span, columns), vector in zip(self.rows, left, strict=True):
            right.take(columns, 0, gathered[: len(columns)], "clip").dot(vector, out[span])

    def input_gradient(self, delta: NDArray) -> NDArray:
        return (self.transpose @ delta.T).T


class BlockSparse:
    """A dense product for each kept block. Feature-major, a block's rows lie side by side in
    memory, so nothing has to be gathered."""

    layout = "bsr"

    def __init__(self, layer: Layer, values: NDArray, buffer: Buffers) -> None:
        assert layer.pattern and layer.pattern.blocks
        self.layer, self.buffer = layer, buffer
        self.size, grid = layer.pattern.blocks.size, layer.pattern.blocks.grid
        self.blocks: list[tuple[NDArray, slice, slice]] = []
        for block, row, column in zip(values, grid.rows, grid.columns, strict=True):
            outputs, inputs = self._span(row, layer.outputs), self._span(column, layer.inputs)
            inside = block[: outputs.stop - outputs.start, : inputs.stop - inputs.start]
            self.blocks.append((inside, outputs, inputs))
        self.transposed = [(block.T, inputs, outputs) for block, outputs, inputs in self.blocks]

    def _span(self, index: int, width: int) -> slice:
        return slice(index * self.size, min((index + 1) * self.size, width))

    def _times(
        self, blocks: list[tuple[NDArray, slice, slice]], dense: NDArray, out: NDArray
    ) -> None:
        term = self.buffer("term", self.size, dense.shape[1], order="C")
        out.fill(0)
        for block, written, read in blocks:
            out[written] += np.matmul(block, dense[read], out=term[: len(block)])

    def product(self, inputs: NDArray) -> NDArray:
        outputs = self.buffer(self.layer.name, len(inputs), self.layer.outputs)
        self._times(self.blocks, inputs.T, outputs.T)
        return outputs

    def weight_gradient(self, delta: NDArray, inputs: NDArray, out: NDArray) -> None:
        for gradient, (block, rows, columns) in zip(out, self.blocks, strict=True):
            inside = gradient[: block.shape[0], : block.shape[1]]
            np.matmul(delta[:, rows].T, inputs[:, columns], out=inside)

    def input_gradient(self, delta: NDArray) -> NDArray:
        out = self.buffer(f"{self.layer.name}.delta", len(delta), self.layer.inputs)
        self._times(self.transposed, delta.T, out.T)
        return out
