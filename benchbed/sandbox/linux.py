"""Linux's calls for which Python has no function."""

import ctypes
import os
import sys

_SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVILEGES = 36, 38
_C_LIBRARY = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes | ctypes.Array | None) -> int:
    """Call a function of the C library. Raises OSError if it fails, or on another system."""
    if sys.platform != "linux":
        raise OSError("this is not Linux")
    words = [ctypes.c_long(one) if isinstance(one, int) else one for one in arguments]
    result = getattr(_C_LIBRARY, function)(*words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
    return result


def give_up_new_privileges() -> None:
    """The kernel asks for this before an ordinary process may restrict itself."""
    call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)


def adopt_orphans() -> None:
    """A descendant whose parent ends becomes this process's child, and so stays in its family."""
    call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)
