"""A script, as the driver sees it. It shares the rules for users' code with a `Step`."""

from pathlib import Path
from typing import TYPE_CHECKING

from benchbed.probes import environment
from benchbed.probes.patched_sources import use_versions
from benchbed.spec.protocol import Declaration, Job
from benchbed.spec.sweep import Sweep
from benchbed.subjects.script import axes, surroundings
from benchbed.subjects.script.command import read_program
from benchbed.subjects.step.kind import StepKind

if TYPE_CHECKING:
    from benchbed.subjects.base import Phases, Subject


class ScriptKind(StepKind):
    worker_modules = (__name__, "benchbed.subjects.script.subject")
    has_hooks = True
    has_end = True
    sees_each_batch = True

    def source_file(self, sweep: Sweep) -> Path | None:
        return None  # no worker imports it to find its axes

    def declarations(self, sweep: Sweep) -> list[Declaration]:
        return [axes.declare(str(sweep.subject), sweep.command or (), {})]

    def chooses_threads(self, has_variable: bool) -> bool:
        return True

    def load(self, job: Job, phase: "Phases") -> "Subject":
        from benchbed.subjects.script.forked import ForkedLoop
        from benchbed.subjects.script.subject import ScriptSubject

        assert job.command
        surroundings.enter(job.case.device)
        environment.update({"KERAS_BACKEND": job.keras_backend})  # the server may have set another
        use_versions(job.versions)
        return ScriptSubject(job, phase, ForkedLoop(read_program(job.command), phase))

    def how_to_state_samples(self, has_batches: bool) -> str:
        return "call benchbed.mark(loss, samples=n) after each step"

    def how_to_set_batch_size(self) -> str:
        return "give it with --batch-size, and put {batch_size} in the command"
