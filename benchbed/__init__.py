"""Verified training benchmarks for PyTorch, TensorFlow, JAX and NumPy."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from benchbed import backends, plot
    from benchbed.api import (
        compare,
        faster,
        load,
        load_epochs,
        load_samples,
        load_timeline,
        profile,
        report,
        run,
        tune,
        verify,
        watch,
    )
    from benchbed.spec import BenchbedError
    from benchbed.spec.levers import apply
    from benchbed.spec.script import mark, script
    from benchbed.spec.step import Step, subject

__version__ = "0.1.0"
__all__ = [
    "BenchbedError",
    "Step",
    "apply",
    "backends",
    "compare",
    "faster",
    "load",
    "load_epochs",
    "load_samples",
    "load_timeline",
    "mark",
    "plot",
    "profile",
    "report",
    "run",
    "script",
    "subject",
    "tune",
    "verify",
    "watch",
]
_HOMES = {
    "BenchbedError": "spec",
    "Step": "spec.step",
    "subject": "spec.step",
    "apply": "spec.levers",
    "mark": "spec.script",
    "script": "spec.script",
}


def __getattr__(name: str) -> Any:
    # On demand, so that workers and `benchbed --help` never import pandas or Matplotlib.
    if name not in __all__:
        raise AttributeError(f"module 'benchbed' has no attribute {name!r}")
    if name in ("backends", "plot"):
        return importlib.import_module(f"benchbed.{name}")
    found = getattr(importlib.import_module(f"benchbed.{_HOMES.get(name, 'api')}"), name)
    globals()[name] = found  # a training loop looks `mark` up in every step
    return found


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
