"""A user's step, as the driver sees it."""

import contextlib
import modulefinder
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchbed.spec import BenchbedError, Case
from benchbed.spec.case import subject_name
from benchbed.spec.protocol import Declaration, Job
from benchbed.spec.sweep import MLP_SETTINGS, SETTINGS, Sweep, split_subject
from benchbed.spec.text import user_path
from benchbed.subjects.kind import GENERAL_AXES, Axes, Family, Inputs, Kind
from benchbed.subjects.script.axes import family as script_family
from benchbed.subjects.step.axes import chosen, subject_axes
from benchbed.subjects.step.loading import import_root, module_name

if TYPE_CHECKING:
    from benchbed.subjects.base import Phases, Subject

_LONGEST_BLOCK = 10_000  # its losses are kept until the block ends
_STEPS_A_CALL = 16


class StepKind(Kind):
    axes = GENERAL_AXES
    settings = tuple(name for name in SETTINGS if name not in MLP_SETTINGS)
    worker_modules = (__name__, "benchbed.subjects.step.subject")
    takes_levers = declares_axes = has_periodic_work = True
    further_passes = ("growth", "observation", "time_split")
    usual_heap = "default"  # a steady one can be several times as fast as plain Python's

    def families(
        self, sweep: Sweep, inputs: Inputs, declarations: Sequence[Declaration], defaults: Axes
    ) -> list[Family]:
        subjects, file = chosen(sweep, declarations), self.source_file(sweep)
        step_axes = {} if sweep.command else subject_axes(sweep, subjects)
        families = []
        for one in subjects:
            if one.command:  # a file of subjects may hold scripts too
                family = script_family(sweep, one, defaults, has_siblings=not sweep.command)
            else:
                axes = step_axes[one.name]
                labels, devices = axes.pop("backend"), axes.pop("device", None)
                family = Family(labels, devices, [{"batch_size": [1]} | axes], one.name)
            family.source = file.name if file else None
            families.append(family)
        return families

    def source_file(self, sweep: Sweep) -> Path | None:
        """None for a function that is in no file. A link is not resolved, so that it stays in
        the tree that holds it."""
        if sweep.function:
            return None
        given = split_subject(str(sweep.subject))[0]
        return Path(os.path.abspath(user_path(given)))  # noqa: PTH100

    def files_for_node(self, sweep: Sweep, inputs: Inputs) -> dict[str, Path]:
        """The subject's file, and those beside it that it imports. None of them is run here."""
        file = self.source_file(sweep)
        if file is None:
            return {}
        root = import_root(file)
        finder = modulefinder.ModuleFinder(path=[str(root)])
        # If the file is broken, the node says what is wrong with it.
        with contextlib.suppress(SyntaxError, ImportError, AttributeError):
            if file.parent == root:
                finder.run_script(str(file))
            else:
                finder.import_hook(module_name(str(file)))
        paths = [file]
        for module in finder.modules.values():
            if path := vars(module)["__file__"]:
                paths.append(Path(path))
        return {f"code/{path.relative_to(root)}": path for path in paths}

    def load(self, job: Job, phase: "Phases") -> "Subject":
        from benchbed.subjects.step.subject import StepSubject

        return StepSubject(job, phase)

    def may_compile(self, sweep: Sweep) -> bool:
        return True

    def chooses_threads(self, has_variable: bool) -> bool:
        return has_variable

    def longest_block(self, case: Case) -> int:
        return _LONGEST_BLOCK

    def steps_a_call(self, case: Case) -> int:
        return _STEPS_A_CALL

    def needs_twin(self, case: Case) -> bool:
        return case.on_gpu

    def precisions(self, case: Case) -> list[str]:
        """The code chooses its own arithmetic, so it is held against the device's fastest."""
        return ["float32", "bfloat16", "float16"]

    def rows(self, case: Case, inputs: Inputs) -> None:
        return None

    def check_tunable(self, sweep: Sweep, declarations: Sequence[Declaration]) -> None:
        for subject in chosen(sweep, declarations):
            if sweep.epochs and subject.command:
                raise BenchbedError("a target accuracy needs a Step with score=, not a script")
            if "batch_size" not in subject.parameters:
                lacks = "{batch_size} in its command" if subject.command else "parameter batch_size"
                raise BenchbedError(f"{subject.name} has no {lacks}, so there is nothing to tune")

    def describe(self, axes: Mapping[str, Any], has_own_data: bool) -> str:
        return ":".join(filter(None, [axes["source"], subject_name(axes)]))

    def how_to_state_samples(self, has_batches: bool) -> str:
        if has_batches:
            function = "a function that counts the samples in a batch"
            return f"give benchbed.Step samples=lambda batch: ..., {function}"
        return "give benchbed.Step samples=N, the number of samples in one step"
