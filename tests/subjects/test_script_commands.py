"""A script's command: its forms, its mistakes, and the commands that take it."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import cli, git, needs
from hypothesis import given
from hypothesis import strategies as st

import benchbed
from benchbed.subjects.script.command import filled, placeholders, read_program
from benchbed.views.report import command as command_of

BRIEFLY = ["--device=cpu", "--threads=1", "--rounds=1", "--seconds=0.02", "--no-stats"]
TRAIN = """
import argparse, time
import numpy as np
import benchbed

parser = argparse.ArgumentParser()
parser.add_argument("--size", type=int, default=4)
size = parser.parse_args().size
weights = np.zeros(3)
assert __name__ == "__main__"
while True:
    weights += 1
    time.sleep(0.0005)
    benchbed.mark(weights.sum(), samples=size, weights=weights)
"""


@pytest.fixture(autouse=True)
def train():
    Path("train.py").write_text(TRAIN)


def run(*words, flags=()):
    return cli("run", *BRIEFLY, "--out=run", *flags, "--", *words)


def samples_a_step():
    frame = benchbed.load("run")
    return (frame.samples_per_s * frame.step_s).round(6).tolist()


def test_a_sweep_fills_placeholders_is_stored_and_resumes():
    words = ["python", "train.py", "--size={batch_size}"]
    done = run(*words, flags=["--batch-size=2,8"])
    assert done.returncode == 0 and samples_a_step() == [2, 8]
    assert "3 trainable and 0 frozen parameters" in " ".join(done.stdout.split())
    assert cli("run", "--resume", "--out=run", "--rounds=2").returncode == 0
    assert benchbed.load("run")["rounds"].tolist() == [2, 2]
    stored = benchbed.analysis.results.Results(["run"], print).sources[0].manifest.sweep
    assert shlex.split(command_of(stored))[-4:] == ["--", *words]

    other = run("python", "train.py", "--size", "{batch_size}", flags=["--resume"])
    assert other.returncode == 2 and "the script's command" in other.stderr
    Path("train.py").write_text(TRAIN + "# edited")
    edited = cli("run", "--resume", "--out=run", "--rounds=3")
    assert edited.returncode == 2 and "the content of train.py" in edited.stderr


@pytest.mark.parametrize(
    "words",
    [["python3", "-u", "-m", "package.train"], ["installed"], ["./train.py"], ["python train.py"]],
)
def test_the_forms_of_a_command(words, monkeypatch):
    Path("package").mkdir()
    Path("package/train.py").write_text(f"from . import sibling\n{TRAIN}")
    Path("package/sibling.py").touch()
    Path("bin").mkdir()
    Path("bin/installed").write_text(f"#!{sys.executable}\n{TRAIN}")
    Path("bin/installed").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")
    words = [f"{words[0]} --size 5"] if " " in words[0] else [*words, "--size", "5"]
    assert run(*words).returncode == 0 and samples_a_step() == [5]


def test_typed_values_reach_the_script_as_they_were_typed():
    Path("train.py").write_text(f"""
import sys
assert sys.argv.pop() in ("1e-3 true {{x}} cpu", "007 true {{x}} cpu"), sys.argv
{TRAIN}""")
    flags = ["--set=rate=1e-3,007", "--set=use-bias=true"]
    assert (
        run("python", "train.py", "{rate} {use-bias} {{x}} {device}", flags=flags).returncode == 0
    )


@given(st.text(), st.text(st.characters(exclude_characters="{}$")))
def test_a_value_stays_text_inside_its_word(value, around):
    command = ["python", f"{around}{{width}}{around}", "${width}", '{"width": 1}']
    assert placeholders(command) == ["width"]
    assert filled(command, {"width": value}) == ["python", around + value + around, *command[2:]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--batch-size 2,4 -- python train.py", "the command has no {batch_size}"),
        ("--set width=1,2 -- python train.py", "the command has no {width}"),
        ("--seed 1,2 -- python train.py", "the command has no {seed}"),
        ("-- python train.py {width}", "--set width=A,B"),
        ("-- python train.py {batch_size}", "--batch-size A,B"),
        ("-- SIZE=1", "only sets variables"),
        ("-- absent-launcher train.py", "cannot start absent-launcher"),
        ("-- python absent.py", "cannot read absent.py"),
        ("-- python -m absent", "no module named absent"),
        ("python train.py", "put `--` before the command"),
        ("train.py", "`-- python train.py`"),
    ],
)
def test_a_bad_command_is_named(words, message):
    done = cli("run", *words.split())
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        ("x = 1\n1 / 0", "crashed", "train.py:2: ZeroDivisionError"),
        ("print('done')", "unsupported", "without taking a training step"),
        ("try:\n    input()\nexcept BaseException: pass", "crashed", "for input at train.py:2"),
        ("import argparse\nargparse.ArgumentParser().error('no --x')", "crashed", "error: no --x"),
        ("import benchbed\nbenchbed.mark([1, 2])", "crashed", "must be one number"),
        (TRAIN.replace("samples=size", "samples=0.5"), "crashed", "must be a whole number"),
        (TRAIN.replace("weights += 1", "pass"), "wrong-result", "no weight moved"),
        (TRAIN.replace("weights.sum()", "np.nan"), "diverged", "the loss is nan"),
    ],
)
def test_a_script_that_cannot_be_timed_says_why(source, status, message):
    Path("train.py").write_text(source)
    assert run("python", "train.py").returncode == (2 if status == "unsupported" else 1)
    (row,) = benchbed.load("run").itertuples()
    assert row.status == status and message in row.reason


def test_a_loop_without_a_step_is_given_up_with_advice():
    Path("train.py").write_text("while True: pass")
    done = run("python", "train.py", flags=["--start-timeout=4"])
    assert done.returncode == 2 and "took no training step in 4 s" in done.stderr
    assert "benchbed.mark" in done.stderr


@needs("torch")
def test_a_torch_script_that_never_updates_says_so():
    line = "torch.optim.SGD([weight]); weight.sum().backward()"
    Path("train.py").write_text(f"import torch\nweight = torch.ones(1, requires_grad=True)\n{line}")
    assert run("python", "train.py", flags=["--backend=torch"]).returncode
    assert "never called an optimiser's step" in benchbed.load("run").reason[0]


@needs("torch")
def test_the_wrong_backend_is_refused_and_early_variables_take_effect():
    Path("train.py").write_text(f"""
import os, sys
assert "torch" not in sys.modules
os.environ["OMP_NUM_THREADS"] = "1"
if len(sys.argv) > 1:
    import torch
{TRAIN}""")
    assert run("python", "train.py", flags=["--backend=torch"]).returncode == 2
    assert "trains in numpy, not in torch" in benchbed.load("run").reason[0]


def test_a_file_of_subjects_can_hold_scripts_for_verify_and_tune():
    Path("bench.py").write_text(
        "import benchbed\n"
        "train = benchbed.script('python train.py --size {batch_size}', batch_size=[2, 4])"
    )
    checked = json.loads(cli("verify", "--device=cpu", "--format=json", "--", "bench.py").stdout)
    assert [(row["subject"], row["status"], row["steps"] >= 100) for row in checked] == [
        ("train", "ok", True)
    ] * 2
    tuned = benchbed.tune("bench.py", batch_size=[8, 32], device="cpu", threads=1, seconds=0.03)
    assert tuned.fastest_batch_size.tolist() == [32]


def test_a_script_in_a_file_of_subjects_is_not_charged_for_the_other_cases_turns(own_servers):
    Path("train.py").write_text(f"import time\ntime.sleep(1)\n{TRAIN}")
    Path("bench.py").write_text(
        "import benchbed\n"
        "train = benchbed.script('python train.py --size {batch_size}', batch_size=[2, 4, 8])"
    )
    assert cli("run", "bench.py", "--backend=numpy", "--out=run", *BRIEFLY).returncode == 0
    assert benchbed.load("run").step_s.max() < 0.01


@pytest.mark.parametrize("overlay", ["1", "0"])
def test_the_gate_runs_each_revision_and_protects_untracked_files(overlay):
    Path("train.py").write_text(f"import helper\nopen('untracked.pt', 'w').close()\n{TRAIN}")
    Path("helper.py").touch()
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Base"]):
        subprocess.run(["git", *arguments], check=True, capture_output=True)
    Path("untracked.pt").write_text("weights")
    Path("helper.py").write_text(
        "import time\nreal = time.sleep\ntime.sleep = lambda _: real(0.01)"
    )
    flags = ["--base=HEAD", "--threads=1", "--seconds=0.05", "--metrics=time", "--device=cpu"]
    variables = os.environ | {"BENCHBED_OVERLAY": overlay}
    done = cli("gate", *flags, "--", "python", Path("train.py").absolute(), env=variables)
    assert done.returncode == 1 and "slower" in done.stdout, done.stdout + done.stderr
    assert Path("untracked.pt").read_text() == "weights"


def test_the_gate_compares_the_steps_that_two_short_scripts_share():
    script = (
        "import time, benchbed\nfor _ in range({}):\n    time.sleep({})\n    benchbed.mark(1.0)"
    )
    Path("train.py").write_text(script.format(40, 0.001))
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Base"]):
        git(*arguments)
    Path("train.py").write_text(script.format(10, 0.02))
    flags = ["--base=HEAD", "--threads=1", "--metrics=time", "--device=cpu"]
    done = cli("gate", *flags, "--", "python", "train.py")
    assert done.returncode == 1 and "slower" in done.stdout, done.stdout + done.stderr
    assert "steps 6 to 10" in done.stdout and "The script ends after 10 steps" in done.stdout


def test_the_pytest_fixture_takes_a_script(pytester):
    Path("train.py").write_text(TRAIN)
    pytester.makepyfile("""
import benchbed

def test_it(benchbed_case):
    found = benchbed_case(benchbed.script("python train.py --size {batch_size}"), batch_size=5)
    assert round(found["samples_per_s"] * found["step_s"]) == 5
""")
    pytester.runpytest_inprocess("--benchmark-max-time=0.05").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("command", "name", "is_launched"),
    [
        (f"{sys.executable} -u train.py", "train.py", False),
        ("pytest train.py", "pytest", False),
        ("venv/python train.py", "train.py", True),
        ("python -O train.py", "train.py", True),
        ("OMP_NUM_THREADS={n} python a/train.py x.py", "train.py", True),
        ("python -m torch.distributed.run --nproc-per-node 2 train.py", "train.py", True),
        ("uv run python -m pkg.train", "pkg.train", True),
        ("bash scripts/train.sh", "train.sh", True),
        ("make train", "make", True),
    ],
)
def test_a_command_is_named_after_its_script_and_launched_if_need_be(command, name, is_launched):
    Path("venv").mkdir()
    Path("venv/python").symlink_to(sys.executable)
    program = read_program(command.split())
    assert (program.name, program.is_launched) == (name, is_launched)
