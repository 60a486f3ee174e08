"""Block-sparse layers from ordinary operators: a batched product over gathered blocks."""

from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from benchbed.backends.torch.layers import TunedLayer, UnfusedLayer
from benchbed.spec import Case, Layer, Pattern

_KERNEL_BLOCK_SIZES = (16, 32, 64, 128)


class BlockGrid:
    """Moves between `(batch, features)` and `(kept blocks, block size, batch)`."""

    def __init__(self, pattern: Pattern, device: torch.device) -> None:
        assert pattern.blocks
        self.outputs, self.inputs = pattern.shape
        self.size = pattern.blocks.size
        self.rows = torch.tensor(pattern.blocks.grid.rows, dtype=torch.int64, device=device)
        self.columns = torch.tensor(pattern.blocks.grid.columns, dtype=torch.int64, device=device)

    def gather(self, dense: Tensor, indices: Tensor) -> Tensor:
        by_feature = dense.T
        if missing := -len(by_feature) % self.size:
            by_feature = F.pad(by_feature, (0, 0, 0, missing))
        return by_feature.reshape(-1, self.size, len(dense)).index_select(0, indices)

    def add_up(self, terms: Tensor, indices: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        """The sums are made in the weights' type, as they are inside a dense product."""
        sums = terms.new_zeros(-(-width // self.size), *terms.shape[1:], dtype=dtype)
        sums.index_add_(0, indices, terms.to(dtype))
        return sums.flatten(0, 1)[:width].T.to(terms.dtype)

    def product(self, values: Tensor, inputs: Tensor) -> Tensor:
        terms = torch.bmm(values, self.gather(inputs, self.columns))
        return self.add_up(terms, self.rows, self.outputs, values.dtype)


class BatchedBlocks(UnfusedLayer):
    layout = "bsr"

    def __init__(self, layer: Layer, values: Tensor, bias: Tensor, gradient: Tensor) -> None:
        assert layer.pattern
        self.relu, self.values, self.bias, self.gradient = layer.relu, values, bias, gradient
        self.grid = BlockGrid(layer.pattern, values.device)

    def forward(self, inputs: Tensor) -> Tensor:
        grid = self.grid
        self.blocks = self.values.to(inputs.dtype)
        self.gathered = grid.gather(inputs, grid.columns)
        terms = torch.bmm(self.blocks, self.gathered)
        outputs = grid.add_up(terms, grid.rows, grid.outputs, self.values.dtype).add_(self.bias)
        return outputs.relu_() if self.relu else outputs

    def weight_gradient(self, delta: Tensor, inputs: Tensor) -> None:
        deltas = self.grid.gather(delta, self.grid.rows)
        if deltas.dtype == self.gradient.dtype:
            torch.bmm(deltas, self.gathered.mT, out=self.gradient)
        else:
            self.gradient.copy_(torch.bmm(deltas, self.gathered.mT))

    def input_gradient(self, delta: Tensor, inputs: Tensor) -> Tensor:
        grid = self.grid
        terms = torch.bmm(self.blocks.mT, grid.gather(delta, grid.rows))
        return grid.add_up(terms, grid.columns, grid.inputs, self.values.dtype)


def has_kernels(case: Case) -> bool:
    """Whether mode tuned has Triton kernels for the case's blocks."""
    if not (case.on_gpu and case.stores_blocks and case.dtype == "float32"):
        return False
    return case.block_size in _KERNEL_BLOCK_SIZES and bool(find_spec("triton"))


def block_layer(case: Case, layer: Layer, *tensors: Tensor) -> TunedLayer:
    if not has_kernels(case):
        return BatchedBlocks(layer, *tensors)
    from benchbed.backends.torch.block_kernels import KernelBlocks

    return KernelBlocks(case, layer, *tensors)
