"""Finds a torch program's models, optimisers and loaders, for the levers."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from benchbed.observer.edits import CallPlace, users_call
from benchbed.observer.events import subscribe
from benchbed.observer.levers import Conditions, Site
from benchbed.observer.torch import events, loaders, private
from benchbed.observer.torch.calls import Watched, model_calls

_LEAST_WORKERS, _MOST_WORKERS = 2, 8


class TorchSite(Site):
    library = "torch"

    def __init__(self, conditions: Conditions) -> None:
        super().__init__(conditions)
        self.workers = min(max(self.cpus, _LEAST_WORKERS), _MOST_WORKERS)
        self.models: list[nn.Module] = []  # those that the first step called and trains
        self.has_autocast = False
        self.backward_passes = 0  # in the first step
        # Where the user's code made each of these, with what it needs to be edited there:
        self.loader_calls: list[tuple[CallPlace | None, str, list[str]]] = []  # and its arguments
        self.optimizer_calls: list[tuple[CallPlace | None, str]] = []
        self.model_calls: list[tuple[CallPlace | None, bool]] = []  # whether it gave one tensor
        self.compile_modes: list[str | None] = []
        self.loader_options: dict[str, Any] = {}  # for each loader that is yet to be made
        self.loaders: list[dict[str, Any]] = []  # the arguments of each so far
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._called: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._first_step = ExitStack()
        handlers: dict[Any, Callable] = {
            loaders.creation.began: self._change_loader,
            events.optimizer_creation.after: self._note_optimizer,
            events.compilations.made: lambda made: self.compile_modes.append(made.mode),
        }
        self.patches.on_undo(subscribe(handlers).close)

    def _change_loader(self, given: dict[str, Any]) -> None:
        if isinstance(given["dataset"], IterableDataset):
            return  # each worker would give all of its rows
        self.loader_calls.append((users_call(), "DataLoader", list(given)))
        given |= self.loader_options
        if not given.get("num_workers") and "persistent_workers" in self.loader_options:
            given["persistent_workers"] = False
        self.loaders.append({name: one for name, one in given.items() if isinstance(one, int)})

    def _note_optimizer(self, _: None, optimizer: Any, *given: Any, **named: Any) -> None:
        self._optimizers.add(optimizer)
        if "fused" in optimizer.defaults:
            self.optimizer_calls.append((users_call(), type(optimizer).__name__))

    def begin_first_step(self) -> None:
        handlers: dict[Any, Callable] = {
            model_calls.entered: self._note_call,
            events.backward.began: self._note_arithmetic,
        }
        self._first_step.enter_context(model_calls.without_compiler())
        self._first_step.enter_context(subscribe(handlers))

    def _note_call(self, module: nn.Module) -> None:
        if torch.is_grad_enabled():
            self._called[id(module)] = module
            self.has_autocast |= any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
            place = users_call()

            def note_output(_: nn.Module, inputs: Any, output: Any) -> None:
                hook.remove()
                self.model_calls.append((place, type(output) is Tensor))

            hook = module.register_forward_hook(note_output)

    def _note_arithmetic(self, loss: Tensor | None) -> None:
        """Accelerate switches autocast on inside the model's call."""
        self.backward_passes += 1
        if loss is not None and loss.grad_fn and not self.has_autocast:
            self.has_autocast = bool(private.read_graph(loss)[1] & {"bfloat16", "float16"})

    def end_first_step(self) -> None:
        self._first_step.close()
        for model in self._called.values():
            if any(weight.requires_grad for weight in model.parameters()):
                self.models.append(model)
        if self.on_gpu is None:
            self.on_gpu = any(weight.is_cuda for weight in self.weights())

    @property
    def device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    @property
    def more_workers(self) -> int:
        return 2 * self.workers

    @property
    def is_under_lightning(self) -> bool:
        return bool({"lightning.pytorch.loops", "pytorch_lightning.loops"} & sys.modules.keys())

    @property
    def half_of_cpus(self) -> int:
        return max(1, self.cpus // 2)

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return list(self._optimizers)

    @property
    def optimizer_name(self) -> str:
        return type(self.optimizers[0]).__name__ if self.optimizers else "AdamW"

    def layers(self, kind: Any) -> list[nn.Module]:
        return [one for model in self.models for one in model.modules() if isinstance(one, kind)]

    def weights(self) -> Iterator[nn.Parameter]:
        for model in self.models:
            yield from model.parameters()

    def set_optimizer_option(self, name: str, value: bool) -> None:
        """The options that these levers set all keep the count of steps beside the weights."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                if name in group:
                    group[name] = value
            for weight, state in optimizer.state.items():
                if isinstance(state.get("step"), torch.Tensor) and name in optimizer.defaults:
                    state["step"] = state["step"].to(weight.device, torch.float32)

    def wrap_models(self, wrapper: Callable[[Callable], Callable]) -> None:
        for model in self.models:
            self.wrap_model(model, wrapper)

    def wrap_model(self, model: nn.Module, wrapper: Callable[[Callable], Callable]) -> None:
        """Replace what calling the model runs. A saved or copied model is left as it was."""
        call = private.whole_call(model)
        if isinstance(call, Watched):  # a script's samples are counted around it
            call.function = wrapper(call.function)
        else:
            private.replace_call(model, wrapper(call))
