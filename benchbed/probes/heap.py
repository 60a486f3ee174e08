"""This process's host memory: its size, its peak, and glibc's handling of it."""

import ctypes
import platform
import re
import sys
from pathlib import Path

import psutil

from benchbed.probes.system_files import read_system_file

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_SMALL_OBJECT_BYTES = 32  # Python keeps these in arenas of its own, and tells only their number
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> bool:
    """Stop glibc from returning memory and faulting it back in, which is a large source of
    differences between processes. False where the C library is another."""
    return bool(
        _GLIBC and _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1) and _GLIBC.mallopt(_M_MMAP_MAX, 0)
    )


def share_one_arena() -> None:
    """A thread's own arena holds 64 MiB at most, and maps anything larger afresh each time, as
    XLA's buffers are in a large case. One arena for all ends that, for some waiting on its lock."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def release_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def rss() -> int:
    return psutil.Process().memory_info().rss


def reset_peak_rss() -> bool:
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return peak_rss() is not None


def peak_rss() -> int | None:
    peak = re.search(r"VmHWM:\s*(\d+) kB", read_system_file(Path("/proc/self/status")))
    return int(peak[1]) * 1024 if peak else None


class _MallocTotals(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in (
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keepcost",
        )
    ]


def _malloc_totals() -> _MallocTotals | None:
    if not (_GLIBC and hasattr(_GLIBC, "mallinfo2")):
        return None
    _GLIBC.mallinfo2.restype = _MallocTotals
    return _GLIBC.mallinfo2()


def allocated() -> int:
    """Bytes handed out and not given back. Unlike the RSS, it moves with each allocation."""
    if not (totals := _malloc_totals()):
        return rss()
    return totals.uordblks + totals.hblkhd + _SMALL_OBJECT_BYTES * sys.getallocatedblocks()


def unallocated() -> int:
    """Bytes of the heap that nothing holds, or 0 where the C library does not tell."""
    totals = _malloc_totals()
    return totals.fordblks if totals else 0
