from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchbed.backends.packing import Packing
from benchbed.backends.slots import slots
from benchbed.data.batches import BatchOrder, Stream
from benchbed.data.workloads import WORKLOADS, Shape
from benchbed.spec import Case, Dataset
from benchbed.subjects.mlp import reference
from benchbed.subjects.mlp.models import build_model, useful_flops

SHAPE = Shape(rows=9, features=6, outputs=3)


def small(**axes):
    case = Case(**{"backend": "", "hidden": "5x4"} | axes)
    model, random = build_model(case, SHAPE), np.random.default_rng(1)
    model = replace(model, params={k: v.astype(np.float64) for k, v in model.params.items()})
    labels = random.integers(0, 3, 9) if model.loss == "cross-entropy" else random.random((9, 3))
    return case, model, Dataset(random.random((9, 6)), labels)


@pytest.mark.parametrize(
    "axes", [{}, {"density": 0.5}, {"chains": 3}, {"workload": "soak", "hidden": "none"}]
)
def test_gradients_match_finite_differences(axes):
    _, model, data = small(**axes)
    _, gradients = reference.loss_and_gradients(model, data.inputs, data.labels)
    for name, values in model.params.items():
        for index in np.ndindex(values.shape):
            losses = []
            for nudge in (1e-6, -2e-6):
                values[index] += nudge
                losses.append(reference.loss_and_gradients(model, data.inputs, data.labels)[0])
            values[index] += 1e-6
            assert gradients[name][index] == pytest.approx((losses[0] - losses[1]) / 2e-6, abs=1e-7)


def test_adam_is_the_papers():
    case, model, data = small(learning_rate=0.1)
    rows, name, m, v = np.arange(9)[None], "chain0.layer0.weight", 0, 0
    for t in (1, 2, 3):
        g = reference.loss_and_gradients(model, data.inputs, data.labels)[1][name]
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        step = 0.1 * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        expected, model = model.params[name] - step, reference.train(case, model, data, rows)[0]
        np.testing.assert_allclose(model.params[name], expected, rtol=1e-10)


def test_the_soak_keeps_unit_columns_and_a_frozen_bias():
    case, model, data = small(workload="soak", hidden="none", optimizer="sgd", learning_rate=0.01)
    after, _ = reference.train(case, model, data, np.arange(9)[None])
    assert list(after.params) == ["chain0.layer0.weight"]
    np.testing.assert_allclose(np.linalg.norm(after.params["chain0.layer0.weight"], axis=0), 1)


def test_shuffle_parity_has_about_twenty_ones_a_row_and_two_even_classes():
    train, _ = WORKLOADS["shuffle-parity"].load(None, seed=0)
    assert train.inputs.shape[1] == 621
    assert train.inputs.sum(axis=1).mean() == pytest.approx(20, abs=0.5)
    assert train.labels.mean() == pytest.approx(0.5, abs=0.02)


def test_the_output_layer_is_sparse_only_when_alone():
    assert [bool(x.pattern) for x in small(density=0.5)[1].layers] == [True, True, False]
    assert small(density=0.5, hidden="none")[1].layers[0].pattern


def test_magnitude_keeps_the_largest_weights():
    saved, name = small()[1].params, "chain0.layer0.weight"
    pruned = build_model(small(density=0.2, pattern="magnitude")[0], SHAPE, saved)
    assert sorted(abs(pruned.params[name])) == sorted(abs(saved[name]).ravel())[-6:]


def test_flops_count_stored_weights_and_no_gradient_for_the_inputs():
    assert useful_flops(small(density=0.5)[1], 10) == 2 * 10 * (2 * 15 + 3 * 10 + 3 * 12)


@given(st.integers(1, 40), st.integers(0, 60), st.lists(st.integers(1, 30), min_size=1, max_size=5))
def test_batch_order_ignores_block_lengths_and_never_repeats_in_an_epoch(batch, extra, blocks):
    whole, pieces = (BatchOrder(batch + extra, batch, 0, Stream.TRAINING) for _ in range(2))
    taken = np.concatenate([pieces.take(steps) for steps in blocks])
    assert np.array_equal(taken, whole.take(sum(blocks)))
    epoch = taken[: whole.steps_per_epoch]
    assert len(np.unique(epoch)) == epoch.size


@given(st.floats(0.05, 1), st.integers(0, 99), st.booleans())
def test_slots_hold_the_same_matrix(density, seed, transposed):
    model = small(density=density, seed=seed, hidden="19x4")[1]
    layer = model.layers[0]
    values, table = model.params[layer.weight], slots(layer.pattern, transposed)
    matrix = layer.pattern.dense(values).T if transposed else layer.pattern.dense(values)
    vector, padded = np.arange(matrix.shape[1]) + 1.0, np.append(values, 0)[table.sources]
    np.testing.assert_allclose((padded * vector[table.columns]).sum(axis=(0, 1)), matrix @ vector)
    assert np.array_equal(padded.ravel()[table.places], values)


@pytest.mark.parametrize("params", ["flat", "separate"])
def test_packing_round_trips(params):
    case, model, _ = small(weights="sparse", density=0.5, layout="csc", params=params, chains=2)
    packing = Packing(case, model)
    for name, values in packing.unpack(packing.pack(model.params)).items():
        assert np.array_equal(values, model.params[name])
