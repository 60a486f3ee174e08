"""The observer inside real programs."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers import ROOT, needs

from benchbed.observer.environment import variables

SUBSCRIBER = """
import sys
from benchbed.observer.events import subscribe

def listen(observer):
    def report(step):
        print("step", [fetch.rows for fetch in step.fetches], len(step.calls), len(step.losses))

    def end():
        print("end", sorted({"benchbed", "msgspec", "greenlet"} & sys.modules.keys()))

    subscribe({observer.steps.ended: report, observer.ended: end})
"""
TRAINING = """
import sys
print("torch" in sys.modules)
import torch

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for inputs in torch.utils.data.DataLoader(torch.ones(5, 2), 3):
    model(inputs).sum().backward()
    optimizer.step()
"""


def run_observed(python, program, *paths):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path.cwd()), *paths])}
    environment |= variables("subscriber:listen", environment)
    return subprocess.run([python, "-c", program], env=environment, capture_output=True, text=True)


@needs("torch")
def test_it_is_loaded_through_the_environment_into_an_interpreter_without_benchbed():
    venv.create("bare", symlinks=True)
    Path("subscriber.py").write_text(SUBSCRIBER)
    Path("sitecustomize.py").write_text("print('own')")
    done = run_observed("bare/bin/python", TRAINING, sysconfig.get_path("purelib"))
    expected = ["own", "False", "step [3] 1 1", "step [2] 1 1", "end []"]
    assert done.stdout.splitlines() == expected, done.stderr


def test_a_fault_in_loading_it_does_not_stop_the_program():
    done = run_observed(sys.executable, "print('ran')")
    assert (done.returncode, done.stdout) == (0, "ran\n")
    (message,) = done.stderr.splitlines()
    assert message.startswith("benchbed cannot observe this process: ModuleNotFoundError")


@needs("torch", "keras", "jax", "tensorflow")
@pytest.mark.internals
def test_undoing_every_patch_leaves_nothing_behind():
    done = subprocess.run([sys.executable, ROOT / "tests/scripts/undoing.py"], capture_output=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["steps"] == 3
    some = {"torch.autograd.backward", "torch.compile", "torch.rand", "model._compiled_call_impl"}
    assert some | {"keras.Model.compile", "jax.jit"} <= set(found["patched"])
    assert found["left"] == []


COMPILING_LATE = """
import sys, torch
print("torch._dynamo" in sys.modules)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def step(inputs):
    model(inputs).sum().backward()
    optimizer.step()

step(torch.ones(3, 2))
compiled = torch.compile(step, backend="eager")
for _ in range(2):
    compiled(torch.ones(3, 2))
codes = torch._dynamo.convert_frame.input_codes.seen
print([one().co_name for one in codes if one() and "observer" in one().co_filename])
"""


@needs("torch")
@pytest.mark.internals
def test_the_compiler_is_imported_only_by_the_program_and_then_leaves_the_hooks_alone():
    Path("subscriber.py").write_text(SUBSCRIBER)
    lines = run_observed(sys.executable, COMPILING_LATE).stdout.splitlines()
    assert lines[:4] == ["False", *["step [] 1 1"] * 3]
    assert not {"publish", "_begin", "_end", "_run"} & set(lines[4].split("'"))
