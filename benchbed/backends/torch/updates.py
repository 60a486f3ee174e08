"""Watches torch's optimisers and gradient scalers."""

from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from benchbed.backends.torch import private
from benchbed.backends.torch.patching import wrap

_SCALER_UPDATES_KEPT = 2000

Handler = Callable[[Optimizer], None]


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class UpdateWatcher:
    """Calls `before` when an optimiser's gradients are ready, and `after` when it has used them.

    With a closure, as in Lightning, they are ready only inside the optimiser's step. L-BFGS calls
    its closure many times, and `before` is then called each time.
    """

    def __init__(
        self, before: Handler, after: Handler, on_capture: Handler = lambda _: None
    ) -> None:
        """`on_capture` is called in place of the other two while a CUDA graph is captured."""
        self._before, self._after, self._on_capture = before, after, on_capture
        self._depth = 0  # an optimiser may wrap another
        register_optimizer_step_pre_hook(torch.compiler.disable(self._begin))
        register_optimizer_step_post_hook(torch.compiler.disable(self._end))

    def _begin(self, optimizer: Optimizer, arguments: tuple, keywords: dict) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None
        if is_capturing():
            self._on_capture(optimizer)
            return None
        is_positional = len(arguments) > 1 and callable(arguments[1])
        closure = arguments[1] if is_positional else keywords.get("closure")
        if closure is None:
            self._before(optimizer)
            return None

        def watched_closure() -> Any:
            loss = closure()
            with torch.no_grad():
                self._before(optimizer)
            return loss

        if is_positional:
            return (arguments[0], watched_closure, *arguments[2:]), keywords
        return arguments, keywords | {"closure": watched_closure}

    def _end(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth -= 1
        if not self._depth and not is_capturing():
            self._after(optimizer)


def is_capturing() -> bool:
    """While a CUDA graph is being captured, no value can be read."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class ScalerWatcher:
    """Keeps each update's overflow flag where it is, so that no step waits for the device."""

    def __init__(self) -> None:
        self._flags: deque[list[torch.Tensor]] = deque(maxlen=_SCALER_UPDATES_KEPT)
        wrap(torch.amp.GradScaler, "step", self._step)

    def _step(self, original: Callable, scaler: Any, *arguments: Any, **keywords: Any) -> Any:
        result = original(scaler, *arguments, **keywords)
        if scaler.is_enabled():
            optimizer = arguments[0] if arguments else keywords["optimizer"]
            self._flags.append(private.overflow_flags(scaler, optimizer))
        return result

    def take_counts(self) -> tuple[int, int]:
        """The updates since the last call, and how many of them were skipped."""
        counts = len(self._flags), sum(any(map(bool, flags)) for flags in self._flags)
        self._flags.clear()
        return counts


@cache
def scaler_watcher() -> ScalerWatcher:
    return ScalerWatcher()
