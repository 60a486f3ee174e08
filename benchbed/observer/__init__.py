"""Sees the training inside a user's process, and publishes what happens as events.

It imports only the standard library, and a framework only after the user's code has. So it can be
loaded into an interpreter that does not have benchbed: see `environment.py`.
"""

from importlib import import_module

# Python imports a missing parent package by way of `benchbed`, which such an interpreter lacks.
import_module(f"{__name__}.memory")
