"""The arrays that a trainer holds, by role and by layer."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from benchbed.observer.memory import roles
from benchbed.observer.memory.arrays import dense_parts, sizes_by_role, type_bytes
from benchbed.spec import Layer
from benchbed.subjects.mlp.trial import Trial

_STRUCTURE = "structure"
_GIVEN_ROLES = (*roles.MAIN, _STRUCTURE, roles.BUFFERS)  # an array counts for the first


def held_arrays(trial: Trial) -> list[tuple[Any, str, str]]:
    """Each with its role and its layer. It is empty if the adapter does not tell."""
    given = trial.optional("holdings")
    by_role = given() if given else {}
    found = []
    for role in _GIVEN_ROLES:
        for array, layer in _arrays_in(by_role.get(role), "", set()):
            is_on_host = isinstance(array, np.ndarray) or getattr(array, "is_cpu", False)
            if not (trial.case.on_gpu and is_on_host):
                found.append((array, _role_of(array) if role == _STRUCTURE else role, layer))
    return found


def _role_of(array: Any) -> str:
    """The rest of a sparse layer is masks, and copies of its values."""
    return roles.INDICES if "int" in str(array.dtype) else roles.BUFFERS


def lasting_roles(trial: Trial) -> dict[str, int]:
    """The bytes that outlive a step. Any adapter's evidence shows two of the roles."""
    if arrays := held_arrays(trial):
        return sizes_by_role((array, role) for array, role, _ in arrays)
    evidence = trial.trainer.evidence()
    width = type_bytes(evidence.dtype)
    return {
        roles.WEIGHTS: width * evidence.stored_values,
        roles.OPTIMIZER: width * evidence.optimizer_values,
    }


def _arrays_in(value: Any, layer: str, seen: set[int]) -> Iterator[tuple[Any, str]]:
    is_the_harnesses = type(value).__module__.startswith("benchbed.spec")
    if id(value) in seen or is_the_harnesses or isinstance(value, type) or inspect.ismodule(value):
        return
    seen.add(id(value))
    is_compressed = hasattr(value, "nnz") or hasattr(value, "nse")  # of SciPy, or of JAX
    if hasattr(value, "shape") and hasattr(value, "dtype") and not is_compressed:
        yield from ((part, layer) for part in dense_parts(value))
    elif isinstance(value, Mapping):
        for key, member in value.items():
            yield from _arrays_in(member, layer or _layer_name(key), seen)
    else:
        for member in _members(value):
            yield from _arrays_in(member, layer, seen)


def _layer_name(key: Any) -> str:
    if isinstance(key, Layer):
        return key.name
    return key.removesuffix(".weight").removesuffix(".bias") if isinstance(key, str) else ""


def _members(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if inspect.isfunction(value):
        return [cell.cell_contents for cell in value.__closure__ or ()]
    is_ours = type(value).__module__.startswith(("benchbed", "scipy.sparse", "jax.experimental"))
    return list(getattr(value, "__dict__", {}).values()) if is_ours else []
