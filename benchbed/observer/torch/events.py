"""The events of torch's functions. Those of models and of loaders have files of their own."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from benchbed.observer.events import Event, FunctionCalls, Source, subscribe
from benchbed.observer.patches import Patches
from benchbed.observer.torch import private
from benchbed.observer.torch.untracing import untraced


def is_capturing() -> bool:
    """While a CUDA graph is being captured, no value can be read."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class _BackwardPasses(Source):
    """A pass inside another, as under checkpointing, is a part of the outer one."""

    def __init__(self) -> None:
        super().__init__()
        self.began = Event(self)  # with the loss, or None if several tensors are differentiated
        self.ended = Event(self)
        self.count = 0
        self.is_running = False

    def install(self, patches: Patches) -> None:
        patches.wrap(torch.autograd, "backward", untraced(self._run))  # Tensor.backward calls it

    def _run(self, original: Callable, *arguments: Any, **keywords: Any) -> None:
        if self.is_running:
            original(*arguments, **keywords)
            return
        loss = arguments[0] if arguments else keywords.get("tensors")
        if isinstance(loss, tuple | list) and len(loss) == 1:
            loss = loss[0]
        self.count += 1
        self.began.publish(loss if isinstance(loss, Tensor) else None)
        self.is_running = True
        try:
            original(*arguments, **keywords)
        finally:
            self.is_running = False
        self.ended.publish()


class _Updates(Source):
    """Each event comes with the optimiser. Of optimisers that wrap each other, the outer counts."""

    def __init__(self) -> None:
        super().__init__()
        self.began = Event(self)
        # With a closure, as in Lightning, the gradients are ready only inside the optimiser's step.
        # L-BFGS calls its closure many times, and this is then published each time.
        self.gradients_ready = Event(self)
        self.captured = Event(self)  # in place of `gradients_ready`, while a CUDA graph is captured
        self.ended = Event(self)
        self._depth = 0
        self._hooks: list[Any] = []

    @property
    def is_running(self) -> bool:
        return self._depth > 0

    def install(self, patches: Patches) -> None:
        self._depth = 0
        self._hooks = self._hooks or [
            register_optimizer_step_pre_hook(untraced(self._begin)),
            register_optimizer_step_post_hook(untraced(self._end)),
        ]
        patches.on_undo(self._remove_hooks)

    def _remove_hooks(self) -> None:
        """This may run inside one of them, and torch raises if its hooks change while it has more
        to call. So where the program's own hooks follow, these stay and do nothing."""
        if all(map(private.is_last_hook, self._hooks)):
            while self._hooks:
                self._hooks.pop().remove()

    def _begin(self, optimizer: Optimizer, arguments: tuple, keywords: dict) -> Any:
        if not self.subscribers:
            return None
        self._depth += 1
        if self._depth > 1:
            return None
        self.began.publish(optimizer)
        if not self.gradients_ready.handlers:
            return None
        if is_capturing():
            self.captured.publish(optimizer)
            return None
        is_positional = len(arguments) > 1 and callable(arguments[1])
        closure = arguments[1] if is_positional else keywords.get("closure")
        if closure is None:
            self.gradients_ready.publish(optimizer)
            return None

        def watched_closure() -> Any:
            loss = closure()
            with torch.no_grad():
                self.gradients_ready.publish(optimizer)
            return loss

        if is_positional:
            return (arguments[0], watched_closure, *arguments[2:]), keywords
        return arguments, keywords | {"closure": watched_closure}

    def _end(self, optimizer: Optimizer, *_: Any) -> None:
        if not self.subscribers:
            return
        self._depth -= 1
        if not self._depth:
            self.ended.publish(optimizer)


@dataclass
class Compilation:
    original: Any
    mode: str | None
    compiled: Any  # a subscriber may wrap it


class _Compilations(Source):
    def __init__(self) -> None:
        super().__init__()
        self.made = Event(self)  # with the Compilation

    def install(self, patches: Patches) -> None:
        patches.wrap(torch, "compile", self._compile)

    def _compile(self, original: Callable, model: Any = None, **options: Any) -> Any:
        if model is None:  # it is used as a decorator with arguments
            return functools.partial(self._compile, original, **options)
        compilation = Compilation(model, options.get("mode"), original(model, **options))
        self.made.publish(compilation)
        return compilation.compiled


backward = _BackwardPasses()
updates = _Updates()
compilations = _Compilations()
optimizer_creation = FunctionCalls(Optimizer, "__init__", untraced)
scaler_creation = FunctionCalls(torch.amp.GradScaler, "__init__", untraced)
loss_scaling = FunctionCalls(torch.amp.GradScaler, "scale", untraced)
scaler_step = FunctionCalls(torch.amp.GradScaler, "step", untraced)
spawning = FunctionCalls(torch.multiprocessing, "spawn")
process_starting = FunctionCalls(torch.multiprocessing, "start_processes")
group_creation = FunctionCalls(torch.distributed, "init_process_group")


def on_other_ranks(handler: Callable[[], None]) -> ExitStack:
    """Subscribes to the signs that a program is about to train in other processes too."""

    def note_start(*_: Any, **__: Any) -> None:
        handler()

    def note_group(*arguments: Any, **keywords: Any) -> None:
        ranks = arguments[3] if len(arguments) > 3 else keywords.get("world_size", -1)
        if max(ranks, int(os.environ.get("WORLD_SIZE", "1"))) > 1:
            handler()

    handlers = {spawning.before: note_start, process_starting.before: note_start}
    if torch.distributed.is_available():
        handlers[group_creation.before] = note_group
    return subscribe(handlers)
