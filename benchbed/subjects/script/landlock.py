"""Has Linux refuse this process's writes to some folders, through Landlock. Anyone may ask."""

import contextlib
import ctypes
import os
import struct
import sys
from pathlib import Path

from benchbed.subjects.script.links import outermost

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION = _PATH_BENEATH = 1
_SET_NO_NEW_PRIVILEGES = 38
_LEAST_VERSION = 3  # earlier ones let a file be truncated
_FILE_WRITES = 1 << 1 | 1 << 14  # writing and truncating
_ALL_WRITES = _FILE_WRITES | sum(1 << bit for bit in range(4, 14))  # removing, making and moving


def is_available() -> bool:
    if sys.platform != "linux":
        return False
    try:
        return _call(_CREATE_RULESET, None, 0, _ASK_VERSION) >= _LEAST_VERSION
    except OSError:
        return False


def forbid_writes(folders: list[Path], scratch: Path) -> None:
    """Landlock can only allow, so this allows `scratch` and everything beside the folders."""
    forbidden = outermost(folders)
    on_the_way = {parent for folder in forbidden for parent in folder.parents}
    allowed = [scratch]
    for parent in on_the_way:
        with contextlib.suppress(OSError):
            allowed += [one for one in parent.iterdir() if not one.is_symlink()]

    ruleset = _call(_CREATE_RULESET, struct.pack("Q", _ALL_WRITES), 8, 0)
    for path in allowed:
        if path not in on_the_way and path not in forbidden:
            with contextlib.suppress(OSError):  # it may have gone since it was listed
                _allow(ruleset, path)
    ctypes.CDLL(None).prctl(_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _allow(ruleset: int, path: Path) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        rights = _ALL_WRITES if path.is_dir() else _FILE_WRITES
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)


def _call(number: int, *arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(one) if isinstance(one, int) else one for one in arguments]
    result = ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(number), *words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
