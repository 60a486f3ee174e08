"""A training script, measured without editing it."""
