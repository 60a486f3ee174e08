"""Tells the user's own source files from those of libraries."""

import os
import re
import sys
import sysconfig
import traceback
from pathlib import Path
from types import FrameType

_PACKAGE = f"{Path(__file__).resolve().parents[1]}{os.sep}"
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PACKAGE_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


shadow_root: str | None = None  # set where a script may run in a copy of its folder


def original_path(file: str) -> str:
    """The path that the user knows a file by, although this process may have read a copy."""
    return file.removeprefix(shadow_root) if shadow_root else file


def is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or any(folder in file for folder in _PACKAGE_FOLDERS)


def is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE)


def is_users(file: str) -> bool:
    """Whether a frame's file is neither a library's nor ours, nor generated code."""
    is_generated = file.startswith("<") and not file.startswith("<ipython")
    return not (is_generated or is_installed(file) or is_ours(file) or file.endswith(".pyx"))


def file_name(path: str) -> str:
    """Without the folder, which could name a user. A notebook's cell has only a number."""
    folder, name = os.path.split(path)
    return "cell" if "ipykernel_" in folder else name


def users_line(innermost: FrameType | None = None) -> str | None:
    """The innermost place that is in the user's code, by default on this thread's stack."""
    for frame, line in traceback.walk_stack(innermost or sys._getframe()):
        if is_users(file := frame.f_code.co_filename):
            return f"{Path(file).name}:{line}"
    return None


def frames_in_dump(dump: str) -> list[tuple[str, str, str]]:
    """The file, line and function of the main thread's frames in what faulthandler has written,
    innermost first. That thread is dumped last."""
    main_thread = re.split(r"(?m)^(?:Current t|T)hread 0x", dump)[-1]
    return re.findall(r'File "(.+)", line (\d+) in (\S+)', main_thread)


def place_in_dump(dump: str) -> str:
    """The innermost line of the user's code, as a clause that is empty if there is none."""
    frames = frames_in_dump(dump)
    users = [frame for frame in frames if is_users(frame[0])]
    for file, line, function in users or [frame for frame in frames[:1] if not is_ours(frame[0])]:
        return f", at {Path(file).name}:{line} in {function}"
    return ""
