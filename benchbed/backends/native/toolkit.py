"""CuPy's live arrays."""

from collections.abc import Callable
from typing import Any

import cupy
from numpy.typing import NDArray

from benchbed.backends.toolkit import Toolkit
from benchbed.spec import Case, DeviceMemory
from benchbed.spec.backend import device_name


class CupyToolkit(Toolkit):
    def use(self, case: Case) -> None:
        self.device = cupy.cuda.Device(case.device_index)
        self.device.use()

    def seed(self, seed: int) -> None:
        cupy.random.seed(seed)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, cupy.ndarray)

    def device_of(self, tensor: Any) -> str:
        return device_name("gpu", tensor.device.id)

    def to_host(self, tensor: Any) -> NDArray:
        return tensor.get()

    def keep(self, loss: Any) -> Any:
        return loss.copy() if isinstance(loss, cupy.ndarray) else float(loss)

    def is_asynchronous(self) -> bool:
        return True

    def wait(self, results: Any = None) -> None:
        self.device.synchronize()

    def numbers(self, losses: list[Any]) -> NDArray:
        return super().numbers(list(map(float, losses)))

    def memory(self) -> DeviceMemory:
        # The pool gives nothing back, so its size is the most that was ever in use, or a bit more.
        pool = cupy.get_default_memory_pool()
        return DeviceMemory(
            in_use=pool.used_bytes(), peak=pool.total_bytes(), reserved=pool.total_bytes()
        )

    def products(self, size: int, precision: str) -> list[Callable[[], object]]:
        if precision not in ("float32", "float64"):
            return []
        matrix = cupy.random.random((size, size), precision)
        return [lambda: float((matrix @ matrix)[0, 0])]

    def threads(self) -> None:
        return None

    def kernels(self) -> dict[str, str]:
        return {"nvrtc": ".".join(map(str, cupy.cuda.nvrtc.getVersion()))}

    def handicaps(self) -> list[str]:
        return []
