"""The registry of adapters. Only `get` imports a framework."""

import sys
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec

from benchbed.spec import Backend
from benchbed.spec.backend import HostPool
from benchbed.spec.errors import unknown

__all__ = ["get"]

FRAMEWORKS = ("torch", "tensorflow", "jax")
BUILT_IN = {
    "numpy": "benchbed.backends.numpy.backend:NumpyBackend",
    "torch": "benchbed.backends.torch.backend:TorchBackend",
    "tensorflow": "benchbed.backends.tensorflow.backend:TensorFlowBackend",
    "jax": "benchbed.backends.jax.backend:JaxBackend",
}
_GROUP = "benchbed.backends"


def get(name: str) -> Backend:
    """The adapter for a built-in name, a plug-in's name, or `module:attribute`."""
    found = EntryPoint(name, target(name), _GROUP).load()
    is_instance = hasattr(found, "start") and not isinstance(found, type)
    return found if is_instance else found()


def target(name: str) -> str:
    """The `module:attribute` that a name stands for."""
    module, _, attribute = name.partition(":")
    if all(part.isidentifier() for part in [*module.split("."), *attribute.split(".")]):
        return name
    registered = _registered() if name not in BUILT_IN else BUILT_IN
    if name not in registered:
        raise unknown("backend", name, [*registered, "module:attribute"])
    return registered[name]


def preloads(name: str, frameworks: list[str], modes: list[str]) -> list[str]:
    """What a fork server imports. A plug-in may compute when imported, so never a plug-in."""
    modules = [BUILT_IN[name].partition(":")[0]] if name in BUILT_IN else []
    # torch.optim imports the compiler on first use, which would take seconds in every worker.
    compiler = ["torch._dynamo"] if "torch" in frameworks and set(modes) - {"tuned"} else []
    return modules + frameworks + compiler


def host_pool() -> HostPool | None:
    """Goes by the framework that this process uses, so that users' adapters are covered too."""
    if "tensorflow" not in sys.modules:
        return None
    return import_module("benchbed.backends.tensorflow.pool").find_pool()


def installed() -> list[str]:
    return [name for name in _registered() if name not in missing()]


def missing() -> list[str]:
    return [name for name in FRAMEWORKS if find_spec(name) is None]


def install_hint(*frameworks: str) -> str:
    return f"add with: pip install {' '.join(frameworks)}"


def _registered() -> dict[str, str]:
    plugins = {point.name: point.value for point in entry_points(group=_GROUP)}
    return BUILT_IN | {name: value for name, value in plugins.items() if name not in BUILT_IN}
