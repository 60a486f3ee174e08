import getpass
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from helpers import cli

import benchbed
from benchbed import backends
from benchbed.cli.commands import create_app

FIXED_COLUMNS = """backend device workload batch_size weights density hidden mode precision feed
threads heap status reason technique findings samples_per_s samples_per_s_low samples_per_s_high
step_s train_s compile_s accuracy allocs alloc_bytes allocs_per_step alloc_bytes_per_step gc_s
gc_share page_faults_per_step peak_rss_bytes peak_device_bytes"""


def test_a_run_from_end_to_end():
    done = cli("run", backend="numpy", batch_size="100,512", seconds=0.05, rounds=2)
    assert done.returncode == 0
    assert len(re.findall(r"(?:±[\d.]+%|to [\d,]+) +[01]\.\d\d+ .* ok", done.stdout)) == 4
    assert "left" in done.stderr
    [folder] = Path("results").iterdir()
    assert (folder / "throughput.png").read_bytes().startswith(b"\x89PNG")
    for path in folder.rglob("*.json"):
        text = path.read_text()
        assert json.loads(text, parse_constant=pytest.fail)["format"] == 2
        assert not {socket.gethostname(), getpass.getuser()} & set(re.findall(r"[\w-]+", text))
    rows, frame = json.loads(cli("show", folder, format="json").stdout), benchbed.load(folder)
    assert set(FIXED_COLUMNS.split()) <= set(frame.columns)
    assert rows == frame.astype(object).where(frame.notna(), None).to_dict("records")
    assert rows[0]["samples_per_s_low"] < rows[0]["samples_per_s"] < rows[0]["samples_per_s_high"]
    assert rows[0]["accuracy"] is rows[0]["peak_device_bytes"] is None


def test_epochs_add_the_curve_the_accuracy_and_the_time_to_a_target():
    options = {"backend": "numpy", "weights": "dense", "hidden": "none", "batch_size": 700}
    row = benchbed.run(
        **options, epochs=3, learning_rate=0.01, target_accuracy=0.8, out="run"
    ).iloc[0]
    curve = benchbed.load_epochs("run")
    assert row.steps == 3 * (60_000 // 700)
    assert curve.loss.is_monotonic_decreasing
    assert (row.accuracy, row.time_to_target_s) == (curve.accuracy[2], curve.train_s[0])


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"backend": "numpy,planted:NoWork"}, 1),
        ({"backend": "planted:NoWork"}, 1),
        ({"mode": "tuned,compiled"}, 0),
        ({"mode": "compiled"}, 2),
        ({"backend": "absent:Backend"}, 2),
    ],
)
def test_exit_codes(options, code, tiny):
    assert cli("run", **tiny | options).returncode == code


def test_a_gpu_that_is_not_there_is_unavailable(tiny):
    done = cli("run", **tiny | {"backend": "planted:WrongDevice", "device": "cpu,gpu:63"})
    assert done.returncode == 1
    assert "unavailable" in done.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        "run --density 1.5",
        "run absent.toml",
        "show absent",
        "show . --format jsno",
        "report . --out x.json",
        "show ~old",
        "run --data ~old/a.csv",
        "run --baseline mode",
        "run --backend numpy --baseline mode=eager",
        "profile --out run.json",
    ],
)
def test_bad_input_gets_one_message_and_exit_2(arguments):
    done = cli(*arguments.split())
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


def test_missing_frameworks_are_named_with_the_way_to_add_them(tiny, monkeypatch, capsys):
    monkeypatch.setattr(backends, "find_spec", lambda name: None)
    assert list(benchbed.run(**tiny | {"backend": None}).backend) == ["numpy"]
    assert "pip install torch tensorflow jax" in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "benchbed", "--help"]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "typer" in imported
    assert not imported & {"torch", "tensorflow", "jax", "pandas", "matplotlib"}


@pytest.mark.parametrize(
    "name", [command.callback.__name__ for command in create_app().registered_commands]
)
def test_every_command_has_an_example(name):
    assert f"Example:\n    benchbed {name}" in cli(name, "--help").stdout


def test_every_option_has_a_text_of_its_own():
    commands = typer.main.get_command(create_app()).commands
    texts = {
        (name, option.name): (option.help or "").partition("[default")[0].strip()
        for name, command in commands.items()
        for option in command.params
        if not option.hidden
    }
    assert [option for option, text in texts.items() if text in ("", "None")] == []
    assert "timeout: longest wait for progress, in seconds" in benchbed.run.__doc__
    assert all(name in texts["run", "backend"] for name in backends.BUILT_IN)
