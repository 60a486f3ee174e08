"""Compares two learning rate schedules beyond the steps that were trained."""

import itertools
import math
import sys
from bisect import bisect_right
from operator import itemgetter

import numpy as np

from benchbed.observer.objects import instances
from benchbed.spec.training import Schedule, Training, last_common_step
from benchbed.subjects.equivalence.inquiry import Inquiry

_SAME_RATE = 1e-4
_NEGLIGIBLE = 1e-6  # of the highest rate
_KERAS_STEPS = np.unique(np.geomspace(1, 1e7, 400).round()).astype(int).tolist()


def keras_schedule(last_step: int) -> Schedule | None:
    """A Keras schedule is a function of the step. It is slow to call, so it is sampled."""
    keras = sys.modules.get("keras")
    if keras is None:
        return None
    kind = keras.optimizers.schedules.LearningRateSchedule
    found = instances(kind)
    if not found:
        return None
    rates = []
    for step in _KERAS_STEPS[max(0, bisect_right(_KERAS_STEPS, last_step) - 1) :]:
        updates = keras.ops.convert_to_tensor(step - 1)
        try:
            rates.append((step, sum(float(one(updates)) for one in found) / len(found)))
        except Exception:  # a user's own schedule may accept only the optimiser's variable
            break
    return Schedule(rates=rates, last_step=rates[-1][0]) if rates else None


def other_schedule(inquiry: Inquiry) -> str | None:
    """The difference, if there is one. What was compared goes into the inquiry's remarks."""
    leader, candidate = inquiry.leader, inquiry.candidate
    schedules = [trace.schedule for trace in (leader, candidate) if trace.schedule]
    if not schedules or inquiry.is_port or candidate.is_first_steps_only:
        return None
    first = max(last_common_step(leader, candidate) + 1, *(one.rates[0][0] for one in schedules))
    # Two honest ways to write one schedule may differ after it has ended.
    last = leader.planned_steps or max(map(_end_of, schedules))
    last = min(last, *(one.last_step for one in schedules))
    changes = {step for one in schedules for step, _ in one.rates if first <= step <= last}
    if not changes:
        return None
    if not (leader.schedule and candidate.schedule):
        who = "the baseline" if leader.schedule else "this version"
        inquiry.accept(
            Training.UNKNOWN,
            f"Only {who} has a scheduler, which changes the learning rate at step "
            f"{min(changes):,}. The other may do that by hand, but was not followed so far.",
        )
        return None

    negligible = _NEGLIGIBLE * max(rate for _, rate in leader.schedule.rates)
    for step in sorted({first, *changes}):
        theirs, mine = _rate_at(leader.schedule, step), _rate_at(candidate.schedule, step)
        if not math.isclose(mine, theirs, rel_tol=_SAME_RATE, abs_tol=negligible):
            condition = "" if leader.planned_steps else ", if the training gets that far"
            return (
                f"At step {step:,}, its scheduler gives a learning rate of {mine:.5g} against "
                f"{theirs:.5g}{condition}."
            )
    inquiry.remarks.append(f"Run ahead without training, the schedules agree up to step {last:,}.")
    return None


def _rate_at(schedule: Schedule, step: int) -> float:
    return schedule.rates[bisect_right(schedule.rates, step, key=itemgetter(0)) - 1][1]


def _end_of(schedule: Schedule) -> int:
    """The step at which the rate has come all the way down from its peak."""
    rates = [rate for _, rate in schedule.rates]
    highest = max(rates)
    # These rates begin mid-run, so a cosine's rise after its end may hold the highest of them.
    for (_, before), (step, rate) in itertools.pairwise(schedule.rates):
        if rate <= _NEGLIGIBLE * highest < before:
            return step
    peak = next(at for at, rate in enumerate(rates) if rate >= (1 - _SAME_RATE) * highest)
    lowest = max(0.0, min(rates[peak:])) + _NEGLIGIBLE * highest
    return next(step for step, rate in schedule.rates[peak:] if rate <= lowest)
