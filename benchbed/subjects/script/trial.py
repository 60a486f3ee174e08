"""Starts a script once in a worker that is then thrown away, to see what it runs on."""

import os

from benchbed import backends
from benchbed.observer.events import subscribe
from benchbed.probes import environment
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import ScriptTrial
from benchbed.subjects.base import Phases
from benchbed.subjects.script import surroundings
from benchbed.subjects.script.command import read_program
from benchbed.subjects.script.loop import Loop
from benchbed.subjects.user.tensors import find_weights


def try_script(
    command: list[str], keras_backend: str | None, until_first_step: bool, phase: Phases
) -> ScriptTrial:
    """A failure is left for the cases to report, since other values may not meet it."""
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

    loop = Loop(read_program(command), phase)
    subscribe({loop.observer.importing: note_first_framework})
    try:
        (first,) = loop.advance(1)
    except CaseFailed as failure:
        if failure.status == Status.UNAVAILABLE:
            raise
        return trial
    trial.has_stepped = True
    if not trial.framework:
        trial.early_variables = environment.changes_since(variables_before)
    loss = first.losses[-1] if first.losses else None
    trial.framework = loop.framework(loss) or [*loop.imported, "numpy"][0]
    if trial.framework in backends.BUILT_IN:
        toolkit = backends.toolkit_of(trial.framework)
        weights = find_weights(toolkit, loop.steps.weights).values()
        tensors = [weight.tensor for weight in weights if weight.trainable] + [loss]
        trial.device = toolkit.device_of(tensors[0]) if toolkit.is_tensor(tensors[0]) else None
    return trial
