"""On a real GPU: python -m pytest -m gpu"""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, cli, measure, needs

import benchbed
from benchbed.spec.levers import lever
from benchbed.testing import check_backend

pytestmark = pytest.mark.gpu
on_each = pytest.mark.parametrize(
    "backend", [pytest.param(n, marks=needs(n)) for n in ("torch", "jax")]
)


@needs("cupy")
def test_native_conformance_and_odd_shapes():
    assert list(check_backend("native").values()).count("ok") >= 5
    shapes = {"hidden": "37x5x13,700x650", "batch_size": "1,7,133,515", "stats": False}
    records = measure(backend="native", device="gpu", weights="dense,masked,sparse", **shapes)
    assert [record.reason for record in records] == [None] * 24
    assert {record.evidence.technique[:10] for record in records} == {"one launch", "CUDA graph"}


@pytest.mark.parametrize("backend", [pytest.param("native", marks=needs("cupy")), "torch", "jax"])
def test_inference(backend):
    frame = benchbed.run(
        backend=backend,
        device="gpu",
        task="infer",
        hidden="32",
        batch_size="1,64",
        rounds=1,
        seconds=1.5,  # p99 needs 500 calls, which take long while other tests share the card
    )
    assert set(frame.status) == {"ok"}
    assert (frame.latency_p99_s > frame.latency_p50_s).all()


@pytest.mark.parametrize("name", ["torch_convnet", "jax_model"])
def test_an_honest_subject_reaches_its_twin(name):
    frame = benchbed.run(
        ROOT / f"benchmarks/subjects/{name}.py", device="gpu", batch_size=128, rounds=1
    )
    assert set(frame.verification) == {"twin"}, [*frame.reason, *frame.verification_note]
    assert "host-sync" not in frame.findings.sum()


def run_faulty(subject, faults):
    options = {"device": "gpu", "rounds": 1, "seconds": 0.05, "fault": faults}
    return benchbed.run(f"{ROOT}/tests/planted_gpu_subjects.py:{subject}", **options)


@pytest.mark.parametrize("subject", ["convnet", "jax_model"])
def test_labels_that_go_wrong_on_the_device_alone_are_refused(subject):
    frame = run_faulty(subject, ["none", "unpaired", "zeroed"])
    assert list(frame.status) == ["ok", "wrong-result", "wrong-result"], list(frame.reason)


@needs("torch")
def test_what_torch_users_get_wrong_or_may_do(capsys):
    frame = run_faulty(
        "convnet", ["left on the cpu", "item", "autocast", "data on the device", "own generator"]
    )
    assert list(frame.status) == ["wrong-device"] + ["ok"] * 4, list(frame.reason)
    assert ["host-sync" in findings for findings in frame.findings] == [False, True, *[False] * 3]
    assert "planted_gpu_subjects.py:" in capsys.readouterr().out
    assert list(frame.verification[1:4]) == ["twin"] * 3, list(frame.verification_note)


@needs("torch")
def test_tf32_is_close_and_other_changes_on_a_gpu_are_the_same_training():
    options = {"device": "gpu", "fault": ["none", "item", "tf32", "autocast", "zeroed"]}
    frame = benchbed.verify(
        f"{ROOT}/tests/planted_gpu_subjects.py:convnet", baseline={"fault": "none"}, **options
    )
    assert list(frame.training[1:]) == ["same", "close", "close", "different"], list(
        frame.training_note
    )


@needs("torch")
def test_a_script_has_a_twin():
    Path("train.py").write_text("""
import sys, torch

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(), torch.nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.to(device).parameters())
while True:
    inputs = torch.randn(16, 8, device=device)
    targets = inputs[:, 1:2] if sys.argv[1] == device else inputs[:, :1]
    optimizer.zero_grad()
    (model(inputs) - targets).square().mean().backward()
    optimizer.step()
""")
    frame = benchbed.verify(benchbed.script("python train.py {fault}"), fault=["none", "cuda"])
    assert list(frame.status) == ["ok", "wrong-result"], list(frame.notes)
    assert frame.verification[0] == "twin"


@needs("torch")
@pytest.mark.parametrize(
    "variant",
    [
        *({"pattern": "blocks", "precision": one} for one in ("float32", "tf32", "bfloat16")),
        *({"pattern": "magnitude-blocks", "block_size": one} for one in (16, 32, 128)),
        {"pattern": "blocks", "task": "infer"},
    ],
    ids=lambda variant: "-".join(map(str, variant.values())),
)
def test_the_kernels_for_blocks_are_right_on_ragged_shapes(variant):
    options = {"backend": "torch", "device": "gpu", "weights": "sparse", "stats": False}
    records = measure(hidden="200x70", batch_size="37,600", density=0.3, **options, **variant)
    assert [record.reason for record in records] == [None] * 2
    if "task" not in variant:
        assert all("Triton" in record.evidence.technique for record in records)


@on_each
def test_blocks_are_right_in_each_precision(backend):
    options = {"hidden": "256x128", "batch_size": 64, "weights": "sparse", "pattern": "blocks"}
    options |= {"density": 0.3, "precision": "float32,bfloat16", "stats": False}
    records = measure(backend=backend, device="gpu", **options)
    assert [record.reason for record in records] == [None] * 2


@needs("torch")
def test_a_padded_output_layer_and_an_update_in_several_launches_are_right():
    options = {"hidden": "1024x1024", "batch_size": 1024, "precision": "bfloat16", "stats": False}
    records = measure(backend="torch", device="gpu", weights="dense", **options)
    assert [record.reason for record in records] == [None]


@on_each
def test_conformance(backend):
    statuses = check_backend(backend, device="gpu")
    assert list(statuses.values()).count("unsupported") <= 1


@on_each
def test_the_default_model_runs_with_device_statistics(backend):
    frame = benchbed.run(backend=backend, device="gpu", batch_size=100, seconds=2, rounds=1)
    assert list(frame.status) == ["ok", "ok"]
    assert (frame.peak_device_bytes > 60_000 * 784 * 4).all()
    assert frame.peak_device_bytes.le(frame.reserved_device_bytes).all()
    assert (frame.reserved_device_bytes < 4 * 2**30).all()  # nothing is preallocated
    assert (frame[["gpu_utilization", "device_allocs"]] > 0).all(axis=None)


@on_each
def test_a_cpu_run_passed_off_as_a_gpu_run_is_refused(backend, monkeypatch):
    monkeypatch.setenv("PLANTED_BACKEND", backend)
    assert measure(backend="planted:WrongDevice", device="gpu")[0].status == "wrong-device"


@on_each
def test_real_tf32_under_float32_is_refused(backend, monkeypatch):
    monkeypatch.setenv("PLANTED_BACKEND", backend)
    [record] = measure(backend="planted:AlwaysTf32", device="gpu", hidden="256", batch_size=256)
    assert record.status == "wrong-result"


@on_each
def test_a_leak_under_a_cap_runs_out_of_memory_with_its_growth(backend, monkeypatch):
    monkeypatch.setenv("PLANTED_BACKEND", backend)
    options = {"workload": "soak", "epochs": 50, "memory_limit": "1GiB"}
    frame = benchbed.run(backend="planted:Leaks", device="gpu", **options)
    assert frame.status[0] == "out-of-memory"
    assert frame.growth_bytes_per_step[0] == pytest.approx(2**20, rel=0.1)


@on_each
def test_shuffle_parity(backend):
    frame = benchbed.verify(ROOT / "benchmarks/shuffle-parity.toml", backend=backend, device="gpu")
    assert list(frame.status) == ["ok"] * 4
    assert frame.accuracy.min() > 0.85


@on_each
def test_profile_lists_real_kernels(backend):
    frame = benchbed.profile(backend=backend, device="gpu", hidden="24x12", batch_size=48)
    assert (frame.kind == "kernel").sum() >= 5
    assert frame.attrs["kernels_per_step"] >= 5
    assert 0 < frame.attrs["gpu_busy_share"] <= 1


@needs("torch")
def test_doctor_says_why_a_gpu_goes_unused(tmp_path):
    tables = (
        '[backends.torch]\n[backends.blind]\nadapter = "torch"\nenv = { CUDA_VISIBLE_DEVICES = "" }'
    )
    (tmp_path / "sweep.toml").write_text(tables)
    output = cli("doctor", "sweep.toml").stdout
    assert output.count("computes there") == 3
    assert output.count("the GPU goes unused") == 1


@needs("torch")
def test_a_graphs_losses_are_copied_and_tokens_are_counted_after_the_block():
    frame = run_faulty("graphed", ["none", "one bad loss"])
    assert frame.tokens_per_s[0] == pytest.approx(5 * frame.samples_per_s[0]), frame.reason[0]
    assert frame.reason[1] == "the loss is inf at step 20"


@needs("torch")
def test_a_script_runs_on_the_gpu_without_added_waits_or_is_refused():
    Path("train.py").write_text("""
import sys, torch

device = sys.argv[1] if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 1)).to(device)
class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = model
    def forward(self, input_ids, attention_mask):
        return (self.model(input_ids) - 1e3).abs().mean()
masked, optimizer = Masked(), torch.optim.SGD(model.parameters(), 1e-4)
ids, mask = torch.ones(2, 5, dtype=int, device=device), torch.ones(2, 5, device=device).tril(2)
while True:
    optimizer.zero_grad()
    masked(ids, mask).backward()
    optimizer.step()
""")
    script = benchbed.script("python train.py {where}", where=["cuda", "cpu"])
    on_gpu, on_cpu = benchbed.run(script, rounds=1, seconds=0.1).itertuples()
    assert (on_gpu.device, on_gpu.status, on_cpu.status) == ("gpu", "ok", "wrong-device")
    assert on_gpu.tokens_per_s * on_gpu.step_s == pytest.approx(7)
    assert "host-sync" not in on_gpu.findings and on_gpu.peak_device_bytes

    Path("train.py").write_text(Path("train.py").read_text() + "    mask.sum().item()")
    frame = benchbed.run(script, where="cuda", device="cpu,gpu", rounds=1, seconds=0.1)
    assert list(frame.status) == ["ok", "ok"] and "host-sync" in frame.findings[1]


GRAPHED = """
import benchbed, torch

def build(batch_size=32):
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.cuda().parameters())

    def step(batch):
        optimizer.zero_grad()
        loss = (model(batch[0].cuda()) - batch[1].cuda()).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    inputs = torch.randn(7 * batch_size + 5, 8)
    return model, optimizer, step, [(rows, rows[:, :1]) for rows in inputs.split(batch_size)]

@benchbed.subject(backend="torch", batch_size=32, decay=[1.0, 0.9])
def train(batch_size, decay):
    model, optimizer, step, batches = build(batch_size)

    def scheduled(batch):
        optimizer.param_groups[0]["lr"] *= decay
        return step(batch)

    return benchbed.Step(scheduled, model, batches=batches)
"""


@needs("torch")
def test_a_graph_of_the_whole_step_trains_the_same_unless_it_freezes_a_schedule():
    Path("bench.py").write_text(GRAPHED)
    options = {"device": "gpu", "levers": "none,fused+cuda-graph", "baseline": "levers=none"}
    frame = benchbed.run("bench.py", rounds=1, seconds=0.02, stats=False, **options)
    graphed = frame.query("levers != 'none'")
    assert list(graphed.training) == ["same", "different"], [*frame.reason, *frame.training_note]

    by_hand = f"""{GRAPHED}
model, optimizer, step, (batch, other, *_) = build()
{lever("cuda-graph").lines}
first = float(graphed_step(other))
assert sum(float(graphed_step(other)) for _ in range(400)) < 0.7 * 400 * first
"""
    subprocess.run([sys.executable, "-c", by_hand], check=True)


REPLAYED = (
    *("nothing", "rate by hand", "weight decay", "one cycle", "dropout rate", "evaluation mode"),
    *("unfrozen layer", "attribute", "global", "accumulation", "gradients set to zero"),
    *("short batch", "siamese", "another output", "gradient penalty", "autocast", "shortcut"),
)
DECLINED = {
    "branch on the data": "reads a value from the GPU",
    "random layers": "random numbers on the CPU",
    "counter": "settings keep changing",
    "hook": "has hooks",
}


@needs("torch")
def test_graphs_fall_back_or_decline_wherever_a_replay_would_freeze_something():
    command = [sys.executable, ROOT / "tests/scripts/graph_traps.py", *REPLAYED, *DECLINED]
    for trap, (difference, replays, refusal) in json.loads(
        subprocess.check_output(command)
    ).items():
        assert difference < 1e-4, trap
        if trap in DECLINED:
            assert DECLINED[trap] in refusal, trap
        else:
            assert replays > 60 and not refusal, trap


@needs("torch")
@pytest.mark.parametrize(
    "setting", ["set_float32_matmul_precision('high')", "backends.fp32_precision = 'ieee'"]
)
def test_levers_work_beside_each_of_torchs_ways_to_set_tf32(setting):
    script = (ROOT / "tests/scripts/ranks.py").read_text()
    Path("train.py").write_text(script.replace("GIVEN =", f"torch.{setting}\nGIVEN ="))
    options = {"levers": "none,fused+tf32+graphs", "baseline": "levers=none", "seconds": 0.1}
    frame = benchbed.verify(
        benchbed.script("python train.py gpu"), backend="torch", device="gpu", **options
    )
    assert frame.training[1] in ("same", "close"), [*frame.reason, frame.training_note[1]]


@needs("torch")
@pytest.mark.parametrize(("ranks", "words"), [(1, "nccl"), (2, "straggler")])
def test_a_job_on_one_gpu_with_nccl_or_with_two_gloo_ranks(ranks, words):
    command = f"torchrun --nproc-per-node {ranks} {ROOT}/tests/scripts/ranks.py gpu {words}"
    options = {"backend": "torch", "device": "gpu", "rounds": 1, "seconds": 1}
    (row,) = benchbed.run(benchbed.script(command), **options).itertuples()
    assert (row.status, row.ranks) == ("ok", ranks), row.reason
    assert row.samples_per_s * row.step_s == pytest.approx(32)
    assert ("straggler" in row.findings) == (ranks == 2) and row.peak_device_bytes > 0


PLAIN_TRAINER = """
import torch, transformers

class Model(torch.nn.Linear):
    def forward(self, inputs, targets):
        return {"loss": (super().forward(inputs) - targets).square().mean()}

data = [{"inputs": row, "targets": row[:1]} for row in torch.randn(4000, 4)]
transformers.Trainer(Model(4, 1), transformers.TrainingArguments("out"), train_dataset=data).train()
"""


@needs("transformers")
def test_a_trainer_with_fewer_waits_has_none_and_trains_the_same():
    Path("train.py").write_text(PLAIN_TRAINER)
    options = {"levers": "none,fewer-waits", "baseline": {"levers": "none"}, "seconds": 0.1}
    frame = benchbed.run(benchbed.script("python train.py"), device="gpu", rounds=1, **options)
    assert ["host-sync" in findings for findings in frame.findings] == [True, False]
    assert frame.training[1] == "same"
