"""The data and starting weights of a sweep, checked and laid out for its workers."""

from collections.abc import Callable
from pathlib import Path

from benchbed.data.labelled import read_labelled
from benchbed.data.prepared import checksum, prepare_mnist, write_arrays
from benchbed.data.workloads import WORKLOADS
from benchbed.spec import BenchbedError, Case
from benchbed.spec.sweep import Sweep
from benchbed.spec.text import user_path
from benchbed.subjects.kind import Inputs
from benchbed.subjects.mlp.models import plan_chains, read_weights


def prepare_inputs(sweep: Sweep, scratch: Path, tell: Callable[[str], None]) -> Inputs:
    inputs, uses_data = Inputs(), "mnist" in sweep.axes.get("workload", ["mnist"])
    if sweep.data and not uses_data:
        raise BenchbedError("data replaces MNIST, and the workloads asked for make their own")
    if sweep.data:
        inputs.data = scratch / "data"
        arrays, inputs.reading = read_labelled(user_path(sweep.data), sweep)
        tell(f"Read {sweep.data}: {inputs.reading}.")
        try:
            write_arrays(inputs.data, arrays)
        except OSError as error:
            raise BenchbedError(f"cannot unpack {sweep.data} into {scratch}: {error}") from None
        inputs.digests["data"] = checksum(inputs.data)
    elif uses_data:
        inputs.data = prepare_mnist()
    if sweep.init:
        inputs.init = _weights_file(user_path(sweep.init).resolve())
        inputs.digests["init"] = checksum(inputs.init)
    return inputs


def _weights_file(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise BenchbedError(f"cannot start from {path}: no such file or folder")
    files = sorted(path.rglob("*.npz"))
    if len(files) != 1:
        raise BenchbedError(
            f"{path} holds {len(files)} weight files. Name one, or a run of one case that was "
            "made with --save-weights."
        )
    return files[0]


def check_fit(cases: list[Case], inputs: Inputs) -> None:
    """Refuse what cannot be trained on this data, before any worker starts."""
    shapes = {name: WORKLOADS[name].shape(inputs.data) for name in {c.workload for c in cases}}
    for case in cases:
        if case.batch_size > (rows := shapes[case.workload].rows):
            raise BenchbedError(
                f"batch_size {case.batch_size} is larger than the data's {rows:,} training rows"
            )
    for case in {(c.workload, c.hidden, c.chains): c for c in cases}.values():
        plan_chains(case, shapes[case.workload])
        if inputs.init:
            read_weights(inputs.init, case, shapes[case.workload])
