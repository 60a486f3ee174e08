"""Replays a fused optimiser's update as a CUDA graph, for as long as its settings stay the same.

Only the learning rate may change from one replay to the next.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from benchbed.observer.torch.captures import CannotCapture, capturing
from benchbed.observer.torch.untracing import untraced

_ALIKE_UPDATES = 3  # in a row, before a capture
_MOST_CAPTURES = 8


def graph_updates(optimizer: Optimizer) -> None:
    if type(optimizer) in (Adam, AdamW, SGD):
        update = _GraphedUpdate()
        optimizer.register_step_pre_hook(untraced(update.before))
        optimizer.register_step_post_hook(untraced(update.after))


class _GraphedUpdate:
    """After a replay, the optimiser's own step is shown no weights, and so does nothing."""

    def __init__(self) -> None:
        self._graph: torch.cuda.CUDAGraph | None = None
        self._captured: Any = None  # what the graph assumes
        self._last: Any = None
        self._alike_updates = self._captures = 0
        self._groups: list[dict] | None = None  # the optimiser's own, while they are hidden

    def before(self, optimizer: Optimizer, arguments: tuple, keywords: dict) -> Any:
        closure = arguments[1] if len(arguments) > 1 else keywords.get("closure")
        if closure is None:
            self._replay(optimizer)
            return None

        def closure_and_replay() -> Any:
            loss = closure()
            self._replay(optimizer)
            return loss

        return (optimizer,), {"closure": closure_and_replay}

    def after(self, optimizer: Optimizer, *_: Any) -> None:
        if self._groups is not None:
            optimizer.param_groups, self._groups = self._groups, None

    def _replay(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups
        is_scaled = hasattr(optimizer, "found_inf")  # a gradient scaler may skip the update
        is_plain = all(one.get("fused") and type(one["lr"]) is not Tensor for one in groups)
        if is_scaled or not is_plain or torch.cuda.is_current_stream_capturing():
            return
        assumed = _assumptions(optimizer)
        self._alike_updates = self._alike_updates + 1 if assumed == self._last else 0
        self._last = assumed
        if assumed != self._captured:
            if self._alike_updates < _ALIKE_UPDATES or self._captures == _MOST_CAPTURES:
                return
            self._capture(optimizer)
            self._captured = self._graph and assumed
        if self._graph:
            for rate, group in zip(self._rates, groups, strict=True):
                rate.fill_(group["lr"])
            self._graph.replay()
            self._groups, optimizer.param_groups = groups, []

    def _capture(self, optimizer: Optimizer) -> None:
        self._captures += 1
        groups = optimizer.param_groups
        self._rates = [torch.zeros((), device="cuda") for _ in groups]
        pairs = zip(groups, self._rates, strict=True)
        optimizer.param_groups = [one | {"lr": rate, "capturable": True} for one, rate in pairs]
        self._graph = torch.cuda.CUDAGraph()
        try:
            with capturing(self._graph, None), torch.no_grad():
                inspect.unwrap(type(optimizer).step)(optimizer)
        except CannotCapture:
            self._graph, self._captures = None, _MOST_CAPTURES
        finally:
            optimizer.param_groups = groups


def _assumptions(optimizer: Optimizer) -> list[Any]:
    found: list[Any] = []
    for group in optimizer.param_groups:
        found.append({name: one for name, one in group.items() if name not in ("params", "lr")})
        for weight in group["params"]:
            if (gradient := weight.grad) is not None:
                state = optimizer.state.get(weight, {}).values()
                found += weight.data_ptr(), gradient.data_ptr(), *map(Tensor.data_ptr, state)
    return found
