"""The built-in model, as the driver sees it."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from benchbed import backends
from benchbed.data.prepared import prepare_mnist
from benchbed.data.workloads import WORKLOADS
from benchbed.spec import BenchbedError, Case
from benchbed.spec.case import AXES, DEFAULTS
from benchbed.spec.protocol import Declaration, Job
from benchbed.spec.sweep import SETTINGS, Environment, Sweep
from benchbed.subjects.kind import Axes, Family, Inputs, Kind
from benchbed.subjects.mlp.inputs import check_fit, prepare_inputs
from benchbed.subjects.mlp.memory_need import least_host_bytes

if TYPE_CHECKING:
    from benchbed.subjects.base import Phases, Subject

_USUAL: Axes = {name: list(axis.sweep) for name, axis in AXES.items() if axis.sweep}
# The axes that decide whether another applies.
_DECIDING = list(dict.fromkeys(name for axis in AXES.values() for name in axis.only_with))
_DATA_NAMES = {"mnist": "MNIST", "soak": "the soak workload", "shuffle-parity": "shuffle-parity"}
_CPU_SAMPLES_A_CALL = 4096  # fixed, so that a group's rows and saved runs time the same work
_LIKELY_OVER_LEAST = 4


class MlpKind(Kind):
    axes = tuple(AXES)
    settings = SETTINGS
    worker_modules = (__name__, "benchbed.subjects.mlp.inference")
    further_passes = ("roles",)
    has_reference = allows_process_settings = may_decline_cases = True
    # 2**24 cycles. By default the threads of the reference spin on into the first timed block.
    default_variables = MappingProxyType({"OPENBLAS_THREAD_TIMEOUT": "24"})

    def families(
        self, sweep: Sweep, inputs: Inputs, declarations: Sequence[Declaration], defaults: Axes
    ) -> list[Family]:
        if "block_size" in sweep.axes and "pattern" not in sweep.axes:
            raise BenchbedError("block_size needs a pattern of blocks: add --pattern blocks")
        labels = sweep.axes.get("backend") or list(sweep.backends) or backends.installed()
        for label in labels:
            environment = sweep.backends.get(label, Environment())
            if not environment.python:  # another interpreter has plug-ins of its own
                backends.target(environment.adapter or label)  # it refuses an unknown name
        return [Family(labels, sweep.axes.get("device"), list(_grids(sweep, inputs, defaults)))]

    def check_cases(self, cases: list[Case], inputs: Inputs) -> None:
        check_fit(cases, inputs)

    def prepare_inputs(self, sweep: Sweep, scratch: Path, tell: Callable[[str], None]) -> Inputs:
        return prepare_inputs(sweep, scratch, tell)

    def files_for_node(self, sweep: Sweep, inputs: Inputs) -> dict[str, Path]:
        files = {}
        if inputs.init:
            files["init"] = inputs.init
        if inputs.data and sweep.data:
            for path in inputs.data.iterdir():
                files[f"data/{path.name}"] = path
        return files

    def inputs_on_node(self, folder: Path) -> Inputs:
        data, init = folder / "data", folder / "init"
        return Inputs(data if data.exists() else prepare_mnist(), init if init.exists() else None)

    def load(self, job: Job, phase: "Phases") -> "Subject":
        from benchbed.subjects.mlp.inference import MlpInference
        from benchbed.subjects.mlp.subject import MlpSubject

        if job.case.task == "infer":
            return MlpInference(job, phase)
        return MlpSubject(job, phase)

    def may_compile(self, sweep: Sweep) -> bool:
        return bool(set(sweep.axes.get("mode", [])) - {"tuned"})

    def likely_bytes(self, case: Case, inputs: Inputs) -> int:
        shape = WORKLOADS[case.workload].shape(inputs.data)
        data_bytes = 8 * shape.rows * shape.features
        return _LIKELY_OVER_LEAST * least_host_bytes(case, shape) + data_bytes

    def longest_block(self, case: Case) -> int:
        return case.longest_block

    def steps_a_call(self, case: Case) -> int:
        if case.on_gpu:
            return case.longest_block
        return max(1, min(case.longest_block, _CPU_SAMPLES_A_CALL // case.batch_size))

    def precisions(self, case: Case) -> list[str]:
        if case.precision in ("tf32", "bfloat16"):
            return ["float32", case.precision]
        return [case.precision]

    def rows(self, case: Case, inputs: Inputs) -> int:
        return WORKLOADS[case.workload].shape(inputs.data).rows

    def check_tunable(self, sweep: Sweep, declarations: Sequence[Declaration]) -> None:
        predicts = "infer" in sweep.axes.get("task", ())
        if sweep.epochs and (predicts or "soak" in sweep.axes.get("workload", ())):
            raise BenchbedError(
                "a target accuracy needs a built-in workload with test rows, in training"
            )

    def describe(self, axes: Mapping[str, Any], has_own_data: bool) -> str:
        data = "your data" if has_own_data else _DATA_NAMES[axes["workload"]]
        doing = "predicting" if axes["task"] == "infer" else "training"
        model = f"an MLP (hidden {axes['hidden'][:24]})"
        return f"{'a linear model' if axes['hidden'] == 'none' else model} {doing} on {data}"


def _grids(sweep: Sweep, inputs: Inputs, defaults: Axes) -> Iterator[Axes]:
    """A grid for each workload and kind of weights, without the axes that do not apply to it."""
    for name in sweep.axes.get("workload", ["mnist"]):
        workload = WORKLOADS[name]
        usual, rows = _USUAL | defaults | workload.defaults, workload.shape(inputs.data).rows
        usual["batch_size"] = [size for size in usual["batch_size"] if size <= rows] or [rows]
        axes = usual | sweep.axes | {"workload": [name]}
        grids: list[Axes] = []
        for values in itertools.product(*(axes.get(a, [DEFAULTS[a]]) for a in _DECIDING)):
            decided = dict(zip(_DECIDING, values, strict=True))
            grid = {
                axis: [decided[axis]] if axis in decided else axes[axis]
                for axis in AXES
                if axis in axes and axis not in ("backend", "device") and _applies(axis, decided)
            }
            if grid not in grids:  # every pattern gives the same dense cases
                grids.append(grid)
        yield from grids


def _applies(axis: str, others: dict[str, Any]) -> bool:
    return all(others[name] in values for name, values in AXES[axis].only_with.items())
