"""The verdict on the curves that follow the first steps."""

import math
import statistics
from collections.abc import Iterator

from benchbed.spec.training import (
    ROUNDING,
    Trace,
    Training,
    Variation,
)
from benchbed.subjects.equivalence import curves
from benchbed.subjects.equivalence.inquiry import (
    CLEAR_FACTOR,
    FLOAT32,
    GROSS,
    LOW_FLOOR,
    NO_YARDSTICK,
    Allowance,
    Inquiry,
)

_CURVE_FLOOR, _UPDATE_SIZE_FLOOR = 1e-3, 0.02
_RANDOM_FLOOR = 0.1  # for curves that differ in their random numbers too
_LAST_STEPS = 10
_RESCALED_LOSS = (
    "The updates agree, but the loss is {factor:.3g} times as large. Adam would hide gradients "
    "that are scaled so, and benchbed sees gradients only in torch's optimisers."
)
_OTHER_DRAWS = (
    "The two draw different random numbers in that step, so they may have other batches, or only "
    "other noise."
)
_ALIGN = "For a verdict, give both the same weights and batches, and no dropout."


def judge_later_steps(inquiry: Inquiry, has_tensors: bool) -> str | None:
    """The difference, if there is one. What is left in doubt goes into the inquiry."""
    leader, candidate = inquiry.leader, inquiry.candidate
    if not leader.trains:
        return None
    if candidate.is_paired and (gap := curves.learning_rate_gap(leader, candidate)):
        return (
            f"At step {leader.first_step + gap.index}, the learning rate is {gap.own:.5g} "
            f"against {gap.baselines:.5g}, so look at the schedule."
        )
    precision = inquiry.lowest_precision(with_tf32=True)
    if precision == "tf32":
        inquiry.accept(Training.CLOSE, f"Rounding to {precision} explains the small differences.")
    if precision in ("float32", "float64") and (jump := curves.sudden_gap(leader, candidate)):
        sentence = _describe_gap(inquiry, "the loss", jump)
        sentence += " Until then, the losses are exactly equal."
        if leader.step_draws[jump.index] == candidate.step_draws[jump.index]:
            return sentence + _describe_ends(inquiry, candidate.losses)
        inquiry.accept(Training.UNKNOWN, f"{sentence} {_OTHER_DRAWS}")
    factor = curves.loss_factor(leader, candidate, max(1e-3, LOW_FLOOR * ROUNDING[precision]))
    if not has_tensors:
        return _judge_losses_alone(inquiry, factor)
    if not inquiry.tensors_are_sharp:
        factor = 1.0
    elif factor and not inquiry.is_exact and abs(factor - 1) > CLEAR_FACTOR:
        inquiry.accept(Training.UNKNOWN, _RESCALED_LOSS.format(factor=factor))
    elif factor != 1 and not inquiry.is_exact:
        factor = None  # as when a penalty has moved from the optimiser into the loss
    if factor is None and any(leader.losses):
        inquiry.remarks.append("They report their losses differently, so those were left out.")
    inquiry.compares_losses = factor is not None
    return _first_gap(inquiry, factor, inquiry.stages(for_curves=True))


def _judge_losses_alone(inquiry: Inquiry, factor: float | None) -> str | None:
    leader, candidate = inquiry.leader, inquiry.candidate
    if factor not in (None, 1.0) and len(leader.steps) > 2 and not 0.9 < (factor or 1) < 1.1:
        return (
            f"From step {leader.first_step} on, its loss is {factor:.3g} times as large. It "
            "may be a sum in one version and a mean in the other."
        )
    inquiry.compares_losses = True
    rounding = ROUNDING[inquiry.lowest_precision(with_tf32=False)]
    tolerance = max(1e-5, LOW_FLOOR * rounding)
    has_same_loss = math.isclose(candidate.losses[0], leader.losses[0], rel_tol=tolerance)
    has_same_weights = _have_same_norms(leader, candidate, tolerance)
    if has_same_loss and (has_same_weights or rounding == FLOAT32):
        if rounding > FLOAT32:
            inquiry.accept(Training.CLOSE, "")
        return _first_gap(inquiry, 1.0, inquiry.stages(for_curves=True))

    why = "The two start from different weights"
    if has_same_weights:
        why = "The two start from the same weights, but from different batches or dropout masks"
    inquiry.accept(Training.UNKNOWN, f"{why}, so only a large difference could show. {_ALIGN}")
    varied = (inquiry.vary(Variation(seed_offset=n, keeps_own_start=True)) for n in (1, 2))
    others = [trace for trace in varied if trace and trace.losses[:1] != leader.losses[:1]]
    if len(others) < 2:
        return None
    yardsticks = [trace.losses for trace in others]
    gap = curves.first_gap(leader.losses, candidate.losses, yardsticks, _RANDOM_FLOOR)
    return gap and f"{_describe_gap(inquiry, 'the loss', gap)} {why}, which does not explain that."


def _first_gap(
    inquiry: Inquiry, factor: float | None, stages: Iterator[tuple[Allowance, list[Trace]]]
) -> str | None:
    """The candidate's losses are divided by `factor`, or left out if it is None."""
    leader, candidate = inquiry.leader, inquiry.candidate
    losses = [loss / factor for loss in candidate.losses] if factor else []
    sentence, yardsticks, error = None, list[Trace](), 0.0
    for allowance, yardsticks in stages:
        floor = max(_CURVE_FLOOR, LOW_FLOOR * allowance.rounding)
        name, others = "the loss", [trace.losses for trace in yardsticks]
        gap = curves.first_gap(leader.losses, losses, others, floor)
        if gap is None:
            name = f"the size of the update of {leader.watched}"
            sizes = [trace.update_sizes for trace in yardsticks]
            floor += _UPDATE_SIZE_FLOOR
            gap = curves.first_gap(leader.update_sizes, candidate.update_sizes, sizes, floor)
        if gap is None:
            inquiry.accept(allowance.verdict, allowance.remark)
            if drift := curves.tolerated_drift(leader.losses, losses):
                inquiry.remarks.append(
                    f"From step {leader.first_step + drift[0]:,} on, the losses differ by up to "
                    f"{drift[1]:.0%} of their mean. Rounding can do that here, so only a larger "
                    "change would show in those steps."
                )
            return None
        sentence = _describe_gap(inquiry, name, gap)
        if name == "the loss":
            sentence += _describe_ends(inquiry, losses)
        error = abs(gap.own - gap.baselines) / max(abs(gap.baselines), 1e-30)
    if yardsticks or error > GROSS:
        return sentence
    inquiry.accept(Training.UNKNOWN, f"{sentence} {NO_YARDSTICK}")
    return None


def _describe_gap(inquiry: Inquiry, name: str, gap: curves.Gap) -> str:
    step = inquiry.leader.first_step + gap.index
    return f"At step {step}, {name} is {gap.own:.4g} against {gap.baselines:.4g}."


def _describe_ends(inquiry: Inquiry, losses: list[float]) -> str:
    count = min(len(losses), len(inquiry.leader.losses))
    if count < 2 * _LAST_STEPS:
        return ""
    mine, theirs = (
        statistics.fmean(curve[count - _LAST_STEPS : count])
        for curve in (losses, inquiry.leader.losses)
    )
    step = inquiry.leader.first_step + count - 1
    return f" By step {step:,}, it is about {mine:.3g} against {theirs:.3g}."


def _have_same_norms(leader: Trace, candidate: Trace, tolerance: float) -> bool:
    """Frameworks split and transpose their weights differently, which keeps the total norm."""
    mine, theirs = (
        math.hypot(*(info.norm for info in trace.weights.values() if not info.is_state))
        for trace in (candidate, leader)
    )
    return bool(theirs) and math.isclose(mine, theirs, rel_tol=tolerance)
