"""What `profile --memory` finds at the peak."""

import json
import pickle
import sys
from pathlib import Path

import pytest
from helpers import ROOT, cli, measure, needs, results_of, store

import benchbed
import benchbed.plot
from benchbed.views.peak_plots import peak_parts

SCRIPTS = ROOT / "tests/scripts"
SCRIPT = SCRIPTS / "fills_memory.py"
WEIGHTS = 2 * (32 * 32 + 32) + 32 * 1000 + 1000
LOGITS = 256 * 1000 * 4
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
)


def line_with(comment):
    lines = SCRIPT.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if comment in line)


def profiled(script, *words, **options):
    command = benchbed.script([sys.executable, str(script), *words])
    return benchbed.profile(command, memory=True, **{"device": "cpu"} | options)


@needs("torch")
@pytest.mark.internals
@on_each_device
def test_the_roles_match_a_hand_count(device):
    frame = profiled(SCRIPT, device, device=device)
    peak = frame.attrs["peak"]
    roles, parts = peak["roles"], peak["parts"]
    assert list(roles) == ["weights", "gradients", "optimizer", "activations", "data", "other"]
    assert roles["weights"] == roles["gradients"] == 4 * WEIGHTS
    counts_of_steps = 6 * 4 if device == "cpu" else 0  # they always lie on the host
    assert roles["optimizer"] == 8 * WEIGHTS + counts_of_steps
    assert roles["data"] == pytest.approx(256 * 32 * 4 + 256 * 8, abs=64)
    # The logits, their log-softmax and the gradient of each, and the outputs of two blocks.
    assert roles["activations"] == pytest.approx(2 * LOGITS + 2 * 256 * 32 * 4, abs=64)
    assert parts["temporaries"] == pytest.approx(2 * LOGITS, abs=64)
    assert sum(roles.values()) == sum(parts.values()) == peak["bytes"]
    assert (peak["phase"], peak["kept"]) == ("backward", [])
    assert peak["modules"]["blocks.*.1"] == 2 * 256 * 32 * 4
    assert 16 * WEIGHTS < peak["phases"]["first update"] < peak["phases"]["first step"]

    assert max(sum(point["parts"].values()) for point in peak["course"]) == peak["bytes"]
    assert Path(frame.attrs["plot"]).read_bytes().startswith(b"\x89PNG")
    (panel,) = benchbed.plot.memory_through_step(frame).axes
    assert {"forward", "backward"} <= {text.get_text() for text in panel.texts}
    if device == "gpu":
        assert peak["bytes"] == pytest.approx(peak["allocator_peak_bytes"], rel=0.02)
        assert peak["reserved_bytes"] > peak["bytes"]
        assert pickle.loads(Path(peak["snapshot"]).read_bytes())["device_traces"][0]


@needs("torch")
@on_each_device
def test_a_late_evaluation_with_gradients_and_a_list_of_losses_are_traced_to_their_lines(device):
    peak = profiled(SCRIPT, device, "evaluates", "keeps", device=device, seconds=60).attrs["peak"]
    assert peak["phase"] == "evaluation" and "first evaluation" in peak["phases"]
    assert peak["roles"]["activations"] >= peak["evaluation_graphs"] > 8 * LOGITS
    assert peak["lines"][0]["caller"]["line"] == line_with("the evaluating line")
    kept = [(one["line"], one["bytes"]) for one in peak["kept"]]
    assert kept == [(line_with("the line of the loss"), 4)]


@needs("torch")
@on_each_device
def test_logits_in_float32_are_traced_to_their_line_under_a_launcher(device):
    command = f"{sys.executable} {SCRIPT} {device} widens"
    text = cli("profile", "--memory", "--device", device, "--", "bash", "-c", command).stdout
    assert f"1,000 KiB  {SCRIPT.name}:{line_with('the widening line')}\n" in text


@needs("lightning", "transformers", "keras")
@pytest.mark.parametrize("library", ["lightning", "trainer", "keras"])
def test_a_librarys_loop_is_split_into_roles(library, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    peak = profiled(SCRIPTS / "libraries.py", library, seconds=0.5).attrs["peak"]
    assert {"forward", "backward"} <= set(peak["phases"])
    assert all(
        any(one["parts"].get(role) for one in peak["course"]) for role in ("weights", "activations")
    )
    assert not peak["kept"]


RANKED = """
import sys, torch
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
wrap = fully_shard if sys.argv[1] == "sharded" else torch.nn.parallel.DistributedDataParallel
model = wrap(torch.nn.Linear(100, 200))
optimizer = torch.optim.Adam(model.parameters())
while True:
    optimizer.zero_grad()
    model(torch.randn(8 + 800 * torch.distributed.get_rank(), 100)).square().mean().backward()
    optimizer.step()
"""


@needs("torch")
@pytest.mark.parametrize(("kind", "share"), [("whole", 1), ("sharded", 0.5)])
def test_the_peak_of_the_fullest_rank_is_given(kind, share, all_cores):
    Path("train.py").write_text(RANKED)
    launcher = "-m", "torch.distributed.run", "--nproc-per-node", "2", "train.py", kind
    roles = profiled(*launcher, seconds=0.2).attrs["peak"]["roles"]
    assert roles["weights"] == share * 4 * 101 * 200
    assert roles["activations"] + roles["other"] > 808 * 200 * 4


@needs("jax", "optax")
def test_jax_gets_the_roles_that_its_statistics_allow():
    words = [sys.executable, SCRIPTS / "jax_loops.py", "with_optax_and_evaluation"]
    text = cli("profile", "--memory", "--device", "cpu", "--", *words).stdout
    assert "100 bytes  weights" in text
    assert "204 bytes  optimiser state" in text, "two moments, and a count"
    assert "runner.py" not in text, "benchbed's own lines are left out"
    assert "its gradients, activations and temporaries are counted together" in text


@needs("tensorflow", "keras")
def test_the_roles_that_keras_and_a_tape_allow():
    roles = profiled(SCRIPTS / "tape_loops.py", "compiled").attrs["peak"]["roles"]
    weights = 4 * (4 * 5 + 5 + 5 + 1)
    assert (roles["weights"], roles["optimizer"]) == (weights, 2 * weights + 8 + 4)


@needs("torch")
def test_the_built_in_model_is_traced_through_its_written_out_step():
    flags = "--backend torch --device cpu --hidden 64 --batch-size 2000 --format json"
    peak = json.loads(cli("profile", "--memory", *flags.split()).stdout)["peak"]
    values = 784 * 64 + 64 + 64 * 10 + 10
    assert [peak["roles"][role] for role in ("weights", "gradients")] == [4 * values] * 2
    assert peak["roles"]["activations"] >= 2000 * 64 * 4
    assert {"loading", "forward", "backward"} <= set(peak["phases"])


@pytest.mark.parametrize(
    ("backend", "device"),
    [
        ("numpy", "cpu"),
        *(pytest.param(name, "cpu", marks=needs(name)) for name in ("torch", "jax", "tensorflow")),
        *(pytest.param(name, "gpu", marks=pytest.mark.gpu) for name in ("torch", "jax", "native")),
    ],
)
def test_sparse_weights_save_values_and_cost_indices(backend, device):
    options = {"hidden": "600", "batch_size": 8, "density": 0.1, "weights": "dense,sparse"}
    records = measure(backend=backend, device=device, **options)
    store("run", records)
    dense, sparse = map(peak_parts, results_of("run").rows)
    values, biases = 784 * 600 + 600 * 10, 610
    assert (dense["weights"], dense["optimizer"]) == (4 * (values + biases), 8 * (values + biases))
    assert sparse["weights"] == 4 * (784 * 60 + 600 * 10 + biases), "the last layer stays dense"
    assert "indices" not in dense
    assert 4 * 784 * 60 <= sparse["indices"] <= 64 * 784 * 60
    (panel,) = benchbed.plot.memory_roles(benchbed.load("run")).axes
    assert [bar.get_width() for bar in panel.containers[0]] == [dense["weights"], sparse["weights"]]
