"""Replays the lives of a process's tensors, and says what is alive when they take most memory."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

WEIGHTS, GRADIENTS, OPTIMIZER = "weights", "gradients", "optimizer"
ACTIVATIONS, DATA, TEMPORARIES, BUFFERS = "activations", "data", "temporaries", "buffers"
ROLES = (WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, DATA, TEMPORARIES, BUFFERS)

_MOST_LISTED = 10
_FEWEST_KEEPING_STEPS = 3  # a loop's variables may hold the results of the last two


@dataclass(slots=True)
class Holding:
    """One tensor's storage. Its role may be learnt after it was made."""

    size: int
    role: str
    phase: str = ""  # empty if it is older than the trace
    step: int = 0
    module: str = ""
    line: str = ""


class Ledger:
    def __init__(self) -> None:
        self._events: list[tuple[Holding, bool]] = []

    def add(self, holding: Holding) -> None:
        self._events.append((holding, True))

    def free(self, holding: Holding) -> None:
        self._events.append((holding, False))

    def peak(self) -> dict[str, Any]:
        """The fields of `spec.protocol.MemoryPeak`."""
        events = self._events.copy()
        total = most = end = 0
        phases: dict[str, int] = {}
        for at, (holding, is_made) in enumerate(events):
            total += holding.size if is_made else -holding.size
            if is_made and holding.phase:
                phases[holding.phase] = max(phases.get(holding.phase, 0), total)
                if total > most:
                    most, end = total, at + 1
        alive = _alive(events[:end])
        roles = _sizes(alive, lambda one: one.role)
        made = [one for one in alive if one.phase and one.role != GRADIENTS]
        return {
            "bytes": most,
            "phase": events[end - 1][0].phase if end else "",
            "phases": phases,
            "roles": {role: roles.get(role, 0) for role in ROLES},
            "modules": _sizes(alive, lambda one: one.module),
            "lines": _sizes(made, lambda one: one.line),
            "kept": _kept(_alive(events)),
        }


def _alive(events: list[tuple[Holding, bool]]) -> list[Holding]:
    freed = {id(holding) for holding, is_made in events if not is_made}
    return [holding for holding, _ in events if id(holding) not in freed]


def _sizes(holdings: Iterable[Holding], name_of: Callable[[Holding], str]) -> dict[str, int]:
    sizes = Counter[str]()
    for holding in holdings:
        if name := name_of(holding):
            sizes[name] += holding.size
    return dict(sizes.most_common(_MOST_LISTED))


def _kept(alive: list[Holding]) -> dict[str, int]:
    """Bytes a step, by each line whose tensors from several steps are all still there."""
    passing = [one for one in alive if one.phase and one.role in (ACTIVATIONS, DATA, TEMPORARIES)]
    steps = Counter(line for line, _ in {(one.line, one.step) for one in passing})
    kept = [one for one in passing if steps[one.line] >= _FEWEST_KEEPING_STEPS]
    return {line: size // steps[line] for line, size in _sizes(kept, lambda one: one.line).items()}
