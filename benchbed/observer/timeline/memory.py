"""The host memory of this process and of those that it has started, such as a loader's."""

import contextlib
import os
import resource
import sys
import time
from pathlib import Path

from benchbed.observer.ranks import is_other_rank

_PAGE_BYTES = resource.getpagesize()
_LEAST_INTERVAL_S = 1.0
_INTERVAL_TO_COST = 300


class HostMemory:
    def __init__(self) -> None:
        self._helpers_bytes = 0
        self._next_look = 0.0

    def read(self) -> tuple[int, int]:
        """All that is resident, and the part of it that is not a file's cache."""
        try:
            descriptor = os.open("/proc/self/statm", os.O_RDONLY)
        except FileNotFoundError:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            peak *= 1 if sys.platform == "darwin" else 1024
            return peak, peak
        try:
            _, resident, shared = map(int, os.read(descriptor, 200).split()[:3])
        finally:
            os.close(descriptor)
        total = resident * _PAGE_BYTES + self._helpers_bytes
        return total, total - shared * _PAGE_BYTES

    def look_at_helpers(self) -> None:
        """It walks their page tables, so the larger they are, the less often it looks."""
        began = time.monotonic()
        if began >= self._next_look:
            self._helpers_bytes = sum(map(_private_bytes, _descendants(os.getpid())))
            cost_s = time.monotonic() - began
            self._next_look = began + max(_LEAST_INTERVAL_S, _INTERVAL_TO_COST * cost_s)


def _descendants(pid: int) -> list[int]:
    found = []
    with contextlib.suppress(OSError):  # it has just ended
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            if not is_other_rank(int(child)):
                found += [int(child), *_descendants(int(child))]
    return found


def _private_bytes(pid: int) -> int:
    """What it shares with its parent is already counted there."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith("Private_Dirty:"):
                return 1024 * int(line.split()[1])
    return 0
