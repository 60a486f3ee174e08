"""Samples, tokens and FLOPs are counted correctly, or not at all."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, cli, needs

import benchbed
from benchbed.spec.errors import CaseFailed
from benchbed.subjects.step.counting import InferredSamples, StatedCount

FILE = ROOT / "tests/planted_timings.py"
QUICK = {"device": "cpu", "seconds": 0.05, "rounds": 1, "stats": False}


def rows(*shape):
    return np.zeros(shape)


@dataclass
class Batch:
    inputs: np.ndarray


def counted(batches, batch_size):
    """The samples in two passes over these batches, or None."""
    inferred = InferredSamples(batch_size, has_batches=True)
    counts = [inferred.count(b, at == 0) for _ in range(2) for at, b in enumerate(batches)]
    return None if inferred.judge([], counts[-1]) else sum(counts) // 2


@pytest.mark.parametrize(
    ("batches", "batch_size", "samples"),
    [
        pytest.param([(rows(8, 3), rows(8))], 8, 8, id="inputs and labels"),
        pytest.param([[rows(8, 3), rows(8)], [rows(5, 3), rows(5)]], 8, 13, id="short last batch"),
        pytest.param([(rows(8, 3), rows(8, 3))], 8, 8, id="targets like the inputs"),
        pytest.param([{"x": rows(72, 3), "edges": rows(2, 99), "y": rows(8)}], 8, 8, id="graphs"),
        pytest.param([([rows(3, 20 + n, 8) for n in range(4)], [{}] * 4)], 4, 4, id="images"),
        pytest.param([["a text"] * 8, ["a text"] * 2], 8, 10, id="texts"),
        pytest.param([Batch(rows(8, 3)), Batch(rows(1, 3))], 8, 9, id="an object"),
        pytest.param([0, 8, 16], 8, 24, id="indices"),
        pytest.param([(rows(6, 3), rows(6))], None, 6, id="no batch size"),
        pytest.param([(rows(35, 6), rows(35, 6))], None, None, id="no batch size, two axes"),
        pytest.param([(rows(35, 8, 3), rows(35, 8))], 8, None, id="time-major"),
        pytest.param([rows(8, 8, 3), rows(2, 8, 3)], 8, None, id="square, with a short end"),
        pytest.param([rows(8, 8, 3)], 8, 8, id="square"),
        pytest.param([rows(4, 8)], 8, None, id="features as many as the batch size"),
        pytest.param([[rows(2, 3)] * 4], 8, None, id="micro-batches that add up"),
        pytest.param([[rows(8, 3)] * 4], 8, None, id="micro-batches of the batch size"),
        pytest.param([[{"x": rows(8, 3)}, {"x": rows(8, 5)}]], 8, None, id="padded micro-batches"),
        pytest.param([rows(4, 2, 3)], 8, None, id="stacked micro-batches"),
        pytest.param([rows(8, 3), rows(5, 3), rows(8, 3)], 8, None, id="short in mid-pass"),
        pytest.param([rows(8, 3), rows(9, 3)], 8, None, id="a larger one later"),
        pytest.param([{"x": rows(8)}, {"y": rows(8)}], 8, None, id="another layout later"),
    ],
)
def test_a_count_is_taken_from_shapes_only_where_they_agree(batches, batch_size, samples):
    assert counted(batches, batch_size) == samples


@pytest.mark.parametrize("given", [0, -1, 2.5, "8", True, [8], float("nan"), lambda batch: None])
def test_a_stated_count_that_is_none_is_refused(given):
    with pytest.raises(CaseFailed, match="samples must be a whole number"):
        StatedCount("samples", given, has_batches=True).total(1, [None])


def test_an_unknown_count_withholds_all_that_rests_on_it(capsys):
    frame = benchbed.run(f"{FILE}:micro_batches", out="run", **QUICK)
    assert list(frame.samples_per_s.isna()) == list(frame.speedup.isna()) == [False, True]
    assert list(frame.step_s) == pytest.approx([0.01, 0.01])
    assert "samples=lambda batch:" in capsys.readouterr().out
    assert benchbed.load_samples("run").query("parts == 4").samples_per_s.isna().all()
    assert '"steps/s"' in cli("show", "run", format="github").stdout

    tuning = benchbed.tune(f"{FILE}:micro_batches", parts=4, device="cpu", seconds=0.05).iloc[0]
    assert (tuning.recommended_batch_size, tuning.tries) == (None, 1)
    assert "samples=lambda batch:" in tuning.reason


def test_uncounted_steps_are_compared_only_if_they_have_the_same_shapes():
    benchbed.run(f"{FILE}:micro_batches", parts=[2, 4], width=[1, 2], out="run", **QUICK)
    by_width = benchbed.load("run", baseline={"width": 1})
    assert list(by_width.speedup) == pytest.approx([1, 0.5, 1, 0.5])
    assert benchbed.load("run", baseline={"parts": 2}).query("parts == 4").speedup.isna().all()


def test_stated_counts_are_used_and_their_time_is_not():
    frame = benchbed.run(f"{FILE}:micro_batches", stated=True, out="run", **QUICK)
    assert list(frame.samples_per_s) == pytest.approx([800, 3200])
    assert list(frame.tokens_per_s) == pytest.approx([10_000, 40_000])

    header = next(csv.reader(io.StringIO(cli("show", "run", format="csv").stdout)))
    released = (ROOT / "tests/fixtures/released-csv-header.txt").read_text().strip().split(",")
    assert header[: len(released) + 4] == [*released, "parts", "stated", "width", "tokens_per_s"]


def test_own_axes_that_vary_keep_their_place_ahead_of_the_others_in_a_csv():
    benchbed.run(f"{FILE}:micro_batches", parts=1, width=[1, 2], out="run", **QUICK)
    assert ",tuning,width,parts,stated,tokens_per_s," in cli("show", "run", format="csv").stdout


def test_a_stated_count_that_is_far_from_the_batch_size_is_named():
    Path("bench.py").write_text(
        "import benchbed, planted_timings\n"
        "@benchbed.subject(backend='numpy', batch_size=16, count=[2, 16, 64, 1600])\n"
        "def train(batch_size, count): return planted_timings.clocked(lambda *_: 1, samples=count)"
    )
    findings = benchbed.run("bench.py", **QUICK).findings
    assert ["other-batch-size" in codes for codes in findings] == [True, False, False, True]


TORCH_FILE = """
import benchbed, torch

@benchbed.subject(backend="torch", batch_size=8, kind=[
    "plain", "time-major", "halves", "compiled", "drops rows", "accumulates", "stacked",
])
def train(batch_size, kind):
    model = torch.nn.Linear(3, 1)
    call = torch.compile(model, backend="eager") if kind == "compiled" else model
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    shape = {"time-major": (5, 8, 3), "stacked": (4, 8, 3)}.get(kind, (8, 3))

    def step(batch):
        parts = {
            "halves": batch.chunk(2),
            "drops rows": [batch[:2]],
            "accumulates": [batch] * 4,
            "stacked": list(batch),
        }
        optimizer.zero_grad()
        for part in parts.get(kind, [batch]):
            loss = (call(input=part) - 9).square().mean()
            loss.backward()
        optimizer.step()
        with torch.no_grad():
            model(torch.ones(100, 3))
        return loss

    return benchbed.Step(step, model, batches=[torch.randn(shape)])

@benchbed.subject(backend="torch", batch_size=8, layout=["dense", "sparse", "growing"])
def product(batch_size, layout):
    values = torch.randn(16, 32) * (torch.rand(16, 32) < 0.1)
    weight = torch.nn.Parameter(values.to_sparse() if layout == "sparse" else values)
    optimizer, columns = torch.optim.SGD([weight], 1e-4), [batch_size]

    def step():
        columns[0] += layout == "growing"
        optimizer.zero_grad()
        multiply = torch.sparse.mm if layout == "sparse" else torch.mm
        loss = multiply(weight, torch.ones(32, columns[0])).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return benchbed.Step(step, [weight])
"""


@needs("torch")
def test_in_torch_the_count_must_agree_with_what_the_model_receives():
    Path("bench.py").write_text(TORCH_FILE)
    frame = benchbed.run("bench.py:train", **QUICK)
    assert list(frame.status) == ["ok"] * 7, list(frame.reason)
    samples = frame.samples_per_s * frame.step_s
    assert list(samples.fillna(0)) == pytest.approx([8, 8, 8, 8, 0, 0, 0])
    assert "called 4 times with shapes (8, 3)" in frame.unmeasured[5]["samples_per_s"]


@needs("torch")
@pytest.mark.internals
def test_flops_are_withheld_where_they_would_be_wrong():
    Path("bench.py").write_text(TORCH_FILE)
    frame = benchbed.run("bench.py:product", **QUICK | {"stats": True})
    assert frame.flops_per_s[0] * frame.step_s[0] == pytest.approx(2 * 2 * 16 * 32 * 8)
    assert frame.flops_per_s[1:].isna().all()
    assert "sparse products" in frame.unmeasured[1]["flops_per_s"]
    assert "differ from step to step" in frame.unmeasured[2]["flops_per_s"]
