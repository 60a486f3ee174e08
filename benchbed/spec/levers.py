"""A lever: a change that may make training faster, and that can be applied from outside."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from benchbed.spec.case import Case

AXIS = "levers"
NONE = "none"


@dataclass(frozen=True, kw_only=True)
class Lever:
    """Its functions run in a worker, and are given the `Site` of `backends/site.py`."""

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


class Offer(msgspec.Struct):
    """How one lever relates to a user's code."""

    name: str
    is_used: bool
    why_not: str | None
    lines: str


def split_levers(value: object) -> list[str]:
    names = [name.strip() for name in str(value).split("+")]
    return [name for name in names if name != NONE]


def join_levers(names: list[str]) -> str:
    return "+".join(names) or NONE


def with_levers(case: Case, names: list[str]) -> Case:
    """`levers` is stored among a subject's own axes."""
    own_axes = dict(case.own_axes) | {AXIS: join_levers(names)}
    return msgspec.structs.replace(case, own_axes=tuple(sorted(own_axes.items())))
