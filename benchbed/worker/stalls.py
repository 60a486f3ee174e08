"""Lets the driver ask a busy worker for its stacks, its step or what fills it, without a signal.

A script may answer any signal by saving or requeueing. So faulthandler's own thread, which needs no
GIL, starts to dump the stacks at once, into a socket that is already full. It stays blocked before
its first word until the driver drains that socket.
"""

import _thread
import contextlib
import ctypes
import faulthandler
import os
import socket
import sys
import threading
from collections.abc import Callable

from benchbed.probes import heap
from benchbed.spec.protocol import ASKS_EXCESS, EXCESS_MARK, STEP_MARK
from benchbed.subjects.failures import circumstances, explained_excess


def stand_by(descriptor: int, current_step: Callable[[], int | None]) -> None:
    connection = socket.socket(fileno=descriptor)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    connection.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            connection.send(bytes(1024))
    connection.setblocking(True)
    faulthandler.dump_traceback_later(1e-3, file=connection.detach())
    # Either would wait for the blocked thread for ever.
    faulthandler.dump_traceback_later = lambda *_, **__: None
    faulthandler.cancel_dump_traceback_later = lambda: None
    # Not one of `threading`'s, which a script may list or join.
    _thread.start_new_thread(_answer, (descriptor, current_step))


def _answer(descriptor: int, current_step: Callable[[], int | None]) -> None:
    """An answer follows the stacks only if Python still gets to run."""
    with contextlib.suppress(OSError):
        question = os.read(descriptor, 1)
        if question == ASKS_EXCESS:
            # Into the log. Draining the socket would dump the stacks of threads that still run.
            os.write(2, f"\n{EXCESS_MARK}{_explain_excess()}\n".encode())
        elif question and (step := current_step()):
            os.write(descriptor, f"{STEP_MARK}{step}\n".encode())


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
def _sleep_for_ever(_: object) -> None:
    threading.Event().wait()


def _explain_excess() -> str:
    """The worker is about to end. Until then its training must take no more, so the main thread is
    put to sleep at its next instruction."""
    ctypes.pythonapi.Py_AddPendingCall(_sleep_for_ever, None)
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return explained_excess(heap.peak_rss() or heap.rss(), circumstances.limit or 0, frame).reason
