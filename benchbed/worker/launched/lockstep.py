"""Has all the ranks answer one request, and keeps them at the same step.

A rank that paused one step before another would leave it waiting in a collective for ever. So each
rank asks before it takes steps, and all are granted the same number, whatever they asked for.
"""

import pickle
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from benchbed.observer.places import place_in_dump
from benchbed.probes.machine import oom_kills
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import Phase, Reply
from benchbed.worker.launched import messages
from benchbed.worker.launched.command import Command, Joining, likeliest_cause, require_new_rank

_GRACE_S = 0.3  # for the other ranks' failures, of which one may be the cause
_KILLED = "the process that trains was killed, or exited abruptly"

Call = tuple[str, str, list[Any]]  # the method's class, its name, and its arguments


class Lockstep:
    def __init__(
        self, command: Command, ranks: list[Joining], announce: Callable[[Phase], None]
    ) -> None:
        self._command = command
        self.ranks = ranks
        self._announce = announce
        self.ended_after: dict[int, int] = {}  # by rank
        self.sources: dict[str, str] = {}
        self._phases: dict[int, Phase] = {}
        self._oom_kills = oom_kills()

    def call(self, calls: list[Call]) -> list[Any]:
        """Each rank's result of its call. Raises CaseFailed."""
        results: dict[int, Any] = {}
        waiting: dict[int, tuple[str, Any]] = {}
        self._send(dict(enumerate(calls)), waiting)
        while True:
            self._listen(waiting)
            by_kind: dict[str, dict[int, Any]] = {}
            for rank, (kind, content) in sorted(waiting.items()):
                by_kind.setdefault(kind, {})[rank] = content
            done = by_kind.get(messages.DONE, {})
            results = done | results
            if values := by_kind.get(messages.GATHER):
                self._send(dict.fromkeys(values, [*values.values()]), waiting)  # noqa: RUF024
            elif not (wishes := by_kind.get(messages.STEPS)):
                return [results[rank] for rank in range(len(self.ranks))]
            elif idle := done.keys() - self.ended_after.keys():
                keep_up = "Session", "keep_up", [min(wishes.values())]
                self._send(dict.fromkeys(idle, keep_up), waiting)
            else:
                self._send(dict.fromkeys(wishes, min(wishes.values())), waiting)

    def _send(self, by_rank: dict[int, Any], waiting: dict[int, Any]) -> None:
        for rank, message in by_rank.items():
            waiting.pop(rank, None)
            try:
                self.ranks[rank].connection.send_bytes(messages.encoded(message))
            except ConnectionError:
                raise likeliest_cause([self._death(rank)]) from None

    def _listen(self, waiting: dict[int, tuple[str, Any]]) -> None:
        """Until every rank waits for an answer, or for the next request."""
        listening: dict[Any, int] = {one.connection: one.rank for one in self.ranks}
        failures: list[tuple[int | None, CaseFailed]] = []
        deadline = None
        while len(waiting) < len(self.ranks):
            patience = deadline and max(0, deadline - time.monotonic())
            if not (ready := wait([*listening, self._command.listener], patience)):
                break
            for source in ready:
                if source is self._command.listener:
                    if newcomer := self._command.hear():
                        require_new_rank(newcomer, self.ranks)
                    continue
                rank = listening[source]
                try:
                    kind, content = pickle.loads(self.ranks[rank].connection.recv_bytes())
                except (EOFError, ConnectionError):
                    del listening[source]
                    failures.append(self._death(rank))
                    kind, content = messages.DONE, Reply()
                if kind == messages.PHASE:
                    self._note_phase(rank, content)
                    continue
                if kind == messages.DONE:
                    self._note_reply(rank, content, failures)
                    content = content.result
                waiting[rank] = kind, content
            if failures:
                deadline = deadline or time.monotonic() + _GRACE_S
        if failures:
            reasons = [failure.reason for _, failure in failures]
            # A launcher kills the other ranks once one has died.
            failures.sort(key=lambda one: one[1].reason == _KILLED)
            is_common = reasons == reasons[:1] * len(self.ranks)
            raise failures[0][1] if is_common else likeliest_cause(failures)

    def _note_phase(self, rank: int, phase: Phase) -> None:
        """The driver waits longer in any phase but "running"."""
        self._phases[rank] = phase
        self._announce(max(self._phases.values(), key=lambda one: one != "running"))

    def _note_reply(self, rank: int, reply: Reply, failures: list) -> None:
        self.sources |= reply.sources
        if reply.ended_after:
            self.ended_after[rank] = reply.ended_after
        if reply.failure:
            failures.append((rank, CaseFailed(*reply.failure)))

    def _death(self, rank: int) -> tuple[int | None, CaseFailed]:
        file = Path(messages.crash_file(self._command.folder, self.ranks[rank].pid))
        dump = file.read_text(errors="replace")
        print(dump, file=sys.stderr)
        failure = CaseFailed(Status.CRASHED, _KILLED)
        if dump:
            cause = dump.partition("\n")[0].removeprefix("Fatal Python error: ")
            failure.reason = f"the process that trains died ({cause}){place_in_dump(dump)}"
        elif oom_kills() != self._oom_kills:
            failure = CaseFailed(Status.OUT_OF_MEMORY, "the system killed its process for memory")
        return rank if len(self.ranks) > 1 else None, failure
