"""Prepares a process for a script, so that the script cannot harm the user's work."""

import os
from pathlib import Path

from benchbed.observer import places
from benchbed.observer.imports import ImportWatcher
from benchbed.probes import environment
from benchbed.sandbox import entry
from benchbed.sandbox.policy import Policy
from benchbed.sandbox.redirection import can_create_in
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed

# With these the trackers log to a folder, and do not wait for a network that is not there.
_OFFLINE_TRACKERS = {
    "WANDB_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",  # for the older Experiment class, which has no offline mode
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
}
_OFFLINE_HUB = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}

_confinement: entry.Confinement | None = None


def confine(policy: Policy) -> int | None:
    """Gives the descriptor on which the driver must approve system calls, if there is one."""
    global _confinement
    try:
        _confinement = entry.confine(policy)
    except OSError as error:
        reason = f"the script was not started, because your files cannot be protected: {error}"
        raise CaseFailed(Status.UNAVAILABLE, reason) from None
    return _confinement.listener


def policy() -> Policy:
    assert _confinement
    return _confinement.policy


def shadow_settings() -> tuple[str, tuple[str, ...], bool] | None:
    """For `redirection.in_shadow` in another process. None where no write needs redirecting."""
    assert _confinement
    if not _confinement.refuses_writes:
        return None
    return str(policy().shadow_root), policy().writable, policy().means.files == "landlock"


def enter(device: str | None) -> None:
    """Set up the script's environment. With a `device`, the script sees no other GPU."""
    assert _confinement, "a script runs only in a worker that has been confined"
    policy = _confinement.policy
    environment.withdraw()
    if _confinement.refuses_writes:
        if not can_create_in(Path("~").expanduser()):  # where ninja builds torch's C++ extensions
            beside_other_caches = Path(os.environ["TRITON_CACHE_DIR"]).with_name("extensions")
            os.environ["TORCH_EXTENSIONS_DIR"] = str(beside_other_caches)
        redirection = entry.redirect_writes(_confinement)
        places.shadow_root = str(policy.shadow_root)
        ImportWatcher(redirection.libraries, lambda _: None, redirection.install_in_library)
    _keep_offline(policy)
    if device:
        _hide_other_gpus(device)


def _keep_offline(policy: Policy) -> None:
    if policy.means.network:
        os.environ.update(_OFFLINE_TRACKERS | _OFFLINE_HUB)
    else:  # the user can then choose, since a script may fetch its data through its tracker
        os.environ.update(_OFFLINE_TRACKERS | dict(os.environ))
    environment.update(
        {
            "COMET_OFFLINE_DIRECTORY": str(policy.discarded),
            "MLFLOW_TRACKING_URI": (policy.discarded / "mlruns").as_uri(),
            "MLFLOW_ALLOW_FILE_STORE": "true",
            "MLFLOW_EXPERIMENT_ID": None,
            "MLFLOW_RUN_ID": None,
        }
    )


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
