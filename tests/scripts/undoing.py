"""Trains under all of benchbed's patches, undoes them, and prints what is left: undoing.py"""

import json
import os
import sys
import warnings

os.environ["KERAS_BACKEND"] = "torch"

import jax
import keras
import tensorflow
import torch

from benchbed.backends.torch.probe import TorchProbe
from benchbed.observer.events import subscribe
from benchbed.observer.levers import Conditions, all_levers
from benchbed.observer.program import Observer
from benchbed.observer.torch.scalers import SkippedUpdates
from benchbed.observer.torch.site import TorchSite
from benchbed.spec.training import Replay

model = torch.nn.Linear(2, 1)


def train():
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu")
    for inputs in torch.utils.data.DataLoader(torch.ones(6, 2), 2):
        scaler.scale(model(inputs).sum()).backward()
        scaler.step(optimizer)
        scaler.update()


def snapshot():
    """Every function of every module and class of the libraries, and their lists of hooks."""
    owners = {"model": model}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("torch", "keras", "jax", "tensorflow"):
            owners[name] = module
            for member, value in vars(module).items():
                if issubclass(type(value), type):
                    owners[f"{name}.{member}"] = value
    found = {"meta_path": list(sys.meta_path), "warning filters": list(warnings.filters)}
    for name, owner in owners.items():
        for member, value in vars(owner).items():
            if member.endswith("hooks") and isinstance(value, dict):
                found[f"{name}.{member}"] = list(value)
            elif callable(value):
                found[f"{name}.{member}"] = [id(value)]
    return found


def changes_since(earlier):
    now = snapshot()
    return sorted(name for name in earlier | now if earlier.get(name) != now.get(name))


def train_under_patches():
    observer = Observer()
    steps = []
    site = TorchSite(Conditions(False, lambda: 2, False, False))
    for name in ("jit-compile", "steps-per-execution"):
        all_levers()[name].apply(site)
    probe = TorchProbe(Replay(folder="", across_devices=True, without_autocast=True), 0)
    probe.replace_keras_dropout()
    with subscribe({observer.steps.ended: steps.append}), SkippedUpdates().subscriptions:
        observer.start()
        train()
        yield len(steps)
        observer.stop()
    site.patches.undo()
    probe.patches.undo()
    yield


assert keras.Model and jax.jit and tensorflow.GradientTape
train()
from torch._inductor import config  # noqa: E402, F401

with torch.compiler.set_stance("default"):
    before = snapshot()
run = train_under_patches()
step_count = next(run)
patched = changes_since(before)
next(run)
print(json.dumps({"steps": step_count, "patched": patched, "left": changes_since(before)}))
