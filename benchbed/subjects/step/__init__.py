"""A user's own step, checked by invariants and against a twin on the CPU."""
