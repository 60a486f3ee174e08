"""Counts the arithmetic of an untimed torch step."""

from collections.abc import Callable
from typing import Any

import torch

from benchbed.observer.torch import private
from benchbed.probes import handoff

_PRODUCTS = ("mm", "mv", "matmul", "linear", "conv")


def count_flops(work: Callable[[], object]) -> int | str:
    """The FLOPs of `work`, or why they cannot be counted."""
    from torch.utils.flop_counter import FlopCounterMode

    sparse_products = []

    def note(operator: Any, arguments: tuple, _: Any) -> None:
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        is_sparse = any(tensor.layout != torch.strided for tensor in tensors)
        if is_sparse and any(name in str(operator) for name in _PRODUCTS):
            sparse_products.append(operator)

    with (
        handoff.entered(FlopCounterMode(display=False)) as counter,
        handoff.entered(private.watching_operators(note)),
    ):
        work()
    if sparse_products:
        return "the step has sparse products, which torch's counter would count as dense ones"
    return counter.get_total_flops() or "torch's counter knows none of the step's operators"
