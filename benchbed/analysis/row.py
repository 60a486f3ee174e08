"""A row: one case's axes, figures and provenance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from benchbed.analysis.heap_luck import HeapLuck
from benchbed.spec.case import AXES, Case
from benchbed.spec.metrics import Figures
from benchbed.spec.ranks import RankUse
from benchbed.spec.record import Record
from benchbed.stats.speedups import LogSpeeds, Noise

if TYPE_CHECKING:
    from benchbed.analysis.watched.course import Course

_NO_COLUMN = {"column": False}
SAMPLES = "samples"


@dataclass(kw_only=True, eq=False)
class Row(Figures):
    axes: dict[str, Any] = field(default_factory=dict, metadata=_NO_COLUMN)
    extra: dict[str, Any] = field(default_factory=dict, metadata=_NO_COLUMN)  # of a point to plot
    status: str = ""
    reason: str | None = None
    technique: str | None = None
    findings: list[str] = field(default_factory=list)
    verified: bool = False
    allocs_estimated: bool | None = None
    gpu_throttled: bool | None = None
    contention: str | None = None
    unmeasured: dict[str, str] | None = None
    name: str | None = None
    id: str | None = None
    run: str | None = None
    data: str | None = None
    init: str | None = None
    machine: str | None = None
    versions: dict[str, str] | None = None
    code: str | None = None
    started: str | None = None
    commit: str | None = None
    commit_time: str | None = None
    verification: str | None = None
    verification_note: str | None = None  # why a subject off the CPU has no twin
    own_axes: list[str] = field(default_factory=list)  # the names of a subject's own
    tuning: dict[str, str] | None = None
    first_timed_step: int | None = None  # of a user's code, which all the rounds cover
    last_timed_step: int | None = None
    timed_passes: float | None = None  # over its batches; 0 if the first pass did not end
    speed_note: str | None = None  # why the case is not ranked
    compiled_beside: int | None = None  # other cases that were built while `compile_s` ran
    description: str | None = None  # of what a script was seen to train
    training: str | None = None  # whether it trains like its baseline
    training_note: str | None = None
    levers: str | None = None  # where the case has that axis, `axes` holds it too
    ranks: int = 1

    # What findings and comparisons need, and is no column:
    heap_luck: HeapLuck | None = field(default=None, metadata=_NO_COLUMN)
    log_speeds: LogSpeeds = field(default_factory=dict, metadata=_NO_COLUMN)
    unit: str = field(default=SAMPLES, metadata=_NO_COLUMN)  # of those speeds
    drift: float | None = field(default=None, metadata=_NO_COLUMN)  # late ÷ early time
    has_own_batch_size: bool = field(default=False, metadata=_NO_COLUMN)  # no axis chose it
    has_own_threads: bool = field(default=False, metadata=_NO_COLUMN)
    grows_on_device: bool | None = field(default=None, metadata=_NO_COLUMN)  # None if not known
    noise: Noise = field(default=Noise(), metadata=_NO_COLUMN)
    baseline: "Row | None" = field(default=None, metadata=_NO_COLUMN, repr=False)
    course: "Course | None" = field(default=None, metadata=_NO_COLUMN, repr=False)  # if watched
    record: Record | None = field(default=None, metadata=_NO_COLUMN, repr=False)

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any]) -> "Row":
        row, own = cls(), columns.get("own_axes") or ()
        for name, value in columns.items():
            if name in AXIS_COLUMNS or name in own:
                row.axes[name] = value
            elif name in _FIELDS and value is not None:
                setattr(row, name, value)
            else:
                row.extra[name] = value
        return row

    @classmethod
    def of_case(cls, case: Case) -> "Row":
        return cls(axes=case.axes, own_axes=[name for name, _ in case.own_axes])

    def to_columns(self, names: Sequence[str]) -> dict[str, Any]:
        """As users get it, in frames and JSON."""
        return {name: self.get(name) for name in names}

    def get(self, column: str) -> Any:
        """For a column that is chosen at run time."""
        if column in self.axes:
            return self.axes[column]
        return getattr(self, column) if column in _FIELDS else self.extra.get(column)

    @property
    def subject(self) -> str | None:
        return self.axes.get("subject")

    @property
    def backend(self) -> str | None:
        return self.axes.get("backend")

    @property
    def device(self) -> str | None:
        return self.axes.get("device")

    @property
    def batch_size(self) -> int:
        """0 where it is not known."""
        return self.axes.get("batch_size") or 0

    @property
    def on_gpu(self) -> bool:
        return str(self.device).startswith("gpu")

    @property
    def rank_uses(self) -> list[RankUse]:
        """In the first round of a job with several ranks."""
        return self.record.rounds[0].usage.ranks if self.record and self.record.rounds else []

    @property
    def is_ranked(self) -> bool:
        """Whether it has a speed that may be compared with other rows' speeds."""
        return bool(self.log_speeds or self.samples_per_s) and not self.speed_note

    @property
    def seconds(self) -> float | None:
        """The time by which runs are compared: of a step, or else of whatever was timed."""
        return self.step_s or self.train_s


_FIELDS = dict.fromkeys(one.name for one in fields(Row) if one.metadata.get("column", True))
AXIS_COLUMNS = ("subject", "source", *AXES)
# Scripts may read a CSV by position, so a new column goes at the end of this list. In a CSV these
# follow a subject's own axes, which may also keep their names.
ADDED_COLUMNS = (
    "tokens_per_s",
    "first_timed_step",
    "last_timed_step",
    "timed_passes",
    "speed_note",
    "compiled_beside",
    "description",
    "training",
    "training_note",
    "levers",
    "block_size",
    "wall_s",
    "training_share",
    "ranks",
    "scaling_efficiency",
)
FIRST_COLUMNS = tuple(
    name
    for name in dict.fromkeys(
        [*AXIS_COLUMNS, "status", "reason", "technique", "findings", *_FIELDS]
    )
    if name not in ADDED_COLUMNS
)
COLUMNS = (*FIRST_COLUMNS, *ADDED_COLUMNS)
