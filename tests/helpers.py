import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from benchbed.analysis.results import Results
from benchbed.spec import Case, Evidence, Status
from benchbed.spec.record import (
    Allocations,
    Churn,
    Machine,
    Manifest,
    Record,
    Round,
    Software,
    Usage,
)
from benchbed.spec.sweep import Sweep
from benchbed.store.folder import RunFolder
from benchbed.supervisor.groups import add_round
from benchbed.supervisor.host import Host
from benchbed.supervisor.member import new_record
from benchbed.sweep.options import read_sweep
from benchbed.sweep.plan import plan

ROOT = Path(__file__).parents[1]
BENCHBED = [sys.executable, "-m", "benchbed"]
MACHINE = Machine(system="Linux x86_64", cpu="Test CPU", cpus=2, memory_bytes=2**33)


def needs(*modules):
    missing = [name for name in modules if not find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {missing}")


BACKENDS = [pytest.param(n, marks=needs(n)) for n in ("numpy", "torch", "tensorflow", "jax")]


def measure(**options):
    """One real round of each case."""
    with _small_host(options) as host:
        return _round_of_each_case(host)


def measure_on_each_route(**options):
    """The records by route. Left alone, torch takes whichever it times as faster."""
    with _small_host(options) as host:
        _round_of_each_case(host)  # so that there are choices to overrule
        records = {}
        for route in ("rival", "usual"):
            for choice in (host.scratch / "choices").iterdir():
                choice.write_text(route)
            records[route] = _round_of_each_case(host)
    return records


def _small_host(options):
    usual = {"device": "cpu", "weights": "dense", "batch_size": 100, "hidden": "32x16"}
    usual["threads"] = 1  # beside another busy process, two threads take many times as long
    length = {} if "epochs" in options else {"seconds": 0.05}
    return Host(read_sweep(None, usual | length | options))


def _round_of_each_case(host):
    records = [new_record(host, case) for case in plan(host)]
    for record in records:
        add_round(host, record)
    return records


def flags(options):
    return [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]


def cli(*arguments, env=None, **options):
    command = [*BENCHBED, *map(str, arguments), *flags(options)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=env)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return result


def marked_processes(mark):
    """Live processes that inherited this value of BENCHBED_TEST_MARK."""
    return [
        process
        for process in psutil.process_iter(["environ", "status"])
        if (process.info["environ"] or {}).get("BENCHBED_TEST_MARK") == mark
        and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def made_up(step_times=(0.001, 0.00101, 0.00099), status="ok", churn=None, machine=MACHINE, **axes):
    """A record that was never measured, for tests of what reads records."""
    case = Case(**{"backend": "numpy", "threads": 2} | axes)
    rounds = [
        Round(
            compile_s=0.1,
            block_steps=[10] * 3,
            block_seconds=[10 * seconds] * 3,
            block_rss_bytes=[2**28] * 3,
            block_device_bytes=[None] * 3,
            churn=churn or Churn(),
            usage=Usage(
                peak_rss_bytes=2**28, allocations=Allocations(steps=8, count=80, bytes=2**23)
            ),
        )
        for seconds in (step_times if status == "ok" else ())
    ]
    return Record(
        id=case.id,
        case=case,
        status=Status(status),
        reason=None if status == "ok" else "planted",
        machine=machine,
        software=Software(versions={"numpy": "2.0"}, code="0"),
        evidence=Evidence(
            device=case.device,
            dtype="float32",
            layout="dense",
            stored_values=1,
            optimizer_values=2,
            tensors=1,
        ),
        flops_per_step=10**6,
        rounds=rounds,
    )


def store(path, records, **manifest):
    folder = RunFolder(path)
    usual = {"started": "2026-01-01T00:00:00+00:00", "sweep": Sweep()}
    folder.write_manifest(Manifest(cases=[r.id for r in records], **usual | manifest))
    for record in records:
        folder.write_record(record)
    return Path(path)


def results_of(*paths):
    return Results(paths, pytest.fail)
