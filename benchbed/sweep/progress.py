"""Progress with the time left. It is drawn between rounds only, never beside a timing."""

import html
import shutil
import sys
import time
from typing import Any

from benchbed.spec.record import Record
from benchbed.spec.text import printable


def in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


def warn(message: str) -> None:
    erase = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(erase + printable(message), file=sys.stderr)


class Progress:
    def __init__(self, total: int) -> None:
        self.total, self._done, self._began = total, 0, time.monotonic()
        self._display: Any = None
        self._warned = False

    def finished(self, record: Record) -> None:
        contention = record.rounds[-1].usage.contention if record.rounds else None
        if contention and not self._warned:
            warn(f"warning: {contention} while {record.case} was timed")
            self._warned = True
        self.advance(f"{record.case}: {record.status}")

    def advance(self, what: str) -> None:
        self._done += 1
        left = round((time.monotonic() - self._began) / self._done * (self.total - self._done))
        text = printable(f"{self._done}/{self.total}, {left // 60}:{left % 60:02} left  {what}")
        if in_notebook():
            self._show_html(text)
        elif sys.stderr.isatty():
            filled = 20 * self._done // self.total
            width = shutil.get_terminal_size().columns - 1
            line = f"{'━' * filled}{'·' * (20 - filled)} {text}"[:width]
            print(f"\r\x1b[K{line}", end="\n" * (self._done == self.total), file=sys.stderr)
        else:
            print(text, file=sys.stderr)
        sys.stderr.flush()

    def _show_html(self, text: str) -> None:
        from IPython.display import display

        bar = f'<progress value="{self._done}" max="{self.total}"></progress> {html.escape(text)}'
        bundle = {"text/html": bar, "text/plain": text}
        if self._display:
            self._display.update(bundle, raw=True)
        else:
            self._display = display(bundle, raw=True, display_id=True)
