"""The gate on a user's own repository, and the action that runs it."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from helpers import cli
from test_gate import git, verdicts

BENCH = """
import time, numpy as np, benchbed
from pathlib import Path

@benchbed.subject(backend="numpy")
def train():
    inputs, weight, kept = np.load("data/rows.npy"), np.ones(8), []
    pause = float(Path("settings.txt").read_text())

    def step():
        time.sleep(pause)
        weight[...] -= 0.01 * inputs
        {each_step}
        return float(weight @ weight)

    return benchbed.Step(step, [weight])
"""
QUICK = {"device": "cpu", "seconds": 0.02, "budget": 0, "format": "json"}


def write(each_step="pass", pause=0.001):
    Path("bench.py").write_text(BENCH.format(each_step=each_step))
    Path("settings.txt").write_text(str(pause))


@pytest.fixture(autouse=True)
def repository(in_scratch_folder):
    import numpy as np

    git("init", "--initial-branch=main")
    git("commit", "--allow-empty", "-m", "Before any benchmark")
    write()
    git("add", ".")
    git("commit", "-m", "Base")
    Path("data").mkdir()
    np.save("data/rows.npy", np.ones(8))  # untracked


def gate(base="main", *arguments, **options):
    return cli("gate", "bench.py", *arguments, base=base, **QUICK | options)


def test_each_side_reads_its_own_settings_and_both_find_untracked_data():
    write(pause=0.01)
    done = gate(metrics="time", budget=60)
    assert (done.returncode, verdicts(done)) == (1, {"time": "slower"})


def test_a_leak_fails_and_a_change_of_mathematics_is_noted():
    write("kept.append(np.ones(4096)); weight[0] += 1")
    done = gate(metrics="growth", budget=60)
    assert (done.returncode, verdicts(done)) == (1, {"growth": "worse"})
    assert json.loads(done.stdout)["verdicts"][0]["training"] == "different"


def test_other_training_is_shown_beside_a_gain_and_fails_only_on_request():
    write(pause=0.005)
    git("commit", "-am", "Slow")
    write("weight[:4] = 1", pause=0.001)
    done = gate(metrics="time", budget=60, format="table")
    assert done.returncode == 0
    assert re.search(r"time +faster .* but it trains differently", done.stdout)
    assert re.search(r"training +different", done.stdout)
    write(pause=0.001)
    git("commit", "-am", "Quick")
    write("weight[:4] = 1")
    assert gate("main", "--same-training", metrics="growth").returncode == 1
    write("weight[:4] += 0")
    done = gate("main", "--same-training", metrics="growth")
    assert (done.returncode, json.loads(done.stdout)["verdicts"][0]["training"]) == (0, "same")


def test_a_steps_own_accuracy_is_gated():
    for accuracy in (0.9, 0.5):
        source = BENCH.format(each_step="pass")
        Path("bench.py").write_text(
            source.replace("[weight])", f"[weight], score=lambda: {accuracy})")
        )
        if accuracy == 0.9:
            git("commit", "-am", "Score")
    done = gate(metrics="accuracy", budget=60)
    assert (done.returncode, verdicts(done)) == (1, {"accuracy": "worse"})


def test_a_metric_that_cannot_be_measured_is_reported_and_fails_under_strict():
    done = gate("main", "--strict", metrics="growth,accuracy")
    assert (done.returncode, verdicts(done)) == (1, {"growth": "same", "accuracy": "not measured"})
    assert "losses differ" not in done.stdout


def test_a_benchmark_that_the_base_lacks_is_new_and_one_that_the_head_breaks_fails():
    done = gate("main~1")
    assert (done.returncode, verdicts(done)) == (0, {"status": "new"})
    write("def (")
    done = gate()
    assert (done.returncode, verdicts(done)) == (1, {"status": "broken"})


def test_a_gate_that_measures_nothing_of_the_repository_says_so():
    options = {"backend": "numpy", "weights": "dense", "hidden": 8, "metrics": "bytes"} | QUICK
    done = cli("gate", base="main", **options)
    assert done.returncode == 2
    assert "nothing of this repository was measured" in done.stderr
    assert "same code and libraries" in cli("gate", base=sys.executable, **options).stderr


def test_gits_own_error_is_passed_on():
    env = os.environ | {"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1", "GIT_CONFIG_GLOBAL": os.devnull}
    assert "dubious ownership" in gate(env=env | {"GIT_CONFIG_NOSYSTEM": "1"}).stderr
