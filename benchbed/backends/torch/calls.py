"""Watches a script's calls of whole models, and notes which of them a backward pass reaches.

A global hook finds the models. It would slow every layer and be traced by `torch.compile`, so it is
off while a model runs, and for good after the first steps.
"""

import functools
import inspect
import itertools
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from benchbed.backends.hooks import Call, Input, Listener
from benchbed.backends.torch import private

_MEMBERS_READ = 8  # of a list, or of a model's outputs
_PADDING_MASKS = ("src_key_padding_mask", "key_padding_mask", "padding_mask")
_BATCH_FIRST_LAYERS = (nn.RNNCellBase, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SEQUENCE_LAYERS = (nn.RNNBase, nn.MultiheadAttention)


class CallWatcher:
    def __init__(self, listener: Listener, on_evaluation: Callable[[], None]) -> None:
        self._listener, self._on_evaluation = listener, on_evaluation
        self.is_in_backward = False
        self.is_repeating = False  # the calls repeat a batch that is already counted
        self.backward_passes = 0
        self._models: weakref.WeakSet[Watched] = weakref.WeakSet()
        self._is_searching, self._has_compiled = True, False
        self._counted: int | None = None
        self._search: Any = None
        self._depth = 0
        self._current: Call | None = None
        warnings.filterwarnings("ignore", ".*global hooks")
        self._watch_compile()
        self.resume_search()

    def watch_only(self, model: int | None) -> None:
        self._is_searching, self._counted = False, model
        self.pause_search()
        for watched in list(self._models):
            if id(watched) != model:
                watched.remove()

    def begin_backward(self) -> None:
        self.is_in_backward = True
        self.backward_passes += 1
        if self._current and self._current.backward_pass is None:  # a compiled training step
            self._current.backward_pass = self.backward_passes

    def pause_search(self) -> None:
        if self._search:
            self._search.remove()
            self._search = None

    def resume_search(self) -> None:
        if self._is_searching and not (self._search or self._depth):
            self._search = register_module_forward_pre_hook(self._find_model)

    def _find_model(self, module: nn.Module, _: Any) -> None:
        """The first call of a model has already begun, so it is not recorded."""
        if self._depth or self.is_in_backward or next(module.parameters(), None) is None:
            return
        watched = Watched(self, private.whole_call(module), module)
        private.replace_call(module, watched)
        self._models.add(watched)
        self._depth += 1
        self.pause_search()

        def finish(*_: Any) -> None:
            handle.remove()
            self._depth -= 1
            self.resume_search()

        handle = module.register_forward_hook(finish, always_call=True)

    def _watch_compile(self) -> None:
        """No hook fires inside a compiled function, so the function is watched as a model."""
        original = torch.compile

        @functools.wraps(original)
        def compile_and_watch(model: Any = None, **options: Any) -> Any:
            if model is None:
                return functools.partial(compile_and_watch, **options)
            self._has_compiled = True
            compiled = original(model, **options)
            if not inspect.isfunction(compiled):
                return compiled
            owner = getattr(model, "__self__", None)
            watched = Watched(self, compiled, owner if isinstance(owner, nn.Module) else None)

            @functools.wraps(compiled)
            def function(*arguments: Any, **keywords: Any) -> Any:
                if torch.compiler.is_compiling():
                    return compiled(*arguments, **keywords)
                return watched(*arguments, **keywords)

            return function

        torch.compile = compile_and_watch

    def run(self, watched: "Watched", arguments: tuple, keywords: dict) -> Any:
        is_wanted = self._is_searching or id(watched) == self._counted
        if self._depth or self.is_in_backward or not is_wanted:
            return watched.function(*arguments, **keywords)
        call = None
        if not torch.is_grad_enabled():
            self._on_evaluation()
        elif not self.is_repeating:
            call = watched.describe(arguments, keywords)
            self._listener.step.calls.append(call)

        self._depth, self._current = 1, call
        try:
            if self._is_searching:
                output = self._run_closely(watched, call, arguments, keywords)
            else:
                output = watched.function(*arguments, **keywords)
        finally:
            self._depth, self._current = 0, None
            self.resume_search()
        if call:
            self._await_backward(call, output)
        return output

    def _run_closely(
        self, watched: "Watched", call: Call | None, arguments: tuple, keywords: dict
    ) -> Any:
        self.pause_search()
        module = watched.module
        with ExitStack() as stack:
            if call and module is not None:
                updates = len(self._listener.step.updates)
                call.weights_version = updates, private.weights_version(module)
                for layer in () if self._has_compiled else module.modules():
                    if isinstance(layer, _SEQUENCE_LAYERS + _BATCH_FIRST_LAYERS):
                        hook = functools.partial(_note_batch_size, call)
                        stack.enter_context(layer.register_forward_pre_hook(hook))
            return watched.function(*arguments, **keywords)

    def _await_backward(self, call: Call, output: Any) -> None:
        """Evaluation may leave gradients on. Only a backward pass shows that a call trains."""

        def reached(_: Any) -> None:
            if call.backward_pass is None:
                call.backward_pass = self.backward_passes

        for _, tensor in _tensors_in("", output):
            if node := tensor.grad_fn:
                node.register_prehook(reached)


class Watched:
    """Stands in for the call of a module, or for a compiled function."""

    def __init__(self, watcher: CallWatcher, function: Callable, module: nn.Module | None) -> None:
        self._watcher, self.function, self.module = watcher, function, module
        self._has_embedding = self._has_padding_token = False
        source = function
        if module is not None:
            embeddings = [one for one in module.modules() if isinstance(one, nn.Embedding)]
            self._has_embedding = bool(embeddings)
            self._has_padding_token = any(one.padding_idx is not None for one in embeddings)
            source = private.uncompiled(module).forward
        try:
            self._names = list(inspect.signature(source).parameters)
        except (TypeError, ValueError):
            self._names = []

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.function(*arguments, **keywords)
        return self._watcher.run(self, arguments, keywords)

    def __reduce__(self) -> tuple:
        return type(None), ()  # a saved or copied model is not watched

    def remove(self) -> None:
        private.restore_call(self.module, self.function)

    def describe(self, arguments: tuple, keywords: dict) -> Call:
        call = Call(id(self), {}, self._has_embedding, self._has_padding_token)
        names = itertools.chain(self._names, itertools.count(len(self._names)))
        for argument, value in [*zip(names, arguments, strict=False), *keywords.items()]:
            if type(value) is list:  # such as images of different sizes
                call.inputs[f"len({argument})"] = Input((len(value),), False, False)
            for name, tensor in _tensors_in(str(argument), value):
                if tensor.is_nested:
                    continue
                is_integer = tensor.dtype in (torch.int64, torch.int32)
                call.inputs[name] = Input(tensor.shape, is_integer, tensor.grad_fn is not None)
                if name == "attention_mask" or name in _PADDING_MASKS:
                    call.mask, call.mask_marks_padding = tensor, name in _PADDING_MASKS
        return call


def _tensors_in(name: str, value: Any, depth: int = 2) -> list[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        return [(name, value)]
    found = []
    if depth and isinstance(value, list | tuple):
        for index, member in enumerate(value[:_MEMBERS_READ]):
            found += _tensors_in(f"{name}[{index}]", member, depth - 1)
    elif depth and isinstance(value, Mapping):
        for key, member in value.items():
            found += _tensors_in(str(key), member, depth - 1)
    elif depth == 2 and hasattr(value, "__dict__"):  # such as a dataclass or a distribution
        found += _tensors_in(name, vars(value), 1)
    return found


def _note_batch_size(call: Call, layer: nn.Module, arguments: tuple) -> None:
    if call.inner_batch_size or not (arguments and isinstance(arguments[0], Tensor)):
        return
    shape = arguments[0].shape
    if isinstance(layer, _BATCH_FIRST_LAYERS):
        call.inner_batch_size = shape[0]
    elif len(shape) == 3:
        call.inner_batch_size = shape[0 if layer.batch_first else 1]
