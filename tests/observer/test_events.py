"""Patches, events and the cutting of a run into steps, without any framework."""

import pytest

import benchbed
from benchbed.observer.events import FunctionCalls, subscribe
from benchbed.observer.finder import StepFinder, Steps
from benchbed.observer.marks import MarkedSteps
from benchbed.observer.patches import Patches


@pytest.fixture
def library():
    class Base:
        def inherited(self):
            return "inherited"

    class Library(Base):
        def double(self, number):
            return 2 * number

    return Library


def test_a_function_cannot_be_patched_twice(library):
    first = Patches()
    first.replace(library, "double", print)
    with pytest.raises(RuntimeError, match="double is already patched"):
        Patches().wrap(library, "double", print)
    first.undo()


def test_undoing_restores_own_and_inherited_functions(library):
    before = dict(vars(library))
    patches = Patches()
    for name in ("double", "inherited"):
        patches.wrap(library, name, lambda *_: "patched")
    assert (library().double(2), library().inherited()) == ("patched", "patched")
    patches.undo()
    assert dict(vars(library)) == before


def test_undoing_keeps_the_users_own_patch_and_switches_ours_off_beneath_it(library):
    patches = Patches()
    patches.wrap(library, "double", lambda *_: 0)
    ours = library.double
    library.double = lambda self, number: ours(self, number) + 1
    patches.undo()
    assert library().double(2) == 5


def test_a_function_is_patched_once_and_only_while_it_has_subscribers(library):
    original = library.double
    calls = FunctionCalls(library, "double")
    seen = []
    with subscribe({calls.before: lambda _, number: seen.append(number)}):
        with subscribe({calls.after: lambda result, *_: seen.append(result)}):
            assert library.double.__wrapped__ is original
            library().double(2)
        library().double(3)
    assert seen == [2, 4, 3]
    assert library.double is original


def test_a_mark_takes_the_lead_from_a_frameworks_finder():
    steps = Steps()
    framework = StepFinder(steps)
    marks = MarkedSteps(steps)
    ended = []
    with marks.subscriptions, subscribe({steps.ended: ended.append}):
        steps.end(framework)
        benchbed.mark(0.5, samples=3)
        steps.end(framework)
    benchbed.mark(0.5, samples=4)
    assert [(step.losses, step.samples) for step in ended] == [([], None), ([0.5], 3)]


def test_a_mark_with_no_number_for_its_loss_is_a_misuse_and_no_step():
    steps = Steps()
    mistakes = []
    with MarkedSteps(steps).subscriptions, subscribe({steps.misused: mistakes.append}):
        benchbed.mark("low")
    assert mistakes == ["benchbed.mark was given str as the loss, which must be one number"]
    assert steps.count == 0
