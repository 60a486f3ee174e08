"""Runs in every Python process of a launched job, as it starts.

NumPy reads its variables once, and the script may yet set them. So the rest of the worker is
imported only when the script imports NumPy, a framework or benchbed.
"""

import json
import os
import random
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from benchbed.observer import lines, places
from benchbed.observer.events import subscribe
from benchbed.observer.imports import ImportWatcher
from benchbed.observer.program import Observer
from benchbed.probes import side_imports, sources
from benchbed.probes.patched_sources import use_versions
from benchbed.worker.clocks import StoppableClocks
from benchbed.worker.launched import messages
from benchbed.worker.launched.packages import Lender
from benchbed.worker.lifeline import end_with_named_pipe

SUBSCRIBER = f"{__name__}:Entry"


class Entry:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.folder = os.environ[messages.VARIABLE]
        end_with_named_pipe(f"{self.folder}/{messages.LIFELINE}")
        self.settings = json.loads(Path(self.folder, messages.SETTINGS).read_text())
        self.address: str = self.settings["address"]
        self.clocks = StoppableClocks()
        self.first_random_state = random.getstate()
        self._lender = Lender(self.settings["libraries"])
        self._is_prepared = False

        if shadow := self.settings["shadow"]:
            with self._lender.lending():
                redirection = import_module("benchbed.sandbox.redirection").in_shadow(*shadow)
            places.shadow_root = shadow[0]
            ImportWatcher(redirection.libraries, lambda _: None, redirection.install_in_library)
        side_imports.install()
        sources.watch_imports()
        lines.follow_if_asked()
        use_versions(self.settings["versions"])
        self.clocks.install()

        subscribe({observer.importing: self._prepare, observer.ended: self._end})
        ImportWatcher(["numpy"], lambda _: None, self._prepare)
        package = vars(sys.modules["benchbed"])
        package["__getattr__"] = self._preparing(package["__getattr__"])

    def _preparing(self, find: Callable[[str], Any]) -> Callable[[str], Any]:
        def prepare_and_find(name: str) -> Any:
            if name in sys.modules["benchbed"].__all__:
                self._prepare(name)
            return find(name)

        return prepare_and_find

    def _prepare(self, _: str) -> None:
        if self._is_prepared:
            return
        self._is_prepared = True
        try:
            with self._lender.lending():
                trainee = import_module("benchbed.worker.launched.trainee")
        except ImportError as error:
            reason = (
                f"{sys.executable} has no NumPy or psutil, and cannot load those of benchbed's "
                f"environment ({str(error).strip().splitlines()[0][:100]}). Install them there"
            )
            messages.tell(self.address, messages.FAILED, "unavailable", reason, None, True)
            os._exit(1)
        self._trainee = trainee.Trainee(self)

    def _end(self) -> None:
        """For a script that fails before it has imported any of those."""
        if self.observer.steps.error and not self._is_prepared:
            self._prepare("")
            self._trainee.loop.end()
