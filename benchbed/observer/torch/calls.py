"""The events of calls of whole models, and which backward pass reaches each call.

A global hook finds the models. It would slow every layer and be traced by `torch.compile`, so it is
off while a model runs, and for good after the first steps.
"""

import functools
import inspect
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from benchbed.observer.events import Event, Source, shielded, subscribe
from benchbed.observer.patches import Patches
from benchbed.observer.seen import Call, Input
from benchbed.observer.torch import private
from benchbed.observer.torch.events import Compilation, backward, compilations

_MEMBERS_READ = 8  # of a list, or of a model's outputs
_PADDING_MASKS = ("src_key_padding_mask", "key_padding_mask", "padding_mask")
_BATCH_FIRST_LAYERS = (nn.RNNCellBase, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SEQUENCE_LAYERS = (nn.RNNBase, nn.MultiheadAttention)


class _ModelCalls(Source):
    def __init__(self) -> None:
        super().__init__()
        self.entered = Event(self)  # with the module, before it runs
        self.trained = Event(self)  # with the Call, if gradients are on
        self.given = Event(self)  # just before that, with the module and all its arguments
        self.evaluated = Event(self)  # if they are off, with a function that gives the Call
        self._models: weakref.WeakSet[Watched] = weakref.WeakSet()
        self._is_searching = False
        self._eager_users = 0
        self._stance = ExitStack()
        self._has_compiled = False
        self._counted: int | None = None
        self._search: Any = None
        self._is_in_model = False
        self._current: Call | None = None
        # Set it where each backward pass follows one call. That spares a hook in the graph.
        self.trains_last_call = False
        self._last: Call | None = None

    def install(self, patches: Patches) -> None:
        warnings.filterwarnings("ignore", ".*global hooks")
        patches.on_undo(functools.partial(_remove_warning_filter, warnings.filters[0]))
        handlers: dict[Event, Callable] = {
            backward.began: self._note_backward,
            compilations.made: self._watch_compiled,
        }
        patches.on_undo(subscribe(handlers).close)
        patches.on_undo(lambda: self.watch_only(None))
        self.search_again()

    def search_again(self) -> None:
        self._is_searching = True
        self.trains_last_call = False
        self.resume_search()

    def watch_only(self, model: int | None) -> None:
        self._is_searching = False
        self._counted = model
        self.pause_search()
        for watched in list(self._models):
            if id(watched) != model:
                watched.remove()
                self._models.remove(watched)

    @contextmanager
    def without_compiler(self) -> Iterator[None]:
        """Compiled code runs eagerly inside it. So the models that it calls can be found, and the
        hooks do not make it compile again."""
        # Its users may leave in any order.
        if not self._eager_users:
            self._stance.enter_context(torch.compiler.set_stance("force_eager"))
        self._eager_users += 1
        try:
            yield
        finally:
            self._eager_users -= 1
            if not self._eager_users:
                self._stance.close()

    def pause_search(self) -> None:
        if self._search:
            self._search.remove()
            self._search = None

    def resume_search(self) -> None:
        if self._is_searching and not (self._search or self._is_in_model):
            self._search = register_module_forward_pre_hook(
                functools.partial(shielded, self._find_model)
            )

    def _note_backward(self, _: Any) -> None:
        call = self._current or self._last  # the first is a compiled training step
        self._last = None
        if call and call.backward_pass is None:
            call.backward_pass = backward.count

    def _find_model(self, module: nn.Module, _: Any) -> None:
        """The first call of a model has already begun, so it is published when it ends."""
        if self._is_in_model or backward.is_running or next(module.parameters(), None) is None:
            return
        watched = Watched(private.whole_call(module), module)
        private.replace_call(module, watched)
        self._models.add(watched)
        self._is_in_model = True
        self.pause_search()
        self.entered.publish(module)

        def finish(_: nn.Module, arguments: tuple, *others: Any) -> None:
            handle.remove()
            self._is_in_model = False
            self.resume_search()
            if len(others) == 2:  # torch omits the keywords after an exception
                keywords, output = others
                shielded(_await_backward, self._publish(watched, arguments, keywords), output)

        handle = module.register_forward_hook(finish, with_kwargs=True, always_call=True)

    def _watch_compiled(self, compilation: Compilation) -> None:
        """No hook fires inside a compiled function, so the function is watched as a model."""
        self._has_compiled = True
        compiled = compilation.compiled
        if not inspect.isfunction(compiled):
            return
        owner = getattr(compilation.original, "__self__", None)
        watched = Watched(compiled, owner if isinstance(owner, nn.Module) else None)

        @functools.wraps(compiled)
        def function(*arguments: Any, **keywords: Any) -> Any:
            if torch.compiler.is_compiling() or self._eager_users:
                return compiled(*arguments, **keywords)
            return watched(*arguments, **keywords)

        compilation.compiled = function

    def run(self, watched: "Watched", arguments: tuple, keywords: dict) -> Any:
        is_wanted = self._is_searching or id(watched) == self._counted
        if self._is_in_model or backward.is_running or not is_wanted:
            return watched.function(*arguments, **keywords)
        if self.entered.handlers and watched.module is not None:
            self.entered.publish(watched.module)
        call = self._publish(watched, arguments, keywords)

        self._is_in_model = True
        self._current = call
        try:
            if self._is_searching:
                output = self._run_closely(watched, call, arguments, keywords)
            else:
                output = watched.function(*arguments, **keywords)
        finally:
            self._is_in_model = False
            self._current = None
            if self._is_searching:
                self.resume_search()
        if self.trains_last_call:
            self._last = call or self._last
        else:
            shielded(_await_backward, call, output)
        return output

    def _publish(self, watched: "Watched", arguments: tuple, keywords: dict) -> Call | None:
        if not torch.is_grad_enabled():
            self.evaluated.publish(lambda: watched.describe(arguments, keywords))
            return None
        if self.given.handlers:
            self.given.publish(watched.module, [*arguments, keywords])
        if call := shielded(watched.describe, arguments, keywords):
            self.trained.publish(call)
        return call

    def _run_closely(
        self, watched: "Watched", call: Call | None, arguments: tuple, keywords: dict
    ) -> Any:
        self.pause_search()
        module = watched.module
        with ExitStack() as stack:
            if call and module is not None:
                call.weights_version = private.weights_version(module)
                for layer in () if self._has_compiled else module.modules():
                    if isinstance(layer, _SEQUENCE_LAYERS + _BATCH_FIRST_LAYERS):
                        hook = functools.partial(_note_batch_size, call)
                        stack.enter_context(layer.register_forward_pre_hook(hook))
            return watched.function(*arguments, **keywords)


model_calls = _ModelCalls()


@contextmanager
def collected_calls(with_evaluation: bool) -> Iterator[list[Call]]:
    """The calls that are made inside it. Without gradients, a call is evaluation or a teacher's."""
    calls: list[Call] = []
    handlers: dict[Event, Callable] = {model_calls.trained: calls.append}
    if with_evaluation:
        handlers[model_calls.evaluated] = lambda describe: calls.append(describe())
    with model_calls.without_compiler(), subscribe(handlers):
        yield calls


def _remove_warning_filter(entry: Any) -> None:
    with suppress(ValueError):  # the user's code may have reset the filters
        warnings.filters.remove(entry)  # type: ignore[attr-defined]


def _await_backward(call: Call | None, output: Any) -> None:
    """Evaluation may leave gradients on. Only a backward pass shows that a call trains."""
    if call is None:
        return

    def reached(_: Any) -> None:
        if call.backward_pass is None:
            call.backward_pass = backward.count

    for _, tensor in tensors_in("", output):
        if node := tensor.grad_fn:
            node.register_prehook(reached)


class Watched:
    """Stands in for the call of a module, or for a compiled function."""

    def __init__(self, function: Callable, module: nn.Module | None) -> None:
        self.function = function
        self.module = module
        self._has_embedding = self._has_padding_token = False
        self._last_inputs: tuple[Any, dict[str, Input]] = None, {}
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
        return model_calls.run(self, arguments, keywords)

    def __reduce__(self) -> tuple:
        return type(None), ()  # a saved or copied model is not watched

    def remove(self) -> None:
        if private.whole_call(self.module) is self:  # `Module.compile` may have replaced it
            private.restore_call(self.module, self.function)

    def describe(self, arguments: tuple, keywords: dict) -> Call:
        call = Call(id(self), {}, self._has_embedding, self._has_padding_token)
        if len(arguments) == 1 and not keywords and type(lone := arguments[0]) is Tensor:
            # The usual call. Between a step's large operators, each line of Python is slow.
            form = not lone.is_nested and (lone.shape, lone.dtype, lone.grad_fn is None)
            if form == self._last_inputs[0]:
                call.inputs = self._last_inputs[1]
                return call
            self._last_inputs = form, call.inputs
        names = itertools.chain(self._names, itertools.count(len(self._names)))
        for argument, value in [*zip(names, arguments, strict=False), *keywords.items()]:
            if type(value) is list:  # such as images of different sizes
                call.inputs[f"len({argument})"] = Input((len(value),), False, False)
            for name, tensor in tensors_in(str(argument), value):
                if tensor.is_nested:
                    continue
                is_integer = tensor.dtype in (torch.int64, torch.int32)
                call.inputs[name] = Input(tensor.shape, is_integer, tensor.grad_fn is not None)
                if name == "attention_mask" or name in _PADDING_MASKS:
                    call.mask = tensor
                    call.mask_marks_padding = name in _PADDING_MASKS
        return call


def tensors_in(name: str, value: Any, depth: int = 2) -> list[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        return [(name, value)]
    found = []
    if depth and isinstance(value, list | tuple):
        for index, member in enumerate(value[:_MEMBERS_READ]):
            found += tensors_in(f"{name}[{index}]", member, depth - 1)
    elif depth and isinstance(value, Mapping):
        for key, member in value.items():
            found += tensors_in(str(key), member, depth - 1)
    elif depth == 2 and hasattr(value, "__dict__"):  # such as a dataclass or a distribution
        found += tensors_in(name, vars(value), 1)
    return found


def _note_batch_size(call: Call, layer: nn.Module, arguments: tuple) -> None:
    if call.inner_batch_size or not (arguments and isinstance(arguments[0], Tensor)):
        return
    shape = arguments[0].shape
    if isinstance(layer, _BATCH_FIRST_LAYERS):
        call.inner_batch_size = shape[0]
    elif len(shape) == 3:
        call.inner_batch_size = shape[0 if layer.batch_first else 1]
