"""Bugs that raise no error, the loss curve, and a Step's own accuracy."""

import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, cli, needs
from hypothesis import given
from hypothesis import strategies as st

import benchbed
from benchbed.analysis.symptoms import NEXT_STEPS
from benchbed.stats.losses import LossCurve, rise
from benchbed.store.folder import RunFolder

FILE = ROOT / "tests/planted_trainings.py"
QUICK = {"device": "cpu", "threads": 1, "rounds": 1, "seconds": 0.1, "stats": False}


def symptoms(frame):
    codes = [[code for code in found if code in NEXT_STEPS] for found in frame.findings]
    return dict(zip(frame.variant, codes, strict=True))


@needs("torch")
@pytest.mark.internals
def test_each_bug_is_named_and_honest_code_is_not():
    expected = {
        "plain": [],
        "zeroed in place+accumulation+scaler": [],
        "batch norm+frozen norm": [],
        "ascent": ["loss-rises"],
        "stale": ["stale-gradients"],
        "eval": ["eval-mode"],
        "forgotten head": ["no-optimizer"],
        "zero": ["zero-gradients"],
        "overflow": ["skipped-updates"],
    }
    frame = benchbed.run(f"{FILE}:torch_model", variant=list(expected), out="run", **QUICK)
    assert symptoms(frame) == expected
    records = RunFolder("run").records([], pytest.fail)
    (seen,) = (one.symptoms for one in records if one.symptoms.scaler_skips)
    assert seen.scaler_skips == seen.scaler_updates // 2


@needs("torch")
def test_a_scripts_bugs_are_named_by_verify():
    script = benchbed.script(["python", ROOT / "tests/scripts/versions.py", "{variant}"])
    expected = {"gan": [], "stale+eval": ["stale-gradients", "eval-mode"]}
    frame = benchbed.verify(script, variant=list(expected), backend="torch", device="cpu")
    assert symptoms(frame) == expected
    assert list(frame.status) == ["ok", "ok"]
    assert list(frame.trainable_parameters) == [69, 49]


@needs("torch")
def test_passes_over_ever_new_rollouts_are_not_passes_over_a_data_set():
    script = benchbed.script(["python", ROOT / "tests/scripts/unusual.py", "{variant}"])
    frame = benchbed.run(script, variant="rollouts", backend="torch", **QUICK | {"seconds": 0.3})
    assert symptoms(frame) == {"rollouts": []}


@needs("torch")
def test_honest_training_that_looks_like_a_bug_is_told_from_the_bug():
    expected = {
        "experts": [],
        "cancelled router": ["zero-gradients"],
        "frozen norm": [],
        "frozen norms": [],
        "backbone left in eval": ["eval-mode"],
        "model left in eval": ["eval-mode"],
        "closed branch": [],
        "rate of zero": [],
        "growing rewards": [],
        "explosion": ["loss-rises"],
    }
    script = benchbed.script(["python", ROOT / "tests/scripts/unusual.py", "{variant}"])
    frame = benchbed.verify(script, variant=list(expected), backend="torch", device="cpu")
    assert symptoms(frame) == expected
    notes = dict(zip(frame.variant, map(" ".join, frame.notes), strict=True))
    assert "the gradients of router.weight are" in notes["cancelled router"]
    assert [name for name in notes if "never moved" in notes[name]] == ["rate of zero"]


@needs("torch")
@pytest.mark.internals
def test_weights_that_are_left_alone_on_purpose_are_told_from_forgotten_ones():
    # They share one process, since this one may not import torch.
    program = "import json, planted_trainings as p; print(json.dumps(p.watched_habits()))"
    assert json.loads(subprocess.check_output([sys.executable, "-c", program])) == {
        "experts chosen by row": {},
        "experts chosen by step": {},
        "skipped last layer": {"unmoved": ["2"]},
        "cancelled bias": {},
        "loss times zero": {"unmoved": ["0"], "zero-gradients": ["0"]},
        "linear probe": {},
        "optimised under no_grad": {"unmoved": ["0"]},
        "teacher": {},
        "teacher that never follows": {"unmoved": ["1"]},
        "student in eval": {"eval-mode": ["0"]},
        "some gradients dropped": {},
        "all gradients dropped": {"unmoved": ["0", "1"]},
        "unused layer": {"unmoved": ["1"]},
        "layer that waits for its turn": {},
        "optimiser that never steps": {"unmoved": ["1"]},
    }


def test_the_built_in_model_stores_its_loss_curve(tiny):
    benchbed.run(out="run", **tiny | {"seconds": 0.1})
    (record,) = RunFolder("run").records([], pytest.fail)
    curve = record.rounds[0].loss_curve
    assert curve[-1][0] >= record.rounds[0].steps and curve[-1][1] < curve[0][1]


@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=40), st.integers(1, 30))
def test_a_curve_keeps_the_mean_of_all_its_losses(some, repeats):
    curve = LossCurve()
    for _ in range(repeats):
        curve.add(some)
    steps, means = np.array(curve.points()).T
    assert len(steps) <= 128 and steps[-1] == len(some) * repeats
    assert np.average(means, weights=np.diff([0, *steps])) == pytest.approx(np.mean(some), 1e-4)


@pytest.mark.parametrize("count", [20, 60, 128])
def test_noise_is_seldom_taken_for_a_rising_loss(count):
    def rises(losses):
        return rise(list(enumerate(losses))) is not None

    noise = np.random.default_rng(0).lognormal(0, 0.5, (1000, count))
    assert sum(map(rises, noise)) <= 5
    assert all(map(rises, noise[:50] + np.linspace(0, 30, count)))


def test_a_score_gives_the_accuracy_and_the_time_to_a_target():
    options = {"device": "cpu", "epochs": 3, "target_accuracy": 0.35, "out": "run"}
    assert cli("run", f"{FILE}:scored", **options).returncode == 0
    (row,), epochs = benchbed.load("run").itertuples(), benchbed.load_epochs("run")
    assert np.diff(epochs.accuracy) == pytest.approx([0.2, 0.2])
    assert row.accuracy == epochs.accuracy[2]
    assert row.time_to_target_s == pytest.approx(epochs.train_s[1])


def test_tune_reaches_a_steps_target_accuracy():
    options = {"device": "cpu", "target_accuracy": 0.9, "batch_size": [8, 160]}
    (row,) = benchbed.tune(f"{FILE}:scored", **options).itertuples()
    assert (row.status, row.recommended_batch_size) == ("ok", 160)


def test_a_score_that_is_no_accuracy_is_refused():
    frame = benchbed.verify(f"{FILE}:scored", device="cpu", result=["percent", "nothing"])
    assert list(frame.reason) == [
        "score returns 97, not an accuracy from 0 to 1",
        "score returns NoneType, not an accuracy from 0 to 1",
    ]


@needs("torch")
def test_tune_asks_for_a_score_where_there_is_none():
    (row,) = benchbed.tune(f"{FILE}:torch_model", device="cpu", target_accuracy=0.9).itertuples()
    assert row.status == "unsupported" and "needs a Step with score=" in row.reason
