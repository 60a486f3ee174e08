"""A lever is a change that may make training faster, and that can be applied from outside."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, Literal, NamedTuple

from benchbed.observer.edits import CallPlace, Edit, users_call
from benchbed.observer.events import subscribe
from benchbed.observer.imports import ImportWatcher
from benchbed.observer.patches import Patches

_MODULES = ("benchbed.observer.torch.levers", "benchbed.observer.keras.levers")

applied: set[str] = set()  # the levers that the program has asked for itself


@dataclass(frozen=True, kw_only=True)
class Lever:
    """Its functions run in the user's process, and are given the `Site`."""

    name: str
    library: Literal["torch", "keras"]
    is_used: Callable[[Any], bool]  # by the code as it is
    why_not: Callable[[Any], str | None] = lambda _: None  # None if it applies
    apply: Callable[[Any], None]
    # For a Step. `{site.name}` is filled in, and `...` stands for what is there.
    lines: str
    # The same for a script's patch. It is empty where only `benchbed.apply` will do.
    edits: Callable[[Any], list[Edit]] = lambda _: []

    comes_first: bool = False  # it is applied before the code builds anything, not after step 1
    rivals: str | None = None  # of the levers that share this name, one is pulled at most
    excludes: tuple[str, ...] = ()  # further levers that it cannot be combined with
    needs: str | None = None  # a lever without which it does nothing
    speeds_loading: bool = False
    wraps_model: bool = False
    precision: str = "float32"  # the lowest that it computes in
    removes_overhead: bool = False  # of launching operators, which lets the other levers pay
    removes_waits: bool = False  # of the host for the GPU
    is_slow_to_build: bool = False
    later_harm: str | None = None  # a clause on how it can change the training at a late step


class LeverRefused(Exception):
    """By a lever that does not apply, or finds during a step that it would change the training."""


@cache
def all_levers() -> dict[str, Lever]:
    """By name, in the order in which they are applied. It imports no framework."""
    members = [value for name in _MODULES for value in vars(import_module(name)).values()]
    return {one.name: one for one in members if isinstance(one, Lever)}


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pull(site: "Site", levers: list[Lever]) -> None:
    """Apply those that wait for the end of the first step, unless the code already uses them."""
    unused = [one for one in levers if not one.is_used(site)]
    reasons = [one.why_not(site) for one in unused]
    for one, why_not in zip(unused, reasons, strict=True):
        site.decline(one.name, why_not) if why_not else one.apply(site)


def refuse(name: str, why: str) -> None:
    raise LeverRefused(f"the lever {name} does not apply: {why}")


class Conditions(NamedTuple):
    on_gpu: bool | None  # None if the first step is to show it
    count_cpus: Callable[[], int]  # the code may change its affinity
    has_fixed_threads: bool
    has_step_function: bool  # benchbed calls the step itself, so a lever can wrap it


class Site:
    """What the levers can see of a user's code, and can change in it.

    It is created before the code builds anything, and then watches the code's first step.
    """

    library: str | None = None  # whose levers apply

    def __init__(self, conditions: Conditions) -> None:
        self.on_gpu = conditions.on_gpu
        self._count_cpus = conditions.count_cpus
        self.has_fixed_threads = conditions.has_fixed_threads
        self.has_step_function = conditions.has_step_function
        self.patches = Patches()
        self.keras_model: Any = None
        self.keras_options: dict[str, Any] = {}  # for each model that is yet to be compiled
        self.keras_compilations: list[tuple[CallPlace | None, list[str]]] = []  # with the keywords
        self.step_wrappers: list[Callable[[Callable], Callable]] = []
        self.decline: Callable[[str, str], None] = refuse  # given a lever's name, and the reason
        self.patches.on_undo(ImportWatcher(["keras"], lambda _: None, self._watch_keras).remove)

    def _watch_keras(self, _: str) -> None:
        compiling = import_module("benchbed.observer.keras.events").compiling
        self.patches.on_undo(subscribe({compiling.began: self._change_compilation}).close)

    def _change_compilation(self, keywords: dict[str, Any]) -> None:
        self.keras_compilations.append((users_call(), list(keywords)))
        keywords |= self.keras_options

    @property
    def cpus(self) -> int:
        return self._count_cpus()

    def begin_first_step(self) -> None:
        pass

    def end_first_step(self) -> None:
        pass
