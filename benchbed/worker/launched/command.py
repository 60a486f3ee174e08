"""Starts a launched job's command, and finds the processes that train."""

import contextlib
import json
import os
import pickle
import shlex
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

from benchbed.observer import environment as observing
from benchbed.observer.ranks import is_about_lost_peer
from benchbed.probes import environment, sources
from benchbed.sandbox import linux
from benchbed.sandbox.entry import short_name_for
from benchbed.sandbox.family import family_of, is_alive
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import NO_STEP_ADVICE, Job, Variables
from benchbed.spec.script import split_variables
from benchbed.spec.text import listed
from benchbed.spec.training import Replay
from benchbed.subjects.script import surroundings
from benchbed.subjects.script.command import read_program
from benchbed.subjects.script.patience import PATIENCE_S, Report
from benchbed.worker.launched import messages
from benchbed.worker.launched.entry import SUBSCRIBER

_POLL_S = 0.1
_GRACE_S = 0.5  # for the other ranks' failures, of which one may be the cause
_UNOBSERVED = (
    "It cannot see into a container, or into a Python that is started with -I or -E or whose "
    "PYTHONPATH is replaced. In a shell script, extend it: PYTHONPATH=src:$PYTHONPATH"
)


class Plan(NamedTuple):
    """What each process is to prepare. A trial has no job."""

    job: Job | None = None
    replay: Replay | None = None


@dataclass
class Joining:
    """What a process says of itself at its first step."""

    connection: Connection
    stacks: int  # a descriptor, on which it dumps them
    rank: int
    ranks: int
    pid: int
    framework: str | None = None
    device: str | None = None


def likeliest_cause(failures: list[tuple[int | None, CaseFailed]]) -> CaseFailed:
    """Each failure comes with its rank, in the order in which they were heard of."""
    rank, failure = min(failures, key=lambda one: is_about_lost_peer(one[1].reason))
    return CaseFailed(failure.status, ("" if rank is None else f"rank {rank}: ") + failure.reason)


class Command:
    """Call `surroundings.enter` first. Every process of the job ends when this one does."""

    def __init__(self, words: list[str], variables: Variables, plan: Plan, report: Report) -> None:
        self._report = report
        self.folder = tempfile.mkdtemp(dir=surroundings.policy().discarded)
        self.framework: str | None = None  # that some process has imported
        self._seen: str | None = None
        self._failures: list[tuple[int | None, CaseFailed]] = []
        self._deadline: float | None = None
        self._has_reported = False
        self.listener = socket.socket(socket.AF_UNIX)
        address = f"{short_name_for(Path(self.folder))}/socket"
        self.listener.bind(address)
        self.listener.listen(socket.SOMAXCONN)
        self._write_plan(address, plan)
        with contextlib.suppress(OSError):  # off Linux, an orphan is lost from sight
            linux.adopt_orphans()
        self.began = time.monotonic()
        self._process = self._start(words, variables)

    def _write_plan(self, address: str, plan: Plan) -> None:
        lifeline = Path(self.folder, messages.LIFELINE)
        os.mkfifo(lifeline)
        self._lifeline = os.open(lifeline, os.O_RDWR)
        settings = {
            "address": address,
            "libraries": [entry for entry in sys.path if Path(entry).name.endswith("-packages")],
            "versions": plan.job.versions if plan.job else {},
            "shadow": surroundings.shadow_settings(),
            "shares_ports": surroundings.policy().means.network != "namespace",
        }
        Path(self.folder, messages.SETTINGS).write_text(json.dumps(settings))
        Path(self.folder, messages.PLAN).write_bytes(messages.encoded(tuple(plan)))

    def _start(self, words: list[str], variables: Variables) -> subprocess.Popen:
        leading, (program, *arguments) = split_variables(words)
        environment.update(variables)
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
        if surroundings.policy().means.network == "namespace":
            # The machine's name may stand for an address that the namespace does not have.
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
            os.environ["PET_LOCAL_ADDR"] = "127.0.0.1"
        os.environ.update(leading)
        os.environ.update(observing.variables(SUBSCRIBER, os.environ))
        os.environ[messages.VARIABLE] = self.folder
        command = [os.path.expanduser(program), *arguments]  # noqa: PTH111
        if program in ("python", "python3"):
            command[0] = sys.executable
        elif program.endswith(".py"):
            command.insert(0, sys.executable)
        found = read_program(words)
        if found.form == "file" and found.target.endswith(".sh"):
            sources.note(str(Path(found.target).absolute()))
        try:
            return subprocess.Popen(command, stdin=subprocess.DEVNULL)
        except OSError as error:
            reason = f"cannot start {shlex.quote(program)}: {error.strerror}"
            raise CaseFailed(Status.UNAVAILABLE, reason) from None

    def await_ranks(self, on_joining: Callable[[Joining], None]) -> list[Joining]:
        """Until each has taken its first step. Raises CaseFailed."""
        joined: list[Joining] = []
        while not joined or len(joined) < joined[0].ranks:
            if wait([self.listener], _POLL_S):
                if newcomer := self.hear():
                    require_new_rank(newcomer, joined)
                    joined.append(newcomer)
                    on_joining(newcomer)
            elif self._deadline and time.monotonic() > self._deadline:
                raise likeliest_cause(self._failures)
            elif self._process.poll() is not None and not any(
                map(is_alive, family_of(os.getpid())[1:])
            ):
                raise self._why_ended()
            elif time.monotonic() - self.began > 1.2 * PATIENCE_S and not self._has_reported:
                self._has_reported = True
                self._report(self._why_waiting(joined), False)
        return sorted(joined, key=lambda one: one.rank)

    def hear(self) -> Joining | None:
        """Take the message of a process that has just connected."""
        link = self.listener.accept()[0]
        descriptors = socket.recv_fds(link, 1, 1)[1]
        connection = Connection(link.detach())
        try:
            kind, *content = pickle.loads(connection.recv_bytes())
        except EOFError:
            return None
        if kind == messages.JOINED:
            return Joining(connection, descriptors[0], **content[0])
        connection.close()
        if kind == messages.SLOW and not self._has_reported:
            self._has_reported = True
            self._report(*content)
        elif kind == messages.ENDED and not self._seen:
            self._seen, self.framework = content
        elif kind == messages.FAILED:
            status, reason, rank, ends_job = content
            self._failures.append((rank, CaseFailed(Status(status), reason)))
            if ends_job or rank is not None:
                self._deadline = self._deadline or time.monotonic() + _GRACE_S
        return None

    def _why_waiting(self, joined: list[Joining]) -> str:
        if not joined:
            return f"benchbed has seen no training step of the command yet. {_UNOBSERVED}"
        missing = sorted(set(range(joined[0].ranks)) - {one.rank for one in joined})
        return f"these ranks have taken no training step yet: {listed(list(map(str, missing)))}"

    def _why_ended(self) -> CaseFailed:
        if self._failures:
            return likeliest_cause(self._failures)
        if code := self._process.returncode:
            return CaseFailed(Status.CRASHED, f"the script exited with code {code}")
        seen = self._seen or f"benchbed saw no framework. {_UNOBSERVED}. {NO_STEP_ADVICE}"
        return CaseFailed(Status.UNSUPPORTED, f"the command ended without a training step. {seen}")


def require_new_rank(newcomer: Joining, joined: list[Joining]) -> None:
    if any(one.rank == newcomer.rank or one.ranks != newcomer.ranks for one in joined):
        raise CaseFailed(
            Status.UNSUPPORTED,
            "the command trains in several processes at once, which are not the ranks of one "
            "torch job. Measure one of them, or use `benchbed watch`, which gives each a row",
        )
