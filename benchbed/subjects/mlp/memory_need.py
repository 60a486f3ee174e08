"""Whether a case can fit, asked before anything is allocated for it."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from benchbed.data.workloads import Shape
from benchbed.observer.memory.ledger import FORWARD
from benchbed.observer.memory.shortage import BUILDING
from benchbed.probes import heap, machine
from benchbed.spec import Case, Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.shortage import Shortage
from benchbed.spec.text import format_bytes
from benchbed.subjects.mlp.models import plan_chains

_NOTABLE_SHARE = 0.1


def least_host_bytes(case: Case, shape: Shape) -> int:
    """A lower bound, so that no case that would fit is refused. The driver watches the rest."""
    layers = [layer for chain in plan_chains(case, shape) for layer in chain]
    sizes = [layer.inputs * layer.outputs for layer in layers]
    values, width = sum(sizes) * (case.density or 1), np.dtype(case.dtype).itemsize
    need = 2 * 4 * values  # the initial model, and the adapter's copy
    if case.task == "train":
        states = (
            2 if case.on_gpu else 3
        )  # the checks hold one from before a step and one from after
        need += states * values * width * (3 if case.optimizer == "adam" else 1)
    if not case.on_gpu:
        widths = [layer.outputs for layer in layers]
        need += case.batch_size * 2 * (sum(widths) if case.task == "train" else max(widths))
    return int(max(need, 4 * max(sizes)))


def facts_of_need(case: Case, shape: Shape, limit: int | None) -> dict[str, Any]:
    """The fields of a `Shortage` that follow from the case alone."""
    layers = [layer for chain in plan_chains(case, shape) for layer in chain]
    width = np.dtype(case.dtype).itemsize
    least = least_host_bytes(replace(case, batch_size=1), shape)
    if case.on_gpu:
        values = sum(layer.inputs * layer.outputs for layer in layers) * (case.density or 1)
        copies = 1 if case.task != "train" else 4 if case.optimizer == "adam" else 2
        least = int(copies * values * width)
    for_batch = case.batch_size * sum(layer.inputs + layer.outputs for layer in layers) * width
    batch_matters = for_batch >= _NOTABLE_SHARE * (limit or least)
    return {"least": least, "activity": FORWARD if batch_matters else BUILDING}


def require_room(case: Case, shape: Shape, limit: int | None) -> None:
    need, rooms = least_host_bytes(case, shape), {"is free": machine.available_memory()}
    if limit and not case.on_gpu:
        rooms["is left under the limit"] = max(0, limit - heap.rss())
    for words, room in rooms.items():
        if need > room:
            reason = f"it needs {format_bytes(need)} or more, and {format_bytes(room)} {words}"
            facts = facts_of_need(case, shape, room)
            shortage = Shortage(on_gpu=False, steps=0, limit=room, **facts)
            raise CaseFailed(Status.OUT_OF_MEMORY, f"{reason}. {shortage.explain()}")
