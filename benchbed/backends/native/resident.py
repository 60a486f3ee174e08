"""The route for a model that fits on the chip: resident.cu, one launch for a block of steps."""

from typing import Any

import cupy
import numpy as np

from benchbed.backends.native.layout import THREADS, Card, ResidentPlan
from benchbed.backends.native.storage import Storage, arguments
from benchbed.spec import Dataset

# Denormals are flushed, as in every backend. Quotients and roots are right to two ulps.
COMPILER_OPTIONS = ("--std=c++17", "--ftz=true", "--prec-div=false", "--prec-sqrt=false")


class ResidentRoute:
    def __init__(self, plan: ResidentPlan, card: Card, storage: Storage, data: Dataset) -> None:
        self.technique = "one launch a block, weights on chip"
        if plan.case.weights == "sparse":
            self.technique += " (CSR values, spread into dense tiles there)"
        self._storage, self._blocks, self._shared_bytes = (
            storage,
            plan.blocks(card),
            plan.shared_bytes,
        )
        self._kernel = cupy.RawKernel(
            plan.source(), "train", COMPILER_OPTIONS, enable_cooperative_groups=True
        )
        self._kernel.max_dynamic_shared_size_bytes = plan.shared_bytes
        rows, features = data.inputs.shape
        padded = np.zeros((rows, plan.input_tiles * plan.tile_inputs), np.float32)
        padded[:, :features], padded[:, features] = data.inputs, 1
        self._data = cupy.asarray(padded), cupy.asarray(data.labels)
        samples = plan.case.batch_size + 3  # the kernel takes them in fours
        self._arrivals = cupy.zeros(2, cupy.uint32)
        self._workspace = (
            cupy.asarray(plan.owners(self._blocks)),
            cupy.asarray(plan.tile_table(self._blocks)),
            cupy.zeros(plan.upper_starts[-1] + 4, cupy.float32),
            cupy.zeros(samples * plan.first_tiles * plan.tile_units, cupy.float32),
            cupy.zeros(samples * plan.record_size, cupy.float32),
        )

    def holdings(self) -> dict[str, Any]:
        return {"data": self._data, "buffers": self._workspace}

    def launch(self, steps: int) -> None:
        storage = self._storage
        self._arrivals.data.memset_async(0, self._arrivals.nbytes)
        given = arguments(
            *(*self._data, storage.batches, storage.rules, steps),
            *(*storage.trained, *self._workspace, self._arrivals, storage.losses),
        )
        self._kernel((self._blocks,), (THREADS,), given, shared_mem=self._shared_bytes)
