"""What `profile --memory` finds at the peak."""

import sys

import pytest
from helpers import ROOT, cli, needs
from hypothesis import given
from hypothesis import strategies as st

import benchbed
from benchbed.observer.holdings import Holding, Ledger

SCRIPT = ROOT / "tests/scripts/fills_memory.py"
WEIGHTS = 2 * (32 * 32 + 32) + 32 * 1000 + 1000
LOGITS = 256 * 1000 * 4


def line_with(comment):
    lines = SCRIPT.read_text().splitlines()
    return f"{SCRIPT.name}:{next(n for n, line in enumerate(lines, 1) if comment in line)}"


def peak_of(*words):
    script = benchbed.script([sys.executable, str(SCRIPT), *words])
    return benchbed.profile(script, memory=True, backend="torch", device="cpu").attrs["peak"]


@needs("torch")
@pytest.mark.internals
def test_the_roles_match_a_hand_count():
    peak = peak_of()
    roles = peak["roles"]
    assert roles["weights"] == roles["gradients"] == 4 * WEIGHTS
    assert roles["optimizer"] == 8 * WEIGHTS + 6 * 4, "two moments, and a count of steps a tensor"
    assert roles["data"] == pytest.approx(256 * 32 * 4 + 256 * 8, abs=64)
    # The logits, their log-softmax and the gradient of each, and the outputs of two blocks.
    assert roles["activations"] == pytest.approx(2 * LOGITS + 2 * 256 * 32 * 4, abs=64)
    assert roles["temporaries"] == pytest.approx(2 * LOGITS, abs=64)
    assert (sum(roles.values()), peak["phase"], peak["kept"]) == (peak["bytes"], "backward", {})
    assert peak["modules"]["blocks.*.1"] == 2 * 256 * 32 * 4


@needs("torch")
def test_evaluation_with_gradients_and_a_list_of_losses_are_traced_to_their_lines():
    peak = peak_of("evaluates", "keeps")
    assert peak["phases"]["evaluation"] > 2 * peak["phases"]["backward"]
    assert peak["roles"]["activations"] > 8 * LOGITS
    assert next(iter(peak["lines"])).endswith(f"called from {line_with('the evaluating line')}")
    assert peak["kept"] == {line_with("the line of the loss"): 4}


@needs("torch")
def test_logits_in_float32_are_traced_to_their_line_under_a_launcher():
    text = cli(
        "profile", "--memory", "--", "bash", "-c", f"{sys.executable} {SCRIPT} widens"
    ).stdout
    assert f"1000 KiB  {line_with('the widening line')}" in text.replace(",", "")


@given(st.lists(st.integers(-9, 9).filter(bool), min_size=1))
def test_the_peak_is_the_highest_level(changes):
    ledger, alive, most = Ledger(), [], 0
    for change in changes:
        if change > 0:
            alive.append(Holding(change, "data", "forward"))
            ledger.add(alive[-1])
        elif alive:
            ledger.free(alive.pop(change % len(alive)))
        most = max(most, sum(one.size for one in alive))
    peak = ledger.peak()
    assert peak["bytes"] == peak["roles"]["data"] == most
