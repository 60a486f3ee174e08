"""Finds the variable of the user's code that grows from step to step, and the line that feeds it.

The line that allocates a leaked tensor is often innocent. The one that keeps it is not.
"""

import inspect
import itertools
import linecache
import re
import sys
from collections import deque
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from benchbed.observer.places import file_name, is_users

_CONTAINERS = (list, dict, set, deque, bytearray)
_DEPTH = 4
_MOST_OBJECTS = 5000
_MEMBERS_READ = 64
_FEWEST_KEPT = 3
_GRAPH_BYTES = 2**20  # a guess, for what the graph behind a tensor keeps alive


class _Held(NamedTuple):
    length: int
    item_bytes: int
    name: str  # as the source would call it
    file: str


class Growth:
    def __init__(self) -> None:
        self._last: dict[int, _Held] = {}
        self._last_step = 0

    def look(self, frame: FrameType, step: int) -> dict[str, Any] | None:
        """What has grown the most since the last look."""
        now = dict(_holders(frame))
        steps = max(1, step - self._last_step)
        rates = {}
        for key, held in now.items():
            if key in self._last and held.length > self._last[key].length:
                rates[key] = (held.length - self._last[key].length) * held.item_bytes / steps
        self._last, self._last_step = now, step
        if not rates:
            return _summed_tensor(frame)
        key = max(rates, key=rates.__getitem__)
        found = _named(now[key]) | {"bytes_per_step": rates[key]}
        return (rates[key] < _GRAPH_BYTES / 1000 and _summed_tensor(frame)) or found


def largest_holder(frame: FrameType) -> dict[str, Any] | None:
    """For a process that is known to leak, where there is only one look to go by."""
    holders = [held for _, held in _holders(frame) if held.length >= _FEWEST_KEPT]
    largest = max(holders, key=lambda held: held.length * held.item_bytes, default=None)
    if largest and largest.length * largest.item_bytes >= _GRAPH_BYTES:
        return _named(largest)
    return _summed_tensor(frame)


def _named(held: _Held) -> dict[str, Any]:
    adds = rf"\b{re.escape(held.name)}(\[.*\])?(\.(append|extend|add|insert|update|setdefault)|"
    return {"name": held.name, "line": _find_line(held.file, adds + r"\s*\+=|\[.*\]\s*=[^=])")}


def _users_frames(frame: FrameType | None) -> Iterator[tuple[str, dict[str, Any]]]:
    while frame:
        if is_users(frame.f_code.co_filename):
            variables = dict(frame.f_locals)
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.version_info < (3, 13):
                frame.f_locals.clear()  # Python's own copy would keep this step's tensors alive
            yield frame.f_code.co_filename, variables
        frame = frame.f_back


def _roots(frame: FrameType) -> Iterator[tuple[str, dict[str, Any]]]:
    yield from _users_frames(frame)
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(file, str) and is_users(file):
            yield file, vars(module)
    while frame.f_back:  # a library's trainer holds the user's model and callbacks
        frame = frame.f_back
        if frame.f_code.co_name in ("fit", "train") and not is_users(frame.f_code.co_filename):
            yield "", {"self": frame.f_locals.get("self")}


def _holders(frame: FrameType) -> Iterator[tuple[int, _Held]]:
    """The containers near the user's variables, by their ids. No code of the user's is called."""
    waiting: deque[tuple[str, Any, str, int]] = deque()
    for file, variables in _roots(frame):
        waiting += [(name, value, file, 0) for name, value in list(variables.items())]
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_OBJECTS:
        name, value, file, depth = waiting.popleft()
        kind = type(value)
        if id(value) in seen or name.startswith("__") or kind in (int, float, str, ModuleType):
            continue
        seen.add(id(value))
        members: list[tuple[str, Any]] = []
        if base := next((one for one in _CONTAINERS if issubclass(kind, one)), None):
            items = dict.values(value) if base is dict else value
            newest = [] if base is set else list(itertools.islice(reversed(items), _MEMBERS_READ))
            if file:
                size = _size(newest[0]) if newest and base is not bytearray else 1
                yield id(value), _Held(base.__len__(value), size, name, file)
            members = [(name, item) for item in newest] if len(newest) < _MEMBERS_READ else []
        elif kind is FunctionType:
            members = list(_variables_of(value)) if is_users(value.__code__.co_filename) else []
        else:
            own_file = _file_of(value if issubclass(kind, type) else kind)
            file = own_file or file
            if own_file or not issubclass(kind, type):
                members = list(_attributes_of(value).items())
        if depth < _DEPTH:
            waiting += [(key, member, file, depth + 1) for key, member in members]


def _attributes_of(value: Any) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _variables_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Its closure and its default arguments."""
    code, defaults = function.__code__, function.__defaults__ or ()
    yield from zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if "empty" not in repr(cell):
            yield name, cell.cell_contents


def _file_of(kind: type) -> str:
    file = getattr(sys.modules.get(getattr(kind, "__module__", "")), "__file__", None)
    return file if isinstance(file, str) and is_users(file) else ""


def _size(value: Any, depth: int = 2) -> int:
    if depth and type(value) in (list, tuple, dict):
        members = list(value.values()) if type(value) is dict else value
        sizes = [_size(member, depth - 1) for member in members[:8]]
        return sys.getsizeof(value) + sum(sizes) * len(members) // max(1, len(sizes))
    if type(value).__module__.partition(".")[0] in ("torch", "numpy", "jax", "jaxlib"):
        graph = _GRAPH_BYTES if getattr(value, "grad_fn", None) else 0
        return graph + getattr(value, "nbytes", 0) if hasattr(value, "shape") else 0
    return sys.getsizeof(value, 0)


def _summed_tensor(frame: FrameType) -> dict[str, Any] | None:
    """`total += loss` keeps the graph of every step."""
    for file, variables in _users_frames(frame):
        for name, value in variables.items():
            if type(value).__module__ == "torch" and getattr(value, "grad_fn", None):
                word = re.escape(name)
                line = _find_line(file, rf"\b{word}\s*(\+=|=\s*{word}\s*\+)")
                if line and not _find_line(file, rf"\b{word}\.backward|backward\({word}\b"):
                    return {"name": name, "line": line, "bytes_per_step": None}
    return None


def _find_line(file: str, pattern: str) -> str | None:
    for number, text in enumerate(linecache.getlines(file), 1):
        if re.search(pattern, text.partition("#")[0]):
            return f"{file_name(file)}:{number}"
    return None
