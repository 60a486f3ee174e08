"""Between the harness's named arrays and the tensors that an adapter stores."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchbed.spec import Case, Model
from benchbed.spec.model import Blocks, Tensors


class Packing:
    """Applies the case's dtype, its way to store a pattern, and flat or separate tensors."""

    def __init__(self, case: Case, model: Model) -> None:
        self._case = case
        self._model = replace(model, params={})
        self._patterns = {layer.weight: layer.pattern for layer in model.layers if layer.pattern}
        self._shapes = {name: values.shape for name, values in model.params.items()}
        if case.weights == "masked":
            self._shapes |= {name: pattern.shape for name, pattern in self._patterns.items()}
        self._blocks: dict[str, Blocks] = {}
        for name, pattern in self._patterns.items():
            if case.stores_blocks and pattern.blocks:
                self._blocks[name] = pattern.blocks
                self._shapes[name] = pattern.blocks.shape

    def pack(self, params: Tensors) -> list[NDArray]:
        """Fresh arrays to store: one for each parameter, or one for all."""
        arrays = []
        for name in self._shapes:
            values, pattern = params[name].astype(self._case.dtype), self._patterns.get(name)
            if pattern and self._case.weights == "masked":
                values = pattern.dense(values)
            elif name in self._blocks:
                values = self._blocks[name].stack(values)
            elif pattern and self._case.layout == "csc":
                values = values[pattern.column_order]
            arrays.append(values)
        if self._case.params == "flat":
            return [np.concatenate([values.ravel() for values in arrays])]
        return arrays

    def named(
        self,
        stored: Sequence[Any],
        split: Callable[[Any, list[int]], Sequence[Any]] | None = None,
        reshape: Callable[[Any, tuple[int, ...]], Any] | None = None,
    ) -> dict[str, Any]:
        """Views of stored tensors by name. A framework passes its own `split(vector, sizes)`."""
        if self._case.params == "flat":
            sizes = [math.prod(shape) for shape in self._shapes.values()]
            pieces = (split or _split_array)(stored[0], sizes)
            stored = list(map(reshape or _reshape, pieces, self._shapes.values()))
        return dict(zip(self._shapes, stored, strict=True))

    def by_name(self, stored: Sequence[Any]) -> dict[str, Any]:
        """The stored tensors themselves. A flat one has no name."""
        return dict(
            zip([""] if self._case.params == "flat" else self._shapes, stored, strict=False)
        )

    def unpack(self, stored: Sequence[NDArray]) -> Tensors:
        if not stored:
            return {}
        named = self.named(stored)
        for name, blocks in self._blocks.items():
            named[name] = blocks.pick(named[name])
        if self._case.layout == "csc":
            for name, pattern in self._patterns.items():
                by_column, named[name] = named[name], np.empty_like(named[name])
                named[name][pattern.column_order] = by_column
        return named

    def state(
        self,
        params: Sequence[NDArray],
        first_moments: Sequence[NDArray],
        second_moments: Sequence[NDArray],
        step: int,
    ) -> Model:
        return replace(
            self._model,
            params=self.unpack(params),
            first_moments=self.unpack(first_moments),
            second_moments=self.unpack(second_moments),
            step=step,
        )


def _reshape(values: Any, shape: tuple[int, ...]) -> Any:
    return values.reshape(shape)


def _split_array(vector: NDArray, sizes: list[int]) -> list[NDArray]:
    return np.split(vector, np.cumsum(sizes)[:-1])
