"""Commands that start their training through another program."""

import os
import signal
import subprocess
import sys
import sysconfig
import uuid
import venv
from pathlib import Path

import psutil
import pytest
from helpers import BENCHBED, ROOT, cli, eventually, marked_processes, needs
from test_script_steps import take_steps

import benchbed
from benchbed.worker.launched import messages

TRAIN = """
import os, sys, time
import numpy as np, benchbed

def train():
    weights = np.zeros(3)
    while True:
        weights += 1
        time.sleep(0.001)
        benchbed.mark(weights.sum(), samples=int(os.environ.get("SIZE", 5)), weights=weights)

if __name__ == "__main__":
    train()
"""
STARTS_A_CHILD = {
    "subprocess": "import subprocess, sys; subprocess.run([sys.executable, 'train.py'])",
    "fork": "import multiprocessing, train; multiprocessing.Process(target=train.train).start()",
    "late fork": "import multiprocessing, time, train; "
    "multiprocessing.Process(target=lambda: (time.sleep(0.2), train.train())).start()",
    "exec": "import os, sys; os.execv(sys.executable, [sys.executable, 'train.py'])",
}
QUICK = ["--rounds=1", "--seconds=0.02", "--no-stats", "--out=run"]


@pytest.fixture(autouse=True)
def script():
    Path("train.py").write_text(TRAIN)


def samples_a_step(frame):
    return list((frame.samples_per_s * frame.step_s).round())


def running(word, mark):
    """What was read of each such process. Asked again, it may already have ended."""
    return [one.info for one in marked_processes(mark) if word in (one.info["cmdline"] or ())]


def test_a_placeholder_works_in_a_leading_variable():
    cli("run", *QUICK, "--set=n=3,7", "--", "SIZE={n}", "python", "train.py")
    assert samples_a_step(benchbed.load("run")) == [3, 7]


@pytest.mark.parametrize("how", STARTS_A_CHILD)
def test_a_script_that_trains_in_another_process_is_measured_there(how):
    Path("start.py").write_text(STARTS_A_CHILD[how])
    assert take_steps(["python", "start.py"], 10, "numpy")[1].samples == 50


@pytest.mark.parametrize("overlay", ["1", "0"])
def test_a_shell_scripts_processes_see_each_others_writes_and_none_is_kept(overlay, monkeypatch):
    monkeypatch.setenv("BENCHBED_OVERLAY", overlay)
    size = Path("size").absolute()
    size.write_text("5")
    Path("train.sh").write_text(f"""set -e
{sys.executable} -c "open('{size}', 'w').write('9')"
export SIZE=$({sys.executable} -c "print(open('{size}').read())")
{sys.executable} train.py &
""")
    done = cli("run", *QUICK, "--", "bash", "train.sh")
    assert samples_a_step(benchbed.load("run")) == [9], done.stdout
    assert size.read_text() == "5"


@needs("torch")
def test_an_environment_without_benchbed_or_its_dependencies_gets_every_measurement():
    venv.create("bare", symlinks=True)
    packages = next(Path("bare/lib").glob("*/site-packages"))
    left_out = ("benchbed", "_benchbed", "_editable", "msgspec", "greenlet", "psutil", "memray")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(left_out):
            (packages / entry.name).symlink_to(entry)
    Path("check.py").write_text(f"""
import importlib.util, runpy, torch
assert not importlib.util.find_spec("msgspec")
runpy.run_path({str(ROOT / "tests/scripts/ranks.py")!r}, run_name="__main__")
""")
    options = {"backend": "torch", "rounds": 1, "seconds": 0.1}
    (row,) = benchbed.run(benchbed.script("bare/bin/python check.py"), **options).itertuples()
    assert (row.status, row.batch_size) == ("ok", 32), row.reason
    assert row.flops_per_s * row.step_s == pytest.approx(2 * 32 * (2 * 8 * 16 + 3 * 16 * 4))
    assert row.allocs_per_step > 0 and "torch" in row.versions and not row.findings


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("{python} -c 'import numpy; 1 / 0'", "crashed", "ZeroDivisionError"),
        ("echo no data; exit 3", "crashed", "exited with code 3. Its last line was: no data"),
        ("PYTHONPATH=. {python} -c 'import numpy'", "unsupported", "extend it"),
        ("{python} exits.py", "crashed", "exits.py:6: KeyError"),
        ("{python} gives_up.py exit", "crashed", "exited with code 4"),
        ("{python} gives_up.py quit", "crashed", "exited with code 4"),
        ("{python} train.py & {python} train.py", "unsupported", "several processes at once"),
    ],
)
def test_a_launched_command_that_cannot_be_timed_says_why(line, status, words):
    Path("exits.py").write_text("""import sys, numpy, benchbed
for step in range(3):
    benchbed.mark(1.0)
try:
    pass
    {}["missing"]
except KeyError:
    sys.exit(1)
""")
    Path("gives_up.py").write_text("""import sys, numpy, benchbed
for step in range(3):
    benchbed.mark(1.0)
{"exit": exit, "quit": quit}[sys.argv[1]](4)
""")
    Path("train.sh").write_text(line.format(python=sys.executable))
    cli("run", *QUICK, "--seconds=1", "--backend=numpy", "--", "sh", "train.sh")
    (row,) = benchbed.load("run").itertuples()
    assert row.status == status and words in row.reason


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_benchbed_although_it_has_a_session_of_its_own(number):
    Path("train.sh").write_text(f"setsid {sys.executable} train.py\n")
    mark = uuid.uuid4().hex
    words = [
        "run",
        "--backend=numpy",
        "--seconds=60",
        "--set=n=1,2",
        "--",
        "N={n}",
        "sh",
        "train.sh",
    ]
    driver = subprocess.Popen([*BENCHBED, *words], env=os.environ | {"BENCHBED_TEST_MARK": mark})

    def is_one_paused():
        return any(one["status"] == psutil.STATUS_STOPPED for one in running("train.py", mark))

    assert eventually(is_one_paused)
    driver.send_signal(number)
    driver.wait(60)
    assert eventually(lambda: not marked_processes(mark), 10)


@pytest.mark.parametrize("overlay", ["1", "0"])
def test_a_python_that_starts_after_benchbed_was_killed_ends_at_once(overlay, monkeypatch):
    monkeypatch.setenv("BENCHBED_OVERLAY", overlay)
    Path("late.sh").write_text(f"""
while [ -e "${messages.VARIABLE}/{messages.LIFELINE}" ]; do sleep 0.05; done
cd /; {sys.executable} -c "import time; time.sleep(60)"
""")
    Path("train.sh").write_text("setsid sh late.sh\n")
    mark = uuid.uuid4().hex
    words = ["run", "--backend=numpy", "--", "sh", "train.sh"]
    driver = subprocess.Popen([*BENCHBED, *words], env=os.environ | {"BENCHBED_TEST_MARK": mark})
    assert eventually(lambda: running("0.05", mark))
    driver.kill()
    driver.wait(60)
    eventually(lambda: not marked_processes(mark), 10)
    survivors = marked_processes(mark)
    for process in survivors:
        process.kill()
    assert not survivors
