"""Real jobs of two ranks, with gloo on loopback."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import BENCHBED, ROOT, cli, needs, results_of
from test_script_steps import take_steps
from test_training import assert_verdicts

import benchbed

pytestmark = needs("torch")
SCRIPT = ROOT / "tests/scripts/ranks.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
QUICK = {"backend": "torch", "device": "cpu", "threads": 1, "rounds": 1}


def line_with(comment):
    lines = SCRIPT.read_text().splitlines()
    return f"ranks.py:{next(n for n, text in enumerate(lines, 1) if comment in text)}"


def forked(*words):
    """Ranks that are forked share their imports, which saves most of a test's time."""
    return ["python", SCRIPT, "fork", *words]


def run(command, **options):
    benchbed.run(benchbed.script(command), out="run", **QUICK | options)
    return results_of("run")


def sentences(results):
    return {finding.code: finding.sentence for finding in results.findings}


def test_two_ranks_under_torchrun_make_one_row_with_its_scaling():
    command = [*TORCHRUN, "--nproc-per-node={n}", SCRIPT]
    results = run(command, n=[1, 2], seconds=0.3, stats=False)
    one, two = results.rows
    assert [(row.ranks, row.batch_size) for row in results.rows] == [(1, 32), (2, 16)]
    assert two.samples_per_s * two.step_s == pytest.approx(32)
    assert two.scaling_efficiency == pytest.approx(two.samples_per_s / one.samples_per_s / 2)
    assert not {*sentences(results)} - {"noisy"}
    shown = cli("show", "run").stdout
    assert "goes to communication" in " ".join(shown.split()) and "Rank 1: 16 samples" in shown


def test_each_mistake_is_named_under_run():
    results = run(forked("straggler", "same-order", "needless-sync"), seconds=1.2)
    found, phases = sentences(results), results.rows[0].record.time_split.seconds
    assert (
        max(phases, key=phases.get) == "loading"
    )  # a profile, and so the gate, sees the slow rank
    assert {"same-order", "needless-sync", "straggler"} <= found.keys()
    assert found["straggler"].startswith("rank 1") and line_with("slow line") in found["straggler"]
    assert not {"ranks-differ", "same-data"} & found.keys()


def test_verify_names_mistakes_too_and_jobs_may_share_a_port_without_namespaces(monkeypatch):
    monkeypatch.setenv("BENCHBED_OVERLAY", "0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("PLANTED_PORT", str(taken.getsockname()[1]))
        script = benchbed.script(forked("{mistake}"), mistake=["bypass", "same-data"])
        frame = benchbed.verify(script, backend="torch", device="cpu", threads=1)
    assert list(frame.findings) == [["ranks-differ"], ["same-data"]], list(frame.reason)


@pytest.mark.internals
@pytest.mark.parametrize(("how", "words"), [("fsdp", "16 samples"), ("split", "counted once")])
def test_ranks_that_split_the_weights_are_counted_and_have_no_finding(how, words):
    (row,) = run(forked(how), seconds=0.1, stats=False).rows
    assert row.samples_per_s * row.step_s == pytest.approx(32), row.reason
    assert words in row.description and not {*row.findings} - {"noisy"}


@pytest.mark.parametrize(
    ("fault", "comment"), [("crash", "crashing"), ("hang", "hanging"), ("segfault", "dying")]
)
def test_the_rank_that_fails_is_named_and_not_the_one_that_waits(fault, comment):
    (row,) = run(forked(fault), seconds=1, timeout=2).rows
    assert row.status == ("stalled" if fault == "hang" else "crashed")
    assert row.reason.startswith("rank 1: ") and line_with(f"the {comment} line") in row.reason


@needs("lightning", "transformers", "accelerate")
def test_a_library_that_starts_its_own_ranks_is_counted():
    command = ["RANKS=2", "python", SCRIPT.with_name("ranked_libraries.py"), "lightning", "2"]
    opening, block, closing = take_steps(command, 12)
    assert (opening.ranks, block.samples, closing.uncounted) == (2, 12 * 12, None)


def compared(expected, *common):
    Path("either.py").write_text(f"""
import runpy, sys
sys.argv[1:] = [*sys.argv[1].split("+"), *{common}]
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
""")
    script = benchbed.script(["python", "either.py", "{variant}"])
    assert_verdicts(script, expected, seconds=0.2, backend="torch")


def test_two_ranks_are_compared_with_one_process():
    compared(
        {
            "fork": ("same", "both were given one order"),
            "fork+fast-schedule": ("different", "lr is"),
            "fork+whole-batches": ("different", "64 samples over all ranks, and 32"),
            "fork+halves": ("unknown", "Another order of the data"),
        }
    )


@pytest.mark.parametrize(
    ("both", "words"),
    [("own-mean", "gradient"), ("gathered", "gradient"), ("batch-norm", "Batch norm explains")],
)
def test_code_that_is_right_only_in_one_process_is_different_on_two_ranks(both, words):
    compared({"fork": ("different", words)}, both)


def test_two_nodes_make_one_watched_run_with_its_mistakes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    script = [SCRIPT, "short", "straggler", "same-order", "needless-sync"]
    watch = [*BENCHBED, "watch", "--out=run", "--", *TORCHRUN, *job]
    nodes = [subprocess.Popen([*watch, f"--node-rank={number}", *script]) for number in (0, 1)]
    assert [node.wait(120) for node in nodes] == [0, 0]
    results = results_of("run")
    (row,) = results.rows
    assert (row.status, row.ranks, row.steps) == ("ok", 2, 30)
    assert row.samples_per_s * row.step_s == pytest.approx(64)
    found = sentences(results)
    assert found.keys() == {"same-order", "needless-sync", "straggler"}
    assert found["straggler"].startswith("rank 1") and line_with("slow line") in found["straggler"]


def test_watch_names_a_rank_that_crashes_before_its_first_step_and_not_the_launcher():
    Path("early.py").write_text("import os, torch\nassert os.environ['RANK'] == '0'\n")
    command = ["torchrun", "--standalone", "--nproc-per-node=2", "early.py"]
    command[0] = str(Path(sys.executable).with_name("torchrun"))
    subprocess.run([*BENCHBED, "watch", "--out=run", "--", *command], capture_output=True)
    assert results_of("run").rows[0].reason.startswith("rank 1: it raised AssertionError at early")


def test_watch_names_the_rank_that_crashes():
    command = [sys.executable, SCRIPT, "fork", "crash"]
    subprocess.run([*BENCHBED, "watch", "--out=run", "--", *command], capture_output=True)
    (row,) = results_of("run").rows
    assert row.reason.startswith("rank 1: ") and line_with("the crashing line") in row.reason
    assert row.steps in (19, 20) and row.samples_per_s * row.step_s == pytest.approx(32)


def test_watch_tells_evaluation_of_the_model_inside_ddp_from_training():
    command = [sys.executable, SCRIPT, "fork", "short", "evaluates"]
    subprocess.run([*BENCHBED, "watch", "--out=run", "--", *command], capture_output=True)
    assert results_of("run").rows[0].course.parts["evaluation"] > 1
