"""The events of DataLoaders: their creation, their batches, and the wait for those."""

import inspect
import time
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from benchbed.observer.batches import is_new
from benchbed.observer.events import Event, Source, shielded
from benchbed.observer.patches import Patches
from benchbed.observer.seen import Fetch
from benchbed.observer.torch import private
from benchbed.observer.torch.untracing import untraced

_PASS_ATTRIBUTE = "benchbed_pass"


class _Creation(Source):
    def __init__(self) -> None:
        super().__init__()
        self.began = Event(self)  # with the arguments by name, which a subscriber may change
        self._signature = inspect.signature(DataLoader.__init__)

    def install(self, patches: Patches) -> None:
        patches.wrap(DataLoader, "__init__", untraced(self._create))

    def _create(self, original: Callable, *arguments: Any, **keywords: Any) -> None:
        given = self._signature.bind(*arguments, **keywords).arguments
        loader = given.pop("self")
        self.began.publish(given)
        original(loader, **given)


class _Pass:
    """One pass over a loader. With workers, indices are drawn well before their batch arrives."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = id(loader)
        self._is_exact = not isinstance(loader.dataset, IterableDataset)
        self._has_begun = False
        self._has_new_data = is_new(loader.dataset)
        self.is_batched = loader.batch_sampler is not None
        self.drawn_rows: deque[int] = deque()
        self.first_indices: Any = None
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        is_shuffled = hasattr(sampler, "set_epoch") and getattr(sampler, "shuffle", False)
        self._shuffled_data = id(loader.dataset) if is_shuffled else None
        try:
            self._batches: int | None = len(loader) if self._is_exact else None
        except (TypeError, NotImplementedError):
            self._batches = None

    def describe(self, batch: Any) -> Fetch:
        rows = self.drawn_rows.popleft() if self.drawn_rows else None
        has_mask = (
            type(batch) is not list and isinstance(batch, Mapping) and "attention_mask" in batch
        )
        starts_pass = not self._has_begun
        self._has_begun = True
        order = None
        if starts_pass and self._shuffled_data and self.first_indices is not None:
            order = self._shuffled_data, zlib.crc32(repr(self.first_indices).encode())
        return Fetch(
            self._loader,
            rows,
            self._is_exact,
            self._batches,
            starts_pass,
            has_mask,
            starts_pass and self._has_new_data,
            order=order,
        )


class _Loading(Source):
    """A loader inside another one's data set publishes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.pass_began = Event(self)  # with the loader
        self.pass_ended = Event(self)
        self.wait_began = Event(self)
        self.wait_ended = Event(self)  # with its seconds
        self.fetched = Event(self)  # with the Fetch
        self._is_waiting = False

    def install(self, patches: Patches) -> None:
        iterator, start_pass, draw_indices = private.loader_internals()
        patches.wrap(DataLoader, "__iter__", untraced(self._iterate))
        patches.wrap(iterator, "__next__", untraced(self._next))
        patches.wrap(iterator, "__init__", untraced(_start_pass))
        patches.wrap(iterator, start_pass, untraced(_start_pass))
        # It runs inside the methods above, which already keep the compiler out.
        patches.wrap(iterator, draw_indices, _draw_indices)

    def _iterate(self, original: Callable, loader: DataLoader) -> Any:
        if self._is_waiting:
            return original(loader)
        self.pass_began.publish(loader)
        return self._wait_for(original, loader)

    def _next(self, original: Callable, iterator: Any) -> Any:
        current = getattr(iterator, _PASS_ATTRIBUTE, None)
        if current is None:  # the pass began before the patches
            return original(iterator)
        if self._is_waiting:
            current.drawn_rows.clear()
            return original(iterator)
        try:
            batch = self._wait_for(original, iterator)
        except StopIteration:
            self.pass_ended.publish()
            raise
        if fetch := shielded(current.describe, batch):
            self.fetched.publish(fetch)
        return batch

    def _wait_for(self, function: Callable, argument: Any) -> Any:
        began = time.perf_counter()
        self._is_waiting = True
        self.wait_began.publish()
        try:
            return function(argument)
        finally:
            self._is_waiting = False
            self.wait_ended.publish(time.perf_counter() - began)


def _start_pass(
    original: Callable, iterator: Any, loader: DataLoader, *others: Any, **keywords: Any
) -> None:
    setattr(iterator, _PASS_ATTRIBUTE, shielded(_Pass, loader))
    original(iterator, loader, *others, **keywords)


def _draw_indices(original: Callable, iterator: Any) -> Any:
    indices = original(iterator)
    current = getattr(iterator, _PASS_ATTRIBUTE, None)
    if current and current.is_batched and hasattr(indices, "__len__"):
        current.drawn_rows.append(len(indices))
        if current.first_indices is None:
            current.first_indices = indices
    return indices


creation = _Creation()
loading = _Loading()
