"""A user's mistake gets a message that names the cause and the next step."""

import shutil
from pathlib import Path
from textwrap import dedent

import pytest
from helpers import cli, needs

import benchbed

QUICK = {"rounds": 1, "seconds": 0.02, "threads": 1, "stats": False}
QUICK_FLAGS = ["--rounds=1", "--seconds=0.02", "--threads=1", "--no-stats"]
PRELUDE = """\
import time
import benchbed
import numpy as np

def learner(result=lambda loss: loss, **options):
    weight = np.ones(4)
    def step(*batch):
        weight[:] *= 0.9999
        return result(float(weight @ weight))
    return benchbed.Step(step, [weight], **options)
"""


def write(code, name="bench.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(PRELUDE + dedent(code))
    return name


def line_of(text, name="bench.py"):
    return next(n for n, line in enumerate(Path(name).read_text().split("\n"), 1) if text in line)


def test_a_stall_names_its_line_and_its_step():
    file = write("""
        @benchbed.subject(backend="numpy")
        def train():
            steps = []
            def hang_later(loss):
                steps.append(1)
                if len(steps) == 57:
                    time.sleep(1000)
                return loss
            return learner(hang_later)
    """)
    done = cli("run", file, "--no-stats", rounds=1, seconds=20, timeout=1, out="run")
    [reason] = benchbed.load("run").reason
    assert f"at bench.py:{line_of('sleep(1000)')} in hang_later, in step 57," in reason
    assert "raise --timeout" in reason
    assert reason in done.stdout
    assert "run/cases" in done.stderr
    assert "hang_later" in next(Path("run/cases").iterdir()).read_text()


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("parser.parse_args()", "parses the command line"),
        ("raise SystemExit(3)", "called sys.exit(3)"),
    ],
)
def test_a_file_that_exits_when_it_is_imported(statement, words):
    file = write(f"""
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--data", required=True)
        {statement}
        train = benchbed.subject(backend="numpy")(lambda: learner())
    """)
    done = cli("run", file, *QUICK_FLAGS)
    assert done.returncode == 2
    assert f"bench.py:{line_of(statement)}: " in done.stderr
    assert words in done.stderr


def test_a_result_without_a_loss_and_batches_that_are_no_iterable():
    file = write("""
        def make_batches():
            yield np.ones(4)

        @benchbed.subject(backend="numpy", mistake=["key", "function", "number"])
        def train(mistake):
            if mistake == "key":
                return learner(lambda loss: {"train_loss": loss})
            return learner(batches=make_batches if mistake == "function" else 5)
    """)
    key, function, number = benchbed.run(file, **QUICK).reason
    assert "a dict with 'train_loss', and none is named 'loss'" in key
    assert "batches is a function" in function
    assert "batches=list(make_batches())" in function
    assert "batches is int, not an iterable" in number


def test_objects_as_axis_values_reach_the_subject_and_are_cases_of_their_own():
    file = write("""
        import dataclasses, functools

        class Settings:
            def __init__(self, width):
                self.width = width

        @dataclasses.dataclass
        class Named:
            width: int

        def width_of(value):
            if isinstance(value, set):
                return len(value)
            return value() if callable(value) else value.width

        VALUES = [
            Settings(2), Settings(3), lambda: 4, lambda: 5, Named(6), Named(6),
            functools.partial(lambda n: n, 7), set("abcdefgh"),
        ]

        @benchbed.subject(backend="numpy", value=VALUES)
        def train(value):
            return learner(samples=width_of(value))
    """)
    frame = benchbed.run(file, **QUICK)
    assert list(frame.batch_size) == [2, 3, 4, 5, 6, 7, 8]
    # A value that always had a text of its own keeps it, and so keeps its case's id.
    names = ["Settings#1", "Settings#2", "<lambda>#3", "<lambda>#4", "Named(width=6)"]
    assert list(frame.value)[:5] == names
    assert list(benchbed.run(file, value="Settings#2", **QUICK).batch_size) == [3]


def test_a_resume_from_another_folder(monkeypatch, tmp_path):
    code = """
        @benchbed.subject(backend="numpy")
        def train():
            return learner(samples=int(open("size.txt").read()))
    """
    write(code, "project/bench.py")
    Path("project/size.txt").write_text("3")
    monkeypatch.chdir("project")
    assert cli("run", "bench.py", *QUICK_FLAGS, out="results/run").returncode == 0
    monkeypatch.chdir(tmp_path)
    frame = benchbed.run(out="project/results/run", resume=True, rounds=2)
    assert (list(frame.rounds), Path.cwd()) == ([2], tmp_path)

    shutil.copytree("project/results/run", "copy")
    done = cli("run", "--resume", out="copy", rounds=3)
    assert done.returncode == 2
    assert "no bench.py here. Resume from the folder in which the run began." in done.stderr


@pytest.mark.parametrize("command", ["run", "tune", "gate", "verify", "profile"])
def test_help_puts_the_built_in_model_last_or_leaves_it_out(command):
    text = cli(command, "--help").stdout
    assert text.index("--timeout") < text.index("--density")
    for words in (["bench.py", "--help"], ["--help", "--", "python", "train.py"]):
        text = cli(command, *words).stdout
        assert "--set" in text
        assert "--density" not in text


def test_a_resume_without_a_run_says_so_and_one_beside_a_namesake_finds_its_own_file(monkeypatch):
    write('train = benchbed.subject(backend="numpy")(lambda: learner())', "project/bench.py")
    Path("bench.py").write_text("raise SystemExit")
    with monkeypatch.context() as inside:
        inside.chdir("project")
        done = cli("run", "bench.py", "--resume", *QUICK_FLAGS, out="run")
    assert done.returncode == 0 and "there is no run in run to resume" in done.stderr
    assert cli("run", "--resume", out="project/run", rounds=2).returncode == 0


@needs("torch")
def test_a_step_that_is_swapped_or_called_gets_its_own_reason_in_the_summary(capsys):
    file = write("""
        import torch

        @benchbed.subject(backend="torch", device="cpu", mistake=["swapped", "called"])
        def train(mistake):
            model, step = torch.nn.Linear(2, 2), lambda: 1.0
            return benchbed.Step(*((model, step) if mistake == "swapped" else (step(), model)))
    """)
    swapped, called = benchbed.run(file, **QUICK).reason
    assert "was given the model (Linear) first" in swapped
    assert "was given a float to run" in called
    assert f"mistake=swapped: {swapped}. One other case has this too" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--batch-size 32 64", "with commas and no spaces: --batch-size 32,64"),
        ("--backend torch, jax", "with commas and no spaces: --backend torch,jax"),
        ("--batch-size 8 -- python train.py {batchsize}", "write it as {batch_size}"),
        ("--backend numpy -- python train.py --rounds 2", "put them before the `--`"),
    ],
)
def test_a_slip_on_the_command_line(words, advice):
    Path("train.py").write_text("import argparse; argparse.ArgumentParser().parse_args()")
    done = cli("run", *words.split())
    assert done.returncode and advice in done.stdout + done.stderr


@pytest.mark.parametrize("command", ["faster", "profile", "verify"])
def test_every_command_quotes_a_script_that_refuses_its_arguments(command):
    Path("train.py").write_text("import argparse; argparse.ArgumentParser().parse_args()")
    done = cli(command, "--backend=numpy", "--", "python", "train.py", "--budget=9")
    assert "unrecognized arguments: --budget=9. If those" in done.stdout + done.stderr


def test_a_page_is_not_read_as_results():
    Path("report.html").write_text("<script>1.5 seconds</script>")
    assert cli("show", "report.html").stderr.startswith("error: report.html is a page")
