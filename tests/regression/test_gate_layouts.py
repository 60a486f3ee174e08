"""Each side of the gate runs its own code, however the project is laid out and installed."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from helpers import cli, git, needs
from test_gate import verdicts

BENCH = """
import numpy as np, benchbed

@benchbed.subject(backend="numpy", batch_size={batch_size})
def train(batch_size):
    from {module} import work
    weight = np.zeros(4)

    def step():
        work()
        weight[...] += 1
        return 1.0

    return benchbed.Step(step, [weight])
"""
FAST, SLOW = 0.0005, 0.005
QUICK = {"device": "cpu", "seconds": 0.01, "budget": 60, "metrics": "time", "format": "json"}


def write_model(path, seconds):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"import time\n\ndef work():\n    time.sleep({seconds})\n")


def commit_all():
    git("add", "--all")
    git("commit", "-m", "A commit")


def begin(monkeypatch, folder="project", module="package", batch_size=1):
    Path(folder).mkdir(parents=True)
    monkeypatch.chdir(folder)
    git("init", "--initial-branch=main")
    Path("bench.py").write_text(BENCH.format(module=module, batch_size=batch_size))


def gate(installed=None, base="main", **options):
    """`installed` is a folder on the import path, as an installer would add one."""
    path = os.pathsep.join(map(str, filter(None, [os.environ["PYTHONPATH"], installed])))
    return cli(
        "gate", "bench.py", base=base, env=os.environ | {"PYTHONPATH": path}, **QUICK | options
    )


def assert_slower(done, file):
    assert (done.returncode, verdicts(done)) == (1, {"time": "slower"})
    (explanation,) = json.loads(done.stdout)["explanations"]
    first = explanation["causes"][0]
    assert (first["file"], first["line"], first["function"]) == (file, 4, "work")
    assert first["is_changed"]


@pytest.mark.parametrize("installed_seconds", [FAST, SLOW])
def test_an_installed_copy_of_either_side(installed_seconds, tmp_path, monkeypatch):
    begin(monkeypatch, module="package.model")
    write_model("python/package/model.py", FAST)
    Path("python/package/__init__.py").write_text("from package._version import VERSION\n")
    commit_all()
    write_model("python/package/model.py", SLOW)
    copy = shutil.copytree("python", tmp_path / "site-packages")
    write_model(copy / "package/model.py", installed_seconds)
    (copy / "package/_version.py").write_text("VERSION = 1  # a build has generated it\n")
    assert_slower(gate(copy), "python/package/model.py")


def test_a_submodule_that_has_moved(tmp_path, monkeypatch):
    begin(monkeypatch, "library")
    for seconds in (FAST, SLOW):
        write_model("package/__init__.py", seconds)
        commit_all()
    begin(monkeypatch, tmp_path / "project")
    git("-c", "protocol.file.allow=always", "submodule", "add", str(tmp_path / "library"), "third")
    for revision in ("HEAD~1", "main"):
        git("-C", "third", "checkout", revision)
        commit_all()
    assert_slower(gate(Path("third").resolve(), "HEAD~1"), "third/package/__init__.py")


def test_a_module_that_has_become_an_untracked_package(monkeypatch):
    begin(monkeypatch)
    write_model("package.py", FAST)
    commit_all()
    git("rm", "package.py")
    write_model("package/__init__.py", SLOW)
    assert_slower(gate(), "package/__init__.py")


def test_an_editable_install_in_a_folder_named_like_pythons_own(monkeypatch):
    begin(monkeypatch, "ml-packages/project")
    write_model("python/package/__init__.py", FAST)
    commit_all()
    write_model("python/package/__init__.py", SLOW)
    assert_slower(gate(Path("python").resolve()), "python/package/__init__.py")


def test_a_namespace_package_that_has_moved_under_an_editable_install(monkeypatch):
    begin(monkeypatch, module="acme.model")
    write_model("lib/acme/model.py", FAST)
    commit_all()
    git("mv", "lib", "python")
    write_model("python/acme/model.py", SLOW)
    assert_slower(gate(Path("python").resolve()), "python/acme/model.py")


def test_a_library_that_shares_a_files_name_is_left_alone_and_the_change_is_not_reached(
    tmp_path, monkeypatch
):
    write_model(tmp_path / "site-packages/package.py", 0.002)
    begin(monkeypatch)
    Path("examples").mkdir()
    Path("examples/package.py").write_text("raise SystemExit")
    commit_all()
    Path("examples/package.py").write_text("raise SystemExit(1)")
    done = gate(tmp_path / "site-packages", metrics="growth")
    assert (done.returncode, verdicts(done)) == (0, {"growth": "same"})
    assert "although examples/package.py changed. The benchmark does not reach" in done.stderr


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_an_extension_whose_source_has_changed_is_refused(monkeypatch):
    begin(monkeypatch)
    write_model("package.py", FAST)
    Path("package.py").write_text(f"import fast\n{Path('package.py').read_text()}")
    Path(".gitignore").write_text("*.so")
    Path("fast.c").write_text("""#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", NULL, -1, NULL};
PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
""")
    include = f"-I{sysconfig.get_path('include')}"
    subprocess.run(["cc", "-shared", "-fPIC", include, "fast.c", "-o", "fast.so"], check=True)
    commit_all()
    Path("fast.c").write_text(Path("fast.c").read_text() + "// changed\n")
    done = gate(metrics="growth")
    assert done.returncode == 2 and "would need a build of its own" in done.stderr


def test_a_file_that_is_loaded_by_its_absolute_path_is_refused(monkeypatch):
    begin(monkeypatch)
    write_model("real.py", FAST)
    Path("package.py").write_text(f"""
import importlib.util, sys
spec = importlib.util.spec_from_file_location("real", {str(Path("real.py").resolve())!r})
sys.modules["real"] = real = importlib.util.module_from_spec(spec)
spec.loader.exec_module(real)
work = real.work
""")
    commit_all()
    done = gate()
    assert done.returncode == 2 and "not from its own revision" in done.stderr


def test_a_new_default_batch_size_is_run_on_both_sides(monkeypatch):
    begin(monkeypatch, batch_size=8)
    write_model("package.py", FAST)
    commit_all()
    Path("bench.py").write_text(BENCH.format(module="package", batch_size=16))
    done = gate(metrics="growth")
    assert (done.returncode, verdicts(done)) == (0, {"growth": "same"})
    assert "batch_size has changed from 8 to 16" in json.loads(done.stdout)["notes"][0]


def test_a_shallow_clone_is_told_how_to_fetch_its_base(tmp_path, monkeypatch):
    begin(monkeypatch)
    commit_all()
    git("checkout", "-b", "change")
    git("clone", "--depth=1", "--branch=change", Path.cwd().as_uri(), str(tmp_path / "clone"))
    monkeypatch.chdir(tmp_path / "clone")
    assert "git fetch --depth=1 origin main`" in gate(base="origin/main").stderr


def test_periodic_work_is_named_with_its_period_in_every_format(monkeypatch, tmp_path):
    begin(monkeypatch)
    write_model("package.py", FAST)
    commit_all()
    Path("package.py").write_text("""import itertools, time
numbers = itertools.count()

def save():
    time.sleep(0.1)

def work():
    time.sleep(0.001)
    if next(numbers) % 20 == 0:
        save()
""")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    done = gate(seconds=0.3, format="table")
    named = "package.py:5 in save (changed in this commit): every 20 steps, "
    assert named in done.stdout, done.stdout
    assert named in (tmp_path / "summary.md").read_text()
    assert "::error file=package.py,line=5,title=benchbed::train numpy" in done.stderr


def test_a_peak_that_only_periodic_work_reaches_is_traced_to_that_work(monkeypatch):
    begin(monkeypatch)
    write_model("package.py", FAST)
    commit_all()
    Path("package.py").write_text("""import itertools, time, numpy as np
numbers = itertools.count(1)

def save():
    np.ones(2**22), time.sleep(0.01)

def work():
    time.sleep(0.0005)
    if next(numbers) % 100 == 0:
        save()
""")
    done = gate(seconds=0.8, metrics="memory")
    (explanation,) = json.loads(done.stdout)["explanations"]
    assert [(one["function"], one["period"]) for one in explanation["causes"]] == [("save", 100)]


WIDE_LOGITS = """
import torch, benchbed

@benchbed.subject(backend="torch")
def train():
    model = torch.nn.ModuleDict({{"head": torch.nn.Linear(2, 40_000)}})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        logits = model["head"](torch.ones(256, 2))
        loss = logits{}.log_softmax(1)[:, 0].mean()
        loss.backward()
        optimizer.step()
        return loss

    return benchbed.Step(step, model)
"""


@needs("torch")
def test_a_higher_peak_is_traced_to_its_role_and_its_line(monkeypatch):
    begin(monkeypatch)
    Path("bench.py").write_text(WIDE_LOGITS.format(""))
    commit_all()
    Path("bench.py").write_text(WIDE_LOGITS.format(".double()"))
    (explanation,) = json.loads(gate(metrics="memory", heap="default").stdout)["explanations"]
    causes = {one["name"] or one["line"]: one["amount"] for one in explanation["causes"]}
    assert causes["activations"] == pytest.approx(256 * 40_000 * 4, abs=64)
    assert causes[11] == pytest.approx(3 * causes["activations"], abs=256), "with two gradients"
