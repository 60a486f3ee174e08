"""The adapter's uses of torch's private API. A test fails when one goes."""

import sys
from typing import Any

import torch
from torch import Tensor

from benchbed.spec import BETA1, BETA2, EPSILON


def addmm_relu(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return torch._addmm_activation(bias, left, right)


def add_scaled(targets: list[Tensor], terms: list[Tensor], factor: float) -> None:
    torch._foreach_add_(targets, terms, alpha=factor)


def fused_adam(
    params: list[Tensor],
    gradients: list[Tensor],
    first: list[Tensor],
    second: list[Tensor],
    step: Tensor,
    learning_rate: float,
) -> None:
    """The kernel behind Adam(fused=True), without seconds spent importing the compiler."""
    torch._fused_adam_(
        *(params, gradients, first, second, [], [step] * len(params)),
        lr=learning_rate,
        beta1=BETA1,
        beta2=BETA2,
        eps=EPSILON,
        weight_decay=0.0,
        amsgrad=False,
        maximize=False,
    )


def onednn_linear(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False
) -> Tensor:
    """`inputs @ weight.T + bias` by oneDNN, on ordinary tensors. The public way to this kernel
    needs its operands converted to another layout and back."""
    activation = "relu" if relu else "none"
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, activation, [], "")


def compile_seconds() -> float:
    """Spent in `torch.compile` so far."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities.calculate_time_spent()["total_wall_time"] if utilities else 0.0


def is_in_custom_function() -> bool:
    """Its forward pass runs without forward-mode gradients too, which `no_grad` leaves on."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def inner_schedulers(scheduler: Any) -> list[Any]:
    """Those that a sequence or a chain of schedulers steps itself."""
    return getattr(scheduler, "_schedulers", [])
