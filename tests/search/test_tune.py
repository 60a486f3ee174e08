"""The search for a batch size."""

import json
from pathlib import Path

import numpy as np
import planted_subjects
import pytest
from helpers import ROOT, cli

import benchbed

MIB = 2**20
QUICK = {"device": "cpu", "seconds": 0.05}


def test_it_comes_near_the_largest_batch_from_below_and_resumes():
    options = QUICK | {"bytes_a_sample": MIB // 2, "memory_limit": 400 * MIB}
    row = benchbed.tune(planted_subjects.sized, out="run", **options).iloc[0]
    tries = benchbed.load("run")
    fitted = tries.query("status == 'ok'").sort_values("batch_size").iloc[-1]
    true_limit = fitted.batch_size + (400 * MIB - fitted.peak_rss_bytes) / (MIB // 2)
    assert 0.9 * true_limit < row.largest_batch_size < true_limit
    assert (row.ended_by, row.status) == ("memory", "ok")
    assert row.tries == len(tries) <= 15
    before = {path: path.read_bytes() for path in Path("run/cases").iterdir()}
    [again] = json.loads(cli("tune", "--resume", out="run", format="json").stdout)
    assert again["recommended_batch_size"] == row.recommended_batch_size
    assert before == {path: path.read_bytes() for path in Path("run/cases").iterdir()}
    assert "made by `benchbed tune`" in cli("run", "--resume", out="run").stderr


@pytest.mark.parametrize("knee", [128, 512])
def test_it_recommends_the_knee_of_a_planted_curve(knee):
    subject = f"{ROOT}/tests/planted_timings.py:levels_off"
    assert "levelled off" in cli("tune", subject, f"--set=knee={knee}", out="run", **QUICK).stdout
    assert benchbed.tune(out="run", resume=True).recommended_batch_size[0] == knee
    assert Path("run/throughput.png").exists()


def test_the_datas_size_ends_it_and_another_error_is_not_taken_for_memory(tiny):
    options = {name: tiny[name] for name in ("data", "backend", "hidden")} | QUICK
    row = benchbed.tune(**options).iloc[0]
    assert (row.largest_batch_size, row.ended_by) == (100, "data")
    assert benchbed.tune(planted_subjects.short_last_batch, **QUICK).largest_batch_size[0] == 10
    done = cli("tune", format="json", **options | {"backend": "planted:Raises"})
    [failed] = json.loads(done.stdout)
    assert (done.returncode, failed["status"], failed["largest_batch_size"]) == (1, "crashed", None)


def test_a_target_accuracy_searches_the_rate_too():
    inputs = np.random.default_rng(0).normal(size=(3000, 8))
    np.savez("data.npz", X=inputs, y=inputs[:, 0] > 0)
    options = {
        "data": "data.npz",
        "backend": "numpy",
        "hidden": "none",
        "device": "cpu",
        "epochs": 2,
    }
    options |= {"batch_size": [20, 2000], "learning_rate": [1e-6, 0.05]}
    row = benchbed.tune(target_accuracy=0.9, out="run", **options).iloc[0]
    assert (row.recommended_batch_size, row.recommended_learning_rate) == (20, 0.05)
    assert 0 < row.time_to_target_s < row.time_to_target_with_compile_s
    assert set(benchbed.load("run").dropna(subset="time_to_target_s").seed) == {0, 1, 2}
    hopeless = benchbed.tune(target_accuracy=0.99, **options | {"learning_rate": 1e-9}).iloc[0]
    assert hopeless.recommended_batch_size is None
    assert "nothing reached 99.00%" in hopeless.reason


SLOWING = """
import time, numpy as np, benchbed

@benchbed.subject(backend="numpy", batch_size=64)
def train(batch_size):
    weight = np.ones(3)

    def step():
        time.sleep(0.001 * {seconds})
        weight[...] += 1
        return 1.0

    return benchbed.Step(step, [weight], samples=batch_size)
"""


def test_it_stops_doubling_once_the_throughput_has_fallen_far():
    Path("bench.py").write_text(SLOWING.format(seconds="(1 if batch_size <= 128 else 8)"))
    row = benchbed.tune("bench.py", **QUICK).iloc[0]
    assert (row.recommended_batch_size, row.largest_batch_size) == (128, 256)


def test_a_spent_budget_ends_it_with_what_is_known():
    Path("bench.py").write_text(SLOWING.format(seconds=1))
    done = cli("tune", "bench.py", out="run", budget=0.01, **QUICK)
    assert done.returncode == 0 and "the budget ended the search" in done.stdout
    assert list(benchbed.load("run").rounds) == [1]
