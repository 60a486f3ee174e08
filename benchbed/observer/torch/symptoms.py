"""Watches a few untimed torch steps for bugs that raise no error."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchbed.observer.events import subscribe
from benchbed.observer.torch import models, private
from benchbed.observer.torch.events import updates
from benchbed.observer.torch.models import parameters_of

_NEARLY_ZERO = 1e-3  # a weight that starts at zero stays below this early in a warm-up
_ROUNDING_NOISE = 1e-7  # of the largest gradient


@contextmanager
def watch_symptoms(tensors: dict[str, Tensor], given: Any) -> Iterator["_Watch"]:
    """`given` is what the tensors were found in, which may be a model."""
    with ExitStack() as stack:
        # The hooks would otherwise make compiled code compile again.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield _Watch(tensors, _models_of(tensors, given), stack)


def _models_of(tensors: dict[str, Tensor], given: Any) -> list[nn.Module]:
    members = list(given.values()) if isinstance(given, dict) else [given]
    if members and all(isinstance(member, nn.Module) for member in members):
        return members
    return models.owners([one for one in tensors.values() if isinstance(one, nn.Parameter)])


class _Watch:
    def __init__(
        self, tensors: dict[str, Tensor], owners: list[nn.Module], stack: ExitStack
    ) -> None:
        self._tensors = {n: t for n, t in tensors.items() if t.requires_grad and t.is_leaf}
        self._owners = owners
        self._optimizers: set[int] = set()
        self._optimized: set[int] = set()
        self._gradients: dict[int, float] = {}  # the largest magnitude in any update
        self._idle: set[int] = set()  # of layers that were called with no rows, as an expert may be
        self._with_rate: set[int] = set()  # those whose learning rate is not zero
        self._updated: set[int] = set()
        self._accumulated: set[int] = set()
        self._cleared: set[int] = set()
        self._stale: set[int] = set()
        self._in_eval_mode: list[str] | None = None
        self._has_repeated = False
        handlers = {updates.gradients_ready: self._before_update, updates.ended: self._after_update}
        stack.enter_context(subscribe(handlers))
        for tensor in self._tensors.values():
            stack.enter_context(tensor.register_hook(partial(self._before_accumulation, tensor)))
            stack.enter_context(tensor.register_post_accumulate_grad_hook(self._note_accumulation))
        for owner in owners:
            for module in owner.modules():
                if next(module.parameters(), None) is not None:
                    stack.enter_context(module.register_forward_pre_hook(self._note_call))

    def _note_call(self, module: nn.Module, arguments: tuple) -> None:
        if arguments and isinstance(arguments[0], Tensor) and not arguments[0].numel():
            self._idle.update(map(id, module.parameters()))

    def _before_accumulation(self, tensor: Tensor, _: Tensor) -> None:
        is_empty = tensor.grad is None or not _largest(tensor.grad)
        if is_empty and id(tensor) in self._updated:
            self._cleared.add(id(tensor))

    def _note_accumulation(self, tensor: Tensor) -> None:
        self._accumulated.add(id(tensor))

    def _before_update(self, optimizer: Optimizer) -> None:
        self._optimizers.add(id(optimizer))
        for group in optimizer.param_groups:
            if group.get("lr", 1):
                self._with_rate.update(map(id, group["params"]))
        for weight in parameters_of(optimizer):
            key = id(weight)
            self._optimized.add(key)
            if weight.grad is not None:
                self._gradients[key] = max(self._gradients.get(key, 0), _largest(weight.grad))
            if key in self._updated:
                self._has_repeated = True
                if key in self._accumulated and key not in self._cleared:
                    self._stale.add(key)
        found = [name for owner in self._owners for name in _in_eval_mode(owner)]
        earlier = found if self._in_eval_mode is None else self._in_eval_mode
        self._in_eval_mode = [name for name in found if name in earlier]

    def _after_update(self, optimizer: Optimizer) -> None:
        for weight in parameters_of(optimizer):
            self._accumulated.discard(id(weight))
            if weight.grad is not None:
                self._updated.add(id(weight))

    @property
    def has_seen_enough(self) -> bool:
        """A gradient may be zero by chance, so then as many updates as possible are watched."""
        return self._has_repeated and not self._without_gradient()

    def _without_gradient(self) -> list[str]:
        if self._has_closed_gate():
            return []
        noise = _ROUNDING_NOISE * max(filter(math.isfinite, self._gradients.values()), default=0)
        names = []
        for name, tensor in self._tensors.items():
            # A bias before a normalisation or a softmax rightly gets nothing but rounding noise.
            limit = noise if tensor.ndim > 1 else 0
            if self._gradients.get(id(tensor), math.inf) <= limit and id(tensor) not in self._idle:
                names.append(name)
        return names

    def _has_closed_gate(self) -> bool:
        """Whether a weight is learning to open a branch, as a batch norm's scale or LoRA's second
        matrix does from zero. The layers behind it get no gradient meanwhile."""
        for name, tensor in self._tensors.items():
            is_learning = self._gradients.get(id(tensor)) and "bias" not in name.rpartition(".")[2]
            if is_learning and _largest(tensor) < _NEARLY_ZERO:
                return True
        return False

    def _may_rest(self) -> list[str]:
        """Those that are being trained properly, even if their updates are too small to show."""
        has_closed_gate = self._has_closed_gate()
        names = []
        for name, tensor in self._tensors.items():
            key = id(tensor)
            # In 16 bits, updates that are lost to rounding are a real fault.
            is_trained = key in self._with_rate and key in self._gradients
            has_reason = self._gradients.get(key) or has_closed_gate or key in self._idle
            if is_trained and has_reason and tensor.element_size() >= 4:
                names.append(name)
        return names

    def symptoms(self) -> dict[str, Any]:
        never_cleared = []
        without_optimizer = []
        for name, tensor in self._tensors.items():
            key = id(tensor)
            if key in self._stale and key not in self._cleared:
                never_cleared.append(name)
            if self._optimizers and key not in self._optimized and key in self._accumulated:
                without_optimizer.append(name)
        return {
            "optimizers": len(self._optimizers),
            "in_eval_mode": self._in_eval_mode or [],
            "never_cleared": never_cleared,
            "zero_gradients": self._without_gradient(),
            "may_rest": self._may_rest(),
            "without_optimizer": without_optimizer,
        }


def _largest(tensor: Tensor) -> float:
    """A NaN counts as infinitely large."""
    values = tensor.coalesce().values() if tensor.is_sparse else tensor.detach()
    return float(values.abs().max().nan_to_num(math.inf, math.inf)) if values.numel() else 0.0


def _in_eval_mode(model: nn.Module) -> Iterator[str]:
    """The dropout and batch norm layers that seem to be switched off by mistake.

    Someone meant it if they are in a frozen part, or if a layer is switched off while its parent
    is not. Fine-tuning also often switches off the batch norm of a whole backbone.
    """
    for name, layer in model.named_modules():
        if layer.training or not private.depends_on_mode(layer):
            continue
        parent = model.get_submodule(name.rpartition(".")[0])
        is_batch_norm = hasattr(layer, "running_mean")
        is_meant = model.training and (is_batch_norm or parent.training)
        if not is_meant and _is_in_trained_part(model, name):
            yield f"{name or 'the model'} ({type(layer).__name__})"


def _is_in_trained_part(model: nn.Module, name: str) -> bool:
    """By the nearest module around the layer that has weights."""
    while not (weights := list(model.get_submodule(name).parameters())) and name:
        name = name.rpartition(".")[0]
    return any(weight.requires_grad for weight in weights)
