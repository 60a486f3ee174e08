"""Follows the storage of each tensor on the CPU, where torch's allocator keeps no history."""

import gc
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer

from benchbed.observer import holdings
from benchbed.observer.events import Event, subscribe
from benchbed.observer.holdings import Holding, Ledger
from benchbed.observer.places import users_line
from benchbed.observer.torch import events, models, private
from benchbed.observer.torch.calls import model_calls
from benchbed.observer.torch.loaders import loading


@contextmanager
def traced_tensors() -> Iterator["PeakTrace"]:
    with ExitStack() as stack:
        stack.enter_context(model_calls.without_compiler())
        yield PeakTrace(stack)


class PeakTrace:
    def __init__(self, stack: ExitStack) -> None:
        self.step = 0  # the caller counts
        self._ledger = Ledger()
        self._alive: dict[int, Holding] = {}  # by the id of the storage
        self._recent: list[tuple[int, Holding]] = []  # that a backward pass may need
        self._calls: list[nn.Module] = []
        self._calling_line: str | None = None  # of the outermost call
        self._names: dict[int, str] = {}
        self._is_updating = self._is_loading = False

        # By the type alone, since `isinstance` wakes lazy objects up.
        objects = gc.get_objects()
        tensors = [one for one in objects if issubclass(type(one), Tensor)]
        self._weights = [one for one in tensors if isinstance(one, nn.Parameter)]
        self._optimizers = [one for one in objects if issubclass(type(one), Optimizer)]
        self._weights += [one for each in self._optimizers for one in models.parameters_of(each)]
        for tensor in tensors:
            self._add(tensor, holdings.ACTIVATIONS if _is_derived(tensor) else holdings.DATA)
        self._name_modules()
        self._label(self._weights, holdings.WEIGHTS)
        self._label_state()

        handlers: dict[Event, Callable] = {
            events.backward.began: self._label_activations,
            events.backward.ended: self._label_state,
            events.updates.began: lambda _: setattr(self, "_is_updating", True),
            events.updates.ended: self._end_update,
            loading.wait_began: lambda: setattr(self, "_is_loading", True),
            loading.wait_ended: lambda _: setattr(self, "_is_loading", False),
        }
        stack.enter_context(subscribe(handlers))
        stack.callback(register_module_forward_pre_hook(self._enter).remove)
        stack.callback(register_module_forward_hook(self._leave, always_call=True).remove)
        stack.enter_context(private.watching_operators(self._note_operator))

    def peak(self) -> dict[str, Any]:
        return self._ledger.peak()

    def _name_modules(self) -> None:
        for model in map(models.unwrapped, models.owners(self._weights)):
            for path, module in model.named_modules():
                # The members of a list are added up, unless they are the layers themselves.
                name = re.sub(r"(^|\.)\d+(?=\.)", r"\1*", path) or type(model).__name__
                self._names[id(module)] = name
                self._label(module.buffers(recurse=False), holdings.BUFFERS, name)
                self._label(module.parameters(recurse=False), holdings.WEIGHTS, name)

    def _add(self, tensor: Any, role: str, *origin: Any) -> tuple[int, Holding] | None:
        """Gives its key and its holding, if its storage is new."""
        if (storage := _storage_of(tensor)) is None or id(storage) in self._alive:
            return None
        holding = self._alive[id(storage)] = Holding(storage.nbytes(), role, *origin)
        self._ledger.add(holding)
        weakref.finalize(storage, self._free, id(storage)).atexit = False
        return id(storage), holding

    def _free(self, key: int) -> None:
        self._ledger.free(self._alive.pop(key))

    def _label(self, tensors: Iterable[Any], role: str, module: str = "") -> None:
        for tensor in tensors:
            self._add(tensor, role)
            if holding := self._holding_of(tensor):
                holding.role, holding.module = role, module or holding.module

    def _holding_of(self, tensor: Any) -> Holding | None:
        return self._alive.get(id(_storage_of(tensor)))

    def _label_state(self) -> None:
        for weight in self._weights:
            module = holding.module if (holding := self._holding_of(weight)) else ""
            self._label([weight.grad] if weight.is_leaf else [], holdings.GRADIENTS, module)
            for optimizer in self._optimizers:
                state = private.flatten(optimizer.state.get(weight, {}))[0]
                self._label(state, holdings.OPTIMIZER, module)

    def _end_update(self, _: Optimizer) -> None:
        self._is_updating = False
        self._label_state()

    def _label_activations(self, _: object = None) -> None:
        for key, holding in self._recent:
            if self._alive.get(key) is holding and holding.role == holdings.TEMPORARIES:
                holding.role = holdings.ACTIVATIONS
        self._recent = []

    def _enter(self, module: nn.Module, _: Any) -> None:
        if not self._calls:
            self._calling_line = users_line()
        self._calls.append(module)

    def _leave(self, *_: Any) -> None:
        del self._calls[-1:]
        if not self._calls:
            self._label_activations()

    def _phase(self) -> str:
        if events.backward.is_running:
            return "backward"
        if self._is_loading:
            return "loading"
        if self._calls:
            return (
                "forward" if self._calls[0].training and torch.is_grad_enabled() else "evaluation"
            )
        return "optimiser" if self._is_updating else "everything else"

    def _line(self) -> str:
        """A model's own line does not tell training from evaluation."""
        line = users_line() or ""
        is_inner = self._calls and self._calling_line not in (line, None)
        return f"{line}, called from {self._calling_line}" if is_inner else line

    def _note_operator(self, inputs: list[Any], outputs: list[Any]) -> None:
        phase = self._phase()
        has_gradients = torch.is_grad_enabled() and phase != "backward"
        is_derived = has_gradients and any(getattr(one, "requires_grad", False) for one in inputs)
        is_data = phase == "loading" or (has_gradients and not is_derived and not self._calls)
        for tensor in inputs:  # such as a batch that came from NumPy or from another process
            self._add(tensor, holdings.DATA)
        module = self._names.get(id(self._calls[-1]), "") if self._calls else ""
        for tensor in outputs:
            role = holdings.DATA if is_data else holdings.TEMPORARIES
            if new := self._add(tensor, role, phase, self.step, module):
                new[1].line = self._line()
                self._recent += [new] * has_gradients


def _storage_of(tensor: Any) -> Any:
    """torch keeps one Python object for a storage for as long as that lives."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage() if is_plain and private.has_host_storage(tensor) else None


def _is_derived(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.grad_fn is not None
