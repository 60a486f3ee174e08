"""Replays a model's forward and backward passes as two CUDA graphs.

Any call that a replay could get wrong runs as it would without them.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchbed.observer.torch import private
from benchbed.observer.torch.captures import CannotCapture, Capture
from benchbed.observer.torch.python_state import PythonState

_ALIKE_CALLS = 2  # before a capture
_MOST_CAPTURES = 8
_MOST_UNLIKE_CALLS = 50  # before the first capture
_CALLS_TO_ADAPT = 20  # in a row that the graphs do not fit, after which they are captured again
_PLAIN_VALUES = (type(None), bool, int, float, str)


class GraphedModel:
    """Stands in for the call of a model. `decline` is told if it gives up for good."""

    def __init__(self, model: nn.Module, call: Callable, decline: Callable[[str], None]) -> None:
        self._model = model
        self._call = call
        self._decline = decline
        self._has_declined = False
        self._capture: Capture | None = None
        self._captures = 0
        self._state: PythonState | None = None  # that the capture, or else the last call, had
        self._form: Any = None  # the same for the inputs
        self._alike_calls = self._misses = 0
        self._differentiated: set[int] = set()  # the outputs that have had gradients
        self._outstanding: weakref.ref | None = None  # a replay that awaits its backward pass

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._has_declined or not torch.is_grad_enabled() or private.is_traced_or_counted():
            return self._call(*arguments, **keywords)
        members, structure = private.flatten((arguments, keywords))
        form = structure, list(map(_form_of, members)), _autocast()
        is_same = bool(self._state and self._state.is_unchanged() and not self._state.has_hooks())
        fits = is_same and form == self._form
        if self._capture and not fits:
            self._misses += 1
            if self._misses < _CALLS_TO_ADAPT:
                return self._call(*arguments, **keywords)
            self._capture = None
        if not self._capture:
            self._prepare(members, form, fits, is_same)
        if not self._capture:
            return self._noting_gradients(self._call(*arguments, **keywords))
        self._misses = 0
        earlier: Any = self._outstanding and self._outstanding()
        if earlier is not None and not earlier.is_done:  # as in a siamese network
            return self._call(*arguments, **keywords)
        outputs, replay = self._capture.replay(members)
        self._outstanding = weakref.ref(replay)
        return outputs

    def _prepare(self, members: list[Any], form: Any, fits: bool, is_same: bool) -> None:
        self._alike_calls = self._alike_calls + 1 if fits else 0
        self._misses += not fits
        try:
            if None in form[1]:
                raise CannotCapture("the model is given other things than GPU tensors and numbers")
            if self._misses > _MOST_UNLIKE_CALLS or self._captures == _MOST_CAPTURES:
                what = "shapes of the model's inputs keep" if is_same else "model's settings keep"
                raise CannotCapture(f"the {what} changing")
            if not fits:
                self._state, self._form = PythonState(self._model), form
                if self._state.has_hooks():
                    raise CannotCapture("the model has hooks, which a replay would not call")
            elif self._alike_calls >= _ALIKE_CALLS and self._differentiated:
                self._captures += 1
                parts = self._model, self._call, form[0], members, self._differentiated
                self._capture = Capture(*parts)
                self._state = PythonState(self._model)
        except CannotCapture as reason:
            self._has_declined = True
            self._decline(str(reason))

    def _noting_gradients(self, outputs: Any) -> Any:
        """An output such as the logits may lead to the loss inside the model, and be used by
        nothing outside. A copy of it tells the two apart."""
        members, structure = private.flatten(outputs)
        for at, member in enumerate(members):
            if isinstance(member, Tensor) and member.requires_grad and not self._has_declined:
                members[at] = member.clone()
                members[at].register_hook(lambda _, at=at: self._differentiated.add(at))
        return outputs if self._has_declined else structure.unflatten(members)


def _form_of(member: Any) -> Any:
    """What a graph assumes of an input. None if it cannot take it."""
    if type(member) is Tensor and member.is_cuda and member.layout == torch.strided:
        return member.shape, member.dtype, member.device, member.requires_grad
    return (type(member), member) if isinstance(member, _PLAIN_VALUES) else None


def _autocast() -> Any:
    return torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
