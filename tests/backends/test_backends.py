import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import BACKENDS, ROOT, cli, measure, measure_on_each_route, needs

import benchbed
from benchbed.testing import check_backend


@pytest.mark.parametrize("backend", BACKENDS)
def test_conformance(backend):
    statuses = check_backend(backend, device="cpu")
    for case in ("dense batch 48", "sparse batch 48 density=0.2", "masked batch 48 density=0.2"):
        assert statuses[f"{backend} cpu {case} hidden=24x12"] == "ok"
    assert list(statuses.values()).count("unsupported") <= 4


def test_conformance_fails_a_faulty_adapter():
    with pytest.raises(AssertionError, match="wrong-result"):
        check_backend("planted:HalfTheRows")


@needs("torch", "tensorflow", "jax")
def test_three_epochs_pass_95_percent_and_the_backends_agree():
    records = measure(hidden="300x100", epochs=3, stats=False)
    accuracies = [record.rounds[0].epochs[-1].accuracy for record in records]
    assert len(accuracies) == 4
    assert min(accuracies) > 0.95
    assert max(accuracies) - min(accuracies) < 0.005


def test_the_checks_do_not_hold_back_what_a_large_batch_learns():
    [record] = measure(backend="numpy", hidden="300x100", batch_size=2048, epochs=1, stats=False)
    # What release afeeb06 gives. After the checks' own batches, it would be 0.80.
    assert record.rounds[0].epochs[0].accuracy == pytest.approx(0.8474, abs=0.002)


@pytest.mark.parametrize(
    ("fault", "stage"), [("NineTenthsOfTheRows", "opening"), ("StopsWorking", "closing")]
)
def test_training_by_epochs_is_checked_before_and_after(fault, stage):
    [record] = measure(backend=f"planted:{fault}", batch_size=1000, epochs=1, stats=False)
    assert record.status == "wrong-result"
    assert f"{stage} check" in record.reason


def test_the_process_that_trains_the_epochs_shows_its_own_device(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED_MARK", str(tmp_path / "started"))
    [record] = measure(backend="planted:WrongDeviceTheSecondTime", epochs=1, stats=False)
    assert (record.status, record.rounds[0].block_steps) == ("wrong-device", [])


@needs("torch", "tensorflow", "jax")
def test_compiled_sparse_weights_train():
    records = measure(
        backend="torch,tensorflow,jax", weights="sparse", mode="compiled", stats=False
    )
    assert [record.reason for record in records] == [None] * 3


def test_flat_and_separate_parameters_give_the_same_result():
    options = {"chains": 3, "precision": "float64", "params": "flat,separate", "batch_size": 1000}
    flat, separate = measure(backend="numpy", epochs=1, stats=False, **options)
    assert (flat.evidence.tensors, separate.evidence.tensors) == (1, 18)
    assert flat.rounds[0].epochs[0].loss == pytest.approx(
        separate.rounds[0].epochs[0].loss, rel=1e-9
    )


def test_prune_and_retrain():
    shared = {"backend": "numpy", "hidden": "64", "batch_size": 250, "epochs": 1}
    shared |= {"save_weights": True, "stats": False}
    dense = benchbed.run(**shared, weights="dense", learning_rate=3e-3, out="dense")
    pruned = benchbed.run(**shared, weights="sparse", pattern="magnitude,random", init="dense")
    assert min(dense.accuracy[0], pruned.accuracy[0]) > 0.9 > pruned.accuracy[1]
    before, after = (
        np.load(f"{run.attrs['path']}/weights/{run.id[0]}.npz")["chain0.layer0.weight"]
        for run in (dense, pruned)
    )
    assert np.count_nonzero(after) == round(0.1 * 64 * 784)
    assert abs(before[after != 0]).min() >= abs(before[after == 0]).max()
    with pytest.raises(benchbed.BenchbedError, match="does not fit hidden 65"):
        benchbed.run(**shared | {"hidden": "65"}, init="dense")


@needs("tensorflow")
def test_tensorflow_places_work_on_the_logical_device_asked_for():
    script = """
import numpy as np, tensorflow as tf
from benchbed import backends
from benchbed.spec import Case, Dataset
from benchbed.data.workloads import Shape
from benchbed.subjects.mlp.models import build_model

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
data = Dataset(np.ones((8, 6), np.float32), np.zeros(8, np.int32))
sparse = {"weights": "sparse", "density": 0.5, "layout": "csr"}
for axes in ({}, {"mode": "eager"}, {"feed": "stream"}, sparse, {"device": "cpu:2"}):
    case = Case(**{"backend": "", "device": "cpu:1", "hidden": "4", "batch_size": 4} | axes)
    try:
        trainer = backends.get("tensorflow").start(case, build_model(case, Shape(8, 6, 2)), data)
        trainer.train(np.zeros((2, 4), np.int32))
        print(trainer.evidence().device, trainer.state().step)
    except Exception:
        print("refused")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["cpu:1 2"] * 4 + ["refused"], done.stderr


@needs("keras", "jax")
def test_the_documented_keras_adapter_conforms(monkeypatch, keras_preloaded):
    example = ROOT / "docs/examples/keras_adapter.py"
    assert len(example.read_text().splitlines()) < 100
    monkeypatch.syspath_prepend(example.parent)
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("PLANTED_BACKEND", "jax")  # so that its survey finds Keras imported too
    assert list(check_backend("keras_adapter:KerasBackend").values()).count("ok") >= 2


def test_a_plug_in_is_found_by_its_entry_point(tiny, tmp_path):
    info = tmp_path / "site/demo-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: demo\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[benchbed.backends]\ndemo = planted:Honest\n")
    env = os.environ | {"PYTHONPATH": f"{info.parent}{os.pathsep}{os.environ['PYTHONPATH']}"}
    done = cli("run", env=env, **tiny | {"backend": "demo"})
    assert done.returncode == 0
    assert "demo" in done.stdout


@needs("tensorflow")
def test_every_tensorflow_operator_outside_xla_has_a_gpu_kernel():
    done = subprocess.run(
        [sys.executable, ROOT / "tests/tensorflow_kernels.py"], capture_output=True, text=True
    )
    # The second line is of a planted operator, and shows that the check can fail.
    assert done.stdout.splitlines() == ["[]", "['SparseSoftmaxCrossEntropyWithLogits']"], (
        done.stderr
    )


@needs("torch")
def test_torch_keeps_its_choice_of_products_and_names_it(tiny):
    options = tiny | {"backend": "torch", "hidden": "8x8", "weights": "dense,masked"}
    for route, records in measure_on_each_route(**options).items():
        assert [record.reason for record in records] == [None] * 2
        named = ["oneDNN products in 3 of 3" in record.evidence.technique for record in records]
        assert named == [route == "rival"] * 2
