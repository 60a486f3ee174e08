"""Prepares a process for a script, so that the script cannot harm the user's work."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchbed.probes import environment
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import Protection, ScriptRun
from benchbed.subjects.script import landlock, overlay
from benchbed.subjects.script.links import with_link_targets
from benchbed.subjects.script.mirror import Mirror

OVERLAY_SWITCH = "BENCHBED_OVERLAY"
TRACKERS: dict[str, dict[str, str | None]] = {
    "Weights & Biases": {"WANDB_MODE": "offline"},
    "MLflow": {
        "MLFLOW_TRACKING_URI": "file://{folder}/mlruns",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_EXPERIMENT_ID": None,
        "MLFLOW_RUN_ID": None,
    },
    "Comet": {
        "COMET_START_ONLINE": "0",
        "COMET_OFFLINE_DIRECTORY": "{folder}",
        "COMET_AUTO_LOG_DISABLE": "1",  # for the older Experiment class, which has no offline mode
    },
    "Neptune": {"NEPTUNE_MODE": "offline"},
    "ClearML": {"CLEARML_OFFLINE_MODE": "1"},
}


def best_protection(script: ScriptRun) -> Protection:
    """It changes the process for good, so only one that is thrown away may call it."""
    if os.environ.get(OVERLAY_SWITCH) != "0":
        try:
            _mount_overlays(script)
            return "overlay"
        except OSError:
            pass
    return "guarded copy" if landlock.is_available() else "copy"


def enter(script: ScriptRun, device: str | None) -> Callable[[Any], None]:
    """Gives a function that must be told before native code replaces a file.

    With a `device`, the script sees no other GPU.
    """
    environment.withdraw()
    try:
        before_write = _protect(script)
    except OSError as error:
        reason = f"the script was not started, because its project cannot be protected: {error}"
        raise CaseFailed(Status.UNAVAILABLE, reason) from None
    for variables in TRACKERS.values():
        for name, value in variables.items():
            environment.update({name: value and value.format(folder=script.own_folder)})
    if device:
        _hide_other_gpus(device)
    return before_write


def _protect(script: ScriptRun) -> Callable[[Any], None]:
    if script.protection == "overlay":
        _mount_overlays(script)
        return lambda _: None
    projects = list(map(Path, script.projects))
    mirror = Mirror(projects, Path(script.own_folder))
    mirror.enter()
    if script.protection == "guarded copy":
        landlock.forbid_writes(with_link_targets(projects), Path(script.scratch))
    return mirror.before_replacing


def _mount_overlays(script: ScriptRun) -> None:
    folders = with_link_targets(list(map(Path, script.projects)))
    overlay.mount(folders, Path(script.own_folder), Path(script.scratch))


def _hide_other_gpus(device: str) -> None:
    """Most scripts take a GPU if they find one."""
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    index = int(device.partition(":")[2] or 0)
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        os.environ["CUDA_VISIBLE_DEVICES"] = str(index)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(listed.split(",")[index : index + 1])
