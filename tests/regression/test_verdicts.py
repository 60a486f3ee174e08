"""The sequential rule, and compare."""

import json
import runpy
from pathlib import Path

import msgspec
import numpy as np
import pytest
from helpers import MACHINE, ROOT, cli, made_up, store

import benchbed
from benchbed.regression.outcome import Outcome
from benchbed.regression.verdicts import Judgement, Rule, is_settled, parse_threshold

SIMULATION = runpy.run_path(str(ROOT / "benchmarks/calibrate_statistics.py"))


def simulate(rule, random, change, noise, most=20):
    pairs = []
    for error in random.standard_t(3, most) * noise:
        pairs.append(({"time": 1.0}, {"time": (1 + change) * float(np.exp(error))}))
        if is_settled(judgements := rule.paired("", pairs)):
            break
    return judgements[0].verdict


def test_false_alarms_stay_near_one_percent_over_thirty_cases_with_heavy_tails():
    # Noise far above the threshold is the hard case: every false interval is then an alarm.
    rule, random, gates = Rule(0.03, 30, ["time"]), np.random.default_rng(0), 300
    alarms = sum(
        any(simulate(rule, random, 0, 0.2, 12) == "slower" for _ in range(30)) for _ in range(gates)
    )
    assert alarms <= 0.015 * gates


@pytest.mark.parametrize(("change", "verdict"), [(0.05, "slower"), (-0.05, "faster"), (0, "same")])
def test_clear_changes_get_their_verdict(change, verdict):
    rule, random = Rule(0.03, 1), np.random.default_rng(1)
    assert [simulate(rule, random, change, 0.007) for _ in range(200)].count(verdict) >= 190


@pytest.mark.parametrize(
    ("metric", "base", "within", "past"),
    [
        ("bytes", 1e8, 1e8 + 2e5, 1e8 + 3e5),
        ("memory", 100, 104, 110),
        ("gc", 0, 0.01, 0.05),
        ("accuracy", 0.9, 0.895, 0.88),
    ],
)
def test_the_other_metrics_have_floors(metric, base, within, past):
    for head, verdict in ((within, "same"), (past, "worse")):
        pairs = [({"time": 1, metric: base}, {"time": 1, metric: head})] * 4
        assert [j.verdict for j in Rule(0.03, 1).paired("", pairs)] == ["same", verdict]


@pytest.mark.parametrize(
    ("metric", "heads", "verdict"),
    [
        ("memory", [0.9, 1.1, 0.92, 1.08], "inconclusive"),
        ("memory", [0.92, 1.0, 0.93, 0.99], "not worse"),
        ("accuracy", [0.98, 1.02, 0.99, 1.01], "inconclusive"),
        ("accuracy", [1.0, 1.03, 1.01, 1.02], "not worse"),
        ("growth", [-2e4, 2e4, -1e4, 1e4], "inconclusive"),
    ],
)
def test_not_worse_needs_the_harmful_end_of_the_interval_within_the_floor(metric, heads, verdict):
    pairs = [({"time": 1, metric: 1}, {"time": 1, metric: head}) for head in heads]
    [judgement] = Rule(0.03, 1, [metric]).paired("", pairs)
    assert judgement.verdict == verdict
    assert is_settled([judgement]) == (verdict == "not worse")
    if (metric, verdict) == ("memory", "not worse"):
        assert judgement.high <= 0.05


def test_a_rise_in_memory_does_not_pass_the_gate_and_unchanged_code_does():
    random = np.random.default_rng(0)
    risen = [SIMULATION["gate_memory"](random, 0.1, 0.1)[0] for _ in range(200)]
    assert risen.count("worse") + risen.count("inconclusive") >= 196
    unchanged = [SIMULATION["gate_memory"](random, 0, 0.05)[0] for _ in range(200)]
    assert unchanged.count("same") + unchanged.count("not worse") >= 196


@pytest.mark.parametrize(
    ("verdicts", "plain", "strict", "bisect"),
    [
        (["same", "faster", "not compared"], 0, 0, 0),
        (["slower", "inconclusive"], 1, 1, 1),
        (["worse"], 1, 1, 1),
        (["inconclusive"], 0, 1, 125),
        (["broken"], 1, 1, 125),
        (["not compared"], 2, 2, 125),
    ],
)
def test_exit_codes(verdicts, plain, strict, bisect):
    code = Outcome([Judgement("", "time", verdict) for verdict in verdicts], []).exit_code
    assert (code(), code(strict=True), code(bisect=True)) == (plain, strict, bisect)


def test_thresholds():
    assert parse_threshold("3%") == parse_threshold(0.03)
    with pytest.raises(benchbed.BenchbedError, match="like 3%"):
        parse_threshold("3")


def test_compare_judges_stored_runs_and_says_what_differs():
    store("base", [made_up(seed=seed) for seed in range(4)])
    other = msgspec.structs.replace(MACHINE, cpu="Other CPU")
    head = [
        made_up(machine=other),
        made_up([0.002, 0.00201, 0.00199], seed=1),
        made_up(status="crashed", seed=2),
    ]
    head[1].software.versions["numpy"] = "3.0"
    frame = benchbed.compare("base", benchbed.load(store("head", head[1:])), threshold="10%")
    verdicts = frame.query("metric in ('time', 'status')").verdict
    assert list(verdicts) == ["missing", "slower", "broken", "missing"]
    done = cli("compare", "base", store("head", head), threshold="10%")
    assert done.returncode == 1
    assert "Other CPU" in done.stdout
    assert "numpy 2.0 → 3.0" in done.stdout
    assert cli("compare", "base", "base").returncode == 0


def pytest_file(path, seconds, name="t"):
    benchmarks = [{"name": name, "stats": {"median": seconds}}]
    Path(path).write_text(json.dumps({"benchmarks": benchmarks}))
    return path


def test_compare_admits_that_one_process_proves_little():
    base = pytest_file("base.json", 1)
    done = cli("compare", base, pytest_file("head.json", 1.1))
    assert done.returncode == 0
    assert "inconclusive" in done.stdout
    assert "proves little" in done.stdout
    assert cli("compare", base, pytest_file("head.json", 2)).returncode == 1
    assert cli("compare", base, pytest_file("head.json", 1, "renamed")).returncode == 2


def many(path, seconds, cpu="A"):
    benchmarks = [{"name": f"t{i}", "stats": {"median": s}} for i, s in enumerate(seconds)]
    Path(path).write_text(
        json.dumps({"benchmarks": benchmarks, "machine_info": {"cpu": {"brand_raw": cpu}}})
    )
    return path


def test_compare_uses_the_whole_set_and_says_what_it_could_see():
    base = many("base.json", [1] * 26)
    done = cli("compare", base, many("head.json", [1.5] * 26))
    assert (done.returncode, "all 26 benchmarks  time    slower" in done.stdout) == (1, True)
    done = cli("compare", base, many("head.json", [1.2] * 26))
    assert (done.returncode, "takes a change of +47%" in done.stdout) == (0, True)


def test_the_whole_set_raises_few_false_alarms_when_its_benchmarks_share_their_luck():
    random, rule, alarms = np.random.default_rng(0), Rule(0.03, 2), 0
    for _ in range(10_000):
        sides = np.exp(random.normal(0, 0.1, (2, 1)) + random.normal(0, 0.05, (2, 26)))
        alarms += (
            rule.whole_set("", [({"time": a}, {"time": b}) for a, b in sides.T]).verdict == "slower"
        )
    assert alarms <= 50  # the set's half of the 1%


def test_across_unlike_machines_the_change_is_shown_and_is_inconclusive():
    row = benchbed.compare(many("base.json", [1]), many("head.json", [3], cpu="B")).iloc[0]
    assert (row.verdict, row.change) == ("inconclusive", pytest.approx(2))


def test_when_nothing_matches_the_axis_is_named():
    done = cli("compare", store("a", [made_up()]), store("b", [made_up(batch_size=7)]))
    assert "batch_size differs (100 against 7)" in done.stderr


@pytest.mark.parametrize("step_times", [[0.001], [0.001, 0.0012], [0.001, 0.00101, 0.00099]])
def test_a_run_compared_with_itself_has_no_regression(step_times):
    run = store("run", [made_up(step_times, seed=seed) for seed in range(3)])
    frame = benchbed.compare(run, run)
    assert set(frame.change) == {0}
    assert set(frame.query("metric == 'time'").verdict) <= {"same", "inconclusive"}
    assert set(frame.query("metric != 'time'").verdict) == {"same"}


def compare_suite(factors, **options):
    base, head = many("base.json", [1] * len(factors)), many("head.json", factors)
    return benchbed.compare(base, head, **options)


@pytest.mark.parametrize("count", [2, 3, 5, 26])
@pytest.mark.parametrize("factor", [2, 1000, 0.001])
def test_one_outlier_in_a_suite_is_inconclusive_and_says_what_to_do(count, factor):
    frame = compare_suite([factor] + [1] * (count - 1))
    assert set(frame.verdict) == {"inconclusive"}
    [note] = frame.note.dropna()
    assert "measure it again" in note
    if count >= 3:
        assert (frame.case[0], frame.change[0]) == (f"all {count} benchmarks", 0)


@pytest.mark.parametrize(
    ("factor", "changed", "count", "verdict"),
    [
        (2, 2, 2, "slower"),
        (2, 2, 26, "slower"),
        (2, 13, 26, "slower"),
        (3, 3, 100, "slower"),
        (0.5, 3, 26, "faster"),
    ],
)
def test_several_benchmarks_that_change_by_far_get_their_verdict(factor, changed, count, verdict):
    cases = compare_suite([factor] * changed + [1] * (count - changed)).tail(count)
    assert list(cases.verdict) == [verdict] * changed + ["inconclusive"] * (count - changed)


def test_one_wild_benchmark_does_not_hide_a_slower_suite():
    assert compare_suite([0.001] + [1.5] * 9).verdict[0] == "slower"


@pytest.mark.parametrize("count", [1, 5])
def test_one_process_a_side_never_shows_that_the_time_is_the_same(count):
    assert set(compare_suite([1] * count, threshold="90%").verdict) == {"inconclusive"}


@pytest.mark.parametrize("count", [5, 60])
def test_unchanged_suites_with_heavy_tails_rarely_fail(count):
    random = np.random.default_rng(0)
    failures = sum(SIMULATION["suite_fails"](random, [1] * count, 0.05, 0.1) for _ in range(300))
    assert failures <= 3


@pytest.mark.parametrize(
    ("base_s", "head_s", "verdict"),
    [(0.02, 0.6, "same"), (0.02, 3, "worse"), (40, 46, "same"), (40, 60, "worse")],
)
def test_a_later_start_must_pass_both_a_second_and_a_quarter(base_s, head_s, verdict):
    pairs = []
    for jitter in (0, 0.01, -0.01, 0.02):
        pairs.append(({"time": 1, "start": base_s}, {"time": 1, "start": head_s + jitter}))
    (judgement,) = Rule(0.03, 1, ["start"]).paired("case", pairs)
    assert judgement.verdict == verdict
