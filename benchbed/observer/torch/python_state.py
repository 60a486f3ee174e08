"""Notices a change in the Python state that a model's forward pass may read.

A CUDA graph replays only the GPU's work, so it would go on with the old values.
"""

import inspect
import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from benchbed.observer.places import is_ours, is_users
from benchbed.observer.torch import private

_DEPTH = 3
_LONGEST_CONTAINER = 1000  # of a longer one, only the length is watched
_UNCHANGING = (type(None), bool, int, float, str, bytes, Tensor)


class PythonState:
    """A model's attributes, the globals of its own code, and what those hold, as they are now."""

    def __init__(self, model: nn.Module) -> None:
        self._tensors = [*model.parameters(), *model.buffers()]
        self._live: list[Any] = []
        self._sized: list[Any] = []
        self._globals: list[tuple[dict, str]] = []
        self._cells: list[Any] = []
        self._generators: list[Any] = []
        self._hooks: list[dict] = []
        layers = list(model.modules())
        for layer in layers:
            self._hooks += private.hook_tables(layer)
        self._seen = set(map(id, [*layers, *self._hooks]))
        for layer in layers:
            self._watch(vars(layer), _DEPTH)
            for kind in type(layer).__mro__:
                for member in vars(kind).values():
                    self._watch_function(member)
        self._copies = [one.copy() for one in self._live]
        self._first = self._reading()

    def _watch(self, value: Any, depth: int) -> None:
        if isinstance(value, _UNCHANGING) or id(value) in self._seen:
            return
        self._watch_function(value)
        self._seen.add(id(value))
        if isinstance(value, dict | list | set | tuple):
            if len(value) > _LONGEST_CONTAINER:
                self._sized.append(value)
                return
            self._live += [] if isinstance(value, tuple) else [value]
            members = value.values() if isinstance(value, dict) else value
            for member in list(members) if depth else ():
                self._watch(member, depth - 1)
        elif type(value).__name__ in ("Random", "Generator", "RandomState"):
            self._generators.append(value)
        elif hasattr(value, "__dict__") and not (callable(value) or inspect.ismodule(value)):
            self._watch(vars(value), min(depth, 1))  # such as parsed arguments, or a config

    def _watch_function(self, function: Any) -> None:
        is_own = isinstance(function, FunctionType) and is_users(function.__code__.co_filename)
        if not is_own or id(function) in self._seen or function.__name__ == "__init__":
            return
        self._seen.add(id(function))
        for name in _names_in(function.__code__):
            if name in function.__globals__:
                self._globals.append((function.__globals__, name))
                self._watch(function.__globals__[name], 1)
        for cell in function.__closure__ or ():
            self._cells.append(cell)
            self._watch(cell.cell_contents, 1)

    def _reading(self) -> list[list]:
        return [
            [tensor.data_ptr() for tensor in self._tensors],
            [tensor.requires_grad for tensor in self._tensors],
            list(map(len, self._sized)),
            [names.get(name) for names, name in self._globals],
            list(map(_state_of, self._generators)),
            [cell.cell_contents for cell in self._cells],
        ]

    def is_unchanged(self) -> bool:
        # Containers compare their members by identity first, so this takes microseconds.
        try:
            return self._live == self._copies and self._reading() == self._first
        except (RuntimeError, ValueError):  # an array has been replaced by another
            return False

    def has_hooks(self) -> bool:
        """Other than benchbed's own. A replay would not call them."""
        if not any(self._hooks):
            return False
        functions = [getattr(hook, "func", hook) for one in self._hooks for hook in one.values()]
        files = [getattr(getattr(one, "__code__", None), "co_filename", "") for one in functions]
        return not all(map(is_ours, files))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def host_generators() -> list[Any]:
    """The states of the global generators whose numbers a replay would not draw again."""
    generators = random, torch.default_generator, sys.modules.get("numpy.random")
    return [_state_of(one) for one in generators if one]


@contextmanager
def restored_host_generators() -> Iterator[None]:
    numpy = sys.modules.get("numpy")
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if numpy:
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        yield


def _state_of(generator: Any) -> bytes:
    for name in ("getstate", "get_state"):
        if hasattr(generator, name):
            state = getattr(generator, name)()
            return pickle.dumps(state.tolist() if isinstance(state, Tensor) else state)
    return pickle.dumps(generator.bit_generator.state)
