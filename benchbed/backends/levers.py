"""The registry of levers. Reading it imports no framework."""

from functools import cache
from importlib import import_module
from pkgutil import resolve_name

from benchbed.spec import BenchbedError
from benchbed.spec.errors import unknown
from benchbed.spec.levers import NONE, Lever, join_levers, split_levers

_MODULES = ("benchbed.backends.torch.levers", "benchbed.backends.keras_levers")


@cache
def all_levers() -> dict[str, Lever]:
    """By name, in the order in which they are applied."""
    members = [value for name in _MODULES for value in vars(import_module(name)).values()]
    return {one.name: one for one in members if isinstance(one, Lever)}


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
    rivals: dict[str | None, str] = {}
    for name in names:
        group = lever(name).rivals
        # TF32 still applies to whatever autocast leaves in float32.
        if group not in (None, "precision") and group in rivals:
            raise BenchbedError(f"the levers {rivals[group]} and {name} cannot be combined")
        rivals[group] = name
    return join_levers(names)
