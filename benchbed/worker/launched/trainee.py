"""A process of a launched job. It prepares a case before the script builds anything, and answers
the launcher's requests if it turns out to train."""

import faulthandler
import os
import pickle
import random
import socket
import sys
import traceback
from functools import partial
from importlib import import_module
from multiprocessing import current_process
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from benchbed.observer.environment import spare_children
from benchbed.observer.events import subscribe
from benchbed.observer.ranks import announced_rank, rank_and_ranks
from benchbed.probes import sources
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import Phase, Reply
from benchbed.subjects.base import Phases
from benchbed.subjects.failures import failure_of
from benchbed.subjects.script.launched import LaunchedLoop
from benchbed.subjects.script.subject import ScriptSubject
from benchbed.subjects.script.trial import framework_and_device
from benchbed.worker import stalls
from benchbed.worker.launched import messages
from benchbed.worker.session import Session

if TYPE_CHECKING:
    from benchbed.worker.launched.entry import Entry


class Trainee:
    def __init__(self, entry: "Entry") -> None:
        self._entry = entry
        self._connection: Connection | None = None
        self._tell = partial(messages.tell, entry.address)
        phases = Phases(self._announce, partial(self._tell, messages.SLOW))
        self._session = Session(phases, entry.clocks)
        if entry.settings["shares_ports"]:
            subscribe({entry.observer.imported: self._use_own_ports})
        self.loop = LaunchedLoop(entry.observer, self, phases.report)
        job, replay = pickle.loads(Path(entry.folder, messages.PLAN).read_bytes())
        self._is_trial = job is None
        if job:
            subject = ScriptSubject(job, phases, self.loop, replay)
            subject.seed = (job.case.seed + _likely_rank()) % 2**32
            np.random.seed(subject.seed)
            if random.getstate() == entry.first_random_state:
                random.seed(subject.seed)
            self._session.adopt(job, subject)

    def _use_own_ports(self, framework: str) -> None:
        if framework == "torch":
            import_module("benchbed.observer.torch.ports").use_own_ports(Path(self._entry.folder))

    def _send(self, *message: Any) -> None:
        assert self._connection
        self._connection.send_bytes(messages.encoded(message))

    def _ask(self, *message: Any) -> Any:
        assert self._connection
        self._send(*message)
        return pickle.loads(self._connection.recv_bytes())

    def _announce(self, phase: Phase, _: bool) -> None:
        if self._connection:
            self._send(messages.PHASE, phase)

    def allowance(self, steps: int) -> int:
        return self._ask(messages.STEPS, steps)

    def gather(self, value: Any) -> list[Any]:
        return self._ask(messages.GATHER, value)

    def end_without_step(self, seen: str, framework: str | None) -> None:
        self._tell(messages.ENDED, seen, framework)

    def fail_without_step(self, failure: CaseFailed, ends_job: bool) -> None:
        rank, ranks = rank_and_ranks()
        known = rank if ranks > 1 else announced_rank() if _has_peers() else None
        self._tell(messages.FAILED, failure.status, failure.reason, known, ends_job)

    def serve(self) -> None:
        """On the worker's thread, once the script has taken its first step."""
        try:
            self._join()
            while True:
                assert self._connection
                self._send(messages.DONE, self._reply(*pickle.loads(self._connection.recv_bytes())))
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def _join(self) -> None:
        spare_children()
        crash_file = messages.crash_file(self._entry.folder, os.getpid())
        faulthandler.enable(os.open(crash_file, os.O_WRONLY | os.O_CREAT))
        if file := getattr(sys.modules["__main__"], "__file__", None):
            sources.note(os.path.abspath(file))  # noqa: PTH100
        ours, theirs = socket.socketpair()
        stalls.stand_by(ours.detach(), self._session.current_step)
        with theirs:
            self._connection = messages.connect(self._entry.address, [theirs.fileno()])
        rank, ranks = rank_and_ranks()
        joining: dict[str, Any] = {"rank": rank, "ranks": ranks, "pid": os.getpid()}
        if self._is_trial:
            (first,) = self.loop.advance(1)
            joining["framework"], joining["device"] = framework_and_device(self.loop, first)
        self._send(messages.JOINED, joining)

    def _reply(self, owner: str, method: str, arguments: list[Any]) -> Reply:
        session = self._session
        try:
            with session.clocks.running():
                function = getattr(session if owner == "Session" else session.subject, method)
                reply = Reply(result=function(*arguments))
        except Exception as error:
            if not isinstance(error, CaseFailed):
                traceback.print_exc()
            failure = error if isinstance(error, CaseFailed) else failure_of(error)
            reply = Reply(failure=(failure.status, failure.reason))
        reply.ended_after, reply.sources = session.ended_after(), sources.newly_imported()
        return reply


def _has_peers() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1"


def _likely_rank() -> int:
    """Under plain Python, ranks that set no seed draw different numbers. So they do here."""
    number = current_process().name.rpartition("-")[2]
    return announced_rank() or (int(number) - 1 if number.isdigit() else 0)
