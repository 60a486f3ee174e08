"""Says in one line what a script was seen to train."""

import math
from collections import Counter

from benchbed.spec.text import counted_names
from benchbed.subjects.script.loop import Loop
from benchbed.subjects.user.stepper import Stepper
from benchbed.subjects.user.tensors import count_parameters


def describe_training(runner: Stepper, loop: Loop, one_step: str) -> str:
    training = loop.steps.best_informed().training()
    weights, dtypes = runner.weights(), Counter[str]()
    for weight in weights.values():
        if not weight.is_state or weight.keras_variable is not None:
            dtypes[_dtype_name(weight.tensor.dtype)] += math.prod(weight.tensor.shape)
    trainable, frozen = count_parameters(weights)

    model = counted_names(training.models) or "a model"
    if dtypes:
        model += f" ({trainable:,} trainable and {frozen:,} frozen parameters)"
    else:
        model += " whose weights benchbed cannot see"
    parts = [f"trains {model}"]
    if training.optimizers:
        parts.append(f"with {counted_names(training.optimizers)}")
    where = f"in {runner.case.backend} on the {'GPU' if runner.case.on_gpu else 'CPU'}"
    if dtypes:
        stored = dtypes.most_common(1)[0][0]
        narrow = [name for name in training.dtypes if name != stored and name.endswith("16")]
        where += (
            f", in {counted_names(narrow)} with {stored} weights" if narrow else f", in {stored}"
        )
    return f"{' '.join(parts)}, {where}. A step is {one_step}."


def _dtype_name(dtype: object) -> str:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")
