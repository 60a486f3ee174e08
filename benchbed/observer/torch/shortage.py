"""What torch holds when memory has run out, and the least that its training needs."""

from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchbed.observer.memory import ledger, roles
from benchbed.observer.memory.ledger import Origin
from benchbed.observer.torch import models, private
from benchbed.observer.torch.blocks import Blocks, DeviceBlocks, HostStorages
from benchbed.observer.torch.holders import Holders

_MOMENTS = {"Adam": 2, "AdamW": 2, "NAdam": 2, "RAdam": 2, "Adamax": 2, "Adadelta": 2}
_MOMENTS |= {"RMSprop": 1, "Adagrad": 1}


def examine(frames: list[FrameType], on_gpu: bool) -> dict[str, Any]:
    """Some fields of `spec.shortage.Shortage`. `frames` are innermost first."""
    if on_gpu and not torch.cuda.is_initialized():
        return {"parts": {}, "least": 0}
    holders = Holders()
    labels = holders.look()
    arguments = Origin(ledger.ELSEWHERE, 0), lambda origin, _: origin
    blocks: Blocks = HostStorages(*arguments)
    if on_gpu:
        fullest = max(range(torch.cuda.device_count()), key=torch.cuda.memory_reserved)
        blocks = DeviceBlocks(*arguments, fullest)
    elif not any("/torch/autograd/" in frame.f_code.co_filename for frame in frames):
        results = [tensor for tensor, role, _ in labels if role == roles.ACTIVATIONS]
        blocks.label((one, roles.ACTIVATIONS, "") for one in private.saved_tensors(results))
    blocks.label(labels)
    parts = blocks.ledger.roles()
    if parts.get(roles.ACTIVATIONS):  # the blocks that Python cannot see are a graph's
        parts[roles.ACTIVATIONS] += parts.pop(roles.WORKSPACES, 0)

    active = _active_modules(frames)
    weights = {one for one in holders.weights if not one.is_meta and one.is_cuda == on_gpu}
    if active:  # it may be on its way to the device
        weights |= set(active[-1].parameters())
    facts: dict[str, Any] = {"parts": parts, "least": _least(weights, holders.optimizers)}
    is_called = any(frame.f_code.co_name == "_call_impl" for frame in frames)
    if is_called and active and not active[-1].training:
        facts["activity"] = ledger.EVALUATION
        facts["builds_graph"] = any(map(_has_derived_input, frames))
    return facts


def _has_derived_input(frame: FrameType) -> bool:
    """The mode of gradients has been undone by now, but a layer's inputs still show it."""
    inputs = frame.f_locals.get("args", ()) if frame.f_code.co_name == "_call_impl" else ()
    return any(isinstance(one, Tensor) and one.grad_fn for one in inputs)


def _active_modules(frames: list[FrameType]) -> list[nn.Module]:
    """Those that are being called or moved, innermost first."""
    own = [frame for frame in frames if frame.f_code.co_name in ("_call_impl", "_apply")]
    owners = [frame.f_locals.get("self") for frame in own]
    return [owner for owner in owners if isinstance(owner, nn.Module)]


def _least(weights: set[Tensor], optimizers: list[Optimizer]) -> int:
    """The weights, with the gradients and the state that an update needs at any batch size."""
    least = _bytes(weights)
    trained: set[Tensor] = set()
    for optimizer in optimizers:
        own = {one for one in models.parameters_of(optimizer) if one.requires_grad} & weights
        moments = _MOMENTS.get(type(optimizer).__name__, 0)
        if type(optimizer).__name__ == "SGD" and optimizer.defaults.get("momentum"):
            moments = 1
        least += (1 + moments) * _bytes(own - trained)
        trained |= own
    return least


def _bytes(weights: Iterable[Tensor]) -> int:
    """Of a sharded weight, only this rank's part."""
    own = [one.to_local() if hasattr(one, "to_local") else one for one in weights]
    return sum(one.numel() * one.element_size() for one in own if not nn.parameter.is_lazy(one))
