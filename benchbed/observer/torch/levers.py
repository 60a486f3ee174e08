"""torch's levers, in the order in which they are applied.

The driver reads this file too, so torch is imported only inside its functions.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from benchbed.observer.edits import Edit
from benchbed.observer.levers import Lever
from benchbed.observer.ranks import rank_and_ranks

if TYPE_CHECKING:
    from benchbed.observer.torch.site import TorchSite

_NEEDS_GPU = "for a GPU only"
_NO_TRAINER = "it needs a Hugging Face Trainer"
_NO_MODEL = "the step calls no nn.Module"


def _torch() -> Any:
    import torch

    return torch


def _needs_gpu(site: "TorchSite") -> str | None:
    return None if site.on_gpu else _NEEDS_GPU


def _needs_model(site: "TorchSite") -> str | None:
    return None if site.models else _NO_MODEL


# Loading


def _needs_loader(site: "TorchSite") -> str | None:
    return None if site.loaders else "there is no DataLoader with an indexed data set"


def _loader_lever(name: str, option: str, value: Callable[[Any], int], argument: str) -> Lever:
    def edits(site: "TorchSite") -> list[Edit]:
        found = []
        for place, callee, names in site.loader_calls:
            given = (option,) if option in names else ()
            found.append(Edit("arguments", place, callee, ((option, repr(value(site))),), given))
        return found if all(edit.place for edit in found) else []

    return Lever(
        name=name,
        library="torch",
        is_used=lambda site: any(one.get(option, 0) >= value(site) for one in site.loaders),
        why_not=_needs_loader,
        apply=lambda site: site.loader_options.update({option: value(site)}),
        lines=f"loader = torch.utils.data.DataLoader(..., {option}={argument})",
        edits=edits,
        comes_first=True,
        speeds_loading=True,
    )


WORKERS = dataclasses.replace(
    _loader_lever("workers", "num_workers", lambda site: site.workers, "{site.workers}"),
    rivals="workers",
)
MORE_WORKERS = dataclasses.replace(
    _loader_lever(
        "more-workers", "num_workers", lambda site: site.more_workers, "{site.more_workers}"
    ),
    rivals="workers",
)
PERSISTENT_WORKERS = dataclasses.replace(
    _loader_lever("persistent-workers", "persistent_workers", lambda _: True, "True"),
    needs="workers",
    later_harm="persistent workers never hear of a later change to the data set",
)
PINNED_MEMORY = dataclasses.replace(
    _loader_lever("pinned-memory", "pin_memory", lambda _: True, "True"),
    why_not=lambda site: _needs_gpu(site) or _needs_loader(site),
)


# Threads


def _threads_lever(name: str, count: Callable[["TorchSite"], int], argument: str) -> Lever:
    def why_not(site: "TorchSite") -> str | None:
        if site.on_gpu:
            return "for the CPU only"
        if site.has_fixed_threads:
            return "--threads is given"
        return "the same as one-thread here" if name != "one-thread" and count(site) == 1 else None

    return Lever(
        name=name,
        library="torch",
        is_used=lambda site: not why_not(site) and _torch().get_num_threads() == count(site),
        why_not=why_not,
        apply=lambda site: _torch().set_num_threads(count(site)),
        lines=f"torch.set_num_threads({argument})",
        edits=lambda site: [Edit("statement", text=f"torch.set_num_threads({count(site)})")],
        rivals="threads",
    )


ONE_THREAD = _threads_lever("one-thread", lambda _: 1, "1")
HALF_THREADS = _threads_lever("half-threads", lambda site: site.half_of_cpus, "{site.half_of_cpus}")
ALL_THREADS = _threads_lever("all-threads", lambda site: site.cpus, "{site.cpus}")


# Waits for the GPU


def _trainers() -> list[Any]:
    from benchbed.observer.torch.trainers import hugging_face_trainers

    return hugging_face_trainers()


def _has_no_waits(_: "TorchSite") -> bool:
    settings = [
        (one.args.logging_nan_inf_filter, one.accelerator.non_blocking) for one in _trainers()
    ]
    return set(settings) == {(False, True)}


def _remove_waits(_: "TorchSite") -> None:
    from benchbed.observer.torch.private import copy_batches_without_waiting

    for trainer in _trainers():
        trainer.args.logging_nan_inf_filter = False
        copy_batches_without_waiting(trainer.accelerator)


FEWER_WAITS = Lever(
    name="fewer-waits",
    library="torch",
    is_used=_has_no_waits,
    why_not=lambda site: _needs_gpu(site) or (None if _trainers() else _NO_TRAINER),
    apply=_remove_waits,
    removes_waits=True,
    lines="""\
settings = transformers.TrainingArguments(
    ..., logging_nan_inf_filter=False, accelerator_config={{"non_blocking": True}}
)""",
)


# The optimiser


def _optimizer_groups(site: "TorchSite") -> list[dict[str, Any]]:
    return [group for optimizer in site.optimizers for group in optimizer.param_groups]


def _why_not_fused(site: "TorchSite") -> str | None:
    if any("fused" in group for group in _optimizer_groups(site)):
        return None
    return "no optimiser here has a fused form"


def _fuse(site: "TorchSite") -> None:
    site.set_optimizer_option("fused", True)
    for group in _optimizer_groups(site):
        if "fused" in group:
            group["foreach"] = None


def _fused_edits(site: "TorchSite") -> list[Edit]:
    """Under mixed precision, Lightning refuses to clip for an optimiser that was created fused."""
    has_foreach = any(group.get("foreach") for group in _optimizer_groups(site))
    if site.is_under_lightning or has_foreach or not all(at for at, _ in site.optimizer_calls):
        return []
    return [Edit("arguments", at, name, (("fused", "True"),)) for at, name in site.optimizer_calls]


FUSED = Lever(
    name="fused",
    library="torch",
    is_used=lambda site: any(group.get("fused") for group in _optimizer_groups(site)),
    why_not=_why_not_fused,
    apply=_fuse,
    lines="optimizer = torch.optim.{site.optimizer_name}(..., fused=True)",
    edits=_fused_edits,
)


# Convolutions


def _needs_convolution(site: "TorchSite") -> str | None:
    return None if site.layers(_torch().nn.Conv2d) else "the model has no Conv2d"


def _is_channels_last(site: "TorchSite") -> bool:
    return any(not layer.weight.is_contiguous() for layer in site.layers(_torch().nn.Conv2d))


def _to_channels_last(site: "TorchSite") -> None:
    torch = _torch()
    for model in site.models:
        model.to(memory_format=torch.channels_last)
    # The first step has made the optimiser's state, whose layout must be that of the weights.
    for optimizer in site.optimizers:
        for weight, state in optimizer.state.items():
            for name, value in state.items():
                if isinstance(value, torch.Tensor) and value.ndim == 4:
                    state[name] = torch.empty_like(weight).copy_(value)


CHANNELS_LAST = Lever(
    name="channels-last",
    library="torch",
    is_used=_is_channels_last,
    why_not=_needs_convolution,
    apply=_to_channels_last,
    lines="model.to(memory_format=torch.channels_last)",
)
CUDNN_BENCHMARK = Lever(
    name="cudnn-benchmark",
    library="torch",
    is_used=lambda _: _torch().backends.cudnn.benchmark,
    why_not=lambda site: _needs_gpu(site) or _needs_convolution(site),
    apply=lambda _: setattr(_torch().backends.cudnn, "benchmark", True),
    lines="torch.backends.cudnn.benchmark = True",
    edits=lambda _: [Edit("statement", text="torch.backends.cudnn.benchmark = True")],
)


# Compiling


def _compile(site: "TorchSite", **options: Any) -> None:
    torch = _torch()

    def compiled(call: Callable) -> Callable:
        # Given torch's own method, the compiler would skip a model that is an nn.Sequential.
        fast = torch.compile(lambda *given, **named: call(*given, **named), **options)

        def for_training(*given: Any, **named: Any) -> Any:
            """An evaluation would be compiled anew, and sampling text again for each length."""
            return (fast if torch.is_grad_enabled() else call)(*given, **named)

        return fast if site.has_step_function else for_training

    site.wrap_models(compiled)


def _has_compiled_graphs(site: "TorchSite") -> bool:
    return bool({"reduce-overhead", "max-autotune"} & set(site.compile_modes))


def _why_not_compile_graphs(site: "TorchSite") -> str | None:
    if site.compile_modes:
        return 'the code already calls torch.compile. Try mode="reduce-overhead" there'
    if site.backward_passes > 1:
        return "its replays would overwrite the gradients that a step accumulates"
    return _needs_gpu(site) or _needs_model(site)


COMPILE = Lever(
    name="compile",
    library="torch",
    is_used=lambda site: bool(site.compile_modes),
    why_not=_needs_model,
    apply=_compile,
    lines="model = torch.compile(model)",
    rivals="compiling",
    wraps_model=True,
    removes_overhead=True,
    is_slow_to_build=True,
)
COMPILE_GRAPHS = Lever(
    name="compile-graphs",
    library="torch",
    is_used=_has_compiled_graphs,
    why_not=_why_not_compile_graphs,
    apply=functools.partial(_compile, mode="reduce-overhead"),
    lines='model = torch.compile(model, mode="reduce-overhead")',
    rivals="compiling",
    excludes=("graphs",),
    wraps_model=True,
    removes_overhead=True,
    is_slow_to_build=True,
)


# Precision


def _has_low_precision(site: "TorchSite") -> bool:
    return site.has_autocast or any(weight.element_size() == 2 for weight in site.weights())


def _in_bfloat16(site: "TorchSite", call: Callable) -> Callable:
    """The loss is computed outside the model, and gets float32 as it would under autocast."""
    from benchbed.observer.torch import private

    torch = _torch()

    def widen(tensor: Any) -> Any:
        return tensor.float() if tensor.dtype == torch.bfloat16 else tensor

    def mixed(*arguments: Any, **keywords: Any) -> Any:
        with torch.autocast(site.device, torch.bfloat16):
            return private.map_tensors(widen, call(*arguments, **keywords))

    return mixed


def _autocast_edits(site: "TorchSite") -> list[Edit]:
    if not all(place and gives_tensor for place, gives_tensor in site.model_calls):
        return []
    return [Edit("autocast", place, site.device) for place, _ in site.model_calls]


def _why_not_tf32(site: "TorchSite") -> str | None:
    is_low = _has_low_precision(site)
    return _needs_gpu(site) or ("the code already computes in 16 bits" if is_low else None)


TF32 = Lever(
    name="tf32",
    library="torch",
    is_used=lambda _: _torch().backends.cuda.matmul.fp32_precision == "tf32",
    why_not=_why_not_tf32,
    apply=lambda _: setattr(_torch().backends.cuda.matmul, "allow_tf32", True),
    lines="torch.backends.cuda.matmul.allow_tf32 = True",
    edits=lambda _: [Edit("statement", text="torch.backends.cuda.matmul.allow_tf32 = True")],
    rivals="precision",
    precision="tf32",
)
BF16 = Lever(
    name="bf16",
    library="torch",
    is_used=_has_low_precision,
    why_not=_needs_model,
    apply=lambda site: site.wrap_models(functools.partial(_in_bfloat16, site)),
    lines='with torch.autocast("{site.device}", torch.bfloat16):\n    output = model(...).float()',
    edits=_autocast_edits,
    wraps_model=True,
    rivals="precision",
    precision="bfloat16",
)


# CUDA graphs


def _why_not_graphs(site: "TorchSite") -> str | None:
    if _has_compiled_graphs(site):
        return "the compiled model already has graphs of its own"
    if rank_and_ranks()[1] > 1:
        return "a replay would skip the averaging over the ranks"
    return _needs_gpu(site) or _needs_model(site)


def _graph_models(site: "TorchSite") -> None:
    from benchbed.observer.torch.graphed_model import GraphedModel
    from benchbed.observer.torch.graphed_update import graph_updates

    reasons: list[str] = []

    def decline(why: str) -> None:
        reasons.append(why)
        if len(reasons) == len(site.models):
            site.decline("graphs", why)

    for model in site.models:
        site.wrap_model(model, functools.partial(GraphedModel, model, decline=decline))
    for optimizer in site.optimizers:
        graph_updates(optimizer)


GRAPHS = Lever(
    name="graphs",
    library="torch",
    is_used=lambda _: False,
    why_not=_why_not_graphs,
    apply=_graph_models,
    lines='benchbed.apply("graphs")  # before the model is built',
    wraps_model=True,
    removes_overhead=True,
)


def _why_not_graph(site: "TorchSite") -> str | None:
    if not site.has_step_function:
        return "it needs a Step, since a script's step cannot be called by itself"
    if any("initial_lr" in group for group in _optimizer_groups(site)):
        return "a graph would freeze the learning rate's schedule"
    if _has_compiled_graphs(site):
        return "the compiled model already has graphs of its own"
    return None


def _graph_step(site: "TorchSite") -> None:
    from benchbed.observer.torch.step_graph import GraphedStep

    site.set_optimizer_option("capturable", True)
    site.step_wrappers.append(GraphedStep)


CUDA_GRAPH = Lever(
    name="cuda-graph",
    library="torch",
    is_used=lambda _: False,  # a step that replays a graph shows no model and no optimiser at work
    why_not=lambda site: _needs_gpu(site) or _why_not_graph(site) or _needs_model(site),
    apply=_graph_step,
    lines="""\
for group in optimizer.param_groups:  # before the first step
    group["capturable"] = True
fixed = [tensor.to("cuda", copy=True) for tensor in batch]  # any full batch
stream = torch.cuda.Stream()
stream.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(stream):
    for _ in range(3):  # a warm-up, which also trains on that batch
        step(fixed)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph, stream=stream):
    loss = step(fixed)

def graphed_step(batch):  # in place of step, for full batches
    for target, tensor in zip(fixed, batch):
        target.copy_(tensor, non_blocking=True)
    graph.replay()
    return loss""",
    excludes=("compile", "compile-graphs", "graphs"),
    removes_overhead=True,
)
