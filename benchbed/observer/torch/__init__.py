"""The events of torch, its steps and its levers. `levers.py` alone can be read without torch."""

from importlib import import_module
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    # Python's own way to `from` a package `import` a module needs the top package, `benchbed`,
    # which an observed interpreter may not have.
    if name in ("events", "loaders", "models", "private", "trainers"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(name)
