"""The comparison of ranks, on facts with known answers."""

from statistics import median

import pytest
from helpers import made_up, results_of, store
from hypothesis import given
from hypothesis import strategies as st

from benchbed.analysis.ranks import mistakes, split_waits, straggler
from benchbed.analysis.scaling import scaling_answer
from benchbed.spec.ranks import RankFacts, RankUse, counted_ranks

STEPS = range(2, 22)


def honest(rank, ranks=2, **changes):
    usual = {
        "peers": list(range(ranks)),
        "has_ddp": True,
        "inputs": {step: step + rank / 10 for step in STEPS},
        "weights": {step: [step, 1] for step in STEPS},
        "orders": [1, 2],
        "syncs_an_update": 1,
        "waits": dict.fromkeys(STEPS, (0.001, 0.0)),
    }
    return RankFacts(rank=rank, ranks=ranks, **usual | changes)


SHARED = {"inputs": {step: float(step) for step in STEPS}}
ALONE = {"peers": [], "has_ddp": False}
OTHER_WEIGHTS = {"weights": {step: [step, step] for step in STEPS}}


@pytest.mark.parametrize(
    ("both", "second", "codes", "counted"),
    [
        ({}, {}, [], [0, 1]),
        ({}, OTHER_WEIGHTS, ["ranks-differ"], [0, 1]),
        ({}, {"weights": {step: [step + 1e-6, 1] for step in STEPS}}, [], [0, 1]),
        (ALONE, OTHER_WEIGHTS, ["ranks-differ"], [0, 1]),
        (SHARED, {}, ["same-data"], [0, 1]),
        ({"inputs": dict.fromkeys(STEPS, 1.0)}, {}, [], [0, 1]),
        ({"orders": [7, 7]}, {}, ["same-order"], [0, 1]),
        ({"orders": [7]}, {}, [], [0, 1]),
        ({"syncs_an_update": 4}, {}, ["needless-sync"], [0, 1]),
        (ALONE | SHARED | {"moves_tensors": True}, OTHER_WEIGHTS, [], [0]),  # a model split by hand
        (ALONE | {"moves_tensors": True, "sends_messages": True}, OTHER_WEIGHTS, [], None),
    ],
)
def test_mistakes_and_the_ranks_whose_samples_count(both, second, codes, counted):
    ranks = [honest(0, **both), honest(1, **both | second)]
    assert (list(mistakes(ranks)), counted_ranks(ranks)) == (codes, counted)


def test_ranks_of_other_groups_rightly_share_their_data_and_hold_other_weights():
    ranks = []
    for rank in range(4):
        inputs = {step: step + rank // 2 / 10 for step in STEPS}
        weights = OTHER_WEIGHTS if rank % 2 else {}
        ranks.append(honest(rank, 4, peers=[rank % 2, rank % 2 + 2], inputs=inputs, **weights))
    assert (mistakes(ranks), counted_ranks(ranks)) == ({}, [0, 2])


def waiting(*waits_of_ranks):
    return [
        RankUse(facts=honest(rank, waits={step: (wait(step), 0.0) for step in STEPS}))
        for rank, wait in enumerate(waits_of_ranks)
    ]


def test_the_rank_that_waits_least_is_the_slow_one_unless_ranks_take_turns_or_it_is_rare():
    assert straggler(waiting(lambda _: 0.02, lambda _: 0.001, lambda _: 0.02), 0.03)[0] == 1
    assert not straggler(waiting(lambda _: 0.02, lambda _: 0.001), 0.3)
    assert not straggler(waiting(lambda n: 0.02 * (n % 3 > 0), lambda n: 0.02 * (not n % 3)), 0.03)
    assert not straggler(waiting(lambda _: 0, lambda step: 1.0 * (step == 9)), 0.06)


@given(st.lists(st.floats(0, 1), min_size=2, max_size=5), st.floats(0, 1))
def test_a_wait_splits_into_the_last_arrivals_and_the_rest(arrivals, communication_s):
    last = max(arrivals)
    ranks = waiting(*(lambda _, own=own: last - own + communication_s for own in arrivals))
    found = split_waits([one.facts for one in ranks])
    assert found.communication_s == pytest.approx(communication_s)
    assert found.waiting_s == pytest.approx(last - median(sorted(arrivals)[:-1]), abs=1e-9)


def test_the_loss_in_scaling_is_split():
    one, two = (
        made_up([s], subject="train", own_axes=(("n", n),)) for n, s in ((1, 0.01), (2, 0.01))
    )
    two.ranks, two.rounds[0].usage.ranks = 2, waiting(lambda _: 0.005, lambda _: 0.001)
    rows = results_of(store("run", [one, two])).rows
    assert [row.scaling_efficiency for row in rows] == pytest.approx([1, 0.5])
    (line,) = next(scaling_answer(rows)).lines
    assert "10% goes to communication, 40% to waiting for a slower rank" in line
    assert "Another" not in line, "the slow rank's own delay is no other cause"
