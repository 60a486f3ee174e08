"""The memory behind any framework's arrays. No framework is imported, and no value is read."""

import gc
import math
import re
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

from benchbed.observer.memory import roles
from benchbed.observer.objects import instances

_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


def dense_parts(tensor: Any) -> list[Any]:
    """A sparse torch tensor's indices and values, or else the tensor itself."""
    names = _SPARSE_PARTS.get(str(getattr(tensor, "layout", "")))
    return [getattr(tensor.detach(), name)() for name in names] if names else [tensor]


def type_bytes(dtype: Any) -> int:
    bits = re.search(r"\d+", str(getattr(dtype, "name", dtype)))
    return max(1, int(bits[0]) // 8) if bits else 1


def extent(array: Any) -> tuple[int, int]:
    """An identity that the views of one buffer share, and that buffer's bytes."""
    if hasattr(array, "untyped_storage"):
        storage = array.untyped_storage()
        return storage.data_ptr(), storage.nbytes()
    while hasattr(getattr(array, "base", None), "shape"):
        array = array.base
    if hasattr(array, "is_deleted") and array.is_deleted():
        return id(array), 0
    return id(array), math.prod(array.shape) * type_bytes(array.dtype)


def sizes_by_role(arrays: Iterable[tuple[Any, str]]) -> dict[str, int]:
    """A buffer that is given in several roles counts for the first."""
    buffers: dict[int, tuple[str, int]] = {}
    for array, role in arrays:
        key, size = extent(array)
        buffers.setdefault(key, (role, size))
    sizes = Counter[str]()
    for role, size in buffers.values():
        sizes[role] += size
    return dict(+sizes)


def keras_optimizer_state() -> list[Any]:
    optimizers = getattr(sys.modules.get("keras"), "optimizers", None)
    found = instances(optimizers.Optimizer) if optimizers else []
    return [variable for optimizer in found for variable in optimizer.variables]


def _optax_state() -> list[Any]:
    if "optax" not in sys.modules:
        return []
    states = [one for one in instances(tuple) if type(one).__module__.startswith("optax")]
    jax = sys.modules["jax"]
    leaves = jax.tree.leaves(states)
    return [one for one in leaves if isinstance(one, jax.Array) and hasattr(one, "is_deleted")]


def lasting_roles(weights: list[Any], all_bytes: int | None) -> dict[str, int]:
    """What outlives a step in TensorFlow, JAX or NumPy. `all_bytes` is the framework's count."""
    state = [(one, roles.OPTIMIZER) for one in (*keras_optimizer_state(), *_optax_state())]
    sizes = sizes_by_role([*state, *((one, roles.WEIGHTS) for one in weights)])
    if all_bytes and all_bytes > sum(sizes.values()):
        sizes[roles.DATA if weights else roles.ARRAYS] = all_bytes - sum(sizes.values())
    return sizes


def jax_bytes() -> int | None:
    """Of all live arrays. JAX's own list of them is empty once Python has begun to exit."""
    jax = sys.modules.get("jax")
    if not jax:
        return None
    arrays = jax.live_arrays()
    if not arrays:
        arrays = [one for one in gc.get_objects() if type(one).__name__ == "ArrayImpl"]
    return sum(extent(one)[1] for one in arrays)
