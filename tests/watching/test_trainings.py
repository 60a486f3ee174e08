"""What `watch` makes of real trainings."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import BENCHBED, ROOT, cli, cli_process, needs

import benchbed
from benchbed.analysis.results import Results

SCRIPTS = ROOT / "tests/scripts"
SLEEPS = [sys.executable, SCRIPTS / "known_sleeps.py"]


def watch(*command, env=None):
    return cli_process("watch", "--out", "run", "--", *command, env=env)


def line_with(comment):
    lines = SLEEPS[1].read_text().splitlines()
    return f"known_sleeps.py:{next(n for n, text in enumerate(lines, 1) if comment in text)}"


def weights_in(output):
    return [line for line in output.splitlines() if line.startswith("weights ")]


@pytest.mark.parametrize(
    ("backend", "loops"),
    [
        pytest.param("torch", "plain lightning trainer", marks=needs("lightning", "transformers")),
        pytest.param("tensorflow", "tape fit", marks=needs("tensorflow")),
        pytest.param("jax", "by_hand fit", marks=needs("jax", "keras")),
        pytest.param("torch", "plain", marks=pytest.mark.gpu, id="torch-gpu"),
        pytest.param("jax", "by_hand", marks=pytest.mark.gpu, id="jax-gpu"),
    ],
)
def test_the_weights_are_identical_and_the_counts_match_a_hand_count(backend, loops):
    command = [sys.executable, SCRIPTS / "to_the_end.py", *loops.split()]
    environment = os.environ | {"KERAS_BACKEND": backend}
    plain = subprocess.run(command, capture_output=True, text=True, env=environment)
    watched = watch(*command, env=environment)
    count = len(loops.split())
    assert len(weights_in(plain.stdout)) == count, plain.stderr
    assert weights_in(watched.stdout) == weights_in(plain.stdout), watched.stderr
    frame = benchbed.load("run")
    assert list(frame.steps) == [21] * count, watched.stderr
    assert set(frame.status) == {"ok"} and set(frame.backend) == {backend}
    assert not any(frame.findings) and frame.loss.notna().all()
    assert list(benchbed.load_timeline("run").groupby("id").samples.sum()) == [120] * count


@needs("torch")
def test_each_part_of_the_wall_clock_matches_the_scripts_own_stopwatch():
    done = watch(*SLEEPS, "epochs=2")
    (row,) = Results(["run"], print).rows
    parts = row.course.parts
    for part, seconds in json.loads(done.stdout).items():
        if part != "other":  # which also has the interpreter's exit
            assert abs(parts[part] - seconds) < 0.03 * row.wall_s, (part, parts)
    assert parts["compiling"] == 0 and not row.findings
    launch = json.loads(next(Path("run/timeline").glob("*.launch.json")).read_text())
    assert row.wall_s == pytest.approx(launch["wall_s"])
    assert Path("run/timeline.png").read_bytes().startswith(b"\x89PNG")


@needs("torch")
def test_a_late_slowdown_and_a_leak_are_named_in_a_run_that_was_killed():
    done = watch(*SLEEPS, "epochs=9", "pauses=0", "leak=300", "slowdown=400", "kill=750")
    assert done.returncode == -signal.SIGKILL
    (row,) = Results(["run"], print).rows
    changes = row.course.changes
    assert row.status == "crashed" and "SIGKILL" in row.reason and row.steps > 600
    assert changes["slowdown"].step == pytest.approx(400, rel=0.1)
    assert line_with("the slow line") in changes["slowdown"].sentence
    assert changes["memory-growth"].step == pytest.approx(300, rel=0.1)
    assert line_with("the leaking line") in changes["memory-growth"].sentence
    assert row.growth_bytes_per_step == pytest.approx(2**19, rel=0.1)
    assert "host memory rose from" in cli("show", "run").stdout


@needs("torch")
def test_a_hang_is_told_once_with_its_line_and_is_not_killed():
    impatient = "import runpy, sys, benchbed.observer.timeline.background as background\n"
    impatient += "background.LEAST_STALL_S = 2\ndel sys.argv[0]\nrunpy.run_path(sys.argv[0])"
    command = [sys.executable, "-c", impatient, SLEEPS[1], "pauses=0", "hang=150"]
    words = [*BENCHBED, "watch", "--out", "run", "--", *command]
    process = subprocess.Popen(words, stderr=subprocess.PIPE, text=True)
    try:
        told = next(line for line in process.stderr if line.startswith("benchbed: stall"))
        assert "after step 150" in told and line_with("the hanging line") in told
        assert process.poll() is None
    finally:
        process.terminate()
        rest = process.stderr.read()
    assert process.wait() == -signal.SIGTERM and "benchbed: stall" not in rest
    assert line_with("the hanging line") in rest.partition("Stacks during the stall")[2]


@needs("torch")
def test_a_notebooks_blocks_are_watched_and_checked():
    notebook = f"""
import contextlib, runpy, sys, torch, benchbed
for name, fault in dict(good="", nan="nan=60", still="learns=0", crash="crash=70").items():
    sys.argv[1:] = ["epochs=1", "pauses=0", *fault.split()]
    with contextlib.suppress(ValueError), benchbed.watch(name) as run:
        runpy.run_path({str(SLEEPS[1])!r})
    print("steps", run.frame.steps[0])
assert benchbed.plot.timeline(run.folder).axes
"""
    done = subprocess.run([sys.executable, "-c", notebook], capture_output=True, text=True)
    assert done.returncode == 0 and "steps 100" in done.stdout, done.stderr
    good, nan, still, crash = benchbed.load("good", "nan", "still", "crash").itertuples()
    assert (good.status, good.steps, good.batch_size, good.ranks) == ("ok", 100, 4, 1)
    assert nan.status == "diverged" and "step 60" in nan.reason
    assert still.status == "wrong-result" and not still.samples_per_s > 0
    assert crash.status == "crashed" and line_with("the crashing line") in crash.reason
    assert "secret" not in "".join(path.read_text() for path in Path("crash").rglob("*.json*"))
