"""Chooses the route by the model and the card, and reads the state back."""

from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from benchbed.backends.native.graphs import GraphRoute, Predictor
from benchbed.backends.native.layout import Card, ResidentPlan
from benchbed.backends.native.network import Network
from benchbed.backends.native.resident import ResidentRoute
from benchbed.backends.native.storage import Storage
from benchbed.backends.native.toolkit import CupyToolkit
from benchbed.spec import Case, Dataset, DeviceMemory, Evidence, Model


class NativeTrainer:
    def __init__(self, case: Case, model: Model, data: Dataset) -> None:
        self.case, self.toolkit = case, CupyToolkit()
        self.toolkit.use(case)
        self.stream = cupy.cuda.Stream(non_blocking=True)  # the default one cannot be captured
        self.stream.use()
        self.storage = Storage(case, model)
        self.network = Network(self.storage, model)
        self.predictors: dict[int, Predictor] = {}
        self.steps_queued = 0
        self.technique = "CUDA graph with its copies"
        if case.task == "train":
            card = _describe(self.toolkit.device)
            plan = ResidentPlan.fit(case, model, card)
            self.route = (
                ResidentRoute(plan, card, self.storage, data)
                if plan
                else GraphRoute(self.network, card, data)
            )
            self.technique = self.route.technique

    def train(self, batches: NDArray) -> None:
        self.steps_queued = len(batches)
        self.storage.load_block(batches)
        self.route.launch(len(batches))

    def wait(self) -> NDArray:
        return self.storage.losses[: self.steps_queued].get().mean(axis=1, dtype=np.float64)

    def predict(self, inputs: NDArray) -> NDArray:
        if len(inputs) not in self.predictors:
            self.predictors[len(inputs)] = Predictor(self.network, len(inputs))
        return self.predictors[len(inputs)](inputs)

    def state(self) -> Model:
        storage = self.storage
        first, second = map(storage.on_host, storage.moments) if storage.moments else ([], [])
        return storage.packing.state(storage.on_host(storage.params), first, second, storage.steps)

    def holdings(self) -> dict[str, Any]:
        held = {"weights": self.storage.params, "optimizer": self.storage.moments}
        held["structure"] = self.network.sparse
        return held | (self.route.holdings() if self.case.task == "train" else {})

    def evidence(self) -> Evidence:
        storage = self.storage
        return Evidence(
            device=self.toolkit.device_of(storage.params),
            dtype=storage.params.dtype.name,
            layout="csr"
            if self.network.sparse
            else "masked"
            if self.network.layers[0].pattern
            else "dense",
            stored_values=storage.params.size,
            optimizer_values=sum(moments.size for moments in storage.moments),
            tensors=len(storage.shapes),
            technique=self.technique,
        )

    def memory(self) -> DeviceMemory:
        return self.toolkit.memory()


def _describe(device: cupy.cuda.Device) -> Card:
    facts = device.attributes
    return Card(
        multiprocessors=facts["MultiProcessorCount"],
        shared_bytes=facts["MaxSharedMemoryPerBlockOptin"],
        has_async_copy=int(device.compute_capability) >= 80 and bool(facts["CooperativeLaunch"]),
    )
