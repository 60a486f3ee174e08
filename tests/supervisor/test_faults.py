"""Workers and drivers that die, with real processes."""

import json
import os
import random
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from helpers import BENCHBED, cli, eventually, flags, marked_processes, measure

import benchbed
from benchbed.supervisor import child
from benchbed.supervisor.host import Host
from benchbed.sweep.options import read_sweep
from benchbed.sweep.plan import plan


@pytest.fixture
def mark(monkeypatch):
    mark = uuid.uuid4().hex
    monkeypatch.setenv("BENCHBED_TEST_MARK", mark)
    yield mark
    assert eventually(lambda: not marked_processes(mark), 5), "a process was left behind"


def start_driver(options, *more):
    command = [*BENCHBED, "run", "--out=run", *flags(options), *more]
    return subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def stored():
    return {path.name: path.read_bytes() for path in Path("run/cases").glob("[!.]*.json")}


@pytest.mark.parametrize(
    ("fault", "status", "reason", "log"),
    [
        ("Segfault", "crashed", "SIGSEGV", "last words"),
        ("Raises", "crashed", "RuntimeError: no luck", "in strike"),
        ("Exits", "crashed", "code 7", ""),
        ("Killed", "crashed", "SIGKILL", ""),
        ("KillsItsServer", "crashed", "fork server", ""),
        ("AllocationFails", "out-of-memory", "MemoryError", "in strike"),
        ("HangsNatively", "stalled", "no progress for 2 s", ""),
        ("Floods", "stalled", "no progress for 2 s", "noise"),
    ],
)
def test_a_dying_worker_costs_its_case_alone(fault, status, reason, log, mark):
    *failed, fine = measure(backend=f"planted:{fault},numpy", seed="0,1", timeout=2)[:3]
    assert fine.status == "ok"
    for record in failed:
        assert record.status == status
        assert reason in record.reason
        assert "Extension modules" not in (record.log or "")  # the list would push out the stack
        assert log in (record.log or "")
        assert len(record.log or "") <= 4000
        assert ("in strike" in (record.stacks or "")) == (status == "stalled")


def test_a_kill_by_the_system_for_memory_is_out_of_memory(monkeypatch):
    kills = iter(range(99))  # the kernel's counter, which a test cannot safely raise
    monkeypatch.setattr(child, "oom_kills", lambda: next(kills))
    assert measure(backend="planted:Killed")[0].status == "out-of-memory"


def test_output_that_looks_like_the_protocol_is_harmless():
    assert measure(backend="planted:Chatty")[0].status == "ok"


def test_a_slow_compile_is_no_stall_until_the_start_timeout():
    [record] = measure(backend="planted:SlowCompile", timeout=2)
    assert record.status == "ok"
    assert record.rounds[0].compile_s > 2.9
    with Host(read_sweep(None, {"backend": "planted:SlowCompile", "device": "cpu"})) as host:
        case = plan(host)[0]
        impatient = host.with_sweep(read_sweep(None, {"start_timeout": 1}, host.sweep))
        with pytest.raises(Exception, match=r"stalled.*compiling"), impatient.start(case) as worker:
            worker.open()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_driver_leaves_no_process_even_one_that_hangs(number, tiny, mark):
    driver = start_driver(tiny | {"backend": "planted:HangsNatively"})
    assert eventually(Path("hanging").exists)
    assert len(marked_processes(mark)) >= 4  # driver, server, worker and the worker's child
    driver.send_signal(number)
    assert driver.wait(20) in (128 + number, -signal.SIGKILL)


def test_killing_the_driver_twenty_times_gives_every_case_exactly_once(tiny, mark):
    # A memory limit has the cases measured one by one, so that every attempt stores a few.
    options = tiny | {"seed": ",".join(map(str, range(80))), "memory_limit": "4GiB"}
    moments, finished = random.Random(0), {}
    for attempt in range(20):
        driver = start_driver(options, "--resume", "--no-stats")
        if attempt % 4:  # otherwise it dies while starting up
            eventually(lambda: len(stored()) > len(finished) or driver.poll() is not None)  # noqa: B023
        with pytest.raises(subprocess.TimeoutExpired):
            driver.wait(moments.uniform(0, 0.1 if attempt % 4 else 1))
        driver.kill()
        driver.wait()
        assert eventually(lambda: not marked_processes(mark), 5)
        assert finished.items() <= stored().items()
        finished = stored()
    assert 0 < len(finished) < 80
    assert cli("run", "--resume", out="run").returncode == 0
    assert finished.items() <= stored().items()
    frame = benchbed.load("run")
    assert list(frame.seed) == list(range(80))
    assert set(zip(frame.status, frame.rounds, strict=True)) == {("ok", 1)}


def test_a_second_driver_on_the_folder_is_refused(tiny, mark):
    options = tiny | {"backend": "planted:HangsNatively"}
    driver = start_driver(options)
    try:
        assert eventually(Path("hanging").exists)
        done = cli("run", "--resume", out="run", **options)
    finally:
        driver.kill()
        driver.wait()
    assert done.returncode == 2
    assert "another benchbed is running" in done.stderr


def test_two_drivers_never_time_on_one_device_at_once(tiny, mark):
    with Host(read_sweep(None, tiny)) as host, host.start(plan(host)[0]):
        driver = start_driver(tiny)
        assert eventually(Path("run/run.json").exists)
        assert not eventually(stored, 2)
    assert driver.wait(60) == 0


def test_other_load_is_warned_of(tiny, capsys):
    hogs = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"])
        for _ in range(2 * os.cpu_count())
    ]
    try:
        frame = benchbed.run(**tiny | {"seconds": 0.6})
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert "warning: other processes kept" in capsys.readouterr().err
    assert "noisy" in frame.findings[0]


def test_a_stored_failure_names_no_home_folder(tiny):
    benchbed.run(**tiny | {"backend": "planted:Raises"}, out="run")
    [record] = map(json.loads, stored().values())
    assert record["reason"] == "RuntimeError: no luck in ~/model.py"
    assert f"{Path.home()}/" not in record["log"]
