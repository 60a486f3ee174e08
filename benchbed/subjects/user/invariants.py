"""What must hold for any step. Each check raises CaseFailed with what it saw."""

import zlib
from typing import Any

import numpy as np

from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed, wrong
from benchbed.subjects.user.stepper import Stepper
from benchbed.subjects.user.tensors import arrays_in

Digests = dict[str, int]  # by name. Copies of the weights would count in the case's memory


def digests(runner: Stepper) -> Digests:
    """Of the weights that an optimiser moves; without training, of all that must stay still."""
    found = {}
    for name, weight in runner.weights().items():
        if weight.trainable or not (runner.trains or weight.is_state):
            values = np.ascontiguousarray(runner.toolkit.condensed(weight.tensor))
            if np.isnan(values).any() or (runner.trains and np.isinf(values).any()):
                raise CaseFailed(Status.DIVERGED, f"{name} is not finite")
            found[name] = zlib.crc32(values.reshape(-1).view(np.uint8).data)
    return found


def moved(before: Digests, after: Digests) -> list[str]:
    return [name for name, digest in after.items() if before.get(name, digest) != digest]


def is_other_model(before: Digests, after: Digests) -> bool:
    """A script may train one model after another, as in cross-validation."""
    return bool(after) and not before.keys() & after.keys()


def check_weights_device(runner: Stepper) -> bool:
    """False if there are no weights to tell by."""
    tensors = {name: w.tensor for name, w in runner.weights().items() if not w.is_state}
    for name, tensor in tensors.items():
        _require_device(runner, name, tensor)
    return bool(tensors)


def check_devices(runner: Stepper) -> None:
    has_weights = check_weights_device(runner)
    results = list(filter(runner.toolkit.is_tensor, arrays_in(runner.result)))
    if not has_weights and not results:
        raise wrong(
            f"neither the Step's weights nor its result hold a {runner.case.backend} tensor"
        )
    # Predictions may be fetched to the host. They count where nothing else shows the device.
    for result in results if runner.trains or not has_weights else ():
        _require_device(runner, "the loss" if runner.trains else "the output", result)


def _require_device(runner: Stepper, name: str, tensor: Any) -> None:
    if (found := runner.toolkit.device_of(tensor)) != runner.case.device:
        raise CaseFailed(Status.WRONG_DEVICE, f"{name} is on {found}, not {runner.case.device}")


def check_outputs(runner: Stepper) -> None:
    outputs = runner.outputs()
    if not outputs:
        kind = type(runner.result).__name__
        raise CaseFailed(Status.CRASHED, f"the step returns {kind}, not its outputs")
    # A masked logit may be minus infinity.
    floating = [values for values in outputs if values.dtype.kind == "f"]
    if any(np.isnan(values).any() or np.isposinf(values).any() for values in floating):
        raise CaseFailed(Status.DIVERGED, "the outputs are not finite")
