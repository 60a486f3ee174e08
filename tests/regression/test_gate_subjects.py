"""The gate on a user's own repository, and the action that runs it."""

import json
import os
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from helpers import BENCHBED, cli, eventually, flags, git
from test_gate import verdicts

import benchbed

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
    Path(".git/info/exclude").write_text("/data/")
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


def test_a_new_file_belongs_to_the_head_and_ignored_files_that_both_read_are_named():
    bench = Path("bench.py")
    reading = 'Path("settings.txt")'
    bench.write_text(bench.read_text().replace(reading, 'max(Path().glob("settings*.txt"))'))
    git("commit", "-am", "Read the last of the settings")
    Path("settings2.txt").write_text("0.01")
    done = gate(metrics="time", budget=60)
    assert (done.returncode, verdicts(done)) == (1, {"time": "slower"})
    assert "reads files that have changed: settings2.txt" in done.stdout
    assert "Both sides read the working tree's data/rows.npy, which" in done.stdout


def test_a_slower_start_fails_although_the_steps_are_the_same():
    bench = Path("bench.py")
    bench.write_text(bench.read_text().replace("def train():", "def train():\n    time.sleep(1.5)"))
    done = gate(metrics="start", budget=60)
    assert (done.returncode, verdicts(done)) == (1, {"start": "worse"})


def test_a_base_that_lacks_its_data_says_how_to_give_it():
    Path(".git/info/exclude").write_text("")
    done = gate(metrics="time")
    assert done.returncode == 2
    assert "The base did not get data/rows.npy" in done.stdout + done.stderr


def test_changed_settings_that_are_read_by_an_absolute_path_are_refused():
    bench = Path("bench.py")
    bench.write_text(bench.read_text().replace("settings.txt", str(Path("settings.txt").resolve())))
    git("commit", "-am", "Use an absolute path")
    Path("settings.txt").write_text("0.01")
    done = gate(metrics="time")
    assert done.returncode == 2
    assert "the base read settings.txt from the working tree" in done.stderr


SCRIPT = """
import json, sys, time, numpy as np, benchbed
settings, weight = json.load(open(sys.argv[1].partition("=")[2])), np.ones(8)
while True:
    time.sleep(settings["pause"])
    weight *= 1 - 0.0001 * settings["samples"]
    benchbed.mark(weight.sum(), samples=settings["samples"], weights=[weight])
"""


def test_an_absolute_path_in_a_command_leads_to_each_sides_file_and_a_new_batch_size_is_named():
    Path("train.py").write_text(SCRIPT)
    settings = Path("settings.json").resolve()
    settings.write_text('{"pause": 0.001, "samples": 8}')
    git("add", "train.py", "settings.json")
    git("commit", "-m", "Add a script")
    settings.write_text('{"pause": 0.01, "samples": 16}')
    options = flags(QUICK | {"base": "main", "metrics": "time", "budget": 60, "backend": "numpy"})
    done = cli("gate", *options, "--", "python", "train.py", f"--settings={settings}")
    assert (done.returncode, verdicts(done)) == (1, {"time": "slower"})
    (verdict,) = json.loads(done.stdout)["verdicts"]
    sizes = "a step has 8 samples on the base and 16 on the head"
    assert sizes in verdict["note"] and sizes in verdict["training_note"]
    assert "slower for each sample" in json.loads(done.stdout)["explanations"][0]["headline"]
    assert "reads files that have changed: settings.json" in done.stdout
    assert re.fullmatch(r"Failed: train.py .*\(time: slower\)\.", done.stderr.splitlines()[-1])


def test_periodic_work_that_falls_into_an_allocation_pass_is_not_taken_for_every_step():
    Path("bench.py").write_text("""
import itertools, numpy as np, benchbed

@benchbed.subject(backend="numpy", phase=[0, 2, 4, 6])
def train(phase):
    weight, numbers = np.ones(8), itertools.count()

    def step():
        np.empty(2**24 if next(numbers) % 8 == phase else 2**20, np.uint8)
        weight[...] += 1
        return 1.0

    return benchbed.Step(step, [weight])
""")
    frame = benchbed.run("bench.py", device="cpu", seconds=0.01, rounds=1)
    assert list(frame.alloc_bytes_per_step) == pytest.approx([2**20] * 4, rel=0.05)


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
    assert re.search(r"time +faster .* the head trains differently", done.stdout)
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


def test_ctrl_c_while_a_side_opens_is_no_regression(tmp_path_factory):
    started = tmp_path_factory.mktemp("marks") / "started"
    write(f"Path({str(started)!r}).touch(); time.sleep(1)")
    words = [*BENCHBED, "gate", "bench.py", "--base=main", "--device=cpu"]
    # A test run that a shell has put in the background inherits an ignored SIGINT.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, preexec_fn=listen) as process:
        assert eventually(started.exists)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "Traceback" not in errors, errors
