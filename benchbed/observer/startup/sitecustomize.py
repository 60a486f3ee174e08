"""Python runs this as it starts, if this folder is on PYTHONPATH. It loads the observer from beside
itself, so the interpreter needs neither benchbed nor its dependencies."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys

_FOLDER = os.path.dirname(__file__)  # noqa: PTH120


def _run_own_sitecustomize() -> None:
    """This file hides the one that the user or the system has."""
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    if importlib.machinery.PathFinder.find_spec("sitecustomize"):
        del sys.modules["sitecustomize"]
        importlib.import_module("sitecustomize")


def _load_observer() -> None:
    name, folder = "benchbed.observer", os.path.dirname(_FOLDER)  # noqa: PTH120
    if not (subscriber := os.environ.get("BENCHBED_OBSERVER")):
        return
    if subscriber.startswith("benchbed.worker."):
        name, folder = "benchbed", os.path.dirname(folder)  # noqa: PTH120
    found = importlib.util.spec_from_file_location(name, f"{folder}/__init__.py")
    assert found and found.loader
    sys.modules[found.name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(sys.modules[found.name])
    importlib.import_module("benchbed.observer.environment").observe_this_process()


try:
    _run_own_sitecustomize()
finally:
    try:
        _load_observer()
    except Exception as error:
        with contextlib.suppress(OSError):
            print(f"benchbed cannot observe this process: {error!r}", file=sys.stderr)
