"""Applies the environment variables that a user's file sets, before the file itself runs.

A worker's framework is imported long before the user's file, and reads many variables only once.
So the driver finds out which variables the file sets, and has them set ahead of time. This module
is imported before NumPy, and must not import it.
"""

import json
import os
from collections.abc import Mapping

# Carries those variables to a new fork server. They are not put in its environment directly,
# because the interpreter would then read some, such as PYTHONPATH, that plain Python sets too late.
CARRIER = "BENCHBED_FILE_VARIABLES"
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "PJRT_NPROC",
)

_original_values: dict[str, str | None] = {}


def changes_since(before: Mapping[str, str]) -> dict[str, str | None]:
    """The variables that differ from `before`. One that was unset has the value None."""
    changes: dict[str, str | None] = {}
    for name in before.keys() | os.environ.keys():
        if before.get(name) != os.environ.get(name):
            changes[name] = os.environ.get(name)
    return changes


def update(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def set_ahead(changes: Mapping[str, str | None]) -> None:
    for name in changes:
        _original_values.setdefault(name, os.environ.get(name))
    update(changes)


def set_carried_ahead() -> None:
    set_ahead(json.loads(os.environ.pop(CARRIER, "{}")))


def withdraw() -> None:
    """Undo `set_ahead`, so that the user's file finds the environment that plain Python gives."""
    update(_original_values)
    _original_values.clear()
