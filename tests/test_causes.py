"""How two profiles are turned into the causes of a regression."""

from pathlib import Path

import pytest

from benchbed.regression.causes import Block, Cause, Tree, operator_causes, time_causes, with_waits
from benchbed.regression.trees import changed_lines
from benchbed.spec.protocol import TimeSample


def test_a_new_call_of_an_old_function_is_charged_to_the_line_that_calls_it():
    def blocks(*samples):
        return Tree(Path("/tree")), [Block(10, list(samples))] * 4

    loop, accuracy = ("/tree/train.py", 9, "<module>"), ("/tree/train.py", 4, "accuracy")
    forward = TimeSample("forward", "/tree/model.py", 2, "forward", 1.0, [], [loop])
    usual = TimeSample("everything else", *accuracy, 0.01, [], [loop])
    extra = TimeSample("forward", "/tree/model.py", 2, "forward", 1.0, [], [loop, accuracy])
    backward = TimeSample("backward", *loop, 1.5)
    sides = blocks(forward, usual), blocks(forward, usual, extra, backward)
    found = time_causes(sides, 0.25, lambda _: {4})
    assert [(one.function, one.is_changed) for one in found] == [
        ("accuracy", True),
        ("<module>", False),
    ]
    assert time_causes([sides[0], sides[0]], 0.25, lambda _: set()) == []


def side(root, *samples):
    return Tree(Path(root).resolve()), [Block(100, list(samples))] * 4


def source(path, *lines):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("\n".join(lines))
    return str(Path(path).resolve())


def test_a_second_call_of_a_function_is_charged_to_its_line_and_an_edited_call_is_not():
    old = source("old/train.py", "evaluate(model)", "model(x)")
    new = source("new/train.py", "evaluate(model)", "model(x)", "evaluate(model)")

    def evaluation(file, line, seconds, steps):
        return TimeSample("forward", file, 2, "evaluate", seconds, steps, [(file, line, "main")])

    base, usual = side("old", evaluation(old, 1, 0.1, [1])), evaluation(new, 1, 0.1, [1])
    loop = TimeSample("backward", new, 2, "main", 0.01, list(range(400)))
    head = side("new", usual, loop, evaluation(new, 3, 0.4, list(range(0, 400, 25))))
    (cause,) = time_causes([base, head], 0.004, lambda _: {3})
    assert (cause.function, cause.line, cause.period) == ("main", 3, 25)
    (cause,) = time_causes([base, side("new", evaluation(new, 1, 0.5, [1]))], 0.004, lambda _: {1})
    assert cause.function == "evaluate"


@pytest.mark.parametrize(("file", "function"), [("moved.py", "work"), ("model.py", "renamed")])
def test_a_moved_or_renamed_function_is_charged_only_with_what_it_has_gained(file, function):
    old = source("old/model.py", "heavy()")
    new = source(f"new/{file}", "heavy()", "extra()")
    base = side("old", TimeSample("forward", old, 1, "work", 1.0))
    samples = [
        TimeSample("forward", new, *place) for place in ((1, function, 1), (2, function, 0.2))
    ]
    changed = changed_lines([Path(source("old/other.py", "pass")), Path(old)], Path(new))
    (cause,) = time_causes([base, side("new", *samples)], 0.002, lambda _: changed)
    assert (cause.line, cause.amount, changed) == (2, pytest.approx(0.002), {2})


def test_a_line_that_waits_for_the_gpu_is_charged_only_with_what_extra_work_does_not_explain():
    def cause(function, amount, is_changed=True):
        place = {"file": "train.py", "function": function, "is_changed": is_changed}
        return Cause(kind="time", amount=amount, phase="forward", **place)

    def causes(work, as_it_runs):
        return [(c.function, c.phase, c.amount) for c in with_waits(work, as_it_runs, 10)]

    kernel, waiting = cause("normalise", 6), "waiting for the GPU"
    assert causes([], [cause("add_loss", 25)]) == [("add_loss", waiting, 10)]
    assert causes([kernel], [cause("add_loss", 25)])[1] == ("add_loss", waiting, 4)
    # An old wait takes in a new kernel's time, and work on the host shows in both profiles.
    for as_it_runs in (cause("log", 10, is_changed=False), kernel):
        assert causes([kernel], [as_it_runs]) == [("normalise", "forward", 6)]


def test_an_operator_must_have_grown_in_every_trace():
    def trace(**seconds):
        fields = {"kind": "operator", "calls_per_step": 1}
        return [{"name": name, "self_s_per_step": one} | fields for name, one in seconds.items()]

    base = trace(mm=1, sort=1)
    traces = [(base, trace(mm=9, sort=3)), (base, trace(mm=1, sort=4))]
    assert [(one.name, one.amount) for one in operator_causes(traces, 2)] == [("sort", 2)]
