"""The findings on bugs that raise no error, for `run` and for `verify`."""

from collections.abc import Sequence

from benchbed.spec.text import listed
from benchbed.spec.training import Symptoms
from benchbed.stats.losses import Point, rise

# A scaler at work tries a higher scale every 2,000 steps, and finds its first one within 16.
_USUAL_SKIPS, _USUAL_SKIP_SHARE = 16, 0.02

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
    # Where several optimisers work against each other, as in a GAN, a loss may well rise.
    if seen.optimizers < 2 and (ends := rise(curve)):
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
