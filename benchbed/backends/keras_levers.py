"""Keras's levers. The driver reads this file too, so only its functions import Keras."""

import functools
from importlib import import_module
from typing import Any

from benchbed.backends.site import Site
from benchbed.spec.levers import Lever

_BATCHES_AN_EXECUTION = 16


def _compile_with(**options: Any) -> None:
    model = import_module("keras").Model
    original = model.compile

    @functools.wraps(original)
    def compile_with_options(*arguments: Any, **keywords: Any) -> Any:
        return original(*arguments, **keywords | options)

    model.compile = compile_with_options


def _why_not_several_steps(site: Site) -> str | None:
    if not site.is_script:
        return "it needs a script that calls fit"
    return "Keras does not offer it on torch" if site.library == "torch" else None


def _has_low_precision(site: Site) -> bool:
    layers = getattr(site.keras_model, "layers", ())
    return any(layer.compute_dtype.endswith("16") for layer in [site.keras_model, *layers])


JIT_COMPILE = Lever(
    name="jit-compile",
    library="keras",
    is_used=lambda site: bool(getattr(site.keras_model, "jit_compile", False)),
    apply=lambda _: _compile_with(jit_compile=True),
    lines="model.compile(..., jit_compile=True)",
    comes_first=True,
    removes_overhead=True,
)
STEPS_PER_EXECUTION = Lever(
    name="steps-per-execution",
    library="keras",
    is_used=lambda site: getattr(site.keras_model, "steps_per_execution", 1) > 1,
    why_not=_why_not_several_steps,
    apply=lambda _: _compile_with(steps_per_execution=_BATCHES_AN_EXECUTION),
    lines=f"model.compile(..., steps_per_execution={_BATCHES_AN_EXECUTION})",
    comes_first=True,
)
MIXED_BFLOAT16 = Lever(
    name="mixed-bfloat16",
    library="keras",
    is_used=_has_low_precision,
    apply=lambda _: import_module("keras").mixed_precision.set_global_policy("mixed_bfloat16"),
    lines='keras.mixed_precision.set_global_policy("mixed_bfloat16")  # before building the model',
    comes_first=True,
    rivals="precision",
    precision="bfloat16",
)
