"""Why memory has run out, and what is most likely to help. All sizes are in bytes."""

from enum import Enum, auto

import msgspec

from benchbed.observer.memory import ledger, roles
from benchbed.observer.memory.shortage import BUILDING
from benchbed.spec.memory import ROLE_NAMES
from benchbed.spec.text import format_bytes, joined

_OWN_CONTEXT = 2**30  # CUDA and its libraries take up to about this much in each process
_NOTABLE, _LARGE, _MOST = 0.1, 0.25, 0.5  # shares of the memory
_LEAST_LISTED = 0.01
_FIRST_STEPS = 2  # once these have been taken, the usual batch is known to fit


class Cause(Enum):
    OTHER_PROCESS = auto()
    LEAK = auto()
    MODEL = auto()
    FRAGMENTATION = auto()
    UPDATE = auto()
    GRAPHS_IN_EVALUATION = auto()
    EVALUATION = auto()
    DATA = auto()
    BATCH = auto()
    REQUEST = auto()
    UNKNOWN = auto()


class Shortage(msgspec.Struct, kw_only=True):
    on_gpu: bool
    activity: str  # a phase, or BUILDING
    steps: int  # that were completed
    builds_graph: bool = False  # in an evaluation
    requested: int | None = None
    in_use: int | None = None
    limit: int | None = None  # for this process
    card: int | None = None  # its size, or that of the host's memory
    free: int | None = None  # on the card
    unused: int = 0  # reserved by the allocator
    parts: dict[str, int] = {}  # by role
    least: int = 0  # that the training needs at any batch size, as far as that is known
    growth_per_step: int = 0
    grown: int = 0  # in all the steps so far
    keeper: str | None = None  # the variable that has grown
    keeping_line: str | None = None

    @property
    def held(self) -> int:
        return self.in_use or sum(self.parts.values())

    @property
    def wanted(self) -> int:
        return self.held + (self.requested or 0)

    @property
    def capacity(self) -> int | None:
        return min(filter(None, (self.limit, self.card)), default=None)

    @property
    def foreign(self) -> int:
        """What is held on the card outside this allocator and this process's context."""
        if self.card is None or self.free is None:
            return 0
        return max(0, self.card - self.free - self.held - self.unused - _OWN_CONTEXT)

    @property
    def cause(self) -> Cause:
        capacity = self.capacity
        if capacity and self.least > capacity:
            return Cause.MODEL
        if capacity and self.requested and self.wanted <= capacity:
            is_allowed = self.wanted + self.unused <= capacity
            if is_allowed and self.foreign >= _NOTABLE * capacity:
                return Cause.OTHER_PROCESS
            if self.unused >= _NOTABLE * capacity:
                return Cause.FRAGMENTATION
        is_batch_innocent = self.steps > _FIRST_STEPS or self.activity == ledger.ELSEWHERE
        is_beyond_all = capacity and (self.requested or 0) > capacity
        if is_beyond_all and is_batch_innocent and self.activity != ledger.EVALUATION:
            return Cause.REQUEST
        if self.grown >= _LARGE * self.wanted > 0:
            return Cause.LEAK
        return self._cause_by_activity()

    def _cause_by_activity(self) -> Cause:
        def share(role: str) -> float:
            return self.parts.get(role, 0) / max(1, self.wanted)

        if self.activity == ledger.EVALUATION:
            return Cause.GRAPHS_IN_EVALUATION if self.builds_graph else Cause.EVALUATION
        if share(roles.DATA) >= _MOST:
            return Cause.DATA
        if self.activity == BUILDING:
            return Cause.MODEL
        if self.activity == ledger.UPDATE and self.least >= _MOST * self.wanted:
            return Cause.UPDATE
        is_in_step = self.activity in (ledger.FORWARD, ledger.BACKWARD)
        return Cause.BATCH if is_in_step or share(roles.ACTIVATIONS) >= _NOTABLE else Cause.UNKNOWN

    def explain(self) -> str:
        """What held the memory, the cause and the remedy."""
        return " ".join(filter(None, [self._holders(), self._remedy()]))

    def describe_request(self) -> str | None:
        if not self.requested:
            return None
        words = f"a request for {format_bytes(self.requested)} failed on the "
        words += "GPU" if self.on_gpu else "host"
        amounts = [f"{format_bytes(self.in_use)} in use"] if self.in_use is not None else []
        if capacity := self.capacity:
            name = "a total" if capacity == self.card else "a limit"
            amounts.append(f"{name} of {format_bytes(capacity)}")
        return f"{words}, with {joined(amounts)}" if amounts else words

    def _holders(self) -> str | None:
        listed = []
        for role, size in sorted(self.parts.items(), key=lambda part: -part[1]):
            if size >= _LEAST_LISTED * self.held:
                listed.append(f"{ROLE_NAMES.get(role, role)} ({format_bytes(size)})")
        if not listed:
            return None
        words = f"It held {joined(listed, most=len(listed))}."
        if self.held - sum(self.parts.values()) >= _NOTABLE * self.held:
            others = "" if self.on_gpu else "Python, its libraries and "
            words += f" The rest went to {others}tensors that were just being computed."
        return words

    def _remedy(self) -> str:
        match self.cause:
            case Cause.OTHER_PROCESS:
                return (
                    f"Another process, or another framework in this one, holds about "
                    f"{format_bytes(self.foreign)} of the card. Find it with nvidia-smi, or choose "
                    "another GPU."
                )
            case Cause.LEAK:
                return f"This is a leak: {self._leak()}"
            case Cause.MODEL:
                need = ""
                if self.capacity and self.least > self.capacity:
                    need = f", since it needs at least {format_bytes(self.least)}"
                    need += "" if self.on_gpu else " with Python and its libraries"
                return (
                    f"The model cannot fit at any batch size{need}. Use a smaller model, a lower "
                    "precision for its weights, or an optimiser with less state."
                )
            case Cause.FRAGMENTATION:
                return (
                    f"The memory is fragmented: {format_bytes(self.unused)} is reserved but "
                    "unused, in pieces that are too small. Set "
                    "PYTORCH_ALLOC_CONF=expandable_segments:True."
                )
            case Cause.UPDATE:
                return (
                    "The optimiser's update ran out, so a smaller batch will not help. Give it "
                    "fused=True, which needs no temporaries, or use a smaller model."
                )
            case Cause.GRAPHS_IN_EVALUATION:
                return (
                    "The evaluation keeps activations for a backward pass. Run it under "
                    "torch.no_grad()."
                )
            case Cause.EVALUATION:
                return (
                    "The evaluation ran out. Give it a smaller batch, or keep fewer of its outputs."
                )
            case Cause.DATA:
                remedy = "Keep the data set on the host" if self.on_gpu else "Load it in pieces"
                return f"Data takes most of the memory. {remedy}, or use a smaller batch."
            case Cause.BATCH:
                later = (
                    f" for step {self.steps + 1:,}"
                    if self.steps > _FIRST_STEPS and self.requested
                    else ""
                )
                return (
                    f"Most likely the batch is too large{later}. Use a smaller one, and accumulate "
                    "gradients to train the same."
                )
            case Cause.REQUEST:
                return "That request alone is more than there is, so check the sizes on that line."
        return "The model does not seem to be the cause, so look at what that line loads or makes."

    def _leak(self) -> str:
        words = f"each step keeps another {format_bytes(self.growth_per_step)}."
        if not self.keeper:
            return f"{words} `benchbed profile --memory` names the line."
        place = f", at {self.keeping_line}" if self.keeping_line else ""
        return f"{words} `{self.keeper}` grows with it{place}. Store less in it."
