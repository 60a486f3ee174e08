"""Watches a few untimed torch steps for bugs that raise no error."""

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
        self._nonzero: dict[int, bool] = {}  # whether any update had a gradient other than zero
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

    def _before_accumulation(self, tensor: Tensor, _: Tensor) -> None:
        is_empty = tensor.grad is None or not _is_nonzero(tensor.grad)
        if is_empty and id(tensor) in self._updated:
            self._cleared.add(id(tensor))

    def _note_accumulation(self, tensor: Tensor) -> None:
        self._accumulated.add(id(tensor))

    def _before_update(self, optimizer: Optimizer) -> None:
        self._optimizers.add(id(optimizer))
        for weight in parameters_of(optimizer):
            key = id(weight)
            self._optimized.add(key)
            if weight.grad is not None:
                self._nonzero[key] = self._nonzero.get(key) or _is_nonzero(weight.grad)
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
        return self._has_repeated

    def symptoms(self) -> dict[str, Any]:
        never_cleared = []
        zero_gradients = []
        without_optimizer = []
        for name, tensor in self._tensors.items():
            key = id(tensor)
            if key in self._stale and key not in self._cleared:
                never_cleared.append(name)
            if self._nonzero.get(key) is False:
                zero_gradients.append(name)
            if self._optimizers and key not in self._optimized and key in self._accumulated:
                without_optimizer.append(name)
        return {
            "optimizers": len(self._optimizers),
            "in_eval_mode": self._in_eval_mode or [],
            "never_cleared": never_cleared,
            "zero_gradients": zero_gradients,
            "without_optimizer": without_optimizer,
        }


def _is_nonzero(gradient: Tensor) -> bool:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return bool(values.any())


def _in_eval_mode(module: nn.Module, name: str = "", is_trained: bool = False) -> Iterator[str]:
    """The dropout and batch norm layers that are switched off in a part that is being trained.

    In a frozen part they are switched off on purpose.
    """
    weights = list(module.parameters())
    if weights:
        is_trained = any(weight.requires_grad for weight in weights)
    if is_trained and not module.training and private.depends_on_mode(module):
        yield f"{name or 'the model'} ({type(module).__name__})"
    for child_name, child in module.named_children():
        yield from _in_eval_mode(child, f"{name}.{child_name}".lstrip("."), is_trained)
