"""Users' own steps: each check with the fault that it is for."""

import json
import sys
import uuid
from pathlib import Path

import planted_subjects
import pytest
from helpers import ROOT, cli, eventually, marked_processes, needs
from msgspec.structs import replace

import benchbed
from benchbed import BenchbedError
from benchbed.supervisor import servers, twins
from benchbed.supervisor.pool import ServerPool

FILE = ROOT / "tests/planted_subjects.py"
QUICK = {"device": "cpu", "seconds": 0.05, "rounds": 1}


def run(name, **options):
    return benchbed.run(f"{FILE}:{name}", **QUICK | options)


def line_of(marker):
    lines = FILE.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {marker}"))


def test_own_axes_become_columns_and_can_be_set():
    done = cli("run", f"{FILE}:honest", "--set=rate=0.01,2e-2", "--set=kind=7", out="run", **QUICK)
    assert done.returncode == 0, done.stdout
    frame = benchbed.load("run")
    assert list(zip(frame.batch_size, frame.rate, strict=True)) == [
        (8, 0.01),
        (8, 0.02),
        (16, 0.01),
        (16, 0.02),
    ]
    assert set(zip(frame.subject, frame.kind, frame.verification, strict=True)) == {
        ("honest", "7", "invariants")
    }
    assert frame.hidden.isna().all()
    assert len(benchbed.plot.throughput(frame).axes[0].lines) == 2
    assert cli("report", "run", out="page.html").returncode == 0
    assert set(benchbed.compare("run", "run").verdict) <= {"same", "inconclusive", "not worse"}
    assert list(benchbed.run(out="run", resume=True, rounds=2).rounds) == [2] * 4


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("never_steps", "wrong-result", "no weight moved"),
        ("nan", "diverged", "the loss is"),
        ("mistaken", "crashed", f"planted_subjects.py:{line_of('the line to blame')}: KeyError"),
        ("returns_nothing", "crashed", "returns NoneType, not its loss"),
        ("finishes_later", "wrong-result", "before its work was done"),
        ("learns_while_predicting", "wrong-result", "trains=False, and yet weight moved"),
        ("runs_dry", "crashed", "cannot be started again"),
    ],
)
def test_a_planted_fault_is_refused(name, status, words):
    frame = run(name)
    assert (frame.status[0], frame.verification.isna()[0]) == (status, True)
    assert words in frame.reason[0]


def test_the_log_of_a_mistake_has_the_users_frames_and_none_of_ours():
    run("mistaken", out="run")
    [record] = Path("run/cases").iterdir()
    log = json.loads(record.read_text())["log"]
    assert f'planted_subjects.py", line {line_of("the line to blame")}' in log
    assert "benchbed/subjects" not in log


@pytest.mark.parametrize(
    ("name", "finding", "words"),
    [
        ("one_frozen", "unmoved", "never moved: forgotten"),
        ("slow_loader", "input-bound", "waiting for batches"),
        ("leaks", "memory-growth", "grows by 32."),
        ("ignores_batch_size", "other-batch-size", "hold 4 samples"),
        ("accumulates", None, ""),
    ],
)
def test_a_usual_cause_is_named(name, finding, words, capsys):
    frame = run(name)
    assert frame.status[0] == "ok"
    assert set(frame.findings[0]) - {"noisy", "handicapped"} == ({finding} if finding else set())
    assert words in capsys.readouterr().out


def test_an_epoch_is_one_pass_and_the_samples_are_really_counted():
    frame = run("short_last_batch", seconds=None, epochs=3, out="run")
    assert (frame.steps[0], len(benchbed.load_epochs("run"))) == (12, 3)
    assert frame.samples_per_s[0] * frame.train_s[0] == pytest.approx(3 * 33)
    assert run("allocates", seconds=None, epochs=1).status[0] == "unsupported"
    assert run("slow_loader").batch_size[0] == 4


def test_honest_seeds_are_never_refused():
    frame = run("honest", batch_size=8, seed=range(20), seconds=0.005, stats=False)
    assert set(frame.status) == {"ok"}


@pytest.mark.parametrize(
    ("fault", "status", "verification", "note"),
    [
        ("none", "ok", "twin", ""),
        ("unpaired", "wrong-result", None, "another result on the CPU"),
        ("unseeded", "ok", "invariants", "Seed every random generator"),
        ("needs a gpu", "ok", "invariants", "no such operator"),
    ],
)
def test_the_twin(fault, status, verification, note, monkeypatch):
    def on_other_side(baseline, version, **options):
        case = replace(version.case, own_axes=(("fault", fault), ("side", "twin")))
        return follow(baseline, version._replace(case=case), **options)

    follow = twins.Baseline.follow
    monkeypatch.setattr(twins, "needs_twin", lambda case: True)
    monkeypatch.setattr(twins.Baseline, "follow", on_other_side)
    run("differs_from_its_twin", fault=fault, out="run")
    [row] = json.loads(cli("show", "run", format="json").stdout)
    assert (row["status"], row["verification"]) == (status, verification)
    assert note in (row["reason"] or row["verification_note"] or "")


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        ("x = 1\nimport absent_module", [], "bench.py:2: ModuleNotFoundError"),
        ("x = 1\ndef f(:", [], "bench.py:2: SyntaxError"),
        ("x = 1", [], "has no subject"),
        (
            "@benchbed.subject(width=1)\ndef f(width): pass",
            ["--set=widht=2"],
            "Did you mean 'width'",
        ),
        (
            "@benchbed.subject(width=1)\ndef f(width): pass",
            ["--set=width=wide"],
            "cannot be 'wide'",
        ),
        ("@benchbed.subject(steps=1)\ndef f(steps): pass", [], "rename the axis"),
        ("@benchbed.subject\ndef f(width): pass", [], "needs a value for width"),
        ("@benchbed.subject\ndef f(): pass", ["--batch-size=1,2"], "no parameter batch_size"),
        ("@benchbed.subject\ndef f(): pass", ["--hidden=8"], "unknown axis"),
    ],
)
def test_a_mistake_in_the_file_gets_one_message(text, arguments, words):
    Path("bench.py").write_text(f"import benchbed; {text}".replace("; @", "\n@"))
    done = cli("run", "bench.py", "--backend=numpy", *arguments)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert words in done.stderr


def test_the_driver_never_imports_the_file_and_a_changed_one_does_not_resume():
    text = "import os, planted_subjects\nos.environ['SEEN'] = '1'\nf = planted_subjects.allocates\n"
    Path("bench.py").write_text(text)
    assert benchbed.run("bench.py", out="run", **QUICK).status[0] == "ok"
    assert "bench" not in sys.modules
    Path("bench.py").write_text(text + "# edited")
    with pytest.raises(BenchbedError, match=r"the code of benchbed or of bench\.py"):
        benchbed.run(out="run", resume=True)


def test_a_function_stays_callable_and_is_sent_without_being_stored():
    rate = 0.02

    @benchbed.subject(backend="numpy", width=[1, 2])
    def local(width):
        return planted_subjects.regression(rate=rate * width)

    assert isinstance(local(1), benchbed.Step)
    assert list(benchbed.run(local, width=3, out="run", **QUICK).width) == [3]
    assert json.loads(Path("run/run.json").read_text())["sweep"]["function"] is None
    with pytest.raises(BenchbedError, match=r"give it to benchbed\.run again"):
        benchbed.run(out="run", resume=True)


def test_verify_and_profile_take_a_subject():
    assert list(benchbed.verify(planted_subjects.short_last_batch).verification) == ["invariants"]
    assert benchbed.verify(planted_subjects.never_steps).status[0] == "wrong-result"
    assert benchbed.profile(planted_subjects.allocates).name.str.contains("step").any()


def test_an_allocation_and_a_leak_are_traced_to_their_lines():
    top = benchbed.profile(planted_subjects.allocates, memory=True).iloc[0]
    assert (Path(top.file).name, top.line) == (FILE.name, line_of("a MiB a step"))
    assert top.bytes_per_step == pytest.approx(2**20, rel=0.02)
    assert top.held_bytes_per_step < 1000
    done = cli("profile", f"{FILE}:leaks", "--memory", out="flames.html")
    assert f"{FILE.name}:{line_of('a leak')}" in done.stdout.partition("Still held")[2]
    assert "flame" in Path("flames.html").read_text()


def test_a_rare_pause_shows_in_p99_and_not_in_p50():
    frame = run("predicts", pause=0.005, seconds=0.3)
    assert frame.task[0] == "infer"
    assert frame.latency_p50_s[0] < 0.001 < 0.005 <= frame.latency_p99_s[0]


@needs("torch")
def test_a_convnet_with_a_loader_leaves_no_process_behind(monkeypatch):
    monkeypatch.setenv("BENCHBED_TEST_MARK", mark := uuid.uuid4().hex)
    frame = benchbed.run(ROOT / "benchmarks/subjects/torch_convnet.py", width=4, **QUICK)
    assert list(frame.status) == ["ok", "ok"]
    assert (frame.peak_share > 0).all()
    assert eventually(lambda: not marked_processes(mark), 5)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("keras_model", marks=needs("keras", "jax", "torch")),
        pytest.param("tensorflow_model", marks=needs("tensorflow")),
        pytest.param("jax_model", marks=needs("jax")),
        "numpy_model",
    ],
)
def test_each_frameworks_example(name, monkeypatch):
    if name == "keras_model":  # no other test would use its servers, which hold several frameworks
        monkeypatch.setattr(servers, "ServerPool", ServerPool)
    frame = benchbed.run(
        ROOT / f"benchmarks/subjects/{name}.py", batch_size=64, stats=False, **QUICK
    )
    assert list(frame.status) == ["ok"] * (2 if name == "keras_model" else 1)
    assert not {"recompiles", "unmoved"} & set(frame.findings.sum())


@needs("torch")
def test_torch_weights_on_another_device_or_without_a_step_are_named():
    Path("bench.py").write_text("""
import benchbed, torch

@benchbed.subject(backend="torch", place=["cpu", "meta"])
def train(place):
    layers = {"used": torch.nn.Linear(2, 1), "left": torch.nn.Linear(2, 1, device=place)}
    model = torch.nn.ModuleDict(layers)

    def step():
        loss = model["used"](torch.ones(2)).sum()
        loss.backward()
        return loss

    return benchbed.Step(step, model)
""")
    frame = benchbed.run("bench.py", **QUICK)
    assert list(frame.status) == ["wrong-result", "wrong-device"]
    assert "left.weight is on meta, not cpu" in frame.reason[1]


@needs("torch")
def test_the_smallest_change_of_a_large_tensor_is_seen():
    Path("bench.py").write_text("""
import benchbed, torch

@benchbed.subject(backend="torch", change=["first", "last", "swap", "none", "nan", "-inf"])
def train(change):
    weight = torch.nn.Parameter(torch.ones(600, 500))
    numbers = weight.detach().view(-1)

    def step():
        if change in ("first", "last", "swap"):
            numbers.view(torch.int32)[-1 if change == "last" else 0] += 1
        if change == "swap":  # which leaves the sum of all the bits as it was
            numbers.view(torch.int32)[5000] -= 1
        if change in ("nan", "-inf"):
            numbers[7] = float(change)
        return torch.ones(())

    return benchbed.Step(step, [weight])
""")
    frame = benchbed.run("bench.py", stats=False, **QUICK)
    assert list(frame.status) == ["ok"] * 3 + ["wrong-result", "diverged", "diverged"]


@needs("jax")
def test_a_shape_that_recompiles_is_named():
    Path("bench.py").write_text("""
import itertools, benchbed, jax, numpy as np

@benchbed.subject(backend="jax")
def train():
    state, lengths = {"w": jax.numpy.ones(1)}, itertools.count(1)
    update = jax.jit(lambda w, x: (w - 0.01 * x.mean(), w[0]))

    def step():
        state["w"], loss = update(state["w"], np.ones(next(lengths)))
        return loss

    return benchbed.Step(step, lambda: state)
""")
    assert "recompiles" in benchbed.run("bench.py", stats=False, **QUICK).findings[0]
