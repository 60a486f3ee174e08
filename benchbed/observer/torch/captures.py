"""One capture of a model's forward and backward passes, and its replays."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from benchbed.observer.patches import Patches
from benchbed.observer.torch import private
from benchbed.observer.torch.python_state import (
    PythonState,
    host_generators,
    restored_host_generators,
)


class CannotCapture(Exception):
    """With a clause on what a replay would get wrong."""


@contextlib.contextmanager
def capturing(graph: torch.cuda.CUDAGraph, stream: Any, pool: Any = None) -> Iterator[None]:
    """Raises CannotCapture, and leaves the device fit for use, if the work cannot be captured."""
    usual = torch.cuda.current_stream()
    try:
        # In any other mode, the thread that pins a loader's batches would break the capture.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            yield
    except RuntimeError as error:
        torch.cuda.set_stream(usual)
        # Only a capture that ends well takes the random generator out of its capturing mode.
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            torch.zeros((), device="cuda")
        raise CannotCapture(f"it cannot be captured ({str(error).splitlines()[0]})") from None


@contextlib.contextmanager
def _as_if_capturing() -> Iterator[None]:
    """A library may ask whether it is being captured, and then leave out a shortcut that reads a
    value. transformers does so for its attention masks."""
    patches = Patches()
    patches.replace(torch.cuda, "is_current_stream_capturing", lambda: True)
    try:
        yield
    finally:
        patches.undo()


class Capture:
    """`differentiated` are the positions, among the flattened outputs, that get gradients."""

    def __init__(
        self,
        model: nn.Module,
        call: Callable,
        structure: Any,
        members: list[Any],
        differentiated: set[int],
    ) -> None:
        self._model = model
        self._call = call
        self._structure = structure
        self._differentiated = sorted(differentiated)
        self._inputs = private.map_tensors(_leaf_copy, members)
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._generator = torch.cuda.default_generators[torch.cuda.current_device()]
        self._autocast = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        self._replays = 0
        self._as_when_captured: Callable[[], Any] = contextlib.nullcontext
        stream = torch.cuda.Stream()
        with self._as_if_not_run(), private.fresh_leaves(model) as leaves:
            sources = [*_differentiable(self._inputs), *map(leaves.__getitem__, self._weights)]
            self._warm_up(sources, stream)
            self._capture(sources, stream)

    def _forward(self, members: list[Any]) -> tuple[list[Any], Any]:
        arguments, keywords = self._structure.unflatten(members)
        # Autocast's copies of the weights would outlive the updates.
        with torch.enable_grad(), torch.autocast("cuda", *self._autocast, cache_enabled=False):
            return private.flatten(self._call(*arguments, **keywords))

    @contextlib.contextmanager
    def _as_if_not_run(self) -> Iterator[None]:
        """For passes that must change neither batch norm's statistics nor the random numbers."""
        buffers = [(one, one.clone()) for one in self._model.buffers()]
        offset = self._generator.get_offset()
        try:
            with restored_host_generators():
                yield
        finally:
            torch.cuda.synchronize()
            self._generator.set_offset(offset)
            for buffer, values in buffers:
                buffer.data.copy_(values)

    def _warm_up(self, sources: list[Tensor], stream: Any) -> None:
        """A compiled model must first adapt to the fresh leaves. Then a pass shows the traps."""
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            state, generators = PythonState(self._model), host_generators()
            self._trial_pass(sources)
            if not state.is_unchanged():
                raise CannotCapture("the forward pass changes the model's attributes")
            if host_generators() != generators:
                raise CannotCapture("the model draws random numbers on the CPU")
            found = self._pass_without_reading(sources)
            if found is None:
                self._as_when_captured = _as_if_capturing
                found = self._pass_without_reading(sources)
            if found is None:
                raise CannotCapture("the model reads a value from the GPU, as in a branch")
        if any(one is not None and one.layout != torch.strided for one in found):
            raise CannotCapture("the model has sparse gradients")
        # Outside the graphs' own memory, which the next forward pass uses again.
        pairs = zip(sources, found, strict=True)
        self._gradients = [None if g is None else torch.empty_like(one) for one, g in pairs]
        self._filled = [one for one in self._gradients if one is not None]
        self._own_references = private.references(self._filled)

    def _pass_without_reading(self, sources: list[Tensor]) -> tuple | None:
        """None if the model reads a value from the GPU."""
        mode = torch.cuda.get_sync_debug_mode()
        try:
            private.set_sync_mode("error")
            with self._as_when_captured():
                return self._trial_pass(sources)
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise CannotCapture(f"it cannot be captured ({error})") from None
            return None
        finally:
            private.set_sync_mode(mode)

    def _trial_pass(self, sources: list[Tensor]) -> tuple:
        outputs, _ = self._forward(self._inputs)
        ends = [outputs[at] for at in self._differentiated]
        ones = list(map(torch.ones_like, ends))
        with torch.autocast("cuda", enabled=False):
            return torch.autograd.grad(ends, sources, ones, allow_unused=True)

    def _capture(self, sources: list[Tensor], stream: Any) -> None:
        self._forward_graph, self._backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with capturing(self._forward_graph, stream):
            outputs, self._output_structure = self._forward(self._inputs)
        ends = [outputs[at] for at in self._differentiated]
        self._end_gradients = list(map(torch.zeros_like, ends))
        pool = self._forward_graph.pool()
        with capturing(self._backward_graph, stream, pool), torch.autocast("cuda", enabled=False):
            found = torch.autograd.grad(ends, sources, self._end_gradients, allow_unused=True)
            private.copy_all(self._filled, [one for one in found if one is not None])
        self._ends = [at for at, one in enumerate(outputs) if _needs_gradient(one)]
        self._outputs = private.map_tensors(Tensor.detach, outputs)

    def replay(self, members: list[Any]) -> tuple[Any, Any]:
        """The model's outputs, and an object that lives for as long as they may get gradients."""
        ends = _Replay.apply(self, members, *_differentiable(members), *self._weights)
        outputs = dict(zip(self._ends, ends, strict=True))
        for at, one in enumerate(self._outputs):
            if at not in outputs:
                outputs[at] = one.clone() if isinstance(one, Tensor) else one
        return self._output_structure.unflatten([outputs[at] for at in sorted(outputs)]), ends[
            0
        ].grad_fn

    def replay_forward(self, context: Any, members: list[Any]) -> tuple[Tensor, ...]:
        self._replays += 1
        context.number, context.offset = self._replays, self._generator.get_offset()
        for fixed, given in zip(self._inputs, members, strict=True):
            if isinstance(given, Tensor):
                fixed.copy_(given)
        self._forward_graph.replay()
        return tuple(self._outputs[at].clone() for at in self._ends)

    def replay_backward(self, context: Any, given: tuple) -> list[Tensor | None]:
        by_output = {at: one for at, one in zip(self._ends, given, strict=True) if one is not None}
        is_first = context.number == self._replays and not context.is_done
        context.is_done = True
        if not is_first or torch.is_grad_enabled() or by_output.keys() - set(self._differentiated):
            return self._compute_again(context, by_output)
        for fixed, at in zip(self._end_gradients, self._differentiated, strict=True):
            fixed.copy_(by_output[at]) if at in by_output else fixed.zero_()
        if private.references(self._filled) == self._own_references:
            self._backward_graph.replay()
            return [None if one is None else one.detach() for one in self._gradients]
        # The last gradients are still in use, as when they are being accumulated.
        kept = private.copies(self._filled)
        self._backward_graph.replay()
        fresh = iter(private.copies(self._filled))
        private.copy_all(self._filled, kept)
        return [None if one is None else next(fresh) for one in self._gradients]

    def _compute_again(self, context: Any, by_output: dict[int, Tensor]) -> list[Tensor | None]:
        """For a backward pass that is unlike the captured one, as for a gradient penalty."""
        with self._as_if_not_run(), self._as_when_captured():
            self._generator.set_offset(context.offset)
            outputs, _ = self._forward(context.members)
        sources = [*_differentiable(context.members), *self._weights]
        ends, gradients = [outputs[at] for at in by_output], list(by_output.values())
        return list(
            torch.autograd.grad(
                ends, sources, gradients, None, torch.is_grad_enabled(), allow_unused=True
            )
        )


class _Replay(torch.autograd.Function):
    """The weights are among its inputs, so their gradients take autograd's usual way."""

    @staticmethod
    def forward(context: Any, capture: Capture, members: list[Any], *_: Tensor) -> tuple:
        context.set_materialize_grads(False)
        context.capture, context.members, context.is_done = capture, members, False
        return capture.replay_forward(context, members)

    @staticmethod
    def backward(context: Any, *given: Tensor | None) -> tuple:
        return None, None, *context.capture.replay_backward(context, given)


def _leaf_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _differentiable(members: list[Any]) -> list[Tensor]:
    return list(filter(_needs_gradient, members))
