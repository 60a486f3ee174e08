"""The axis `levers`: how its values are read, stored and ordered."""

from itertools import combinations
from pkgutil import resolve_name

import msgspec

from benchbed.observer.applying import apply_levers
from benchbed.observer.edits import Edit
from benchbed.observer.levers import Lever, all_levers
from benchbed.spec.case import Case
from benchbed.spec.errors import BenchbedError, unknown

AXIS = "levers"
NONE = "none"


class Offer(msgspec.Struct):
    """How one lever relates to a user's code."""

    name: str
    is_used: bool
    why_not: str | None
    lines: str
    edits: list[Edit] = []


class Offers(msgspec.Struct):
    levers: list[Offer] = []
    script: str | None = None  # the user's file in which a call of `benchbed.apply` belongs


def split_levers(value: object) -> list[str]:
    names = [name.strip() for name in str(value).split("+")]
    return [name for name in names if name != NONE]


def join_levers(names: list[str]) -> str:
    return "+".join(names) or NONE


def with_levers(case: Case, names: list[str]) -> Case:
    """`levers` is stored among a subject's own axes."""
    own_axes = dict(case.own_axes) | {AXIS: join_levers(names)}
    return msgspec.structs.replace(case, own_axes=tuple(sorted(own_axes.items())))


def lever(name: str) -> Lever:
    """`module:attribute` names one that is not built in."""
    if name in all_levers():
        return all_levers()[name]
    try:
        found = resolve_name(name) if ":" in name else None
    except (ImportError, AttributeError, ValueError):
        found = None
    if not isinstance(found, Lever):
        raise unknown("lever", name, [NONE, *all_levers()])
    return found


def sets_threads(value: object) -> bool:
    """For a stored value of the axis, whose levers this version need not know."""
    known = [all_levers()[name] for name in split_levers(value) if name in all_levers()]
    return any(one.rivals == "threads" for one in known)


def in_order(names: list[str]) -> list[str]:
    order = list(dict.fromkeys([*all_levers(), *names]))
    return sorted(set(names), key=order.index)


def read_levers(given: object) -> str:
    """One value of the axis, as it was typed. Raises BenchbedError if it is no combination."""
    names = [
        name if ":" in name else name.lower().replace("_", "-")
        for name in split_levers(NONE if given is None else given)
    ]
    names = list(dict.fromkeys(name for name in names if name != NONE))
    names = [lever(name).name for name in names]
    for one, other in combinations(names, 2):
        # TF32 still applies to whatever autocast leaves in float32.
        if are_rivals(one, other) and lever(one).rivals != "precision":
            raise BenchbedError(f"the levers {one} and {other} cannot be combined")
    return join_levers(names)


def are_rivals(name: str, other: str) -> bool:
    is_alike = lever(name).rivals is not None and lever(name).rivals == lever(other).rivals
    return is_alike or other in lever(name).excludes or name in lever(other).excludes


def apply(levers: str) -> None:
    """Apply levers to this program, by the same code with which `faster` has measured them.

    Call it before the program creates its loaders, models and optimisers. A lever that does not
    apply is left out, with a line on stderr.

    Parameters
    ----------
    levers : str
        Their names, joined by `+`.

    Returns
    -------
    None

    Examples
    --------
    >>> benchbed.apply("graphs+fused")
    """
    apply_levers([lever(name) for name in in_order(split_levers(read_levers(levers)))])
