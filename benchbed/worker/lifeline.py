"""Has processes killed once a pipe's other end closes, which it does however its owner ends."""

import contextlib
import fcntl
import os
import signal
import sys
import threading


def end_with_pipe(lifeline: int) -> None:
    """For this process's whole group. On Linux the kernel sees to it, so it also works for a
    process that is suspended or hangs in native code."""

    def end_on_close() -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(lifeline, 1)
            os.killpg(0, signal.SIGKILL)

    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        end_on_close()
    else:
        os.set_blocking(lifeline, True)
        threading.Thread(target=end_on_close, daemon=True).start()


def end_with_named_pipe(path: str) -> None:
    """The pipe is removed after its owner has ended, so a late process may not find it."""
    try:
        end_with_pipe(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except FileNotFoundError:
        with contextlib.suppress(OSError):
            os.write(2, b"benchbed has ended, or this process cannot see its temporary folder\n")
        os.killpg(0, signal.SIGKILL)


def end_with_driver(lifeline: int) -> None:
    """For this process and its children."""
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    end_with_pipe(lifeline)
