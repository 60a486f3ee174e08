"""How far a trainer's results stand from the reference's, and how far they may."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchbed.spec import BETA1, BETA2, Case, Dataset, Model
from benchbed.spec.model import Blocks, Tensors
from benchbed.subjects.mlp import reference
from benchbed.subjects.mlp.rounding import BlockRounding, Limits

_TINY = 1e-30  # below it, a square or a product may have been flushed to zero
# Adam's constants and bias corrections lose this many units in the last place, since 1 - 0.999
# is worked out in the weights' own type.
_ADAM_ULPS = 2000
# A block's gradient, or a gradient's scale, may be off by what rounding does to it and by this
# share of its size, which allows for a ReLU that flips against the odds.
_FLIP_SHARE = 0.1
_SMALL_BLOCK_SHARE = 0.02  # of the usual block's size, for the same reason
# In a very deep network in bfloat16, one flipped ReLU can remake the whole gradient. Where rounding
# may change a gradient's scale by this share, only its whole error is judged.
_CHAOTIC_SHARE = 0.4


class Distance(NamedTuple):
    """Both figures are relative to the size of what is compared."""

    kind: str
    error: float
    limit: float
    tensor: str | None = None

    @classmethod
    def of(
        cls, kind: str, error: float, limit: float, size: float, tensor: str | None = None
    ) -> "Distance":
        size = max(size, limit, _TINY)
        # NaN would pass any comparison, and JSON has no word for it.
        relative = np.nan_to_num([error / size, (limit + _TINY) / size], nan=1e30, posinf=1e30)
        return cls(kind, float(relative[0]), min(float(relative[1]), 1e29), tensor)

    @property
    def name(self) -> str:
        return f"{self.kind} of {self.tensor}" if self.tensor else self.kind

    def __str__(self) -> str:
        return f"{self.name}: {self.error:.2g} from the float64 reference, limit {self.limit:.2g}"


def failing(distances: list[Distance]) -> list[Distance]:
    return [one for one in distances if one.error > one.limit]


def beyond(found: NDArray, expected: NDArray, slack: NDArray | float) -> float:
    """The sum of the squared errors, less what the slack explains."""
    return float(np.sum(_excess(found, expected, slack) ** 2))


def _excess(found: NDArray, expected: NDArray, slack: NDArray | float) -> NDArray:
    errors = found - expected
    return errors - np.clip(errors, -slack, slack)


class Expected:
    """The reference's pass over one batch, with the limits of a precision."""

    def __init__(self, model: Model, data: Dataset, rows: NDArray, precision: str) -> None:
        numbers, self.shares = reference.distinct(model, rows)
        inputs, labels = data.inputs[numbers], data.labels[numbers]
        self.done = reference.run_pass(model, inputs, labels)
        limits = Limits.of(model, self.done, inputs, labels, precision)
        self.loss, self.loss_limit = (
            float(self.done.losses @ self.shares),
            limits.loss(self.shares, len(rows)),
        )
        self.gradient_limits = limits.gradients(self.shares, len(rows))
        scales = limits.gradient_scales(self.shares)
        self.scale_limits = {name: one for name, one in scales.items() if one < _CHAOTIC_SHARE}
        self.output_bias_limits = limits.output_bias(self.shares, len(rows))
        self.block_roundings = {
            layer.weight: limits.block_gradients(layer, self.shares, len(rows))
            for layer in model.layers
            if layer.pattern and layer.pattern.blocks and layer.weight in self.scale_limits
        }

    def judge_loss(self, found: float, kind: str = "loss") -> Distance:
        return Distance.of(kind, abs(found - self.loss), self.loss_limit, abs(self.loss))


def judge_step(
    case: Case, before: Model, after: Model, loss: float, expected: Expected
) -> list[Distance]:
    """One step from a known state, tensor by tensor from the input.

    The gradient that the trainer used is read back from its first moments, or from SGD's update.
    Adam's rule is then held to that gradient, so it is checked as sharply in every precision.
    """
    totals: dict[tuple[str, str], NDArray] = defaultdict(lambda: np.zeros(3))
    by_block = _BlockErrors(before)
    errors_along: dict[str, float] = defaultdict(float)
    for name, part, gradient in reference.gradients(before, expected.done, expected.shares):
        step = _Step(case, before, after, name, part)
        errors = step.gradient_errors(gradient)
        size = np.sum(gradient**2)
        totals["gradient", name] += np.sum(errors**2), 0, size
        errors_along[name] += np.sum(errors * gradient)
        by_block.add(name, part, errors, gradient)
        for kind, squares in step.adam_errors():
            totals[kind, name] += squares
        if name == before.layers[-1].bias and not before.unit_columns:
            slack = expected.output_bias_limits
            error = beyond(errors, np.zeros(()), slack)
            totals["share of each class", name] += error, slack.min() ** 2, size
    distances = []
    for (kind, name), total in totals.items():
        error, limit, size = np.sqrt(total)
        limit += expected.gradient_limits[name] if kind == "gradient" else 0
        distances.append(Distance.of(kind, error, limit, size, name))
        if kind != "gradient" or name not in expected.scale_limits or size < _TINY:
            continue
        # In bfloat16, the limit above can exceed the gradient itself, and would pass zeros.
        scale_limit = (_FLIP_SHARE + expected.scale_limits[name]) * size
        if scale_limit < limit:
            scale_error = abs(errors_along[name]) / size
            kind = "scale of the gradient"
            distances.append(Distance.of(kind, scale_error, scale_limit, size, name))
    return [*distances, *by_block.worst(expected.block_roundings), expected.judge_loss(loss)]


class _Step:
    """What a step did to one piece of a tensor."""

    def __init__(self, case: Case, before: Model, after: Model, name: str, part: slice) -> None:
        self._case, self._before, self._after = case, before, after
        self._ulp = float(np.finfo(case.dtype).eps)
        self._start = before.params[name][part].astype(np.float64)
        self._end = after.params[name][part]
        # Storing a weight rounds it, and so does scaling its column.
        ulps = 16 if before.unit_columns else 1
        self._storing = ulps * self._ulp * np.maximum(abs(self._start), abs(self._end))
        if case.optimizer == "sgd":
            return

        def piece(moments: Tensors) -> NDArray:
            return moments[name][part].astype(np.float64) if moments else np.zeros(())

        old_first = piece(before.first_moments)
        self._first = piece(after.first_moments)
        self._old_second = piece(before.second_moments)
        self._second = piece(after.second_moments)
        self._used = (self._first - BETA1 * old_first) / (1 - BETA1)
        self._doubt = 4 * self._ulp * (abs(self._first) + abs(old_first)) / (1 - BETA1) + _TINY

    def gradient_errors(self, gradient: NDArray) -> NDArray:
        """Of each entry, less what reading the trainer's gradient back explains."""
        if self._case.optimizer == "adam":
            return _excess(self._used, gradient, self._doubt)
        wanted = reference.moved(self._case, self._before, self._start, gradient)
        return _excess(self._end, wanted, self._storing) / self._case.learning_rate

    def adam_errors(self) -> Iterator[tuple[str, list[float]]]:
        """For each kind, the squared error, limit and size."""
        if self._case.optimizer != "adam":
            return
        used, doubt, relative = self._used, self._doubt, (_ADAM_ULPS * self._ulp) ** 2
        wanted = reference.average(self._old_second, used**2, BETA2)
        slack = (1 - BETA2) * (2 * abs(used) + doubt) * doubt + 8 * self._ulp * wanted + _TINY
        size = np.sum(((1 - BETA2) * used**2) ** 2)
        yield "second moments", [beyond(self._second, wanted, slack), relative * size, size]

        direction = reference.adam_direction(self._first, self._second, self._after.step)
        wanted = reference.moved(self._case, self._before, self._start, direction)
        size = np.sum((self._case.learning_rate * direction) ** 2)
        yield "update", [beyond(self._end, wanted, self._storing), relative * size, size]


class _BlockErrors:
    """In bfloat16, one wrong block among hundreds would vanish in the rounding of the whole
    tensor. So each block's gradient is also judged on its own."""

    def __init__(self, model: Model) -> None:
        self._blocks: dict[str, Blocks] = {}
        for layer in model.layers:
            if layer.pattern and layer.pattern.blocks:
                self._blocks[layer.weight] = layer.pattern.blocks
        self._squares = {name: np.zeros((2, b.shape[0])) for name, b in self._blocks.items()}

    def add(self, name: str, part: slice, errors: NDArray, gradient: NDArray) -> None:
        if blocks := self._blocks.get(name):
            numbers = blocks.places[part] // blocks.size**2
            for total, values in zip(self._squares[name], (errors, gradient), strict=True):
                total += np.bincount(numbers, values**2, len(total))

    def worst(self, roundings: dict[str, BlockRounding]) -> Iterator[Distance]:
        for name, rounding in roundings.items():
            errors, sizes = np.sqrt(self._squares[name])
            limits = _FLIP_SHARE * sizes + rounding.of(sizes) + _TINY
            limits += _SMALL_BLOCK_SHARE * np.sqrt(np.mean(sizes**2))
            worst = np.argmax(errors / limits)
            kind = "worst block's gradient"
            yield Distance.of(kind, errors[worst], limits[worst], sizes[worst], name)
