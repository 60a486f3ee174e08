"""What driver and worker say to each other."""

from pathlib import Path
from typing import Any, Literal

import msgspec

from benchbed.spec import Case, Device, Evidence, Status
from benchbed.spec.case import Scalar
from benchbed.spec.ranks import RankFacts
from benchbed.spec.record import Check, Churn, Level, Recompile, Software, Uncounted
from benchbed.spec.text import format_bytes
from benchbed.spec.training import Comparison, Symptoms

PROTOCOL = 11  # raise it when two releases could misread each other

# Taking steps is "running". The others get the longer timeout. A script is "starting" until it has
# taken its first step.
Phase = Literal["running", "starting", "compiling", "checking"]
STEP_MARK = "The current step is "  # a stalled worker writes this after its stacks
# What the driver may ask on the socket for the stacks, before it ends a worker.
ASKS_STEP, ASKS_EXCESS = b"?", b"!"
EXCESS_MARK = "It is out of memory: "
NO_STEP_ADVICE = (
    "benchbed finds steps by the gradients of torch, TensorFlow, Keras and JAX. In any other loop, "
    "call benchbed.mark(loss, samples=n) after each step"
)
# The reason with which a worker gives up a script that it runs itself. The driver then launches it.
NEEDS_LAUNCH = "the script trains in other processes"
# Names the folder in which a worker's `multiprocessing` keeps its sockets.
SOCKETS_VARIABLE = "BENCHBED_SOCKETS"


class Reply(msgspec.Struct, omit_defaults=True):
    """A result, a failure, or word of a new phase while the result is still to come."""

    result: Any = None
    failure: tuple[Status, str] | None = None
    ended_after: int | None = None  # the steps that a script has taken, once it has ended
    phase: Phase | None = None
    # It needs the cores to itself. The driver pauses the other workers and sends an empty object.
    # They stay paused until the next reply.
    wants_quiet: bool = False
    slow_start: tuple[str, bool] | None = None  # a sentence, and whether waiting on is of no use
    joined: tuple[int, int] | None = None  # a rank and its process, with a socket for its stacks
    sources: dict[str, str] = {}  # digests of the user's files imported since the last reply


class SubjectCode(msgspec.Struct, frozen=True):
    """Where a worker finds a user's subjects."""

    file: str | None
    function: bytes | None


class Declaration(msgspec.Struct):
    """A subject, as its decorator and its signature describe it."""

    name: str
    axes: dict[str, list[Scalar]]
    parameters: list[str]
    required: list[str]  # the parameters without a default
    command: list[str] | None = None  # of a script, whose parameters are its placeholders


Variables = dict[str, str | None]  # changes to the environment, in which None unsets a variable


class Fork(msgspec.Struct):
    """How a fork server is to start a worker."""

    folder: str  # the worker's working directory
    environment: dict[str, str]
    file_variables: Variables  # those that the user's file will set
    threads: int | None  # for libraries that read their count once, as they load


class Preamble(msgspec.Struct):
    """What a user's file does before it first imports a framework."""

    variables: Variables
    framework: str | None  # None if the file ends without importing one


class SubjectFile(msgspec.Struct):
    """What importing the whole of a user's file showed."""

    declarations: list[Declaration]
    variables: Variables


class ScriptTrial(msgspec.Struct, kw_only=True):
    """What starting a script showed. None stands for what it did not get to."""

    early_variables: Variables = {}  # set before its first import of a framework
    framework: str | None = None
    has_stepped: bool = False
    device: str | None = None


class Job(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    adapter: str
    case: Case
    code: SubjectCode | None
    command: list[str] | None = None  # of a script, with its placeholders filled in
    keras_backend: str | None = None  # the script's value of KERAS_BACKEND
    launch: Variables | None = None  # for a command that the worker starts, and does not run itself
    by_epochs: bool
    data: str | None  # the folder of prepared arrays
    init: str | None
    exchange: str  # a folder that the sweep's workers share
    case_id: str
    writable: list[str] = []  # the paths under which a script's writes are real
    stats: bool
    memory_limit: int | None
    pinned_cpu: int | None
    sets_threads: bool  # false where the user's own variables choose the number of threads
    levers: list[str] | None = None  # None unless the case has that axis
    versions: dict[str, str] = {}  # of source files, by their paths, that run in their place
    has_fixed_threads: bool = False  # the case asks for a number of threads
    is_probed: bool = False  # another worker has just passed the opening checks
    shared_caches: list[str] = []  # the variables of those that all the cases use
    traces_memory: bool = False  # from the first step on

    @property
    def compile_cache(self) -> Path:
        """A case's later rounds reuse what its first compiled, and no other case does."""
        return Path(self.exchange, "compiled", self.case_id)


class Origin(msgspec.Struct, kw_only=True):
    software: Software
    adapter_module: str
    modules: dict[str, str]  # files by module name, libraries left out
    borrowed: dict[str, str] = {}  # in a gate: those of the repository that git does not hold
    opened: list[str] = []  # in a gate: the files that it read and that are named like changed ones


class Survey(msgspec.Struct, kw_only=True):
    devices: list[Device]
    why_no_gpu: str | None
    origin: Origin


class Opening(msgspec.Struct, kw_only=True):
    evidence: Evidence | None = None
    verification: Level = Level.REFERENCE
    wants_fresh_start: bool = False  # the checks have changed what it would learn
    checks: list[Check] = []
    first_batch: int | None = None
    observed_axes: dict[str, Scalar] = {}
    start_s: float
    compile_s: float  # with `start_s`, and `compiling_steps` steps
    compiling_steps: int
    first_predict_s: float | None = None
    flops_per_step: int | None = None
    trains: bool = True
    may_end: bool = False  # it runs its own loop, with whatever that does between passes
    prefetches: bool = False  # other threads or processes work for it, so it needs long turns
    device_bytes: int | None = None  # reserved on a GPU
    steps_taken: int = 0
    has_batches: bool = False
    restarts_batches: bool = False
    pass_steps: int | None = None
    late_variables: list[str] = []
    description: str | None = None
    weights_unseen: bool = False
    ranks: int = 1


class Closing(msgspec.Struct, kw_only=True):
    checks: list[Check] = []
    unmoved: list[str] = []
    uncounted: Uncounted | None = None
    count_is_assumed: bool = False
    missed_updates: bool = False
    stopped_updating: bool = False
    loss_curve: list[tuple[int, float]] = []


class Observation(msgspec.Struct, kw_only=True):
    """What watching a few untimed steps showed."""

    flops_per_step: int | None = None
    why_no_flops: str | None = None
    host_syncs: list[str] = []


class Block(msgspec.Struct, kw_only=True):
    steps: int
    seconds: float
    loss: float  # the mean
    samples: int = 0
    tokens: int | None = None
    first_step: int | None = None
    pass_steps: int | None = None
    ends_epoch: bool = False
    input_wait_s: float | None = None
    evaluation_s: float = 0.0
    recompile_s: float | None = None
    recompiles: list[Recompile] = []
    rss_bytes: int | None = None
    device_bytes: int | None = None
    churn: Churn | None = None


class MemoryLine(msgspec.Struct):
    """What one line of source asks of the host's allocator."""

    file: str
    line: int
    function: str
    bytes_per_step: float
    allocs_per_step: float
    held_bytes_per_step: float


OTHER_PHASE = "everything else"
HOOKS_PHASE = "benchbed's hooks"
COMMUNICATION_PHASE = "communication"


class TimeSample(msgspec.Struct):
    """The time that a block of steps spent in one phase, on one line of the user's code."""

    phase: str
    file: str | None
    line: int
    function: str
    seconds: float
    steps: list[int] = []  # in which it was seen, counted from the first step of the process
    callers: list[tuple[str, int, str]] = []  # the user's frames around it, outermost first
    rank: int | None = None  # of several


class Score(msgspec.Struct, kw_only=True):
    """On the host's test labels. Precision, recall and F1 are means over the classes.

    A user's `score` function gives the accuracy alone.
    """

    accuracy: float
    mean_precision: float | None = None
    mean_recall: float | None = None
    f1: float | None = None
    classes_predicted: int | None = None
    confusion: list[list[int]] | None = None  # a row for each true class


class Diagnosis(msgspec.Struct, kw_only=True):
    steps: int = 0
    verification: Level = Level.REFERENCE
    evidence: Evidence | None = None
    score: Score | None = None
    left_at_step: int | None = None
    left_at_layer: str | None = None
    first_non_finite: str | None = None
    faults: dict[str, str] = {}  # sentences, by code
    warnings: dict[str, str] = {}  # the same for findings that do not fail the case
    notes: list[str] = []
    description: str | None = None
    trains: bool = True
    weights_unseen: bool = False
    device_bytes: int | None = None
    first_loss: float | None = None
    last_loss: float | None = None
    loss_curve: list[tuple[int, float]] = []
    trainable_parameters: int | None = None
    frozen_parameters: int | None = None
    symptoms: Symptoms | None = None
    ranks: list[RankFacts] = []


class Verification(msgspec.Struct):
    """What `benchbed verify` found of one case."""

    case: Case
    found: Diagnosis
    training: Comparison | None = None

    @property
    def status(self) -> str:
        statuses = [code for code in self.found.faults if code in set(Status)]
        if statuses:
            return statuses[-1]
        return (Status.WRONG_RESULT if self.found.faults else Status.OK).value

    @property
    def reason(self) -> str | None:
        return "; ".join(self.found.faults.values()) or None

    @property
    def findings(self) -> list[str]:
        codes = [code for code in self.found.faults if code not in set(Status)]
        return [*codes, *self.found.warnings]

    def to_columns(self) -> dict[str, Any]:
        found = self.found
        score = msgspec.structs.asdict(found.score) if found.score else {}
        columns = self.case.axes | {
            "status": self.status,
            "reason": self.reason,
            "findings": self.findings,
            "verification": found.verification.value if self.status == Status.OK else None,
            "steps": found.steps,
            **dict.fromkeys(Score.__struct_fields__) | score,
            "left_at_step": found.left_at_step,
            "left_at_layer": found.left_at_layer,
            "first_non_finite": found.first_non_finite,
            "notes": found.notes,
            "description": found.description,
        }
        added = {
            "first_loss": found.first_loss,
            "last_loss": found.last_loss,
            "trainable_parameters": found.trainable_parameters,
            "frozen_parameters": found.frozen_parameters,
            "training": self.training and self.training.verdict.value,
            "training_note": self.training and self.training.note,
        }
        # A subject's own axis may already have one of these names.
        return columns | {name: value for name, value in added.items() if name not in columns}


def over_limit(used: int, limit: int) -> str:
    """The worker sees this between blocks, and the driver during one."""
    return f"{format_bytes(used)} in use, over the limit of {format_bytes(limit)}"
