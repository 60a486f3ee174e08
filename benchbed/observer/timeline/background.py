"""The recorder's own thread, which samples the stack, notices a stall, and writes the files."""

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchbed.observer.finder import Steps
from benchbed.observer.timeline.journal import STACKS_WANTED, Journal
from benchbed.observer.timeline.stacks import (
    CHECKPOINTS,
    COMPILING,
    DATA,
    DEBUGGER,
    EVALUATION,
    MODEL,
    Activity,
    StackReader,
    whole_stack,
)

# Periods that few loops share. The short one is for a run with parts that only samples can show.
_SHORT_INTERVAL_S, LONG_INTERVAL_S = 0.023, 0.113
_CLOSE_LOOK_TO_PART = 50  # so that a part which takes 2% of the time keeps the samples frequent
_LONGEST_CLOSE_LOOK_S = 30.0
_TICK_S = 2.0
LEAST_STALL_S = 20.0
_STALL_TO_PAUSE = 10
_BUSY_BYTES_A_TICK = 2**18  # as in an export or a download, and more than a loop that polls
_MOST_STALLS = 20
_MOST_LINES_IN_A_STALL = 3  # a loop that polls has a few

Samples = dict[Activity, float]  # seconds


class Background:
    def __init__(
        self,
        steps: Steps,
        journal: Journal,
        tick: Callable[[], None],
        is_device_busy: Callable[[], bool],
        fail: Callable,
    ) -> None:
        self.reader = StackReader()
        self.samples: Samples = {}  # since the recorder last took them
        self.stalls: list[dict[str, Any]] = []
        self.longest_pause_s = 0.0
        self.thread = threading.get_ident()  # the one that trains
        self.is_stopped = False
        self.not_before = 0.0  # a sample stands for no time before this moment
        self._steps = steps
        self._journal = journal
        self._tick = tick
        self._is_device_busy = is_device_busy
        self._fail = fail
        self._progress = 0, 0
        self._close_until = 0.0
        self._moved_bytes = 0
        self._evaluated_after = -1  # the step
        self._still: deque[Activity] = deque()  # one for each tick without progress
        self._answered = self._request()
        # Not one of `threading`'s, which a script may list or join.
        _thread.start_new_thread(self._run, ())

    def look_closely(self, part_s: float) -> None:
        now = time.monotonic()
        until = max(now, self._close_until) + _CLOSE_LOOK_TO_PART * part_s
        self._close_until = min(until, now + _LONGEST_CLOSE_LOOK_S)

    def take_samples(self) -> Samples:
        samples, self.samples = self.samples, {}
        return samples

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        last = last_tick = time.monotonic()
        try:
            while not self.is_stopped:
                is_close = last < self._close_until and self._steps.count
                time.sleep(_SHORT_INTERVAL_S if is_close else LONG_INTERVAL_S)
                activity = self._read_stack()
                now = time.monotonic()
                samples = self.samples
                samples[activity] = samples.get(activity, 0.0) + now - max(last, self.not_before)
                if activity.kind in (COMPILING, CHECKPOINTS, EVALUATION, DATA):
                    self.look_closely(now - last)
                last = now
                if now - last_tick >= _TICK_S and not self.is_stopped:
                    last_tick = now
                    self._look_for_stall(activity)
                    self._answer_request()
                    self._tick()
        except Exception as error:
            if not sys.is_finalizing():
                self._fail(error)

    def _read_stack(self) -> Activity:
        may_evaluate = self._steps.leader.is_evaluating
        activity = self.reader.read(sys._current_frames().get(self.thread), may_evaluate)
        if may_evaluate and activity.kind not in (DEBUGGER, COMPILING, CHECKPOINTS):
            # A model stays in evaluation mode until the next epoch. If the evaluation has a block
            # or a function of its own, what comes after that is something else.
            if activity.is_without_gradients or activity.kind == EVALUATION:
                self._evaluated_after = self._steps.count
                return activity._replace(kind=EVALUATION)
            if activity.kind or self._evaluated_after != self._steps.count:
                return activity._replace(kind=EVALUATION)
        if not activity.kind and self._is_device_busy():
            return activity._replace(kind=MODEL)
        return activity

    def _look_for_stall(self, activity: Activity) -> None:
        """A first evaluation or export may also take long, but its stack moves. Time is counted in
        ticks, so that a suspended process is not taken for a stalled one."""
        steps = self._steps
        progress = steps.count, steps.model_calls
        is_finished = steps.count >= (steps.best_known_plan or sys.maxsize)
        if progress != self._progress or not steps.count or is_finished:
            self._progress = progress
            self._still.clear()
            return
        if self.stalls and self.stalls[-1]["step"] == steps.count:
            return
        moved_before, self._moved_bytes = self._moved_bytes, _bytes_read_and_written()
        is_moving_data = self._moved_bytes - moved_before > _BUSY_BYTES_A_TICK
        if is_moving_data or activity.kind in (DEBUGGER, COMPILING):
            self._still.clear()
        self._still.append(activity)
        while len({one.line for one in self._still}) > _MOST_LINES_IN_A_STALL:
            self._still.popleft()
        limit_s = max(LEAST_STALL_S, _STALL_TO_PAUSE * self.longest_pause_s)
        if len(self._still) * _TICK_S >= limit_s and len(self.stalls) < _MOST_STALLS:
            stall = {"step": steps.count, "line": activity.line}
            self.stalls.append(stall | {"may_wait_for_ranks": activity.may_wait_for_ranks})
            (self._journal.folder / STACKS_WANTED).write_text(self._journal.name)

    def _request(self) -> int:
        with contextlib.suppress(OSError):
            return (self._journal.folder / STACKS_WANTED).stat().st_mtime_ns
        return 0

    def _answer_request(self) -> None:
        if (request := self._request()) == self._answered:
            return
        self._answered = request
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        threads = [frames.pop(self.thread, None), *frames.values()]
        stacks = [stack for frame in threads if (stack := whole_stack(frame))]
        self._journal.write_document("stacks", {"pid": os.getpid(), "threads": stacks})


def _bytes_read_and_written() -> int:
    with contextlib.suppress(OSError):
        return sum(map(int, Path("/proc/self/io").read_text().split()[1:4:2]))
    return 0
