"""Finds the models that hold the tensors which a script trains."""

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from benchbed.observer.objects import instances
from benchbed.observer.torch import private


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def owners(tensors: list[Tensor]) -> list[Module]:
    """The outermost live modules that hold any of these tensors, in the tensors' order."""
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}
    modules = [module for module in instances(Module) if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in module.children()}

    found: dict[int, tuple[int, Module]] = {}
    for module in modules:
        if id(module) in children:
            continue
        held = [positions[id(one)] for one in module.parameters() if id(one) in positions]
        if held:
            model = private.uncompiled(module)
            found[id(model)] = min(held), model
    return [model for _, model in sorted(found.values(), key=lambda pair: pair[0])]


def unowned(tensors: list[Tensor], models: list[Module]) -> list[Tensor]:
    owned = {id(parameter) for model in models for parameter in model.parameters()}
    return [tensor for tensor in tensors if id(tensor) not in owned]


def unwrapped(model: Module) -> Module:
    """The user's own model, inside a wrapper for several ranks."""
    while type(model).__name__.endswith("DataParallel") and hasattr(model, "module"):
        model = private.uncompiled(model.module)
    return model


def name_of(model: Module) -> str:
    return type(unwrapped(model)).__name__.removeprefix("FSDP")


def layers_in(holder: object) -> list[Module]:
    """All the modules of a model, or of a dict of models."""
    models = holder.values() if isinstance(holder, dict) else [holder]
    return [layer for model in models if isinstance(model, Module) for layer in model.modules()]


def has_optimizer() -> bool:
    return bool(instances(Optimizer))
