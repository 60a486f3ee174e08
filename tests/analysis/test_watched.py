"""The answers on a watched run, from planted timelines."""

import random
import re
from pathlib import Path

import pytest
from helpers import cli
from hypothesis import given
from hypothesis import strategies as st
from planted_timelines import STEPS_A_STRETCH, store_watched

import benchbed
from benchbed.observer.timeline.stretches import MOST_STRETCHES, Stretch, Stretches
from benchbed.spec.record import Recompile
from benchbed.spec.timeline import Growing, Stall

GIB, MIB = 2**30, 2**20


def slowed_by(extra_s, seed=0):
    noise = random.Random(seed)

    def lines(step):
        usual = {"train.py:9 in main": STEPS_A_STRETCH * 0.01}
        return usual | {"train.py:12 in log": STEPS_A_STRETCH * extra_s(step)}

    def step_s(step):
        return (0.01 + extra_s(step)) * noise.lognormvariate(0, 0.08)

    return {"step_s": step_s, "lines": lines}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("extra_s", "is_gradual"),
    [(lambda step: 0.008 * (step > 3000), False), (lambda step: max(0, step - 3000) * 2e-5, True)],
)
def test_a_slowdown_is_named_with_its_step_and_line(extra_s, is_gradual, seed):
    change = store_watched("run", **slowed_by(extra_s, seed)).course.changes["slowdown"]
    assert change.step == pytest.approx(3000, rel=0.05) and "train.py:12 in log" in change.sentence
    assert ("climbs" in change.sentence) == is_gradual


def test_a_longer_wait_for_data_is_named_as_that():
    waits = {"parts": lambda step: {"data": 0.2 * (step > 3700)}}
    row = store_watched("run", lambda step: 0.02 if step > 3700 else 0.01, **waits)
    assert "Waiting for data accounts for 10 ms" in row.course.changes["slowdown"].sentence


def test_episodes_that_get_longer_are_no_slowdown_but_one_slow_line_still_is():
    def lines(step):
        return {"a.py:1 in act": 0.1 * step / 2000, "a.py:2 in learn": 0.1 + 0.1 * step / 2000}

    unsized = {"training": {"uncounted": "no rule"}}
    assert not store_watched("a", lambda s: 0.005 + s / 200_000, lines=lines, **unsized).findings
    assert store_watched("b", **slowed_by(lambda s: 0.01 * (s > 3000)), **unsized).findings


def test_a_slowdown_of_every_line_must_last_longer():
    row = store_watched("long", lambda step: 0.02 if step > 2000 else 0.01)
    assert "No line has grown" in row.course.changes["slowdown"].sentence
    assert not store_watched("brief", lambda step: 0.02 if step > 3800 else 0.01).findings


@pytest.mark.parametrize(
    "honest",
    [
        slowed_by(lambda _: 0),
        slowed_by(lambda step: 0.02 * (1500 < step < 2500)),  # it has passed
        slowed_by(lambda step: 0.5 * (step % 400 < 20)),  # a pause in each epoch
        slowed_by(lambda step: 0.02 * (step > 2000)) | {"tokens": lambda s: 9 if s > 2000 else 3},
        {"held_bytes": lambda step: GIB + min(step, 1000) * MIB},  # a cache fills
        {"held_bytes": lambda step: GIB + (step > 3000) * GIB},
        {"held_bytes": lambda step: GIB + step % 500 * MIB},  # workers start anew in each epoch
        {"held_bytes": lambda step: GIB + step * 100},  # a list of losses
        {"parts": lambda step: {"compiling": 0.2 * (step in (402, 422))}},
    ],
)
def test_an_honest_run_has_no_finding(honest):
    recompiles = [Recompile("step", None, "shape")]
    assert not store_watched("run", training={"recompiles": recompiles}, **honest).findings


@pytest.mark.parametrize("field", ["held_bytes", "device_bytes"])
def test_a_leak_has_its_step_its_rate_and_the_steps_until_memory_is_full(field):
    training = {"device_size_bytes": 8 * GIB, "growing": Growing("kept", "train.py:30", MIB)}
    row = store_watched("run", training=training, **{field: lambda s: GIB + max(0, s - 2976) * MIB})
    change = row.course.changes["memory-growth"]
    assert change.step == pytest.approx(2976, rel=0.02) and "train.py:30" in change.sentence
    assert row.growth_bytes_per_step == pytest.approx(MIB, rel=0.02)
    assert row.steps_until_full == pytest.approx(6 * 1024, rel=0.02)


def test_a_small_list_is_not_blamed_for_a_large_leak():
    training = {"growing": Growing("losses", "train.py:30", 32)}
    row = store_watched("run", training=training, held_bytes=lambda step: GIB + step * MIB)
    assert "losses" not in row.course.changes["memory-growth"].sentence


def test_recompiling_is_named_from_the_step_at_which_it_keeps_happening():
    training = {"recompiles": [Recompile("step", "train.py:5", "shape", "x")]}
    row = store_watched(
        "run", training=training, parts=lambda s: {"compiling": 0.1 * (s == 402 or s > 3000)}
    )
    change = row.course.changes["recompiles"]
    assert change.step == 3002 and "50%" in change.sentence and "train.py:5" in change.next_step


def test_work_after_the_last_step_is_a_stall_only_until_the_run_has_ended_well():
    stalls = {"stalls": [Stall(4001, "train.py:40 in export")]}
    assert not store_watched("ended", process=stalls).findings
    assert store_watched("running", process=stalls | {"has_ended": False}).findings == ["stall"]


def test_a_running_training_gives_the_time_left_and_survives_a_half_written_line():
    store_watched("run", training={"planned_steps": 10_001}, process={"has_ended": False})
    with Path("run/timeline/p.stretches.jsonl").open("a") as file:
        file.write('{"training":0,"first_st')
    done = cli("show", "run")
    assert "4,001 of 10,001 steps. About 60 s to go." in done.stdout and not done.stderr


def test_the_parts_add_up_and_the_speed_includes_the_pauses():
    row = store_watched("run", parts=lambda _: {"data": 0.05, "evaluation": 0.02})
    assert row.wall_s == pytest.approx(43) and row.training_share == pytest.approx(26 / 43)
    assert row.samples_per_s == pytest.approx(800) and row.samples_per_s_low is None
    timeline = benchbed.load_timeline("run")
    parts = timeline.loc[:, "start_up_s":"other_s"].sum(axis=1)
    assert list(parts) == pytest.approx(list(timeline.seconds))
    assert (
        cli("show", "run", format="csv")
        .stdout.split()[0]
        .endswith("training_share,ranks,scaling_efficiency")
    )


def test_nightly_runs_are_compared_without_an_interval_and_followed():
    for night in range(16):
        step_s = 0.01 * (3 if night >= 8 else 1) * (1 + night % 3 / 200)
        store_watched(f"nights/{night:02}", lambda _, step_s=step_s: step_s, steps=400)
    judged = benchbed.compare("nights/00", "nights/09").set_index("metric")
    assert judged.verdict["time"] == "slower" and judged.change["time"] == pytest.approx(2)
    assert judged.low.isna().all() and judged.high.isna().all()
    assert re.search(r"\b08\b", cli("history", "nights").stdout)


@given(st.integers(0, 1000))
def test_merging_keeps_the_totals_and_a_long_pause(seed):
    noise, stretches, total_s = random.Random(seed), Stretches(), 0.0
    pause_at = noise.randrange(1, MOST_STRETCHES)
    step = 1
    for at in range(MOST_STRETCHES + 50):
        steps, seconds = (1, 500.0) if at == pause_at else (noise.randint(2, 9), noise.random())
        stretches.add(Stretch(0, step, total_s, steps, seconds, samples=3 * steps))
        step += steps
        total_s += seconds
    kept = stretches.closed
    assert len(kept) < MOST_STRETCHES * 0.6
    assert sum(one.samples for one in kept) == 3 * sum(one.steps for one in kept) == 3 * (step - 1)
    assert sum(one.seconds for one in kept) == pytest.approx(total_s)
    assert any(one.steps == 1 and one.seconds == 500 for one in kept)
