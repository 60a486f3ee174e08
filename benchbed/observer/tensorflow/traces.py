"""What a stretch of TensorFlow code was seen to do, either eagerly or while it was traced."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

IN_A_LOOP = "one call of its compiled function takes several gradients of the same weights"
_NO_BATCH = "no batch of data was seen on its way to the loss"


@dataclass
class Work:
    graph: Any = None  # while it is being traced
    models: list[Hashable] = field(default_factory=list)  # for each gradient that it takes
    losses: list[Any] = field(default_factory=list)
    optimizers: list[int] = field(default_factory=list)
    layer_rows: set[int | None] = field(default_factory=set)  # None stands for a dynamic size
    is_in_loop: bool = False
    loss_outputs: list[int] = field(default_factory=list)  # places in its flattened result

    def add(self, inner: "Work", is_in_loop: bool) -> None:
        self.models += inner.models
        self.optimizers += inner.optimizers
        self.layer_rows |= inner.layer_rows
        self.is_in_loop |= inner.is_in_loop or (is_in_loop and bool(inner.models))

    def finish_tracing(self, given_rows: int | None) -> None:
        """Find which outputs are losses, and let go of the graph."""
        if given_rows in self.layer_rows:  # so a batch of another size will reach the layers too
            self.layer_rows.add(None)
        outputs = tf.nest.flatten(getattr(self.graph, "structured_outputs", None))
        for loss in self.losses:
            places = [at for at, output in enumerate(outputs) if _origin(output) is _origin(loss)]
            self.loss_outputs += places[:1]
        self.graph = None
        self.losses = []

    def rows(self, given: int | None, is_certain: bool) -> int | str:
        """The samples that it trains on, or why they are not known.

        `given` is the first axis of the batch that it was handed. `is_certain` says that this needs
        no layer to confirm it.
        """
        if self.is_in_loop or len(set(self.models)) < len(self.models):
            return IN_A_LOOP
        seen = self.layer_rows
        if given and (given in seen or None in seen or (is_certain and not seen)):
            return given
        known = sorted(rows for rows in seen if rows)
        if len(seen) == len(known) == 1:
            return known[0]
        if len(known) > 1:
            return f"its layers get batches of different sizes ({known[0]:,} and {known[-1]:,})"
        return _NO_BATCH


def _origin(tensor: Any) -> Any:
    while tf.is_symbolic_tensor(tensor) and tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor
