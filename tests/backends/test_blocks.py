"""Patterns of blocks: how they are chosen, trained, checked and compared with dense weights."""

import csv
import io
import math
import re

import msgspec
import numpy as np
import pytest
from helpers import MACHINE, ROOT, cli, made_up, measure_steps, needs, results_of, store
from hypothesis import given
from hypothesis import strategies as st

import benchbed
from benchbed.analysis.summary import summarize
from benchbed.backends.packing import Packing
from benchbed.data.workloads import Shape
from benchbed.spec import Case, Evidence
from benchbed.spec.errors import CaseFailed
from benchbed.subjects.mlp.checks import check_evidence
from benchbed.subjects.mlp.models import build_model
from benchbed.subjects.mlp.patterns import choose_pattern
from benchbed.supervisor.host import Host
from benchbed.sweep.options import read_sweep
from benchbed.sweep.plan import expand

BLOCKS = {"weights": "sparse", "pattern": "blocks", "stats": False}


def block_case(**axes):
    usual = {"weights": "sparse", "pattern": "blocks", "block_size": 4, "layout": "auto"}
    return Case(**{"backend": "numpy", "density": 0.5} | usual | axes)


@given(
    st.tuples(st.integers(1, 40), st.integers(1, 40)),
    st.integers(1, 9),
    st.floats(0.001, 1),
    st.sampled_from(["blocks", "magnitude-blocks"]),
)
def test_a_pattern_is_whole_blocks_and_leaves_no_output_without_one(shape, size, density, kind):
    random = np.random.default_rng(0)
    weight = random.normal(size=shape)
    case = block_case(pattern=kind, block_size=size, density=density)
    pattern = choose_pattern(case, weight, random)
    grid, mask = pattern.blocks.grid, pattern.mask("bool")

    assert grid.shape == (math.ceil(shape[0] / size), math.ceil(shape[1] / size))
    assert len(grid.rows) == max(grid.shape[0], round(density * math.prod(grid.shape)))
    assert mask.any(axis=1).all()
    whole = np.kron(grid.mask("bool"), np.ones((size, size), bool))
    assert np.array_equal(mask, whole[: shape[0], : shape[1]])

    padded = np.zeros(whole.shape)
    padded[: shape[0], : shape[1]] = weight
    by_block = padded.reshape(grid.shape[0], size, grid.shape[1], size).swapaxes(1, 2)
    assert np.array_equal(pattern.blocks.stack(pattern.pick(weight)), grid.pick(by_block))


def test_random_blocks_are_spread_evenly_and_follow_the_seed():
    def grid(seed):
        random = np.random.default_rng(seed)
        return choose_pattern(block_case(density=0.1), np.ones((128, 128)), random).blocks.grid

    for axis in (0, 1):
        assert set(grid(0).mask("int64").sum(axis)) == {3, 4}
    assert np.array_equal(grid(0).columns, grid(0).columns)
    assert not np.array_equal(grid(0).columns, grid(1).columns)


def test_pruning_keeps_the_largest_blocks_and_the_largest_of_a_weak_row():
    norms = np.array([[9, 8, 1], [7, 2, 6], [0.1, 0.3, 0.2]])
    weight = -np.kron(norms, np.ones((4, 4)))
    case = block_case(pattern="magnitude-blocks", density=4 / 9)
    kept = choose_pattern(case, weight, np.random.default_rng(0)).blocks.grid.mask("int64")
    assert kept.tolist() == [[1, 1, 0], [1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize("params", ["separate", "flat"])
def test_only_the_kept_blocks_are_stored(params):
    case = block_case(hidden="6", params=params)
    model = build_model(case, Shape(9, 10, 2))
    packing = Packing(case, model)
    stored = packing.pack(model.params)
    by_hand = 3 * 4 * 4 + 6 + 2 * 6 + 2  # half of 2 × 3 blocks, and the dense output layer
    assert sum(array.size for array in stored) == model.size_in_blocks == by_hand
    assert all(np.array_equal(v, model.params[n]) for n, v in packing.unpack(stored).items())

    def claim(values):
        counts = {"stored_values": values, "optimizer_values": 2 * values, "tensors": len(stored)}
        return Evidence(device="cpu", dtype="float32", layout="bsr", **counts)

    check_evidence(case, model, claim(by_hand))
    with pytest.raises(CaseFailed, match="sparse weights need 68 values"):
        check_evidence(case, model, claim(by_hand + 16))


def planned(**options):
    with Host(read_sweep(None, {"backend": "numpy"} | options)) as host:
        return expand(host.sweep, host.inputs, lambda labels: {"numpy": ["cpu"]})


def test_the_block_size_multiplies_only_the_cases_with_blocks():
    cases = planned(batch_size=100, pattern="random,blocks", block_size="32,64")
    assert [(case.weights, case.pattern, case.block_size) for case in cases] == [
        ("dense", None, None),
        ("sparse", "random", None),
        ("sparse", "blocks", 32),
        ("sparse", "blocks", 64),
    ]
    assert planned(batch_size=100, **BLOCKS)[0].block_size == 64


def test_a_block_size_without_a_pattern_is_refused():
    with pytest.raises(benchbed.BenchbedError, match="add --pattern blocks"):
        planned(block_size=32)


def test_the_default_sweep_keeps_its_cases():
    stored = benchbed.load(ROOT / "tests/fixtures/default-sweep").query("backend == 'numpy'")
    assert [case.id for case in planned()] == list(stored.id)


def test_a_subjects_own_block_size_keeps_its_place_in_a_csv():
    own = [(("accumulation", n), ("block_size", n), ("width", n)) for n in (1, 2)]
    store("run", [made_up(subject="train", own_axes=axes) for axes in own])
    header, first, _ = csv.reader(io.StringIO(cli("show", "run", format="csv").stdout))
    at = header.index("accumulation")
    assert header[at : at + 4] == ["accumulation", "block_size", "width", "tokens_per_s"]
    assert first[at : at + 3] == ["1"] * 3


@pytest.mark.parametrize(
    ("backend", "mode"),
    [
        ("numpy", "eager"),
        pytest.param("torch", "eager", marks=needs("torch")),
        pytest.param("tensorflow", "eager", marks=needs("tensorflow")),
    ],
)
def test_blocks_train_outside_mode_tuned(backend, mode):
    [record] = measure_steps(3, backend=backend, mode=mode, block_size=12, density=0.3, **BLOCKS)
    assert record.reason is None
    assert record.evidence.layout == "bsr"


def test_blocks_train_as_a_mask_and_in_a_named_layout():
    options = BLOCKS | {"weights": "masked,sparse", "layout": "csr"}
    records = measure_steps(3, backend="numpy", block_size=8, **options)
    assert [record.reason for record in records] == [None] * 2
    assert [record.evidence.layout for record in records] == ["masked", "csr"]


@needs("torch")
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_one_wrong_or_skipped_block_among_eighty_is_refused(precision, monkeypatch):
    monkeypatch.setenv("PLANTED_BACKEND", "torch")
    faults = ["SkipsABlock", "SkipsABlocksGradient", "TakesAWrongBlockBackward", "ReadsAWrongBlock"]
    honest, *faulty = measure_steps(
        3,
        backend=[f"planted:{name}" for name in ["Honest", *faults]],
        precision=precision,
        **BLOCKS | {"hidden": "256x256", "block_size": 16, "density": 0.3, "batch_size": 30},
    )
    assert honest.reason is None
    assert [record.status for record in faulty] == ["wrong-result"] * 4
    if precision == "bfloat16":  # the whole tensor's limit is too wide for it
        assert "worst block's gradient of chain0.layer1.weight" in faulty[1].reason


def timed(milliseconds, density=None, **axes):
    if density:
        axes |= {"weights": "sparse", "density": density, "pattern": "blocks", "block_size": 64}
    times = [milliseconds / 1000 * noise for noise in (1, 1.01, 0.99)]
    record = made_up(times, **{"backend": "torch"} | axes)
    stored = round(1000 * max(density or 1, 0.04))
    record.evidence = msgspec.structs.replace(record.evidence, stored_values=stored)
    return record


def sparse_answer(records):
    return dict(summarize(results_of(store("run", records))).answers)["Sparse weights"]


def in_two_precisions():
    """Blocks in float32 beat dense float32 up to 0.4, and dense bfloat16 up to 0.1."""
    records = [timed(4), timed(1, precision="bfloat16")]
    for density in (0.05, 0.2, 0.8):
        records += [timed(10 * density, density), timed(4 * density, density, precision="bfloat16")]
    return records


def test_the_crossover_is_also_given_against_the_fastest_dense_step():
    lines = sparse_answer(in_two_precisions())
    assert [line.partition(". At")[0] for line in lines] == [
        "float32: faster than dense below a density of about 0.4",
        "bfloat16: faster than dense below a density of about 0.25",
        "This is against dense weights in each case's own precision.",
        "Against the fastest dense step, in bfloat16:",
        "- float32: faster than dense below a density of about 0.1",
    ]


def test_the_plot_can_compare_with_the_fastest_dense_step():
    with pytest.warns(match="mix precisions"):
        frame = benchbed.load(store("run", in_two_precisions()))
    figure = benchbed.plot.sparse_crossover(frame, fastest_dense=True)
    notes = " ".join(axes.get_xlabel() for axes in figure.axes)
    assert "crossover at density 0.1" in notes and "crossover at density 0.25" in notes


@pytest.mark.parametrize(
    ("facts", "axes", "start", "flags"),
    [
        ({"gpu_has_bfloat16": True}, {"device": "gpu"}, "This GPU has", "float32,bfloat16."),
        ({}, {"device": "gpu", "precision": "tf32"}, "Most GPUs have", "tf32,bfloat16."),
        ({"cpu_has_bfloat16": True}, {"backend": "numpy"}, "This CPU has", "--backend torch."),
        ({}, {"precision": "float64"}, "This CPU has", "--precision float64,float32."),
        ({"gpu_has_bfloat16": False}, {"device": "gpu"}, "This is at", "several values."),
        ({"gpu_has_bfloat16": True}, {"device": "cpu"}, "This is at", "several values."),
    ],
)
def test_a_faster_dense_precision_that_was_not_measured_is_named(facts, axes, start, flags):
    machine = msgspec.structs.replace(MACHINE, **facts)
    lines = sparse_answer(
        [timed(2, machine=machine, **axes), timed(1, 0.1, machine=machine, **axes)]
    )
    assert f"against dense weights in {axes.get('precision', 'float32')}" in lines[1]
    assert start in lines[-1] and lines[-1].endswith(flags)


def test_a_density_that_blocks_cannot_reach_is_corrected():
    lines = sparse_answer([timed(2), timed(1, 0.01), timed(1.5, 0.1)])
    assert "At density 0.01, the model with blocks stores 4.0% as many values" in lines[-1]


def test_no_crossover_is_stated_above_a_density_that_is_still_open():
    records = [timed(2), timed(1, 0.1), timed(1.6, 0.2), timed(4, 0.6)]
    records[2].rounds[0].block_seconds = [0.008] * 3
    records[2].rounds[1].block_seconds = [0.032] * 3
    assert sparse_answer(records)[0].startswith(
        "faster than dense at density 0.1. By the estimates alone, that holds up to about 0.26."
    )


def test_the_table_names_blocks_even_if_every_sparse_case_has_them():
    store("run", [timed(2), timed(1, 0.1)])
    assert re.search(r"sparse +blocks +64 ", cli("show", "run").stdout)
