"""A process's files: one to which its closed stretches are added, and one with all the rest."""

import json
import os
import socket
import time
import zlib
from pathlib import Path
from typing import Any

from benchbed.observer.timeline.stretches import Stretch, as_document

STACKS_WANTED = "stacks-wanted"  # a file whose every change asks each process for its stacks


def host_token() -> str:
    """It tells machines apart without naming them."""
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.name = f"{host_token()}-{os.getpid()}-{time.time_ns() // 10**6:x}"
        self._source: list[Stretch] | None = None
        self._written = 0

    def write(self, closed: list[Stretch], current: Stretch | None, state: dict[str, Any]) -> None:
        lines_file = self.folder / f"{self.name}.stretches.jsonl"
        is_merged = closed is not self._source
        first = 0 if is_merged else self._written
        rest = closed[first:]
        count = next((at for at, one in enumerate(rest) if one.unread), len(rest))
        lines = "".join(f"{_encoded(as_document(one))}\n" for one in rest[:count])
        if is_merged:
            _replace(lines_file, lines)
        elif lines:
            with lines_file.open("a") as file:
                file.write(lines)
        self._source = closed
        self._written = first + count
        latest = [one for one in (*rest[count:], current) if one and one.steps]
        self.write_document("process", state | {"latest": list(map(as_document, latest))})

    def write_document(self, kind: str, document: dict[str, Any]) -> None:
        _replace(self.folder / f"{self.name}.{kind}.json", _encoded(document))


def _encoded(document: dict[str, Any]) -> str:
    return json.dumps(document, separators=(",", ":"))


def _replace(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, whenever the writer dies."""
    partial = path.with_name(f".{path.name}")
    partial.write_text(text)
    partial.replace(path)
