"""Watches a script's DataLoaders, for the batches that it trains on and the wait for them."""

from collections import Counter, deque
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from benchbed.backends.hooks import Fetch, Listener
from benchbed.backends.torch import private
from benchbed.backends.torch.calls import CallWatcher
from benchbed.backends.torch.patching import wrap

_PASS_ATTRIBUTE = "benchbed_pass"


class _Pass:
    """One pass over a loader. With workers, indices are drawn well before their batch arrives."""

    def __init__(self, loader: DataLoader) -> None:
        self.loader = id(loader)
        self.is_exact = not isinstance(loader.dataset, IterableDataset)
        self.is_batched = loader.batch_sampler is not None
        self.has_begun = False
        self.drawn_rows: deque[int] = deque()
        try:
            self.batches: int | None = len(loader) if self.is_exact else None
        except (TypeError, NotImplementedError):
            self.batches = None


class LoaderWatcher:
    def __init__(self, listener: Listener, calls: CallWatcher) -> None:
        self._listener, self._calls = listener, calls
        self.is_watching = True
        self._is_loading = False  # a data set may have a loader of its own
        self._waiting: list[Fetch] = []  # since the last backward pass
        wrap(DataLoader, "__iter__", self._begin)
        iterator, start_pass, draw_indices = private.loader_internals()
        wrap(iterator, "__next__", self._next)
        wrap(iterator, "__init__", self._start_pass)
        wrap(iterator, start_pass, self._start_pass)
        # It runs inside the methods above, which already keep the compiler out.
        original = getattr(iterator, draw_indices)
        setattr(iterator, draw_indices, lambda own: self._draw_indices(original, own))

    def _start_pass(
        self, original: Callable, iterator: Any, loader: DataLoader, *others: Any, **keywords: Any
    ) -> None:
        setattr(iterator, _PASS_ATTRIBUTE, _Pass(loader))
        original(iterator, loader, *others, **keywords)

    def _draw_indices(self, original: Callable, iterator: Any) -> Any:
        indices, current = original(iterator), getattr(iterator, _PASS_ATTRIBUTE)
        if current.is_batched and hasattr(indices, "__len__"):
            current.drawn_rows.append(len(indices))
        return indices

    def _begin(self, original: Callable, loader: DataLoader) -> Any:
        began = perf_counter()
        iterator = original(loader)
        if self.is_watching and not self._is_loading:
            self._listener.step.input_wait_s += perf_counter() - began
        return iterator

    def _next(self, original: Callable, iterator: Any) -> Any:
        current = getattr(iterator, _PASS_ATTRIBUTE)
        if self._is_loading or not self.is_watching:
            batch = original(iterator)
            current.drawn_rows.clear()
            return batch
        began, self._is_loading = perf_counter(), True
        self._calls.pause_search()  # transforms are modules too, and are called for each sample
        try:
            batch = original(iterator)
        except StopIteration:
            self.doubt_waiting_batches()
            raise
        finally:
            self._is_loading = False
            self._calls.resume_search()
            self._listener.step.input_wait_s += perf_counter() - began
        rows = current.drawn_rows.popleft() if current.drawn_rows else None
        has_mask = isinstance(batch, Mapping) and "attention_mask" in batch
        starts_pass, current.has_begun = not current.has_begun, True
        self._waiting.append(
            Fetch(current.loader, rows, current.is_exact, current.batches, starts_pass, has_mask)
        )
        return batch

    def doubt_waiting_batches(self) -> None:
        """A pass has ended, or a model has run without gradients."""
        for fetch in reversed(self._waiting):
            if fetch.may_be_evaluation:
                break
            fetch.may_be_evaluation = True

    def trained_batches(self) -> list[Fetch]:
        """At a backward pass: those of the batches since the last one that were for training."""
        waiting, self._waiting = self._waiting, []
        if len(waiting) < 2:
            return waiting
        likely = [fetch for fetch in waiting if not fetch.may_be_evaluation] or waiting
        counts = Counter(fetch.loader for fetch in likely)
        # Loaders that are zipped together give equally many batches.
        return [fetch for fetch in likely if counts[fetch.loader] == counts[likely[-1].loader]]
