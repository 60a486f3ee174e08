"""What holds a process's memory: at a peak, as it grows, and when it runs out."""

from importlib import import_module
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    # For the reason that `observer/torch/__init__.py` gives.
    if name in ("arrays", "ledger", "roles"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(name)
