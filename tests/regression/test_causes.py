"""How two profiles are turned into the causes of a regression."""

from pathlib import Path

import pytest

from benchbed.regression.causes import (
    Cause,
    in_a_usual_step,
    memory_causes,
    operator_causes,
    peak_causes,
    time_causes,
    with_waits,
)
from benchbed.regression.charging import Block
from benchbed.regression.explain import Explanation, describe_share
from benchbed.regression.moves import Tree
from benchbed.regression.trees import changed_lines
from benchbed.spec.memory import HeldAt, MemoryPeak
from benchbed.spec.protocol import MemoryLine, TimeSample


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


def test_a_new_function_is_charged_with_the_model_that_it_calls_unless_the_call_was_moved():
    def forward(seconds, steps, *callers):
        frames = [("train.py", 9, "main"), *(("train.py", 4, name) for name in callers)]
        return TimeSample("forward", "model.py", 2, "forward", seconds, list(steps), frames)

    usual = forward(0.1, range(400))
    head = side(".", usual, forward(0.2, range(0, 400, 50), "evaluate"))
    (cause,) = time_causes([side(".", usual), head], 0.002, lambda _: {4})
    assert (cause.function, cause.is_changed, cause.period) == ("evaluate", True, 50)
    head = side(".", forward(0.15, range(400), "train_step"))
    (cause,) = time_causes([side(".", usual), head], 0.0005, lambda _: {4})
    assert (cause.function, cause.amount) == ("forward", pytest.approx(0.0005))


def test_the_backward_pass_follows_the_changed_loss_that_makes_it_slower():
    backward = TimeSample("backward", "train.py", 9, "main", 0.3)
    loss = TimeSample("everything else", "train.py", 4, "criterion", 0.1)
    found = time_causes([side("."), side(".", backward, loss)], 0.004, lambda _: {4})
    assert [one.function for one in found] == ["criterion", "main"]


def test_lines_that_add_up_to_more_than_the_slowdown_say_so():
    assert "add up to 129%" in describe_share(1.29, on_gpu=False)
    assert "the GPU work at the same time" in describe_share(2.04, on_gpu=True)
    assert "nearly all" in describe_share(1.02, on_gpu=False)
    assert "about 60%" in describe_share(0.6, on_gpu=False)


def test_the_last_steps_result_is_no_leak_and_rare_work_is_not_that_of_a_usual_step():
    def profile(steps, **totals):
        return [
            MemoryLine(
                file="train.py",
                line=1,
                function=name,
                bytes_per_step=allocated / steps,
                allocs_per_step=1,
                held_bytes_per_step=held / steps,
            )
            for name, (allocated, held) in totals.items()
        ]

    short = profile(4, rebinds=(400, 100), leaks=(400, 400), evaluates=(4, 0))
    long = profile(12, rebinds=(1200, 100), leaks=(1200, 1200), evaluates=(9000, 600), saves=(9, 9))
    found = in_a_usual_step(short, long, (4, 12))
    assert {one.function: (one.bytes_per_step, one.held_bytes_per_step) for one in found} == {
        "rebinds": (100, 0),
        "leaks": (100, 100),
        "evaluates": (1, 0),
    }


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


def extracted_loop():
    old = source("old/fit.py", "out = self.model(x)", "loss.backward()", "log()")
    body = "out = model(x)", "loss.backward()", "check = model(held_out).argmax(1)"
    return old, source("new/fit.py", *body, "log()", "step(x)")


def test_a_loops_body_that_was_extracted_is_charged_only_with_what_it_has_gained():
    def forward(*callers):
        return TimeSample("forward", "model.py", 1, "forward", 0.1, [], list(callers))

    old, new = extracted_loop()
    base = side("old", forward((old, 1, "fit")), TimeSample("backward", old, 2, "fit", 0.3))
    fit = new, 5, "fit"
    backward = TimeSample("backward", new, 2, "step", 0.3, [], [fit])
    head = side("new", forward(fit, (new, 1, "step")), backward, forward(fit, (new, 3, "step")))
    (cause,) = time_causes([base, head], 0.001, lambda _: {1, 2, 3, 5})
    assert (cause.function, cause.line, cause.amount) == ("step", 3, pytest.approx(0.001))


def test_a_loops_body_that_was_extracted_is_charged_only_with_the_memory_that_it_has_gained():
    def profile(root, file, *lines):
        return Tree(Path(root).resolve()), [HeldAt(file, *line) for line in lines]

    old, new = extracted_loop()
    base = profile("old", old, (2, "fit", 900), (3, "fit", 10))
    head = profile("new", new, (2, "step", 900), (3, "step", 200), (4, "fit", 10))
    (cause,) = memory_causes([base, head], "allocated", 100, lambda _: set())
    assert (cause.function, cause.line, cause.amount) == ("step", 3, 200)


def test_a_new_class_around_a_librarys_model_is_charged_only_with_what_it_adds():
    old, new = (source(f"{root}/train.py", "out = model(x)") for root in ("old", "new"))
    base = side("old", TimeSample("forward", old, 1, "fit", 0.3))

    def amounts(seconds):
        wrapper = TimeSample("forward", "net.py", 5, "forward", seconds, [], [(new, 1, "fit")])
        found = time_causes([base, side("new", wrapper)], 0.001, lambda _: {5})
        return [(one.function, one.amount) for one in found]

    assert amounts(0.3) == []
    assert amounts(0.4) == [("forward", pytest.approx(0.001))]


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
    assert [one.amount for one in operator_causes(traces, 1.5)] == [1.5]


def test_an_operator_is_part_of_the_lines_above_it_only_if_there_are_any():
    line = Cause(kind="time", amount=0.001, phase="forward", file="a.py", line=1, function="f")
    operator = Cause(kind="operator", amount=0.001, name="aten::sort")
    assert Explanation(headline="", causes=[line, operator]).lines()[1].startswith("of which one")
    assert Explanation(headline="", causes=[operator]).lines()[0].startswith("one operator")


def test_a_higher_peak_is_charged_to_its_role_its_module_and_its_line():
    def side(root, file, function, activations, in_head):
        lines = [HeldAt(file, 2, function, 900), HeldAt(file, 3, function, activations - 900)]
        peak = MemoryPeak(
            bytes=500 + activations,
            parts={"weights": 500, "activations": activations},
            modules={"body": 1000, "head": in_head},
            lines=lines,
        )
        return Tree(Path(root).resolve()), peak

    old, new = extracted_loop()
    sides = [side("old", old, "fit", 1000, 500), side("new", new, "step", 1800, 1300)]
    found = peak_causes(sides, 800, lambda _: {3})
    assert [(one.kind, one.name or one.line, one.amount) for one in found] == [
        ("role", "activations", 800),
        ("module", "head", 800),
        ("peak", 3, 800),
    ]
    assert not peak_causes(sides, 10**6, lambda _: {3}), "it explains too little of the rise"
