"""Finding steps in a series of runs, and the history command."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, cli, made_up, needs, store

from benchbed.stats.steps import find_new_step, find_steps

SIMULATION = runpy.run_path(str(ROOT / "benchmarks/calibrate_statistics.py"))


@needs("ruptures")
@pytest.mark.parametrize("seed", range(20))
def test_steps_are_found_and_spikes_and_noise_are_not(seed):
    series = np.exp(np.random.default_rng(seed).normal(0, 0.01, 120))
    series[[0, 20, 119]] *= 1.8
    assert find_steps(series, 0.03) == []
    series[50:] *= 1.1
    series[90:] *= 0.8
    assert [(step.index, step.change) for step in find_steps(series, 0.03)] == [
        (50, pytest.approx(0.1, abs=0.025)),
        (90, pytest.approx(-0.2, abs=0.025)),
    ]


@needs("ruptures")
@pytest.mark.parametrize("seed", range(5))
def test_a_slow_drift_is_no_step_and_hides_none(seed):
    series = np.exp(np.random.default_rng(seed).normal(0, 0.02, 200) + np.linspace(0, 0.3, 200))
    assert find_steps(series, 0.03) == []
    series[120:] *= 1.2
    assert [step.index for step in find_steps(series, 0.03)] == [120]


@needs("ruptures")
def test_history_names_the_commit_and_the_version():
    Path("files").mkdir()
    for index in range(12):
        seconds = 0.001 if index < 7 else 0.0012
        benchmarks = [{"name": "t", "stats": {"median": seconds}}]
        content = {"benchmarks": benchmarks, "commit_info": {"id": f"c{index}"}}
        Path(f"files/{index}.json").write_text(json.dumps(content))
        record = made_up([seconds])
        record.software.versions["numpy"] = "2.0" if index < 7 else "2.1"
        store(f"runs/{99 - index}", [record], commit=f"c{index}", started=f"2026-01-{index + 1:02}")
    for folder in ("files", "runs"):
        [change] = json.loads(cli("history", folder, format="json").stdout)
        assert (change["index"], change["commit"]) == (7, "c7")
        assert change["change"] == pytest.approx(0.2)
    assert "numpy 2.0 → 2.1" in cli("history", "runs").stdout
    assert Path("results/history.png").exists()


def history_of(seconds, *arguments, machines=("A",), pythons=("3.12.1",)):
    Path("files").mkdir()
    for index, value in enumerate(seconds):
        for python in pythons:
            cpu = machines[index % len(machines)]
            factor = (1 + machines.index(cpu) / 3) * (1 + pythons.index(python))
            content = {
                "machine_info": {"cpu": {"brand_raw": cpu}, "python_version": python},
                "commit_info": {"id": f"c{index}", "time": f"2026-01-{index + 1:02}"},
                "benchmarks": [{"name": "t", "stats": {"median": value * factor}}],
            }
            Path(f"files/{python}-{index}.json").write_text(json.dumps(content))
    changes = json.loads(cli("history", "files", format="json").stdout)
    return cli("history", "files", *arguments), [
        (c["commit"], round(c["change"], 2), c["lasting"]) for c in changes
    ]


@needs("ruptures")
@pytest.mark.parametrize(
    ("seconds", "changes", "words", "code"),
    [
        ([1, 1], [], "too few runs", 0),
        ([1, 1, 10, 10, 10], [("c2", 9, False)], "too few runs", 1),
        ([1, 1.01] * 5 + [4.02, 4.02], [("c10", 3, False)], "possible", 1),
        ([1] * 6 + [2] * 3, [("c6", 1, True)], "lasting", 1),
        ([1] * 6 + [2] * 9, [("c6", 1, True)], "lasting", 0),
        ([1] * 8 + [0.5], [("c8", -0.5, False)], "possible", 0),
        ([1] * 8, [], "No lasting step", 0),
    ],
)
def test_history_reassures_only_where_it_can_know(seconds, changes, words, code):
    done, found = history_of(seconds, "--strict")
    assert (found, done.returncode, words in done.stdout) == (changes, code, True)
    assert ("No lasting step" in done.stdout) == (words == "No lasting step")


@needs("ruptures")
def test_each_python_has_its_series():
    assert (
        history_of([1] * 6 + [1.25] * 6, pythons=("3.11.9", "3.12.1"))[1]
        == [("c6", 0.25, True)] * 2
    )


@needs("ruptures")
def test_a_pool_of_machines_hides_no_step_that_all_of_them_show():
    assert history_of([1] * 8 + [2] * 7, machines=("A", "B", "C"))[1] == [("c8", 1, True)]


@needs("ruptures")
def test_a_steps_size_is_that_of_its_drawn_levels():
    [step] = find_steps(np.concatenate([np.linspace(1, 1.3, 60), np.linspace(4, 5, 60)]), 0.03)
    assert (step.index, step.before, step.after) == pytest.approx((60, 1.26, 4.12), abs=0.01)
    assert step.change == step.after / step.before - 1


@needs("ruptures")
@pytest.mark.parametrize("heavy", [False, True])
@pytest.mark.parametrize(("length", "trials"), [(20, 200), (100, 100)])
def test_correlated_noise_rarely_gives_a_false_step(length, trials, heavy):
    random, alarms = np.random.default_rng(0), 0
    for _ in range(trials):
        series = SIMULATION["unchanged_series"](random, length, 0.1, 0.6, heavy)
        alarms += bool(SIMULATION["reported_steps"](series))
    assert alarms <= 0.05 * trials


@needs("ruptures")
def test_a_step_is_found_in_correlated_noise():
    random, found = np.random.default_rng(0), 0
    for _ in range(40):
        series = SIMULATION["unchanged_series"](random, 100, 0.02, 0.6, heavy=False)
        series[50:] *= 1.2
        found += SIMULATION["reported_steps"](series) == [50]
    assert found >= 36


def test_a_jump_stays_a_possible_step_for_five_runs():
    for runs in range(1, 6):
        assert find_new_step([1, 1.01] * 10 + [1.5] * runs, 0, 0.03).index == 20


@needs("ruptures")
@pytest.mark.parametrize(
    ("latest", "threshold", "code"),
    [
        ([1.02] * 3, "1%", 1),
        ([1.02] * 3, "3%", 0),
        ([2, 2, 2, 1.05], "10%", 0),
        ([2, 2, 2, 1.5], "10%", 1),
    ],
)
def test_strict_follows_the_threshold(latest, threshold, code):
    done, _ = history_of([1] * 8 + latest, "--strict", "--threshold", threshold)
    assert done.returncode == code
