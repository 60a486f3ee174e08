"""Every check, with the fault that it is for."""

import numpy as np
import pytest
from helpers import BACKENDS, measure, measure_on_each_route, measure_steps, needs

import benchbed

BFLOAT16 = {"precision": "bfloat16", "batch_size": "100,1000", "stats": False}
REFUSALS = [
    ("NoWork", {}, "wrong-result", "opening check"),
    ("StopsWorking", {}, "wrong-result", "closing check"),
    ("HalfTheSteps", {}, "wrong-result", "opening check"),
    ("HalfOfLongBlocks", {}, "wrong-result", "the optimiser counts"),
    ("TooFewLosses", {}, "wrong-result", "wait() gave 2 losses"),
    ("HalfTheRows", {}, "wrong-result", "opening check"),
    ("Frozen", {}, "wrong-result", "chain0.layer1.weight"),
    ("Frozen", {"optimizer": "sgd"}, "wrong-result", "chain0.layer1.weight"),
    ("FrozenBias", {}, "wrong-result", "chain0.layer2.bias"),
    ("KerasEpsilon", {"hidden": "300x100"}, "wrong-result", "update of"),
    ("KerasEpsilon", {"hidden": "300x100", "batch_size": 2048}, "wrong-result", "update of"),
    ("Tf32", {}, "wrong-result", "logits"),
    ("Tf32InTrainingOnly", {"hidden": "300x100"}, "wrong-result", "gradient of"),
    ("Nan", {}, "diverged", "the loss is nan"),
    ("WrongDevice", {"device": "gpu"}, "wrong-device", "on cpu, not gpu"),
    ("EarlyWait", {}, "wrong-result", "wait() returned before"),
    ("MaskedAsSparse", {"weights": "sparse"}, "wrong-result", "masked, not sparse"),
    ("MaskedClaimingCsr", {"weights": "sparse"}, "wrong-result", "sparse weights need"),
    ("AlwaysFloat32", {"precision": "float64"}, "wrong-result", "float32, not float64"),
    ("AlwaysFloat32", {"precision": "bfloat16"}, "wrong-result", "not made in bfloat16"),
    ("NeverFlat", {"params": "flat"}, "wrong-result", "not flat"),
    ("LeavesThePattern", {"weights": "masked"}, "wrong-result", "outside its pattern"),
    ("ChangesThePattern", {"weights": "sparse"}, "wrong-result", "pattern of chain0.layer0"),
    ("UnpairsLabels", {}, "wrong-result", "opening check"),
    ("WrapsRowsInPlace", {}, "wrong-result", "opening check"),
    ("ScalesDataInPlace", {"workload": "shuffle-parity"}, "wrong-result", "changed the data"),
    ("ShortBuffer", {"optimizer": "sgd", "hidden": "none"}, "wrong-result", "last loss"),
    ("ShortBuffer", {"optimizer": "sgd", "learning_rate": 0.05}, "wrong-result", "last loss"),
    ("SkipsUpdatesInLongBlocks", {"optimizer": "sgd"}, "wrong-result", "sum of updates"),
    ("TrainsOneLayerOnceABlock", {}, "wrong-result", "block's update of chain0.layer0.weight"),
    ("IgnoresThreads", {"threads": 1}, "wrong-result", "pool was set to 3"),
    ("StaleOutputs", {"task": "infer"}, "wrong-result", "logits"),
    ("RarelyWrongOutputs", {"task": "infer"}, "wrong-result", "logits"),
]


@pytest.mark.parametrize(("fault", "axes", "status", "reason"), REFUSALS)
def test_a_planted_fault_is_refused(fault, axes, status, reason):
    [record] = measure_steps(backend=f"planted:{fault}", stats=False, **axes)
    assert record.status == status, record.reason
    assert reason in record.reason


@needs("torch")
def test_bfloat16_hides_no_halved_gradient_in_a_deep_network(monkeypatch):
    monkeypatch.setenv("PLANTED_BACKEND", "torch")
    options = {"hidden": "64x64x64x64x64", "precision": "bfloat16", "batch_size": 30}
    honest, halved = measure_steps(
        3, backend="planted:Honest,planted:HalvesAGradient", stats=False, **options
    )
    assert honest.reason is None
    assert "scale of the gradient of chain0.layer1.weight" in halved.reason


@needs("torch")
def test_bfloat16_hides_no_missing_rows(monkeypatch):
    monkeypatch.setenv("PLANTED_BACKEND", "torch")
    records = measure(backend="planted:Honest,planted:NineTenthsOfTheRows", **BFLOAT16)
    assert [record.status for record in records] == ["ok"] * 2 + ["wrong-result"] * 2


@needs("torch")
def test_bfloat16_hides_no_float32_steps(monkeypatch):
    monkeypatch.setenv("PLANTED_BACKEND", "torch")
    by_route = measure_on_each_route(backend="planted:Bfloat16InPredictOnly", **BFLOAT16)
    for record in by_route["rival"] + by_route["usual"]:
        assert record.status == "wrong-result", record.reason
        assert "not taken in bfloat16" in record.reason


def test_deep_networks_are_not_refused():
    deep = {"backend": "numpy", "learning_rate": 1e-3, "stats": False}
    records = measure(hidden="x".join(["256"] * 8), batch_size=512, seed=4, **deep)
    records += measure(hidden="x".join(["32"] * 50), seed=range(6), **deep)
    assert [record.reason for record in records] == [None] * 7


@needs("torch")
def test_a_very_deep_network_in_bfloat16_is_not_refused_for_the_scale_of_a_gradient():
    deep = {"backend": "torch", "hidden": "x".join(["32"] * 50), "precision": "bfloat16"}
    deep |= {"weights": "masked", "pattern": "blocks", "block_size": 8, "density": 0.5}
    records = measure_steps(3, batch_size=20, seed=range(4), stats=False, **deep)
    assert [record.reason for record in records] == [None] * 4


@needs("torch")
def test_bfloat16_on_an_unscaled_table_is_not_refused():
    rows = np.random.default_rng(0).normal([45, 40_000, 2000], [15, 15_000, 15], (600, 3))
    np.savez("table.npz", X=rows, y=rows[:, 0] > 45)
    options = {"precision": "bfloat16", "data": "table.npz", "optimizer": "adam,sgd"}
    records = measure(backend="torch", seed="0,1,2", learning_rate=1e-6, stats=False, **options)
    assert [record.reason for record in records] == [None] * 6


@needs("jax")
def test_a_bias_gradient_that_xla_sums_in_bfloat16_is_not_refused():
    # Logits this large leave no doubt in any row, so the sum's rounding is the only error.
    rows = np.random.default_rng(0).normal(40_000, 100, (600, 2))
    np.savez("table.npz", X=rows, y=np.arange(600) % 10)
    options = {"precision": "bfloat16", "data": "table.npz", "hidden": "none", "stats": False}
    records = measure(backend="jax", batch_size="31,500", learning_rate=1e-9, **options)
    assert [record.reason for record in records] == [None] * 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_inference_is_verified_and_has_latencies(backend):
    options = {"task": "infer", "device": "cpu", "hidden": "16", "batch_size": 1, "stats": False}
    frame = benchbed.run(backend=backend, seconds=0.1, rounds=1, **options)
    assert set(zip(frame.status, frame.verification, strict=True)) == {("ok", "reference")}
    assert (frame.latency_p50_s > 0).all()
    assert frame.optimizer.isna().all()


def test_the_wrapper_itself_passes_on_every_seed():
    records = measure(backend="planted:Honest", weights="dense,sparse", seed="0,1,2", stats=False)
    assert [record.reason for record in records] == [None] * 6
    assert {"opening logits", "closing logits"} <= {c.name for c in records[0].rounds[0].checks}


def test_a_network_that_has_memorised_its_rows_is_not_refused(tiny):
    options = {"data": tiny["data"], "batch_size": 50, "learning_rate": 0.02, "seed": "0,1,2"}
    for record in measure(backend="numpy", seconds=0.7, **options):
        assert record.status == "ok", record.reason


def test_a_refused_case_has_no_throughput(tiny):
    frame = benchbed.run(**tiny | {"backend": "planted:StopsWorking"})
    assert frame.status[0] == "wrong-result"
    assert frame[["samples_per_s", "step_s", "train_s"]].isna().all(axis=None)
    assert benchbed.load_samples(frame.attrs["path"]).samples_per_s.isna().all()


def test_workers_flush_denormals_and_take_the_threads_asked_for():
    [record] = measure(backend="planted:Flushes", threads=1)
    assert record.evidence.technique == "True ('1', '1') {1}"
