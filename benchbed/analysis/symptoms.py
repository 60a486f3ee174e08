"""The findings on bugs that raise no error, for `run` and for `verify`."""

from collections.abc import Sequence

from benchbed.spec.text import listed
from benchbed.spec.training import Symptoms
from benchbed.stats.losses import Point, rise

# A scaler at work tries a higher scale every 2,000 steps, and finds its first one within 16.
_USUAL_SKIPS, _USUAL_SKIP_SHARE = 16, 0.02
_EXPLOSION = 100  # times the first loss, or times 1 if that is smaller

NEXT_STEPS = {
    "loss-rises": "Check the sign of the loss, the learning rate, and that gradients are cleared.",
    "stale-gradients": "Call the optimiser's zero_grad() before each backward pass or each update.",
    "eval-mode": "Call model.train(), also after each evaluation.",
    "no-optimizer": "Give them to the optimiser, or freeze them with requires_grad_(False).",
    "zero-gradients": "Look for a loss that is multiplied by zero, or for dead units.",
    "skipped-updates": "A skipped update is quicker and learns nothing. Try bfloat16.",
}


def symptom_sentences(symptoms: Symptoms | None, curve: Sequence[Point]) -> dict[str, str]:
    """By the code of each finding."""
    seen, sentences = symptoms or Symptoms(), {}
    if ends := _suspect_rise(seen, curve):
        sentences["loss-rises"] = (
            f"the loss rises from {ends[0]:.3g} to {ends[1]:.3g} over {curve[-1][0]:,} steps."
        )
    for code, names, sentence in (
        ("stale-gradients", seen.never_cleared, "the gradients of {} are never cleared."),
        ("eval-mode", seen.in_eval_mode, "it trains with these layers in evaluation mode: {}."),
        ("no-optimizer", seen.without_optimizer, "these have gradients but no optimiser: {}."),
        ("zero-gradients", seen.zero_gradients, "the gradients of {} are all zero."),
    ):
        if names:
            sentences[code] = sentence.format(listed(names))
    skips, updates = seen.scaler_skips, seen.scaler_updates
    if skips > min(_USUAL_SKIPS, updates / 2) and skips > _USUAL_SKIP_SHARE * updates:
        sentences["skipped-updates"] = (
            f"the gradient scaler skips {skips / updates:.0%} of the updates "
            f"({skips:,} of {updates:,})."
        )
    return sentences


def _suspect_rise(seen: Symptoms, curve: Sequence[Point]) -> tuple[float, float] | None:
    """An honest loss can rise if the task moves, as under an adversary or with data that the model
    gathers itself. Only an explosion counts there."""
    ends = rise(curve)
    if ends is None or (seen.has_fixed_task and seen.optimizers < 2):
        return ends
    return ends if ends[1] > _EXPLOSION * max(abs(ends[0]), 1) else None
