"""Reads torch's tensors without waiting: a copy is queued, and an event shows when it is done."""

from typing import Any

import torch
from torch import Tensor

from benchbed.observer.timeline.readings import DeviceMemory, Pending, Readings, spread

_NUMBERS_A_WEIGHT = 256


class TorchReadings(Readings):
    def __init__(self, on_gpu: bool) -> None:
        # Looking it up would take longer than recording an event in it.
        self._stream = (
            torch.cuda.current_stream() if on_gpu and torch.cuda.is_initialized() else None
        )

    def numbers(self, values: list[Any]) -> Pending:
        on_device = [one for one in values if isinstance(one, Tensor) and not one.is_cpu]
        if not on_device:
            return super().numbers(values)
        with torch.no_grad():
            if len({(one.dtype, one.shape) for one in on_device}) > 1:
                on_device = [one.reshape(()).float() for one in on_device]
            pending = _copied(torch.stack(on_device).reshape(-1))

        def in_order() -> list[float] | None:
            if (arrived := pending()) is None:
                return None
            numbers = iter(arrived)
            is_copied = [isinstance(one, Tensor) and not one.is_cpu for one in values]
            pairs = zip(values, is_copied, strict=True)
            return [next(numbers) if copied else float(one) for one, copied in pairs]

        return in_order

    def sample(self, weights: list[Any]) -> Pending | None:
        parts = []
        with torch.no_grad():
            for weight in spread(weights):
                values = weight.detach()
                values = values.to_local() if hasattr(values, "to_local") else values
                is_plain = type(values) is Tensor and values.layout == torch.strided
                if is_plain and values.is_floating_point() and values.untyped_storage().size():
                    length = min(_NUMBERS_A_WEIGHT, values.numel() * values.is_contiguous()) or 1
                    stride = values.numel() // length  # a step may move few rows of an embedding
                    parts += [values.as_strided((length,), (stride,)).double()] * bool(stride)
            parts = [part for part in parts if part.device == parts[0].device]
            return _copied(torch.cat(parts)) if parts else None

    def device_of(self, tensor: Any) -> str:
        return "cpu" if getattr(tensor, "is_cpu", True) else "gpu"

    def memory(self, tensor: Any) -> DeviceMemory | None:
        if not getattr(tensor, "is_cuda", False):
            return None
        allocated = torch.cuda.memory_stats_as_nested_dict(tensor.device)["allocated_bytes"]["all"]
        size = torch.cuda.get_device_properties(tensor.device).total_memory
        return DeviceMemory(allocated["current"], allocated["peak"], size)

    def mark_progress(self) -> Any:
        if self._stream is None or torch.cuda.is_current_stream_capturing():
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def device_seconds(self, earlier: Any, later: Any) -> Pending:
        return lambda: [earlier.elapsed_time(later) / 1000] if later.query() else None


def _copied(values: Tensor) -> Pending:
    if not values.is_cuda:
        return values.tolist
    copy = values.to("cpu", non_blocking=True)
    done = torch.cuda.Event()
    done.record(torch.cuda.current_stream(values.device))
    return lambda: copy.tolist() if done.query() else None
