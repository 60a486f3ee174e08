import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import psutil
import pytest

from benchbed.analysis.results import Results
from benchbed.cli import main
from benchbed.cli.commands import create_app
from benchbed.spec import Case, Evidence, Status
from benchbed.spec.record import (
    Allocations,
    Churn,
    LeverSearch,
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
from benchbed.supervisor.passes import Extras
from benchbed.supervisor.rounds import lone_round
from benchbed.sweep.options import read_sweep
from benchbed.sweep.plan import plan

# Imported early, since pytester unloads the modules that were first imported during its test.
create_app()

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "results/README.md", *sorted(ROOT.glob("docs/*.md"))]
BENCHBED = [sys.executable, "-m", "benchbed"]
CLI_TIMEOUT_S = 600
MACHINE = Machine(system="Linux x86_64", cpu="Test CPU", cpus=2, memory_bytes=2**33)


def needs(*modules):
    missing = [name for name in modules if not find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {missing}")


BACKENDS = [pytest.param(n, marks=needs(n)) for n in ("numpy", "torch", "tensorflow", "jax")]


def measure(**options):
    """One real round of each case."""
    with _small_host(options) as host:
        return _round_of_each_case(host)


def measure_steps(steps=40, **options):
    """Like `measure`, but with one timed block of so many steps. What the checks then see does not
    depend on how fast the machine is."""

    def timing(member):
        member.begin_timing()
        with member.awake() as worker:
            member.add(worker.run(steps))

    with _small_host(options) as host:
        records = [new_record(host, case) for case in plan(host)]
        for record in records:
            lone_round(host, record, timing, Extras())
    return records


def measure_on_each_route(**options):
    """The records by route. Left alone, torch takes whichever it times as faster."""
    with _small_host(options) as host:
        _round_of_each_case(host)  # so that there are choices to overrule
        records = {}
        for route in ("rival", "usual"):
            for choice in (host.exchange / "choices").iterdir():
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
    """Runs the command line in this process, which saves a second or two of imports."""
    words = [*map(str, arguments), *flags(options)]
    code = 0
    with (
        _as_a_new_process(words, env),
        _captured("stdout", 1) as stdout,
        _captured("stderr", 2) as stderr,
    ):
        try:
            main()
        except SystemExit as ending:
            code = ending.code or 0
        done = subprocess.CompletedProcess(words, code, _text_of(stdout), _text_of(stderr))
    assert "Traceback" not in done.stderr, done.stderr
    return done


def cli_process(*arguments, env=None, **options):
    """Like `cli`, for tests of what only a new interpreter does, such as its imports."""
    command = [*BENCHBED, *map(str, arguments), *flags(options)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=CLI_TIMEOUT_S, env=env)
    assert "Traceback" not in done.stderr, done.stderr
    return done


@contextmanager
def _as_a_new_process(words, env):
    """Sets up what `python -m benchbed` would find, and undoes what the command line sets."""
    variables = dict(os.environ if env is None else env)
    extra = [entry for entry in variables.get("PYTHONPATH", "").split(os.pathsep) if entry]
    path = [str(Path(entry).absolute()) for entry in [".", *extra]] + sys.path
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, variables, clear=True))
        stack.enter_context(mock.patch.object(sys, "argv", ["benchbed", *words]))
        stack.enter_context(mock.patch.object(sys, "path", path))
        stack.enter_context(mock.patch.object(tempfile, "tempdir", None))  # so TMPDIR is read

        # pytest would keep warnings to itself, and a user sees them on stderr.
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", PendingDeprecationWarning)
        warnings.showwarning = _print_warning

        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
            stack.callback(signal.signal, number, signal.getsignal(number))
        signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"timed out: benchbed {words}"))
        signal.alarm(CLI_TIMEOUT_S)
        stack.callback(signal.alarm, 0)
        yield


def _print_warning(message, category, filename, lineno, file=None, line=None):
    sys.stderr.write(warnings.formatwarning(message, category, filename, lineno, line))


@contextmanager
def _captured(name, descriptor):
    """Redirects the descriptor as well as the stream, to catch what child processes print."""
    saved = os.dup(descriptor)
    with tempfile.TemporaryFile("w+", 1, encoding="utf-8", errors="backslashreplace") as file:
        os.dup2(file.fileno(), descriptor)
        try:
            with mock.patch.object(sys, name, file):
                yield file
        finally:
            os.dup2(saved, descriptor)
            os.close(saved)


def _text_of(file):
    file.seek(0)
    return file.read()


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(
        ["git", *identity, *arguments], check=True, capture_output=True, text=True
    ).stdout


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return result


def marked_processes(mark):
    """Live processes that inherited this value of BENCHBED_TEST_MARK."""
    return [
        process
        for process in psutil.process_iter(["environ", "status", "cmdline"])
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
            block_samples=[10 * case.batch_size] * 3,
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


def stored_search(path="search"):
    """As `faster` leaves it. The last try has a finding, and is not the recommended one."""
    records = []
    for levers, threads in (("none", 2), ("one-thread", 1), ("workers", 2)):
        churn = Churn(gc_s=0.02) if levers == "workers" else None
        axes = {"subject": "train", "own_axes": (("levers", levers),), "threads": threads}
        records.append(made_up([0.001], churn=churn, **axes))
    sweep = Sweep(baseline={"levers": "none"})
    return store(path, records, sweep=sweep, command="faster", search=LeverSearch())
