"""Notes which of some lines of source run, in a process and in those that it starts.

It slows every function call, so no process that is timed may use it.
"""

import inspect
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

VARIABLE = "BENCHBED_LINES"  # names a JSON file with the wanted lines of each source file


def follow_if_asked(_: object = None) -> None:
    if path := os.environ.get(VARIABLE):
        tracer = _Tracer(json.loads(Path(path).read_text()), _log_of(Path(path)))
        threading.settrace(tracer.trace_call)
        sys.settrace(tracer.trace_call)


def lines_that_ran(request: Path) -> set[tuple[str, int]]:
    """So far, in all the processes that were given this file."""
    log = _log_of(request)
    entries = map(json.loads, log.read_text().splitlines()) if log.exists() else ()
    return {(file, line) for file, line in entries}


def _log_of(request: Path) -> Path:
    return request.with_suffix(".ran")


class _Tracer:
    def __init__(self, wanted: dict[str, list[int]], log: Path) -> None:
        self._waiting = {file: set(lines) for file, lines in wanted.items()}
        self._log = log
        self._files: dict[str, str | None] = {}  # the wanted file, by the name that code gives

    def trace_call(self, frame: FrameType, event: str, _: Any) -> Callable | None:
        code = frame.f_code
        if code is inspect.findsource.__code__:
            self._note_source(frame.f_locals["object"])
        file = self._file_of(code)
        return self._trace_line if file and self._waiting[file] else None

    def _trace_line(self, frame: FrameType, event: str, _: Any) -> Callable:
        if event == "line":
            self._note(frame.f_code, [frame.f_lineno])
        return self._trace_line

    def _note_source(self, function: Any) -> None:
        """TensorFlow and TorchScript run a translation of a function's source. Which of its lines
        they reach cannot be seen, so all of them count."""
        if inspect.isroutine(function) and (code := getattr(function, "__code__", None)):
            self._note(code, _lines_of(code))

    def _note(self, code: CodeType, lines: Iterable[int]) -> None:
        file = self._file_of(code)
        if not (file and (new := self._waiting[file].intersection(lines))):
            return
        self._waiting[file] -= new
        with self._log.open("a") as log:
            log.write("".join(f"{json.dumps([file, line])}\n" for line in new))

    def _file_of(self, code: CodeType) -> str | None:
        name = code.co_filename
        if name not in self._files:
            real = os.path.realpath(name)  # it may be a copy, under another root
            self._files[name] = next(filter(real.endswith, self._waiting), None)
        return self._files[name]


def _lines_of(code: CodeType) -> set[int]:
    lines = {line for _, _, line in code.co_lines() if line}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            lines |= _lines_of(constant)
    return lines
