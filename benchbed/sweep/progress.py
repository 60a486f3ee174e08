"""Progress with the time left. It is drawn between timings only, and runs no thread."""

import html
import sys
import time
from collections.abc import Callable
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bars

from benchbed.spec.record import Record
from benchbed.spec.text import printable
from benchbed.store.secrets import hide_text
from benchbed.supervisor.console import warn

_QUIET_S = 15  # a log that is silent while a large group compiles looks hung


def in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


class Progress:
    """Use it in a `with` block. A terminal gets a bar, a notebook an element, and a log lines."""

    def __init__(self, total: int, seconds_left: Callable[[], float] | None = None) -> None:
        """`seconds_left` is for work whose total is not known beforehand."""
        self._seconds_left = seconds_left
        self.total, self._done, self._began = total, 0, time.monotonic()
        self._display: Any = None
        self._warned = False
        self._opened, self._shown = 0, self._began
        self._bars = Bars(
            BarColumn(20),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True, force_jupyter=False),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bars.add_task("", total=total)
        self._on_terminal = sys.stderr.isatty() and not in_notebook()

    def __enter__(self) -> "Progress":
        if self._on_terminal:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._on_terminal:
            self._bars.stop()

    def extend(self, more: int) -> None:
        self.total += more

    def opened(self, record: Record) -> None:
        """A group's cases finish together, so their opening counts as half of their way."""
        self._opened += 1
        if self._on_terminal or in_notebook() or time.monotonic() - self._shown > _QUIET_S:
            self._show(f"{record.planned_case}: opening")

    def finished(self, record: Record) -> None:
        contention = record.rounds[-1].usage.contention if record.rounds else None
        if contention and not self._warned:
            warn(f"warning: {contention} while {record.planned_case} was timed")
            self._warned = True
        self.advance(f"{record.planned_case}: {record.status}")

    def advance(self, what: str) -> None:
        self._done += 1
        self._show(what)

    def _show(self, what: str) -> None:
        what = hide_text(what)
        self._shown = time.monotonic()
        progress = (self._done + max(self._done, min(self._opened, self.total))) / 2
        left_s = (time.monotonic() - self._began) * (self.total / progress - 1)
        left = max(0, round(self._seconds_left() if self._seconds_left else left_s))
        text = printable(f"{self._done}/{self.total}, {left // 60}:{left % 60:02} left  {what}")
        if in_notebook():
            self._show_html(text)
        elif self._on_terminal:
            self._bars.update(
                self._task, total=self.total, completed=self._done, description=text, refresh=True
            )
        else:
            warn(text)

    def _show_html(self, text: str) -> None:
        from IPython.display import display

        bar = f'<progress value="{self._done}" max="{self.total}"></progress> {html.escape(text)}'
        bundle = {"text/html": bar, "text/plain": text}
        if self._display:
            self._display.update(bundle, raw=True)
        else:
            self._display = display(bundle, raw=True, display_id=True)
