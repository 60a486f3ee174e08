"""Holds the measured step to one core, and leaves its helpers free to use the others."""

import _posixsubprocess
import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

import psutil


class Pin:
    """Pins the calling thread. New threads and processes inherit that, so each way of starting
    one from Python is made to give the other cores back."""

    def __init__(self, cpu: int) -> None:
        self._allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {cpu})
        os.register_at_fork(after_in_child=self._release_this_thread)
        threading.setprofile(self._release_new_thread)
        # Starting a new program, as spawn and forkserver do, runs no fork handler.
        starters = (_posixsubprocess, "fork_exec"), (subprocess, "_fork_exec"), (os, "posix_spawn")
        for module, name in starters:
            if hasattr(module, name):
                setattr(module, name, self._unpinned(getattr(module, name)))

    def release(self) -> None:
        """Unpin every thread. This reaches native threads too, such as those of tf.data."""
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, self._allowed)

    def _release_this_thread(self) -> None:
        os.sched_setaffinity(0, self._allowed)

    def _release_new_thread(self, *_: object) -> None:
        sys.setprofile(None)
        self._release_this_thread()

    def _unpinned(self, start_process: Callable) -> Callable:
        def start(*arguments: Any, **options: Any) -> Any:
            pinned = os.sched_getaffinity(0)
            self._release_this_thread()
            try:
                return start_process(*arguments, **options)
            finally:
                os.sched_setaffinity(0, pinned)

        return start
