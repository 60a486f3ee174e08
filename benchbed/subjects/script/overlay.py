"""Gives a process a private, copy-on-write view of some folders, through Linux's overlayfs."""

import ctypes
import os
import sys
from pathlib import Path

import psutil

from benchbed.subjects.script.links import outermost

_NEW_MOUNT_NAMESPACE, _NEW_USER_NAMESPACE = 0x20000, 0x10000000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000


def mount(folders: list[Path], own_folder: Path, scratch: Path) -> None:
    """Changes go to `own_folder`, which is in `scratch`. Raises OSError where that is not allowed.

    The process must have only one thread.
    """
    if sys.platform != "linux":
        raise OSError("only Linux has overlayfs")
    in_scratch = [folder for folder in folders if folder.is_relative_to(scratch)]
    outside = outermost([folder for folder in folders if folder not in in_scratch])
    for partition in psutil.disk_partitions(all=True):
        for folder in outside:
            if folder in Path(partition.mountpoint).parents:
                raise OSError(f"an overlay of {folder} would hide {partition.mountpoint}")

    working_folder = Path.cwd()
    options = _enter_namespace()
    _mount("none", "/", None, _RECURSIVE | _SLAVE)  # so that no other process sees these mounts
    # Named by descriptors, since a path may hold a comma, or be covered by an earlier overlay.
    real_scratch = _by_descriptor(scratch)
    layers = Path(real_scratch, own_folder.relative_to(scratch))
    for index, folder in enumerate([*outside, *outermost(in_scratch)]):
        upper, work = layers / f"changes-{index}", layers / f"work-{index}"
        upper.mkdir()
        work.mkdir()
        paths = f"lowerdir={_by_descriptor(folder)},upperdir={upper},workdir={work}"
        _mount("overlay", str(folder), "overlay", 0, f"{paths},{options}")
        if scratch.is_relative_to(folder):  # the driver reads what a worker writes there
            _mount(real_scratch, str(scratch), None, _BIND)
    os.chdir(working_folder)


def _enter_namespace() -> str:
    """Gives the overlay's options, which depend on the process's privileges."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(_NEW_MOUNT_NAMESPACE) == 0:
        return "redirect_dir=on"  # folders can then be renamed
    user, group = os.geteuid(), os.getegid()
    _check(libc.unshare(_NEW_USER_NAMESPACE | _NEW_MOUNT_NAMESPACE))
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return "userxattr"


def _by_descriptor(folder: Path) -> str:
    return f"/proc/self/fd/{os.open(folder, os.O_PATH)}"


def _mount(source: str, target: str, kind: str | None, flags: int, options: str = "") -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    texts = [text and os.fsencode(text) for text in (source, target, kind)]
    _check(libc.mount(*texts, ctypes.c_ulong(flags), options.encode() or None))


def _check(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
