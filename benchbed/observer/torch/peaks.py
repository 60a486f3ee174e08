"""Traces torch's memory through the steps that may have the highest peak.

Those are the first step, some usual ones, and any step that calls a model in a new way, as an
evaluation does. Recording is slow, so between those the trace only watches the calls.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from benchbed.observer.events import Event, subscribe
from benchbed.observer.memory import ledger, roles
from benchbed.observer.memory.ledger import Line, Origin
from benchbed.observer.places import is_users
from benchbed.observer.torch import events, private
from benchbed.observer.torch.blocks import Blocks, DeviceHistory, HostStorages, Stack, current_stack
from benchbed.observer.torch.calls import model_calls
from benchbed.observer.torch.holders import Holders, Label
from benchbed.observer.torch.loaders import loading

_MOST_ALLOCATIONS = 200_000  # in one recording. torch keeps a stack of several KiB for each


class PeakTrace:
    """Call its methods on the thread that trains."""

    def __init__(self, on_gpu: bool) -> None:
        self.peaks: list[dict[str, Any]] = []  # of the recordings that have ended
        self.step = 1  # the one that is being taken. The caller counts
        self.has_seen_new_call = False
        # For code that has neither modules nor an optimiser:
        self.is_source: Callable[[str], bool] = is_users
        self.phases_by_function: Mapping[str, str] = {}
        self._on_gpu = on_gpu
        self._process = os.getpid()
        self._hooks = ExitStack()
        self._holders = Holders()
        self._blocks: Blocks | None = None
        self._calls: list[nn.Module] = []
        self._kinds_of_call: set[tuple] = set()
        self._caller: Line | None = None
        self._has_gradients = False  # in the outermost call
        # That of the last call, which lasts until a backward pass or an update. So it has the loss.
        self._calls_phase = ledger.ELSEWHERE
        self._activity = ledger.ELSEWHERE  # outside the models
        self._awaiting = ExitStack()

    def record_from_optimizer(self) -> None:
        """A script has usually built its data and its model by the time that it makes one."""

        def begin(*_: Any, **__: Any) -> None:
            self._awaiting.close()
            self.start()

        self._awaiting = subscribe({events.optimizer_creation.after: begin})

    def start(self) -> None:
        """Start to watch, and to record."""
        hooks = self._hooks
        hooks.enter_context(model_calls.without_compiler())
        handlers: dict[Event, Callable] = {
            events.backward.began: self._begin_backward,
            events.backward.ended: self._end_work,
            events.updates.began: self._begin_update,
            events.updates.ended: self._end_work,
            loading.wait_began: partial(self._turn_to, ledger.LOADING),
            loading.wait_ended: lambda _: self._turn_to(ledger.ELSEWHERE),
        }
        hooks.enter_context(subscribe(handlers))
        hooks.callback(register_module_forward_pre_hook(self._enter).remove)
        hooks.callback(register_module_forward_hook(self._leave, always_call=True).remove)
        if not self._on_gpu:
            hooks.enter_context(private.watching_operators(self._note_operator))
        self._activity = self._calls_phase = ledger.ELSEWHERE
        self._kinds_of_call.clear()  # an evaluation before the first step may have been a short one
        self._record()

    def stop(self) -> None:
        self._awaiting.close()
        self.end_recording()
        self._hooks.close()

    def begin_step(self, step: int) -> None:
        self.step = step
        self._move()

    @property
    def allocations(self) -> int:
        return self._blocks.count if self._blocks else 0

    def label(self, labels: Iterable[Label]) -> None:
        if self._blocks:
            self._blocks.label(labels)

    def _record(self) -> None:
        origin = Origin(self._activity, self.step)
        labels = self._holders.look()
        if self._on_gpu:
            on_gpus = [weight.device.index for weight in self._holders.weights if weight.is_cuda]
            device = on_gpus[0] if on_gpus else torch.cuda.current_device()
            self._blocks = DeviceHistory(origin, self._locate, device)
        else:
            self._blocks = HostStorages(origin, self._locate)
        self.label(labels)

    def end_recording(self) -> None:
        if not self._blocks:
            return
        self.label(self._holders.training_state())
        blocks, self._blocks = self._blocks, None
        from_allocator = blocks.close()
        if peak := blocks.ledger.peak():
            self.peaks.append(peak | from_allocator)

    def _note_operator(self, *operation: Any) -> None:
        if self._blocks:
            self._blocks.note_operator(*operation)

    def _locate(self, origin: Origin, stack: Stack) -> Origin:
        """A block that a GPU's backward pass allocates has no stack."""
        line = None
        for file, number, function in stack:
            if self.is_source(file):
                line = line or Line(file, number, function)
                if function in self.phases_by_function:
                    return origin._replace(line=line, phase=self.phases_by_function[function])
                if not self.phases_by_function:
                    break
        return origin._replace(line=line or origin.line)

    def _users_line(self) -> Line | None:
        return next((Line(*frame) for frame in current_stack() if self.is_source(frame[0])), None)

    def _move(self) -> None:
        if not self._blocks or os.getpid() != self._process:
            return
        origin = Origin(self._activity, self.step)
        if self._activity == ledger.BACKWARD:
            origin = origin._replace(line=self._caller)
        elif self._calls:
            names = (self._holders.names.get(id(module)) for module in reversed(self._calls))
            module = next(filter(None, names), type(self._calls[0]).__name__)
            origin = Origin(self._calls_phase, self.step, module, caller=self._caller)
        elif self._activity != ledger.LOADING and self._calls_phase != ledger.ELSEWHERE:
            origin = Origin(self._calls_phase, self.step)
        self._blocks.move_to(origin)

    def _turn_to(self, activity: str) -> None:
        self._activity = activity
        self._move()

    def _begin_backward(self, _: object) -> None:
        if self._blocks:
            self._blocks.note(self._blocks.ledger.begin_backward)
            self._caller = self._users_line()
        self._turn_to(ledger.BACKWARD)

    def _begin_update(self, optimizer: Any) -> None:
        if optimizer not in self._holders.optimizers:
            self._look_again()
        self._calls_phase = ledger.ELSEWHERE
        self._turn_to(ledger.UPDATE)

    def _end_work(self, _: object = None) -> None:
        """Lightning runs its forward and backward passes inside the optimiser's step."""
        self.label(self._holders.training_state())
        self._calls_phase = ledger.ELSEWHERE
        self._turn_to(ledger.UPDATE if events.updates.is_running else ledger.ELSEWHERE)

    def _look_again(self) -> None:
        """For a model or an optimiser that was made after the recording began."""
        lasting = (roles.WEIGHTS, roles.GRADIENTS, roles.OPTIMIZER, roles.BUFFERS)
        self.label(one for one in self._holders.look() if one[1] in lasting)

    @property
    def _is_in_pass(self) -> bool:
        """Checkpointing calls modules in the backward pass, and a loader calls its transforms."""
        return self._activity in (ledger.BACKWARD, ledger.LOADING) or os.getpid() != self._process

    def _enter(self, module: nn.Module, _: Any) -> None:
        if self._is_in_pass:
            return
        if not self._calls:
            self._begin_call(module)
        self._calls.append(module)
        self._move()

    def _begin_call(self, module: nn.Module) -> None:
        self._has_gradients = torch.is_grad_enabled()
        has_weights = next(module.parameters(), None) is not None  # unlike a loss or a metric
        if has_weights:
            is_training = module.training and self._has_gradients
            self._calls_phase = ledger.FORWARD if is_training else ledger.EVALUATION
        kind = type(module), module.training, self._has_gradients
        if has_weights and kind not in self._kinds_of_call:
            self._kinds_of_call.add(kind)
            if not self._blocks:
                self.has_seen_new_call = True
                self._record()
            elif id(private.uncompiled(module)) not in self._holders.names:
                self._look_again()
        if self._blocks:
            self._caller = self._users_line()
            self._blocks.note(partial(self._blocks.ledger.begin_call, self._has_gradients))

    def _leave(self, *_: Any) -> None:
        if self._is_in_pass or not self._calls:
            return
        self._calls.pop()
        self._move()
        if self._blocks and not self._calls:
            self._blocks.note(partial(self._blocks.ledger.end_call, self._has_gradients))
            if self.allocations > _MOST_ALLOCATIONS:
                self.end_recording()
