"""Gathers the facts at the moment when memory has run out. Until then it only notes some levels."""

import itertools
import os
import re
import statistics
import sys
import traceback
from collections import deque
from collections.abc import Callable
from importlib import import_module
from types import FrameType
from typing import Any

from benchbed.observer.memory import arrays, ledger
from benchbed.observer.memory.errors import figures_in, message_of
from benchbed.observer.memory.growth import largest_holder
from benchbed.observer.objects import instances

BUILDING = "building"
STEPS_WITH_LEVELS = 8  # each gets one, since a fast leak may soon fill the memory

_LEVELS_KEPT = 16
_FEWEST_RISES = 2
# By a part of a frame's `file:function`. Of those on the stack, the earliest here holds.
_ACTIVITIES = (
    ("/torch/utils/data/", ledger.LOADING),
    ("/torch/autograd/__init__.py:", ledger.BACKWARD),
    ("/torch/nn/modules/module.py:_call_impl", ledger.FORWARD),
    ("/torch/optim/optimizer.py:wrapper", ledger.UPDATE),
    (r"/torch/nn/modules/.*:(_apply|__init__|load_state_dict)$", BUILDING),
    (r"/keras/.*:add_(weight|variable)$", BUILDING),
    (r"/keras/.*:(evaluate|predict)$", ledger.EVALUATION),
    (r"/keras/.*:(fit|train_on_batch|__call__)$", ledger.FORWARD),
    ("/tensorflow/python/eager/(polymorphic_function/|backprop)", ledger.FORWARD),
    ("/benchbed/observer/jax/events.py:run_transformed", ledger.FORWARD),
    ("/benchbed/subjects/(mlp/|step/runner.py:take)", ledger.FORWARD),
)


class Circumstances:
    """What is known of a process before it runs out."""

    def __init__(self) -> None:
        self.on_gpu = False
        self.limit: int | None = None
        self.steps: Callable[[], int] = lambda: 0
        self.weights: Callable[[], list[Any]] = list
        self.own_facts: Callable[[], dict[str, Any]] | None = None  # in place of a search
        self.bytes_before_model = 0  # on the host
        self._levels: deque[tuple[int, int]] = deque(maxlen=_LEVELS_KEPT)
        self._lowest = sys.maxsize

    def note_level(self, step: int, in_use: int) -> None:
        """Between two steps."""
        if not self._levels or step > self._levels[-1][0]:
            self._levels.append((step, in_use))
            self._lowest = min(self._lowest, in_use)

    def of_error(self, error: BaseException) -> dict[str, Any]:
        """The fields of `spec.shortage.Shortage`."""
        message = message_of(error)
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_on_host = re.search("DefaultCPUAllocator|^_?(Array)?MemoryError|device:CPU", message)
        on_gpu = not is_on_host and bool(self.on_gpu or re.search("CUDA|CUBLAS|GPU", message))
        return self.at(frames[-1] if frames else None, on_gpu, **figures_in(message))

    def at(self, frame: FrameType | None, on_gpu: bool, **figures: int) -> dict[str, Any]:
        """The same, where the training stands at this frame, or else between two steps."""
        frames = [one for one, _ in traceback.walk_stack(frame)] if frame else []
        facts: dict[str, Any] = {"on_gpu": on_gpu, "steps": self.steps()}
        facts["activity"] = _activity(frames) if frames else ledger.FORWARD
        facts |= self.own_facts() if self.own_facts else self._search(frames, on_gpu)
        if not on_gpu:
            facts["card"] = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
            if facts.get("least"):
                facts["least"] += self.bytes_before_model
        if on_gpu == self.on_gpu:
            facts |= self._growth(facts["steps"])
            if self.limit:
                facts["limit"] = self.limit
        if facts.get("grown") and frame and (holder := largest_holder(frame)):
            facts |= {"keeper": holder["name"], "keeping_line": holder["line"]}
        return facts | figures

    def _search(self, frames: list[FrameType], on_gpu: bool) -> dict[str, Any]:
        if "torch" in sys.modules:
            found = import_module("benchbed.observer.torch.shortage").examine(frames, on_gpu)
            if found["least"] or (found["parts"] and not sys.modules.keys() & {"jax", "keras"}):
                return found
        facts: dict[str, Any] = {}
        if on_gpu and (jax := sys.modules.get("jax")):
            counts = jax.local_devices()[0].memory_stats() or {}
            facts = {"in_use": counts.get("bytes_in_use"), "limit": counts.get("bytes_limit")}
        keras = sys.modules.get("keras")
        weights = instances(keras.Variable) if keras else self.weights()
        facts["parts"] = arrays.lasting_roles(weights, facts.get("in_use") or arrays.jax_bytes())
        sizes = [facts["parts"].get(role, 0) for role in ("weights", "optimizer")]
        return facts | {"least": sum(sizes)}

    def _growth(self, step: int) -> dict[str, int]:
        """The median, since one jump is no leak."""
        rates = []
        for (earlier, before), (later, after) in itertools.pairwise(self._levels):
            rates.append((after - before) / (later - earlier))
        if len(rates) < _FEWEST_RISES or (rate := statistics.median_low(rates)) <= 0:
            return {}
        last_step, last_level = self._levels[-1]
        grown = last_level - self._lowest + rate * max(0, step - last_step)
        return {"growth_per_step": round(rate), "grown": round(grown)}


def _activity(frames: list[FrameType]) -> str:
    names = [f"{frame.f_code.co_filename}:{frame.f_code.co_name}" for frame in frames]
    for pattern, activity in _ACTIVITIES:
        if any(re.search(pattern, name) for name in names):
            return activity
    return ledger.ELSEWHERE
