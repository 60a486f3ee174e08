"""A user's speed is that of a long plain run, whatever the code does now and then."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, cli, git
from hypothesis import given
from hypothesis import strategies as st

import benchbed
from benchbed.stats.drift import drift_of_rounds, late_over_early
from benchbed.supervisor.stretches import LongStretch

FILE = ROOT / "tests/planted_timings.py"
USUAL = {"device": "cpu", "stats": False, "rounds": 2}


def run(name, **options):
    frame = benchbed.run(f"{FILE}:{name}", **USUAL | options)
    frame["findings"] = [set(codes) - {"noisy", "handicapped"} for codes in frame.findings]
    return frame


def test_a_pause_counts_in_the_speed_and_the_speed_up_however_many_cases_share_it(capsys):
    frame = run("pauses", every=[0, 2, 40, 200], baseline={"every": 0})
    assert list(frame.samples_per_s) == pytest.approx([3200, 2560, 2560, 2560])
    assert list(frame.speedup) == pytest.approx([1, 0.8, 0.8, 0.8])
    assert list(frame.last_timed_step - frame.first_timed_step) == [999] * 4
    assert not any(frame.findings)
    summary = capsys.readouterr().out
    assert "The speeds cover steps 12 to 1,011." in summary
    assert "a step is taken to hold batch_size samples" in summary


def test_whole_passes_are_timed_with_their_restart(capsys):
    frame = run("restarts", restart_s=[0.0, 2.0])
    assert list(frame.speedup) == pytest.approx([1, 0.5])
    assert (list(frame.timed_passes), frame.input_wait_share[1]) == ([3, 3], pytest.approx(0.5))
    assert "include a whole pass" in capsys.readouterr().out


def test_a_pass_that_does_not_fit_is_said_not_to_be_timed(capsys):
    frame = run("restarts", length=100_000, restart_s=60.0)
    assert (frame.timed_passes[0], frame.train_s[0]) == (0, pytest.approx(15, abs=0.1))
    assert "No whole pass over the batches was timed" in capsys.readouterr().out


def test_seconds_rounds_and_a_budget_get_what_they_ask_for(capsys):
    exact = run("pauses", seconds=0.3, rounds=3)
    assert (exact.rounds[0], exact.train_s[0]) == (3, pytest.approx(0.3, abs=0.021))
    assert "Leave out --seconds" in capsys.readouterr().out
    assert run("pauses", budget=12).steps[0] == 400  # the last round number in 4.5 s
    assert "a larger --budget" in capsys.readouterr().out


def test_a_case_whose_speed_drifts_is_named_and_not_ranked(capsys):
    frame = run("lengths", out="run")
    assert list(frame.findings) == [set(), {"slowdown"}, {"speeds-up"}]
    assert list(frame.speedup.isna()) == list(frame.speed_note.notna()) == [False, True, True]
    assert frame.samples_per_s[1] == pytest.approx(frame.samples_per_s[0])
    assert "2 of the 3 cases could not be ranked" in capsys.readouterr().out
    assert benchbed.load("run", baseline={"order": "rising"}).speedup.isna().all()


def test_a_step_that_keeps_getting_slower_has_no_throughput(capsys):
    row = run("decays").iloc[0]
    assert (row.findings, np.isnan(row.samples_per_s), row.step_s > 0) == ({"slowdown"}, True, True)
    assert "could not be counted" not in capsys.readouterr().out


@pytest.mark.parametrize("block_steps", [10, 50])
def test_periodic_work_is_no_drift(block_steps):
    steps = [block_steps] * (1000 // block_steps)
    for period in range(2, 1000):
        seconds = 0.01 + 0.01 * period * (np.arange(12, 1012) % period == 0)
        blocks = seconds.reshape(-1, block_steps).sum(axis=1)
        assert drift_of_rounds([late_over_early(steps, steps, blocks, None)] * 3) is None, period


def test_drift_is_found_in_a_growing_pause_and_in_a_sudden_change():
    def drift(seconds, pass_steps=None):
        return late_over_early([10] * 100, [10] * 100, seconds, pass_steps)

    blocks = np.arange(100)
    assert drift(0.1 + 0.02 * blocks * (blocks % 5 == 0)) > 2
    assert drift(0.1 + 0.1 * (blocks > 70)) == pytest.approx(2)
    assert drift(0.1 + 0.01 * (blocks % 50), pass_steps=500) == pytest.approx(1)
    assert drift_of_rounds([1.3, 1.4, 0.9]) is None


@given(st.floats(1e-5, 2), st.floats(0.5, 30), st.none() | st.integers(1, 3000), st.booleans())
def test_a_long_stretch_keeps_to_its_limit_and_ends_on_whole_passes(step_s, limit_s, length, known):
    stretch = LongStretch(step_s, limit_s, bool(length), length if known else None)
    while not stretch.is_done():
        steps = stretch.next_block(max(1, round(0.1 / step_s)))
        has_ended = length and (known or stretch.steps + steps > length)
        stretch.add(steps, steps * step_s, length if has_ended else None)
    assert stretch.seconds <= limit_s + step_s
    if length and (length + 0.1 / step_s) * step_s < limit_s / 2.1:
        assert stretch.steps % length == 0
    if (1000 + 2 * (length or 0)) * step_s < limit_s / 2:
        assert stretch.steps >= 1000


@pytest.mark.parametrize(
    ("options", "status", "findings", "is_ranked"),
    [
        ({"last_update": 3}, "wrong-result", set(), False),
        ({"last_update": 50}, "ok", {"stopped-updating"}, True),
        ({"every": 60, "seconds": 0.1}, "ok", {"missed-updates"}, False),
        ({"every": 60}, "ok", set(), True),
    ],
)
def test_the_weights_must_move_while_they_are_timed(options, status, findings, is_ranked):
    row = run("stops_updating", rounds=1, **options).iloc[0]
    assert (row.status, row.findings, row.speedup == 1) == (status, findings, is_ranked)


def test_a_pause_that_is_met_only_once_lengthens_the_stretch():
    stretch = LongStretch(0.002, 15, has_passes=False, pass_steps=None)
    while not stretch.is_done():
        steps = stretch.next_block(50)
        seconds = 0.002 * steps + 0.28 * ((stretch.steps + steps) // 700 - stretch.steps // 700)
        stretch.note_pause(steps, seconds)
        stretch.add(steps, seconds, None)
    assert (stretch.steps, stretch.step_s) == (3000, pytest.approx(0.0024, rel=0.02))


def test_code_that_allows_only_so_many_steps_is_timed_within_them(capsys):
    frame = run("ends", last=[500, 20])
    assert (list(frame.status), frame.findings[0]) == (["ok", "crashed"], {"crashes-later"})
    assert 200 < frame.last_timed_step[0] < 300
    assert "the schedule has ended" in capsys.readouterr().out


def test_stored_runs_of_different_lengths_are_compared_over_the_same_steps():
    run("pauses", every=700, seconds=3, out="short")
    run("pauses", every=700, out="long")
    timing = benchbed.compare("short", "long").iloc[0]
    assert (timing.change, timing.note[:16]) == (pytest.approx(0, abs=1e-6), "over steps 12 to")


def test_tune_counts_periodic_work_and_says_what_it_timed():
    row = benchbed.tune(f"{FILE}:checkpoints", device="cpu", batch_size=[64, 256]).iloc[0]
    assert row.recommended_batch_size == 256
    assert row.samples_per_s == pytest.approx(256 / (0.00256 + 0.0025))
    assert "steps" in row.coverage and "may be missed" in row.coverage


@pytest.mark.parametrize(
    ("base", "head", "verdict", "change", "note"),
    [
        ("pauses(32, 0)", "pauses(32, 200)", "slower", 0.25, "over steps 12 to 1,011"),
        ("pauses(32, 400)", "pauses(32, 0)", "faster", -0.2, "over steps 12 to 1,211"),
        ("ends(32, 500)", "ends(32, 500)", "same", 0, "over steps 12 to 2"),
        ("restarts(32, 0, 400)", "restarts(32, 0.2, 400)", "slower", 0.1, "steps 12 to 1,211"),
        ("restarts(32, 0, 9999)", "restarts(32, 9, 9999)", "same", 0, "not a whole pass"),
        ("micro_batches(8, 1, 1, 1)", "micro_batches(8, 4, 1, 2)", "faster", -0.5, "over steps"),
    ],
)
def test_the_gate_compares_the_same_long_stretch(base, head, verdict, change, note):
    def write(call):
        Path("bench.py").write_text(
            "import benchbed, planted_timings\n"
            "@benchbed.subject(backend='numpy', batch_size=32)\n"
            f"def train(batch_size): return planted_timings.{call}"
        )

    write(base)
    for words in (["init"], ["add", "."], ["commit", "-m", "Base"]):
        git(*words)
    write(head)
    done = cli("gate", "bench.py", base="HEAD", device="cpu", metrics="time", format="json")
    [timing] = json.loads(done.stdout)["verdicts"]
    assert (timing["verdict"], timing["change"]) == (verdict, pytest.approx(change, abs=1e-6))
    assert note in timing["note"]
