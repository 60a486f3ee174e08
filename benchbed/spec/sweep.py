"""A sweep: the values of each axis, and how to measure every combination of them."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

Seconds = Annotated[float, Meta(gt=0, le=1e6)]
PERIODIC_WORK_STEPS = 500  # most scripts evaluate, sample or save at least so often
LONG_STRETCH_STEPS = 1000


class Environment(msgspec.Struct, frozen=True, kw_only=True):
    """Where a labelled backend runs."""

    adapter: str | None = None  # the label itself, if absent
    python: str | None = None
    env: dict[str, str] = {}


class Sweep(msgspec.Struct, frozen=True, kw_only=True):
    axes: dict[str, list[Any]] = {}
    backends: dict[str, Environment] = {}
    subject: str | None = None  # `bench.py`, `bench.py:train`, or the name of `function`
    function: bytes | None = None  # one that is in no file, pickled. It is never stored
    command: list[str] | None = None  # of a script, whose name is then the `subject`
    own_axes: dict[str, list[Any]] = {}  # values in place of those that the subject declares
    seconds: Annotated[
        Seconds | None, Meta(description="time the steady state for this long in each round")
    ] = None
    epochs: Annotated[
        Annotated[int, Meta(ge=1, le=10**6)] | None,
        Meta(description="train this many epochs instead, and score the result"),
    ] = None
    rounds: Annotated[
        Annotated[int, Meta(ge=1, le=1000)] | None,
        Meta(description="fresh processes for each case"),
    ] = None
    within: Annotated[
        float,
        Meta(gt=0, lt=1, description="add rounds until the speed-ups' intervals are this narrow"),
    ] = 0.03
    budget: Annotated[
        Seconds | None, Meta(description="the seconds that the whole run should take")
    ] = None
    baseline: Annotated[
        dict[str, Any], Meta(description="AXIS=VALUE: what each speed-up is measured against")
    ] = {}
    target_accuracy: Annotated[
        float, Meta(gt=0, le=1, description="with epochs, report the time to reach this")
    ] = 0.97
    data: Annotated[
        str | None, Meta(description="an IDX folder, npz or CSV file to use in place of MNIST")
    ] = None
    label: Annotated[
        str | None, Meta(description="the CSV's label column: first, last, its name or its number")
    ] = None
    drop: Annotated[
        str | None, Meta(description="the CSV's columns to leave out, or none to keep an index")
    ] = None
    header: Annotated[
        bool | None, Meta(description="whether the CSV's first row names the columns")
    ] = None
    label_case: Annotated[bool, Meta(description="keep labels apart that differ in case alone")] = (
        False
    )
    scale: Annotated[
        Annotated[float, Meta(gt=0, le=1e30)] | None,
        Meta(description="divide the data's features by this; 1 leaves them as they are"),
    ] = None
    init: Annotated[
        str | None, Meta(description="start from saved weights: an npz file, or a run with one")
    ] = None
    save_weights: Annotated[bool, Meta(description="keep the trained weights in the run")] = False
    stats: Annotated[bool, Meta(description="measure allocations, GC and memory")] = True
    memory_limit: Annotated[
        Annotated[int, Meta(ge=2**20)] | None,
        Meta(description="cap on the memory of each case's device, such as 2GiB"),
    ] = None
    timeout: Annotated[Seconds, Meta(description="longest wait for progress, in seconds")] = 60
    start_timeout: Annotated[
        Seconds, Meta(description="longest wait for importing and compiling, in seconds")
    ] = 600
    allow_writes: Annotated[
        list[str],
        Meta(description="let a script really write under this path; repeatable"),
    ] = []
    allow_network: Annotated[bool, Meta(description="let a script reach the network")] = False

    @property
    def fixed_rounds(self) -> int | None:
        """None where rounds are added until the answer is sharp."""
        return self.rounds or (1 if self.epochs else None)

    @property
    def round_seconds(self) -> float:
        return self.seconds or 0.5


def split_subject(given: str) -> tuple[str, str | None]:
    """Split `bench.py:train` into its file and its name."""
    file, _, name = given.rpartition(":")
    return (file, name) if file.lower().endswith(".py") else (given, None)


_NOT_SETTINGS = ("axes", "backends", "subject", "function", "command", "own_axes")
SETTINGS = tuple(name for name in Sweep.__struct_fields__ if name not in _NOT_SETTINGS)
DATA_SETTINGS = ("data", "label", "drop", "header", "label_case", "scale", "init")
MLP_SETTINGS = (*DATA_SETTINGS, "save_weights")
