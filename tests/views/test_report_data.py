"""What the HTML report is made from. These need no browser."""

import random
import shlex
from pathlib import Path

import pytest
from helpers import made_up, results_of, store

from benchbed.analysis.curves import thinned
from benchbed.analysis.time_split import UNSEEN, phase_shares
from benchbed.spec.record import TimeSplit
from benchbed.sweep.options import read_sweep
from benchbed.views.report import backend_tables, command
from benchbed.views.report_data import page_data


@pytest.mark.parametrize("seed", range(5))
def test_thinning_keeps_the_ends_and_every_lone_spike(seed):
    chance = random.Random(seed)
    curve = [(step, chance.random()) for step in range(chance.randrange(500, 5000))]
    for step in range(chance.randrange(100), len(curve), len(curve) // 4):
        curve[step] = (step, 9.0)
    kept = thinned(curve, 60)
    assert len(kept) <= 60
    assert {curve[0], curve[-1], *(point for point in curve if point[1] == 9)} <= set(kept)


def test_work_that_the_sample_missed_gets_a_share_of_its_own():
    split = TimeSplit(100, {"forward": 0.001, "backward": 0.003})
    assert phase_shares(split, 0.0044) == pytest.approx({"forward": 0.25, "backward": 0.75})
    assert phase_shares(split, 0.010)[UNSEEN] == pytest.approx(0.6)


def test_the_reproducing_command_quotes_users_text():
    options = {"data": "my data; rm x.csv", "batch_size": [1, 2], "stats": False}
    sweep = read_sweep(None, options | {"backends": {"a": {"adapter": "numpy", "env": {"K": '"'}}}})
    flags = ["--batch-size", "1,2", "--data", "my data; rm x.csv", "--no-stats"]
    assert shlex.split(command(sweep)) == ["benchbed", "run", "backends.toml", *flags]
    Path("backends.toml").write_text(backend_tables(sweep))
    assert read_sweep("backends.toml", {}).backends == sweep.backends


def test_the_default_baseline_is_named_for_what_the_cases_were_compared_with():
    backends = results_of(store("backends", [made_up(), made_up(backend="jax")]))
    assert page_data(backends)["defaultBaseline"] == "the fastest on the same work"
    sizes = results_of(store("sizes", [made_up(), made_up(batch_size=8)]))
    assert page_data(sizes)["defaultBaseline"] == "the fastest on its device"
