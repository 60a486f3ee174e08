"""Loads the observer into every Python process that starts with certain variables."""

import atexit
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name

from benchbed.observer.program import Observer

_SUBSCRIBER = "BENCHBED_OBSERVER"


def variables(subscriber: str, environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to this environment. `subscriber` is a `module:function`, which is given each
    process's Observer before it starts."""
    paths = [str(Path(__file__).with_name("startup")), environment.get("PYTHONPATH")]
    return {_SUBSCRIBER: subscriber, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def without_observer(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name != _SUBSCRIBER}


def observe_this_process() -> None:
    if subscriber := os.environ.get(_SUBSCRIBER):
        observer = Observer()
        resolve_name(subscriber)(observer)
        observer.start()
        # Python keeps the exception that has ended the program.
        atexit.register(lambda: observer.end(getattr(sys, "last_value", None)))
