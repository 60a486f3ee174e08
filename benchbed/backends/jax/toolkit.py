"""JAX's live arrays, and its account of a process."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from numpy.typing import NDArray

from benchbed.backends.probe import Probe
from benchbed.backends.toolkit import Toolkit, xla_flags
from benchbed.backends.traces import Span, write_trace, xla_category
from benchbed.observer.jax.recompiles import compilations
from benchbed.observer.memory.arrays import jax_bytes, lasting_roles
from benchbed.observer.recompiles import Recompile
from benchbed.spec import Case, DeviceMemory
from benchbed.spec.backend import device_name
from benchbed.spec.training import Replay

_replaced_settings: dict[str, tuple[Any, Any]] = {}  # the earlier value, and ours


class JaxToolkit(Toolkit):
    waits_for_each_tensor = True
    phases = (
        ("/optax/", "optimiser"),
        ("/benchbed/observer/jax/events.py:run_transformed", "compiled step"),
        ("/jax/_src/compiler.py", "compiling"),
        ("/jax/_src/interpreters/mlir.py", "compiling"),
    )

    def use(self, case: Case) -> None:
        if not case.on_gpu:
            jax.config.update("jax_platforms", "cpu")
        self.attach(case)
        jax.config.update("jax_default_device", self.device)

    def attach(self, case: Case) -> None:
        self.device = jax.local_devices(backend="gpu" if case.on_gpu else "cpu")[case.device_index]

    def set_precision(self, precision: str) -> None:
        jax.config.update("jax_enable_x64", precision == "float64")
        # Left alone, JAX multiplies float32 in TF32 on a GPU.
        products = {"tf32": "tensorfloat32", "bfloat16": "default"}.get(precision, "highest")
        jax.config.update("jax_default_matmul_precision", products)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, jax.Array) and "key" not in str(value.dtype)

    def parts(self, container: Any) -> Iterable[tuple[str, Any]] | None:
        leaves = jax.tree.leaves_with_path(container)
        if len(leaves) == 1 and leaves[0][1] is container:
            return None
        return [(jax.tree_util.keystr(path, simple=True, separator="."), x) for path, x in leaves]

    def device_of(self, tensor: Any) -> str:
        return ",".join(sorted(device_name(d.platform, d.id) for d in tensor.devices()))

    def to_host(self, tensor: Any) -> NDArray:
        # A copy, since a view would keep the array from being donated.
        return np.array(tensor, np.float32 if tensor.dtype.itemsize < 4 else None)

    def assign(self, tensor: Any, values: NDArray) -> bool:
        return False

    def replacement(self, tensor: Any, values: NDArray) -> Any:
        return jax.device_put(values.astype(tensor.dtype), tensor.sharding)

    def probe(self, replay: Replay, seed: int) -> Probe:
        return _JaxProbe(replay, seed)

    def is_asynchronous(self) -> bool:
        return True

    def wait(self, results: Any = None) -> None:
        jax.block_until_ready(results)

    def unfinished(self, tensors: list[Any]) -> list[Any]:
        return [tensor for tensor in tensors if not tensor.is_ready()]

    def numbers(self, losses: list[Any]) -> NDArray:
        return super().numbers(jax.device_get(losses))

    def lasting_bytes(self, weights: list[Any]) -> dict[str, int]:
        return lasting_roles(weights, jax_bytes())

    def memory(self) -> DeviceMemory | None:
        if not (stats := self.device.memory_stats()):
            return None
        return DeviceMemory(
            in_use=stats["bytes_in_use"],
            peak=stats["peak_bytes_in_use"],
            reserved=stats.get("peak_pool_bytes"),
            allocations=stats.get("num_allocs"),
        )

    @contextmanager
    def profiler(self, path: Path) -> Iterator[None]:
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder):
                yield
            data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        spans = [
            Span(event.name, category, line.name, event.start_ns, event.duration_ns)
            for plane in data.planes
            for line in plane.lines
            for event in line.events
            if (category := xla_category(plane.name, line.name, event.name))
        ]
        write_trace(path, spans)

    def compile_seconds(self) -> float:
        return compilations().seconds

    def take_recompiles(self) -> list[Recompile]:
        return compilations().take()

    def products(self, size: int, precision: str) -> list[Callable[[], object]]:
        self.set_precision(precision)
        values = np.random.default_rng(0).random((size, size), np.float32)
        matrix = jax.numpy.asarray(values, precision.replace("tf32", "float32"))
        product = jax.jit(jax.numpy.matmul)
        return [lambda: product(matrix, matrix).block_until_ready()]

    def use_cache(self, folder: Path) -> None:
        for name, value in _cache_settings(folder).items():
            jax.config.update(name, value)

    def cache_start_up(self, folder: Path) -> None:
        for name, value in _cache_settings(folder).items():
            _replaced_settings[name] = getattr(jax.config, name), value
            jax.config.update(name, value)

    def end_start_up(self) -> None:
        """With a cache on disk, a step that compiles again would seem several times as fast."""
        while _replaced_settings:
            name, (earlier, ours) = _replaced_settings.popitem()
            if getattr(jax.config, name) == ours:  # and not one that the code has set since
                jax.config.update(name, earlier)
        compilation_cache.reset_cache()

    def threads(self) -> None:
        return None

    def kernels(self) -> dict[str, str]:
        return xla_flags()

    def handicaps(self) -> list[str]:
        return []


def _cache_settings(folder: Path) -> dict[str, Any]:
    # Any time will do. This one can be told from the zero that a user's code may set.
    least_s = 1e-9
    return {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": least_s,
    }


class _JaxProbe(Probe):
    def switch_tf32_off(self) -> list[str]:
        self._products = jax.config.jax_default_matmul_precision
        if jax.default_backend() == "cpu" or self._products in ("highest", "float32"):
            return []
        jax.config.update("jax_default_matmul_precision", "highest")
        return ["matmul"]

    def restore_tf32(self) -> None:
        jax.config.update("jax_default_matmul_precision", self._products)

    def lowest_precision(self) -> str:
        """From the types in the programs that XLA has compiled."""
        executables = jax.devices()[0].client.live_executables()
        text = "".join(module.to_string() for one in executables for module in one.hlo_modules())
        if "bf16[" in text:
            return "bfloat16"
        return "float16" if "f16[" in text else "float32"
