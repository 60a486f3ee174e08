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
from benchbed.observer.objects import instances
from benchbed.observer.torch import models, private
from benchbed.observer.torch.events import updates
from benchbed.observer.torch.models import parameters_of

_NEARLY_ZERO = 1e-3  # a weight that starts at zero stays below this early in a warm-up
_ROUNDING_NOISE = 1e-7  # of the largest gradient
_SAME_VALUE = 1e-4  # of a tensor's largest magnitude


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
        self._with_rate: set[int] = set()  # those whose learning rate is not zero
        self._updated: set[int] = set()
        self._accumulated: set[int] = set()
        self._cleared: set[int] = set()
        self._stale: set[int] = set()
        self._reached: set[int] = set()  # by any backward pass
        self._withheld: set[int] = set()  # the code dropped their gradients, and kept the others
        self._calls = _Calls(owners, stack)
        self._in_eval_mode: dict[str, list[Tensor]] | None = None  # with the weights around each
        self._held: list[set[int]] | None = None  # the weights of each live optimiser
        self._has_repeated = False
        handlers = {updates.gradients_ready: self._before_update, updates.ended: self._after_update}
        stack.enter_context(subscribe(handlers))
        for tensor in self._tensors.values():
            stack.enter_context(tensor.register_hook(partial(self._before_accumulation, tensor)))
            stack.enter_context(tensor.register_post_accumulate_grad_hook(self._note_accumulation))

    def _before_accumulation(self, tensor: Tensor, _: Tensor) -> None:
        is_empty = tensor.grad is None or not _largest(tensor.grad)
        if is_empty and id(tensor) in self._updated:
            self._cleared.add(id(tensor))

    def _note_accumulation(self, tensor: Tensor) -> None:
        self._accumulated.add(id(tensor))
        self._reached.add(id(tensor))

    def _before_update(self, optimizer: Optimizer) -> None:
        self._optimizers.add(id(optimizer))
        for group in optimizer.param_groups:
            if group.get("lr", 1):
                self._with_rate.update(map(id, group["params"]))
        weights = parameters_of(optimizer)
        has_gradients = any(weight.grad is not None for weight in weights)
        for weight in weights:
            key = id(weight)
            self._optimized.add(key)
            if weight.grad is not None:
                self._gradients[key] = max(self._gradients.get(key, 0), _largest(weight.grad))
            elif has_gradients and key in self._accumulated:
                self._withheld.add(key)
            if key in self._updated:
                self._has_repeated = True
                if key in self._accumulated and key not in self._cleared:
                    self._stale.add(key)
        found: dict[str, list[Tensor]] = {}
        for owner in self._owners:
            for name, around in _in_eval_mode(owner):
                found.setdefault(name, []).extend(around)
        earlier = found if self._in_eval_mode is None else self._in_eval_mode
        self._in_eval_mode = {name: found[name] for name in found if name in earlier}
        self._calls.end_update()

    def _after_update(self, optimizer: Optimizer) -> None:
        for weight in parameters_of(optimizer):
            self._accumulated.discard(id(weight))
            if weight.grad is not None:
                self._updated.add(id(weight))

    @property
    def has_seen_enough(self) -> bool:
        """A gradient may be zero by chance, and a layer may be passed over by chance, so then as
        many updates as possible are watched."""
        return self._has_repeated and not (self._without_gradient() or self._calls.may_be_routing)

    def _without_gradient(self) -> list[str]:
        if self._has_closed_gate():
            return []
        noise = _ROUNDING_NOISE * max(filter(math.isfinite, self._gradients.values()), default=0)
        excused = self._calls.idle | self._cancelled_biases()
        names = []
        for name, tensor in self._tensors.items():
            # A bias before a normalisation or a softmax rightly gets nothing but rounding noise.
            limit = noise if tensor.ndim > 1 else 0
            if self._gradients.get(id(tensor), math.inf) <= limit and id(tensor) not in excused:
                names.append(name)
        return names

    def _cancelled_biases(self) -> set[int]:
        """A loss on the difference of two outputs, like a Wasserstein critic's, does not depend on
        the last bias. The gradient of the layer's weight shows that the loss reaches the layer."""
        found = set()
        for name, tensor in self._tensors.items():
            weight = self._tensors.get(name.removesuffix("bias") + "weight")
            if name.endswith("bias") and self._gradients.get(id(weight)):
                found.add(id(tensor))
        return found

    def _has_closed_gate(self) -> bool:
        """Whether a weight is learning to open a branch, as a batch norm's scale or LoRA's second
        matrix does from zero. The layers behind it get no gradient meanwhile."""
        for name, tensor in self._tensors.items():
            is_learning = self._gradients.get(id(tensor)) and "bias" not in name.rpartition(".")[2]
            if is_learning and _largest(tensor) < _NEARLY_ZERO:
                return True
        return False

    def _may_rest(self) -> list[str]:
        """Those that are being trained properly, even if their updates are too small to show, and
        those that the code leaves alone on purpose."""
        has_closed_gate = self._has_closed_gate()
        gets_nothing = self._calls.idle | self._cancelled_biases()
        left_alone = self._left_alone()
        names = []
        for name, tensor in self._tensors.items():
            key = id(tensor)
            # In 16 bits, updates that are lost to rounding are a real fault.
            is_trained = key in self._with_rate and key in self._gradients
            has_reason = self._gradients.get(key) or has_closed_gate or key in gets_nothing
            if key in left_alone or (is_trained and has_reason and tensor.element_size() >= 4):
                names.append(name)
        return names

    def _left_alone(self) -> set[int]:
        found = (self._withheld | self._calls.passed_over()) & self._with_rate
        unreached = {id(one): one for one in self._tensors.values() if id(one) not in self._reached}
        if not (unreached and self._optimizers):
            return found
        trained = [one for one in self._tensors.values() if id(one) in self._gradients]
        for key in unreached.keys() & self._calls.without_graph():
            # A backbone under no_grad() that no optimiser has is frozen in all but name. A teacher
            # that averages a student has nowhere to go in a weight where the two are equal.
            if key not in self._optimized or any(_is_same(unreached[key], one) for one in trained):
                found.add(key)
        if uncalled := unreached.keys() - self._calls.with_graph() - self._optimized:
            found |= uncalled & self._held_for_later()
        return found

    def _held_for_later(self) -> set[int]:
        """The weights of optimisers whose turn has not come, as when layers are trained in turn."""
        if self._held is None:
            live = [one for one in instances(Optimizer) if "param_groups" in vars(one)]
            self._held = [set(map(id, parameters_of(one))) for one in live]
        return set().union(*(held for held in self._held if held.isdisjoint(self._reached)))

    def symptoms(self) -> dict[str, Any]:
        never_cleared = []
        without_optimizer = []
        for name, tensor in self._tensors.items():
            key = id(tensor)
            if key in self._stale and key not in self._cleared:
                never_cleared.append(name)
            if self._optimizers and key not in self._optimized and key in self._accumulated:
                without_optimizer.append(name)
        # A teacher that no gradient reaches is rightly switched off.
        in_eval_mode = [
            name
            for name, weights in (self._in_eval_mode or {}).items()
            if not self._reached.isdisjoint(map(id, weights))
            or not self._gradients.keys().isdisjoint(map(id, weights))
        ]
        return {
            "optimizers": len(self._optimizers),
            "in_eval_mode": in_eval_mode,
            "never_cleared": never_cleared,
            "zero_gradients": self._without_gradient(),
            "may_rest": self._may_rest(),
            "without_optimizer": without_optimizer,
        }


class _Calls:
    """How the layers are called. It answers with the ids of their weights."""

    def __init__(self, owners: list[nn.Module], stack: ExitStack) -> None:
        self.idle: set[int] = set()  # called with no rows, as an expert may be
        self._owners = owners
        self._has_graph: dict[nn.Module, bool] = {}  # whether any call was outside no_grad()
        self._rows: dict[nn.Module, int] = {}  # in each one's first call since the last update
        self._groups = [group for owner in owners for group in _alike_layers(owner)]
        self._choices: dict[int, set[nn.Module]] = {}  # each group's first ones to be called
        self._routed: set[int] = set()  # the places of groups
        for owner in owners:
            for module in owner.modules():
                if next(module.parameters(), None) is not None:
                    stack.enter_context(module.register_forward_pre_hook(self._note_call))

    def _note_call(self, module: nn.Module, arguments: tuple) -> None:
        first = arguments[0] if arguments and isinstance(arguments[0], Tensor) else None
        if first is not None and not first.numel():
            self.idle.update(map(id, module.parameters()))
        if torch.is_grad_enabled():
            self._has_graph[module] = True
            self._rows.setdefault(module, first.size(0) if first is not None and first.ndim else 0)
        else:
            self._has_graph.setdefault(module, False)

    def end_update(self) -> None:
        """The layers of a stack all get the same rows in every step. Experts do not."""
        for place, group in enumerate(self._groups):
            if chosen := {layer for layer in group if layer in self._rows}:
                has_uneven_rows = len({self._rows[layer] for layer in chosen}) > 1
                if has_uneven_rows or self._choices.setdefault(place, chosen) != chosen:
                    self._routed.add(place)
        self._rows.clear()

    @property
    def may_be_routing(self) -> bool:
        """Whether some group has been called in part, and always in the same way so far."""
        undecided = self._choices.keys() - self._routed
        return any(len(self._choices[place]) < len(self._groups[place]) for place in undecided)

    def passed_over(self) -> set[int]:
        """Of the experts that a router did not choose."""
        experts = {layer for place in self._routed for layer in self._groups[place]}
        unchosen = [layer for layer in experts if not self._has_graph.get(layer)]
        return {id(weight) for layer in unchosen for weight in layer.parameters()}

    def with_graph(self) -> set[int]:
        layers = [layer for layer, has_graph in self._has_graph.items() if has_graph]
        return {id(weight) for layer in layers for weight in layer.parameters(recurse=False)}

    def without_graph(self) -> set[int]:
        """Of the parts that are called only under no_grad(). A layer that is not called itself goes
        with the nearest one around it, since attention uses its last layer's weights directly."""
        found: set[int] = set()
        pending = [(owner, True) for owner in self._owners]
        while pending:
            layer, around = pending.pop()
            if not (has_graph := self._has_graph.get(layer, around)):
                found.update(map(id, layer.parameters(recurse=False)))
            pending += [(child, has_graph) for child in layer.children()]
        return found - self.with_graph()


def _alike_layers(model: nn.Module) -> Iterator[list[nn.Module]]:
    """The members of a list or dict of layers that have the same type and shapes."""
    for parent in model.modules():
        if isinstance(parent, nn.ModuleList | nn.ModuleDict):
            groups: dict[tuple, list[nn.Module]] = {}
            for layer in parent.children():
                weights = [one for one in layer.parameters() if not nn.parameter.is_lazy(one)]
                if weights:
                    groups.setdefault((type(layer), *(w.shape for w in weights)), []).append(layer)
            yield from (group for group in groups.values() if len(group) > 1)


def _is_same(one: Tensor, other: Tensor) -> bool:
    if (one.shape, one.device) != (other.shape, other.device):
        return False
    return _largest(one.detach() - other.detach()) <= _SAME_VALUE * max(_largest(one), _NEARLY_ZERO)


def _largest(tensor: Tensor) -> float:
    """A NaN counts as infinitely large."""
    values = tensor.coalesce().values() if tensor.is_sparse else tensor.detach()
    return float(values.abs().max().nan_to_num(math.inf, math.inf)) if values.numel() else 0.0


def _in_eval_mode(model: nn.Module) -> Iterator[tuple[str, list[Tensor]]]:
    """The dropout and batch norm layers that seem to be switched off by mistake, each with the
    trainable weights around it.

    Someone meant it if they are in a frozen part, or if a layer is switched off while its parent
    is not. Fine-tuning also often switches off the batch norm of a whole backbone.
    """
    for name, layer in model.named_modules():
        if layer.training or not private.depends_on_mode(layer):
            continue
        parent = model.get_submodule(name.rpartition(".")[0])
        is_batch_norm = hasattr(layer, "running_mean")
        is_meant = model.training and (is_batch_norm or parent.training)
        if not is_meant and (weights := _trainable_around(model, name)):
            yield f"{name or 'the model'} ({type(layer).__name__})", weights


def _trainable_around(model: nn.Module, name: str) -> list[Tensor]:
    """Those of the nearest module around the layer that has weights."""
    while not (weights := list(model.get_submodule(name).parameters())) and name:
        name = name.rpartition(".")[0]
    return [weight for weight in weights if weight.requires_grad]
