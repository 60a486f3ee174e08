"""Memory, waits, and the ways in which a command can end."""

import getpass
import json
import os
import shutil
import signal
import subprocess
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import BENCHBED, cli, cli_process, eventually, flags, made_up, measure, store

import benchbed
from benchbed import BenchbedError, subjects
from benchbed.data import prepared
from benchbed.spec import Case
from benchbed.spec.protocol import Job
from benchbed.store.folder import RunFolder
from benchbed.subjects.base import Phases
from benchbed.supervisor.host import Host
from benchbed.sweep.options import read_sweep
from benchbed.sweep.plan import plan


def test_a_case_that_cannot_fit_is_refused_before_it_allocates():
    [record] = measure(backend="numpy", hidden="5000x5000", memory_limit="1GiB")
    assert record.status == "out-of-memory"
    assert "is left under the limit" in record.reason


def test_the_limit_holds_while_checking():
    [record] = measure(backend="planted:FillsMemoryInState", memory_limit="600MiB")
    assert (record.status, record.rounds) == ("out-of-memory", [])


def test_the_checks_add_at_most_48_bytes_a_weight():
    case = Case(backend="numpy", workload="shuffle-parity", hidden="1000x1000", batch_size=20)
    settings = dict.fromkeys(Job.__struct_fields__) | {"adapter": "numpy", "case": case}
    subject = subjects.kind_of(case).load(Job(**settings), Phases(print, print))
    tracemalloc.start()
    subject.open()
    subject.close(4)
    own, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    harness_copies = 2 * 4  # of the initial model, which are held to the end
    assert (peak - own) / (621 * 1000 + 1000**2) + harness_copies <= 48


def test_a_hang_in_the_allocation_pass_meets_the_timeout():
    [record] = measure(backend="planted:HangsWhileCounted", timeout=2)
    assert (record.status, "for 2 s while running" in record.reason) == ("stalled", True)


def test_a_waiting_driver_says_who_holds_the_device(tiny):
    with Host(read_sweep(None, tiny)) as host, host.start(plan(host)[0]):
        driver = subprocess.Popen(
            [*BENCHBED, "run", *flags(tiny)], stderr=subprocess.PIPE, text=True
        )
        line = next(line for line in driver.stderr if "Waiting" in line)
    assert f"process {os.getpid()}" in line
    assert driver.communicate()[1] and driver.returncode == 0


def test_resume_restores_the_paths_that_were_not_stored(tiny):
    paths = f"{Path.home()}/lib:/srv/{getpass.getuser()}/lib"
    backends = {"a": {"adapter": "planted:NamesAVariable", "env": {"LIBRARY": paths}}}
    benchbed.run(**tiny | {"backend": None}, backends=backends, out="run")
    assert '"~/lib:/srv/<user>/lib"' in Path("run/run.json").read_text()
    frame = benchbed.run(out="run", resume=True, seed=[0, 1])
    assert [technique.split()[0] for technique in frame.technique] == [paths] * 2


def test_no_output_overwrites_a_stored_run():
    record = made_up()
    before = (store("run", [record]) / "run.json").read_bytes()
    for target in ("run/run.json", f"run/cases/{record.id}.json"):
        assert cli("history", "run", plot=target).returncode == 2
        assert cli("profile", backend="numpy", out=target).returncode == 2
    assert (Path("run/run.json").read_bytes(), len(benchbed.load("run"))) == (before, 1)


def test_a_run_whose_folder_is_deleted_stops(tiny, monkeypatch):
    write = RunFolder.write_record
    monkeypatch.setattr(
        RunFolder, "write_record", lambda *given: (shutil.rmtree("run"), write(*given))
    )
    with pytest.raises(BenchbedError, match="deleted or moved"):
        benchbed.run(**tiny, out="run")


def test_a_closed_pipe_is_no_regression():
    store("run", [made_up()])
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*BENCHBED, "compare", "run", "run"], stdout=writer, stderr=writer)
    assert done.returncode == 0


def test_a_full_temporary_folder_is_named_and_no_case_is_blamed(tiny, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(BenchbedError, match=r"is full.*TMPDIR"):
        benchbed.run(**tiny)


def test_a_filled_cache_may_be_read_only(monkeypatch):
    folder = prepared.prepare_mnist()
    monkeypatch.setattr(os, "access", lambda *_: False)  # permissions do not bind root
    monkeypatch.setattr(prepared, "FileLock", lambda _: pytest.fail("it wrote a lock"))
    assert prepared.prepare_mnist() == folder


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT])
def test_a_signal_leaves_no_scratch_folder_and_the_hint_is_quoted(number, tiny):
    Path("scratch").mkdir()
    driver = subprocess.Popen(
        [*BENCHBED, "run", "--out=my run", *flags(tiny | {"backend": "planted:HangsNatively"})],
        env=os.environ | {"TMPDIR": str(Path("scratch").absolute())},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    assert eventually(Path("hanging").exists)
    driver.send_signal(number)
    assert ("--out 'my run'" in driver.communicate()[1]) == (number == signal.SIGINT)
    assert not [path for path in Path("scratch").glob("benchbed-*") if path.is_dir()]


def test_ctrl_c_during_the_imports_is_quiet():
    Path("slow").mkdir()
    Path("slow/typer.py").write_text("raise KeyboardInterrupt")
    env = os.environ | {"PYTHONPATH": f"slow{os.pathsep}{os.environ['PYTHONPATH']}"}
    assert cli_process("run", env=env).returncode == 130


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(1, len(value))):
            yield from leaves(value[key], (*path, key))
    else:
        yield path


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("edit", [0, -1, 1e308, "x", None])
def test_a_stored_run_with_any_one_field_edited_is_read_or_reported(edit):
    from benchbed.analysis.results import Results
    from benchbed.views.formats import as_json, as_table

    edited, kept = made_up(), made_up(seed=1)
    file = store("run", [edited, kept]) / f"cases/{edited.id}.json"
    original = file.read_text()
    for *parents, last in leaves(json.loads(original)):
        part = whole = json.loads(original)
        for key in parents:
            part = part[key]
        part[last] = edit
        file.write_text(json.dumps(whole))
        results = Results(["run"], lambda _: None)
        assert kept.id in as_json(results) and as_table(results), (parents, last)


def test_edited_axes_do_not_resume(tiny):
    benchbed.run(**tiny, out="run")
    manifest = Path("run/run.json")
    manifest.write_text(manifest.read_text().replace('"dense"', '"dens"'))
    assert "Did you mean 'dense'" in cli("run", "--resume", out="run").stderr
