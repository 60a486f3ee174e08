"""A run on disk: `run.json`, and a file for each case under `cases/`."""

import codecs
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TypeVar

import msgspec
from filelock import FileLock, Timeout

from benchbed.spec import BenchbedError
from benchbed.spec.record import FORMAT, Manifest, Record
from benchbed.spec.text import user_path
from benchbed.store.hiding import with_real_axes
from benchbed.store.migration import migrate_manifest, migrate_record
from benchbed.store.privacy import scrub, scrub_search

MANIFEST = "run.json"
Document = TypeVar("Document", Manifest, Record)


class NewerFormat(BenchbedError):
    pass


class _Versioned(msgspec.Struct):
    format: int


class RunFolder:
    def __init__(self, path: str | os.PathLike) -> None:
        self.path = user_path(path)

    @classmethod
    def at(cls, out: str | os.PathLike | None, resume: bool = False) -> "RunFolder":
        """The folder asked for, or a new name under `results/`."""
        if resume and out is None:
            raise BenchbedError("resume needs the run's folder: give --out too")
        return cls(out or Path("results", datetime.now().strftime("%Y-%m-%d-%H%M%S-%f")[:-3]))

    @property
    def is_run(self) -> bool:
        return (self.path / MANIFEST).is_file()

    def check_usable(self, resume: bool) -> None:
        if self.is_run:
            with self._exclusive():
                self._check_contents(resume)
        else:
            self._check_contents(resume)

    def _check_contents(self, resume: bool) -> None:
        if self.is_run and not resume:
            raise BenchbedError(
                f"{self.path} already holds a run. Go on with --resume, or give another --out."
            )
        if self.path.is_file() or (not self.is_run and any(self.path.glob("[!.]*"))):
            raise BenchbedError(f"{self.path} exists and is not a run. Give a new or empty folder.")

    @contextmanager
    def lock(self, resume: bool) -> Iterator[None]:
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
        with self._exclusive():
            self._check_contents(resume)
            yield

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        lock = FileLock(self.path / ".lock", timeout=0)
        with self._writing():
            try:
                lock.acquire()
            except Timeout:
                raise BenchbedError(f"another benchbed is running in {self.path}") from None
        try:
            yield
        finally:
            lock.release()

    def write_manifest(self, manifest: Manifest) -> None:
        manifest = msgspec.structs.replace(manifest, sweep=scrub(manifest.sweep))
        manifest.search = manifest.search and scrub_search(manifest.search)
        self.write(MANIFEST, msgspec.json.format(msgspec.json.encode(manifest), indent=1) + b"\n")

    def write_record(self, record: Record, weights: bytes | None = None) -> None:
        if weights:
            self.write(f"weights/{record.id}.npz", weights)
        self.write(f"cases/{record.id}.json", msgspec.json.encode(scrub(record)) + b"\n")

    def write(self, name: str, content: bytes) -> None:
        if name != MANIFEST and not self.is_run:
            raise BenchbedError(
                f"{self.path} was deleted or moved during the run, so it stops here"
            )
        with self._writing():
            _replace(self.path / name, content)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kept = " The finished cases are kept: go on with --resume." if self.is_run else ""
            raise BenchbedError(f"cannot write to {self.path}: {error.strerror}.{kept}") from None

    def read_manifest(self) -> Manifest:
        return _read(self.path / MANIFEST, Manifest)

    def find_record(self, case_id: str) -> Record | None:
        """A record to add rounds to. None if it is missing or damaged: either way it is still to
        be measured."""
        try:
            return with_real_axes(_read(self.path / "cases" / f"{case_id}.json", Record))
        except NewerFormat:
            raise
        except BenchbedError:
            return None

    def records(self, order: list[str], warn: Callable[[str], None]) -> Iterator[Record]:
        rank = {case_id: index for index, case_id in enumerate(order)}
        paths = self.path.glob("cases/[!.]*.json")
        for path in sorted(paths, key=lambda path: (rank.get(path.stem, len(rank)), path.stem)):
            try:
                record = _read(path, Record)
            except BenchbedError as error:
                warn(f"{error}; it is left out")
            else:
                yield with_real_axes(record) or record


def output_path(given: str | os.PathLike) -> Path:
    """Raises BenchbedError where a slip would overwrite a part of a stored run."""
    path = user_path(given)
    real = path.resolve()
    is_record = real.parent.name in ("cases", "weights") and RunFolder(real.parents[1]).is_run
    if is_record or real.name == MANIFEST:
        raise BenchbedError(f"{path} is a stored run's own file: write somewhere else")
    return path


def write_file(path: Path, content: bytes) -> None:
    path = output_path(path)
    try:
        _replace(path, content)
    except OSError as error:
        raise BenchbedError(f"cannot write {path}: {error.strerror}") from None


def _replace(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, whenever the writer dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / f".{path.name}.partial"
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _read(path: Path, kind: type[Document]) -> Document:
    try:
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        if (version := msgspec.json.decode(content, type=_Versioned).format) > FORMAT:
            raise NewerFormat(
                f"{path} is in format {version}, newer than this release's {FORMAT}: "
                "upgrade benchbed"
            )
        if version < FORMAT:
            return _migrated(content, kind)
        return msgspec.json.decode(content, type=kind)
    except OSError as error:
        raise BenchbedError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BenchbedError(f"{path} is damaged ({error})") from None


def _migrated(content: bytes, kind: type[Document]) -> Document:
    document = msgspec.json.decode(content) | {"format": FORMAT}
    migrate = migrate_record if kind is Record else migrate_manifest
    try:
        migrate(document)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise msgspec.DecodeError(f"{type(error).__name__}: {error}") from None
    return msgspec.json.decode(msgspec.json.encode(document), type=kind)
