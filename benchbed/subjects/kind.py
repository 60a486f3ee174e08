"""What the driver needs to know about a kind of subject. Reading it imports no framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from benchbed.spec import Case
from benchbed.spec.case import AXES
from benchbed.spec.protocol import Declaration, Job
from benchbed.spec.record import DataReading
from benchbed.spec.sweep import Sweep

if TYPE_CHECKING:
    from benchbed.subjects.base import Phases, Subject

Axes = dict[str, list[Any]]
GENERAL_AXES = tuple(name for name, axis in AXES.items() if axis.general)


@dataclass
class Inputs:
    """The files that a sweep's workers read, checked and laid out for them."""

    data: Path | None = None
    init: Path | None = None
    digests: dict[str, str] = field(default_factory=dict)  # of what the user brought
    reading: DataReading | None = None


@dataclass
class Family:
    """Every point of these grids is a case on each of these backends and devices."""

    backends: list[str]
    devices: list[str] | None  # None stands for all that each backend finds
    grids: list[Axes]  # an axis that is not one of the kind's is the subject's own
    subject: str | None = None
    source: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # of Case, the same in all its cases


class Kind(ABC):
    """One kind of subject, such as the built-in model or a user's step."""

    axes: Sequence[str]  # the fields of Case that apply to it
    settings: Sequence[str]  # and those of Sweep
    worker_modules: Sequence[str]  # imported by the fork server, so that each worker need not

    # Whether it is checked against a reference. Without one, its cases can only be compared with
    # each other, and are watched for bugs that raise no error.
    has_reference = False
    # Whether benchbed sets up its process, to put the frameworks on equal terms. Otherwise it must
    # run as it would in plain Python, with whatever imports and threads it has.
    allows_process_settings = False
    default_variables: Mapping[str, str] = {}  # of its fork servers
    takes_levers = False
    # The untimed passes that it gets beside the count of its allocations, as fields of `Extras`.
    further_passes: Sequence[str] = ()
    has_hooks = False  # in its timed steps
    has_end = False  # it decides itself how many steps it takes
    sees_each_batch = False  # so its first batch is never several accumulated ones
    # Whether its axes come from the user's code or command, as declarations.
    declares_axes = False
    # Whether its steps may differ from each other, so that a long stretch of them must be timed.
    has_periodic_work = False
    # Whether its worker may decline a case, which says more than that a device is missing.
    may_decline_cases = False
    # The heap of a case that asks for none, where that is not the axis's default.
    usual_heap: Literal["default"] | None = None

    # Planning

    @abstractmethod
    def families(
        self, sweep: Sweep, inputs: Inputs, declarations: Sequence[Declaration], defaults: Axes
    ) -> list[Family]:
        """The sweep's cases. `defaults` replace the kind's usual values of some axes."""

    def declarations(self, sweep: Sweep) -> list[Declaration]:
        """Those that can be read without importing a file."""
        return []

    def check_cases(self, cases: list[Case], inputs: Inputs) -> None:  # noqa: B027
        """Raise BenchbedError for cases that cannot be run, before any worker starts."""

    def prepare_inputs(self, sweep: Sweep, scratch: Path, tell: Callable[[str], None]) -> Inputs:
        return Inputs()

    def source_file(self, sweep: Sweep) -> Path | None:
        return None

    @abstractmethod
    def files_for_node(self, sweep: Sweep, inputs: Inputs) -> dict[str, Path]:
        """The files that a cluster's node needs, by the names that they get there. A source file
        comes first."""

    def inputs_on_node(self, folder: Path) -> Inputs:
        """The inputs on a node that has unpacked those files into this folder."""
        return Inputs()

    # Running

    @abstractmethod
    def load(self, job: Job, phase: "Phases") -> "Subject":
        """In a worker: the subject, not yet built. Raises CaseFailed if it cannot run the case."""

    @abstractmethod
    def may_compile(self, sweep: Sweep) -> bool:
        """Whether the workers are likely to import the framework's compiler."""

    def chooses_threads(self, has_variable: bool) -> bool:
        """Whether the subject sets its own threads if the case asks for no number. `has_variable`
        tells whether its environment has a variable such as OMP_NUM_THREADS."""
        return False

    def likely_bytes(self, case: Case, inputs: Inputs) -> int | None:
        """A generous guess at the memory that a case takes, beside its framework's own."""
        return None

    @abstractmethod
    def longest_block(self, case: Case) -> int:
        """The most steps that one block may have."""

    @abstractmethod
    def steps_a_call(self, case: Case) -> int:
        """The steps that pytest-benchmark times as one call."""

    # What it is checked against

    def needs_twin(self, case: Case) -> bool:
        """Whether the case is checked against a run of the same code on the CPU."""
        return False

    @abstractmethod
    def precisions(self, case: Case) -> list[str]:
        """The arithmetic that the case may use. The fastest sets its device's peak rate."""

    # Searching

    @abstractmethod
    def rows(self, case: Case, inputs: Inputs) -> int | None:
        """The samples in its training data, if that is known before it runs."""

    @abstractmethod
    def check_tunable(self, sweep: Sweep, declarations: Sequence[Declaration]) -> None:
        """Raise BenchbedError if `tune` has nothing to search for in this sweep."""

    # Naming

    @abstractmethod
    def describe(self, axes: Mapping[str, Any], has_own_data: bool) -> str:
        """What a case with these axes measures, for the first line of a summary."""

    def how_to_state_samples(self, has_batches: bool) -> str:
        """A clause such as "call this", for a kind whose samples cannot always be counted."""
        raise NotImplementedError

    def how_to_set_batch_size(self) -> str:
        return "give it with --batch-size"
