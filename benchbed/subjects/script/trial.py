"""Starts a script once in a worker that is then thrown away, to see what it runs on."""

import os

from benchbed import backends
from benchbed.observer.events import subscribe
from benchbed.observer.seen import SeenStep
from benchbed.probes import environment
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import NEEDS_LAUNCH, ScriptTrial
from benchbed.subjects.base import Phases
from benchbed.subjects.script import surroundings
from benchbed.subjects.script.command import read_program
from benchbed.subjects.script.loop import Loop
from benchbed.subjects.user.tensors import find_weights


def try_script(
    command: list[str], keras_backend: str | None, until_first_step: bool, phase: Phases
) -> ScriptTrial:
    """A failure is left for the cases to report, since other values may not meet it."""
    from benchbed.subjects.script.forked import ForkedLoop  # a launched process has no greenlet

    trial = ScriptTrial()
    surroundings.enter(device=None)
    environment.update({"KERAS_BACKEND": keras_backend})  # the server may have set another
    variables_before = dict(os.environ)

    def note_first_framework(name: str) -> None:
        if trial.framework or name == "keras":
            return
        trial.framework = name
        trial.early_variables = environment.changes_since(variables_before)
        if not until_first_step:
            loop.refuse(CaseFailed(Status.OK, "the trial is over"))

    loop = ForkedLoop(read_program(command), phase)
    subscribe({loop.observer.importing: note_first_framework})
    try:
        (first,) = loop.advance(1)
    except CaseFailed as failure:
        if failure.status == Status.UNAVAILABLE or failure.reason == NEEDS_LAUNCH:
            raise
        return trial
    trial.has_stepped = True
    if not trial.framework:
        trial.early_variables = environment.changes_since(variables_before)
    trial.framework, trial.device = framework_and_device(loop, first)
    return trial


def framework_and_device(loop: Loop, first: SeenStep) -> tuple[str, str | None]:
    loss = first.losses[-1] if first.losses else None
    framework = loop.framework(loss) or [*loop.imported, "numpy"][0]
    toolkit = backends.toolkit_of(framework)
    weights = find_weights(toolkit, loop.steps.weights).values()
    tensors = [weight.tensor for weight in weights if weight.trainable] + [loss]
    return framework, toolkit.device_of(tensors[0]) if toolkit.is_tensor(tensors[0]) else None
