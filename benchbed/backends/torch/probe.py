"""Reads and replaces a torch run's gradients on their way to the optimiser."""

import gc
import os
import weakref
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils.data import DistributedSampler

from benchbed.backends.probe import Probe
from benchbed.backends.torch.schedules import Schedulers, mean_learning_rate
from benchbed.observer.events import subscribe
from benchbed.observer.ranks import rank_and_ranks
from benchbed.observer.torch import events, private, randomness
from benchbed.observer.torch.calls import model_calls, tensors_in
from benchbed.observer.torch.loaders import loading
from benchbed.observer.torch.models import layers_in, parameters_of
from benchbed.probes import handoff
from benchbed.spec.training import ROUNDING, Replay, Settings

_SETTINGS = (
    *("lr", "weight_decay", "eps", "betas", "momentum", "dampening", "alpha"),
    *("nesterov", "amsgrad", "maximize"),
)
_GRAPHS_READ = 8
# A gradient scaler starts so high that it skips its first updates, which another version takes.
_HIGHEST_FIRST_SCALE = 1024.0


class TorchProbe(Probe):
    def __init__(self, replay: Replay, seed: int) -> None:
        super().__init__(replay, seed)
        self._losses: list[Tensor] = []
        self._learning_rate: float | None = None
        self._captured_rate: float | None = None  # in a CUDA graph, which keeps it for good
        self._updated: set[int] = set()  # optimisers, in this step
        self._withheld: list[tuple[Tensor, Tensor]] = []
        self._loss_scale = 1.0
        self._dtypes = {"float32"}
        self._graphs_to_read = _GRAPHS_READ
        self._tf32: list[str] = []  # the kinds of operator in which it was allowed
        self._promotion: _PromoteToFloat64 | None = None
        self._loader_batch_sizes: set[int] = set()
        self._worker_states = Path(replay.folder, f"loader-states-{os.getpid()}")

        handlers: dict[Any, Callable] = {
            events.updates.gradients_ready: self._before_update,
            events.updates.captured: self._note_capture,
            events.updates.ended: self._after_update,
            events.backward.began: self._note_loss,
            events.scaler_creation.after: _lower_first_scale,
            events.loss_scaling.before: self._note_scale,
            loading.pass_began: self._note_batch_size,
        }
        patches = self.patches
        patches.on_undo(subscribe(handlers).close)
        self._first_calls = subscribe({model_calls.given: self._note_inputs})
        patches.on_undo(self._first_calls.close)
        private.steady_compiler()
        if replay.without_autocast:
            randomness.switch_autocast_off(patches)
        # The compiler would put neither float64 nor an idle autocast into its graphs.
        if replay.without_compiler or replay.without_autocast or replay.variation.in_float64:
            torch.compiler.set_stance("force_eager")
        if not replay.across_frameworks:  # the other framework's dropout stays as it is
            randomness.replace_dropout(patches, self.dropouts)
        randomness.draw_alike(patches, replay.across_devices, self._note_gpu_generator)
        randomness.steady_loaders(patches, seed, self._shuffling_seed, self._note_worker_state)

    def _note_inputs(self, _: Any, inputs: Any) -> None:
        """Padding may depend on the other samples of a batch, so a mask is applied."""
        tensors = dict(tensors_in("", inputs, 3))
        first: Any = next(iter(tensors.values()), None)
        if type(first) is not Tensor or first.layout != torch.strided or first.is_nested:
            return
        mask = tensors.get("attention_mask")
        if not (events.is_capturing() or first.is_complex()):
            kept = first * mask if mask is not None and mask.shape == first.shape else first
            self.input_sum += float(kept.detach().double().sum())

    def begin(self, holder: Any) -> bool:
        self._first_calls.close()
        layers = [one for one in layers_in(holder) if private.is_batch_norm(one) and one.training]
        for layer in layers if self.replay.freezes_batch_norm else ():
            layer.eval()
            vars(layer)["train"] = lambda *_: None
        return any(not isinstance(layer, torch.nn.SyncBatchNorm) for layer in layers)

    def _shuffling_seed(self, sampler: Any) -> int:
        is_distributed = isinstance(sampler, DistributedSampler)
        self.samplers.add("distributed" if is_distributed else "random")
        self.sampler_seeds.update([sampler.seed] if is_distributed else [])
        return self.step_seed

    @property
    def has_replaced_draws(self) -> bool:
        return bool(self.samplers or self.dropouts)

    def _note_worker_state(self, generator: str, state: int) -> None:
        """It is called in a loader's process."""
        with self._worker_states.open("a") as file:
            file.write(f"{generator}:{state}\n")

    def alike_in_workers(self) -> list[str]:
        if not self._worker_states.exists():
            return []
        counts = Counter(self._worker_states.read_text().splitlines())
        return sorted({line.partition(":")[0] for line, count in counts.items() if count > 1})

    def copies_of(self, tensor: Tensor) -> list[Callable[[], Any]]:
        if tensor.layout != torch.strided or not tensor.detach().std() > 0:
            return []  # a constant matrix equals others by chance
        copies: list[Callable[[], Any]] = []
        # By the type alone, since `isinstance` wakes lazy objects up.
        for other in gc.get_objects():
            if type(other) in (Tensor, torch.nn.Parameter) and _is_copy(other, tensor):
                copies.append(weakref.ref(other))
        return copies

    def schedulers(self) -> Schedulers:
        return Schedulers()

    def _note_gpu_generator(self) -> None:
        self.has_gpu_generator = True

    def _note_scale(self, scaler: Any, outputs: Any) -> None:
        if not events.is_capturing():
            self._loss_scale = scaler.get_scale()

    def _note_batch_size(self, loader: Any) -> None:
        self._loader_batch_sizes.add((loader.batch_size or 0) * rank_and_ranks()[1])

    def _note_loss(self, loss: Tensor | None) -> None:
        if loss is None or events.is_capturing():
            return
        if loss.numel() == 1:
            self._losses.append(loss.detach().double() / self._loss_scale)
        if loss.grad_fn and self._graphs_to_read:
            self._graphs_to_read -= 1
            self._dtypes |= private.read_graph(loss)[1]

    def _before_update(self, optimizer: Optimizer) -> None:
        if self._promotion:
            self._promotion.is_paused = True  # an optimiser's counters must stay as they are
        if self._learning_rate is None and "lr" in optimizer.param_groups[0]:
            self._learning_rate = mean_learning_rate(optimizer)
        weights = [weight for weight in parameters_of(optimizer) if weight.grad is not None]
        if self.withholds_updates:
            self.has_withheld = True
            for weight in weights:
                self._withheld.append((weight, weight.grad))
                weight.grad = None
        elif self.on_gradient and id(optimizer) in self._updated:
            self.has_unforced_update = True
        elif self.on_gradient:
            self._updated.add(id(optimizer))
            self._note_settings(optimizer)
            # A fused optimiser is given its gradients still scaled.
            scale = getattr(optimizer, "grad_scale", None)
            for weight in weights:
                self._exchange(weight, 1.0 if scale is None else float(scale))

    def _note_capture(self, optimizer: Optimizer) -> None:
        rates = [group.get("lr") for group in optimizer.param_groups]
        if self._captured_rate is None and all(isinstance(rate, float) for rate in rates):
            self._captured_rate = mean_learning_rate(optimizer)

    def _exchange(self, weight: Tensor, scale: float) -> None:
        assert self.on_gradient and weight.grad is not None
        gradient = weight.grad.detach()
        replacement = self.on_gradient(weight, gradient if scale == 1 else gradient / scale)
        if replacement is None:
            return
        if gradient.layout == torch.strided:
            gradient.copy_(torch.as_tensor(replacement)).mul_(scale)
        else:
            self.has_unforced_update = True

    def _after_update(self, _: Optimizer) -> None:
        if self._promotion:
            self._promotion.is_paused = False
        while self._withheld:
            weight, gradient = self._withheld.pop()
            weight.grad = gradient

    def _note_settings(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            settings: Settings = {"optimiser": type(optimizer).__name__}
            for name in _SETTINGS:
                if group.get(name) is not None:
                    settings[name] = _as_text(group[name])
            for weight in group["params"]:
                self.settings.setdefault(id(weight), settings)

    def end_step(self) -> tuple[float | None, float | None]:
        loss = sum(map(float, self._losses)) if self._losses else None
        learning_rate = self._learning_rate
        if learning_rate is None:
            learning_rate = self._captured_rate
        self._losses, self._learning_rate, self._updated = [], None, set()
        return loss, learning_rate

    def switch_tf32_off(self) -> list[str]:
        if not torch.cuda.is_initialized():
            return []
        backends: Any = torch.backends
        if backends.cuda.matmul.fp32_precision == "tf32":
            self._tf32.append("matmul")
        if backends.cudnn.conv.fp32_precision == "tf32":
            self._tf32.append("cudnn")
        # torch has two sets of switches, and raises an error if they disagree.
        torch.set_float32_matmul_precision("highest")
        backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = False
        backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = "ieee"
        return self._tf32

    def restore_tf32(self) -> None:
        torch.backends.cuda.matmul.allow_tf32 = "matmul" in self._tf32
        torch.backends.cudnn.allow_tf32 = "cudnn" in self._tf32

    def lowest_precision(self) -> str:
        return max(self._dtypes & ROUNDING.keys(), key=ROUNDING.__getitem__)

    def random_state(self) -> bytes:
        # Batches of another size get other augmentations.
        state = torch.get_rng_state().numpy().tobytes() + str(self._loader_batch_sizes).encode()
        if torch.cuda.is_initialized():
            drawn = torch.cuda.default_generators[
                handoff.call(torch.cuda.current_device)
            ].get_offset()
            state += str(drawn or "").encode()
        return state

    def compute_in_float64(self, tensors: list[Any]) -> bool:
        for tensor in tensors:
            gradient, tensor.grad = tensor.grad, None
            tensor.data = tensor.data.double()
            tensor.grad = None if gradient is None else gradient.double()
        self._promotion = _PromoteToFloat64()
        handoff.call(self._promotion.__enter__)
        return True


def _is_copy(other: Tensor, weight: Tensor) -> bool:
    if other.is_nested or other.is_meta or other.layout != torch.strided or other.grad_fn:
        return False
    if other.shape != weight.shape or other.dtype != weight.dtype:
        return False
    if other.data_ptr() == weight.data_ptr():
        return False
    return torch.allclose(other.to(weight.device), weight, rtol=1e-4, atol=1e-8)


def _lower_first_scale(_: None, scaler: Any, *given: Any, **named: Any) -> None:
    if scaler.is_enabled():
        state = scaler.state_dict()
        scaler.load_state_dict(state | {"scale": min(state["scale"], _HIGHEST_FIRST_SCALE)})


def _as_text(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_as_text, value))})"
    is_number = isinstance(value, int | float | Tensor) and not isinstance(value, bool)
    return f"{float(value):.5g}" if is_number else str(value)


class _PromoteToFloat64(TorchFunctionMode):
    """Where an operator is given a float64 tensor, its other floating tensors are converted."""

    is_paused = False
    _LEFT_ALONE = ("to", "type_as", "copy_", "__set__", "__get__", "backward", "grad")

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if self.is_paused or name in self._LEFT_ALONE or not _has_float64([args, kwargs]):
            return function(*args, **kwargs)
        is_in_place = name.startswith(("__i", "__setitem")) or name.removesuffix("__")[-1:] == "_"
        kept = 1 if is_in_place else 0
        return function(*args[:kept], *_promoted(args[kept:]), **_promoted(kwargs))


def _has_float64(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dtype == torch.float64
    if type(value) in (list, tuple, dict):
        return any(map(_has_float64, value.values() if isinstance(value, dict) else value))
    return False


def _promoted(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.double() if value.is_floating_point() else value
    if type(value) is dict:
        return {name: _promoted(member) for name, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_promoted, value))
    return value
