"""Collects what one rank of a job does, in a form that can be compared with the other ranks'.

It communicates nothing, and never waits for the device. `spec/ranks.py` describes its facts.
"""

import math
import sys
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from benchbed.observer.events import subscribe
from benchbed.observer.finder import Steps
from benchbed.observer.ranks import rank_and_ranks
from benchbed.observer.seen import SeenStep
from benchbed.observer.timeline.readings import Pending, trained_tensors
from benchbed.observer.torch import events, private
from benchbed.observer.torch.calls import model_calls, tensors_in
from benchbed.observer.torch.collectives import collectives
from benchbed.observer.torch.models import layers_in
from benchbed.observer.torch.readings import TorchReadings
from benchbed.observer.torch.waits import Waits

_CLOSE_STEPS = 8  # in which the inputs and the accumulation are looked at
_LOOK_GROWTH = 1.5  # from one look at the weights to the next
_PROJECTIONS = 4
_MOST_PASSES = 4
_NUMBERS_AN_INPUT = 4096
_LARGEST_METRIC = 16  # numbers in a tensor that is sent only to be logged


class RankWatch:
    """Create it at the end of a training's first step, and give it that step and each later one."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._number = 0
        self._next_look = 1
        self._waiting: deque[tuple[Pending, Callable]] = deque()
        self._has_input = False
        self._synced: list[DistributedDataParallel] = []  # called since the last backward pass
        self._syncs: Counter[tuple] = Counter()  # by the model, and the update that they precede
        self._first_data_set: int | None = None

        holder = steps.weights()
        layers = layers_in(holder)
        self._wrappers = [one for one in layers if isinstance(one, DistributedDataParallel)]
        weights = trained_tensors(holder)
        on_gpu = bool(weights) and weights[0].is_cuda
        self._readings = TorchReadings(on_gpu)
        rank, ranks = rank_and_ranks()
        self._facts: dict[str, Any] = {"rank": rank, "ranks": ranks, "orders": []}
        self._facts |= {"inputs": {}, "weights": {}, **self._layout(layers, weights)}
        stream = torch.cuda.current_stream() if on_gpu else None
        self.waits = Waits(stream, has_ddp=bool(self._wrappers))
        self._lasting = subscribe(
            {collectives.called: self._note_collective, events.backward.began: self._note_backward}
        )
        self._close = subscribe({model_calls.given: self._note_call})

    def _layout(self, layers: list[nn.Module], weights: list[Tensor]) -> dict[str, Any]:
        meshes = [one.device_mesh for one in weights if hasattr(one, "device_mesh")]
        fsdp = sys.modules.get("torch.distributed.fsdp")
        kinds = (fsdp.FullyShardedDataParallel, fsdp.FSDPModule) if fsdp else ()
        sharded = [layer for layer in layers if isinstance(layer, kinds)]
        peers: list[int] = []
        if self._wrappers:
            peers = torch.distributed.get_process_group_ranks(self._wrappers[0].process_group)
        elif sharded and meshes and meshes[0].ndim == 1:
            peers = meshes[0].mesh.tolist()
        elif sharded and not meshes and sharded[0].world_size == rank_and_ranks()[1]:
            peers = list(range(rank_and_ranks()[1]))
        return {
            "peers": peers,
            "has_ddp": bool(self._wrappers),
            "is_split": bool(sharded or meshes),
        }

    def stop(self) -> None:
        for subscriptions in (self._close, self._lasting, self.waits.subscriptions):
            subscriptions.close()

    def facts(self) -> dict[str, Any]:
        """Any thread may ask."""
        facts = self._facts | {"waits": self.waits.by_step}
        return {name: one.copy() if hasattr(one, "copy") else one for name, one in facts.items()}

    def end_step(self, step: SeenStep) -> None:
        self._number += 1
        self._has_input = False
        self.waits.end_step(self._number, step.input_wait_s)
        for fetch in step.fetches:
            if fetch.order is not None:
                self._note_order(*fetch.order)
        if self._number == _CLOSE_STEPS:
            self._close.close()
        if self._number >= self._next_look:
            self._next_look = math.ceil(self._number * _LOOK_GROWTH)
            self._look_at_weights(self._number)
        if self._waiting:
            self.collect()

    def collect(self) -> None:
        """Use the readings that have arrived from the device."""
        self.waits.collect()
        while self._waiting and (numbers := self._waiting[0][0]()) is not None:
            use = self._waiting.popleft()[1]
            if all(map(math.isfinite, numbers)):
                use(numbers)

    def _note_order(self, data_set: int, digest: int) -> None:
        self._first_data_set = self._first_data_set or data_set
        if data_set == self._first_data_set and len(self._facts["orders"]) < _MOST_PASSES:
            self._facts["orders"].append(digest)

    def _look_at_weights(self, number: int) -> None:
        def keep(numbers: list[float]) -> None:
            parts = [numbers[first::_PROJECTIONS] for first in range(_PROJECTIONS)]
            self._facts["weights"][number] = [sum(part[::2]) - sum(part[1::2]) for part in parts]

        optimizers = self._steps.best_informed().training().optimizers
        if self._facts["is_split"] or "PostLocalSGDOptimizer" in optimizers:
            return  # they rightly differ
        weights = [one for wrapper in self._wrappers for one in _averaged_weights(wrapper)]
        if pending := self._readings.sample(weights or trained_tensors(self._steps.weights())):
            self._waiting.append((pending, keep))

    def _note_call(self, module: nn.Module | None, inputs: Any) -> None:
        model: Any = None if module is None else private.uncompiled(module)
        for wrapper in self._wrappers:
            if wrapper is model and wrapper.require_backward_grad_sync:
                self._synced.append(wrapper)
        if self._has_input or events.is_capturing():
            return
        self._has_input = True
        number = self._number + 1
        if digests := [_digest(one) for _, one in tensors_in("", inputs, 3) if _is_plain(one)]:

            def keep(numbers: list[float]) -> None:
                self._facts["inputs"][number] = sum(numbers)

            self._waiting.append((self._readings.numbers(digests), keep))

    def _note_backward(self, _: Any) -> None:
        if not self._synced:
            return
        moment = self._number, len(self._steps.current.updates)
        # A method such as SAM moves the weights between its two passes, and needs both gradients.
        self._syncs.update(
            {(id(one), moment, private.weights_version(one)) for one in self._synced}
        )
        self._synced = []
        counts = sorted(self._syncs.values())
        self._facts["syncs_an_update"] = counts[len(counts) // 2]

    def _note_collective(self, is_message: bool, arguments: tuple) -> None:
        if is_message:
            self._facts["sends_messages"] = True
        if "moves_tensors" not in self._facts:
            sizes = [tensor.numel() for _, tensor in tensors_in("", arguments, 3)]
            if max(sizes, default=0) > _LARGEST_METRIC:
                self._facts["moves_tensors"] = True


def _averaged_weights(wrapper: DistributedDataParallel) -> list[Tensor]:
    named = wrapper.module.named_parameters()
    return [
        one for name, one in named if one.requires_grad and name not in wrapper.parameters_to_ignore
    ]


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not tensor.is_complex() and tensor.numel() > 0


def _digest(tensor: Tensor) -> Tensor:
    """A number that depends on the values and on their order."""
    values = tensor.detach().reshape(-1)
    values = values[:: len(values) // _NUMBERS_AN_INPUT | 1].double().nan_to_num(0, 0, 0)
    return (values * torch.arange(1, len(values) + 1, device=values.device).double().sqrt()).sum()
