"""What is alive when a step's tensors take most memory. All sizes are in bytes."""

from pathlib import Path

import msgspec

from benchbed.observer.memory import roles

ROLE_NAMES = {role: role for role in (*roles.MAIN, *roles.OTHERS)} | {
    roles.OPTIMIZER: "optimiser state",
    roles.WORKSPACES: "libraries' workspaces",
    roles.ARRAYS: "weights and data",
    roles.UNSPLIT: "made and dropped in a step",
}


class SourceLine(msgspec.Struct):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


class HeldAt(msgspec.Struct):
    """The tensors that one line has made."""

    file: str
    line: int
    function: str
    bytes: int
    caller: SourceLine | None = None  # the line that called the model, if this one is inside it

    def __str__(self) -> str:
        own = SourceLine(self.file, self.line, self.function)
        return f"{own}, called from {self.caller}" if self.caller else str(own)


class Level(msgspec.Struct):
    allocation: int  # counted from the start of the step
    phase: str
    parts: dict[str, int]


class MemoryPeak(msgspec.Struct, kw_only=True):
    """Without a `phase` the step was not traced, and only `bytes` and `parts` are known."""

    bytes: int
    parts: dict[str, int]  # by role, with `other` split up
    on_gpu: bool = False
    phase: str | None = None
    step: int | None = None
    phases: dict[str, int] = {}  # the highest level in each
    evaluation_graphs: int = 0  # the activations that calls in evaluation mode have kept
    modules: dict[str, int] = {}  # the largest ones
    lines: list[HeldAt] = []  # that made the most
    kept: list[HeldAt] = []  # a step, by the lines whose tensors pile up
    course: list[Level] = []  # through the step of the peak
    awaited_until: int | None = None  # the last step that was watched for a script's evaluation
    ran_eagerly: bool = False  # although it is compiled
    reserved_bytes: int | None = None  # by a GPU's allocator, at the peak
    allocator_peak_bytes: int | None = None  # by the allocator's own count, in all the steps
    snapshot: str | None = None  # the file for torch's viewer

    @property
    def roles(self) -> dict[str, int]:
        main = {role: self.parts.get(role, 0) for role in roles.MAIN}
        return main | {"other": self.bytes - sum(main.values())}


def with_step(lasting: dict[str, int], device_peak: int | None, passing: int | None) -> dict:
    """The parts of a peak, from what outlives a step, and either a GPU's own peak or the most that
    a step takes on top."""
    rest = device_peak - sum(lasting.values()) if device_peak else passing
    return lasting | {roles.UNSPLIT: rest} if rest and rest > 0 else lasting
