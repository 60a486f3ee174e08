"""Repeats in the shadow tree each of Python's writes that the kernel has refused.

Later reads of those paths go to the shadow tree too. This protects nothing. It lets a script that
saves its work go on, so that it can be measured.
"""

import builtins
import contextlib
import errno
import functools
import io
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from benchbed.sandbox import shared_memory
from benchbed.sandbox.listings import Listing
from benchbed.sandbox.policy import is_inside
from benchbed.sandbox.shadow import Change, Shadow

Use = Change | Literal["read", "list"]
_REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EOVERFLOW, errno.EOPNOTSUPP)
_WORTH_REPEATING = (
    *_REFUSALS,
    errno.ENOTDIR,  # from removing a folder's stand-in
    errno.ENOTEMPTY,  # from removing a folder that is empty only in the shadow tree
    errno.EXDEV,  # from moving between two mounts
)


class PathArgument(NamedTuple):
    """A function's argument that names a file, and what the function does to that file."""

    position: int
    keyword: str
    use: Use | Callable[["_Call"], Use]
    folder_keyword: str = "dir_fd"


def _by_mode(call: "_Call") -> Use:
    mode = os.fsdecode(call.get(1, "mode") or "r")
    if "w" in mode:
        return "replace"
    return "edit" if set(mode) & set("ax+") else "read"


def _by_flags(call: "_Call") -> Use:
    flags = call.get(1, "flags") or 0
    if flags & os.O_TRUNC:
        return "replace"
    return "edit" if flags & (os.O_ACCMODE | os.O_CREAT) else "read"


def _path(use: Use | Callable[["_Call"], Use], keyword: str = "path") -> list[PathArgument]:
    return [PathArgument(0, keyword, use)]


_DESTINATION = PathArgument(1, "dst", "entry", "dst_dir_fd")
_MOVE = [PathArgument(0, "src", "entry", "src_dir_fd"), _DESTINATION]
_OS_FUNCTIONS = {
    "open": _path(_by_flags),
    "link": [PathArgument(0, "src", "edit", "src_dir_fd"), _DESTINATION],
    "symlink": [PathArgument(1, "dst", "entry")],
    **dict.fromkeys(("rename", "replace"), _MOVE),
    **dict.fromkeys(("mkdir", "mkfifo", "rmdir", "remove", "unlink"), _path("entry")),
    **dict.fromkeys(("truncate", "chmod", "chown", "utime", "setxattr"), _path("edit")),
    **dict.fromkeys(("stat", "lstat", "access", "readlink", "statvfs"), _path("read")),
    **dict.fromkeys(("listxattr", "getxattr"), _path("read")),
    **dict.fromkeys(("listdir", "scandir", "chdir"), _path("list")),
}
# The usual libraries' functions that open their files in native code, by module and name.
_LIBRARY_FUNCTIONS: dict[str, dict[str, list[PathArgument]]] = {
    "torch": {"save": [PathArgument(1, "f", "replace")], "load": _path("read", "f")},
    "safetensors": {"serialize_file": [PathArgument(1, "filename", "replace")]},
    "safetensors.torch": {"load_file": _path("read", "filename")},
    "sqlite3.dbapi2": {"connect": _path("edit", "database")},
    "h5py._hl.files": {"make_fid": _path(_by_mode, "name")},
    # TensorBoard writes through these two wherever TensorFlow is installed, even for torch.
    "tensorflow.python.lib.io._pywrap_file_io": {
        **dict.fromkeys(("CreateDir", "RecursivelyCreateDir", "DeleteFile"), _path("entry")),
        **dict.fromkeys(("FileExists", "IsDirectory", "Stat"), _path("read")),
        "BufferedInputStream": _path("read"),
        "GetChildren": _path("list"),
        "WritableFile": _path(_by_mode),
        "RenameFile": [PathArgument(0, "src", "entry"), _DESTINATION],
    },
    "tensorflow.python.ops.gen_summary_ops": {
        "create_summary_file_writer": [PathArgument(1, "logdir", "edit")]
    },
}


class _Call:
    """The arguments of one call, which can be given by position or by keyword."""

    def __init__(self, function: Callable, arguments: tuple, keywords: dict[str, Any]) -> None:
        self.function, self.arguments, self.keywords = function, list(arguments), dict(keywords)

    def get(self, position: int, keyword: str) -> Any:
        if position < len(self.arguments):
            return self.arguments[position]
        return self.keywords.get(keyword)

    def full_path(self, argument: PathArgument) -> str | None:
        """None for a descriptor, an open file, or a name that is no path."""
        given = self.get(argument.position, argument.keyword)
        if given is None and argument.use == "list":
            given = "."
        if argument.keyword == "logdir" and hasattr(given, "numpy"):  # a tensor that holds a text
            given = given.numpy()
        if not isinstance(given, str | bytes | os.PathLike):
            return None
        path = os.fsdecode(given)
        if not path or path == ":memory:" or path.startswith("file:") or "://" in path:
            return None
        if path.startswith("/"):
            return path
        descriptor = self.keywords.get(argument.folder_keyword)
        start = Path.cwd() if descriptor is None else Path(f"/proc/self/fd/{descriptor}").readlink()
        return f"{start}/{path}"

    def set_path(self, argument: PathArgument, path: str | Path) -> None:
        is_bytes = isinstance(self.get(argument.position, argument.keyword), bytes)
        value = os.fsencode(path) if is_bytes else str(path)
        if argument.position < len(self.arguments):
            self.arguments[argument.position] = value
        else:
            self.keywords[argument.keyword] = value

    def make(self) -> Any:
        return self.function(*self.arguments, **self.keywords)


class Redirection:
    """With `guards_shared_memory`, files in /dev/shm are redirected although the kernel would let
    them be written, since they would outlive the process."""

    libraries: ClassVar = list(_LIBRARY_FUNCTIONS)

    def __init__(self, shadow: Shadow, guards_shared_memory: bool) -> None:
        self._shadow, self._guards_shared_memory = shadow, guards_shared_memory
        self._thread = threading.local()
        self._reset_lock()
        os.register_at_fork(after_in_child=self._reset_lock)

    def _reset_lock(self) -> None:
        self._changing = threading.Lock()

    def install(self) -> None:
        builtins.open = io.open = self._wrapped(io.open, _path(_by_mode, "file"))
        for name, paths in _OS_FUNCTIONS.items():
            original = getattr(os, name)
            setattr(os, name, self._wrapped(original, paths))
            # The standard library looks here to see which arguments a function takes.
            for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
                if original in functions:
                    functions.add(getattr(os, name))

    def install_in_library(self, module_name: str) -> None:
        module = sys.modules[module_name]
        for name, paths in _LIBRARY_FUNCTIONS[module_name].items():
            if hasattr(module, name):
                setattr(module, name, self._wrapped(getattr(module, name), paths, is_native=True))

    def _wrapped(
        self, function: Callable, paths: list[PathArgument], is_native: bool = False
    ) -> Any:
        def redirected(*arguments: Any, **keywords: Any) -> Any:
            if getattr(self._thread, "is_inside", False):
                return function(*arguments, **keywords)
            return self._call(_Call(function, arguments, keywords), paths, is_native)

        # Like a built-in function, a partial one does not become a method when a class holds it.
        return functools.update_wrapper(functools.partial(redirected), function)

    @contextlib.contextmanager
    def _unredirected(self) -> Iterator[None]:
        self._thread.is_inside = True
        try:
            yield
        finally:
            self._thread.is_inside = False

    def _call(self, call: _Call, paths: list[PathArgument], is_native: bool) -> Any:
        changes: list[tuple[PathArgument, str, Change]] = []
        with self._unredirected():
            for argument in paths:
                use = argument.use(call) if callable(argument.use) else argument.use
                if (path := call.full_path(argument)) is None:
                    continue
                twin = self._shadow.current(os.path.normpath(path), for_listing=use == "list")
                if use == "list" and twin and call.function.__name__ == "scandir":
                    return Listing(call.function(twin), call.get(0, "path"), self._shadow)
                if use == "read":
                    twin = twin and (self._shadow.original_of(twin) or twin)
                elif use != "list":
                    changes.append((argument, path, use))
                if twin and twin != os.path.normpath(path):
                    call.set_path(argument, twin)
            # Native code reports a refusal in its own way, if at all, so it is not left to try.
            is_hopeless = not all(self._may_try(call, *one, is_native) for one in changes)
        if not is_hopeless:
            try:
                return call.make()
            except OSError as error:
                if not changes or error.errno not in _WORTH_REPEATING:
                    raise
                if error.errno == errno.EXDEV and paths is _MOVE and self._moves_by_copy(call):
                    return None
        return self._repeat_in_shadow(call, changes, is_move=paths is _MOVE)

    def _may_try(
        self, call: _Call, argument: PathArgument, path: str, change: Change, is_native: bool
    ) -> bool:
        if self._guards_shared_memory and path.startswith(f"{shared_memory.FOLDER}/"):
            return shared_memory.is_segment(Path(path)) or is_inside(path, self._shadow.writable)
        return not is_native or _can_write(Path(str(call.full_path(argument))))

    def _repeat_in_shadow(
        self, call: _Call, changes: list[tuple[PathArgument, str, Change]], is_move: bool
    ) -> Any:
        with self._unredirected(), self._changing:
            for argument, path, change in changes:
                call.set_path(argument, self._shadow.prepare(Path(path), change))
        try:
            return call.make()
        except OSError as error:
            if error.errno == errno.EXDEV and is_move and self._moves_by_copy(call):
                return None
            raise

    def _moves_by_copy(self, call: _Call) -> bool:
        """Move a file as `mv` does where the kernel refuses to rename it. Says whether it could."""
        with self._unredirected():
            source, destination = (Path(str(call.full_path(one))) for one in _MOVE)
            are_writable = can_create_in(source.parent) and can_create_in(destination.parent)
            if not (are_writable and os.path.lexists(source)):
                return False
            try:
                if os.path.lexists(destination):
                    is_folder = destination.is_dir() and not destination.is_symlink()
                    (os.rmdir if is_folder else os.unlink)(destination)
                shutil.move(source, destination)
            except OSError:
                return False
        return True


def in_shadow(root: str, writable: Sequence[str], guards_shared_memory: bool) -> Redirection:
    """Redirect this process's writes to a tree that another process of its job has made."""
    redirection = Redirection(Shadow(Path(root), tuple(writable)), guards_shared_memory)
    redirection.install()
    return redirection


def _can_write(file: Path) -> bool:
    """Savers write a journal or a temporary file beside the one that they are given."""
    try:
        if file.exists():
            os.close(os.open(file, os.O_WRONLY | os.O_NONBLOCK))
    except OSError:
        return False
    folder = file if file.is_dir() else next(filter(Path.exists, file.parents))
    return file.is_char_device() or can_create_in(folder)


def can_create_in(folder: Path) -> bool:
    """`os.access` knows nothing of Landlock, so this tries it."""
    probe = folder / f".benchbed-{os.getpid()}-{threading.get_ident()}"
    try:
        os.close(os.open(probe, os.O_WRONLY | os.O_CREAT))
        probe.unlink()
    except OSError:
        return False
    return True
