"""A subject's first steps on its device, held against the same function on the CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from benchbed.backends.toolkit import Toolkit
from benchbed.spec import Case
from benchbed.spec.errors import wrong
from benchbed.spec.model import Tensors
from benchbed.spec.record import Check
from benchbed.subjects.step.runner import Runner, seed_everything

STEPS = 8
_ROUNDING = 2**-8  # relative: a GPU may compute in TF32 or bfloat16 where the CPU does not
# A limit is its floor plus so many times what the twin differs from itself by.
_LIMITS = {"losses": (0.01, 5.0), "updates": (0.12, 1.5), "outputs": (0.02, 3.0)}
_BLIND = 0.9  # an update that is wholly absent is wrong by 1


@dataclass
class Trace:
    """The weights at the start, and what the first steps made of them."""

    start: Tensors
    results: Tensors  # losses and updates, or outputs
    draws_on_device: bool = False  # while building, so the CPU's data may differ

    def save(self, path: Path) -> None:
        arrays = {
            f"{part} {k}": v for part in ("start", "results") for k, v in vars(self)[part].items()
        }
        np.savez(path, draws=self.draws_on_device, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Trace":
        with np.load(path) as saved:
            start, results = (
                {k.removeprefix(part): saved[k] for k in saved if k.startswith(part)}
                for part in ("start ", "results ")
            )
            return cls(start, results, bool(saved["draws"]))


def host_weights(runner: Runner) -> Tensors:
    return {name: runner.toolkit.to_host(w.tensor).copy() for name, w in runner.weights().items()}


def results_since(runner: Runner, start: Tensors, losses: NDArray) -> Tensors:
    if not runner.trains:
        return {"outputs": _joined(runner.outputs())}
    now = host_weights(runner)
    trainable = [name for name, weight in runner.weights().items() if weight.trainable]
    return {"losses": losses, "updates": _joined([now[n] - start[n] for n in trainable])}


def _joined(arrays: list[NDArray]) -> NDArray:
    return np.nan_to_num(
        np.concatenate([np.ravel(a) for a in arrays]).real.astype(np.float32), neginf=0
    )


def judge(function: Callable, case: Case, toolkit: Toolkit, device: Trace) -> list[Check] | str:
    """The checks that passed, or why the twin shows nothing. Raises CaseFailed if one fails."""
    twin = _repeat(function, case, toolkit, device, variant=0)
    if isinstance(twin, str):
        return twin
    if any(twin[kind].shape != found.shape for kind, found in device.results.items()):
        return "its results have other shapes on the CPU"
    errors = _errors(device.results, twin)
    limits = {kind: _LIMITS[kind][0] for kind in errors}
    for variant in (1, 2):
        if all(errors[kind] <= limits[kind] for kind in errors):
            break
        with toolkit.other_draws(variant):
            again = _repeat(function, case, toolkit, device, variant)
        if isinstance(again, str):
            return again
        for kind, spread in _errors(again, twin).items():
            floor, factor = _LIMITS[kind]
            limits[kind] = max(limits[kind], floor + factor * spread)
    checks = [Check(f"twin {kind}", errors[kind], limits[kind]) for kind in errors]
    if checks[-1].limit >= _BLIND:
        return "its randomness hides too much: two runs on the CPU differ as a fault would"
    for check in checks:
        if check.error > check.limit:
            raise wrong(
                f"the first {check.name.removeprefix('twin ')} differ by {check.error:.2g} from "
                f"those of the same function on the CPU, limit {check.limit:.2g}"
            )
    return checks


def _repeat(
    function: Callable, case: Case, toolkit: Toolkit, device: Trace, variant: int
) -> Tensors | str:
    """Variant 0 has the device's seed. The others differ from it as a device honestly may: in
    rounding, in the step's random numbers, and in the data if the device drew that."""
    seed = (case.seed + variant) % 2**32
    build_case = msgspec.structs.replace(case, seed=seed) if device.draws_on_device else case
    runner, random = Runner(function, build_case, toolkit), np.random.default_rng(variant)
    weights = runner.weights()
    if [w.tensor.shape for w in weights.values()] != [v.shape for v in device.start.values()]:
        return "it builds other weights on the CPU"
    for weight, values in zip(weights.values(), device.start.values(), strict=True):
        noise = random.normal(1, _ROUNDING if variant else 0, values.shape).astype(values.dtype)
        is_set = weight.assign(toolkit, values * noise)
        if not is_set and not np.allclose(toolkit.to_host(weight.tensor), values, 1e-2, 1e-3):
            return "its starting weights differ on the CPU, and cannot be set"
    start = host_weights(runner)
    if runner.feed:
        runner.feed.at_end()  # a shuffle is drawn now, before the generators are seeded anew
    if variant:
        seed_everything(toolkit, seed)
    return results_since(runner, start, runner.take(STEPS).losses)


def _errors(found: Tensors, expected: Tensors) -> dict[str, float]:
    """The largest error of a loss against their size, and of the others the relative norm."""
    errors = {}
    for kind, values in expected.items():
        order = np.inf if kind == "losses" else None
        error, size = (np.linalg.norm(v, order) for v in (found[kind] - values, values))
        errors[kind] = float(np.nan_to_num(error / max(float(size), 1e-30), nan=1e30, posinf=1e30))
    return errors
