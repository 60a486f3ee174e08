"""The search among the levers."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import ROOT, cli, git, needs

import benchbed
from benchbed.probes import machine
from benchbed.search import combinations, lever_finals
from benchbed.search.final_length import start_of_second_pass
from benchbed.search.lever_budget import LeverBudget
from benchbed.search.lever_tries import LeverTries
from benchbed.search.levers import Found, _Search
from benchbed.spec.record import Round
from benchbed.spec.sweep import Sweep
from benchbed.spec.training import Comparison, Trace, Training
from benchbed.store.folder import RunFolder
from benchbed.supervisor.room import Room
from benchbed.supervisor.stretches import Length

pytestmark = needs("torch")
SLEEPY = f"{ROOT}/tests/planted_trainings.py:sleepy"
QUICK = {"device": "cpu", "threads": 1, "seconds": 0.1}


def test_code_that_waits_for_its_data_gets_workers_and_the_search_resumes(capsys):
    options = QUICK | {"loading_s": 0.004, "levers": "workers,compile", "out": "run"}
    assert not benchbed.faster(SLEEPY, budget=0.01, **options).recommended.any()
    assert "budget was left to check its training and its gain" in capsys.readouterr().out
    tried = benchbed.faster(out="run", resume=True, budget=300)
    (best,) = tried.query("recommended").itertuples()
    assert (best.levers, best.training) == ("workers", "same") and best.speedup_low > 1
    assert best.lines == "loader = torch.utils.data.DataLoader(..., num_workers=2)"
    assert "compile: the code spends most of its time waiting" in capsys.readouterr().out
    assert Path("run/levers.png").exists() and benchbed.plot.levers(tried).axes[0].patches

    stored = benchbed.load("run").query("levers == 'workers'").iloc[0]
    assert stored.speedup == pytest.approx(best.speedup)
    assert best.lines in cli("show", "run").stdout
    assert "recommended" in benchbed.report("run", "report.html").read_text()

    again = json.loads(cli("faster", "--resume", out="run", format="json").stdout)
    assert again[0]["speedup"] == best.speedup
    assert "made by `benchbed faster`" in cli("run", "--resume", out="run").stderr


def test_a_lever_that_skips_work_crashes_or_hangs_is_not_recommended():
    planted = [f"planted_trainings:{name}" for name in ("SKIPS", "CRASHES", "HANGS")]
    options = QUICK | {"levers": ",".join(planted), "start_timeout": 10, "out": "run"}
    done = cli("faster", SLEEPY, **options)
    assert done.returncode == 0 and done.stdout.startswith("Nothing helped.")
    assert "but it trains differently. At step 2, the gradient of" in done.stdout
    frame = benchbed.load("run").set_index("levers").loc[planted]
    assert list(frame.status) == ["ok", "crashed", "stalled"]
    assert frame.training.iloc[0] == "different" and frame.speedup.iloc[0] > 1.5


NAPS = """
import time, torch

class Model(torch.nn.Linear):
    def forward(self, inputs):
        time.sleep(0.005 * len(inputs))
        return super().forward(inputs)

model = Model(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(60):
    optimizer.zero_grad()
    (model(torch.randn(4, 4)) - 1).square().mean().backward()
    optimizer.step()
"""


def test_with_many_cores_fresh_rounds_are_built_together_and_timed_apart(monkeypatch):
    monkeypatch.setattr(machine, "usable_cpus", lambda: 14)
    monkeypatch.setattr(Room, "fits", lambda *_: True)
    monkeypatch.setattr("benchbed.search.levers._LEAST_TRY_S", 0.3)
    monkeypatch.setattr("benchbed.search.levers._BUDGET_TO_TRY", 1000)
    monkeypatch.setattr("benchbed.search.lever_finals.curve_seconds", lambda _: 0.3)
    Path("train.py").write_text(NAPS)
    choose_length = lever_finals.Finals._choose_length

    def start_later(finals, finalists):
        choose_length(finals, finalists)
        finals._tries.length = finals._tries.length._replace(later_start=20)

    monkeypatch.setattr(lever_finals.Finals, "_choose_length", start_later)
    options = {"backend": "torch", "threads": 1, "device": "cpu", "out": "run"}
    script = benchbed.script("python train.py")
    tried = benchbed.faster(script, levers="planted_trainings:HURRIES", **options)
    assert (tried.recommended[0], tried.training[0], tried.rounds[0]) == (True, "same", 4)

    plain, hurried = map(RunFolder(Path("run")).find_record, tried.id[::-1])
    groups = [one.group for one in hurried.rounds]
    assert groups == [one.group for one in plain.rounds] and len(set(groups)) == 5
    assert min(one.compiled_beside for one in hurried.rounds[1:]) > 1
    assert {one.first_step for one in plain.rounds[1:] + hurried.rounds[1:]} == {22}
    assert hurried.rounds[0].steps <= plain.rounds[0].steps + 5, "it must not run far ahead"
    git("apply", "run/faster.patch")
    assert 'benchbed.apply("planted_trainings:HURRIES")' in Path("train.py").read_text()

    # Drift in a try's only round withholds its speed-up, but leaves it in the running.
    del hurried.rounds[1:]
    first = plain.rounds[0]
    first.block_steps, first.block_samples = [4] * 16, [16] * 16
    first.block_rss_bytes = first.block_device_bytes = [None] * 16
    first.block_seconds = [0.1 * number for number in range(1, 17)]
    tries = LeverTries.__new__(LeverTries)
    tries.records = {(): plain, ("fused",): hurried}
    assert tries.speedup(("fused",)) is None and tries.best(tries.tried) == ("fused",)
    assert "the plain code is not ranked" in tries.rows(("fused",))[0].speed_note


def test_levers_that_pay_only_together_are_tried_together():
    usable = ["fused", "channels-last", "compile", "compile-graphs", "tf32", "bf16", "cuda-graph"]
    helpers = combinations.combine(combinations.helpers(usable))
    assert ("fused", "channels-last", "bf16", "cuda-graph") in combinations.quick_ones(usable, ())
    compiled = combinations.compiled_ones(usable, helpers)
    assert compiled[0] == ("fused", "channels-last", "compile-graphs", "bf16")
    assert len(compiled) == 6


def test_code_that_cannot_be_timed_is_an_error():
    Path("train.py").write_text("import torch\n1 / 0")
    done = cli("faster", "--", "python", "train.py")
    assert done.returncode == 1 and "train.py:2: ZeroDivisionError" in done.stderr


@pytest.mark.parametrize(
    ("levers", "is_whole", "verdict"),
    [
        (("workers",), False, "same"),
        (("workers", "persistent-workers"), True, "same"),
        (("workers", "persistent-workers"), False, "unknown"),
    ],
)
def test_a_lever_that_can_harm_later_needs_the_script_seen_to_its_end(levers, is_whole, verdict):
    found = Comparison(Training.SAME, "They agree.", is_whole=is_whole)
    assert lever_finals._with_later_harm(found, levers).verdict == verdict


def test_a_try_that_cannot_be_compiled_again_in_time_leaves_the_finals_to_a_quicker_one():
    gains = {("compile",): 4.0, ("graphs",): 3.0, (): 1.0}
    finals = lever_finals.Finals.__new__(lever_finals.Finals)
    finals._tries = SimpleNamespace(
        tried=list(gains)[:2],
        gain=gains.get,
        best=lambda some: max(some, key=gains.get, default=None),
        records=dict.fromkeys(gains, SimpleNamespace(training=SimpleNamespace(verdict="same"))),
    )
    finals.unchecked, finals._budget = [], LeverBudget(100, time.monotonic(), cpus=2)
    finals._tries.case = tuple
    finals._has_time_to_record = lambda one: one != ("compile",)
    finals._finalists = lambda left, has_winner: left[:1]
    finals._write_patches = finals._choose_length = finals._check_training = lambda _: None
    finals._confirm = list
    assert finals.choose() == (("graphs",), None) and finals.unchecked == [("compile",)]


@pytest.mark.parametrize(
    ("given", "for_tries", "can_check"), [(300, -60, False), (None, 120, True)]
)
def test_only_a_given_budget_keeps_slow_code_from_being_checked(given, for_tries, can_check):
    budget = LeverBudget(given, time.monotonic() - 60, cpus=2)
    budget.worker_s, budget.try_s, budget.curve_s = 15, 2, 26
    assert budget.least_finals_s == 4 * (15 + 26) + 8 * (15 + 2)
    assert budget.left_for_tries_s == pytest.approx(for_tries, abs=1)
    assert (budget.most_left_s > budget.least_finals_s) == can_check


def test_while_no_try_gains_the_skipped_ones_get_the_time_of_the_finals():
    gains = {("fused",): 0.9, ("bf16",): 1.5, ("fused", "bf16"): 2.0, ("compile",): 3.0}
    tries = SimpleNamespace(tried=[], skipped=list(gains))
    tries.best = lambda some: next((one for one in some if gains[one] > 1), None)
    tries.try_once = lambda some, _: tries.tried.extend(some)
    search = _Search.__new__(_Search)
    search._tries, search._budget = tries, LeverBudget(100, time.monotonic(), cpus=2)
    search._try_until_one_gains()
    assert tries.tried == [("fused",), ("bf16",)]


def tries_with(gains, fresh=()):
    """With these speed-ups. Any other combination gains 1.3 times once it is tried."""
    tries = LeverTries.__new__(LeverTries)
    tries.records, tries.length = {(): 1.0} | gains, Length(1, later_steps=500)
    tries.gain, tries.fresh_rounds = tries.records.get, fresh.count
    tries.rows = lambda _: [SimpleNamespace(on_gpu=False, peak_rss_bytes=1)]
    tries.try_once = lambda some, _: tries.records.update(dict.fromkeys(some, 1.3) | tries.records)
    return tries


@pytest.mark.parametrize(
    ("with_workers", "is_confirmed", "has_workers"),
    [(1.45, False, False), (1.45, True, True), (1.6, False, True)],
)
def test_one_short_round_must_show_more_for_workers(with_workers, is_confirmed, has_workers):
    both = ("workers", "fused")
    tries = tries_with({("fused",): 1.36, both: with_workers}, [both] * is_confirmed)
    assert (tries.best(tries.tried) == both) == has_workers


@pytest.mark.parametrize(("gain", "base"), [(1.05, ()), (1.3, ("workers",))])
def test_a_doubtful_gain_of_the_loader_is_tried_further_but_not_built_on(gain, base):
    search = _Search.__new__(_Search)
    search._tries = tries_with({("workers",): gain})
    assert search._loading_base() == base and search._best_harmless() == ("workers",)


@pytest.mark.parametrize("cpus", [2, 14])
@pytest.mark.parametrize(
    ("threads", "fewer"),
    [
        ([], []),
        (["one-thread"], ["one-thread"]),
        (["one-thread", "half-threads"], ["half-threads"]),
    ],
)
def test_workers_are_also_tried_with_fewer_threads(cpus, threads, fewer):
    search = _Search.__new__(_Search)
    search._found = SimpleNamespace(survey=SimpleNamespace(loading_share=0.8))
    search._usable = ["workers", *threads, "fused"]
    search._budget = LeverBudget(100, time.monotonic(), cpus)
    tries = search._loading_tries()
    assert tries[: len(fewer) + 1] == [*(("workers", name) for name in fewer), ("workers",)]
    assert len(set(tries)) == len(tries)


def test_other_tries_are_built_on_workers_with_fewer_threads_if_that_gains_most():
    search = _Search.__new__(_Search)
    search._tries = tries_with({("workers",): 1.08, ("workers", "one-thread"): 1.65})
    assert search._loading_base() == ("workers", "one-thread")


def test_a_resumed_search_may_build_on_loading_levers_that_were_never_tried_alone():
    search = _Search.__new__(_Search)
    search._tries = tries = tries_with({("more-workers", "one-thread", "fused"): 1.6})
    tries.try_once = lambda *_: None  # the budget allows no more tries
    search._usable = ["more-workers", "one-thread", "fused", "compile"]
    search._budget = LeverBudget(100, time.monotonic(), cpus=2)
    search._found = Found(SimpleNamespace(loading_share=0.2), tries)
    search._host = SimpleNamespace(sweep=Sweep(), with_sweep=lambda _: None)
    search._try_computing(search._loading_base(), SimpleNamespace(record_plain_ahead=None))
    assert "compiling needs a --budget" in search._found.left_out["compile"]


@pytest.mark.parametrize("worker_s", [1, 15])
def test_the_budget_that_is_named_for_compiling_leaves_time_for_it(worker_s):
    def budget_of(seconds):
        budget = LeverBudget(seconds, time.monotonic() - 60, cpus=2)
        budget.worker_s, budget.try_s, budget.curve_s = worker_s, 2, 10
        return budget

    needed = budget_of(120).needed_to_try_for(100)
    assert budget_of(needed).left_for_tries_s == pytest.approx(100, abs=1)


@pytest.mark.parametrize(("pass_steps", "seconds"), [(None, 1), (50, 1), (200, 1.5), (1000, 1)])
def test_the_loaders_levers_are_timed_over_a_whole_epoch_if_it_is_short(pass_steps, seconds):
    search = _Search.__new__(_Search)
    search._found = SimpleNamespace(survey=SimpleNamespace(pass_steps=pass_steps, step_s=0.005))
    search._tries = SimpleNamespace(length=Length(1, is_limit=True))
    search._budget = LeverBudget(100, time.monotonic(), cpus=2)
    search._cover_a_short_pass()
    assert search._tries.length.seconds == pytest.approx(seconds)


def test_each_lever_is_tried_alone_before_nothing_is_said_to_help():
    search = _Search.__new__(_Search)
    search._tries = tries = tries_with({("workers",): 0.97, ("workers", "fused", "compile"): 1.0})
    search._budget = LeverBudget(100, time.monotonic(), cpus=2)
    assert search._try_each_alone() and tries.tried[2:] == [("fused",)]
    assert tries.length.later_steps is None and not search._try_each_alone()


@pytest.mark.parametrize(("ended_after", "count"), [(None, 1), (80, 2)])
def test_no_check_is_spent_on_a_lever_that_needs_an_end_which_was_not_seen(ended_after, count):
    persistent = ("workers", "persistent-workers")
    record = SimpleNamespace(training=None)
    finals = lever_finals.Finals.__new__(lever_finals.Finals)
    finals._tries = SimpleNamespace(best=max, records={persistent: record}, keep=id)
    finals._plain, finals._version, finals._has_time_to_record = SimpleNamespace(id=""), id, id
    recording = SimpleNamespace(leader=SimpleNamespace(ended_after=ended_after))
    finals._baseline = SimpleNamespace(lead=lambda _: recording)
    assert len(finals._provable([("workers",), persistent])) == count
    assert ended_after or record.training.verdict == "unknown"


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"losses": [1.0] * 150}, 102),
        ({"losses": [1.0] * 50}, None),
        ({"losses": [1.0] * 50, "planned_steps": 300}, 102),
        ({"losses": [1.0] * 150, "ended_after": 150}, None),
    ],
)
def test_the_first_epoch_is_left_out_only_if_there_is_a_second(fields, start):
    assert start_of_second_pass(100, Trace(**fields)) == start


def test_a_try_with_several_batches_a_step_is_timed_over_the_same_batches():
    def record(samples):
        timed = Round(compile_s=0, block_steps=[5], block_seconds=[1], block_samples=[5 * samples])
        return SimpleNamespace(rounds=[timed])

    tries, several = LeverTries.__new__(LeverTries), ("steps-per-execution",)
    tries.records = {(): record(128), several: record(16 * 128)}
    assert (tries.step_size(several), tries.step_s(several)) == (16, 0.2 / 16)
    length = Length(1, later_steps=422, step_sizes={"several": 16})
    assert [length.later_steps_of(name) for name in ("plain", "several")] == [422, 27]
