"""The fork server. It imports a framework once, runs nothing in it, and forks fresh workers."""

import contextlib
import faulthandler
import gc
import importlib
import json
import os
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec

from benchbed import backends
from benchbed.backends import choices
from benchbed.observer import lines
from benchbed.probes import environment, side_imports, sources
from benchbed.sandbox.policy import Policy
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import (
    PROTOCOL,
    SOCKETS_VARIABLE,
    Fork,
    Job,
    Phase,
    Reply,
    ScriptTrial,
    Variables,
)
from benchbed.subjects import kind_of
from benchbed.subjects.base import Phases
from benchbed.subjects.failures import failure_of
from benchbed.subjects.script.surroundings import confine
from benchbed.worker import stalls
from benchbed.worker.channel import Channel
from benchbed.worker.clocks import StoppableClocks
from benchbed.worker.launched.launcher import Launcher
from benchbed.worker.lifeline import end_with_driver
from benchbed.worker.process import keep_sockets_in, thread_variables
from benchbed.worker.requests import Request
from benchbed.worker.scout import Scout
from benchbed.worker.session import Session


def serve_forks(connection: socket.socket, folder: str) -> None:
    channel = Channel(connection)
    channel.send(Reply(result=PROTOCOL))
    owners = {"ForkServer": ForkServer(channel, folder)}
    _serve(channel, lambda request: request.answer(owners))


class ForkServer:
    def __init__(self, channel: Channel, folder: str) -> None:
        self._channel, self._folder = channel, folder
        channel.connection.set_inheritable(False)
        # On macOS, system libraries abort in the forked child of a process that has threads.
        usual = "fork" if sys.platform == "linux" else "spawn"
        self._forks = os.environ.get("BENCHBED_START", usual) == "fork"

    def preload(self, modules: list[str], variables: dict[str, str], left_out: list[str]) -> None:
        """Set the variables, and import the modules while those `left_out` seem to be missing."""
        os.environ.update(variables)
        if self._forks:
            with _importing_quickly(left_out):
                self._preload(modules)

    def reap(self, pid: int) -> int:
        """Wait for a worker's end, and give its exit code."""
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _preload(self, modules: list[str]) -> None:
        if self._folder not in sys.path:
            sys.path.append(self._folder)  # a plug-in's libraries may be there
        # An import must leave no cache folder behind. Each worker is given one of its own.
        with tempfile.TemporaryDirectory() as folder:
            for framework in backends.BUILT_IN.values():
                os.environ.update(dict.fromkeys(framework.caches_made_on_import, folder))
            for module in modules:
                with contextlib.suppress(ImportError):  # the worker that needs it says so
                    importlib.import_module(module)

    def start_worker(self, request: Fork) -> int:
        """On the descriptors that were sent along. Gives its process id."""
        descriptors = self._channel.take_descriptors()
        start = self._fork if self._forks else _spawn
        pid = start(request, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        return pid

    def _fork(self, request: Fork, descriptors: list[int]) -> int:
        pid = os.fork()
        if pid == 0:
            self._channel.connection.close()
            os.environ.update(request.environment)
            environment.set_ahead(request.file_variables)
            become_worker(request.folder, *descriptors)
        return pid


@contextlib.contextmanager
def _importing_quickly(left_out: list[str]) -> Iterator[None]:
    """An import makes little garbage, but the collector takes a fifth of its time looking."""
    absent = [name for name in left_out if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        # Through freezing, all that is alive joins the oldest generation without being walked.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
        for name in absent:
            del sys.modules[name]


def _spawn(request: Fork, descriptors: list[int]) -> int:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    environment.withdraw()
    variables = os.environ | request.environment
    variables[environment.CARRIER] = json.dumps(request.file_variables)
    if request.threads:
        variables |= thread_variables(request.threads)
    command = [sys.executable, "-P", "-m", "benchbed.worker", request.folder]
    return os.posix_spawn(command[0], [*command, *map(str, descriptors)], variables)


def become_worker(folder: str, connection: int, lifeline: int, log: int, stacks: int) -> NoReturn:
    try:
        end_with_driver(lifeline)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.chdir(folder)
        # Last, so that a stray jax.py in the working directory cannot shadow a library.
        if folder not in sys.path:
            sys.path.append(folder)
        sys.argv = [""]  # for a user's file that parses its arguments
        faulthandler.enable()
        side_imports.install()
        sources.watch_imports()
        lines.follow_if_asked()
        channel = Channel(socket.socket(fileno=connection))
        phases = Phases(partial(_announce, channel), partial(_report_slow_start, channel))
        choices.alone = partial(phases, "compiling", alone=True)
        worker = Worker(channel, phases, stacks)
        _serve(channel, worker.answer, worker.ended_after)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class Worker:
    def __init__(self, channel: Channel, phases: Phases, stacks: int) -> None:
        self._channel = channel
        self._stacks = stacks
        self._scout = Scout(phases)
        self._phases = phases
        self.session = Session(phases, StoppableClocks())
        self._launcher: Launcher | None = None
        self._reports_stalls = False

    def confine(self, policy: Policy) -> None:
        """Keep the process from the user's files and the network. It comes before anything else."""
        if (listener := confine(policy)) is not None:  # the driver must approve its system calls
            self._channel.send(Reply(phase="running"), [listener])
            os.close(listener)

    def prepare(self, job: Job) -> None:
        """Set up the process and load the subject, which may decline the case."""
        if job.launch is not None:
            self._launcher = Launcher(self._channel, self._phases)
            self._launcher.prepare(job)
            return
        # The built-in model may have to limit malloc to one arena, before there are threads.
        self._begin_work(reports_stalls=not kind_of(job.case).allows_process_settings)
        with self.session.clocks.running():
            self.session.prepare(job)

    def try_command(self, command: list[str], variables: Variables) -> ScriptTrial:
        return Launcher(self._channel, self._phases).try_command(command, variables)

    def ended_after(self) -> int | None:
        return (self._launcher or self.session).ended_after()

    def answer(self, request: Request) -> object:
        if request.owner == "Worker":
            return request.answer({"Worker": self})
        if self._launcher:
            return self._launcher.answer(request)
        self._begin_work(reports_stalls=True)
        subject = getattr(self.session, "subject", None)
        owners = {"Scout": self._scout, "Session": self.session, "Subject": subject}
        with self.session.clocks.running():
            return request.answer(owners)

    def _begin_work(self, reports_stalls: bool) -> None:
        """Only now, since a process with threads cannot be confined."""
        if sockets := os.environ.pop(SOCKETS_VARIABLE, None):
            keep_sockets_in(Path(sockets))
        if reports_stalls and not self._reports_stalls:
            self._reports_stalls = True
            stalls.stand_by(self._stacks, self.session.current_step)


def _announce(channel: Channel, phase: Phase, alone: bool) -> None:
    _send(channel, Reply(phase=phase, wants_quiet=alone))
    if alone:
        channel.receive()  # the driver has now paused the other workers


def _report_slow_start(channel: Channel, sentence: str, is_hopeless: bool) -> None:
    channel.send(Reply(slow_start=(sentence, is_hopeless)))


def _serve(
    channel: Channel,
    answer: Callable[[Request], object],
    ended_after: Callable[[], int | None] = lambda: None,
) -> None:
    """Answer requests until the driver hangs up."""
    with contextlib.suppress(EOFError, ConnectionError):
        while line := channel.receive():
            reply = _reply(answer, line)
            reply.ended_after = ended_after()
            _send(channel, reply)


def _send(channel: Channel, reply: Reply) -> None:
    reply.sources = sources.newly_imported()
    channel.send(reply)


def _reply(answer: Callable[[Request], object], line: bytes) -> Reply:
    try:
        return Reply(result=msgspec.to_builtins(answer(msgspec.json.decode(line, type=Request))))
    except CaseFailed as failure:
        return Reply(failure=(failure.status, failure.reason))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        meaning = failure_of(error)
        return Reply(failure=(meaning.status, meaning.reason))
