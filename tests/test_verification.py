"""Every check, with the fault that it is for."""

import pytest
from helpers import measure

import benchbed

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
    ("KerasEpsilon", {"hidden": "300x100"}, "wrong-result", "median update"),
    ("KerasEpsilon", {"hidden": "300x100", "batch_size": 2048}, "wrong-result", "median update"),
    ("Tf32", {}, "wrong-result", "logits"),
    ("Tf32InTrainingOnly", {"hidden": "300x100"}, "wrong-result", "median update"),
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
]


@pytest.mark.parametrize(("fault", "axes", "status", "reason"), REFUSALS)
def test_a_planted_fault_is_refused(fault, axes, status, reason):
    [record] = measure(backend=f"planted:{fault}", stats=False, **axes)
    assert record.status == status, record.reason
    assert reason in record.reason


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
