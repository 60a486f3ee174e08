"""Feeds a ledger with the blocks that torch allocates, on the CPU or on a GPU."""

import os
import sys
import traceback
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchbed.observer.memory import roles
from benchbed.observer.memory.arrays import dense_parts
from benchbed.observer.memory.ledger import BACKWARD, Ledger, Origin
from benchbed.observer.torch import private
from benchbed.observer.torch.holders import Label

Stack = Iterable[tuple[str, int, str]]  # file, line and function, innermost first
Locate = Callable[[Origin, Stack], Origin]  # adds what a stack shows


def current_stack() -> Stack:
    for frame, line in traceback.walk_stack(sys._getframe()):
        yield frame.f_code.co_filename, line, frame.f_code.co_name


class Blocks(ABC):
    """From its creation until `close`. Only then is the ledger complete."""

    def __init__(self, origin: Origin, locate: Locate) -> None:
        self.ledger = Ledger()
        self._origin = origin
        self._locate = locate

    @property
    @abstractmethod
    def count(self) -> int:
        """The allocations so far."""

    @abstractmethod
    def note(self, change: Callable[[], None]) -> None:
        """Make a change to the ledger, after the allocations so far and before any later one."""

    @abstractmethod
    def _address(self, tensor: Tensor) -> int | None:
        """None if it lies on another device."""

    def note_operator(self, _: Any, inputs: Any, outputs: Any) -> None:  # noqa: B027
        """Where operators are watched."""

    def close(self) -> dict[str, Any]:
        """Gives the fields of `spec.memory.MemoryPeak` that only the allocator knows."""
        return {}

    def move_to(self, origin: Origin) -> None:
        self.note(partial(setattr, self, "_origin", origin))

    def label(self, labels: Iterable[Label]) -> None:
        places = []
        for tensor, role, module in labels:
            for part in _plain_parts(tensor):
                if (address := self._address(part)) is not None:
                    places.append((address, role, module))

        def change() -> None:
            for place in places:
                self.ledger.label(*place)

        self.note(change)


class HostStorages(Blocks):
    """The CPU's allocator keeps no history, so each operator's results are followed."""

    def __init__(self, origin: Origin, locate: Locate) -> None:
        super().__init__(origin, locate)
        self._count = 0
        self._process = os.getpid()

    @property
    def count(self) -> int:
        return self._count

    def note(self, change: Callable[[], None]) -> None:
        change()

    def _address(self, tensor: Tensor, is_result: bool = False) -> int | None:
        """torch keeps one Python object for a storage for as long as that lives."""
        if not tensor.is_cpu:
            return None
        storage = tensor.untyped_storage()
        if id(storage) not in self.ledger:
            if is_result:
                self._count += 1
                origin = self._locate(self._origin, current_stack())
                self.ledger.make(id(storage), storage.nbytes(), origin)
            else:  # a batch from NumPy or from another process, or one of DDP's buckets
                role = roles.BUFFERS if self._origin.phase == BACKWARD else roles.DATA
                self.ledger.add_older(id(storage), storage.nbytes(), role)
            weakref.finalize(storage, self.ledger.free, id(storage)).atexit = False
        return id(storage)

    def note_operator(self, _: Any, inputs: Any, outputs: Any) -> None:
        if os.getpid() == self._process:  # and not a loader's
            for values, is_result in ((inputs, False), (outputs, True)):
                for value in private.flatten(values)[0]:
                    for part in _plain_parts(value):
                        self._address(part, is_result)


class DeviceBlocks(Blocks):
    """The blocks that are in use on a GPU when it is made."""

    def __init__(self, origin: Origin, locate: Locate, device: int) -> None:
        super().__init__(origin, locate)
        self._device = device
        self._reserved = 0
        for segment in torch.cuda.memory_snapshot():
            if segment["device"] == device:
                self._reserved += segment["total_size"]
                for block in segment["blocks"]:
                    if block["state"] == "active_allocated":
                        size = block["requested_size"]
                        self.ledger.add_older(block["address"], size, roles.WORKSPACES)

    @property
    def count(self) -> int:
        statistics = torch.cuda.memory_stats_as_nested_dict(self._device)
        return statistics["allocation"]["all"]["allocated"]

    def note(self, change: Callable[[], None]) -> None:
        change()

    def _address(self, tensor: Tensor) -> int | None:
        is_here = tensor.is_cuda and tensor.device.index == self._device
        return tensor.untyped_storage().data_ptr() if is_here else None


class DeviceHistory(DeviceBlocks):
    """Replays the allocator's own history, which also has what operators allocate inside.

    The allocator's count of allocations is the clock that places each change among them.
    """

    def __init__(self, origin: Origin, locate: Locate, device: int) -> None:
        private.record_allocations(True)
        super().__init__(origin, locate, device)
        self._first = super().count
        self._changes: deque[tuple[int, Callable[[], None]]] = deque()

    @property
    def count(self) -> int:
        return super().count - self._first

    def note(self, change: Callable[[], None]) -> None:
        self._changes.append((self.count, change))

    def close(self) -> dict[str, Any]:
        snapshot = private.allocator_snapshot()
        private.record_allocations(False)
        count = level = most = 0
        reserved_at_peak = self._reserved
        for entry in snapshot["device_traces"][self._device]:
            action = entry["action"]
            if action == "alloc":
                self._make_changes(count)
                count += 1
                stack = [(one["filename"], one["line"], one["name"]) for one in entry["frames"]]
                self.ledger.make(entry["addr"], entry["size"], self._locate(self._origin, stack))
                level += entry["size"]
                if level > most or count == 1:
                    most, reserved_at_peak = level, self._reserved
            elif action == "free_requested":
                self._make_changes(count)
                self.ledger.free(entry["addr"])
                level -= entry["size"]
            elif action in ("segment_alloc", "segment_map"):
                self._reserved += entry["size"]
            elif action in ("segment_free", "segment_unmap"):
                self._reserved -= entry["size"]
        self._make_changes(count)
        return {"reserved_bytes": reserved_at_peak, "snapshot": snapshot}

    def _make_changes(self, count: int) -> None:
        while self._changes and self._changes[0][0] <= count:
            self._changes.popleft()[1]()


def _plain_parts(value: Any) -> list[Tensor]:
    """The tensors with a storage of their own that a value consists of."""
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return []
    if (wrapped := private.wrapped_tensors(value)) is not None:
        return [part for inner in wrapped for part in _plain_parts(inner)]
    return [part for part in dense_parts(value) if private.has_storage(part)]
