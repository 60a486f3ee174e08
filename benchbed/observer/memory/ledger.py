"""Follows blocks of memory through their lives, and says which are alive when they take most."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from benchbed.observer.memory import roles

Key = TypeVar("Key", bound=Hashable)

LOADING = "loading"
FORWARD = "forward"
BACKWARD = "backward"
UPDATE = "optimiser"
EVALUATION = "evaluation"
ELSEWHERE = "everything else"

_MOST_NAMED = 40  # modules, and lines
_MOST_POINTS = 300
_FEWEST_KEEPING_STEPS = 3  # a loop's variables may hold the results of the last two


class Line(NamedTuple):
    file: str
    line: int
    function: str


class Origin(NamedTuple):
    """Where the program stood when it made a block."""

    phase: str
    step: int
    module: str = ""
    line: Line | None = None
    caller: Line | None = None  # of the outermost model


@dataclass(slots=True, eq=False)
class Holding:
    """One block. Its role may be learnt long after it was made."""

    size: int
    role: str
    origin: Origin | None  # None if it is older than the ledger
    module: str = ""


class Ledger:
    """An address stands for the block that lies there now."""

    def __init__(self) -> None:
        self._alive: dict[int, Holding] = {}
        self._events: list[tuple[Holding, int]] = []  # with 1 if it was made, and -1 if freed
        self._unsorted: list[tuple[int, Holding]] = []
        self._has_graph = False

    def __contains__(self, address: int) -> bool:
        return address in self._alive

    def add_older(self, address: int, size: int, role: str) -> None:
        self._add(address, Holding(size, role, None))

    def make(self, address: int, size: int, origin: Origin) -> None:
        role = roles.DATA if origin.phase == LOADING else roles.TEMPORARIES
        holding = Holding(size, role, origin, origin.module)
        self._add(address, holding)
        if origin.phase not in (BACKWARD, UPDATE):
            self._unsorted.append((address, holding))

    def _add(self, address: int, holding: Holding) -> None:
        self._alive[address] = holding
        self._events.append((holding, 1))

    def free(self, address: int) -> None:
        if holding := self._alive.pop(address, None):
            self._events.append((holding, -1))

    def label(self, address: int, role: str, module: str = "") -> None:
        if holding := self._alive.get(address):
            holding.role = role
            holding.module = module or holding.module

    def begin_call(self, has_gradients: bool) -> None:
        """Of a whole model. What the program has made ready for it is data."""
        self._sort(roles.ACTIVATIONS if self._has_graph else roles.DATA)
        self._has_graph |= has_gradients

    def end_call(self, has_gradients: bool) -> None:
        self._sort(roles.ACTIVATIONS if has_gradients else roles.TEMPORARIES)

    def begin_backward(self) -> None:
        self._sort(roles.ACTIVATIONS)
        self._has_graph = False

    def _sort(self, role: str) -> None:
        """Those that have been freed by now were temporaries."""
        for address, holding in self._unsorted:
            if self._alive.get(address) is holding and holding.role == roles.TEMPORARIES:
                holding.role = role
        self._unsorted = []

    def roles(self) -> dict[str, int]:
        return _sizes(self._alive.values(), lambda one: one.role)

    def peak(self) -> dict[str, Any] | None:
        """Some fields of `spec.memory.MemoryPeak`, or None if nothing was made. `lines` and `kept`
        are sizes, by a line and its caller."""
        events = self._events.copy()  # a collection may free more at any moment
        level = most = end = 0
        phases = Counter[str]()
        for count, (holding, sign) in enumerate(events, 1):
            level += sign * holding.size
            if sign > 0 and holding.origin:
                phases[holding.origin.phase] = max(phases[holding.origin.phase], level)
                if level > most:
                    most, end = level, count
        if not end or not (origin := events[end - 1][0].origin):
            return None
        alive = _alive_after(events[:end])
        steps = [holding.origin.step for holding, sign in events if sign > 0 and holding.origin]
        made = [one for one in alive if one.role not in (roles.GRADIENTS, roles.OPTIMIZER)]
        return {
            "bytes": most,
            "parts": _sizes(alive, lambda one: one.role),
            "phase": origin.phase,
            "step": origin.step,
            "phases": dict(phases),
            "evaluation_graphs": sum(one.size for one in alive if _is_evaluations_graph(one)),
            "modules": _sizes(alive, lambda one: one.module),
            "lines": _sizes(made, _place),
            "kept": _kept(_alive_after(events), (steps[0] + steps[-1]) / 2),
            "course": _course(events, origin.step),
        }


def _is_evaluations_graph(holding: Holding) -> bool:
    is_evaluations = holding.origin is not None and holding.origin.phase == EVALUATION
    return is_evaluations and holding.role == roles.ACTIVATIONS


def _alive_after(events: list[tuple[Holding, int]]) -> list[Holding]:
    freed = {holding for holding, sign in events if sign < 0}
    return [holding for holding, _ in events if holding not in freed]


def _sizes(holdings: Iterable[Holding], key_of: Callable[[Holding], Key | None]) -> dict[Key, int]:
    sizes = Counter[Key]()
    for holding in holdings:
        if key := key_of(holding):
            sizes[key] += holding.size
    return dict(sizes.most_common(_MOST_NAMED))


def _place(holding: Holding) -> tuple[Line, Line | None] | None:
    """A model's own line does not tell training from evaluation, so its caller goes with it."""
    origin = holding.origin
    if not (origin and origin.line):
        return None
    return origin.line, origin.caller if origin.caller != origin.line else None


def _kept(alive: list[Holding], middle_step: float) -> dict[tuple[Line, Line | None], int]:
    """Bytes a step, by each line whose tensors from several steps are all still there. A line whose
    early tensors are gone only fills a queue of a fixed length."""
    passing = (roles.ACTIVATIONS, roles.DATA, roles.TEMPORARIES)
    alive = [one for one in alive if one.role in passing]
    steps = defaultdict(set)
    for holding in alive:
        if holding.origin:
            steps[_place(holding)].add(holding.origin.step)
    kept = {}
    for place, size in _sizes(alive, _place).items():
        if len(steps[place]) >= _FEWEST_KEEPING_STEPS and min(steps[place]) <= middle_step:
            kept[place] = size // (max(steps[place]) - min(steps[place]) + 1)
    return kept


def _course(events: list[tuple[Holding, int]], step: int) -> list[dict[str, Any]]:
    """The levels after each allocation of one step. Of many in a row, the highest is kept."""
    count = sum(sign > 0 and bool(one.origin and one.origin.step == step) for one, sign in events)
    stride = 1 + count // _MOST_POINTS
    levels = Counter[str]()
    points: list[dict[str, Any]] = []
    number = 0
    for holding, sign in events:
        levels[holding.role] += sign * holding.size
        if sign < 0 or not holding.origin or holding.origin.step != step:
            continue
        number += 1
        point = {"allocation": number, "phase": holding.origin.phase, "parts": dict(+levels)}
        if not points or points[-1]["allocation"] // stride != number // stride:
            points.append(point)
        elif levels.total() > sum(points[-1]["parts"].values()):
            points[-1] = point
    return points
