"""Finds and reads whatever a path holds: runs, pytest-benchmark files or Julia logs."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchbed.spec import BenchbedError
from benchbed.spec.record import Manifest, Record
from benchbed.spec.text import read_text, user_path
from benchbed.spec.timeline import FOLDER as TIMELINE_FOLDER
from benchbed.spec.timeline import Timeline
from benchbed.store.folder import MANIFEST, NewerFormat, RunFolder
from benchbed.store.hiding import hide, remember, remember_cases
from benchbed.store.julia import read_julia
from benchbed.store.pytest_benchmark import read_pytest_benchmark
from benchbed.store.timeline_records import watched_records
from benchbed.store.timelines import read_watched

Warn = Callable[[str], None]
_RECORD_FOLDERS = ("cases", TIMELINE_FOLDER)


@dataclass
class Source:
    """One run of ours, or one file of another tool's."""

    path: Path
    manifest: Manifest | None = None
    records: list[Record] = field(default_factory=list)
    imported: list[dict[str, Any]] = field(default_factory=list)
    timelines: dict[str, Timeline] = field(default_factory=dict)  # of a watched run, by case
    name: str = ""

    @property
    def is_watched(self) -> bool:
        return (self.path / TIMELINE_FOLDER).is_dir()


def read_sources(paths: Iterable[str | os.PathLike], warn: Warn) -> list[Source]:
    found = {s.path.resolve(): s for p in paths for s in _read(user_path(p), warn)}
    if not found:
        raise BenchbedError("nothing to read: give the path of a run")
    # The shortest names that tell the sources apart.
    for length in range(1, max(len(path.parts) for path in found) + 1):
        names = ["/".join(path.parts[-length:]) for path in found]
        if len(set(names)) == len(names):
            break
    for source, name in zip(found.values(), names, strict=True):
        source.name = name
    return list(found.values())


def _read(path: Path, warn: Warn) -> list[Source]:
    if not path.exists():
        raise BenchbedError(f"{path}: no such file or folder")
    if path.name == MANIFEST and any((path.parent / name).is_dir() for name in _RECORD_FOLDERS):
        path = path.parent
    if path.is_file() or _is_run(path):
        return [_read_one(path, warn)]
    sources = []
    for member in _members(path):
        try:
            sources.append(_read_one(member, warn))
        except BenchbedError as error:
            warn(f"{error}; it is left out")
    if not sources:
        raise BenchbedError(f"{path}: no run or pytest-benchmark file in this folder")
    return sources


def _is_run(path: Path) -> bool:
    has_launch = any((path / TIMELINE_FOLDER).glob("*.process.json"))
    return RunFolder(path).is_run or (path / "cases").is_dir() or has_launch


def _members(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.glob("[!.]*"), key=_natural):
        if _is_run(path) or (path.suffix.lower() == ".json" and not path.stem.endswith("-trace")):
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _members(path)


def _natural(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)


def _read_one(path: Path, warn: Warn) -> Source:
    if path.is_file():
        if path.suffix.lower() in (".html", ".htm"):
            raise BenchbedError(f"{path} is a page, for a browser. Give the folder of its run.")
        is_json = path.suffix.lower() == ".json" or read_text(path).lstrip().startswith("{")
        return Source(
            path, imported=read_pytest_benchmark(path) if is_json else read_julia(path, warn)
        )
    folder, manifest = RunFolder(path), None
    try:
        manifest = folder.read_manifest()
    except NewerFormat:
        raise
    except BenchbedError as error:
        warn(f"{error}; its cases are read without it")
    planned = manifest.cases if manifest else []
    records = list(folder.records(planned, warn))
    if len(records) < len(planned):
        warn(f"{path}: {len(planned) - len(records)} of {len(planned)} cases have no record yet")
    # An earlier release stored secrets as they were, and what is read here is shown or shared.
    if manifest:
        remember(manifest.sweep)
    remember_cases([record.case for record in records])
    source = Source(path, hide(manifest), hide(records))
    if source.is_watched:
        for record, timeline in watched_records(read_watched(path, warn)):
            source.records.append(record)
            if timeline:
                source.timelines[record.id] = timeline
    return source
