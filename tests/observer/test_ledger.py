"""The ledger's peak, its roles and its leaks, from made-up allocations."""

from hypothesis import given
from hypothesis import strategies as st

from benchbed.observer.memory.ledger import Ledger, Line, Origin


@given(st.lists(st.integers(-9, 9).filter(bool), min_size=1, max_size=700))
def test_the_peak_is_the_highest_level_and_the_course_reaches_it(changes):
    ledger, alive, most = Ledger(), {}, 0
    for change in changes:
        if change > 0:
            address = min(set(range(len(alive) + 1)) - set(alive))  # addresses are used again
            alive[address] = change
            ledger.make(address, change, Origin("forward", 1))
        elif alive:
            address = list(alive)[change % len(alive)]
            del alive[address]
            ledger.free(address)
        most = max(most, sum(alive.values()))
    peak = ledger.peak()
    if not most:
        assert peak is None
        return
    assert peak["bytes"] == sum(peak["parts"].values()) == most
    assert max(sum(point["parts"].values()) for point in peak["course"]) == most


def test_what_outlives_the_forward_pass_is_an_activation_and_what_came_before_is_data():
    ledger, origin = Ledger(), Origin("forward", 1)
    ledger.make(1, 100, origin)
    ledger.begin_call(has_gradients=True)
    ledger.make(2, 20, origin)
    ledger.make(3, 3, origin)
    ledger.free(3)
    ledger.end_call(has_gradients=True)
    assert ledger.peak()["parts"] == {"data": 100, "activations": 20, "temporaries": 3}


def test_a_queue_of_a_fixed_length_is_no_leak():
    ledger = Ledger()
    for step in range(1, 21):
        ledger.make(step, 8, Origin("forward", step, line=Line("a.py", 1, "leaks")))
        ledger.make(100 + step, 50, Origin("forward", step, line=Line("a.py", 2, "queues")))
        ledger.free(100 + step - 5)
    assert ledger.peak()["kept"] == {(Line("a.py", 1, "leaks"), None): 8}
