"""The requests that a driver can make. Each docstring ends with the type of the answer.

A worker takes them in this order: `Prepare`, `Open`, any of those between, and `Close`.
`Diagnose` or `RecordTraining` stands in for all but the first. `SurveyBackend`, `MeasurePeak`,
`ReadPreamble`, `FindSubjects`, `FindMeans` and `TryScript` come alone, to a worker that is then
thrown away. A worker that will run a script gets `Confine` before anything else.

A script may end during any request. Every reply then says so. `WarmUp` and `Run` answer None if
they have no time to give, and the figures of any other pass over steps mean nothing.
"""

import msgspec

from benchbed.sandbox.policy import Policy
from benchbed.spec.protocol import Job, SubjectCode, Variables
from benchbed.spec.training import Replay


class Request(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    """A worker refuses what it does not know, since it would otherwise run another case."""


class Preload(Request):
    """For a fork server: set these variables, then import these modules. None."""

    modules: list[str]
    variables: dict[str, str]
    left_out: list[str]  # modules that seem not to be installed meanwhile


class Fork(Request):
    """For a fork server: start a worker on the descriptors sent along. Its process id."""

    folder: str  # the worker's working directory
    environment: dict[str, str]
    file_variables: Variables  # those that the user's file will set
    threads: int | None  # for libraries that read their count once, as they load


class Reap(Request):
    """For a fork server: wait for a worker's end. Its exit code."""

    pid: int


class SurveyBackend(Request):
    """Find the devices. Survey."""

    adapter: str
    code: SubjectCode | None


class ReadPreamble(Request):
    """Run the user's file as far as its first import of a framework. Preamble."""

    adapter: str
    code: SubjectCode


class FindSubjects(Request):
    """Import the user's file. SubjectFile."""

    adapter: str
    code: SubjectCode


class FindMeans(Request):
    """Find how this system can confine a script. Means."""

    own_folder: str
    tries_namespaces: bool


class Confine(Request):
    """Keep the process from the user's files and the network, for good. None, with the descriptor
    on which its system calls must be approved, if there is one."""

    policy: Policy


class TryScript(Request):
    """Run a script until it imports a framework, or until its first step. ScriptTrial."""

    command: list[str]
    adapter: str | None
    until_first_step: bool
    keras_backend: str | None = None  # the user's own, in place of any that the server has set


class ReadOrigin(Request):
    """What the process has imported so far. Origin."""


class Prepare(Request):
    """Set up the process and load the subject, which may decline the case. None."""

    job: Job


class Open(Request):
    """Build, compile and check. Opening."""

    cores: int | None = None  # its share, if other workers do the same meanwhile
    ends_after: int | None = None  # the steps of a script, if an earlier run has reached its end


class WarmUp(Request):
    """An untimed block, which also shows that the clock covers all the work. Seconds a step."""

    steps: int


class Run(Request):
    """A timed block, after `lead_in` untimed steps that refill the caches. Block."""

    steps: int
    lead_in: int = 0


class TimeCalls(Request):
    """Single steps, each synchronised. A list of their seconds."""

    count: int


class BeginMetering(Request):
    """Start the statistics, so that compiling and checking stay out of them. None."""


class EndMetering(Request):
    """Usage."""


class MeasureEnergy(Request):
    """Run untimed blocks of this many steps, while the GPU's counters are read. Usage."""

    steps: int


class CountAllocations(Request):
    """From a pass of its own. Allocations, or why there are none."""


class MeasureGrowth(Request):
    """From a pass of its own, in blocks of this many steps. Bytes a step, allocated and held."""

    steps: int


class Observe(Request):
    """Watch a few steps for their arithmetic, and for waits for the GPU. Observation."""


class FindSymptoms(Request):
    """Watch a few steps for bugs that raise no error. Symptoms, or None."""


class OfferLevers(Request):
    """How these levers relate to the code, or with no names all of them. A list of Offer."""

    names: list[str]


class ProfileMemory(Request):
    """Write memray's capture of a block. A list of MemoryLine."""

    path: str
    steps: int


class Collect(Request):
    """Run the cycle collector. The bytes that it freed."""


class Evaluate(Request):
    """Score, or None."""


class Snapshot(Request):
    """An npz file's bytes, or None."""


class Profile(Request):
    """Write a Chrome trace of a block. None."""

    path: str
    steps: int


class SampleTime(Request):
    """Find the phases and lines in which a block spends its time. A list of TimeSample."""

    steps: int
    waits_for_gpu: bool  # at each sample


class Close(Request):
    """Check again, after timed blocks of up to this many steps. Closing."""

    steps: int
    cores: int | None = None


class Diagnose(Request):
    """Build, and check every step of these epochs. Diagnosis."""

    epochs: int


class RecordTraining(Request):
    """Build, and record the first steps for a comparison with another run. Trace."""

    replay: Replay


class MeasurePeak(Request):
    """The best rate of a large matrix product in any of these precisions. FLOP/s, or None."""

    job: Job
    precisions: list[str]
