"""What a run stores. A change here is a change of format: see docs/format.md."""

from enum import StrEnum
from typing import Annotated, Literal

import msgspec

from benchbed.spec.backend import DeviceMemory, Evidence
from benchbed.spec.case import Case, Scalar
from benchbed.spec.errors import Status
from benchbed.spec.ranks import RankUse
from benchbed.spec.sweep import Sweep
from benchbed.spec.training import Comparison, Symptoms

FORMAT = 2

# Bounds, so that an edited or damaged file is reported when it is read.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**62)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class Machine(msgspec.Struct, frozen=True, kw_only=True):
    system: str
    cpu: str
    cpus: int
    memory_bytes: int
    gpus: tuple[str, ...] = ()
    gpu_driver: str | None = None
    # Whether the hardware multiplies in bfloat16 itself. None if that is not known.
    cpu_has_bfloat16: bool | None = None
    gpu_has_bfloat16: bool | None = None

    def __str__(self) -> str:
        """What makes two machines alike. Memory is left out, since a VM's can grow."""
        driver = f"driver {self.gpu_driver}" if self.gpu_driver else ""
        return ", ".join(
            filter(None, [f"{self.cpus} × {self.cpu}", *self.gpus, driver, self.system])
        )


class Software(msgspec.Struct, frozen=True, kw_only=True):
    versions: dict[str, str]  # Python and the libraries that the worker imported
    code: str  # a digest of benchbed's source, and the adapter's or the subject's
    tuning: dict[str, str] = {}  # the kernels in use, and the variables that steer them
    handicaps: list[str] = []  # how these hold the framework below what the hardware offers


class Check(msgspec.Struct, frozen=True):
    """One measured distance from the float64 reference."""

    name: str
    error: float
    limit: float


class Epoch(msgspec.Struct, kw_only=True):
    seconds: float
    loss: float
    accuracy: float | None = None
    rss_bytes: int | None = None
    device_bytes: int | None = None


class Churn(msgspec.Struct, kw_only=True):
    """Time lost to memory management inside the timed blocks."""

    gc_s: Seconds = 0
    gc_collections: tuple[int, int, int] = (0, 0, 0)
    page_faults: Count = 0
    system_s: float = 0

    def __add__(self, other: "Churn") -> "Churn":
        a, b = self.gc_collections, other.gc_collections
        return Churn(
            gc_s=self.gc_s + other.gc_s,
            gc_collections=(a[0] + b[0], a[1] + b[1], a[2] + b[2]),
            page_faults=self.page_faults + other.page_faults,
            system_s=self.system_s + other.system_s,
        )


class Allocations(msgspec.Struct, frozen=True, kw_only=True):
    steps: Positive
    count: Count
    bytes: Count
    passing_bytes: Count | None = None  # the most that a step holds beside what outlives it

    @property
    def count_per_step(self) -> float:
        return self.count / self.steps

    @property
    def bytes_per_step(self) -> float:
        return self.bytes / self.steps


class GpuUse(msgspec.Struct, frozen=True, kw_only=True):
    memory_bytes: int | None = None  # the card's size
    utilization: float | None = None
    throttled: bool | None = None
    joules_per_sample: float | None = None


class Usage(msgspec.Struct, kw_only=True):
    peak_rss_bytes: Positive | None = None
    helpers_bytes: Count | None = None  # the part of that peak in the processes that it started
    device_memory: DeviceMemory | None = None
    gpu: GpuUse | None = None
    allocations: Allocations | None = None
    refilled_free_heap: bool = False  # the RSS rose, but through heap that nothing holds
    freed_by_collection_bytes: int | None = None
    held_bytes_per_step: float | None = None  # allocated and not freed, in a pass of its own
    kept_at: str | None = None  # the line that made the tensors which stay alive
    lasting_bytes: dict[str, Count] = {}  # of the built-in model between its steps, by role
    host_syncs: list[str] = []  # where a step makes the host wait for the GPU
    contention: str | None = None  # what else was loading the device
    unmeasured: dict[str, str] = {}  # why a figure is null
    ranks: list[RankUse] = []  # of a job with several


class Recompile(msgspec.Struct, frozen=True):
    """Why a function was compiled during the timed steps."""

    function: str
    place: str | None  # the user's file and line
    cause: Literal["shape", "number", "object", "closure", "keras", "first"]
    argument: str | None = None


class Round(msgspec.Struct, kw_only=True):
    """One process. The `block_` lists run in step, with an entry for each timed block."""

    compile_s: Seconds
    compiled_beside: int = 0  # the other cases that were being built at the same time
    first_predict_s: float | None = None  # it compiles the forward pass, which only checks use
    checks: list[Check] = []
    block_steps: list[int] = []
    block_seconds: list[float] = []
    block_rss_bytes: list[Count | None] = []
    block_device_bytes: list[Count | None] = []
    block_samples: list[int] = []
    tokens: Count | None = None  # in all the timed blocks, where the subject counts them
    first_step: Positive | None = None  # the number of a user's first timed step, counted from 1
    pass_steps: Positive | None = None  # the steps in one pass over its batches, where known
    opening_pass_steps: Positive | None = None  # the same, as it seemed before the timed steps
    missed_updates: bool = False  # the weights were updated, but by none of the timed steps
    stopped_updating: bool = False  # they were no longer updated after the timed steps
    group: str | None = None  # shared by the rounds that were timed in turns with this one
    call_seconds: list[float] = []  # of single steps, each synchronised, for latency
    input_wait_s: float | None = None  # of the timed blocks, spent waiting for a subject's batches
    recompile_s: float | None = None  # and spent compiling
    compiling_blocks: Count | None = None  # how many of them compiled
    recompiles: list[Recompile] = []  # the first few distinct ones
    evaluation_s: float | None = None  # of the timed blocks, spent in Keras's `evaluate`
    epochs: list[Epoch] = []
    curve: list[tuple[int, float, float]] = []  # steps, seconds and accuracy, within the epochs
    # In a case's first round: a step, and the mean loss since the point before.
    loss_curve: list[tuple[int, float]] = []
    classes_predicted: int | None = None
    churn: Churn | None = None
    usage: Usage = msgspec.field(default_factory=Usage)

    @property
    def step_s(self) -> float:
        return self.seconds / self.steps

    @property
    def steps(self) -> int:
        return sum(self.block_steps)

    @property
    def seconds(self) -> float:
        return sum(self.block_seconds)

    @property
    def last_epoch(self) -> Epoch | None:
        return self.epochs[-1] if self.epochs else None


class Level(StrEnum):
    """How strongly a case was shown to be right."""

    REFERENCE = "reference"
    TWIN = "twin"
    INVARIANTS = "invariants"


class Uncounted(msgspec.Struct, frozen=True):
    """Explains why the samples in a user's step could not be counted."""

    reason: str
    shapes: str  # of the batch and the model's inputs. Steps with equal shapes can be compared


class TimeSplit(msgspec.Struct, frozen=True):
    """Where the time of a user's step goes, from samples of the stack after the timed steps."""

    steps: Positive
    seconds: dict[str, Seconds]  # a step, by phase


class Record(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    id: str
    case: Case
    status: Status
    reason: str | None = None
    machine: Machine | None = None
    software: Software | None = None
    evidence: Evidence | None = None
    verification: Level = Level.REFERENCE
    why_no_twin: str | None = None
    unmoved: list[str] = []  # a subject's trainable tensors that never changed
    first_batch: int | None = None  # the samples that a subject's first batch seems to hold
    has_batches: bool = False
    uncounted: Uncounted | None = None
    late_variables: list[str] = []  # set inside a subject, after its framework was imported
    sources: dict[str, str] = {}  # a digest of each source file and small file that was read
    observed_axes: dict[str, Scalar] = {}  # those that a subject settles for itself
    flops_per_step: Count | None = None
    peak_flops_per_s: float | None = None  # of the device, in a large matrix product
    rounds: list[Round] = []
    log: str | None = None  # the end of a failed worker's output
    stacks: str | None = None  # where a stalled worker stood
    crashed_after: Positive | None = None  # steps of a first try, so that fewer were then timed
    crash: str | None = None  # the reason for that
    count_is_assumed: bool = False  # nothing confirms that a step holds `batch_size` samples
    description: str | None = None  # of what a script was seen to train
    weights_unseen: bool = False  # a script's weights could not be checked
    ends_after: Positive | None = None  # the steps of a script that ended while it was measured
    failed_resume: str | None = None  # why a resume could not add a round to the verified ones
    symptoms: Symptoms | None = None
    training: Comparison | None = None  # with its baseline
    time_split: TimeSplit | None = None
    ranks: Positive = 1

    @property
    def planned_case(self) -> Case:
        """The case as it was asked for, before the default threads and heap were filled in."""
        for threads in (self.case.threads, None):
            for heap in (self.case.heap, "steady"):
                case = msgspec.structs.replace(self.case, threads=threads, heap=heap)
                if case.id == self.id:
                    return case
        return self.case

    def __post_init__(self) -> None:
        for one in self.rounds:
            if any(epoch.seconds <= 0 for epoch in one.epochs):
                raise ValueError("an epoch took no time")
            steps, seconds = one.block_steps, one.block_seconds
            lengths = {len(seconds), len(one.block_rss_bytes), len(one.block_device_bytes)}
            lengths.add(len(one.block_samples))
            figures = [*steps, *seconds, *one.block_samples, *one.call_seconds]
            if lengths != {len(steps)} or not all(1e-10 < value < 1e15 for value in figures):
                raise ValueError("its blocks do not add up")
            if self.status == Status.OK and not one.block_steps:
                raise ValueError("it is ok, but has a round without timings")


class DataReading(msgspec.Struct, frozen=True, kw_only=True):
    """What was made of the user's data."""

    rows: int
    test_rows: int | None  # none if the file has no test split
    features: int
    classes: int
    label: str | None  # of a CSV
    left_out: list[str]
    divided_by: float

    def __str__(self) -> str:
        split = (
            f"and {self.test_rows:,} to test" if self.test_rows else "(a sixth held out to test)"
        )
        parts = [
            f"{self.rows:,} rows {split}, {self.features:,} features, {self.classes:,} classes"
        ]
        if self.label:
            parts.append(f"label column {self.label} (--label)")
            parts.append(f"left out: {', '.join(self.left_out) or 'none'} (--drop)")
        scaling = "not scaled" if self.divided_by == 1 else f"divided by {self.divided_by:g}"
        return "; ".join([*parts, f"{scaling} (--scale)"])


class LeverSearch(msgspec.Struct, kw_only=True):
    """What `faster` found, beside its records. A try is named by its value of the axis `levers`."""

    recommended: str | None = None
    best_same: str | None = None  # the best that trains the same, if the recommended one is close
    code: dict[str, str] = {}  # the lines that apply each try
    has_patch: bool = False  # those are patches, and the final rounds have run them
    compiling: list[str] = []  # the tries that are slow to build
    unchecked: list[str] = []  # the finalists for which the budget ended too soon
    skipped: list[str] = []  # the tries that the budget did not reach
    enough_budget_s: float = 0  # for a resume to go on with those
    has_levers: bool = True  # for the code's framework
    not_tried: dict[str, str] = {}  # the reason, by lever
    host_syncs: list[str] = []
    slow_lines: dict[str, Seconds] = {}  # a step, of the large costs that no lever touches


class Manifest(msgspec.Struct, kw_only=True):
    """What holds for a whole run."""

    format: int = FORMAT
    started: str
    commit: str | None = None
    commit_time: str | None = None
    dirty: bool | None = None
    sweep: Sweep
    directory: str | None = None  # in which the run began, relative to the run's folder
    cases: list[str]  # ids, in the order of the axes
    inputs: dict[str, str] = {}  # digests of the user's data and starting weights
    data: DataReading | None = None
    # A search chooses its cases as it goes. A watched run has timelines in place of case files.
    command: Literal["run", "tune", "faster", "watch"] = "run"
    search: LeverSearch | None = None  # of a finished `faster`
    machine: Machine | None = None  # none on a cluster, where each record names its own
    software: dict[str, Software] = {}  # by backend


def version_differences(old: dict[str, str], new: dict[str, str]) -> list[str]:
    shared = sorted(old.keys() & new.keys())
    return [f"{name} {old[name]} → {new[name]}" for name in shared if old[name] != new[name]]


def tuning_differences(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """Empty if either run has not stored these."""
    unset = dict.fromkeys([*old, *new], "unset")
    return version_differences(unset | old, unset | new) if old and new else []
