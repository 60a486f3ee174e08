"""The verdict on a candidate's run, from the leader's and from harmless variations of that."""

import math
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from benchbed.spec.training import (
    NOT_FINITE,
    ROUNDING,
    Comparison,
    Start,
    Trace,
    Training,
    Variation,
)
from benchbed.subjects.equivalence import causes, curves, tensors
from benchbed.subjects.equivalence.tensors import Excess, Part

# Runs the baseline with a variation, or gives None if it cannot be run so.
Vary = Callable[[Variation], Trace | None]

_FLOAT32 = ROUNDING["float32"]
# The floors of the relative limits in float32. Updates that are not made from the same gradients
# get a wider one, because Adam magnifies the rounding of a small gradient.
_FLOORS: dict[Part, float] = {"gradients": 2e-5, "outputs": 2e-5, "updates": 2e-3}
_CURVE_FLOOR, _UPDATE_SIZE_FLOOR = 1e-3, 0.02
_LOW_FLOOR = 8  # roundings, in a lower precision
_RANDOM_FLOOR = 0.1  # for curves that differ in their random numbers too
_GROSS = 0.3  # an error that needs no yardstick
_FAR = 100  # times a limit
_SIZE_FLOOR = 0.15
_CLEAR_FACTOR = 0.05  # a common factor that is further than this from 1

_IN_FLOAT64 = Variation(in_float64=True, takes_curve=False)
# It flips more ReLUs than rounding does, and it works in every framework.
_JUST_ABOVE_ROUNDING = Variation(weight_noise=8 * _FLOAT32, takes_curve=False)
_CURVE_NOISE = 1e-5
_LAST_STEPS = 10


class _Allowance(NamedTuple):
    """One explanation for differences. Each later one allows more than those before it."""

    verdict: Training
    rounding: float
    variations: list[Variation]  # each is run only if those before it do not suffice
    remark: str = ""


def judge(leader: Trace, candidate: Trace, vary: Vary, across_frameworks: bool) -> Comparison:
    return _Judge(leader, candidate, vary, across_frameworks).verdict()


def likely_variations(precision: str) -> list[Variation]:
    """Those that a candidate in this precision needs first."""
    if precision == "bfloat16":
        return _disturbed(ROUNDING[precision])[:1]
    return [
        _IN_FLOAT64,
        _disturbed(_CURVE_NOISE if precision == "float32" else ROUNDING[precision])[0],
    ]


def _disturbed(noise: float) -> list[Variation]:
    return [Variation(weight_noise=noise, noise_seed=seed) for seed in (1, 2)]


class _Judge:
    def __init__(self, leader: Trace, candidate: Trace, vary: Vary, is_port: bool) -> None:
        self._leader, self._candidate, self._vary, self._is_port = leader, candidate, vary, is_port
        self._verdict = Training.SAME
        self._remarks: list[str] = []
        self._tensors_are_sharp = self._compares_losses = False
        self._is_far_off = False  # so far that a second measure of rounding cannot explain it
        self._is_exact = leader.used_leaders_gradients and candidate.used_leaders_gradients
        self._part: Part = "gradients" if self._is_exact else "updates"
        if not leader.trains:
            self._part = "outputs"

    def verdict(self) -> Comparison:
        leader, candidate = self._leader, self._candidate
        if reason := self._why_unknown():
            return Comparison(Training.UNKNOWN, reason)
        has_tensors = candidate.start != Start.OWN and bool(leader.weights or not leader.trains)
        difference = self._other_program()
        if has_tensors:
            difference = difference or self._judge_tensors()
        difference = difference or self._judge_curves(has_tensors)
        if difference:
            return Comparison(Training.DIFFERENT, difference)
        if candidate.start == Start.COPIED:
            self._remarks.append("It starts from other weights, so it was given the baseline's.")
        return Comparison(self._verdict, " ".join([*self._agreement(has_tensors), *self._remarks]))

    def _why_unknown(self) -> str | None:
        leader, candidate = self._leader, self._candidate
        if not (leader.steps and candidate.steps):
            return "The script ends after its first step. Give it more steps."
        if NOT_FINITE in leader.losses[: len(leader.steps)]:
            return "The baseline's loss is not finite in its first steps."
        if leader.has_gpu_generator or candidate.has_gpu_generator:
            return "It has a random generator of its own on the GPU. Draw on the CPU instead."
        if leader.skipped_updates or candidate.skipped_updates:
            return "A gradient scaler skips some of the first updates. Lower its init_scale."
        if leader.starts_late != candidate.starts_late and not self._is_port:
            return (
                "Only one of the two scripts uses a torch optimiser, so their steps do not align."
            )
        if leader.trains and not (any(leader.losses) or (leader.weights and candidate.is_paired)):
            return "Neither a loss nor weights can be compared. Pass both to benchbed.mark."
        return None

    def _other_program(self) -> str | None:
        """The differences that no rounding and no random number can explain."""
        leader, candidate = self._leader, self._candidate
        if leader.trains != candidate.trains:
            return "Only one of the two trains."
        if NOT_FINITE in candidate.losses and NOT_FINITE not in leader.losses:
            step = candidate.first_step + candidate.losses.index(NOT_FINITE)
            return f"At step {step}, its loss is not finite."
        if not candidate.is_paired:
            return None if self._is_port else causes.other_model(leader, candidate)
        if candidate.start == Start.OWN:
            return None
        return causes.other_trained_tensors(leader, candidate) or causes.other_starting_scale(
            leader, candidate
        )

    # What may explain a difference

    def _lowest_precision(self, with_tf32: bool) -> str:
        names = [self._leader.precision or "float32", self._candidate.precision or "float32"]
        if with_tf32 and self._leader.allows_tf32 != self._candidate.allows_tf32:
            names.append("tf32")
        return max(["float32", *names], key=ROUNDING.__getitem__)

    def _allowances(self, for_curves: bool) -> Iterator[_Allowance]:
        leader, candidate = self._leader, self._candidate
        precision = self._lowest_precision(with_tf32=for_curves)
        rounding = ROUNDING[precision]
        if rounding == _FLOAT32:
            first_steps = [_IN_FLOAT64, _JUST_ABOVE_ROUNDING]
            variations = _disturbed(_CURVE_NOISE) if for_curves else first_steps
            yield _Allowance(Training.SAME, _FLOAT32, variations)
        else:
            if not for_curves:
                yield _Allowance(Training.SAME, _FLOAT32, [])
            remark = f"They differ by no more than {precision} explains."
            yield _Allowance(Training.CLOSE, rounding, _disturbed(rounding), remark)

        if rounding == _FLOAT32 and None in (leader.precision, candidate.precision):
            rounding = ROUNDING["bfloat16"]
            remark = (
                "They differ by more than float32 explains, and by no more than bfloat16 does. "
                "benchbed cannot see which of those this code uses."
            )
            yield _Allowance(Training.UNKNOWN, rounding, _disturbed(rounding), remark)
        if self._is_port or leader.draws != candidate.draws:
            remark = (
                "The two versions draw different random numbers, and differ by no more than two "
                "seeds of the baseline do. Draw them in the same order, or from a generator of "
                "their own."
            )
            others = [Variation(seed_offset=offset) for offset in (1, 2)]
            yield _Allowance(Training.UNKNOWN, rounding, others, remark)

    def _stages(self, for_curves: bool) -> Iterator[tuple[_Allowance, list[Trace]]]:
        """Ever wider limits. The baseline is run again only when the next stage is asked for."""
        yardsticks: list[Trace] = []
        for allowance in self._allowances(for_curves):
            if allowance.verdict != Training.UNKNOWN:
                yield allowance, yardsticks
            for variation in allowance.variations:
                if self._is_far_off and allowance.verdict == Training.SAME and not for_curves:
                    break
                own = replace(variation, keeps_own_gradients=not self._is_exact)
                if yardstick := self._vary(own):
                    yardsticks = [*yardsticks, yardstick]
                    yield allowance, yardsticks

    def _accept(self, verdict: Training, remark: str) -> None:
        order = [Training.SAME, Training.CLOSE, Training.UNKNOWN]
        self._verdict = max(self._verdict, verdict, key=order.index)
        if remark and remark not in self._remarks:
            self._remarks.append(remark)

    # The first steps

    def _judge_tensors(self) -> str | None:
        leader, candidate, part = self._leader, self._candidate, self._part
        wrong_updates = tensors.exact_update_excesses(leader, candidate) if self._is_exact else []
        found: list[Excess] = []
        yardsticks: list[Trace] = []
        for allowance, yardsticks in self._stages(for_curves=False):
            floor = max(_FLOORS[part], _LOW_FLOOR * allowance.rounding)
            limits = tensors.limits(leader, part, floor, yardsticks)
            found = tensors.excesses(leader, candidate, part, limits)
            if wrong_updates:  # once the weights differ, so do all later gradients
                found = [one for one in found if one.step <= wrong_updates[0].step]
            if not found:
                self._tensors_are_sharp = not tensors.is_blind(limits)
                self._accept(allowance.verdict, allowance.remark)
                break
            if self._is_rescaled(found[0]):
                break
            worst = max(one.error - _FAR * one.limit for one in found)
            self._is_far_off = bool(yardsticks) and worst > _GROSS

        if found and not (yardsticks or self._is_rescaled(found[0]) or _is_gross(found)):
            unjudged = causes.describe_excess(leader, candidate, found).partition(", where")[0]
            self._accept(Training.UNKNOWN, f"{unjudged}. {_NO_YARDSTICK}")
            found = []
        if found or wrong_updates:
            return causes.describe_excess(leader, candidate, found or wrong_updates)
        if self._verdict == Training.SAME and not self._tensors_are_sharp:
            self._accept(Training.UNKNOWN, _NOT_REPEATABLE)
        return (
            self._other_size(yardsticks)
            or causes.same_optimizer_changed(leader, candidate)
            or self._other_dropout()
        )

    def _is_rescaled(self, first: Excess) -> bool:
        """Neither rounding nor another random number multiplies every tensor by one factor."""
        factor = tensors.common_scale(self._leader, self._candidate, first.part, first.step)
        return factor is not None and abs(factor - 1) > _CLEAR_FACTOR

    def _other_size(self, yardsticks: list[Trace]) -> str | None:
        """Where rounding changes a gradient's direction entirely, it still keeps its size."""

        def log_ratios(follower: Trace) -> list[float]:
            ratios = tensors.size_ratios(self._leader, follower, self._part).values()
            return [math.log(max(ratio, 1e-9)) for ratio in ratios] or [0.0]

        spread = max((abs(one) for trace in yardsticks for one in log_ratios(trace)), default=0)
        change = statistics.median_low(log_ratios(self._candidate))
        if self._tensors_are_sharp or abs(change) <= _SIZE_FLOOR + 2 * spread:
            return None
        return (
            f"In {self._first_steps()}, its {self._part} are {math.exp(change):.3g} times as large."
        )

    def _other_dropout(self) -> str | None:
        sentence = None if self._is_port else causes.changed_dropout(self._leader, self._candidate)
        return sentence and f"At step {self._leader.first_step}, the layers differ. {sentence}"

    # The curves

    def _judge_curves(self, has_tensors: bool) -> str | None:
        leader, candidate = self._leader, self._candidate
        if not leader.trains:
            return None
        if candidate.is_paired and (gap := curves.learning_rate_gap(leader, candidate)):
            return (
                f"At step {leader.first_step + gap.index}, the learning rate is {gap.own:.5g} "
                f"against {gap.baselines:.5g}, so look at the schedule."
            )
        precision = self._lowest_precision(with_tf32=True)
        if precision == "tf32":
            self._accept(Training.CLOSE, f"They differ by no more than {precision} explains.")
        factor = curves.loss_factor(leader, candidate, max(1e-3, _LOW_FLOOR * ROUNDING[precision]))
        if not has_tensors:
            return self._judge_losses_alone(factor)
        if not self._tensors_are_sharp:
            factor = 1.0
        elif factor not in (None, 1.0) and not self._is_exact:
            self._accept(Training.UNKNOWN, _RESCALED_LOSS.format(factor=factor))
        elif factor is None and any(leader.losses):
            self._remarks.append("They report their losses differently, so those were left out.")
        self._compares_losses = factor is not None
        return self._first_gap(factor, self._stages(for_curves=True))

    def _judge_losses_alone(self, factor: float | None) -> str | None:
        leader, candidate = self._leader, self._candidate
        if factor not in (None, 1.0) and len(leader.steps) > 2 and not 0.9 < (factor or 1) < 1.1:
            return (
                f"From step {leader.first_step} on, its loss is {factor:.3g} times as large. It "
                "may be a sum in one version and a mean in the other."
            )
        self._compares_losses = True
        rounding = ROUNDING[self._lowest_precision(with_tf32=False)]
        tolerance = max(1e-5, _LOW_FLOOR * rounding)
        has_same_loss = math.isclose(candidate.losses[0], leader.losses[0], rel_tol=tolerance)
        has_same_weights = _have_same_norms(leader, candidate, tolerance)
        if has_same_loss and (has_same_weights or rounding == _FLOAT32):
            if rounding > _FLOAT32:
                self._accept(Training.CLOSE, "")
            return self._first_gap(1.0, self._stages(for_curves=True))

        why = "The two start from different weights"
        if has_same_weights:
            why = "The two start from the same weights, but from different batches or dropout masks"
        self._accept(Training.UNKNOWN, f"{why}, so only a large difference could show. {_ALIGN}")
        varied = (self._vary(Variation(seed_offset=n, keeps_own_start=True)) for n in (1, 2))
        others = [trace for trace in varied if trace and trace.losses[:1] != leader.losses[:1]]
        if len(others) < 2:
            return None
        yardsticks = [trace.losses for trace in others]
        gap = curves.first_gap(leader.losses, candidate.losses, yardsticks, _RANDOM_FLOOR)
        return gap and f"{self._describe_gap('the loss', gap)} {why}, which does not explain that."

    def _first_gap(
        self, factor: float | None, stages: Iterator[tuple[_Allowance, list[Trace]]]
    ) -> str | None:
        """The candidate's losses are divided by `factor`, or left out if it is None."""
        leader, candidate = self._leader, self._candidate
        losses = [loss / factor for loss in candidate.losses] if factor else []
        sentence, yardsticks, error = None, list[Trace](), 0.0
        for allowance, yardsticks in stages:
            floor = max(_CURVE_FLOOR, _LOW_FLOOR * allowance.rounding)
            name, others = "the loss", [trace.losses for trace in yardsticks]
            gap = curves.first_gap(leader.losses, losses, others, floor)
            if gap is None:
                name = f"the size of the update of {leader.watched}"
                sizes = [trace.update_sizes for trace in yardsticks]
                floor += _UPDATE_SIZE_FLOOR
                gap = curves.first_gap(leader.update_sizes, candidate.update_sizes, sizes, floor)
            if gap is None:
                self._accept(allowance.verdict, allowance.remark)
                return None
            sentence = self._describe_gap(name, gap)
            if name == "the loss":
                sentence += self._describe_ends(losses)
            error = abs(gap.own - gap.baselines) / max(abs(gap.baselines), 1e-30)
        if yardsticks or error > _GROSS:
            return sentence
        self._accept(Training.UNKNOWN, f"{sentence} {_NO_YARDSTICK}")
        return None

    def _describe_gap(self, name: str, gap: curves.Gap) -> str:
        step = self._leader.first_step + gap.index
        return f"At step {step}, {name} is {gap.own:.4g} against {gap.baselines:.4g}."

    def _describe_ends(self, losses: list[float]) -> str:
        count = min(len(losses), len(self._leader.losses))
        if count < 2 * _LAST_STEPS:
            return ""
        mine, theirs = (
            statistics.fmean(curve[count - _LAST_STEPS : count])
            for curve in (losses, self._leader.losses)
        )
        step = self._leader.first_step + count - 1
        return f" By step {step:,}, it is about {mine:.3g} against {theirs:.3g}."

    # Words

    def _first_steps(self) -> str:
        steps = self._candidate.steps
        return f"steps {steps[0].number} to {steps[-1].number}"

    def _agreement(self, has_tensors: bool) -> list[str]:
        if self._verdict == Training.UNKNOWN:
            return []
        last = (
            self._leader.first_step
            + min(map(len, (self._leader.losses, self._candidate.losses)))
            - 1
        )
        if not has_tensors:
            return [f"The loss curves agree up to step {last:,}. No tensors were compared."]
        what = "gradients and updates" if self._is_exact else self._part
        sentences = [f"The {what} agree in {self._first_steps()}"]
        if last > self._candidate.steps[-1].number:
            curve = "loss curves" if self._compares_losses else "sizes of the updates"
            sentences.append(f"the {curve} up to step {last:,}")
        if not self._tensors_are_sharp:
            self._remarks.append(f"That leaves wide limits for this model's {self._part}.")
        return [f"{', and '.join(sentences)}."]


_NO_YARDSTICK = (
    "benchbed cannot tell whether rounding explains that, because it cannot set the weights. "
    "Keep them in a dict or a list that the step reads them from."
)
_NOT_REPEATABLE = (
    "Two runs of the baseline differ as much as a fault would. Seed every random generator that "
    "it uses."
)
_RESCALED_LOSS = (
    "The updates agree, but the loss is {factor:.3g} times as large. Adam would hide gradients "
    "that are scaled so, and benchbed sees gradients only in torch's optimisers."
)
_ALIGN = "For a verdict, give both the same weights and batches, and no dropout."


def _is_gross(found: list[Excess]) -> bool:
    return statistics.median(one.error for one in found) > _GROSS


def _have_same_norms(leader: Trace, candidate: Trace, tolerance: float) -> bool:
    """Frameworks split and transpose their weights differently, which keeps the total norm."""
    mine, theirs = (
        math.hypot(*(info.norm for info in trace.weights.values() if not info.is_state))
        for trace in (candidate, leader)
    )
    return bool(theirs) and math.isclose(mine, theirs, rel_tol=tolerance)
