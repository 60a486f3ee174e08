"""How the harness handles a framework's live tensors. This base class serves NumPy."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_info

from benchbed.backends.probe import Probe
from benchbed.backends.traces import trace_python
from benchbed.observer.levers import Conditions, Site
from benchbed.observer.memory.arrays import lasting_roles
from benchbed.observer.recompiles import Recompile
from benchbed.observer.seen import Call
from benchbed.probes.cpu import widest_vectors
from benchbed.spec import Case, DeviceMemory
from benchbed.spec.training import Replay

# The widest vectors that OpenBLAS's x86 kernels use. Its older ones use SSE.
_OPENBLAS_KERNELS = {
    **dict.fromkeys(("skylakex", "cooperlake", "sapphirerapids"), 512),
    **dict.fromkeys(("haswell", "zen", "excavator"), 256),
}


class SymptomWatch(Protocol):
    @property
    def has_seen_enough(self) -> bool: ...

    def symptoms(self) -> dict[str, Any]:
        """Some fields of `Symptoms`."""


class Toolkit:
    """Only a worker makes one. `use` comes before any call that concerns a device."""

    device: Any = "cpu"  # in the framework's own form
    waits_for_each_tensor = False  # true if `wait` cannot wait for the device as a whole
    # The phase of a step that a Python frame belongs to, by a part of its `file:function`.
    phases: tuple[tuple[str, str], ...] = ()

    def use(self, case: Case) -> None:
        """Direct new work to the case's device, as far as the framework has a default one."""

    def attach(self, case: Case) -> None:
        """In place of `use`, for a script: read the case's device, and leave the defaults alone."""

    def set_threads(self, threads: int) -> None:
        """For a framework that does not read the count from the environment when it starts."""

    def records_gradients(self) -> bool:
        """False if the code that is running has switched them off."""
        return True

    def seed(self, seed: int) -> None:
        """Seed the framework's global generators."""

    def seed_step(self, seed: int) -> None:
        """The same between two steps, if the framework allows that."""

    def probe(self, replay: Replay, seed: int) -> Probe:
        """Prepare the process for a run that is compared with another."""
        return Probe(replay, seed)

    def site(self, conditions: Conditions) -> Site:
        """Prepare the process for levers."""
        return Site(conditions)

    def watch_symptoms(
        self, tensors: dict[str, Any], given: Any
    ) -> AbstractContextManager[SymptomWatch | None]:
        """Watches the steps inside it. `given` is what the tensors were found in."""
        return nullcontext()

    def peak_trace(self, on_gpu: bool) -> Any:
        """What follows the lives of the tensors, or None if the framework does not show them."""
        return None

    def lasting_bytes(self, weights: list[Any]) -> dict[str, int]:
        """What a user's code holds between its steps, by role."""
        memory = self.memory()
        return lasting_roles(weights, memory.in_use if memory else None)

    def take_scaler_counts(self) -> tuple[int, int]:
        """The updates that gradient scalers were asked for since the last call, and those that
        they skipped. The first call starts the counting."""
        return 0, 0

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, np.ndarray)

    def is_floating(self, tensor: Any) -> bool:
        return any(kind in str(tensor.dtype) for kind in ("float", "complex"))

    def wants_gradient(self, tensor: Any) -> bool | None:
        """None where tensors do not say."""
        return None

    def parts(self, container: Any) -> Iterable[tuple[str, Any]] | None:
        """The named members of a container that only this framework knows."""
        return None

    def device_of(self, tensor: Any) -> str:
        return "cpu"

    def to_host(self, tensor: Any) -> NDArray:
        """Not always a copy."""
        return np.asarray(tensor)

    def condensed(self, tensor: Any) -> NDArray:
        """Numbers that change when the tensor does, and that hold a NaN or infinity if it does."""
        return self.to_host(tensor)

    def assign(self, tensor: Any, values: NDArray) -> bool:
        """False if the tensor cannot be changed in place."""
        if tensor.flags.writeable:
            tensor[...] = values
        return bool(tensor.flags.writeable)

    def replacement(self, tensor: Any, values: NDArray) -> Any:
        """For a tensor that cannot be changed in place: a new one like it, or None."""
        return None

    def detach(self, loss: Any) -> Any:
        """The loss without the graph that it would keep alive."""
        return loss

    def is_asynchronous(self) -> bool:
        """Whether a step can return while its work is still going on."""
        return False

    def wait(self, results: Any = None) -> None:
        """Block until the device is idle, or at least until these results are computed."""

    def unfinished(self, tensors: list[Any]) -> list[Any]:
        """Those that are not computed yet. It is asked only with `waits_for_each_tensor`."""
        return []

    def prefetches(self, batches: Any) -> bool:
        """Whether the framework prepares these batches on native threads of its own."""
        return False

    def model_calls(self, trains: bool) -> AbstractContextManager[list[Call]]:
        """Collects the calls of whole models made inside it, if the framework can tell them."""
        return nullcontext([])

    def numbers(self, losses: list[Any]) -> NDArray:
        return np.array(losses, np.float64)

    def memory(self) -> DeviceMemory | None:
        return None

    def limit_memory(self, case: Case, limit: int) -> None:
        """Cap the GPU's allocator, if the framework can. Comes before `use`."""

    def profiler(self, path: Path) -> AbstractContextManager:
        return trace_python(path, lambda module: not module.startswith(("benchbed", "contextlib")))

    def compile_seconds(self) -> float | None:
        """A clock that runs while the framework compiles."""
        return None

    def take_recompiles(self) -> list[Recompile]:
        """Those since the last call."""
        return []

    def host_syncs(self, work: Callable[[], object]) -> list[str]:
        """The places where `work` makes the host wait for a result, if the framework tells."""
        return []

    def count_flops(self, work: Callable[[], object]) -> int | str:
        """The FLOPs of `work`, or why they cannot be counted."""
        return "only torch steps have their FLOPs counted"

    def products(self, size: int, precision: str) -> list[Callable[[], object]]:
        """Each of the framework's ways to multiply two square matrices, and wait."""
        if precision not in ("float32", "float64"):
            return []
        left, right, out = np.random.default_rng(0).random((3, size, size)).astype(precision)
        return [lambda: np.matmul(left, right, out=out)]

    def use_cache(self, folder: Path) -> None:
        """Keep compiled code here, where setting a variable comes too late."""

    def cache_start_up(self, folder: Path) -> None:
        """In place of `use_cache`, for a user's code, if `end_start_up` can switch that off."""

    def end_start_up(self) -> None:
        """Undo what would make a user's later steps differ from plain Python's."""

    def threads(self) -> int | None:
        """The size of the pool that the framework computes in."""
        return max(
            (p["num_threads"] for p in threadpool_info() if p["user_api"] == "blas"), default=None
        )

    def kernels(self) -> dict[str, str]:
        pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
        names = sorted(
            {f"{p['internal_api']} {p.get('architecture') or ''}".strip() for p in pools}
        )
        return {"blas": ", ".join(names) or "unknown"}

    def handicaps(self) -> list[str]:
        library, _, kernel = self.kernels()["blas"].partition(", ")[0].partition(" ")
        offered = widest_vectors()
        if (
            library == "openblas"
            and offered
            and _OPENBLAS_KERNELS.get(kernel.lower(), 128) < offered
        ):
            return [f"OpenBLAS runs its {kernel} kernels on a CPU with {offered}-bit vectors"]
        return []


class ToolkitTrainer:
    """Gives a built-in trainer the optional methods of an adapter, which users' wrappers call."""

    toolkit: Toolkit

    def memory(self) -> DeviceMemory | None:
        return self.toolkit.memory()

    def profile(self, path: Path) -> AbstractContextManager:
        return self.toolkit.profiler(path)


def xla_flags() -> dict[str, str]:
    """Those that hold no path, which could name a user."""
    flags = [flag for flag in os.environ.get("XLA_FLAGS", "").split() if "/" not in flag]
    return {"XLA_FLAGS": " ".join(flags) or "none"}
