"""Keras's levers. The driver reads this file too, so only its functions import Keras."""

from importlib import import_module

from benchbed.observer.edits import Edit
from benchbed.observer.levers import Lever, Site

_BATCHES_AN_EXECUTION = 16


def _compile_edits(site: Site, name: str, value: object) -> list[Edit]:
    edits = []
    for place, keywords in site.keras_compilations:
        given = (name,) if name in keywords else ()
        edits.append(Edit("arguments", place, "compile", ((name, repr(value)),), given))
    return edits if all(edit.place for edit in edits) else []


def _why_not_compiled(site: Site) -> str | None:
    is_compiled = site.keras_model is None or getattr(site.keras_model, "compiled", False)
    return None if is_compiled else "it needs a model that is trained through its compile()"


def _why_not_several_steps(site: Site) -> str | None:
    if site.has_step_function or _why_not_compiled(site):
        return "it needs a script that calls fit"
    if site.library == "torch":
        return "on torch, Keras still takes the batches one by one, and then shuffles differently"
    return None


def _has_low_precision(site: Site) -> bool:
    layers = getattr(site.keras_model, "layers", ())
    return any(layer.compute_dtype.endswith("16") for layer in [site.keras_model, *layers])


JIT_COMPILE = Lever(
    name="jit-compile",
    library="keras",
    is_used=lambda site: bool(getattr(site.keras_model, "jit_compile", False)),
    why_not=_why_not_compiled,
    apply=lambda site: site.keras_options.update(jit_compile=True),
    edits=lambda site: _compile_edits(site, "jit_compile", True),
    lines="model.compile(..., jit_compile=True)",
    comes_first=True,
    removes_overhead=True,
)
STEPS_PER_EXECUTION = Lever(
    name="steps-per-execution",
    library="keras",
    is_used=lambda site: getattr(site.keras_model, "steps_per_execution", 1) > 1,
    why_not=_why_not_several_steps,
    apply=lambda site: site.keras_options.update(steps_per_execution=_BATCHES_AN_EXECUTION),
    edits=lambda site: _compile_edits(site, "steps_per_execution", _BATCHES_AN_EXECUTION),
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
