"""The events of the functions that `jax.jit`, `jax.pmap` and `jax.grad` make.

The function that they are given is never wrapped, because JAX's caches go by its identity.
"""

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax

from benchbed.observer.events import Event, Source
from benchbed.observer.patches import Patches

Kind = Literal["jit", "pmap", "grad", "value_and_grad"]


@dataclass(slots=True)
class Call:
    """A subscriber may replace the arguments before the call is made."""

    kind: Kind
    function: Callable  # the user's
    options: dict[str, Any]  # of the transformation
    arguments: tuple
    keywords: dict[str, Any]


class _Transformed(Source):
    def __init__(self) -> None:
        super().__init__()
        self.began = Event(self)  # with the Call
        self.ended = Event(self)  # with the Call and its result, which is None after an exception

    def install(self, patches: Patches) -> None:
        for kind in ("jit", "pmap", "grad", "value_and_grad"):
            patches.wrap(jax, kind, functools.partial(self._transform, kind))

    def _transform(self, kind: Kind, original: Callable, *given: Any, **options: Any) -> Any:
        if not given and "fun" not in options:  # it is used as a decorator with arguments
            return functools.partial(self._transform, kind, original, **options)
        made = original(*given, **options)
        function = given[0] if given else options["fun"]
        if kind.endswith("grad"):
            options = dict(zip(("argnums", "has_aux"), given[1:], strict=False)) | options
            return functools.wraps(made)(functools.partial(_watched, kind, function, options, made))
        return _Compiled(kind, function, options, made)


def _watched(
    kind: Kind, function: Callable, options: dict, made: Callable, /, *given: Any, **named: Any
) -> Any:
    call = Call(kind, function, options, given, named)
    transformed.began.publish(call)
    result = None
    try:
        result = run_transformed(made, call.arguments, call.keywords)
        return result
    finally:
        transformed.ended.publish(call, result)


def run_transformed(made: Callable, arguments: tuple, keywords: dict) -> Any:
    """A frame of its own, by which a profiler tells JAX's time from that of the hooks."""
    return made(*arguments, **keywords)


class _Compiled:
    """Stands in for a compiled function, with all its attributes."""

    def __init__(self, kind: Kind, function: Callable, options: dict, made: Any) -> None:
        self._parts = kind, function, options, made
        functools.update_wrapper(self, function, updated=())
        # Python 3.12 looks for a protocol's members without asking `__getattr__`.
        vars(self).update({name: getattr(made, name, None) for name in ("lower", "trace")})

    def __call__(self, /, *given: Any, **named: Any) -> Any:
        if not transformed.subscribers:
            return run_transformed(self._parts[-1], given, named)
        return _watched(*self._parts, *given, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parts[-1], name)

    def __get__(self, owner: Any, _: Any = None) -> Any:
        return self if owner is None else types.MethodType(self, owner)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter(self._parts[-1:]),)  # a saved or copied function is not watched

    def __repr__(self) -> str:
        return repr(self._parts[-1])


transformed = _Transformed()
