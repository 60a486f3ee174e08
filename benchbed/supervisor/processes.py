"""The driver's hold on a fork server, and the logs and signals that its workers need too."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from benchbed.probes import environment
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import PROTOCOL, Fork, Reply
from benchbed.worker.channel import Channel
from benchbed.worker.requests import Request
from benchbed.worker.server import ForkServer

LOG_TAIL_BYTES = 4000


def signal_group(pid: int, number: int) -> None:
    """A process with its children, or alone if it is too new to have a group."""
    for send in (os.killpg, os.kill):
        # macOS says EPERM of a group that has just ended.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            send(pid, number)


class Log:
    """Drains a pipe and keeps its end, so that a flood neither blocks nor fills anything."""

    def __init__(self) -> None:
        reader, self.writer = os.pipe()
        self._tail = b""
        self._thread = threading.Thread(target=self._drain, args=(reader,), daemon=True)
        self._thread.start()

    def _drain(self, reader: int) -> None:
        while piece := os.read(reader, 2**16):
            self._tail = (self._tail + piece)[-8 * LOG_TAIL_BYTES :]
        os.close(reader)

    def tail(self, patience: float = 1) -> str:
        """`patience` is how long to wait for the writers to end, in seconds."""
        self._thread.join(patience)
        # After a crash Python lists its extension modules, which would push out the stack.
        tail = self._tail.partition(b"\nExtension modules: ")[0]
        return tail[-LOG_TAIL_BYTES:].decode(errors="replace").strip()


@dataclass(frozen=True)
class Launch:
    """How a fork server's interpreter is started."""

    python: str
    folder: str
    variables: tuple[tuple[str, str], ...]
    # Those that a user's file sets before it imports its framework.
    early_variables: tuple[tuple[str, str | None], ...] = ()


class Server:
    """A process that has imported a framework, and forks workers. Threads may share it."""

    def __init__(self, launch: Launch, timeout: float) -> None:
        python, folder, env = launch.python, launch.folder, dict(launch.variables)
        env[environment.CARRIER] = json.dumps(dict(launch.early_variables))
        self._python, self._timeout, self._greeted = python, timeout, False
        self._asking = threading.Lock()
        self.timed_cases: set[str] = set()  # the ids of those that have had a round from it
        self._workers: set[int] = set()  # that have not been reaped
        self._is_retired = False
        self.has_warned = False  # of a script's slow start
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        self._channel, self._log = Channel(ours), Log()
        descriptors = theirs.fileno(), lifeline
        try:
            self._process = subprocess.Popen(
                [python, "-P", "-m", "benchbed.worker", folder, *map(str, descriptors)],
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=self._log.writer,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is the driver's to handle
            )
        except (OSError, ValueError) as error:
            ours.close()
            os.close(self._lifeline)
            raise CaseFailed(Status.UNAVAILABLE, f"cannot start {python}: {error}") from None
        finally:
            theirs.close()
            os.close(lifeline)
            os.close(self._log.writer)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: Request, descriptors: Sequence[int] = ()) -> Any:
        try:
            with self._asking:
                if not self._greeted:
                    self._greet()
                self._channel.send(request, descriptors)
                return self._result()
        except KeyboardInterrupt:
            self.close()  # its answer would otherwise be taken for that of the next request
            raise
        except (EOFError, OSError):
            self.close()
            last_words = self._log.tail().rpartition("\n")[2]
            if self._greeted:
                raise CaseFailed(Status.CRASHED, f"the fork server died. {last_words}") from None
            raise CaseFailed(
                Status.UNAVAILABLE,
                f"{self._python} cannot run a benchbed worker ({last_words or 'no output'}). "
                "Install this release of benchbed for that interpreter.",
            ) from None

    def fork(self, request: Fork, descriptors: Sequence[int]) -> int:
        pid = self.ask(Request.of(ForkServer.start_worker, request), descriptors)
        self._workers.add(pid)
        return pid

    def reap(self, pid: int) -> int:
        """Wait for a worker's end, and give its exit code."""
        code = self.ask(Request.of(ForkServer.reap, pid))
        self._workers.discard(pid)
        if self._is_retired:
            self.retire()
        return code

    def retire(self) -> None:
        """End as soon as no worker needs it."""
        self._is_retired = True
        if not self._workers:
            self.close()

    def _greet(self) -> None:
        if (spoken := self._result()) != PROTOCOL:
            self.close()
            raise CaseFailed(
                Status.UNAVAILABLE,
                f"the benchbed of {self._python} speaks worker protocol {spoken}, and this one "
                f"speaks {PROTOCOL}. Install the same release for both.",
            )
        self._greeted = True

    def _result(self) -> Any:
        line = self._channel.receive(self._timeout)
        if line is None:
            self.close()
            raise CaseFailed(Status.STALLED, f"importing took more than {self._timeout:g} s")
        reply = msgspec.json.decode(line, type=Reply)
        if reply.failure:
            raise CaseFailed(*reply.failure)
        return reply.result

    def close(self) -> None:
        if self._channel.connection.fileno() != -1:
            self._channel.connection.close()
            os.close(self._lifeline)
            if self.alive:
                signal_group(self._process.pid, signal.SIGKILL)
            self._process.wait()
