"""What `benchbed watch` stores. A change here is a change of format: see docs/format.md.

The observer writes these documents without this module, since it has only the standard library.
Times are seconds since the command began, on its own machine's monotonic clock.
"""

import msgspec

from benchbed.spec.ranks import RankFacts
from benchbed.spec.record import Count, Machine, Positive, Recompile, Seconds
from benchbed.spec.shortage import Shortage

FOLDER = "timeline"
START_UP, COMPILING, TRAINING, DATA = "start-up", "compiling", "training", "data"
EVALUATION, CHECKPOINTS, OTHER = "evaluation", "checkpoints", "other"
PARTS = (START_UP, COMPILING, TRAINING, DATA, EVALUATION, CHECKPOINTS, OTHER)
MODEL_AXIS = "model"  # counts the models of a program that trains several


class Stretch(msgspec.Struct, kw_only=True):
    """Consecutive steps. A training's first stretch is its first step and all the time before."""

    training: Count
    first_step: Positive
    began_s: Seconds
    steps: Positive
    seconds: Seconds
    samples: Count = 0
    tokens: Count | None = None
    parts: dict[str, float] = {}  # seconds. What they leave is training
    lines: dict[str, Seconds] = {}  # the slowest few, without evaluation and checkpoints
    longest_s: Seconds = 0  # of a single step
    gc_s: Seconds = 0
    loss: float | None = None
    learning_rate: float | None = None
    rss_bytes: Count | None = None
    held_bytes: Count | None = None  # the part of that which is not a file's cache
    device_bytes: Count | None = None

    @property
    def last_step(self) -> int:
        return self.first_step + self.steps - 1

    @property
    def ended_s(self) -> float:
        return self.began_s + self.seconds


def mean_step_s(stretches: list[Stretch]) -> float:
    return sum(one.seconds for one in stretches) / sum(one.steps for one in stretches)


class Growing(msgspec.Struct):
    """The variable that was last seen to grow the most."""

    name: str
    line: str | None
    bytes_per_step: float | None  # None where it keeps a graph, whose size is not known


class Training(msgspec.Struct, kw_only=True):
    """One model's training within a process. Its steps are counted from 1."""

    number: Count
    steps_before: Count = 0  # of the process
    framework: str = "numpy"
    device: str = "cpu"
    parameters: Count | None = None
    models: list[str] = []
    optimizers: list[str] = []
    batch_size: Count | None = None
    one_step: str | None = None
    uncounted: str | None = None
    planned_steps: int | None = None
    peak_device_bytes: Count | None = None
    device_size_bytes: Count | None = None
    weights_moved: bool = False
    weights_are_finite: bool = True
    weights_first_seen_at: Count | None = None
    weights_seen_at: Count | None = None
    loss_is_finite: bool | None = None
    not_finite_at: Count | None = None
    recompiles: list[Recompile] = []
    growing: Growing | None = None
    after: dict[str, float] | None = None  # the known parts of the time after its last step
    has_later_models: bool = False  # which were too many to get rows of their own
    rank_facts: RankFacts | None = None


class Stall(msgspec.Struct):
    step: Count  # the last one before it, counted over the process
    line: str
    may_wait_for_ranks: bool = False


class Error(msgspec.Struct):
    kind: str
    line: str | None
    is_out_of_memory: bool
    is_in_script: bool = True  # and not a launcher's report of it
    follows_other_rank: bool = False  # it has only lost its connection
    shortage: Shortage | None = None


class Process(msgspec.Struct, kw_only=True):
    launch: str
    host: str
    pid: int
    program: str
    seen_s: Seconds  # when this was written
    written: float  # the same, as a Unix time
    versions: dict[str, str] = {}
    rank: Count = 0
    ranks: Positive = 1
    trainings: list[Training] = []
    since_last_step: dict[str, float] = {}
    stalls: list[Stall] = []
    rss_bytes: Count | None = None
    model_calls: Count = 0
    has_ended: bool = False
    error: Error | None = None
    why_stopped: str | None = None  # watching, while the process went on
    latest: list[Stretch] = []  # those that are not yet in its file of stretches


class Stacks(msgspec.Struct):
    pid: int
    threads: list[list[str]]


class Launch(msgspec.Struct, kw_only=True):
    """One call of `watch`, on one machine."""

    id: str
    host: str
    pid: int  # benchbed's own
    program: str
    started: float  # a Unix time
    machine: Machine | None = None
    levers: str = "none"
    wall_s: Seconds | None = None  # once the command has ended
    exit_code: int | None = None  # minus the number of a signal
    was_out_of_memory: bool = False  # the kernel killed a process for memory meanwhile
    was_told_to_stop: bool = False  # by a signal, which a launcher may turn into any exit code


class Rank(msgspec.Struct, kw_only=True):
    """One process's part in a training, as it is read."""

    launch: Launch
    process: Process
    training: Training
    stretches: list[Stretch]
    is_running: bool
    began_s: float = 0.0
    ended_s: float = 0.0
    ends_command: bool = False  # nothing was trained after it

    @property
    def steps(self) -> int:
        return self.stretches[-1].last_step

    @property
    def ends_process(self) -> bool:
        return self.training is self.process.trainings[-1]


class Timeline(msgspec.Struct, kw_only=True):
    """One training, which gets one row."""

    ranks: list[Rank]  # the lowest first
    stacks: list[Stacks] = []

    @property
    def lead(self) -> Rank:
        """Ranks take their steps together, and the lowest one does the saving and logging. But if
        it was killed, another may have recorded more."""
        lowest = self.ranks[0]
        if lowest.is_running or lowest.process.has_ended:
            return lowest
        return max(self.ranks, key=lambda rank: rank.steps)
