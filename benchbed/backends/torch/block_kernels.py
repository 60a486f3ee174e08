"""A block-sparse layer's three products as Triton kernels, on `(batch, features)` activations.

Nothing is gathered: a kernel reads each block's inputs where they lie. The bias, the ReLU and its
derivative are applied while the sums are still in registers. The batch size and the widths are
ordinary arguments, so that layers and cases share their compiled kernels.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from benchbed.backends.torch.layers import TunedLayer
from benchbed.spec import Case, Layer

# Up to about this many, each block has a multiprocessor to itself, and gains from longer loads.
_FEW_BLOCKS = 132


@triton.jit
def _load_tile(
    matrix: tl.tensor,
    samples: tl.tensor,
    features: tl.tensor,
    batch_size: int,
    width: int,
) -> tl.tensor:
    is_inside = (samples[:, None] < batch_size) & (features[None, :] < width)
    return tl.load(matrix + samples[:, None] * width + features[None, :], is_inside, 0.0)


@triton.jit
def _product(
    dense: tl.tensor,
    blocks: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    batch_size: int,
    read_width: int,
    out_width: int,
    READ_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    RELU: tl.constexpr,
    SIZE: tl.constexpr,
    SAMPLES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program makes one block of features for some samples, from the blocks that feed it.

    Forward, it adds `bias`. Backward, `order` lists the blocks by column, and the result is zero
    wherever `gate` is.
    """
    inside = tl.arange(0, SIZE)
    target = tl.program_id(0)
    samples = tl.program_id(1).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES)
    total = tl.zeros((SAMPLES, SIZE), tl.float32)
    for entry in range(tl.load(starts + target), tl.load(starts + target + 1)):
        read = tl.load(sources + entry) * SIZE + inside
        tile = _load_tile(dense, samples, read, batch_size, read_width)
        first = (entry if order is None else tl.load(order + entry)) * SIZE * SIZE
        block = tl.load(
            blocks + first + inside[:, None] * READ_STRIDE + inside[None, :] * OUT_STRIDE
        )
        total = tl.dot(tile, block, total, input_precision=PRECISION)

    features = target * SIZE + inside
    if bias is not None:
        total += tl.load(bias + features, features < out_width, 0.0)[None, :]
    if RELU:
        total = tl.maximum(total, 0.0, propagate_nan=tl.PropagateNan.ALL)
    result = total.to(out.dtype.element_ty)
    if gate is not None:
        result = tl.where(
            _load_tile(gate, samples, features, batch_size, out_width) <= 0, 0.0, result
        )
    is_inside = (samples[:, None] < batch_size) & (features[None, :] < out_width)
    tl.store(out + samples[:, None] * out_width + features[None, :], result, is_inside)


@triton.jit
def _weight_gradient(
    delta: tl.tensor,
    inputs: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    batch_size: int,
    output_width: int,
    input_width: int,
    SIZE: tl.constexpr,
    SAMPLES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program makes the gradient of one block."""
    inside = tl.arange(0, SIZE)
    block = tl.program_id(0)
    own_outputs = tl.load(rows + block) * SIZE + inside
    own_inputs = tl.load(columns + block) * SIZE + inside
    total = tl.zeros((SIZE, SIZE), tl.float32)
    for first in range(0, batch_size, SAMPLES):
        samples = first + tl.arange(0, SAMPLES).to(tl.int64)
        left = _load_tile(delta, samples, own_outputs, batch_size, output_width)
        right = _load_tile(inputs, samples, own_inputs, batch_size, input_width)
        total = tl.dot(tl.trans(left), right, total, input_precision=PRECISION)
    tl.store(out + block * SIZE * SIZE + inside[:, None] * SIZE + inside[None, :], total)


class Tiling(NamedTuple):
    samples: int
    warps: int
    stages: int


def _largest_blocks_tiling(case: Case) -> Tiling:
    """For blocks of 128. It fits the 99 KB of shared memory that consumer GPUs have."""
    if case.precision == "bfloat16":
        return Tiling(64, 8, 2)
    return Tiling(32, 8, 1)


def product_tiling(case: Case) -> Tiling:
    """The tilings are the fastest of a search on an H200, with blocks of 64."""
    if case.block_size == 128:
        return _largest_blocks_tiling(case)
    if case.precision == "float32":
        return Tiling(64, 4, 2)
    if case.precision == "bfloat16" and case.batch_size <= 512:
        return Tiling(64, 4, 5)
    return Tiling(128, 4, 2)


def gradient_tiling(case: Case, blocks: int) -> Tiling:
    if case.block_size == 128:
        return _largest_blocks_tiling(case)
    if case.precision == "float32":
        return Tiling(32, 4, 2)
    if case.precision == "tf32":
        # With four warps, Triton picks an instruction that is slow on transposed tf32 operands.
        return Tiling(64, 2, 2)
    if blocks <= _FEW_BLOCKS and case.batch_size > 512:
        return Tiling(128, 4, 3)
    return Tiling(64, 4, 3)


class KernelBlocks(TunedLayer):
    layout = "bsr"

    def __init__(
        self, case: Case, layer: Layer, values: Tensor, bias: Tensor, gradient: Tensor
    ) -> None:
        assert layer.pattern and layer.pattern.blocks
        self.case, self.relu = case, layer.relu
        self.values, self.bias, self.gradient = values, bias, gradient
        self.outputs = layer.outputs
        grid = layer.pattern.blocks.grid

        def place(indices: NDArray) -> Tensor:
            return torch.tensor(indices, device=values.device)

        self.rows, self.columns = place(grid.rows), place(grid.columns)
        self.by_row = place(grid.row_starts), self.columns, None
        self.by_column = (
            place(grid.transposed.row_starts),
            place(grid.transposed.columns),
            place(grid.column_order),
        )

    def _settings(self, tiling: Tiling) -> dict[str, object]:
        return {
            "SIZE": self.case.block_size,
            "SAMPLES": tiling.samples,
            "PRECISION": "tf32" if self.case.precision == "tf32" else "ieee",
            "num_warps": tiling.warps,
            "num_stages": tiling.stages,
        }

    def _arranged(self, blocks: Tensor) -> Tensor:
        """`blocks` are `(kept, features read, features made)`. In bfloat16, tensor cores take
        either order in memory. In the other precisions, the wrong order halves the speed."""
        if self.case.precision == "float32":
            return blocks.contiguous()
        if self.case.precision == "tf32":
            return blocks.mT.contiguous().mT
        return blocks

    def _times(
        self,
        dense: Tensor,
        blocks: Tensor,
        index: tuple,
        width: int,
        bias: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        blocks = self._arranged(blocks)
        tiling = product_tiling(self.case)
        out = dense.new_empty(len(dense), width)
        programs = len(index[0]) - 1, triton.cdiv(len(dense), tiling.samples)
        _product[programs](
            *(dense.contiguous(), blocks, *index, bias, gate, out),
            batch_size=len(dense),
            read_width=dense.shape[1],
            out_width=width,
            READ_STRIDE=blocks.stride(1),
            OUT_STRIDE=blocks.stride(2),
            RELU=self.relu and bias is not None,
            **self._settings(tiling),
        )
        return out

    def forward(self, inputs: Tensor) -> Tensor:
        self.blocks = self.values.to(inputs.dtype)
        return self._times(inputs, self.blocks.mT, self.by_row, self.outputs, bias=self.bias)

    def weight_gradient(self, delta: Tensor, inputs: Tensor) -> None:
        _weight_gradient[(len(self.rows),)](
            *(delta.contiguous(), inputs.contiguous(), self.rows, self.columns, self.gradient),
            batch_size=len(delta),
            output_width=delta.shape[1],
            input_width=inputs.shape[1],
            **self._settings(gradient_tiling(self.case, len(self.rows))),
        )

    def delta_below(self, delta: Tensor, inputs: Tensor) -> Tensor:
        return self._times(delta, self.blocks, self.by_column, inputs.shape[1], gate=inputs)
