"""Says in one line what a script was seen to train."""

import math
from collections import Counter

from benchbed.subjects.script.loop import Loop
from benchbed.subjects.step.stepper import Stepper

_MOST_NAMES = 3


def describe_training(runner: Stepper, loop: Loop, one_step: str) -> str:
    training = loop.watcher.training()
    weights = [weight for weight in runner.weights().values() if not weight.is_state]
    weights += [w for w in runner.weights().values() if w.is_state and w.keras_variable is not None]
    counts, dtypes = Counter[bool](), Counter[str]()
    for weight in weights:
        size = math.prod(weight.tensor.shape)
        counts[weight.trainable] += size
        dtypes[_dtype_name(weight.tensor.dtype)] += size

    model = _listed(training.models) or "a model"
    if weights:
        model += f" ({counts[True]:,} trainable and {counts[False]:,} frozen parameters)"
    else:
        model += " whose weights benchbed cannot see"
    parts = [f"trains {model}"]
    if training.optimizers:
        parts.append(f"with {_listed(training.optimizers)}")
    where = f"in {runner.case.backend} on the {'GPU' if runner.case.on_gpu else 'CPU'}"
    if dtypes:
        stored = dtypes.most_common(1)[0][0]
        narrow = [name for name in training.dtypes if name != stored and name.endswith("16")]
        where += f", in {_listed(narrow)} with {stored} weights" if narrow else f", in {stored}"
    return f"{' '.join(parts)}, {where}. A step is {one_step}."


def _dtype_name(dtype: object) -> str:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def _listed(names: list[str]) -> str:
    counted = [f"{count} × {name}" if count > 1 else name for name, count in Counter(names).items()]
    if len(counted) > _MOST_NAMES:
        counted[_MOST_NAMES:] = [f"{len(counted) - _MOST_NAMES} more"]
    return " and ".join(filter(None, [", ".join(counted[:-1]), *counted[-1:]]))
