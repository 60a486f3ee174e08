"""The observer's uses of torch's private API. A test fails when one of them goes."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

COMPILER = "torch._dynamo"


def compiler_entry() -> tuple[Any, str]:
    """The function that every way of compiling goes through, once `COMPILER` is imported."""
    return sys.modules[COMPILER], "optimize"


def loader_internals() -> tuple[type, str, str]:
    """The base of DataLoader's iterators, its method that starts a pass, and the one that draws a
    batch's indices."""
    return torch.utils.data.dataloader._BaseDataLoaderIter, "_reset", "_next_index"


def whole_call(module: torch.nn.Module) -> Callable:
    """What calling the module runs, its hooks included."""
    return vars(module).get("_compiled_call_impl") or module._call_impl


def replace_call(module: torch.nn.Module, function: Callable) -> None:
    """As `Module.compile` does. Unlike a hook, this is left out when the module is saved."""
    vars(module)["_compiled_call_impl"] = function


def restore_call(module: torch.nn.Module, function: Callable) -> None:
    replace_call(module, function)
    if function == module._call_impl:
        del vars(module)["_compiled_call_impl"]


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    return module._modules.get("_orig_mod", module)


def weights_version(module: torch.nn.Module) -> int:
    """It rises whenever a trainable weight is changed in place."""
    return sum(weight._version for weight in module.parameters() if weight.requires_grad)


def read_graph(loss: Tensor) -> tuple[list[Tensor], set[str]]:
    """The tensors that get gradients from this loss, and the types that its graph computes in."""
    leaves, dtypes = [], set[torch.dtype]()
    pending, seen = [loss.grad_fn], {None, loss.grad_fn}
    while pending:
        node = pending.pop()
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        elif node.name() == "CompiledFunctionBackward":
            dtypes.update(tensor.dtype for tensor in node.saved_tensors)
        else:
            dtypes.update(gradient.dtype for gradient in getattr(node, "_input_metadata", ()))
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
    return leaves, {str(one).removeprefix("torch.") for one in dtypes if one.is_floating_point}


def saved_tensors(results: list[Tensor]) -> Iterator[Any]:
    """What their graphs keep for a backward pass. It is left packed, so that no hook runs."""
    pending = list({result.grad_fn for result in results} - {None})
    seen = {None, *pending}
    while pending:
        node = pending.pop()
        for name in [name for name in dir(node) if name.startswith("_raw_saved_")]:
            with suppress(RuntimeError):  # a backward pass has freed them
                saved = getattr(node, name)
                yield from (one.data for one in (saved if type(saved) is tuple else [saved]) if one)
        earlier = {one for one, _ in node.next_functions} - seen
        seen |= earlier
        pending += earlier


def native_functions() -> Any:
    """The namespace through which torch's layers reach its dropout and recurrent operators."""
    return torch._VF


def batch_fetcher() -> type:
    """Its `fetch` makes one batch of a DataLoader from its indices, in whichever process."""
    return torch.utils.data._utils.fetch._MapDatasetFetcher


def steady_compiler() -> None:
    """Compiled code draws the numbers that eager code does, and is traced anew, since a cached
    graph would not notice that operators were replaced."""
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    inductor_config.fallback_random = True
    autograd_config.enable_autograd_cache = False


def overflow_flags(scaler: Any, optimizer: Any) -> list[Tensor]:
    """After a scaler's step: tensors that are not zero if it skipped the update."""
    return list(scaler._found_inf_per_device(optimizer).values())


def depends_on_mode(module: torch.nn.Module) -> bool:
    """Whether it is a dropout or batch norm layer that `eval()` switches off."""
    if isinstance(module, torch.nn.modules.dropout._DropoutNd):
        return module.p > 0
    return is_batch_norm(module) and bool(module.track_running_stats)


def is_batch_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def flatten(value: Any) -> tuple[list[Any], Any]:
    """The leaves of nested containers, and a structure whose `unflatten` puts them back."""
    return _pytree.tree_flatten(value)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, value)


def take_guard_failures() -> list[tuple[CodeType, str]]:
    """Each function that `torch.compile` has compiled again, with the condition that had failed."""
    utilities = sys.modules.get("torch._dynamo.utils")
    if not (utilities and utilities.guard_failures):
        return []
    found = [(code, str(one)) for code, all_ in utilities.guard_failures.items() for one in all_]
    utilities.guard_failures.clear()
    return found


def buffer_broadcast() -> tuple[Any, str]:
    """The function in which DDP copies the first rank's buffers, before a forward pass."""
    return torch.distributed, "_broadcast_coalesced"


def after_gradients(function: Callable[[], None]) -> None:
    """Call it during a backward pass. The function runs once every gradient is computed."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def hook_tables(module: torch.nn.Module) -> list[dict]:
    forward = module._forward_pre_hooks, module._forward_hooks
    extras = module._forward_pre_hooks_with_kwargs, module._forward_hooks_with_kwargs
    backward = module._backward_pre_hooks, module._backward_hooks
    return [*forward, *extras, module._forward_hooks_always_called, *backward]


def copy_batches_without_waiting(accelerator: Any) -> None:
    """Accelerate's setting reaches only the loaders that it prepares later."""
    accelerator.dataloader_config.non_blocking = True
    for loader in accelerator._dataloaders:
        loader._non_blocking = True


def is_last_hook(handle: Any) -> bool:
    return next(reversed(handle.hooks_dict_ref()), handle.id) == handle.id


def is_traced_or_counted() -> bool:
    """Whether something must see each operator, as a capture, a compiler or a counter does."""
    is_capturing = torch.cuda.is_current_stream_capturing()
    return (
        is_capturing or torch.compiler.is_compiling() or bool(torch._C._len_torch_dispatch_stack())
    )


@contextmanager
def fresh_leaves(model: torch.nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Gives the model other parameters with the same memory. A loss that the script still holds
    ties the usual ones to the default stream, which breaks a capture."""
    fresh = {one: torch.nn.Parameter(one.data, one.requires_grad) for one in model.parameters()}
    tables = [(layer._parameters, dict(layer._parameters)) for layer in model.modules()]
    for table, own in tables:
        table.update({name: fresh[one] for name, one in own.items() if one is not None})
    try:
        yield fresh
    finally:
        for table, own in tables:
            table.update(own)


def set_sync_mode(mode: int | str) -> None:
    with warnings.catch_warnings(action="ignore"):  # it calls itself a prototype
        torch.cuda.set_sync_debug_mode(mode)


def references(tensors: list[Tensor]) -> list[int]:
    """How many tensors share the memory of each."""
    return [torch._C._storage_Use_Count(one.untyped_storage()._cdata) for one in tensors]


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def copies(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_mul(tensors, 1))


def wrapped_tensors(tensor: Any) -> list[Any] | None:
    """What a subclass keeps its values in, as a shard or a quantised weight does. None for a tensor
    that holds them itself."""
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return None
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
    return [getattr(tensor, name) for name in names]


def has_storage(tensor: Any) -> bool:
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def watching_operators(note: Callable[[Any, tuple, Any], None]) -> Any:
    """A context in which `note` is given each operator, its arguments and its result."""

    class Watcher(torch.utils._python_dispatch.TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(
            self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
        ) -> Any:
            result = operator(*arguments, **(keywords or {}))
            note(operator, (*arguments, *(keywords or {}).values()), result)
            return result

    return Watcher()


def record_allocations(is_on: bool) -> None:
    """Start or stop the history of the GPUs' allocator."""
    torch.cuda.memory._record_memory_history(
        "all" if is_on else None, context="alloc", stacks="python", clear_history=True
    )


def allocator_snapshot() -> dict[str, Any]:
    return torch.cuda.memory._snapshot()
