"""What a `Step` and a script share: their checks, and how their weights are read."""
