"""TensorFlow's live tensors, and its account of a process."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from benchbed.backends.probe import Probe
from benchbed.backends.tensorflow import private
from benchbed.backends.tensorflow.profiler import recording, spans
from benchbed.backends.toolkit import Toolkit, xla_flags
from benchbed.backends.traces import write_trace
from benchbed.observer.recompiles import Recompile
from benchbed.observer.tensorflow.recompiles import compilations
from benchbed.probes.cpu import widest_vectors
from benchbed.spec import Case, DeviceMemory
from benchbed.spec.backend import device_name
from benchbed.spec.training import Replay

_OWN_SEEDS = 2**40  # so that a seed of ours can be told from one that the user's code has set


class TensorFlowToolkit(Toolkit):
    _card: str | None = None
    phases = (
        ("/tensorflow/python/data/", "loading"),
        ("/tensorflow/python/eager/backprop.py:gradient", "backward"),
    )

    def use(self, case: Case) -> None:
        # With one card visible, it is the default device, and input pipelines stay on the CPU.
        cards = tf.config.list_physical_devices("GPU")
        if cards and not private.has_started():
            tf.config.set_visible_devices([cards[case.device_index]] if case.on_gpu else [], "GPU")
        self.attach(case)

    def attach(self, case: Case) -> None:
        self._card = case.device if case.on_gpu else None
        self.device = "/GPU:0" if case.on_gpu else f"/CPU:{case.device_index}"

    def seed(self, seed: int) -> None:
        tf.random.set_seed(_OWN_SEEDS + seed)

    def end_start_up(self) -> None:
        private.free_iterators_in_background()
        # Under a global seed, each eager random operator leaves a kernel in TensorFlow's cache.
        if (private.global_seed() or 0) >= _OWN_SEEDS:
            tf.random.set_seed(None)

    def probe(self, replay: Replay, seed: int) -> Probe:
        return _TensorFlowProbe(replay, seed)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, tf.Variable | tf.Tensor)

    def wants_gradient(self, tensor: Any) -> bool | None:
        return getattr(tensor, "trainable", None)

    def parts(self, container: Any) -> Iterable[tuple[str, Any]] | None:
        if isinstance(container, tf.Module):
            return [(variable.name.partition(":")[0], variable) for variable in container.variables]
        return None

    def device_of(self, tensor: Any) -> str:
        place = tf.DeviceSpec.from_string(getattr(tensor, "backing_device", tensor.device))
        if place.device_type == "GPU" and self._card:
            return self._card
        return device_name(place.device_type, place.device_index)

    def to_host(self, tensor: Any) -> NDArray:
        is_narrow = tensor.dtype.is_floating and tensor.dtype.size < 4
        return super().to_host((tf.cast(tensor, tf.float32) if is_narrow else tensor).numpy())

    def assign(self, tensor: Any, values: NDArray) -> bool:
        if isinstance(tensor, tf.Variable):
            tensor.assign(tf.cast(values, tensor.dtype))
        return isinstance(tensor, tf.Variable)

    def is_asynchronous(self) -> bool:
        return bool(self._card)

    def prefetches(self, batches: Any) -> bool:
        return isinstance(batches, tf.data.Dataset | tf.data.Iterator)

    def wait(self, results: Any = None) -> None:
        if self._card:
            tf.test.experimental.sync_devices()

    def numbers(self, losses: list[Any]) -> NDArray:
        return super().numbers(list(map(float, losses)))

    def memory(self) -> DeviceMemory | None:
        if not self._card:
            return None
        info = tf.config.experimental.get_memory_info("GPU:0")
        return DeviceMemory(in_use=info["current"], peak=info["peak"])

    def limit_memory(self, case: Case, limit: int) -> None:
        capped = tf.config.LogicalDeviceConfiguration(memory_limit=limit // 2**20)
        card = tf.config.list_physical_devices("GPU")[case.device_index]
        tf.config.set_logical_device_configuration(card, [capped])

    @contextmanager
    def profiler(self, path: Path) -> Iterator[None]:
        with recording() as space:
            yield
        write_trace(path, spans(space))

    def compile_seconds(self) -> float:
        return private.tracing_seconds()

    def take_recompiles(self) -> list[Recompile]:
        return compilations().take()

    def products(self, size: int, precision: str) -> list[Callable[[], object]]:
        tf.config.experimental.enable_tensor_float_32_execution(precision == "tf32")
        matrix = tf.cast(tf.random.uniform((size, size)), precision.replace("tf32", "float32"))
        compiled = tf.function(lambda x: x @ x, jit_compile=True, autograph=False)
        return [lambda: float((matrix @ matrix)[0, 0]), lambda: float(compiled(matrix)[0, 0])]

    def use_cache(self, folder: Path) -> None:
        # Read when the first program is compiled. Only the CPU's cache has been tried.
        os.environ.setdefault(
            "TF_XLA_FLAGS",
            f'--tf_xla_persistent_cache_directory="{folder}" '
            "--tf_xla_persistent_cache_device_types=CPU",
        )

    def threads(self) -> int | None:
        return tf.config.threading.get_intra_op_parallelism_threads() or None

    def kernels(self) -> dict[str, str]:
        return {"tensorflow onednn": "on" if private.uses_onednn() else "off"} | xla_flags()

    def handicaps(self) -> list[str]:
        if widest_vectors() == 512 and not private.uses_onednn():
            return ["TensorFlow runs without oneDNN on a CPU with 512-bit vectors"]
        return []


class _TensorFlowProbe(Probe):
    _allowed = False

    def switch_tf32_off(self) -> list[str]:
        switches = tf.config.experimental
        has_gpu = bool(tf.config.get_visible_devices("GPU"))
        self._allowed = has_gpu and switches.tensor_float_32_execution_enabled()
        switches.enable_tensor_float_32_execution(False)
        return ["matmul"] if self._allowed else []

    def restore_tf32(self) -> None:
        tf.config.experimental.enable_tensor_float_32_execution(self._allowed)

    def lowest_precision(self) -> None:
        return None
