"""verify, profile and doctor."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import BACKENDS, cli

import benchbed
from benchbed.analysis.traces import summarize_trace
from benchbed.backends.traces import Span, write_trace
from benchbed.subjects.mlp.scoring import score

PARITY = {
    "workload": "shuffle-parity",
    "device": "cpu",
    "hidden": "16x8",
    "batch_size": 200,
    "precision": "float32",
    "feed": "resident",
    "learning_rate": 0.01,
}


def verify(fault):
    return benchbed.verify(backend=f"planted:{fault}", **PARITY).iloc[0]


def test_an_honest_run_verifies_on_each_precision_and_feed():
    done = cli("verify", backend="numpy", workload="shuffle-parity", hidden=16, learning_rate=0.02)
    assert done.returncode == 0
    assert done.stdout.count(" ok") == 4
    for word in ("accuracy", "precision", "recall", "F1", "Confusion matrix"):
        assert word in done.stdout


@pytest.mark.parametrize(
    ("fault", "findings"),
    [
        ("Honest", []),
        ("UnpairsLabels", ["labels-unpaired"]),
        ("UnpairsInputs", ["inputs-changed"]),
        ("ZeroesLabels", ["labels-zeroed", "collapsed"]),
        ("ZeroesInputs", ["inputs-zeroed"]),
    ],
)
def test_a_broken_shuffle_is_named(fault, findings):
    row = verify(fault)
    assert row.findings == findings
    assert (row.status == "ok") == (row.accuracy > 0.8) == (not findings)


def test_the_first_step_and_layer_that_leave_the_reference_are_named():
    row = verify("FreezesAtStep7")
    assert (row.status, row.left_at_step, row.left_at_layer) == ("wrong-result", 7, "chain0.layer1")


def test_the_first_tensor_that_is_not_finite_is_named():
    row = verify("OverflowsAtStep5")
    assert (row.status, row.first_non_finite) == ("diverged", "the activations of chain0.layer1")
    assert "step 5" in row.reason


def test_without_optional_methods_the_diagnostics_say_why():
    assert "no inspect()" in verify("Minimal").notes[0]
    with pytest.raises(benchbed.BenchbedError, match=r"no profile\(\)"):
        benchbed.profile(backend="planted:Minimal")


def test_a_timed_run_that_predicts_one_class_is_collapsed(tiny):
    np.savez("blank.npz", X=np.zeros((120, 4)), y=np.arange(120) % 3)
    frame = benchbed.run(**tiny | {"data": "blank.npz", "seconds": None, "epochs": 1})
    assert "collapsed" in frame.findings[0]


def test_scores():
    found = score(np.eye(2)[[0, 0, 0, 1]], np.array([0, 0, 1, 1]))
    assert found.confusion == [[2, 0], [1, 1]]
    assert (found.accuracy, found.mean_recall) == (0.75, 0.75)
    assert (found.mean_precision, found.f1) == pytest.approx((5 / 6, (4 / 5 + 2 / 3) / 2))


@pytest.mark.parametrize("backend", BACKENDS)
def test_profile_finds_the_matrix_products(backend):
    frame = benchbed.profile(backend=backend, device="cpu", batch_size=256)
    products = "mm|dot|matmul|ynn|product|gradient|mkldnn::_linear_pointwise"
    assert frame.name[:4].str.contains(products, case=False).any()
    assert frame.share.sum() == pytest.approx(1)
    assert frame.attrs["gpu_busy_share"] is None
    assert json.loads(Path(frame.attrs["trace"]).read_text())["traceEvents"]


def test_a_gpu_trace_gives_kernels_copies_and_the_busy_share():
    spans = [
        ("a", "kernel", "1", 0, 30),
        ("b", "kernel", "2", 20, 20),
        ("c", "gpu_memcpy", "1", 90, 10),
        ("on the host", "cpu_op", "3", 0, 500),
    ]
    write_trace(Path("trace.json"), [Span(*span) for span in spans])
    rows, totals = summarize_trace(Path("trace.json"), steps=2)
    assert [row["name"] for row in rows] == ["a", "b", "c", "on the host"]
    assert totals == pytest.approx(
        {"kernels_per_step": 1, "copies_per_step": 0.5, "gpu_busy_share": 0.5}
    )


def test_doctor_tries_each_device_that_a_backend_claims():
    Path("sweep.toml").write_text(
        '[backends.numpy]\n[backends.liar]\nadapter = "planted:WrongDevice"'
    )
    output = cli("doctor", "sweep.toml").stdout
    assert "cpu: computes there" in output
    assert "gpu: wrong-device" in output
    assert "Noise" in output
