"""Data sets, initial weights, batch order and the float64 reference: the same for every backend."""
