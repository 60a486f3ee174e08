"""The driver's hold on a worker: its requests, its timeouts and its ending."""

import contextlib
import os
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec
import psutil

from benchbed.probes.machine import available_memory, oom_kills
from benchbed.sandbox.family import end_descendants
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import NEEDS_LAUNCH, Fork, Phase, Reply, over_limit
from benchbed.spec.sweep import Sweep
from benchbed.spec.text import format_bytes
from benchbed.supervisor.console import warn
from benchbed.supervisor.processes import LOG_TAIL_BYTES, Log, Server, signal_group
from benchbed.supervisor.stalls import (
    describe_ranks_stall,
    describe_stall,
    read_excess,
    read_stacks,
)
from benchbed.worker.channel import Channel
from benchbed.worker.requests import Request, result_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_WATCH_LIMIT_EVERY_S, _WATCH_MACHINE_EVERY_S = 0.02, 0.15
_LEAST_FREE_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Limits:
    """When the driver gives a worker up."""

    timeout: float  # without progress while it takes steps, in seconds
    start_timeout: float  # the same in its other phases
    rss_bytes: int | None = None


class Child:
    """A forked worker. Whatever goes wrong in it comes out of `call` as CaseFailed.

    `on_import` is given the digests of the user's files as the worker imports them.
    """

    def __init__(
        self,
        server: Server,
        fork: Fork,
        limits: Limits,
        on_import: Callable[[dict[str, str]], dict[str, str]],
    ) -> None:
        self._server, self._limits, self._on_import = server, limits, on_import
        self._rss_limit = limits.rss_bytes
        self.sources: dict[str, str] = {}  # what `on_import` gave back
        self._oom_kills = oom_kills()
        self._exit_code: int | None = None
        self.stacks: str | None = None
        self.script_ended_after: int | None = None  # its steps
        # Pauses the workers that are running beside this one.
        self.quiet: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
        self.is_held = False  # paused for another worker's sake, which is no stall of its own
        # Adds to the reason for a failure, given that reason and the end of the worker's output.
        self.explain: Callable[[str, str], str] | None = None
        self.runs_script = False  # which may start processes in groups of their own
        self.before_end: Callable[[], None] = lambda: None
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        self._channel, self._log = Channel(ours), Log()
        self._stack_socket, their_stack_socket = socket.socketpair()
        self._ranks: dict[int, socket.socket] = {}  # of a launched job, for their stacks
        self._groups: set[int] = set()  # of its processes, beside the worker's own
        self.pid: int | None = None
        try:
            given = theirs.fileno(), lifeline, self._log.writer, their_stack_socket.fileno()
            self.pid = server.fork(fork, given)
        except BaseException:
            self.end()
            raise
        finally:
            theirs.close()
            their_stack_socket.close()
            os.close(lifeline)
            os.close(self._log.writer)

    @property
    def ended(self) -> bool:
        return self._stack_socket.fileno() == -1

    def call(
        self,
        method: Callable[Concatenate[Any, Arguments], Result],
        *arguments: Arguments.args,
        **_: Arguments.kwargs,
    ) -> Result:
        """Call a method of the worker's Worker, Scout, Session or Subject, with every argument."""
        try:
            return result_of(method, self._call(Request.of(method, *arguments)))
        except CaseFailed as failure:
            if self.explain and failure.status in (Status.CRASHED, Status.STALLED):
                failure.reason = self.explain(failure.reason, self._log.tail(patience=0.05))
            raise

    def take_descriptors(self) -> list[int]:
        """Those that the worker has sent along with its replies."""
        return self._channel.take_descriptors()

    def _call(self, request: Request) -> Any:
        if self.ended:
            raise CaseFailed(Status.CRASHED, "the worker has ended")
        try:
            self._channel.send(request)
            phase: Phase = "running"
            reply = self._await_reply(phase)
            while reply.phase or reply.wants_quiet:
                phase = reply.phase or phase
                with self.quiet() if reply.wants_quiet else contextlib.nullcontext():
                    if reply.wants_quiet:
                        self._channel.send({})
                    reply = self._await_reply(phase)
        except (EOFError, ConnectionError):
            raise self._death() from None
        self.script_ended_after = reply.ended_after
        if reply.failure:
            status, reason = reply.failure
            raise CaseFailed(status, reason + self._why_script_exited(reason))
        return reply.result

    def _why_script_exited(self, reason: str) -> str:
        if not (reason.startswith("the script exited") and (log := self._log.tail())):
            return ""
        text = f". Its last line was: {log.splitlines()[-1][:300]}"
        if "unrecognized arguments" in text:
            text += ". If those are benchbed's flags, put them before the `--`"
        return text

    def _await_reply(self, phase: Phase) -> Reply:
        patience = self._limits.timeout if phase == "running" else self._limits.start_timeout
        # Counted in slices, so that a suspended laptop or driver is not taken for a stall.
        interval = min(
            patience, _WATCH_LIMIT_EVERY_S if self._rss_limit else _WATCH_MACHINE_EVERY_S
        )
        slices_left = round(patience / interval)
        while slices_left:
            if not self.is_held:
                slices_left -= 1
            if line := self._channel.receive(interval):
                reply = msgspec.json.decode(line, type=Reply)
                if reply.slow_start:
                    self._note_slow_start(*reply.slow_start)
                    continue
                if reply.joined:
                    self._note_rank(*reply.joined)
                    continue
                self.sources |= self._on_import(reply.sources)
                return reply
            rss = self._rss()
            if rss is None:  # dead, though a child of its own still holds the socket
                raise EOFError
            if self._rss_limit and rss > self._rss_limit:
                raise self._excess(rss, self._rss_limit)
            if available_memory() < _LEAST_FREE_BYTES:
                self.end()
                reason = f"stopped at {format_bytes(rss)}, with the machine's memory nearly full"
                raise CaseFailed(Status.OUT_OF_MEMORY, reason)
        raise self._stall(phase, patience)

    def _note_rank(self, rank: int, pid: int) -> None:
        self._ranks[rank] = socket.socket(fileno=self._channel.descriptors.pop(0))
        with contextlib.suppress(ProcessLookupError):
            self._groups.add(os.getpgid(pid))

    def _note_slow_start(self, sentence: str, is_hopeless: bool) -> None:
        """A user who has chosen a timeout knows how long the start takes."""
        if sentence == NEEDS_LAUNCH:
            self.end()
            raise CaseFailed(Status.UNSUPPORTED, sentence)
        if is_hopeless and self._limits.start_timeout == Sweep().start_timeout:
            self.end()
            advice = "If it only starts slowly, give a --start-timeout, such as 900"
            raise CaseFailed(Status.STALLED, f"{sentence}. {advice}")
        if not self._server.has_warned:
            self._server.has_warned = True
            warn(f"warning: {sentence}. benchbed waits up to {self._limits.start_timeout:g} s.")

    def _rss(self) -> int | None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if process.status() != psutil.STATUS_ZOMBIE:
                return process.memory_info().rss
        return None

    def _excess(self, rss: int, limit: int) -> CaseFailed:
        reason = read_excess(self._stack_socket, lambda: self._log.tail(patience=0))
        self.end()
        return CaseFailed(Status.OUT_OF_MEMORY, reason or over_limit(rss, limit))

    def _stall(self, phase: Phase, patience: float) -> CaseFailed:
        if self._ranks and phase != "starting":
            stacks = {rank: read_stacks(link) for rank, link in sorted(self._ranks.items())}
            ends = [f"Rank {rank}:\n{one[-LOG_TAIL_BYTES:]}" for rank, one in stacks.items()]
            self.stacks = "\n".join(ends)
            self.end()
            return CaseFailed(Status.STALLED, describe_ranks_stall(patience, stacks))
        held = format_bytes(self._rss() or 0)
        dumped = read_stacks(self._stack_socket)
        self.stacks = dumped[-4 * LOG_TAIL_BYTES :] or None  # the main thread comes last
        self.end()
        return CaseFailed(Status.STALLED, describe_stall(phase, patience, held, dumped))

    def _death(self) -> CaseFailed:
        self.end()
        code = self._exit_code
        if code is None:
            return CaseFailed(Status.CRASHED, "the worker and its fork server died")
        if code >= 0:
            return CaseFailed(Status.CRASHED, f"the worker exited with code {code}")
        if code == -signal.SIGKILL and oom_kills() != self._oom_kills:
            return CaseFailed(Status.OUT_OF_MEMORY, "the system killed the worker for memory")
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        return CaseFailed(Status.CRASHED, f"the worker was killed by {name}")

    def signal(self, number: int) -> None:
        """To the worker and its children, such as a loader's processes."""
        if self.pid and not self.ended:
            for group in {self.pid, *self._groups}:
                signal_group(group, number)

    def private_bytes(self) -> int:
        """The host memory that the worker and its children do not share with the fork server."""
        with contextlib.suppress(psutil.Error):
            worker = psutil.Process(self.pid)
            return sum(p.memory_full_info().uss for p in [worker, *worker.children(recursive=True)])
        return self._rss() or 0

    def cpu_seconds(self) -> float:
        """Used so far by the worker and its children."""
        with contextlib.suppress(psutil.Error):
            worker = psutil.Process(self.pid)
            return sum(sum(p.cpu_times()[:4]) for p in [worker, *worker.children(recursive=True)])
        return 0.0

    def end(self) -> None:
        """Kill the worker with its children, and wait until its device is free."""
        if self.ended:
            return
        for link in (self._stack_socket, *self._ranks.values()):
            link.close()
        self.before_end()
        if self.pid and self._server.alive:
            # It is not reaped yet, so the id is still its own.
            if self.runs_script:
                end_descendants(self.pid)
            signal_group(self.pid, signal.SIGKILL)
            with contextlib.suppress(CaseFailed):
                self._exit_code = self._server.reap(self.pid)
        os.close(self._lifeline)
        self._channel.connection.close()

    def log(self) -> str | None:
        self.end()
        return self._log.tail() or None
