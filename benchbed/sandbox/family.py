"""The processes that belong to a confined one."""

import contextlib
import signal
import time

import psutil

_LONGEST_ENDING_S = 30


def family_of(root: int) -> list[psutil.Process]:
    """The process with all its descendants. Any of them may end at any moment."""
    try:
        first = psutil.Process(root)
        return [first, *first.children(recursive=True)]
    except psutil.Error:
        return []


def end_descendants(root: int) -> None:
    """Kill them, and wait until they have let go of their devices. All are suspended first, so that
    none starts another, or is lost from the family by its parent's end."""
    suspended: list[psutil.Process] = []
    while new := [one for one in family_of(root) if one not in suspended]:
        suspended += new
        _send(new, signal.SIGSTOP)
    _send(suspended[1:], signal.SIGKILL)
    deadline = time.monotonic() + _LONGEST_ENDING_S
    for process in suspended[1:]:
        while is_alive(process) and time.monotonic() < deadline:
            time.sleep(0.002)


def is_alive(process: psutil.Process) -> bool:
    """A killed process is listed as a zombie as soon as its first thread has ended."""
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def _send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
