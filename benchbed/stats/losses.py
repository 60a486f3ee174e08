"""A loss curve of bounded size, and whether it rises."""

import statistics
from collections.abc import Iterable, Sequence

Point = tuple[int, float]  # a step, and the mean loss since the point before

_MOST_POINTS = 128
_LEAST_POINTS = 16
_RISE = 0.1  # of the first losses' size


class LossCurve:
    """Averages over ever more steps, so that a long run keeps its whole shape."""

    def __init__(self) -> None:
        self._means: list[float] = []
        self._width = 1  # the steps in each mean
        self._total, self._count = 0.0, 0  # since the last mean
        self.first: float | None = None
        self.last: float | None = None

    def add(self, losses: Iterable[float]) -> None:
        for loss in losses:
            if self.first is None:
                self.first = loss
            self.last = loss
            self._total, self._count = self._total + loss, self._count + 1
            if self._count < self._width:
                continue
            self._means.append(self._total / self._width)
            self._total, self._count = 0.0, 0
            if len(self._means) == _MOST_POINTS:
                pairs = zip(self._means[::2], self._means[1::2], strict=True)
                self._means = [(one + other) / 2 for one, other in pairs]
                self._width *= 2

    def points(self) -> list[Point]:
        """Empty if every loss was 0, which stands for a loss that was not seen."""
        points = [(self._width * index, mean) for index, mean in enumerate(self._means, 1)]
        if self._count:
            points.append((self._width * len(points) + self._count, self._total / self._count))
        if not any(mean for _, mean in points):
            return []
        return [(step, float(f"{mean:.5g}")) for step, mean in points]


def rise(points: Sequence[Point]) -> tuple[float, float] | None:
    """The loss at the start and at the end, if it is clearly higher at the end."""
    if len(points) < _LEAST_POINTS:
        return None
    losses = [loss for _, loss in points]
    early, late = losses[: max(6, len(losses) // 10)], losses[-max(6, len(losses) // 4) :]
    start, end = statistics.median(early), statistics.median(late)
    lower_quartile = statistics.quantiles(late, n=4)[0]
    if end > start + _RISE * abs(start) and lower_quartile > max(early):
        return start, end
    return None
