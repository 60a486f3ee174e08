"""torch's live tensors, and its account of a process."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchbed.backends.probe import Probe
from benchbed.backends.toolkit import SymptomWatch, Toolkit
from benchbed.backends.torch import flops, private
from benchbed.backends.torch.probe import TorchProbe
from benchbed.observer.levers import Conditions, Site
from benchbed.observer.places import users_line
from benchbed.observer.recompiles import Recompile
from benchbed.observer.seen import Call
from benchbed.observer.torch.calls import collected_calls
from benchbed.observer.torch.peaks import PeakTrace
from benchbed.observer.torch.recompiles import compilations
from benchbed.observer.torch.scalers import skipped_updates
from benchbed.observer.torch.shortage import examine
from benchbed.observer.torch.site import TorchSite
from benchbed.observer.torch.symptoms import watch_symptoms
from benchbed.probes import handoff
from benchbed.probes.cpu import widest_vectors
from benchbed.spec import Case, DeviceMemory
from benchbed.spec.backend import device_name
from benchbed.spec.protocol import COMMUNICATION_PHASE
from benchbed.spec.training import Replay

_UPLOADS = ("to", "cuda", "tensor", "as_tensor", "copy_")
_BITS = {torch.float32: torch.int32, torch.bfloat16: torch.int16, torch.float16: torch.int16}
_LEAST_CONDENSED, _ROW = 2**18, 1021  # a prime, so that the rows cut across a matrix's own


class TorchToolkit(Toolkit):
    phases = (
        ("/observer/torch/collectives.py", COMMUNICATION_PHASE),
        ("/torch/utils/data/", "loading"),
        ("/accelerate/data_loader.py", "loading"),
        ("/torch/autograd/__init__.py:backward", "backward"),
        ("/torch/autograd/__init__.py:grad", "backward"),
        ("/torch/nn/modules/module.py:zero_grad", "optimiser"),
        ("/torch/nn/modules/module.py:_call_impl", "forward"),
        ("/torch/nn/functional.py", "forward"),
        ("/torch/_functorch/", "forward"),
        ("/torch/nn/utils/clip_grad.py", "optimiser"),
        ("/torch/amp/grad_scaler.py", "optimiser"),
        ("/torch/optim/", "optimiser"),
    )

    def use(self, case: Case) -> None:
        # No default device is set: a model that is left on the CPU must be seen to be there.
        self.attach(case)
        os.environ["KERAS_TORCH_DEVICE"] = str(self.device)
        if case.threads:
            self.set_threads(case.threads)
        if case.on_gpu:
            torch.cuda.set_device(self.device)

    def attach(self, case: Case) -> None:
        self.device = torch.device(f"cuda:{case.device_index}" if case.on_gpu else "cpu")

    def set_threads(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def records_gradients(self) -> bool:
        # torch itself switches them off inside a custom function, and inside compiled code.
        return torch.is_grad_enabled() or private.is_in_custom_function()

    @property
    def _on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def seed_step(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)

    def probe(self, replay: Replay, seed: int) -> Probe:
        return TorchProbe(replay, seed)

    def site(self, conditions: Conditions) -> Site:
        return TorchSite(conditions)

    def watch_symptoms(
        self, tensors: dict[str, Any], given: Any
    ) -> AbstractContextManager[SymptomWatch]:
        return watch_symptoms(tensors, given)

    def peak_trace(self, on_gpu: bool) -> PeakTrace:
        return PeakTrace(on_gpu)

    def lasting_bytes(self, weights: list[Any]) -> dict[str, int]:
        return examine([], self._on_gpu)["parts"]

    def take_scaler_counts(self) -> tuple[int, int]:
        return skipped_updates().take_counts()

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value)

    def wants_gradient(self, tensor: Tensor) -> bool | None:
        return tensor.requires_grad if isinstance(tensor, torch.nn.Parameter) else None

    def device_of(self, tensor: Tensor) -> str:
        return device_name(tensor.device.type, tensor.device.index)

    def to_host(self, tensor: Tensor) -> NDArray:
        tensor = tensor.detach()
        tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor.to_dense()
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
        return (tensor.float() if is_narrow else tensor).to("cpu", copy=True).numpy()

    def condensed(self, tensor: Tensor) -> NDArray:
        """Copying a large model from a GPU would take a second for each look at its weights."""
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not (is_plain and tensor.dtype in _BITS and tensor.numel() >= _LEAST_CONDENSED):
            return self.to_host(tensor)
        values = tensor.detach().reshape(-1)
        bits, whole = values.view(_BITS[tensor.dtype]), len(values) // _ROW * _ROW
        # Integers, so that the smallest change shows. Two changes cancel only within one row.
        sums = bits[:whole].view(-1, _ROW).sum(1, dtype=bits.dtype)
        parts = sums, bits[whole:], torch.stack(values.aminmax())
        return self.to_host(torch.cat([part.double() for part in parts]))

    def assign(self, tensor: Tensor, values: NDArray) -> bool:
        if tensor.layout == torch.strided:
            tensor.data.copy_(torch.as_tensor(values))
        return tensor.layout == torch.strided

    def detach(self, loss: Any) -> Any:
        return loss.detach() if isinstance(loss, Tensor) else loss

    def is_asynchronous(self) -> bool:
        return self._on_gpu

    def model_calls(self, trains: bool) -> AbstractContextManager[list[Call]]:
        return collected_calls(with_evaluation=not trains)

    def wait(self, results: Any = None) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self.device)

    def numbers(self, losses: list[Any]) -> NDArray:
        if all(type(loss) is Tensor for loss in losses):
            return super().numbers(torch.stack(losses).tolist())
        return super().numbers(list(map(float, losses)))

    def memory(self) -> DeviceMemory | None:
        if not self._on_gpu:
            return None
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        return DeviceMemory(
            in_use=stats["allocated_bytes"]["all"]["current"],
            peak=stats["allocated_bytes"]["all"]["peak"],
            reserved=stats["reserved_bytes"]["all"]["peak"],
            allocations=stats["allocation"]["all"]["allocated"],
            retries=stats["num_alloc_retries"],
        )

    def limit_memory(self, case: Case, limit: int) -> None:
        total = torch.cuda.get_device_properties(case.device_index).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), case.device_index)

    @contextmanager
    def profiler(self, path: Path) -> Iterator[None]:
        kinds = torch.profiler.ProfilerActivity
        activities = [kinds.CPU, kinds.CUDA] if self._on_gpu else [kinds.CPU]
        with torch.profiler.profile(activities=activities) as profiler:
            yield
        profiler.export_chrome_trace(str(path))

    def compile_seconds(self) -> float:
        return private.compile_seconds()

    def take_recompiles(self) -> list[Recompile]:
        return compilations().take()

    def host_syncs(self, work: Callable[[], object]) -> list[str]:
        places: dict[str | None, None] = {}

        def note(message: Warning | str, *_: Any) -> None:
            if "synchronizing CUDA operation" in str(message):
                places[users_line()] = None

        # A mode would make compiled code compile again.
        with (
            warnings.catch_warnings(),
            nullcontext() if self.compile_seconds() else handoff.entered(_QuietUploads()),
        ):
            warnings.simplefilter("always")
            warnings.showwarning = note  # type: ignore[assignment]
            torch.cuda.set_sync_debug_mode("warn")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return list(filter(None, places))

    def count_flops(self, work: Callable[[], object]) -> int | str:
        if self.compile_seconds():
            return "torch's counter cannot see into compiled code"
        return flops.count_flops(work)

    def products(self, size: int, precision: str) -> list[Callable[[], object]]:
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        dtype = getattr(torch, precision.replace("tf32", "float32"))
        left, right = torch.rand(2, size, size, dtype=dtype, device=self.device)
        routes: list[Callable[[], object]] = [lambda: float((left @ right.T)[0, 0])]
        if not self._on_gpu and precision == "float32" and torch.backends.mkldnn.is_available():
            routes.append(lambda: private.onednn_linear(left, right))
        return routes

    def threads(self) -> int:
        return handoff.call(torch.get_num_threads)

    def kernels(self) -> dict[str, str]:
        onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        return {
            "torch blas": "mkl" if torch.backends.mkl.is_available() else "other",
            "torch kernels": torch.backends.cpu.get_cpu_capability(),
            "torch onednn": "on" if onednn else "off",
        }

    def handicaps(self) -> list[str]:
        used, offered = torch.backends.cpu.get_cpu_capability(), widest_vectors()
        if offered and {"AVX512": 512, "AVX2": 256}.get(used, 128) < offered:
            return [f"torch runs its {used} kernels on a CPU with {offered}-bit vectors"]
        return []


class _QuietUploads(TorchFunctionMode):
    """Copying a batch to the GPU synchronises too, but it asks for no result."""

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        sources = args[1:] if name == "copy_" else args[:1]
        if name not in _UPLOADS or any(getattr(source, "is_cuda", False) for source in sources):
            return function(*args, **kwargs or {})
        torch.cuda.set_sync_debug_mode("default")
        try:
            return function(*args, **kwargs or {})
        finally:
            torch.cuda.set_sync_debug_mode("warn")
