"""The rounds behind an interval share no luck, and comparisons do not depend on the heap's."""

import json
import subprocess
from pathlib import Path

import pytest
from helpers import cli, made_up, results_of, store

import benchbed
from benchbed.analysis.heap_luck import LEAST_ROUNDS_WITH_LUCK
from benchbed.spec.record import Churn
from benchbed.spec.sweep import Sweep
from benchbed.supervisor.groups import add_rounds
from benchbed.supervisor.host import Host
from benchbed.supervisor.member import new_record
from benchbed.sweep import schedule
from benchbed.sweep.options import read_sweep
from benchbed.sweep.plan import plan

# The hash of a text is drawn when an interpreter starts, so the forks of one server share it.
# A block of 64 MiB lies outside the heap unless the heap is steady.
SUBJECT = """
import json, os, benchbed, numpy as np

@benchbed.subject(backend="numpy", batch_size=4)
def train(batch_size):
    weight, block = np.ones(4), np.empty(2**23)
    lines = [line for line in open("/proc/self/maps") if "[heap]" in line]
    ranges = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
    is_steady = any(start <= block.ctypes.data < end for start, end in ranges)

    steps = []

    def step():
        steps.append(None)
        if len(steps) == 30:  # which only a timed worker reaches without training being compared
            with open(os.environ["PLANTED_LOG"], "a") as log:
                print(json.dumps([hash("text"), is_steady]), file=log)
        weight[...] *= 0.9999
        return float(weight @ weight)

    return benchbed.Step(step, [weight], samples=batch_size)
"""


@pytest.fixture
def logged(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED_LOG", str(tmp_path / "log"))
    Path("bench.py").write_text(SUBJECT)

    def read():
        lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
        return tuple(map(set, zip(*lines, strict=True)))

    return read


def test_each_round_of_a_run_has_an_interpreter_of_its_own_and_the_default_heap(
    logged, own_servers
):
    benchbed.run("bench.py", device="cpu", rounds=3, seconds=0.01, stats=False)
    interpreters, steady = logged()
    assert (len(interpreters), steady) == (3, {False})


def test_rounds_that_are_built_side_by_side_have_their_own_too(logged, own_servers):
    with Host(read_sweep("bench.py", {"device": "cpu", "seconds": 0.01, "stats": False})) as host:
        record = new_record(host, plan(host)[0])
        add_rounds(host, [[record]], lambda *_: None)
        add_rounds(host, [[record], [record]], lambda *_: None)
    assert len(record.rounds) == len(logged()[0]) == 3


def test_each_pair_of_the_gate_has_its_own_interpreters_and_a_steady_heap(logged, own_servers):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Base"]):
        subprocess.run(["git", *arguments], check=True, capture_output=True)
    flags = ["--base=HEAD", "--device=cpu", "--seconds=0.01", "--budget=0", "--metrics=time"]
    cli("gate", "bench.py", *flags)
    interpreters, steady = logged()
    assert (len(interpreters), steady) == (8, {True})


def with_page_faults(faults, heap="default"):
    """A step takes 2 ms, and 4 µs more for each page fault."""
    record = made_up([0.002 + 4e-6 * count for count in faults], subject="train", heap=heap)
    for one, count in zip(record.rounds, faults, strict=True):
        one.churn = Churn(page_faults=count * one.steps, system_s=4e-6 * count * one.steps)
    return record


@pytest.mark.parametrize(
    "faults, is_luck",
    [([1, 1200, 3], True), ([0, 100, 180], True), ([1200, 1190, 1230], False), ([0, 2, 9], False)],
)
def test_rounds_that_differ_in_their_page_faults_are_named(faults, is_luck):
    run = store("run", [with_page_faults(faults)])
    assert ("heap-luck" in results_of(run).rows[0].findings) == is_luck
    assert ("MALLOC_MMAP_MAX_=0" in cli("show", run).stdout) == is_luck


@pytest.mark.parametrize("faults, rounds", [([0, 100, 180], LEAST_ROUNDS_WITH_LUCK), ([5] * 3, 3)])
def test_a_case_with_such_luck_gets_more_rounds_than_its_budget(faults, rounds, monkeypatch):
    whole, stored = with_page_faults(faults * 3), {}

    def add_round(host, rivals, keep, *_):
        record = with_page_faults(faults * 3)
        record.rounds = whole.rounds[: len(rivals[0][0].rounds) + 1]
        keep(record, None)

    monkeypatch.setattr(schedule, "add_rounds", add_round)
    monkeypatch.setattr(schedule, "new_record", lambda *_: with_page_faults([]))
    host = type("Host", (), {"sweep": Sweep(stats=False)})

    def keep(record, _):
        stored[record.id] = record

    schedule.Schedule(host, [whole.case], lambda case: stored.get(case.id), keep).run(0, 0)
    assert len(stored[whole.id].rounds) == rounds
