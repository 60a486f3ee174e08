"""Loads the observer into every Python process that starts with certain variables."""

import atexit
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from benchbed.observer.imports import ImportWatcher
from benchbed.observer.patches import Patches
from benchbed.observer.program import Observer

_PROCESSES = "multiprocessing.process"
_SUBSCRIBER = "BENCHBED_OBSERVER"


def variables(subscriber: str, environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to this environment. `subscriber` is a `module:function`, which is given each
    process's Observer before it starts."""
    paths = [str(Path(__file__).with_name("startup")), environment.get("PYTHONPATH")]
    return {_SUBSCRIBER: subscriber, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def without_observer(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name != _SUBSCRIBER}


def spare_children() -> None:
    """The processes that this one starts from now on are not observed."""
    os.environ.pop(_SUBSCRIBER, None)


def observe_this_process() -> None:
    if subscriber := os.environ.get(_SUBSCRIBER):
        observer = Observer()
        resolve_name(subscriber)(observer)
        observer.start()
        # Python keeps the exception that has ended the program.
        atexit.register(lambda: observer.end(getattr(sys, "last_value", None)))
        ImportWatcher([_PROCESSES], lambda _: None, lambda _: _follow_children(observer))


def _follow_children(observer: Observer) -> None:
    """A child of `multiprocessing` catches its own exception, and may end without `atexit`."""

    def run(original: Callable, process: Any) -> None:
        error = None
        try:
            original(process)
        except SystemExit as ending:  # as torch's `spawn` raises while it handles an error
            error = ending.__context__ if ending.code else None
            raise
        except BaseException as raised:
            error = raised
            raise
        finally:
            observer.end(error)

    Patches().wrap(sys.modules[_PROCESSES].BaseProcess, "run", run)
