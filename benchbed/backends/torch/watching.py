"""Watches an untimed torch step, for the inputs of its models and for its arithmetic."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from benchbed.backends.toolkit import ModelCall
from benchbed.backends.torch import private

_PRODUCTS = ("mm", "mv", "matmul", "linear", "conv")


@contextmanager
def model_calls(trains: bool, is_compiled: bool) -> Iterator[list[ModelCall]]:
    """Collects the outermost calls of modules that have weights.

    In training, calls without gradients are left out: they are evaluation, or a teacher's.
    """
    calls: list[ModelCall] = []
    depth = 0

    def has_weights(module: torch.nn.Module) -> bool:
        return next(module.parameters(), None) is not None

    def enter(module: torch.nn.Module, _: Any) -> None:
        nonlocal depth
        depth += has_weights(module)

    def leave(module: torch.nn.Module, arguments: tuple, *others: Any) -> None:
        nonlocal depth
        if not has_weights(module):
            return
        depth -= 1
        keywords = others[0] if len(others) == 2 else {}  # torch omits them after an exception
        if depth == 0 and (torch.is_grad_enabled() or not trains):
            calls.append(ModelCall(id(module), {"arguments": arguments, "keywords": keywords}))

    with ExitStack() as stack:
        if is_compiled:  # the hooks would otherwise be skipped, or make it compile again
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*global hooks")
        stack.enter_context(register_module_forward_pre_hook(enter))
        stack.enter_context(register_module_forward_hook(leave, with_kwargs=True, always_call=True))
        yield calls


def count_flops(work: Callable[[], object]) -> int | str:
    """The FLOPs of `work`, or why they cannot be counted."""
    from torch.utils.flop_counter import FlopCounterMode

    sparse_products = []

    def note(operator: Any, arguments: tuple) -> None:
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        is_sparse = any(tensor.layout != torch.strided for tensor in tensors)
        if is_sparse and any(name in str(operator) for name in _PRODUCTS):
            sparse_products.append(operator)

    with FlopCounterMode(display=False) as counter, private.watching_operators(note):
        work()
    if sparse_products:
        return "the step has sparse products, which torch's counter would count as dense ones"
    return counter.get_total_flops() or "torch's counter knows none of the step's operators"
