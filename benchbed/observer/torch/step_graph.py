"""Captures a whole training step in one CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchbed.observer.levers import LeverRefused
from benchbed.observer.torch import private

# A capture needs warm libraries. These steps are also the ones whose tensors are compared with a
# baseline's, which cannot be done inside a graph.
_EAGER_STEPS = 5


class GraphedStep:
    """Stands in for a Step's function. A batch of another shape is run without the graph."""

    def __init__(self, run: Callable) -> None:
        self._run = run
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._layouts: list[Any] = []

    def __call__(self, *batch: Any) -> Any:
        members, structure = private.flatten(batch)
        layout = structure, [(m.shape, m.dtype) if isinstance(m, Tensor) else None for m in members]
        if self._graph is None:
            is_usual = 2 * self._layouts.count(layout) > len(self._layouts) >= _EAGER_STEPS
            if not is_usual:
                self._layouts.append(layout)
                return self._run_eagerly(batch)
            self._capture(members, layout)
        if layout != self._layout:
            return self._run_eagerly(batch)
        for fixed, member in zip(self._members, members, strict=True):
            if isinstance(member, Tensor):
                fixed.copy_(member, non_blocking=True)
        assert self._graph
        self._graph.replay()
        return self._result

    def _run_eagerly(self, batch: tuple) -> Any:
        """On the stream of the capture, to which autograd ties each weight."""
        drawn_before = torch.get_rng_state()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self._run(*batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        if not torch.equal(drawn_before, torch.get_rng_state()):
            _refuse("draws random numbers on the CPU")
        return private.map_tensors(Tensor.detach, result)

    def _capture(self, members: list[Any], layout: Any) -> None:
        if not all(isinstance(member, Tensor) or member is None for member in members):
            _refuse("has batches that hold more than tensors")
        self._layout = layout
        self._members = private.map_tensors(lambda one: one.to("cuda", copy=True), members)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream):
            self._result = self._run(*layout[0].unflatten(self._members))
        self._graph = graph


def _refuse(what: str) -> None:
    raise LeverRefused(f"the step {what}, which a CUDA graph would freeze")
