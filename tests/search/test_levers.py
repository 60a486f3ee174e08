"""What each lever does, and levers as an axis."""

import json
from pathlib import Path

import pytest
from conftest import ALL_CORES
from helpers import ROOT, cli, needs

import benchbed
from benchbed import BenchbedError
from benchbed.observer.levers import all_levers
from benchbed.search.patches import write_patch
from benchbed.subjects.base import Subject
from benchbed.supervisor.host import Host
from benchbed.sweep.options import read_sweep
from benchbed.sweep.plan import plan

pytestmark = needs("torch")
SLEEPY = f"{ROOT}/tests/planted_trainings.py:sleepy"
LEVERED = ROOT / "tests/scripts/levered.py"
ON_A_GPU = ("graphs", "cuda-graph", "fewer-waits")
QUICK = {"device": "cpu", "threads": 1, "seconds": 0.1}


def open_script(command, levers, **options):
    """The offers of all the levers, once the script has taken its first steps."""
    sweep = read_sweep(benchbed.script(command), {"device": "cpu", "levers": levers} | options)
    with Host(sweep) as host, host.start(plan(host)[0]) as worker:
        worker.open()
        return {offer.name: offer for offer in worker.call(Subject.offer_levers, []).levers}


def run_levered(report, levers="none", lines=""):
    command = ["python", LEVERED, report, *filter(None, [lines])]
    offers = open_script(command, levers, backend="torch", allow_writes=report.parent)
    return offers, json.loads(report.read_text())


def assert_lines_do_what_the_lever_does(names, folder):
    offers, plain = run_levered(folder / "plain")
    for name in names:
        assert not offers[name].is_used, name
        with_lines, by_hand = run_levered(folder / name, lines=offers[name].lines)
        assert by_hand != plain and with_lines[name].is_used, name
        if offers[name].why_not != "for a GPU only":
            assert run_levered(folder / name, levers=name)[1] == by_hand, name


def test_each_torch_levers_lines_do_what_it_does(tmp_path_factory):
    """A new lever fails here until levered.py reports what it changes."""
    levers = [one for one in all_levers().values() if one.library == "torch"]
    # Those for threads are tested below, and a graph's lines on a GPU.
    names = [one.name for one in levers if one.rivals != "threads" and one.name not in ON_A_GPU]
    assert_lines_do_what_the_lever_does(names, tmp_path_factory.mktemp("reports"))


@pytest.mark.parametrize(("name", "threads"), [("one-thread", 2), ("all-threads", 1)])
def test_a_lever_for_threads(name, threads, tmp_path_factory, monkeypatch):
    if len(ALL_CORES) < 2:
        pytest.skip("needs two cores")
    monkeypatch.setenv("PLANTED_THREADS", f"{threads} {ALL_CORES[0]} {ALL_CORES[1]}")
    assert_lines_do_what_the_lever_does([name], tmp_path_factory.mktemp("reports"))


KERAS = """
import keras, numpy as np
layers = keras.layers.Dense(8), keras.layers.Dropout(0.2), keras.layers.Dense(1)
model = keras.Sequential([keras.Input((4,)), *layers])
model.compile("sgd", "mse", jit_compile=False)
inputs = np.random.randn(80, 4)
model.fit(inputs, inputs[:, :1], batch_size=4, epochs=10**6, verbose=0)
"""


@needs("keras", "jax")
def test_kerass_levers_do_the_same_from_outside_and_in_a_patch(keras_preloaded):
    Path("fit.py").write_text(KERAS)
    offers = open_script("python fit.py", "none", backend="jax")
    assert list(offers) == ["jit-compile", "steps-per-execution", "mixed-bfloat16"]
    pulled = open_script("python fit.py", "+".join(offers), backend="jax")
    patch = write_patch(list(offers.values()), "fit.py", Path.cwd())
    assert '"mse", jit_compile=True, steps_per_execution=16)' in patch.text()
    Path("fit.py").write_text(*patch.versions.values())
    patched = open_script("python fit.py", "none", backend="jax")
    for name, offer in offers.items():
        assert (offer.is_used, pulled[name].is_used, patched[name].is_used) == (False, True, True)


@needs("keras", "jax")
def test_several_keras_steps_at_a_time_train_the_same(keras_preloaded):
    Path("fit.py").write_text(KERAS)
    options = {"levers": "none,steps-per-execution", "baseline": "levers=none", "seconds": 0.02}
    frame = benchbed.verify(benchbed.script("python fit.py"), backend="jax", **QUICK | options)
    assert frame.training[1] == "same", frame.training_note[1]


def test_levers_are_an_axis_of_a_run():
    options = QUICK | {"rounds": 1, "baseline": "levers=none", "out": "run"}
    assert cli("run", SLEEPY, "--levers", "none, Fused + BF16,tf32", **options).returncode == 0
    frame = benchbed.load("run").astype(object).fillna("")
    assert list(frame.levers) == ["none", "fused+bf16", "tf32"]
    assert list(frame.training) == ["", "close", ""]
    assert frame.reason[2] == "the lever tf32 does not apply: for a GPU only"


@pytest.mark.parametrize(
    ("subject", "levers", "words"),
    [
        (SLEEPY, "fuzed", "fused"),
        (SLEEPY, "compile+cuda-graph", "cannot be combined"),
        (None, "fused", "not to the built-in model"),
    ],
)
def test_bad_levers_are_refused(subject, levers, words):
    with pytest.raises(BenchbedError, match=words):
        benchbed.run(subject, levers=levers)


def test_a_subjects_own_axis_may_still_be_named_levers():
    @benchbed.subject(backend="numpy", levers=[1, 2])
    def own(levers):
        import numpy as np

        weight = np.ones(1)
        return benchbed.Step(lambda: np.add(weight, levers, out=weight)[0], [weight])

    frame = benchbed.run(own, levers="3,4", rounds=1, **QUICK)
    assert list(zip(frame.levers, frame.status, strict=True)) == [(3, "ok"), (4, "ok")]
