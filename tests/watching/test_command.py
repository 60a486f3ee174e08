"""A watched command behaves as it does without benchbed."""

import os
import pty
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import psutil
import pytest
from helpers import BENCHBED, ROOT, cli

import benchbed

MARKED = [sys.executable, str(ROOT / "tests/scripts/marked.py")]
WATCH = [*BENCHBED, "watch", "--out", "run", "--"]
COUNTS_SIGNALS = """
got = []
signal.signal(signal.{}, lambda *_: got.append(1))
print("ready", flush=True)
while not got:
    time.sleep(0.01)
time.sleep(0.4)
print(len(got))
"""


def watch(*command, **options):
    done = subprocess.run(
        [*WATCH, *command], capture_output=True, text=True, timeout=120, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def start(code):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([*WATCH, *MARKED, "30", code], process_group=0, **pipes)
    assert process.stdout.readline() == "ready\n"
    return process


def test_input_output_files_variables_and_the_exit_code_pass_through():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import os; os.environ['OWN'] = 'own'")
    code = "print(input(), *map(os.environ.get, ['OWN', 'LEADING', 'MPLBACKEND']))"
    Path("train.sh").write_text(f'echo real > file; "$@" "{code}"; exit 3')
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    environment["PYTHONPATH"] = "site"
    done = watch("LEADING=1", "bash", "train.sh", *MARKED, "30", input="typed\n", env=environment)
    assert (done.returncode, done.stdout) == (3, "typed own 1 None\n")
    assert Path("file").read_text() == "real\n"
    (row,) = benchbed.load("run").itertuples()
    assert (row.subject, row.steps, row.status) == ("marked.py", 30, "crashed")
    assert "exit code 3" in row.reason and "exit code 3" in done.stderr


def test_a_terminal_and_a_debugger_work():
    leader, follower = pty.openpty()
    code = "print('tty', sys.stdin.isatty(), sys.stderr.isatty()); breakpoint(); print('went on')"
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), follower)
    process = subprocess.Popen([*WATCH, *MARKED, "30", code], **streams)
    seen = b""
    while b"(Pdb)" not in seen:
        seen += os.read(leader, 4096)
    os.write(leader, b"p step + 1000\nc\n")
    while b"Saved in" not in seen:
        seen += os.read(leader, 4096)
    assert process.wait(60) == 0
    assert b"tty True True" in seen and b"1029" in seen and b"went on" in seen
    os.close(leader)
    os.close(follower)


@pytest.mark.parametrize(("name", "send"), [("SIGINT", os.killpg), ("SIGTERM", os.kill)])
def test_a_signal_arrives_once_whether_it_is_sent_to_the_group_or_to_benchbed(name, send):
    process = start(COUNTS_SIGNALS.format(name))
    send(process.pid, getattr(signal, name))
    assert process.communicate(timeout=60)[0] == "1\n" and process.returncode == 0


def test_benchbed_dies_of_the_signal_that_killed_the_command():
    process = start("print('ready', flush=True); time.sleep(60)")
    os.killpg(process.pid, signal.SIGINT)
    assert "It was interrupted after 30 steps." in process.communicate(timeout=60)[1]
    assert process.returncode == -signal.SIGINT


def test_the_training_outlives_benchbed_and_can_be_shown_meanwhile():
    waits = "print('ready', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.01)\nprint(1)"
    process = start(waits)
    while not list(Path("run/timeline").glob("*.launch.json")):
        time.sleep(0.05)
    children = psutil.Process(process.pid).children()
    process.kill()
    assert "It is still running" in cli("show", "run").stdout
    Path("go").touch()
    assert process.communicate(timeout=60)[0] == "1\n"
    psutil.wait_procs(children, timeout=2)
    assert list(benchbed.load("run").steps) == [30]


@pytest.mark.parametrize(
    "fault",
    [
        "import shutil; shutil.rmtree('run/timeline'); open('run/timeline', 'w'); time.sleep(2.5)",
        "sys.modules['benchbed.observer.timeline.stretches'].Stretch.add_part = None\n"
        "time.sleep(0.1); marked.publish(1.0, 4, None, None)",
    ],
)
def test_a_fault_stops_the_watching_with_one_message_and_not_the_training(fault):
    done = watch(*MARKED, "30", f"{fault}\nmarked.publish(1.0, 4, None, None); print('finished')")
    assert (done.returncode, done.stdout) == (0, "finished\n")
    assert done.stderr.count("has stopped watching") == 1


def test_an_interpreter_without_benchbed_is_watched_and_each_program_gets_a_row():
    venv.create("bare")
    Path("second.py").write_text(Path(MARKED[1]).read_text())
    both = f"bare/bin/python {MARKED[1]} 30; sleep 0.3; bare/bin/python second.py 20"
    began = time.monotonic()
    assert watch("sh", "-c", both).returncode == 0
    frame = benchbed.load("run")
    assert dict(zip(frame.subject, frame.steps, strict=True)) == {"marked.py": 30, "second.py": 20}
    assert frame.wall_s[1] > 0.3 and frame.wall_s.sum() < time.monotonic() - began


def test_a_long_export_is_no_stall():
    export = """
sys.modules["benchbed.observer.timeline.background"].LEAST_STALL_S = 4
with open(os.devnull, "wb") as file:
    for _ in range(130): file.write(bytes(2**16)); time.sleep(0.05)
marked.publish(1.0, 4, None, None)"""
    assert "stall" not in watch(*MARKED, "30", export).stderr


def test_a_command_that_does_not_train_or_cannot_start_says_so():
    done = watch("no-such-command")
    assert done.returncode == 127 and "cannot run" in done.stderr and not Path("run").exists()
    done = watch("true")
    assert done.returncode == 0 and "no training step was seen" in done.stderr
    done = watch("touch", "ran")
    assert done.returncode == 2 and "already holds a run" in done.stderr
    assert not Path("ran").exists()


def test_a_million_steps_take_little_memory_and_disk_and_their_totals_are_exact():
    peak = "import resource; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    plain = subprocess.run([*MARKED, "1000", peak], capture_output=True, text=True)
    done = watch(*MARKED, "1000000", peak)
    assert (int(done.stdout) - int(plain.stdout)) * 1024 < 30e6
    assert sum(path.stat().st_size for path in Path("run").rglob("*")) < 20e6
    timeline = benchbed.load_timeline("run")
    assert (timeline.steps.sum(), timeline.samples.sum()) == (10**6, 4 * 10**6)
