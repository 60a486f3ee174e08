"""The verdict on the first steps, whose tensors were compared."""

import math
import statistics

from benchbed.spec.training import (
    Trace,
    Training,
)
from benchbed.subjects.equivalence import causes, tensors
from benchbed.subjects.equivalence.inquiry import (
    CLEAR_FACTOR,
    GROSS,
    LOW_FLOOR,
    NO_YARDSTICK,
    Inquiry,
)
from benchbed.subjects.equivalence.tensors import Excess, Part

# The floors of the relative limits in float32. Updates that are not made from the same gradients
# get a wider one, because Adam magnifies the rounding of a small gradient.
_FLOORS: dict[Part, float] = {"gradients": 2e-5, "outputs": 2e-5, "updates": 2e-3}
_FAR = 100  # times a limit
_SIZE_FLOOR = 0.15
_NOT_REPEATABLE = (
    "Two runs of the baseline differ as much as a fault would. Seed every random generator that "
    "it uses."
)


def judge_first_steps(inquiry: Inquiry) -> str | None:
    """The difference, if there is one. What is left in doubt goes into the inquiry."""
    leader, candidate, part = inquiry.leader, inquiry.candidate, inquiry.part
    wrong_updates = tensors.exact_update_excesses(leader, candidate) if inquiry.is_exact else []
    found: list[Excess] = []
    yardsticks: list[Trace] = []
    for allowance, yardsticks in inquiry.stages(for_curves=False):
        floor = max(_FLOORS[part], LOW_FLOOR * allowance.rounding)
        limits = tensors.limits(leader, part, floor, yardsticks)
        found = tensors.excesses(leader, candidate, part, limits)
        if wrong_updates:  # once the weights differ, so do all later gradients
            found = [one for one in found if one.step <= wrong_updates[0].step]
        if not found:
            inquiry.tensors_are_sharp = not tensors.is_blind(limits)
            inquiry.accept(allowance.verdict, allowance.remark)
            break
        if _is_rescaled(inquiry, found[0]):
            break
        worst = max(one.error - _FAR * one.limit for one in found)
        inquiry.is_far_off = bool(yardsticks) and worst > GROSS

    if found and not (yardsticks or _is_rescaled(inquiry, found[0]) or _is_gross(found)):
        unjudged = causes.describe_excess(leader, candidate, found).partition(", where")[0]
        inquiry.accept(Training.UNKNOWN, f"{unjudged}. {NO_YARDSTICK}")
        found = []
    if found or wrong_updates:
        return causes.describe_excess(leader, candidate, found or wrong_updates)
    if inquiry.verdict == Training.SAME and not inquiry.tensors_are_sharp:
        inquiry.accept(Training.UNKNOWN, _NOT_REPEATABLE)
    return (
        _other_size(inquiry, yardsticks)
        or (causes.same_optimizer_changed(leader, candidate) if inquiry.is_exact else None)
        or _other_dropout(inquiry)
    )


def _is_rescaled(inquiry: Inquiry, first: Excess) -> bool:
    """Neither rounding nor another random number multiplies every tensor by one factor."""
    factor = tensors.common_scale(inquiry.leader, inquiry.candidate, first.part, first.step)
    return factor is not None and abs(factor - 1) > CLEAR_FACTOR


def _other_size(inquiry: Inquiry, yardsticks: list[Trace]) -> str | None:
    """Where rounding changes a gradient's direction entirely, it still keeps its size."""

    def log_ratios(follower: Trace) -> list[float]:
        ratios = tensors.size_ratios(inquiry.leader, follower, inquiry.part).values()
        return [math.log(max(ratio, 1e-9)) for ratio in ratios] or [0.0]

    spread = max((abs(one) for trace in yardsticks for one in log_ratios(trace)), default=0)
    change = statistics.median_low(log_ratios(inquiry.candidate))
    if inquiry.tensors_are_sharp or abs(change) <= _SIZE_FLOOR + 2 * spread:
        return None
    return (
        f"In {inquiry.first_steps()}, its {inquiry.part} are {math.exp(change):.3g} times as large."
    )


def _other_dropout(inquiry: Inquiry) -> str | None:
    sentence = (
        None if inquiry.is_port else causes.changed_dropout(inquiry.leader, inquiry.candidate)
    )
    return sentence and f"At step {inquiry.leader.first_step}, the layers differ. {sentence}"


def _is_gross(found: list[Excess]) -> bool:
    return statistics.median(one.error for one in found) > GROSS
