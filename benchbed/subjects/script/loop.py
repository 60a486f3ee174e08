"""Takes a script's steps in blocks, although the script owns its loop.

The end of a block's last step switches from the script to the worker. `forked.py` does that for a
script that the worker runs itself, and `launched.py` for one that another program has started.
"""

from abc import ABC, abstractmethod
from typing import Any

from benchbed import backends
from benchbed.observer.events import subscribe
from benchbed.observer.program import FRAMEWORKS, Observer
from benchbed.observer.seen import SeenStep
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed
from benchbed.subjects.user.stepper import now
from benchbed.subjects.user.tensors import find_weights

OTHER_THREAD = "the script trains on another thread than its main one, and cannot be paused"


class Loop(ABC):
    """Subscribe to the events of `observer` before the script goes on."""

    rank, ranks = 0, 1
    rank_watch: Any = None  # with several ranks

    def __init__(self, observer: Observer) -> None:
        self.imported: list[str] = []  # the frameworks, in the order in which the script began to
        self.observer = observer
        self.steps = observer.steps
        self.last_step_ended = 0.0  # by the clock of `now`
        self._block: list[SeenStep] = []
        self._wanted = 1
        self._failure: CaseFailed | None = None
        subscribe(
            {
                observer.importing: self._note_import,
                observer.imported: self._note_import,
                self.steps.ended: self._end_step,
                self.steps.misused: lambda why: self.refuse(CaseFailed(Status.CRASHED, why)),
                self.steps.unsupported: self._refuse_as_unsupported,
            }
        )

    @abstractmethod
    def _resume_script(self) -> None:
        """It returns once the script has paused or ended."""

    @abstractmethod
    def _pause_script(self) -> None: ...

    @abstractmethod
    def refuse(self, failure: CaseFailed) -> None:
        """Stop the script for good. An exception could be caught by the script itself."""

    def allowance(self, steps: int) -> int:
        """How many of so many steps this rank may take now. Call it before each `advance`."""
        return steps

    def gather(self, value: Any) -> list[Any]:
        """The value that each rank gives here, the lowest rank's first."""
        return [value]

    def _note_import(self, name: str) -> None:
        if name in FRAMEWORKS and name not in self.imported:
            self.imported.append(name)

    def advance(self, steps: int) -> list[SeenStep]:
        """Let the script take so many steps, or fewer if it ends. Raises CaseFailed if it fails."""
        self._wanted = steps
        if not (self._failure or self.steps.are_over or self._block):
            self._resume_script()
        if self._failure:
            raise self._failure
        block = self._block
        self._block = []
        return block

    def _end_step(self, step: SeenStep) -> None:
        self.last_step_ended = now()
        self._block.append(step)
        if len(self._block) >= self._wanted:
            self._pause_script()

    def _refuse_as_unsupported(self, reason: str) -> None:
        self.refuse(CaseFailed(Status.UNSUPPORTED, reason))

    def framework(self, loss: Any) -> str | None:
        """The one that trains, going by the finders, the loss and the weights."""
        if framework := self.steps.best_informed().framework:
            return framework
        for name in [*self.imported, "numpy"]:
            toolkit = backends.toolkit_of(name)
            if toolkit.is_tensor(loss) and name != "numpy":
                return name
            if find_weights(toolkit, self.steps.weights()):
                return name
        return None
