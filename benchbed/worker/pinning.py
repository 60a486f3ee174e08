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


def pin(cpu: int) -> None:
    """Pin the threads that exist now, where the system can.

    New threads and processes would inherit that, so each way of starting one from Python is made
    to give the other cores back.
    """
    if not hasattr(os, "sched_setaffinity"):
        return
    allowed = os.sched_getaffinity(0)
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, {cpu})

    def release_this_thread() -> None:
        os.sched_setaffinity(0, allowed)

    def release_new_thread(*_: object) -> None:
        sys.setprofile(None)
        release_this_thread()

    def unpinned(start_process: Callable) -> Callable:
        def start(*arguments: Any, **options: Any) -> Any:
            pinned = os.sched_getaffinity(0)
            release_this_thread()
            try:
                return start_process(*arguments, **options)
            finally:
                os.sched_setaffinity(0, pinned)

        return start

    os.register_at_fork(after_in_child=release_this_thread)
    threading.setprofile(release_new_thread)
    # Starting a new program, as spawn and forkserver do, runs no fork handler.
    starters = (_posixsubprocess, "fork_exec"), (subprocess, "_fork_exec"), (os, "posix_spawn")
    for module, name in starters:
        if hasattr(module, name):
            setattr(module, name, unpinned(getattr(module, name)))
