"""Finds a torch program's models, optimisers and loaders, for the levers."""

import functools
import inspect
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import DataLoader, IterableDataset

from benchbed.backends.site import Site
from benchbed.backends.torch import private, watching
from benchbed.backends.torch.calls import Watched
from benchbed.backends.torch.patching import wrap
from benchbed.spec import Case

_LEAST_WORKERS, _MOST_WORKERS = 2, 8


class TorchSite(Site):
    library = "torch"

    def __init__(self, case: Case, has_fixed_threads: bool) -> None:
        super().__init__(case, has_fixed_threads)
        self.device = "cuda" if self.on_gpu else "cpu"
        self.workers = min(max(self.cpus, _LEAST_WORKERS), _MOST_WORKERS)
        self.models: list[nn.Module] = []  # those that the first step called and trains
        self.has_autocast = False
        self.compile_modes: list[str | None] = []
        self.loader_options: dict[str, Any] = {}  # for each loader that is yet to be made
        self.loaders: list[dict[str, Any]] = []  # the arguments of each so far
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._watching = ExitStack()
        self._loader_signature = inspect.signature(DataLoader.__init__)
        wrap(DataLoader, "__init__", self._create_loader)
        wrap(torch.optim.Optimizer, "__init__", self._create_optimizer)
        self._watch_compile()

    def _create_loader(self, original: Callable, *arguments: Any, **keywords: Any) -> None:
        given = self._loader_signature.bind(*arguments, **keywords).arguments
        # Each worker would give all of an iterable data set's rows.
        if not isinstance(given["dataset"], IterableDataset):
            given |= self.loader_options
            if not given.get("num_workers") and "persistent_workers" in self.loader_options:
                given["persistent_workers"] = False
            self.loaders.append({k: v for k, v in given.items() if isinstance(v, int)})
        original(given.pop("self"), **given)

    def _create_optimizer(
        self, original: Callable, optimizer: Any, *given: Any, **named: Any
    ) -> None:
        original(optimizer, *given, **named)
        self._optimizers.add(optimizer)

    def _watch_compile(self) -> None:
        original = torch.compile

        @functools.wraps(original)
        def compile_and_note(*arguments: Any, **options: Any) -> Any:
            self.compile_modes.append(options.get("mode"))
            return original(*arguments, **options)

        torch.compile = compile_and_note

    def begin_first_step(self) -> None:
        self._called = self._watching.enter_context(watching.model_calls(True, is_compiled=True))
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._watching.enter_context(register_module_forward_pre_hook(self._note_call))

    def _note_call(self, module: nn.Module, _: Any) -> None:
        self._modules[id(module)] = module
        self.has_autocast |= torch.is_grad_enabled() and torch.is_autocast_enabled(self.device)

    def end_first_step(self) -> None:
        filters = list(warnings.filters)  # a script has set its own since the watching began
        self._watching.close()
        warnings.filters = filters
        called = [self._modules.get(key) for key in dict.fromkeys(c.model for c in self._called)]
        self._called.clear()
        self.models = [
            model
            for model in called
            if model is not None and any(weight.requires_grad for weight in model.parameters())
        ]
        if "transformers.trainer" in sys.modules:
            self.loop = "trainer"
        elif {"lightning.pytorch.loops", "pytorch_lightning.loops"} & sys.modules.keys():
            self.loop = "lightning"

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
        """Replace what calling each model runs. A saved or copied model is left as it was."""
        for model in self.models:
            call = private.whole_call(model)
            if isinstance(call, Watched):  # a script's samples are counted around it
                call.function = wrapper(call.function)
            else:
                private.replace_call(model, wrapper(call))
