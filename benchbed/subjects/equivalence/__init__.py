"""Says whether two versions of a user's code do the same training. See docs/training.md."""
