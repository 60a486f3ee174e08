"""What torch's modes share: the parameters, the data, and reading both back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from benchbed.backends.packing import Packing
from benchbed.backends.toolkit import ToolkitTrainer
from benchbed.backends.torch.toolkit import TorchToolkit
from benchbed.observer.memory import ledger
from benchbed.observer.torch.peaks import PeakTrace
from benchbed.spec import Case, Dataset, Evidence, Inspection, Model
from benchbed.spec.backend import device_name

LAYOUTS = {torch.sparse_csr: "csr", torch.sparse_csc: "csc", torch.sparse_coo: "coo"}

_FOLDER = Path(__file__).parent
_PHASES = {"gather": ledger.LOADING, "logits": ledger.FORWARD, "loss": ledger.FORWARD}
_PHASES |= {"differentiate": ledger.BACKWARD, "update": ledger.UPDATE}

to_host = TorchToolkit().to_host


class TorchTrainer(ToolkitTrainer, ABC):
    technique: str

    def __init__(self, case: Case, model: Model, data: Dataset) -> None:
        self.case, self.model, self.packing = case, model, Packing(case, model)
        self.toolkit = TorchToolkit()
        self.toolkit.use(case)
        self.device = self.toolkit.device
        self.dtype = getattr(torch, case.dtype)
        self.stored = [self.place(values) for values in self.packing.pack(model.params)]
        self.frozen = {name: self.place(v).to(self.dtype) for name, v in model.frozen.items()}
        self.forward: Callable[[Tensor], Tensor] = self.logits
        is_resident = case.feed == "resident" and case.task == "train"
        self.data_device = self.device if is_resident else torch.device("cpu")
        label_type = torch.int64 if model.loss == "cross-entropy" else self.dtype
        self.inputs = torch.from_numpy(data.inputs).to(self.data_device, self.dtype)
        self.labels = torch.from_numpy(data.labels).to(self.data_device, label_type)

    @abstractmethod
    def train(self, batches: NDArray) -> None: ...

    @abstractmethod
    def wait(self) -> NDArray: ...

    @abstractmethod
    def logits(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def trace(self, inputs: Tensor, labels: Tensor) -> tuple[dict[str, Tensor], Sequence[Tensor]]:
        """A batch's activations by layer, and the gradients of the stored tensors."""

    @abstractmethod
    def optimizer_state(self) -> tuple[list[Tensor], list[Tensor], int]:
        """Both moments, and the step count."""

    @abstractmethod
    def layout(self) -> str: ...

    def place(self, array: NDArray) -> Tensor:
        return torch.tensor(array, device=self.device)

    def named(self, stored: Sequence[Tensor]) -> dict[str, Tensor]:
        return self.packing.named(stored, torch.split)

    def gather(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        inputs, labels = self.inputs.index_select(0, rows), self.labels.index_select(0, rows)
        return inputs.to(self.device), labels.to(self.device)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.model.loss == "cross-entropy":
            return F.cross_entropy(logits, labels)
        return F.mse_loss(logits, labels, reduction="sum")

    def constrain(self) -> None:
        if self.model.unit_columns:
            with torch.no_grad():
                values = self.named([tensor.detach() for tensor in self.stored])
                for layer in self.model.layers:
                    weight = values[layer.weight]
                    weight /= weight.square().sum(dim=0).sqrt_()

    def predict(self, inputs: NDArray) -> NDArray:
        with torch.no_grad():
            return to_host(self.forward(torch.from_numpy(inputs).to(self.device, self.dtype)))

    def state(self) -> Model:
        *moments, step = self.optimizer_state()
        params, first, second = (list(map(to_host, group)) for group in (self.stored, *moments))
        return self.packing.state(params, first, second, step)

    def evidence(self) -> Evidence:
        first, second, _ = self.optimizer_state()
        live = self.stored + first + second
        return Evidence(
            device=",".join(sorted({device_name(t.device.type, t.device.index) for t in live})),
            dtype=",".join(sorted({str(t.dtype).removeprefix("torch.") for t in live})),
            layout=self.layout(),
            stored_values=sum(tensor.numel() for tensor in self.stored),
            optimizer_values=sum(tensor.numel() for tensor in first + second),
            tensors=len(self.stored),
            technique=self.technique,
        )

    def holdings(self) -> dict[str, Any]:
        first, second, _ = self.optimizer_state()
        named = self.packing.by_name
        return {
            "weights": named(self.stored),
            "gradients": named([tensor.grad for tensor in self.stored]),
            "optimizer": [named(first), named(second)],
            "data": [self.inputs, self.labels],
        }

    def peak_trace(self) -> PeakTrace | None:
        trace = PeakTrace(self.case.on_gpu)
        trace.is_source = lambda file: Path(file).parent == _FOLDER and Path(file).stem != "private"
        trace.phases_by_function = _PHASES
        return trace

    def inspect(self, rows: NDArray) -> Inspection:
        inputs, labels = self.gather(torch.from_numpy(np.array(rows)).to(self.data_device))
        activations, gradients = self.trace(inputs, labels)
        return Inspection(
            to_host(inputs),
            to_host(labels),
            {name: to_host(values) for name, values in activations.items()},
            self.packing.unpack(list(map(to_host, gradients))),
        )
