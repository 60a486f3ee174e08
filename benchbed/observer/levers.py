"""A lever is a change that may make training faster, and that can be applied from outside."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, Literal, NamedTuple

from benchbed.observer.patches import Patches

_MODULES = ("benchbed.observer.torch.levers", "benchbed.observer.keras.levers")


@dataclass(frozen=True, kw_only=True)
class Lever:
    """Its functions run in the user's process, and are given the `Site`."""

    name: str
    library: Literal["torch", "keras"]
    is_used: Callable[[Any], bool]  # by the code as it is
    why_not: Callable[[Any], str | None] = lambda _: None  # None if it applies
    apply: Callable[[Any], None]
    # What a user would write. `{site.name}` is filled in, and `...` stands for what is there.
    lines: str
    trainer_argument: str | None = None  # in place of the lines, for Hugging Face's Trainer
    lightning_argument: str | None = None

    comes_first: bool = False  # it is applied before the code builds anything, not after step 1
    rivals: str | None = None  # of the levers that share this name, one is pulled at most
    needs: str | None = None  # a lever without which it does nothing
    speeds_loading: bool = False
    precision: str = "float32"  # the lowest that it computes in
    removes_overhead: bool = False  # of launching operators, which lets the other levers pay
    is_slow_to_build: bool = False
    later_harm: str | None = None  # a clause on how it can change the training at a late step


class LeverRefused(Exception):
    """Raised during a step, by a lever that finds that it would change the training."""


@cache
def all_levers() -> dict[str, Lever]:
    """By name, in the order in which they are applied. It imports no framework."""
    members = [value for name in _MODULES for value in vars(import_module(name)).values()]
    return {one.name: one for one in members if isinstance(one, Lever)}


class Conditions(NamedTuple):
    on_gpu: bool
    count_cpus: Callable[[], int]  # the code may change its affinity
    has_fixed_threads: bool
    has_step_function: bool  # benchbed calls the step itself, so a lever can wrap it


class Site:
    """What the levers can see of a user's code, and can change in it.

    It is created before the code builds anything, and then watches the code's first step.
    """

    library: str | None = None  # whose levers apply
    loop: str | None = None  # "trainer" or "lightning", if one of those runs the training

    def __init__(self, conditions: Conditions) -> None:
        self.on_gpu = conditions.on_gpu
        self._count_cpus = conditions.count_cpus
        self.has_fixed_threads = conditions.has_fixed_threads
        self.has_step_function = conditions.has_step_function
        self.patches = Patches()
        self.keras_model: Any = None
        self.keras_options: dict[str, Any] = {}  # for each model that is yet to be compiled
        self.step_wrappers: list[Callable[[Callable], Callable]] = []

    @property
    def cpus(self) -> int:
        return self._count_cpus()

    def begin_first_step(self) -> None:
        pass

    def end_first_step(self) -> None:
        pass
