"""Which combinations of levers are worth a try. Several levers pay only together."""

from collections.abc import Iterable

from benchbed.analysis.lever_rounds import Combination
from benchbed.spec.levers import are_rivals, in_order, lever

SLOW_TO_START = ("cudnn-benchmark",)  # about 10 s in each worker, for ResNet-18
_FEWER_THREADS = ("half-threads", "one-thread")


def combine(*parts: Iterable[str]) -> Combination:
    """Of rival levers, the one in the later part stays."""
    chosen: list[str] = []
    for name in (name for part in parts for name in part):
        chosen = [*(other for other in chosen if not are_rivals(name, other)), name]
    return tuple(in_order(chosen))


def for_loading(usable: list[str], base: Combination = ()) -> list[Combination]:
    """Each loading lever with the one that it needs, and each number of workers with the rest."""
    names = [name for name in usable if lever(name).speeds_loading]
    found = [combine([n for n in names if n == lever(name).needs], base, [name]) for name in names]
    harmless = [name for name in names if not (lever(name).later_harm or lever(name).rivals)]
    found += [combine(base, harmless, [name]) for name in names if lever(name).rivals]
    return [one for one in distinct([*found, combine(base, names)]) if one != base]


def with_room_for_workers(usable: list[str]) -> list[Combination]:
    """A loader's processes may gain nothing while the model's threads fill the cores."""
    fewer = [name for name in _FEWER_THREADS if name in usable and "workers" in usable]
    return [combine(["workers", name]) for name in fewer[:1]]


def quick_ones(usable: list[str], base: Combination) -> list[Combination]:
    """Each lever alone, and the full sets that need no compiler."""
    names = [name for name in usable if not (lever(name).speeds_loading or _is_slow(name))]
    singles = [combine(base, [name]) for name in names]
    launchers = [[], *([name] for name in names if lever(name).removes_overhead)]
    return distinct([*singles, *_full_sets(usable, combine(base, helpers(usable)), launchers)])


def compiled_ones(usable: list[str], base: Combination) -> list[Combination]:
    """The likeliest winners first: those with the lowest precision, and with CUDA graphs."""
    compilers = [[name] for name in reversed(usable) if _is_slow(name)]
    if {"compile", "graphs"} <= set(usable):
        compilers.insert(0, ["compile", "graphs"])
    return distinct(_full_sets(usable, base, compilers))


def helpers(usable: list[str]) -> list[str]:
    """The levers that exclude no other. Each may gain little until launching stops hiding it."""
    levers = map(lever, usable)
    return [
        one.name for one in levers if not (one.rivals or one.speeds_loading or one.removes_overhead)
    ]


def _full_sets(
    usable: list[str], base: Combination, launchers: list[list[str]]
) -> list[Combination]:
    precisions = [[name] for name in reversed(usable) if lever(name).precision != "float32"]
    return [combine(base, launcher, low) for launcher in launchers for low in [*precisions, []]]


def loading_part(combination: Combination) -> Combination:
    """With the lever that leaves cores to its workers, if it has one."""
    room = _FEWER_THREADS if adds_workers(combination) else ()
    return tuple(name for name in combination if lever(name).speeds_loading or name in room)


def adds_workers(combination: Combination) -> bool:
    return any(lever(name).rivals == "workers" for name in combination)


def may_harm_later(combination: Combination) -> bool:
    """Such a try can be recommended only for code that is seen to its end."""
    return any(lever(name).later_harm for name in combination)


def without_each(combination: Combination) -> list[Combination]:
    found = []
    for name in combination:
        gone = name, lever(name).rivals or name
        found.append(tuple(n for n in combination if n != name and lever(n).needs not in gone))
    return distinct(found)


def precision_of(combination: Combination) -> str:
    names = [lever(name).precision for name in combination]
    return next((name for name in ("bfloat16", "tf32") if name in names), "float32")


def is_slow_to_build(combination: Combination) -> bool:
    return any(map(_is_slow, combination))


def _is_slow(name: str) -> bool:
    return lever(name).is_slow_to_build


def distinct(combinations: list[Combination]) -> list[Combination]:
    return list(dict.fromkeys(one for one in combinations if one))
