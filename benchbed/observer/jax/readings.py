"""Reads JAX's arrays once they are ready. It runs no operator, since each would be compiled."""

from typing import Any

import jax

from benchbed.observer.timeline.readings import (
    LARGEST_SAMPLED,
    DeviceMemory,
    Pending,
    Readings,
    spread,
)


class JaxReadings(Readings):
    def numbers(self, values: list[Any]) -> Pending:
        def arrived() -> list[float] | None:
            if any(map(self.is_busy, values)):
                return None
            return [_on_host(one)[0] for one in values if not _is_deleted(one)]

        return arrived

    def sample(self, weights: list[Any]) -> Pending | None:
        """The next step may take them over, so they are read now or not at all."""
        chosen = spread([one for one in weights if one.size <= LARGEST_SAMPLED] or weights[-1:])
        if any(_is_deleted(one) or self.is_busy(one) for one in chosen):
            return None
        numbers = [number for one in chosen for number in _on_host(one)]
        return lambda: numbers

    def device_of(self, tensor: Any) -> str:
        if not isinstance(tensor, jax.Array):
            return "cpu"
        return "cpu" if next(iter(tensor.sharding.device_set)).platform == "cpu" else "gpu"

    def memory(self, tensor: Any) -> DeviceMemory | None:
        if self.device_of(tensor) == "cpu":
            return None
        found = next(iter(tensor.sharding.addressable_devices)).memory_stats()
        if not found:
            return None
        return DeviceMemory(found["bytes_in_use"], found["peak_bytes_in_use"], found["bytes_limit"])

    def is_busy(self, result: Any) -> bool:
        return isinstance(result, jax.Array) and not (result.is_deleted() or result.is_ready())


def _is_deleted(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.is_deleted()


def _on_host(value: Any) -> list[float]:
    """A copy, since a view would keep the array from being donated."""
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        value = value.addressable_data(0)
    copy = jax.device_get(value)
    return copy.reshape(-1)[:256].astype(float).tolist() if hasattr(copy, "shape") else [copy]
