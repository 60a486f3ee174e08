"""Whether two versions do the same training."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, cli, needs
from hypothesis import given
from hypothesis import strategies as st

import benchbed
import benchbed.plot
from benchbed.spec.training import Schedule
from benchbed.subjects.equivalence.curves import first_gap
from benchbed.subjects.equivalence.schedules import _end_of
from benchbed.supervisor.host import Host
from benchbed.supervisor.training import Baseline, Version
from benchbed.sweep.options import read_sweep
from benchbed.sweep.plan import plan

FILE = ROOT / "tests/planted_trainings.py"
SCRIPT = ["python", ROOT / "tests/scripts/versions.py", "{variant}"]
FLAGS = {"device": "cpu", "threads": 1, "rounds": 1, "seconds": 0.02}
QUICK = FLAGS | {"stats": False}


def assert_verdicts(subject, expected, base="plain", for_script=0, seconds=0.1, **options):
    """`expected` gives each variant's verdict, and some words of its note."""
    sweep = read_sweep(subject, QUICK | {"variant": [base, *expected]} | options)
    with Host(sweep) as host:
        first, *others = plan(host)
        with Baseline(Version(host, first), seconds, for_script) as baseline:
            found = {one.axes["variant"]: baseline.compare(Version(host, one)) for one in others}
    for variant, (verdict, words) in expected.items():
        assert found[variant].verdict == verdict, (variant, found[variant].note)
        assert words in found[variant].note, variant


@needs("torch")
def test_honest_changes_train_the_same():
    expected = {
        "fused": ("same", "gradients and updates agree in steps 1 to 5, and the loss curves"),
        "compiled": ("same", ""),
        "accumulation": ("same", "loss curves"),
        "scaler+fused": ("same", ""),
        "other start": ("same", "it was given the baseline's"),
        "average": ("same", ""),
        "extra pass": ("same", ""),
        "bfloat16": ("close", "Rounding to bfloat16 explains"),
        "dropout by hand": ("unknown", "written by hand"),
    }
    assert_verdicts(f"{FILE}:torch_model", expected)
    assert_verdicts(f"{FILE}:torch_model", {"penalty": ("same", "The updates agree")}, base="sgd")


@needs("torch")
def test_altered_training_is_named_with_its_cause():
    causes = {
        "undivided": "Every gradient is 4 times as large.",
        "ascent": "Every gradient has the opposite sign.",
        "frozen": "these 2 tensors no longer train: 0.weight, 0.bias.",
        "epsilon": "The gradients agree and the updates do not, so look at the optimiser.",
        "no decay": "weight_decay is 0 against 0.01",
        "stale": "At step 2, the gradient of",
        "dropped rows": "At step 1, the gradient of",
        "more dropout": "Dropout is at 0.5, and in the baseline it is at 0.2.",
        "early decay": "At step 9, the learning rate is 0.001 against 0.01",
        "late fault": "At step 11, the loss is",
        "wider": "another model, with 916 trainable parameters against 612",
        "larger start": "initialised differently: 0.weight",
        "larger gain": "1.weight starts at 5 ± 0, against 1 ± 0",
        "symmetric": "initialised differently: 0.weight",
        "dropout by channel": "Dropout is at 0.2 by channel",
    }
    expected = {variant: ("different", words) for variant, words in causes.items()}
    assert_verdicts(f"{FILE}:torch_model", expected)


@needs("torch")
def test_a_lower_precision_does_not_hide_a_fault_under_batch_norm():
    expected = {
        "batch norm+bfloat16": ("close", "In float32, the two versions' first steps agree."),
        "batch norm+bfloat16+dropped rows": ("different", "At step 1"),
    }
    assert_verdicts(f"{FILE}:torch_model", expected, base="batch norm")


@needs("torch")
def test_other_random_numbers_are_not_taken_for_other_training():
    expected = {
        "noise+fused": ("same", ""),
        "other noise": ("unknown", "draw different random numbers"),
        "noise+overflow": ("unknown", "scaler skips"),
    }
    assert_verdicts(f"{FILE}:torch_model", expected, base="noise")


@needs("torch")
def test_state_seeds_and_late_steps_are_compared_in_a_script_that_is_seen_to_its_end():
    expected = {
        "fused+other-start": ("same", "This covers the whole script."),
        "worker+seed-by-epoch+rebound-average": ("same", "agree up to step 600"),
        "still-average": ("different", "the copy of 0.weight changes, and here it never does"),
        "quick-average": ("different", "the copy of 0.weight moves 1.9"),
        "no-momentum": ("different", "1.running_mean changes, and here it never does"),
        "low-momentum": ("different", "so look at its momentum or decay"),
        "constant-seed": ("different", "the same seed in steps 151 and 301"),
        "worker+constant-worker-seed": ("different", "NumPy's generator the same seed in several"),
        "late-stop": ("different", "At step 580, the learning rate is 0"),
        "late-labels": ("different", "At step 598, the loss is"),
        "stopped-average": ("different", "By the last step, the copy of"),
        "fewer-epochs": ("different", "It ends after 300 steps, and the baseline goes on."),
    }
    script = benchbed.script(["python", ROOT / "tests/scripts/outliving.py", "{variant}"])
    assert_verdicts(script, expected, for_script=600, backend="torch")
    expected = {"late-stop": ("same", "This covers the script only up to step")}
    assert_verdicts(script, expected, backend="torch")


@pytest.mark.parametrize("seen_until", [1, 2000])
def test_a_cosine_ends_at_its_first_low_point(seen_until):
    rates = [(step, 1 + math.cos(math.pi * step / 8000)) for step in range(seen_until, 30_000)]
    assert _end_of(Schedule(rates=rates, last_step=30_000)) == pytest.approx(8000, abs=6)


@needs("torch")
@pytest.mark.internals
def test_schedulers_are_run_ahead_to_their_end():
    script = benchbed.script(["python", ROOT / "tests/scripts/scheduled.py", "{variant}"])
    expected = {
        "by-step": ("same", "the schedules agree up to step 8,001"),
        "earlier": ("different", "step 7,001, its scheduler gives a learning rate of 0.0001"),
        "sequence": ("different", "step 5,001, its scheduler gives a learning rate of 0.01 "),
        "none": ("unknown", "Only the baseline has a scheduler"),
    }
    assert_verdicts(script, expected, for_script=0.01, seconds=3, backend="torch")
    expected = {"clamped-cosine": ("same", "the schedules agree up to step 9,001")}
    assert_verdicts(script, expected, "cosine", for_script=0.01, seconds=3, backend="torch")


@needs("keras", "jax")
def test_a_keras_schedule_and_the_planned_steps_are_compared(keras_preloaded):
    Path("fit.py").write_text("""
import sys, keras, numpy as np
boundary, epochs = {"plain": (5e4, 9000), "later": (6e4, 9000),
                    "longer": (5e4, 9001), "copy": (5e4, 9000)}[sys.argv[1]]
keras.utils.set_random_seed(0)
rate = keras.optimizers.schedules.PiecewiseConstantDecay([int(boundary)], [0.01, 0.001])
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(rate), "mse")
inputs = np.random.randn(40, 4)
model.fit(inputs, inputs[:, :1], batch_size=4, epochs=epochs, verbose=0, shuffle=False)
""")
    expected = {
        "copy": ("same", ", of 90,000 planned."),
        "later": ("different", "a learning rate of 0.01 against 0.001."),
        "longer": ("different", "It is set to take 90,010 steps, and the baseline 90,000."),
    }
    assert_verdicts(benchbed.script("python fit.py {variant}"), expected, backend="jax")


def test_a_first_update_that_is_larger_than_the_weights_is_not_taken_for_another_start():
    Path("train.py").write_text("""
import sys, numpy as np, benchbed
weight = np.zeros(3) + (50 if sys.argv[1] == "elsewhere" else 0)
for _ in range(50):
    weight += 0.5 if sys.argv[1] == "quicker" else 0.1
    benchbed.mark(1 / (1 + weight[0]), samples=4, weights=[weight])
""")
    expected = {"quicker": ("different", "5 times as large"), "elsewhere": ("unknown", "")}
    assert_verdicts(benchbed.script("python train.py {variant}"), expected, backend="numpy")


def test_verify_sees_a_late_fault_with_whole():
    Path("train.py").write_text("""
import numpy as np, benchbed
weight = np.ones(3)
for step in range(1, 501):
    weight += 1
    benchbed.mark(np.inf if step == 490 else 1.0, samples=4, weights=[weight])
""")
    script = benchbed.script("python train.py")
    assert benchbed.verify(script).status[0] == "ok"
    assert benchbed.verify(script, whole=True).reason[0] == "the loss is inf at step 490"


@needs("torch")
@pytest.mark.internals
def test_versions_of_a_script():
    expected = {
        "worker": ("same", "steps 3 to 7"),
        "other-start": ("same", "it was given the baseline's"),
        "doubled": ("different", "Every gradient is 2 times as large."),
    }
    assert_verdicts(benchbed.script(SCRIPT), expected, backend="torch")
    expected = {"gan+other-start": ("same", ""), "gan+rate": ("different", "lr is 0.2 against 0.1")}
    assert_verdicts(benchbed.script(SCRIPT), expected, base="gan", backend="torch")


@needs("jax")
def test_jax_is_compared_by_its_updates():
    expected = {
        "copy": ("same", "The updates agree"),
        "bfloat16": ("close", "bfloat16"),
        "early decay": ("different", "At step "),
    }
    assert_verdicts(f"{FILE}:jax_port", expected)


def test_a_scaled_loss_is_no_verdict_where_gradients_cannot_be_seen():
    expected = {"sum": ("unknown", "64 times"), "faster rate": ("different", "1.2 times as large")}
    assert_verdicts(f"{FILE}:numpy_port", expected)


@needs("jax")
def test_ports_are_ranked_against_each_other_with_a_verdict():
    Path("ports.py").write_text("""
import benchbed
import planted_trainings

@benchbed.subject(backend="jax")
def original():
    return planted_trainings.jax_port("plain")

@benchbed.subject(backend="numpy", variant=["plain", "faster rate", "sum", "other start"])
def port(variant):
    return planted_trainings.numpy_port(variant)
""")
    done = cli("run", "ports.py", baseline="subject=original", out="run", **FLAGS)
    ports = benchbed.load("run").query("subject == 'port'")
    assert list(ports.training) == ["same", "different", "different", "unknown"]
    assert "start from different weights" in list(ports.training_note)[-1]
    assert ports.speedup.notna().all()
    assert re.search(
        r"sum is [\d.]+ times as fast \(no interval\), but it trains diff", done.stdout
    )


def test_a_run_stores_its_verdicts_and_never_crowns_other_training_in_silence():
    options = FLAGS | {"set": "variant=plain,copy,faster rate", "out": "run"}
    done = cli("run", f"{FILE}:numpy_port", baseline="variant=plain", **options)
    assert "1 case passed the usual checks, and also trained like the baseline." in done.stdout
    assert "2 cases ran on the CPU" in done.stdout
    summary = done.stdout.partition("\n\n")[0]
    for clause in re.split(r"[;\n]", summary):
        assert "faster rate" not in clause or "but it trains differently" in clause
    header = cli("show", "run", format="csv").stdout.partition("\n")[0]
    assert ",description,training,training_note,levers,block_size,wall_s" in header
    assert list(benchbed.load("run").training.fillna("")) == ["", "same", "different"]
    assert Path("run/loss.png").exists()

    elsewhere = benchbed.load("run", baseline={"variant": "copy"})
    assert list(elsewhere.training.fillna("")) == ["unknown", "", "unknown"]
    lines = benchbed.plot.loss(elsewhere.query("variant != 'copy'")).axes[0].lines
    assert len(lines) == 2 and lines[0].get_ydata()[0] > 10 * lines[0].get_ydata()[-1]


def test_without_a_baseline_nothing_is_called_verified():
    done = cli("run", f"{FILE}:numpy_port", set="variant=plain,sum", **FLAGS)
    assert "verified" not in done.stdout.lower()
    assert "ran on the CPU, stayed finite, and changed the weights" in done.stdout
    assert "add --baseline variant=plain" in done.stdout


@pytest.mark.parametrize(("variant", "code"), [("copy", 0), ("faster rate", 1)])
def test_verify_fails_on_other_training(variant, code):
    options = {"set": f"variant=plain,{variant}", "baseline": "variant=plain", "device": "cpu"}
    done = cli("verify", f"{FILE}:numpy_port", format="json", **options)
    base, other = json.loads(done.stdout)
    assert (done.returncode, other["training"]) == (code, "different" if code else "same")
    assert (base["training"], base["trainable_parameters"], base["frozen_parameters"]) == (
        None,
        12,
        0,
    )
    assert base["first_loss"] > 10 * base["last_loss"]


@given(st.integers(0, 2**32), st.integers(10, 80))
def test_a_curve_may_drift_as_far_as_its_yardstick_does(seed, start):
    random = np.random.default_rng(seed)
    base = np.exp(-np.arange(100) / 50)
    honest, yardstick = base + 1e-3 * random.normal(size=(2, 100)) * np.arange(100) / 10
    assert first_gap(base, honest, [yardstick], floor=1e-3) is None
    shifted = honest + 0.5 * (np.arange(100) >= start)
    assert first_gap(base, shifted, [yardstick], floor=1e-3).index == start
