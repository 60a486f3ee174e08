"""What an adapter provides. docs/adapters.md describes the optional methods."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import msgspec
from numpy.typing import NDArray

from benchbed.spec.case import Case
from benchbed.spec.model import Dataset, Model, Tensors


class Device(msgspec.Struct, frozen=True):
    name: str  # as in the `device` axis: cpu, gpu, gpu:1
    description: str = ""


def device_name(kind: str, index: int | None) -> str:
    kind = "gpu" if kind.lower() == "cuda" else kind.lower()
    return f"{kind}:{index}" if index else kind


def unroll_limit(case: Case, model: Model) -> int:
    """The most steps that one turn of a compiled loop may take. The closing check is longer than
    this, so that it runs through the unrolled code. Only short steps on a GPU gain by unrolling."""
    return 8 if case.on_gpu and model.dense_size <= 2**21 else 1


class Evidence(msgspec.Struct, frozen=True, kw_only=True):
    """Read back from the live tensors, never copied from the case."""

    device: str
    dtype: str
    layout: str  # dense, masked, or the name of a sparse format
    stored_values: int  # elements in the trained parameters
    optimizer_values: int  # elements in the optimiser's moments
    tensors: int  # tensors that hold the trained parameters
    technique: str = ""


class DeviceMemory(msgspec.Struct, frozen=True, kw_only=True):
    in_use: int
    peak: int
    reserved: int | None = None
    allocations: int | None = None
    retries: int | None = None


@dataclass(frozen=True, eq=False)
class Inspection:
    """One batch as the device sees it, without an update."""

    inputs: NDArray
    labels: NDArray
    activations: Tensors  # by layer name
    gradients: Tensors  # by parameter name


class HostPool(Protocol):
    """Host memory that a framework hands out and takes back without malloc's knowing."""

    def in_use(self) -> int: ...

    def requests(self, work: Callable[[], object]) -> list[int]:
        """The sizes that `work` asks for."""

    def passing_bytes(self, work: Callable[[], object]) -> int:
        """The most that `work` holds beside what outlives it."""


class Trainer(Protocol):
    def train(self, batches: NDArray) -> None:
        """Take a step for each row of `(steps, batch_size)` row numbers. May return once queued."""

    def wait(self) -> NDArray:
        """Block until every update is done, and return the losses of the last `train`."""

    def predict(self, inputs: NDArray) -> NDArray:
        """The logits for these rows."""

    def state(self) -> Model:
        """A fresh copy of the weights, the optimiser's moments and its own step count."""

    def evidence(self) -> Evidence: ...


class Backend(Protocol):
    def devices(self) -> list[Device]: ...

    def unsupported(self, case: Case) -> str | None:
        """Why this framework cannot do the case, or None if it can."""

    def start(self, case: Case, model: Model, data: Dataset) -> Trainer: ...
