"""What counts as faster, tied or open in each answer, and where further rounds go."""

import math
import runpy
import time
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, made_up, results_of, store
from hypothesis import given
from hypothesis import strategies as st

from benchbed.analysis.answers import against_baseline, open_comparisons
from benchbed.analysis.answers.levers import lever_answer
from benchbed.analysis.rows import record_row
from benchbed.analysis.speedups import (
    add_speedups,
    mean_ratio,
    ratio,
    share_noise,
    speed_half_width,
)
from benchbed.analysis.summary import summarize
from benchbed.search import batch_size, size_answer
from benchbed.search.budget import Budget
from benchbed.search.lever_budget import LeverBudget
from benchbed.search.lever_finals import Finals
from benchbed.search.lever_tries import LeverTries
from benchbed.spec import Case
from benchbed.spec.record import LeverSearch
from benchbed.spec.sweep import Sweep
from benchbed.spec.training import Comparison, Training
from benchbed.stats.speedups import Interval, paired_noise, pooled_noise, speedup
from benchbed.stats.standing import Standing, settling_width, standing
from benchbed.store.folder import RunFolder

SIMULATION = runpy.run_path(str(ROOT / "benchmarks/calibrate_rankings.py"))
DEFAULT_RUN = ROOT / "tests/fixtures/default-sweep"
CALM = (1, 1.005, 0.995)
NOISY = (0.8, 1, 1.25)


def timed(seconds, noise=CALM, **axes):
    """A record whose rounds were timed in turns with those of every other record."""
    record = made_up([seconds * factor for factor in noise], **axes)
    for number, one in enumerate(record.rounds):
        one.group = f"round {number}"
    return record


def rows_of(records, baseline=None):
    rows = [record_row(record) for record in records]
    share_noise(rows)
    add_speedups(rows, baseline or {})
    return rows


def answers_of(records):
    summary = summarize(results_of(store("run", records)))
    return dict(summary.answers) | {"Notes": summary.notes}


@pytest.mark.parametrize(
    ("interval", "expected"),
    [
        ((1.04, 0.99, 1.09), "tied"),
        ((1.01, 1.005, 1.015), "tied"),
        ((1.05, 1.04, 1.06), "faster"),
        ((1.5, 1.01, 2.2), "faster"),
        ((0.8, 0.7, 0.9), "slower"),
        ((1.0, 0.93, 1.075), "tied"),
        ((1.0, 0.915, 1.093), "cannot tell"),  # a truth of 1.15 gives this now and then
        ((1.05, 0.99, 1.11), "cannot tell"),
        ((0.873, 0.553, 1.38), "cannot tell"),
        ((1.0, None, None), "cannot tell"),
    ],
)
def test_the_four_verdicts(interval, expected):
    assert standing(Interval(*interval)) == expected


@given(st.floats(-0.3, 0.3), st.floats(1e-6, 0.3))
def test_a_verdict_is_supported_by_the_whole_interval_and_more_rounds_give_one(centre, half):
    def around(half):
        return Interval(*map(math.exp, (centre, centre - half, centre + half)))

    found = around(half)
    supports = {
        Standing.TIED: found.low > 0.9 and found.high <= 1.1,
        Standing.FASTER: found.low > 1,
        Standing.SLOWER: found.high < 1,
        Standing.CANNOT_TELL: found.low <= 1 <= found.high,
    }
    assert supports[standing(found)]
    assert standing(around(0.99 * math.log1p(settling_width(found)))) != Standing.CANNOT_TELL


@pytest.mark.parametrize("size", [100, 2048])
def test_one_stalled_round_does_not_tie_the_slowest_backend_with_the_fastest(size):
    records = list(RunFolder(DEFAULT_RUN).records([], pytest.fail))
    for record in records:
        case = record.case
        if (case.backend, case.weights, case.batch_size) == ("numpy", "dense", size):
            first = record.rounds[0]
            first.block_seconds = [5 * seconds for seconds in first.block_seconds]
    answers = answers_of(records)

    at_best, over_all = answers["Fastest, dense"]
    assert "tied" not in at_best
    assert over_all.startswith("Over all batch sizes, jax and tensorflow are tied (")
    assert over_all.index("tensorflow") < over_all.index("torch") < over_all.index("numpy")
    assert "This run cannot tell whether jax is faster than numpy (1.39×, 0." in over_all
    assert "Tied" not in " ".join(answers["Sparse weights"])
    assert answers["Sparse weights"][1].startswith(
        "Cannot tell whether faster than dense: numpy (0.863×, 0."
    )
    assert any("--threads 1" in note and "--budget" in note for note in answers["Notes"])


def test_a_backend_whose_best_size_stalled_is_not_tied_through_its_second_best():
    records = [timed(0.001, batch_size=100), timed(0.004, batch_size=200)]
    records.append(timed(0.001, backend="torch", batch_size=100))
    records.append(timed(0.0014, (1, 1, 5), backend="torch", batch_size=200))
    for seed in range(1, 9):  # calm cases, so that the stall does not widen the other intervals
        records.append(timed(0.1, CALM[seed % 3 :] + CALM[: seed % 3], seed=seed))
    answers = answers_of(records)
    [at_best, _] = next(lines for title, lines in answers.items() if title.startswith("Fastest"))
    assert at_best.startswith("This run cannot tell whether")
    assert "torch 100, cannot tell for 200 (0." in answers["Best batch size"][0]


def test_two_backends_that_tie_with_the_leader_are_not_said_to_tie_with_each_other():
    speeds = {"numpy": 0.001, "torch": 0.00101, "jax": 0.00102}
    [line] = answers_of([timed(s, backend=name) for name, s in speeds.items()])["Fastest"]
    assert line.startswith("numpy is tied with torch (1.01×, ±0.0%) and jax (1.02×")


def test_each_density_that_is_tied_or_open_is_named():
    records = [timed(0.001), timed(0.0005, weights="sparse", density=0.01)]
    records.append(timed(0.001, weights="sparse", density=0.1))
    assert "They are tied with dense at 0.1." in answers_of(records)["Sparse weights"][0]
    records[-1] = timed(0.001, NOISY, weights="sparse", density=0.1)
    line, _ = answers_of(records)["Sparse weights"]
    assert "cannot tell which is faster at 0.1 (1.00×, 0." in line and "tied" not in line


def test_one_round_gives_an_estimate_and_no_verdict():
    records = [timed(0.001, [1]), timed(0.00099, [1], weights="sparse", density=0.1)]
    assert answers_of(records)["Sparse weights"][0].startswith("Seems faster than dense")


@pytest.mark.parametrize(
    ("noise", "words"), [(CALM, "is tied with the baseline"), (NOISY, "cannot tell: 1.00×, 0.")]
)
def test_a_users_version_is_tied_or_open(noise, words):
    old = timed(0.001, subject="train", own_axes=(("version", "old"),))
    new = timed(0.001, noise, subject="train", own_axes=(("version", "new"),))
    rows = rows_of([old, new], {"version": "old"})
    rows[1].training = Training.SAME
    [answer] = against_baseline(rows, {"version": "old"})
    assert words in answer.lines[0]
    assert bool(open_comparisons(rows, {"version": "old"})) == (noise == NOISY)


def test_by_default_each_backend_is_set_against_the_fastest_on_the_same_work():
    rows = results_of(DEFAULT_RUN).rows
    for row in rows:
        assert row.axes | {"backend": None} == row.baseline.axes | {"backend": None}
        assert row.speedup == pytest.approx(row.samples_per_s / row.baseline.samples_per_s)
        assert row.speedup <= 1
    assert sum(row.baseline is row for row in rows) == 8


def test_a_case_without_a_rival_has_no_speed_up_unless_none_has_one():
    records = [timed(0.001), timed(0.001, batch_size=200)]
    assert [row.speedup for row in rows_of(records)] == pytest.approx([0.5, 1])
    records.append(timed(0.002, backend="torch"))
    assert [row.speedup for row in rows_of(records)] == [1, None, pytest.approx(0.5)]


def test_calm_backends_do_not_vouch_for_one_whose_cases_scatter_together():
    random = np.random.default_rng(0)
    records = []
    for backend in ("numpy", "torch", "jax", "tensorflow"):
        for size in range(1, 9):
            noise = np.exp(random.normal(0, 0.01, 3))
            if backend == "numpy" and size > 1:  # its first case has agreeing rounds, by luck
                noise *= NOISY
            records.append(timed(0.001, noise, backend=backend, batch_size=size))
    lucky, torch, jax, _ = rows_of(records)[::8]
    assert standing(ratio(lucky, torch)) == Standing.CANNOT_TELL
    assert standing(ratio(jax, torch)) == Standing.TIED


def test_one_stalled_round_does_not_make_its_whole_backend_noisy():
    calm = [({"a": 0.0, "b": 0.01, "c": 0.02}, dict.fromkeys("abc", 0.0))] * 7
    stalled = ({"a": 0.0, "b": 0.01, "c": -1.6}, dict.fromkeys("abc", 0.0))
    assert paired_noise([*calm, stalled]).value < 2 * paired_noise(calm).value


def test_the_noise_of_a_backend_never_narrows_the_interval_of_its_wildest_case():
    rows = [row for row in results_of(ROOT / "results/reference/modes-cpu").rows if row.verified]
    run_noise = pooled_noise([row.log_speeds for row in rows])
    wild = max(rows, key=speed_half_width)
    assert wild.noise != run_noise
    alone = speedup(wild.log_speeds, rows[0].log_speeds, run_noise)
    assert ratio(wild, rows[0]).half_width >= alone.half_width


def test_drift_in_rounds_that_one_side_lacks_does_not_become_a_lead():
    rows = []
    for size in (1, 2):
        rows.append(timed(0.001, (*CALM, 0.5, 0.5), batch_size=size))
        rows.append(timed(0.001, CALM[::-1], batch_size=size, weights="sparse", density=0.1))
    rows = rows_of(rows)
    found = mean_ratio([(rows[0], rows[1]), (rows[2], rows[3])])
    assert found.value > 1.3 and standing(found) == Standing.CANNOT_TELL


@pytest.mark.parametrize("noise", ["scatter", "stalls"])
def test_simulated_sweeps_with_a_noisy_backend_have_no_false_tie(noise):
    counts = SIMULATION["tally"](noise, 8)
    assert counts["false ties"] == 0 < min(counts["tied"], counts["times as fast"])


def test_the_simulation_sees_the_false_ties_of_a_loose_rule(monkeypatch):
    monkeypatch.setattr("benchbed.stats.standing._is_close", lambda *_: True)
    assert SIMULATION["tally"]("scatter", 3)["false ties"]


def rounds_by_width(budget_rounds, **settings):
    """numpy is noisy. It is close to torch at one width of the model, and far off at the others."""
    speeds = {}
    for hidden, lead in (("8", 3), ("16", 1.02), ("32", 3)):
        speeds[Case(backend="numpy", threads=2, hidden=hidden)] = 1e5
        speeds[Case(backend="torch", threads=2, hidden=hidden)] = 1e5 * lead
    simulation = SIMULATION["Simulation"](np.random.default_rng(0), speeds, "scatter")
    rows = simulation.run(budget_rounds, Sweep(stats=False, **settings))
    return [row.rounds for row in rows]


def test_further_rounds_go_to_the_comparison_that_is_open():
    assert rounds_by_width(4) == [3, 3, 6, 6, 3, 3]


def test_an_open_comparison_gets_no_rounds_beyond_the_precision_asked_for():
    assert rounds_by_width(20, within=0.99) == [4] * 6


@pytest.mark.parametrize(
    ("step_s", "noise", "size", "words"),
    [
        (0.00101, CALM, 100, "Batch 100 is tied with the fastest size, 200: it has 99%"),
        (0.00112, CALM, 200, "Batch 100 is slower than the fastest size, 200: it has 89%"),
        (0.00101, NOISY, 100, "The search cannot tell whether batch 100 is slower"),
        (0.00112, NOISY, 200, "The search cannot tell whether batch 100 is slower"),
    ],
)
def test_tune_follows_the_estimates_and_times_more_where_it_cannot_tell(
    step_s, noise, size, words, monkeypatch
):
    rows = rows_of([timed(step_s, noise), timed(0.002, batch_size=200)])
    assert size_answer.recommended(rows).batch_size == size
    assert size_answer.comparison(rows).startswith(words)

    for end, has_time in ((1000, True), (0, False)):
        tries = SimpleNamespace(host=SimpleNamespace(sweep=Sweep()))
        search = batch_size.BatchSizeSearch(tries, rows[0].record.case, 200, "data", Budget(end))
        search._costs = {100: 1.0, 200: 1.0}
        asked = []
        monkeypatch.setattr(search, "_measure_again", lambda _, n, to=asked: to.append(n) or rows)
        search._final_rows([100, 200])
        assert asked == ([3, 6] if noise == NOISY and has_time else [3 * has_time])


@pytest.mark.parametrize(("name", "still_waits"), [("fused", True), ("fewer-waits", False)])
def test_faster_names_no_wait_that_its_recommendation_removes(name, still_waits):
    levered = timed(0.0005, (1, *CALM), own_axes=(("levers", name),))
    levered.training = Comparison(Training.SAME, "")
    search = LeverSearch(recommended=name, code={name: ""}, host_syncs=["train.py:9"])
    answer = lever_answer(search, [timed(0.001, (1, *CALM)), levered])
    assert ("GPU at train.py:9" in str(answer)) == still_waits


@pytest.mark.parametrize(
    ("noise", "title", "words"),
    [
        (CALM, "Nothing helped.", "fused is tied with your code"),
        (NOISY, "No lever was shown to help, but one may.", "cannot tell whether fused is faster"),
    ],
)
def test_faster_says_that_nothing_helped_only_if_it_can_tell(noise, title, words, monkeypatch):
    tries = LeverTries.__new__(LeverTries)
    fused = timed(0.00099, (1, *noise), own_axes=(("levers", "fused"),))
    tries.records = {(): timed(0.001, (1, *CALM)), ("fused",): fused}
    tries.records["fused",].training = SimpleNamespace(verdict=Training.SAME)
    for record in tries.records.values():
        for one in record.rounds:
            one.first_step = 12
    answer = lever_answer(LeverSearch(), tries.records.values())[0]
    assert answer.heading == title and words in " ".join(answer.lines)

    cut_short = LeverSearch(skipped=["bf16"], enough_budget_s=180)
    answer = lever_answer(cut_short, tries.records.values())[0]
    assert "one may" in answer.heading and "too small to try bf16." in " ".join(answer.lines)
    assert answer.lines[-2].endswith("--budget 180.")

    finals = Finals.__new__(Finals)
    monkeypatch.setattr(LeverTries, "round_s", lambda *_: 1.0)
    for record in tries.records.values():
        record.rounds.append(record.rounds[1])
    finals._tries = tries
    finals._budget = LeverBudget(1000, time.monotonic(), cpus=2)
    assert finals._needs_round(("fused",)) == (noise == NOISY)
