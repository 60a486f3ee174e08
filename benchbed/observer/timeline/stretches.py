"""A run's steps in bounded space. Neighbours are merged, and their totals stay exact."""

import heapq
import math
from dataclasses import dataclass, field

MOST_STRETCHES = 2048
_FIRST_SECONDS, _SETTLED_SECONDS, _WIDENING = 0.2, 2.0, 1.02
_LINES_KEPT = 6


@dataclass(slots=True)
class Stretch:
    """Consecutive steps of one training. The fields are those of `spec.timeline.Stretch`."""

    training: int
    first_step: int
    began_s: float
    steps: int = 0
    seconds: float = 0.0
    samples: int = 0
    tokens: int | None = None
    parts: dict[str, float] = field(default_factory=dict)
    lines: dict[str, float] = field(default_factory=dict)
    longest_s: float = 0.0
    gc_s: float = 0.0
    loss: float | None = None
    learning_rate: float | None = None
    rss_bytes: int | None = None
    held_bytes: int | None = None
    device_bytes: int | None = None
    unread: int = 0  # the readings that are still on their way from the device

    def add_part(self, part: str, seconds: float) -> None:
        self.parts[part] = self.parts.get(part, 0.0) + seconds

    def keep_slowest_lines(self) -> None:
        slowest = heapq.nlargest(_LINES_KEPT, self.lines.items(), key=lambda item: item[1])
        self.lines = dict(slowest)

    def absorb(self, later: "Stretch") -> None:
        if self.loss is not None and later.loss is not None:
            total = self.loss * self.steps + later.loss * later.steps
            self.loss = total / (self.steps + later.steps)
        elif later.loss is not None:
            self.loss = later.loss
        if later.tokens is not None:
            self.tokens = (self.tokens or 0) + later.tokens
        self.steps += later.steps
        self.seconds += later.seconds
        self.samples += later.samples
        self.gc_s += later.gc_s
        self.longest_s = max(self.longest_s, later.longest_s)
        for part, seconds in later.parts.items():
            self.add_part(part, seconds)
        for line, seconds in later.lines.items():
            self.lines[line] = self.lines.get(line, 0.0) + seconds
        self.keep_slowest_lines()
        for name in ("learning_rate", "rss_bytes", "held_bytes", "device_bytes"):
            if (value := getattr(later, name)) is not None:
                setattr(self, name, value)


class Stretches:
    def __init__(self) -> None:
        self.closed: list[Stretch] = []  # a merge makes a new list
        self.seconds = _FIRST_SECONDS  # after which a stretch is closed

    def add(self, stretch: Stretch) -> None:
        stretch.keep_slowest_lines()
        self.closed.append(stretch)
        # Closing one costs as much as a few steps' hooks, so they grow with the run.
        if self.seconds < _SETTLED_SECONDS and stretch.steps > 1:
            self.seconds *= _WIDENING
        if len(self.closed) >= MOST_STRETCHES:
            self._merge()

    def _merge(self) -> None:
        """Halve their number. The longest pauses, and each training's first step, stay apart."""
        lengths = sorted(one.seconds for one in self.closed if one.steps == 1)
        pause_s = max([2 * self.seconds, *lengths[: -MOST_STRETCHES // 8][-1:]])

        def stays_apart(one: Stretch) -> bool:
            is_pause = one.steps == 1 and one.seconds > pause_s
            return is_pause or one.first_step == 1 or bool(one.unread)

        merged: list[Stretch] = []
        has_room = False
        for one in self.closed:
            if has_room and not stays_apart(one) and one.training == merged[-1].training:
                merged[-1] = _joined(merged[-1], one)
                has_room = False
            else:
                merged.append(one)
                has_room = not stays_apart(one)
        self.closed = merged
        self.seconds *= 2


def _joined(earlier: Stretch, later: Stretch) -> Stretch:
    """A new one, since another thread may be writing the old ones down."""
    joined = Stretch(earlier.training, earlier.first_step, earlier.began_s)
    joined.absorb(earlier)
    joined.absorb(later)
    return joined


def as_document(stretch: Stretch) -> dict:
    document = {}
    for name in Stretch.__slots__[:-1]:
        value = getattr(stretch, name)
        if isinstance(value, dict):
            value = {key: round(seconds, 6) for key, seconds in dict(value).items()}
        if value is not None and not (isinstance(value, float) and not math.isfinite(value)):
            document[name] = value
    return document
