"""Measurements of the process and the machine, apart from the clock."""
