"""Flags, sweep files and keyword arguments."""

from pathlib import Path

import msgspec
import numpy as np
import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

import benchbed
from benchbed import BenchbedError
from benchbed.data.prepared import prepare_mnist
from benchbed.spec import Case
from benchbed.spec.case import AXES
from benchbed.spec.sweep import SETTINGS, Sweep
from benchbed.spec.text import parse_bytes
from benchbed.subjects.kind import Inputs
from benchbed.supervisor import servers
from benchbed.sweep.options import read_sweep
from benchbed.sweep.plan import expand

CLEAN = 'backend = ["numpy"]\nbatch_size = [100, 512]\nhidden = "300x100"\nseconds = 0.5\n'


def plan(file=None, **options):
    devices = lambda labels: dict.fromkeys(labels, ("cpu",))  # noqa: E731
    return expand(read_sweep(file, options), Inputs(prepare_mnist()), devices)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_sise": 1}, "Did you mean 'batch_size'"),
        ({"backend": "torhc"}, "Did you mean 'torch'"),
        ({"weights": "sprase"}, "Did you mean 'sparse'"),
        ({"device": "tpu"}, "unknown device"),
        ({"batch_size": 0}, "batch_size cannot be 0"),
        ({"batch_size": "1.5"}, "batch_size cannot be"),
        ({"batch_size": 60_001}, "larger than the data's 60,000"),
        ({"batch_size": []}, "no values"),
        ({"density": 1.5}, "density cannot be 1.5"),
        ({"learning_rate": "nan"}, "learning_rate cannot be"),
        ({"hidden": "300x"}, "write widths like"),
        ({"hidden": [300, 100]}, "ambiguous"),
        ({"hidden": "100000x100000"}, "the limit is"),
        ({"seed": range(400), "batch_size": range(1, 400)}, "the limit is 100,000"),
        ({"seconds": 1, "epochs": 1}, "not both"),
        ({"memory_limit": "lots"}, "not a size"),
        ({"backends": ["torch"]}, "use backend"),
        ({"backends": {"a": {"pyhton": "x"}}}, "Did you mean 'python'"),
        ({"data": "absent.csv"}, "cannot read absent.csv"),
        ({"init": "absent.npz"}, "no such file"),
        ({"data": "x.csv", "workload": "soak"}, "make their own"),
    ],
)
def test_bad_input_is_refused_before_any_worker_starts(options, words, monkeypatch):
    monkeypatch.setattr(servers.Servers, "_server", lambda *_: pytest.fail("a worker was started"))
    with pytest.raises(BenchbedError, match=words):
        benchbed.run(**options)
    assert not Path("results").exists()


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        ("# café\n\n" + CLEAN).encode("cp1252"),
        b'Backend = "NumPy"\nBatch-Size = "100, 512"\nHIDDEN = "300 X 100"\nseconds = ".5"',
    ],
)
def test_a_sweep_file_reads_the_same_however_it_was_saved(content):
    Path("clean.toml").write_text(CLEAN)
    Path("other.toml").write_bytes(content)
    assert read_sweep("other.toml", {}) == read_sweep("clean.toml", {})


def test_flags_override_the_file_and_paths_are_relative_to_it():
    Path("sub").mkdir()
    Path("sub/sweep.toml").write_text(CLEAN + 'data = "d.csv"')
    sweep = read_sweep("sub/sweep.toml", {"batch_size": np.array([7, 7]), "epochs": "2"})
    assert (sweep.axes["batch_size"], sweep.epochs, sweep.seconds) == ([7], 2, None)
    assert sweep.data == "sub/d.csv"


def test_the_default_sweep():
    assert [(c.batch_size, c.weights) for c in plan(backend="numpy")] == [
        (size, weights) for weights in ("dense", "sparse") for size in (100, 512, 1024, 2048)
    ]


def test_an_axis_that_does_not_apply_does_not_multiply():
    cases = plan(
        backend="numpy",
        batch_size=9,
        weights="dense,masked,sparse",
        density="0.1,0.2",
        layout="csr,coo",
    )
    assert [case.weights for case in cases] == ["dense"] + ["masked"] * 2 + ["sparse"] * 4


def test_cuda_means_gpu():
    assert read_sweep(None, {"device": "cuda,GPU:0,cuda:1"}).axes["device"] == ["gpu", "gpu:1"]


@pytest.mark.parametrize("file", sorted((ROOT / "benchmarks").glob("*.toml")), ids=lambda p: p.name)
def test_the_shipped_sweeps_expand_and_say_what_they_ask(file):
    assert file.read_text().startswith("# ")
    assert plan(file)


@given(
    st.sampled_from([*AXES, *SETTINGS]),
    st.text() | st.floats() | st.integers() | st.lists(st.booleans()),
)
def test_any_value_is_taken_or_refused_clearly(key, value):
    try:
        sweep = read_sweep(None, {key: value})
    except BenchbedError as error:
        assert key in str(error).replace("-", "_")
        return
    # What was taken must lie within the bounds and types that a stored run is read with.
    assert msgspec.json.decode(msgspec.json.encode(sweep), type=Sweep) == sweep
    if key in AXES:
        assert sweep.axes[key]
        for taken in sweep.axes[key]:
            assert getattr(msgspec.convert({"backend": "", key: taken}, Case), key) == taken


def test_sizes():
    sizes = {"2GiB": 2**31, "1.5 kB": 1500, "3m": 3 * 2**20, "12": 12}
    assert {text: parse_bytes(text) for text in sizes} == sizes


def test_case_ids_are_stable_across_releases():
    assert Case(backend="torch", batch_size=512).id == "18c043c7ec434881"
