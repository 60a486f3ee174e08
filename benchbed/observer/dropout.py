"""What stands in for dropout while two trainings are compared. XLA, another device and a lower
precision each draw other masks from one seed."""

import sys
from typing import Any

from benchbed.observer.patches import Patches


def dropout_factor(rate: float) -> float:
    """It depends on the rate, so a changed rate still changes the gradients."""
    return 1 - rate / 2


def replace_keras_dropout(patches: Patches, in_use: set[str]) -> None:
    """Each kind and rate is added to `in_use`."""

    def dropout(inputs: Any, rate: float, noise_shape: Any = None, seed: Any = None) -> Any:
        in_use.add(f"at {rate:g}{' by channel' if noise_shape else ''}")
        return inputs * dropout_factor(rate)

    if backend := sys.modules.get("keras.src.backend"):
        patches.replace(backend.random, "dropout", dropout)
