"""Tells the user's own source files from those of libraries."""

import os
import sys
import sysconfig
import traceback
from pathlib import Path

_PACKAGE = f"{Path(__file__).resolve().parents[1]}{os.sep}"
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PACKAGE_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


def is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or any(folder in file for folder in _PACKAGE_FOLDERS)


def is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE)


def is_users(file: str) -> bool:
    """Whether a frame's file is neither a library's nor ours, nor generated code."""
    is_generated = file.startswith("<") and not file.startswith("<ipython")
    return not (is_generated or is_installed(file) or is_ours(file) or file.endswith(".pyx"))


def users_line() -> str | None:
    """The innermost place on this thread's stack that is in the user's code."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if is_users(file := frame.f_code.co_filename):
            return f"{Path(file).name}:{line}"
    return None
