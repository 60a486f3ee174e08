"""Mode tuned's layers, each with its backward pass written out.

Activations are `(batch, features)`. Around sparse layers they are stored feature-major, on which
the sparse kernels run up to ten times faster.
"""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from benchbed.backends.choices import is_faster
from benchbed.backends.torch import private
from benchbed.backends.torch.trainer import LAYOUTS
from benchbed.spec import Case, Layer, Pattern

_PADDING_PAYS_FROM = 2**20  # input values in a batch


def feature_major(inputs: Tensor) -> Tensor:
    if inputs.is_cuda:
        return inputs.T.contiguous().T
    # On the CPU, a channels-last shuffle is torch's only vectorised transposition.
    channels = inputs.reshape(1, -1, 1, 1).to(memory_format=torch.channels_last)
    return F.channel_shuffle(channels, len(inputs)).view(-1, len(inputs)).T


class TunedLayer(ABC):
    layout: str

    @abstractmethod
    def forward(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def weight_gradient(self, delta: Tensor, inputs: Tensor) -> None: ...

    @abstractmethod
    def delta_below(self, delta: Tensor, inputs: Tensor) -> Tensor:
        """The input gradient, taken back through the ReLU that made the inputs."""


class UnfusedLayer(TunedLayer):
    """The ReLU's derivative is an operator of its own."""

    @abstractmethod
    def input_gradient(self, delta: Tensor, inputs: Tensor) -> Tensor: ...

    def delta_below(self, delta: Tensor, inputs: Tensor) -> Tensor:
        below = self.input_gradient(delta, inputs)
        return torch.ops.aten.threshold_backward.grad_input(below, inputs, 0, grad_input=below)


class Dense(UnfusedLayer):
    def __init__(self, layer: Layer, weight: Tensor, bias: Tensor, gradient: Tensor) -> None:
        self.relu, self.weight, self.bias, self.gradient = layer.relu, weight, bias, gradient
        self.mask = weight.new_tensor(layer.pattern.mask("float32")) if layer.pattern else None
        self.layout = "masked" if layer.pattern else "dense"
        self.matrix = weight

    def forward(self, inputs: Tensor) -> Tensor:
        matrix = self.weight if self.mask is None else self.weight * self.mask
        self.matrix, bias = matrix.to(inputs.dtype), self.bias.to(inputs.dtype)
        linear = private.addmm_relu if self.relu else torch.addmm
        return linear(bias, inputs, self.matrix.T)

    def weight_gradient(self, delta: Tensor, inputs: Tensor) -> None:
        if delta.dtype == self.gradient.dtype:
            torch.mm(delta.T, inputs, out=self.gradient)
        elif delta.is_cuda:
            # cuBLAS sums in float32, and can write those sums without a copy in between.
            torch.mm(delta.T, inputs, out_dtype=self.gradient.dtype, out=self.gradient)
        else:
            self.gradient.copy_(delta.T @ inputs)
        if self.mask is not None:
            self.gradient *= self.mask

    def input_gradient(self, delta: Tensor, inputs: Tensor) -> Tensor:
        return delta @ self.matrix if inputs.is_contiguous() else (self.matrix.T @ delta.T).T


class OneDnnDense(Dense):
    """torch sends a product to MKL, which on some CPUs takes twice as long as its own oneDNN."""

    def forward(self, inputs: Tensor) -> Tensor:
        self.matrix = self.weight if self.mask is None else self.weight * self.mask
        return private.onednn_linear(inputs, self.matrix, self.bias, self.relu)

    def weight_gradient(self, delta: Tensor, inputs: Tensor) -> None:
        gradient = private.onednn_linear(feature_major(delta).T, inputs.T)
        if self.mask is None:
            self.gradient.copy_(gradient)
        else:
            torch.mul(gradient, self.mask, out=self.gradient)

    def input_gradient(self, delta: Tensor, inputs: Tensor) -> Tensor:
        return private.onednn_linear(delta, self.matrix.T)


class PaddedDense(Dense):
    """cuBLAS has its fast bfloat16 kernels only for widths that 8 divides, and a classifier's
    output layer has 10. This one multiplies by a copy of the weights with rows of zeros added."""

    def __init__(self, layer: Layer, weight: Tensor, bias: Tensor, gradient: Tensor) -> None:
        super().__init__(layer, weight, bias, gradient)
        self.outputs = layer.outputs
        self.padding = -layer.outputs % 8
        width = layer.outputs + self.padding
        self.matrix = weight.new_zeros(width, layer.inputs, dtype=torch.bfloat16)
        self.padded_bias = bias.new_zeros(width, dtype=torch.bfloat16)

    def forward(self, inputs: Tensor) -> Tensor:
        self.matrix[: self.outputs] = self.weight
        self.padded_bias[: self.outputs] = self.bias
        return torch.addmm(self.padded_bias, inputs, self.matrix.T)[:, : self.outputs]

    def weight_gradient(self, delta: Tensor, inputs: Tensor) -> None:
        padded = F.pad(delta, (0, self.padding))
        gradient = torch.mm(padded.T, inputs, out_dtype=self.gradient.dtype)
        self.gradient.copy_(gradient[: self.outputs])

    def input_gradient(self, delta: Tensor, inputs: Tensor) -> Tensor:
        return super().input_gradient(F.pad(delta, (0, self.padding)), inputs)


def _gains_from_padding(case: Case, layer: Layer) -> bool:
    if not case.on_gpu or case.precision != "bfloat16" or layer.relu or layer.pattern:
        return False
    return layer.outputs % 8 != 0 and layer.inputs * case.batch_size >= _PADDING_PAYS_FROM


def fastest_dense(case: Case, layer: Layer, is_first: bool, *tensors: Tensor) -> Dense:
    if _gains_from_padding(case, layer):
        return PaddedDense(layer, *tensors)
    usual = Dense(layer, *tensors)
    has_choice = not case.on_gpu and case.precision == "float32" and case.weights != "sparse"
    if not (has_choice and torch.backends.mkldnn.is_available()):
        return usual
    inputs, delta = (torch.ones(case.batch_size, size) for size in (layer.inputs, layer.outputs))

    def products(dense: Dense) -> None:
        dense.forward(inputs)
        if case.task == "train":
            dense.weight_gradient(delta, inputs)
        if case.task == "train" and not is_first:
            dense.input_gradient(delta, inputs)

    rival = OneDnnDense(layer, *tensors)
    facts = torch.__version__, case.task, case.batch_size, layer.inputs, layer.outputs, case.threads
    name = "-".join(map(str, ("torch", *facts, is_first)))
    return rival if is_faster(name, lambda: products(rival), lambda: products(usual)) else usual


class _Csr:
    """A CSR matrix over a live vector of values, or over a reordered copy of one."""

    def __init__(self, pattern: Pattern, values: Tensor, order: Tensor | None = None) -> None:
        self.source, self.order = values, order
        self.values = values if order is None else values.index_select(0, order)
        self.starts = torch.tensor(pattern.row_starts, device=values.device)
        self.columns = torch.tensor(pattern.columns, device=values.device)
        self.matrix = torch.sparse_csr_tensor(self.starts, self.columns, self.values, pattern.shape)

    def times(self, dense: Tensor) -> Tensor:
        if self.order is not None:
            torch.index_select(self.source, 0, self.order, out=self.values)
        if dense.is_cuda:
            out = dense.new_empty(self.matrix.shape[0], dense.shape[1])
            return torch.addmm(out, self.matrix, dense, beta=0, out=out)
        # A weighted bag of rows is the same product, by a much faster CPU kernel.
        return F.embedding_bag(
            self.columns,
            dense,
            self.starts,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )


class Sparse(UnfusedLayer):
    def __init__(
        self, layer: Layer, values: Tensor, bias: Tensor, gradient: Tensor, by_column: bool
    ) -> None:
        assert layer.pattern
        self.relu, self.bias, self.by_column = layer.relu, bias, by_column
        pattern = layer.pattern.transposed if by_column else layer.pattern
        stored = _Csr(pattern, values)
        derived = _Csr(
            pattern.transposed, values, torch.tensor(pattern.column_order).to(bias.device)
        )
        self.weight, self.transpose = (derived, stored) if by_column else (stored, derived)
        self.gradient = _Csr(pattern, gradient).matrix
        self.layout = LAYOUTS[(stored.matrix.t() if by_column else stored.matrix).layout]

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.weight.times(inputs.T.contiguous()).T.add_(self.bias)
        return outputs.relu_() if self.relu else outputs

    def weight_gradient(self, delta: Tensor, inputs: Tensor) -> None:
        left, right = (inputs, delta) if self.by_column else (delta, inputs)
        left, right = left.T.contiguous(), right.T.contiguous()
        torch.sparse.sampled_addmm(self.gradient, left, right.T, beta=0, out=self.gradient)

    def input_gradient(self, delta: Tensor, inputs: Tensor) -> Tensor:
        return self.transpose.times(delta.T.contiguous()).T
