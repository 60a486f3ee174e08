"""One comparison under way: what may explain a difference, and the verdict so far."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from benchbed.spec.training import (
    ROUNDING,
    Trace,
    Training,
    Variation,
)
from benchbed.subjects.equivalence.tensors import Part

# Runs the baseline with a variation, or gives None if it cannot be run so.
Vary = Callable[[Variation], Trace | None]

FLOAT32 = ROUNDING["float32"]
LOW_FLOOR = 8  # roundings, in a lower precision
GROSS = 0.3  # an error that needs no yardstick
CLEAR_FACTOR = 0.05  # a common factor that is further than this from 1
NO_YARDSTICK = (
    "benchbed cannot tell whether rounding explains that, because it cannot set the weights. "
    "Keep them in a dict or a list that the step reads them from."
)

_IN_FLOAT64 = Variation(in_float64=True, takes_curve=False)
# It flips more ReLUs than rounding does, and it works in every framework.
_JUST_ABOVE_ROUNDING = Variation(weight_noise=8 * FLOAT32, takes_curve=False)
_CURVE_NOISE = 1e-5


class Allowance(NamedTuple):
    """One explanation for differences. Each later one allows more than those before it."""

    verdict: Training
    rounding: float
    variations: list[Variation]  # each is run only if those before it do not suffice
    remark: str = ""


def likely_variations(precision: str) -> list[Variation]:
    """Those that a candidate in this precision needs first."""
    return [
        _IN_FLOAT64,
        _disturbed(_CURVE_NOISE if precision == "float32" else ROUNDING[precision])[0],
    ]


def _disturbed(noise: float) -> list[Variation]:
    return [Variation(weight_noise=noise, noise_seed=seed) for seed in (1, 2)]


class Inquiry:
    def __init__(self, leader: Trace, candidate: Trace, vary: Vary, is_port: bool) -> None:
        self.leader, self.candidate, self.vary, self.is_port = leader, candidate, vary, is_port
        self.verdict = Training.SAME
        self.remarks: list[str] = []
        self.tensors_are_sharp = self.compares_losses = False
        self.is_far_off = False  # so far that a second measure of rounding cannot explain it
        self.is_exact = leader.used_leaders_gradients and candidate.used_leaders_gradients
        self.part: Part = "gradients" if self.is_exact else "updates"
        if not leader.trains:
            self.part = "outputs"

    def lowest_precision(self, with_tf32: bool) -> str:
        names = [self.leader.precision or "float32", self.candidate.precision or "float32"]
        if with_tf32 and self.leader.allows_tf32 != self.candidate.allows_tf32:
            names.append("tf32")
        return max(["float32", *names], key=ROUNDING.__getitem__)

    def _allowances(self, for_curves: bool) -> Iterator[Allowance]:
        leader, candidate = self.leader, self.candidate
        precision = self.lowest_precision(with_tf32=for_curves)
        rounding = ROUNDING[precision]
        if rounding == FLOAT32:
            first_steps = [_IN_FLOAT64, _JUST_ABOVE_ROUNDING]
            variations = _disturbed(_CURVE_NOISE) if for_curves else first_steps
            yield Allowance(Training.SAME, FLOAT32, variations)
        else:
            if not for_curves:
                yield Allowance(Training.SAME, FLOAT32, [])
            remark = f"Rounding to {precision} explains the small differences."
            yield Allowance(Training.CLOSE, rounding, _disturbed(rounding), remark)

        if rounding == FLOAT32 and None in (leader.precision, candidate.precision):
            rounding = ROUNDING["bfloat16"]
            remark = (
                "They differ by more than float32 explains, and by no more than bfloat16 does. "
                "benchbed cannot see which of those this code uses."
            )
            yield Allowance(Training.UNKNOWN, rounding, _disturbed(rounding), remark)
        # Starting ranks draws numbers too. Their data has been seen to agree.
        first = int(leader.ranks != candidate.ranks)
        if self.is_port or leader.draws[first:] != candidate.draws[first:]:
            remark = (
                "The two versions draw different random numbers, and differ by no more than two "
                "seeds of the baseline do. For a verdict, draw them in the same order."
            )
            others = [Variation(seed_offset=offset) for offset in (1, 2)]
            yield Allowance(Training.UNKNOWN, rounding, others, remark)

    def stages(self, for_curves: bool) -> Iterator[tuple[Allowance, list[Trace]]]:
        """Ever wider limits. The baseline is run again only when the next stage is asked for."""
        yardsticks: list[Trace] = []
        for allowance in self._allowances(for_curves):
            if allowance.verdict != Training.UNKNOWN:
                yield allowance, yardsticks
            for variation in allowance.variations:
                if self.is_far_off and allowance.verdict == Training.SAME and not for_curves:
                    break
                own = replace(variation, keeps_own_gradients=not self.is_exact)
                if yardstick := self.vary(own):
                    yardsticks = [*yardsticks, yardstick]
                    yield allowance, yardsticks

    def accept(self, verdict: Training, remark: str) -> None:
        order = [Training.SAME, Training.CLOSE, Training.UNKNOWN]
        self.verdict = max(self.verdict, verdict, key=order.index)
        if remark and remark not in self.remarks:
            self.remarks.append(remark)

    def first_steps(self) -> str:
        steps = self.candidate.steps
        return f"steps {steps[0].number} to {steps[-1].number}"
