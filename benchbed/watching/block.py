"""Watches a block of code in this process."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from benchbed.analysis.results import Results
from benchbed.analysis.summary import summarize
from benchbed.observer.program import Observer
from benchbed.observer.timeline.start import Watch
from benchbed.supervisor.console import warn
from benchbed.views.tables import text_summary
from benchbed.watching.alerts import Alerts
from benchbed.watching.ending import save_plot
from benchbed.watching.launch import Launching

if TYPE_CHECKING:
    from pandas import DataFrame


class WatchedRun:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def frame(self) -> "DataFrame":
        """A row for each model that has been trained so far."""
        return Results([self.folder], warn).frame()


@contextlib.contextmanager
def watch_block(out: str | os.PathLike | None) -> Iterator[WatchedRun]:
    name = Path(getattr(sys.modules["__main__"], "__file__", None) or "notebook").name
    launching = Launching(out, name)
    launching.describe(None)
    launching.restart_clock()
    observer = Observer()
    observer.steps.is_under_way = True
    watch = Watch(observer, launching.settings | {"name": name})
    observer.start()
    ended = threading.Event()
    threading.Thread(target=_alert, args=(launching.folder.path, ended), daemon=True).start()
    error = None
    try:
        yield WatchedRun(launching.folder.path)
    except (Exception, KeyboardInterrupt) as raised:
        error = raised
        raise
    finally:
        moment = time.monotonic()
        ended.set()
        observer.end(error)
        observer.stop()
        watch.close()
        try:
            launching.end(int(isinstance(error, Exception)), moment)
            print(text_summary(summarize(save_plot(launching.folder))), file=sys.stderr)
        except Exception as fault:
            warn(f"benchbed could not finish the run's record: {fault}")


def _alert(folder: Path, ended: threading.Event) -> None:
    with contextlib.suppress(Exception):  # the end of the block meets the same fault, and tells
        Alerts(folder).follow(ended)
