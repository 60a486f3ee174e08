"""Stands for a launched job towards the driver, and answers for all of its ranks."""

import os
import time
from typing import Any

from benchbed import backends
from benchbed.probes import environment, sources
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import Diagnosis, Job, Opening, Reply, ScriptTrial, Variables
from benchbed.spec.ranks import counted_ranks
from benchbed.spec.training import Replay
from benchbed.subjects.base import Phases, Subject
from benchbed.subjects.script import surroundings
from benchbed.worker.channel import Channel
from benchbed.worker.launched.command import Command, Joining, Plan
from benchbed.worker.launched.lockstep import Call, Lockstep
from benchbed.worker.launched.merging import Merger
from benchbed.worker.process import thread_variables
from benchbed.worker.requests import Request
from benchbed.worker.session import Session

_OWNERS = {"Session": Session, "Subject": Subject}
_WRITE_A_FILE = ("profile", "profile_memory")


class Launcher:
    def __init__(self, channel: Channel, phase: Phases) -> None:
        self._channel = channel
        self._phase = phase
        self._lockstep: Lockstep | None = None
        self._merger = Merger()
        self._failure: CaseFailed | None = None
        self._launch_s = 0.0

    def try_command(self, words: list[str], variables: Variables) -> ScriptTrial:
        """A failure is left for the cases to report, since other values may not meet it."""
        surroundings.enter(device=None)
        with self._phase("starting"):
            command = Command(words, variables, Plan(), self._phase.report)
            try:
                first = command.await_ranks(self._introduce)[0]
            except CaseFailed as failure:
                if failure.status == Status.UNAVAILABLE:
                    raise
                return ScriptTrial(framework=command.framework)
        device = first.device and first.device.partition(":")[0]
        return ScriptTrial(framework=first.framework, device=device, has_stepped=True)

    def prepare(self, job: Job) -> None:
        """The command starts only with the next request, which may ask for a recording."""
        self._job = job
        # Plain `gpu` leaves it to the launcher how many it uses.
        surroundings.enter(None if job.case.device == "gpu" else job.case.device)
        environment.update(backends.own_cache_variables(job))
        if job.sets_threads:
            environment.update(thread_variables(job.case.threads or 1))

    def ended_after(self) -> int | None:
        return min(self._lockstep.ended_after.values(), default=None) if self._lockstep else None

    def answer(self, request: Request) -> object:
        if self._failure:
            raise self._failure
        try:
            return self._answer(request.owner, request.method, request.read_arguments(_OWNERS))
        except CaseFailed as failure:
            self._failure = failure
            raise

    def _answer(self, owner: str, method: str, arguments: list[Any]) -> object:
        if self._lockstep is None:
            self._start(arguments[0] if method == "record_training" else None)
        assert self._lockstep
        calls: list[Call] = [(owner, method, arguments)] * len(self._lockstep.ranks)
        if method in _WRITE_A_FILE:  # the driver reads that of the first rank
            path, *others = arguments
            calls[1:] = [(owner, method, [f"{path}.{n}", *others]) for n in range(1, len(calls))]
        results = self._lockstep.call(calls)
        sources.add(self._lockstep.sources)

        facts = []
        if len(calls) > 1 and method in ("open", "diagnose"):
            facts = self._lockstep.call([("Subject", "rank_facts", [])] * len(calls))
            self._merger.counted = counted_ranks(facts) if all(facts) else None
        result = self._merger.merge(method, results)
        if isinstance(result, Opening):
            result.start_s += self._launch_s
            result.compile_s += self._launch_s
            result.ranks = len(calls)
        elif isinstance(result, Diagnosis):
            result.ranks = list(filter(None, facts))
        return result

    def _start(self, replay: Replay | None) -> None:
        job = self._job
        assert job.command and job.launch is not None
        with self._phase("starting"):
            command = Command(job.command, job.launch, Plan(job, replay), self._phase.report)
            ranks = command.await_ranks(self._introduce)
        self._launch_s = time.monotonic() - command.began
        self._lockstep = Lockstep(command, ranks, lambda one: self._channel.send(Reply(phase=one)))

    def _introduce(self, trainee: Joining) -> None:
        """The driver pauses the trainee's process group too, and reads its stacks in a stall."""
        self._channel.send(Reply(joined=(trainee.rank, trainee.pid)), [trainee.stacks])
        os.close(trainee.stacks)
