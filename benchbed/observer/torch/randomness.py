"""Makes two versions of a torch program see the same random numbers, as far as that can be done.

Another device, `torch.compile`, accumulation and channels-last all draw other dropout masks from
one seed, and a loader's processes draw other augmentations.
"""

import os
import random
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DistributedSampler, RandomSampler, get_worker_info

from benchbed.observer.dropout import dropout_factor
from benchbed.observer.patches import Patches
from benchbed.observer.torch import private
from benchbed.observer.torch.untracing import untraced

_DROPOUTS = {
    "dropout": "",
    "feature_dropout": " by channel",
    "alpha_dropout": " (alpha)",
    "feature_alpha_dropout": " by channel (alpha)",
}
_OUR_SHUFFLE = "benchbed_shuffles"
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_FACTORIES = ("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like")
_FILLERS = ("normal_", "uniform_", "bernoulli_")
# These are only watched for their generator.
_OTHER_FUNCTIONS = ("normal", "bernoulli", "multinomial", "poisson")
_OTHER_METHODS = ("random_", "exponential_", "bernoulli", "multinomial")


def replace_dropout(patches: Patches, in_use: set[str]) -> None:
    """Dropout scales its input, and draws no mask. Each kind and rate is added to `in_use`."""

    @torch.compiler.assume_constant_result  # so the compiler calls it, and the rate is noted
    def factor(rate: float, kind: str = "") -> float:
        in_use.add(f"at {rate:g}{kind}")
        return dropout_factor(rate)

    def stand_in(kind: str, is_in_place: bool) -> Callable:
        def dropout(values: Tensor, p: float, train: bool) -> Tensor:
            if not (train and p):
                return values
            return values.mul_(factor(p, kind)) if is_in_place else values * factor(p, kind)

        return dropout

    def recurrent(original: Callable, *given: Any) -> Any:
        arguments = list(given)
        at = 2 if isinstance(arguments[3], bool) else 3  # a packed sequence has one more argument
        weights, _, layers, rate, trains, is_bidirectional = arguments[at : at + 6]
        if trains and rate and layers > 1:
            # Scaling a layer's input is the same as scaling the first of its weights.
            directions = 2 if is_bidirectional else 1
            group = len(weights) // (layers * directions)
            arguments[at] = scaled = list(weights)
            for index in range(group * directions, len(weights), group):
                scaled[index] = weights[index] * factor(rate)
        arguments[at + 3] = 0.0
        return original(*arguments)

    operators = private.native_functions()
    for name, kind in _DROPOUTS.items():
        patches.replace(operators, name, stand_in(kind, is_in_place=False))
        patches.replace(operators, f"{name}_", stand_in(kind, is_in_place=True))
    for name in _RECURRENT:
        patches.wrap(operators, name, untraced(recurrent))
    attention = _with_dropout_outside(functional.scaled_dot_product_attention)
    patches.replace(functional, "scaled_dot_product_attention", attention)


def _with_dropout_outside(attention: Callable) -> Callable:
    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *others: Any,
        **keywords: Any,
    ) -> Tensor:
        attended = attention(query, key, value, attn_mask, 0.0, *others, **keywords)
        return functional.dropout(attended, dropout_p)

    return attend


def draw_alike(patches: Patches, on_cpu: bool, on_gpu_generator: Callable[[], None]) -> None:
    """Draw in float32 what is wanted in float64, and with `on_cpu` draw on the CPU.

    A generator that the code keeps for a GPU draws numbers that the CPU cannot repeat. With
    `on_cpu`, `on_gpu_generator` is told of each such draw.
    """

    def stand_in(device: torch.device, dtype: torch.dtype | None) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return changes
        if on_cpu and device.type == "cuda":
            changes["device"] = "cpu"
        if dtype == torch.float64:
            changes["dtype"] = torch.float32
        return changes

    def make(original: Callable, *arguments: Any, **keywords: Any) -> Tensor:
        like = arguments[0] if arguments and isinstance(arguments[0], Tensor) else None
        usual = torch.get_default_device() if like is None else like.device
        device = torch.device(keywords.get("device") or usual)
        dtype = keywords.get("dtype") or (None if like is None else like.dtype)
        changes = stand_in(device, dtype)
        if not changes or keywords.get("generator") or "out" in keywords:
            return original(*arguments, **keywords)
        requires_grad = keywords.pop("requires_grad", False)
        drawn = original(*arguments, **keywords | changes)
        return drawn.to(device=device, dtype=dtype).requires_grad_(requires_grad)

    def fill(original: Callable, tensor: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        changes = stand_in(tensor.device, tensor.dtype)
        has_tensors = any(isinstance(argument, Tensor) for argument in arguments)
        if not changes or has_tensors or keywords.get("generator"):
            return original(tensor, *arguments, **keywords)
        return tensor.copy_(original(torch.empty_like(tensor, **changes), *arguments, **keywords))

    def patch(owner: Any, name: str, handler: Callable | None) -> None:
        original = getattr(owner, name)

        def draw(*arguments: Any, **keywords: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*arguments, **keywords)
            generator = keywords.get("generator")
            if on_cpu and generator is not None and generator.device.type == "cuda":
                on_gpu_generator()
            if handler:
                return handler(original, *arguments, **keywords)
            return original(*arguments, **keywords)

        patches.replace(owner, name, draw)

    for name in _FACTORIES:
        patch(torch, name, make)
    for name in _FILLERS:
        patch(Tensor, name, fill)
    if on_cpu:
        for name in _OTHER_FUNCTIONS:
            patch(torch, name, None)
        for name in _OTHER_METHODS:
            patch(Tensor, name, None)


def switch_autocast_off(patches: Patches) -> None:
    def create(original: Callable, autocast: Any, device_type: str, *_: Any, **__: Any) -> None:
        original(autocast, device_type, enabled=False)

    patches.wrap(torch.autocast, "__init__", untraced(create))


def steady_loaders(
    patches: Patches,
    seed: int,
    step_seed: Callable[[Any], int],
    on_worker_state: Callable[[str, int], None],
) -> None:
    """A shuffle depends on the step in which it begins, however many passes came before it. A
    batch's augmentations depend on its indices alone.

    That hides how a loader's process was seeded. So each one tells `on_worker_state` the state that
    it would have drawn its first batch from, for each generator that the batch uses.
    """
    reported: set[int] = set()  # processes

    def shuffle(original: Callable, sampler: Any) -> Iterator[int]:
        if sampler.generator is None or hasattr(sampler, _OUR_SHUFFLE):
            sampler.generator = torch.Generator().manual_seed(step_seed(sampler))
            setattr(sampler, _OUR_SHUFFLE, True)
        return original(sampler)

    def share_out(original: Callable, sampler: Any) -> Iterator[int]:
        """It gives the order of the other sampler. A pass with the last one's epoch repeats it."""
        if not sampler.shuffle:
            return original(sampler)
        epoch, seed = getattr(sampler, _OUR_SHUFFLE, (None, 0))
        seed = seed if epoch == sampler.epoch else step_seed(sampler)
        setattr(sampler, _OUR_SHUFFLE, (sampler.epoch, seed))
        own, sampler.seed = sampler.seed, seed - sampler.epoch
        try:
            return original(sampler)
        finally:
            sampler.seed = own

    def fetch(original: Callable, fetcher: Any, indices: Any) -> Any:
        if not (isinstance(indices, list) and indices and isinstance(indices[0], int)):
            return original(fetcher, indices)
        is_first = get_worker_info() is not None and os.getpid() not in reported
        reported.add(os.getpid())
        own = _states() if is_first else {}
        with _seeded(hash((seed, indices[0], indices[-1])) % 2**32):
            seeded = _states() if is_first else {}
            batch = original(fetcher, indices)
            for name, state in own.items():
                if _states()[name] != seeded[name]:
                    on_worker_state(name, state)
        return batch

    patches.wrap(RandomSampler, "__iter__", untraced(shuffle))
    patches.wrap(DistributedSampler, "__iter__", untraced(share_out))
    patches.wrap(private.batch_fetcher(), "fetch", untraced(fetch))


def _states() -> dict[str, int]:
    states = {
        "Python's generator": random.getstate(),
        "torch's generator": torch.get_rng_state().tolist(),
    }
    if numpy := sys.modules.get("numpy"):
        _, words, position, *_ = numpy.random.get_state()
        states["NumPy's generator"] = words.tolist(), position
    return {name: zlib.crc32(repr(state).encode()) for name, state in states.items()}


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(seed)
        yield
