"""Reads from a Python stack what the program is doing, and on which of the user's lines."""

import functools
import inspect
import linecache
import re
from types import CodeType, FrameType
from typing import NamedTuple

from benchbed.observer.places import file_name, is_ours, is_users
from benchbed.observer.ranks import may_wait_for_ranks

COMPILING, CHECKPOINTS, EVALUATION, DATA = "compiling", "checkpoints", "evaluation", "data"
TIMED_DATA = "data, whose wait is timed exactly"
MODEL = "model"
DEBUGGER = "debugger"

# A frame's kind, by a part of its `file:function`. Of several in a stack, the earlier holds.
_LIBRARIES = {
    DEBUGGER: ("/bdb.py:", "/pdb.py:", "/code.py:interact", "/pydevd"),
    COMPILING: (
        *("/torch/_dynamo/convert_frame.py:", "/torch/_inductor/compile_fx.py:"),
        *("/triton/compiler/compiler.py:", "/triton/runtime/autotuner.py:_bench"),
        *("/jax/_src/compiler.py:", "/jax/_src/interpreters/mlir.py:"),
        *(
            "/jax/_src/interpreters/partial_eval.py:trace_to_jaxpr",
            "/func_graph.py:func_graph_from",
        ),
    ),
    CHECKPOINTS: (
        *("/torch/serialization.py:save", "/safetensors/torch.py:save", "/orbax/checkpoint/"),
        *(
            "/torch/distributed/checkpoint/",
            "/flax/training/checkpoints.py:",
            "/keras/src/saving/saving_api",
        ),
        *("/tensorflow/python/checkpoint/", "/tensorflow/python/saved_model/save.py:"),
        *(":save_checkpoint", ":_save_checkpoint", ":save_pretrained", ":save_state"),
        "/numpy/lib/_npyio_impl.py:save",
    ),
    EVALUATION: ("/trainer.py:evaluate", "/trainer.py:predict", "/loops/evaluation_loop.py:"),
    TIMED_DATA: ("/torch/utils/data/", "/tensorflow/python/data/", "/keras/src/trainers/data_"),
    MODEL: (
        *("/torch/nn/", "/torch/autograd/", "/torch/optim/", "/keras/src/layers/"),
        *("/tensorflow/python/eager/", "/observer/jax/events.py:run_transformed"),
    ),
}
_USERS_FUNCTIONS = {
    CHECKPOINTS: re.compile(r"(^|_)(save|checkpoint|ckpt)"),
    EVALUATION: re.compile(
        r"(^|_)(eval|evaluate|evaluation|val|valid|validate|validation|test)(_|$)"
    ),
    DATA: re.compile(
        r"^(get|next|load|fetch|read|make|sample)_(\w+_)?(batch|data)|^__(getitem|next)__"
    ),
}
_ORDER = (DEBUGGER, COMPILING, CHECKPOINTS, EVALUATION, TIMED_DATA, DATA, MODEL, "")
_MOST_KNOWN = 20_000  # code objects. A program may generate them without end


class Activity(NamedTuple):
    kind: str  # empty for the loop's own code
    line: str  # the innermost of the user's, or else of a library's
    is_loading: bool  # from a loader whose wait is timed
    is_without_gradients: bool = False  # inside `no_grad` or `inference_mode`
    may_wait_for_ranks: bool = False


class StackReader:
    def __init__(self) -> None:
        self._known: dict[CodeType, tuple[int, bool]] = {}
        self._loop: set[CodeType] = set()

    def note_loop(self, frame: FrameType | None) -> None:
        """Call it during a step. A function that holds the training, as one that is named
        `train_and_evaluate` does, says nothing by its name."""
        while frame:
            if frame.f_code not in self._loop:
                self._loop.add(frame.f_code)
                self._known.pop(frame.f_code, None)
            frame = frame.f_back

    def read(self, frame: FrameType | None, may_evaluate: bool = False) -> Activity:
        rank = len(_ORDER) - 1
        is_loading = is_without_gradients = False
        innermost = users = None
        while frame:
            code = frame.f_code
            own_rank, is_users_frame = self._known.get(code) or self._learn(code)
            rank = min(rank, own_rank)
            if code.co_name == "_find_and_load" and code not in self._loop:
                rank = len(_ORDER) - 1  # importing a compiler is not compiling
            is_loading |= _ORDER[own_rank] == TIMED_DATA
            if may_evaluate and is_users_frame:
                is_without_gradients |= frame.f_lineno in _lines_without_gradients(code.co_filename)
            if users is None and is_users_frame:
                users = frame
            if innermost is None and not is_ours(code.co_filename):
                innermost = frame
            frame = frame.f_back
        place = users or innermost
        line = line_of(place) if place else ""
        inner = innermost.f_code if innermost else None
        may_wait = bool(inner and may_wait_for_ranks(inner.co_filename, inner.co_name))
        return Activity(_ORDER[rank], line, is_loading, is_without_gradients, may_wait)

    def _learn(self, code: CodeType) -> tuple[int, bool]:
        file = code.co_filename
        is_generated = "torchinductor" in file or "__autograph" in file
        is_users_code = is_users(file) and not is_generated and not code.co_name.endswith("comp>")
        kind = ""
        if not is_users_code:
            name = f"{file}:{code.co_name}"
            kind = next((k for k, parts in _LIBRARIES.items() if any(p in name for p in parts)), "")
        elif code not in self._loop:
            name = code.co_name.lower()
            kind = next((k for k, pattern in _USERS_FUNCTIONS.items() if pattern.search(name)), "")
            if not kind and code.co_flags & inspect.CO_GENERATOR and name != "<genexpr>":
                kind = DATA
        if len(self._known) > _MOST_KNOWN:
            self._known.clear()
        self._known[code] = _ORDER.index(kind), is_users_code
        return self._known[code]


@functools.lru_cache(maxsize=200)
def _lines_without_gradients(file: str) -> frozenset[int]:
    """torch keeps that mode for each thread, so another thread can only read it from the source."""
    lines = linecache.getlines(file)
    found: set[int] = set()
    for number, text in enumerate(lines, 1):
        if match := re.match(r"(\s*)(with |@).*\b(no_grad|inference_mode)\b", text):
            found.add(number)
            for later, body in enumerate(lines[number:], number + 1):
                is_inside = not body.strip() or body.startswith((f"{match[1]} ", f"{match[1]}\t"))
                is_header = match[2] == "@" and re.match(r"\s*(@|\))", body)
                if not (is_inside or is_header or (match[2] == "@" and later == number + 1)):
                    break
                found.add(later)
    return frozenset(found)


def line_of(frame: FrameType, number: int | None = None) -> str:
    code = frame.f_code
    return f"{file_name(code.co_filename)}:{number or frame.f_lineno} in {code.co_name}"


def whole_stack(frame: FrameType | None) -> list[str]:
    """Outermost first."""
    lines = []
    while frame:
        if not is_ours(frame.f_code.co_filename):
            lines.append(line_of(frame))
        frame = frame.f_back
    return lines[::-1]
