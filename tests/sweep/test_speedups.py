"""Cases timed in turns, their speed-ups, and the rule that stops adding rounds."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import cli, made_up, measure, needs, store
from hypothesis import given
from hypothesis import strategies as st

import benchbed
from benchbed.analysis.rows import record_row
from benchbed.analysis.speedups import add_speedups, share_noise
from benchbed.backends import toolkit
from benchbed.probes import machine
from benchbed.spec import Case
from benchbed.spec.sweep import Sweep
from benchbed.stats.speedups import pooled_noise, rounds_needed, speedup
from benchbed.supervisor.stretches import FixedStretch
from benchbed.supervisor.turns import next_turns, turn_order
from benchbed.sweep import schedule


def simulated_sweep(monkeypatch, random, cases, baseline):
    """The rows that the real scheduler ends with, when its rounds are made up. The cases are
    equally fast, with unequal, heavy-tailed noise and a drift that they share."""
    scales, records, clock = 0.02 * np.exp(random.normal(0, 0.5, cases)), {}, [0]

    def add_rounds(host, rivals, keep, *_):
        clock[0] += 1
        drift = random.normal(0, 0.2)
        for record in (record for together in rivals for record in together):
            noise = scales[record.case.seed] * random.standard_t(3)
            [one] = made_up([0.001 * np.exp(drift + noise)]).rounds
            one.group = str(clock[0])
            record.rounds.append(one)
            keep(record, None)

    monkeypatch.setattr(schedule, "add_rounds", add_rounds)
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(schedule, "new_record", lambda _, case: made_up([], seed=case.seed))
    host = SimpleNamespace(sweep=Sweep(baseline=baseline, stats=False))
    planned = [Case(backend="numpy", threads=2, seed=seed) for seed in range(cases)]
    schedule.Schedule(
        host, planned, lambda case: records.get(case.id), lambda r, _: records.update({r.id: r})
    ).run(0, budget_s=14)

    rows = [record_row(record) for record in records.values()]
    share_noise(rows)
    add_speedups(rows, baseline)
    return rows


@pytest.mark.parametrize(("cases", "sweeps"), [(2, 400), (4, 120), (16, 25)])
def test_the_stopping_rule_covers_near_95_percent(cases, sweeps, monkeypatch):
    random, rows = np.random.default_rng(0), []
    for _ in range(sweeps):
        rows += simulated_sweep(monkeypatch, random, cases, {"seed": 0})[1:]
    assert 0.925 < np.mean([row.speedup_low < 1 < row.speedup_high for row in rows]) < 0.985
    assert len({row.rounds for row in rows}) > 1


def test_equal_cases_are_seldom_shown_as_slower_than_the_luckiest(monkeypatch):
    random, rows = np.random.default_rng(0), []
    for _ in range(20):
        rows += simulated_sweep(monkeypatch, random, 16, {})
    assert np.mean([row.speedup_high < 1 for row in rows]) < 0.04
    for row in rows:
        assert row.speedup == pytest.approx(row.samples_per_s / row.baseline.samples_per_s)


def test_a_speed_up_is_the_ratio_of_the_speeds_even_if_one_case_has_more_rounds():
    case, baseline = {"a": 0.0, "b": 0.01, "c": 0.0, "d": 2.0}, {"a": 0.0, "b": 0.0, "c": 0.01}
    found = speedup(case, baseline, pooled_noise([case, baseline]))
    assert found.value == pytest.approx(np.exp(2.01 / 4 - 0.01 / 3))
    assert found.low < 1 < found.value <= found.high


def test_one_wild_case_widens_its_own_interval_and_barely_the_others():
    def widths(wild_noise):
        random, scales = np.random.default_rng(0), [0.01] * 31 + [wild_noise]
        cases = [{group: random.normal(0, scale) for group in "abc"} for scale in scales]
        noise = pooled_noise(cases)
        return [speedup(case, cases[0], noise).half_width for case in cases[1:]]

    calm, wild = widths(0.01), widths(0.5)
    assert np.median(wild) < 1.5 * np.median(calm)
    assert wild[-1] > 10 * calm[-1]


@given(st.floats(0.001, 1), st.integers(2, 50))
def test_the_second_stage_never_takes_rounds_back(width, rounds):
    assert (rounds_needed(rounds, width, 0.03) > rounds) == (width > 0.03)


def test_members_advance_at_the_same_pace_whatever_the_length_of_their_turns():
    stretches, taken = {name: FixedStretch(0.01, 40) for name in ("quick", "slow")}, []
    turn_steps = {"quick": 1, "slow": 10}
    while not stretches["quick"].is_done():
        for name in next_turns(stretches, turn_steps):
            stretches[name].add(turn_steps[name], 0.01, None)
            taken.append(name)
    assert [at for at, name in enumerate(taken) if name == "slow"] == [1, 12, 23, 34]


def test_backends_that_do_the_same_work_take_their_turns_one_after_another():
    cases = [Case(backend=name, batch_size=size) for name in "abc" for size in (1, 2, 3)]
    members = [SimpleNamespace(record=SimpleNamespace(case=case)) for case in cases]
    orders = {tuple(member.record.case for member in turn_order(members)) for _ in range(20)}
    for order in orders:
        assert set(order) == set(cases)
        assert all(len({case.batch_size for case in order[at : at + 3]}) == 1 for at in (0, 3, 6))
    assert len({order[0].backend for order in orders}) > 1


def groups(path):
    records = [json.loads(file.read_text()) for file in Path(path, "cases").iterdir()]
    return {one["group"] for record in records for one in record["rounds"]}


def test_a_group_is_timed_together_and_a_failure_costs_one_case(tiny):
    options = tiny | {"backend": "numpy,planted:Sleeps,planted:Segfault", "rounds": 3}
    frame = benchbed.run(**options | {"seconds": 0.1}, baseline={"backend": "numpy"}, out="run")
    assert list(frame.status) == ["ok", "ok", "crashed"]
    assert len(groups("run") - {None}) == 3
    assert (
        frame.speedup[0]
        == 1
        > 0.5
        > frame.speedup_high[1]
        > frame.speedup[1]
        > frame.speedup_low[1]
    )
    assert benchbed.load("run", baseline={"backend": "planted:Sleeps"}).speedup[0] > 2


def test_groups_shrink_with_the_memory_and_a_limit_gets_the_device_alone(tiny, monkeypatch):
    benchbed.run(**tiny, seed=[0, 1, 2], memory_limit="2GiB", out="limited")
    monkeypatch.setattr(machine, "available_memory", lambda: 2**29)
    benchbed.run(**tiny, seed=[0, 1, 2], out="small")
    assert len(groups("limited")) == len(groups("small")) == 3


def test_rounds_are_added_until_sharp_or_out_of_budget(tiny, capsys):
    options = tiny | {"rounds": None, "seed": [0, 1], "stats": False}
    calm = options | {"seconds": 0.2}  # one hiccup would double a shorter round's time
    assert set(benchbed.run(**calm, within="99%", budget=600).rounds) <= {3, 4, 5}
    began = time.monotonic()
    frame = benchbed.run(**options, within=1e-6, budget=8, out="run")
    assert frame.rounds.min() >= 2
    assert 4 < time.monotonic() - began < 60
    assert "them to ±0.0%" in capsys.readouterr().err
    assert benchbed.run(out="run", resume=True, budget=0.001).rounds.equals(frame.rounds)


def test_stored_runs_get_speed_ups_from_their_unpaired_rounds():
    slow = [0.002, 0.00202, 0.00198]
    store(
        "run",
        [made_up(), made_up(slow, mode="eager"), made_up(slow, weights="sparse", density=0.1)],
    )
    assert list(benchbed.load("run").speedup) == pytest.approx([1, 0.5, 0.5])
    frame = benchbed.load("run", baseline={"mode": "eager"})
    assert frame.speedup_low[0] < 2 < frame.speedup_high[0] < 2.1
    assert frame.speedup.isna()[2]
    assert benchbed.load("run", baseline={"weights": "dense"}).speedup[2] == pytest.approx(0.5)
    assert (
        "no case has the baseline mode=compiled"
        in cli("show", "run", baseline="mode=compiled").stderr
    )


def test_a_wild_interval_is_printed_as_a_range():
    output = cli("show", store("run", [made_up([0.001, 0.009])])).stdout
    assert "33,300 samples/s (0.0289 to 38,500,000,000)" in output


@pytest.mark.skipif(not toolkit.widest_vectors(), reason="needs an x86 CPU with AVX2")
def test_a_variable_that_holds_a_library_back_is_stored_and_named(tiny):
    env = os.environ | {"OPENBLAS_CORETYPE": "Nehalem", "SOME_TOKEN": "secret"}
    done = cli("run", env=env, out="held", **tiny)
    assert "handicapped: " in done.stdout and "Nehalem kernels" in done.stdout
    assert "secret" not in Path("held/run.json").read_text()
    assert "OPENBLAS_CORETYPE Nehalem → " in cli("run", "--resume", out="held").stderr
    benchbed.run(**tiny, out="free")
    assert "What sets the speed differs: OPENBLAS_CORETYPE" in cli("compare", "held", "free").stdout


def test_each_case_compiles_into_a_cache_of_its_own(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "/the/users/cache")
    records = measure(backend="planted:NamesItsCache", seed="0,1", stats=False)
    assert [Path(record.evidence.technique).parent.name for record in records] == [
        r.case.id for r in records
    ]


@needs("tensorflow")
def test_tensorflow_keeps_what_it_compiles_in_the_folder_given():
    script = """
import tensorflow as tf, benchbed.backends
benchbed.backends.toolkit_of("tensorflow").use_cache("my cache")
with tf.device("CPU"):
    tf.function(lambda x: x @ x, jit_compile=True)(tf.ones((2, 2)))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert list(Path("my cache").iterdir())


def test_a_log_is_not_silent_while_a_large_group_opens(monkeypatch, capsys):
    from benchbed.sweep import progress

    shown = progress.Progress(2)
    shown.opened(made_up())
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_QUIET_S", 0)
    shown.opened(made_up())
    assert "opening" in capsys.readouterr().err


def test_noise_is_shared_when_a_sweep_is_split_into_several_groups():
    # In the plan's order: one backend's cases, then the other's. Each pair met in its own groups.
    cases = [
        {f"{pair}-first": 0.0, f"{pair}-second": 0.01 * side}
        for side in range(2)
        for pair in range(4)
    ]
    noise = pooled_noise(cases)
    assert noise.paired.value == pytest.approx(0.01**2 / 2)
    assert speedup(cases[0], cases[4], noise).half_width < 0.03


def test_the_built_in_model_gets_a_new_server_for_each_round(tiny, own_servers):
    benchbed.run(**tiny | {"backend": "planted:NotesItsServer", "rounds": 3})
    assert len(list(Path().glob("server-*"))) == 3
