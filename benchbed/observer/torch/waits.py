"""Times a rank from its arrival at each collective until it may go on, in a sample of the steps.

All ranks choose the same steps. Each uses only its own clock, so machines need not agree.
"""

import time
import zlib
from collections import deque
from typing import Any

import torch
from torch import Tensor

from benchbed.observer.events import subscribe
from benchbed.observer.torch import events, private
from benchbed.observer.torch.collectives import collectives

_MOST_STEPS = 256


class Waits:
    """`stream` is the one that trains on a GPU. With `has_ddp`, a backward pass ends in a wait."""

    def __init__(self, stream: Any, has_ddp: bool) -> None:
        self._stream = stream
        self._has_ddp = has_ddp
        self.restart()
        self.subscriptions = subscribe(
            {
                collectives.wait_began: self._arrive,
                collectives.wait_ended: self._go_on,
                events.backward.began: self._begin_backward,
                events.backward.ended: self._go_on,
            }
        )

    def restart(self) -> None:
        """Forget the steps so far, and the current one."""
        self.by_step: dict[int, tuple[float, float]] = {}  # seconds in collectives, and for data
        self._stride = 1
        self._is_chosen = False
        self._arrival: Any = None
        self._spans: list[tuple[Any, Any]] = []
        self._unread: deque[tuple[int, list[tuple[Any, Any]], float]] = deque()

    def _mark(self) -> Any:
        """The host does not wait for NCCL, so on a GPU it is the stream that is timed."""
        if self._stream is None:
            return time.perf_counter()
        if events.is_capturing() or torch.cuda.current_stream() != self._stream:
            return None
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))

    def _arrive(self) -> None:
        if self._is_chosen:
            self._arrival = self._mark()

    def _go_on(self) -> None:
        arrival, self._arrival = self._arrival, None
        if arrival is not None and (end := self._mark()) is not None:
            self._spans.append((arrival, end))

    def _begin_backward(self, loss: Tensor | None) -> None:
        if self._is_chosen and self._has_ddp and loss is not None and loss.grad_fn:
            # DDP queues its own wait later than this, so it also runs later.
            loss.grad_fn.register_prehook(lambda _: private.after_gradients(self._arrive))

    def end_step(self, number: int, data_s: float) -> None:
        if self._is_chosen:
            self._unread.append((number, self._spans, data_s))
            self._spans = []
        if self._unread:
            self.collect()
        self._is_chosen = self._chooses(number + 1)

    def _chooses(self, number: int) -> bool:
        """By a hash, so that no period of the loop is always met or always missed."""
        return not zlib.crc32(number.to_bytes(8)) % self._stride

    def collect(self) -> None:
        while self._unread:
            number, spans, data_s = self._unread[0]
            if self._stream is None:
                seconds = sum(end - arrival for arrival, end in spans)
            elif not spans or spans[-1][1].query():
                seconds = sum(arrival.elapsed_time(end) for arrival, end in spans) / 1000
            else:
                return
            self._unread.popleft()
            self.by_step[number] = round(seconds, 6), round(data_s, 6)
            if len(self.by_step) > _MOST_STEPS:
                self._stride *= 2
                self.by_step = {n: one for n, one in self.by_step.items() if self._chooses(n)}
