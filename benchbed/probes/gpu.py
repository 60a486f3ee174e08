"""NVIDIA cards, through NVML. A query that the card or the driver refuses gives None."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import psutil
import pynvml

from benchbed.spec.record import GpuUse

_SAMPLE_EVERY_S = 0.2  # NVML's counters move no faster
_SHORTEST_ENERGY_WINDOW_S = 0.5
_THROTTLES = 0x04 | 0x08 | 0x20 | 0x40 | 0x80  # power cap, slowdown, heat twice, power brake


def _ask(query: Callable, *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


@cache
def _connected(pid: int) -> bool:
    """Once for each process: a connection does not survive a fork."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def _all_cards() -> list[Any]:
    if not _connected(os.getpid()):
        return []
    indices = range(_ask(pynvml.nvmlDeviceGetCount) or 0)
    return list(filter(None, (_ask(pynvml.nvmlDeviceGetHandleByIndex, i) for i in indices)))


def card_count() -> int:
    """Hidden ones too."""
    return len(_all_cards())


def visible_cards(variables: Mapping[str, str] = os.environ) -> list[Any]:
    """In a framework's order. As in CUDA, an entry is an index or the start of a UUID, and the
    list ends at the first entry that names no card."""
    present, listed = _all_cards(), variables.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return present
    found = []
    for entry in map(str.strip, listed.split(",")):
        if entry.isdigit():
            matches = present[int(entry) : int(entry) + 1]
        elif entry.startswith("MIG-") and present:
            matches = [_ask(pynvml.nvmlDeviceGetHandleByUUID, entry)]
        else:
            matches = [card for card in present if entry and uuid(card).startswith(entry)]
        if len(matches) != 1 or matches[0] is None:
            break
        found += matches
    return found


def find_card(index: int, variables: Mapping[str, str] = os.environ) -> Any:
    visible = visible_cards(variables)
    return visible[index] if index < len(visible) else None


def cards(variables: Mapping[str, str] = os.environ) -> tuple[tuple[str, ...], str | None]:
    """The visible cards' names, and the driver's version."""
    names = tuple(_ask(pynvml.nvmlDeviceGetName, c) or "GPU" for c in visible_cards(variables))
    return names, _ask(pynvml.nvmlSystemGetDriverVersion) if names else None


def has_bfloat16(variables: Mapping[str, str] = os.environ) -> bool | None:
    """Tensor cores have it from compute capability 8 on. None if the cards differ or do not say."""
    answers = set()
    for card in visible_cards(variables):
        capability = _ask(pynvml.nvmlDeviceGetCudaComputeCapability, card)
        answers.add(capability[0] >= 8 if capability else None)
    return answers.pop() if len(answers) == 1 else None


def uuid(card: Any) -> str:
    return _ask(pynvml.nvmlDeviceGetUUID, card) or ""


def free_bytes(card: Any) -> int | None:
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, card)
    return memory.free if memory else None


def other_processes(card: Any) -> set[int]:
    """The ids of those that hold the card, apart from this process and the ones that it started."""
    holders = {one.pid for one in _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, card) or ()}
    own = psutil.Process()
    return holders - {own.pid, *(child.pid for child in own.children(recursive=True))}


def is_exclusive(card: Any) -> bool:
    """Whether the card's compute mode lets only one process at a time hold a context on it."""
    mode = _ask(pynvml.nvmlDeviceGetComputeMode, card)
    return mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS


class GpuMeter:
    """Watches a card from its creation, at the edges of blocks."""

    def __init__(self, card: Any) -> None:
        self._card = card
        self._millijoules = _ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, card)
        self._began = self._sampled = time.monotonic()
        self._utilization: list[float] = []
        self._throttled: list[bool] = []

    def sample(self) -> None:
        if time.monotonic() - self._sampled < _SAMPLE_EVERY_S:
            return
        self._sampled = time.monotonic()
        if rates := _ask(pynvml.nvmlDeviceGetUtilizationRates, self._card):
            self._utilization.append(rates.gpu / 100)
        reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, self._card)
        if reasons is not None:
            self._throttled.append(bool(reasons & _THROTTLES))

    def read(self, samples: int, training_s: float, unmeasured: dict[str, str]) -> GpuUse:
        window = time.monotonic() - self._began
        millijoules, joules = _ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._card), None
        if millijoules is None or self._millijoules is None:
            unmeasured["joules_per_sample"] = "this card has no energy counter"
        elif training_s < max(_SHORTEST_ENERGY_WINDOW_S, 0.8 * window):
            unmeasured["joules_per_sample"] = "needs 0.5 s of nearly unbroken training"
        else:
            joules = (millijoules - self._millijoules) / 1000 / samples
        if not self._utilization:
            unmeasured["gpu_utilization"] = "NVML gave no sample in the time that training took"
        memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, self._card)
        return GpuUse(
            memory_bytes=memory.total if memory else None,
            utilization=statistics.median(self._utilization) if self._utilization else None,
            throttled=any(self._throttled) if self._throttled else None,
            joules_per_sample=joules,
        )
