"""The folder of a watched run, from before the command begins until it has ended."""

import contextlib
import os
import time
from datetime import UTC, datetime
from typing import Any

import msgspec

from benchbed.observer.timeline.journal import host_token
from benchbed.spec import BenchbedError
from benchbed.spec.record import Manifest
from benchbed.spec.sweep import Sweep
from benchbed.spec.timeline import FOLDER, Launch
from benchbed.store.folder import RunFolder


class Launching:
    """Raises BenchbedError if the folder holds something else, and OSError if it cannot be made."""

    def __init__(self, out: str | os.PathLike | None, program: str) -> None:
        self.shown_path = RunFolder.at(out).path
        self.folder = RunFolder(self.shown_path.absolute())  # the program may change directory
        _check_usable(self.folder)
        (self.folder.path / FOLDER).mkdir(parents=True, exist_ok=True)
        host, pid = host_token(), os.getpid()
        name = f"{host}-{pid}-{time.time_ns() // 10**6:x}"
        self.launch = Launch(id=name, host=host, pid=pid, program=program, started=time.time())
        self._origin = time.monotonic()
        self._kills_before: int | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """For the observer."""
        folder = str(self.folder.path / FOLDER)
        return {"folder": folder, "launch": self.launch.id, "origin": self._origin}

    @property
    def has_seen_steps(self) -> bool:
        return any((self.folder.path / FOLDER).glob("*.process.json"))

    def restart_clock(self) -> None:
        self._origin = time.monotonic()

    def abandon(self) -> None:
        """The command could not be started."""
        with contextlib.suppress(OSError):
            (self.folder.path / FOLDER).rmdir()
            self.folder.path.rmdir()

    def describe(self, command: list[str] | None) -> None:
        """A command need not wait for this, so its imports are made here."""
        from benchbed.probes.git import current_commit
        from benchbed.probes.machine import describe_machine, oom_kills

        self._kills_before = oom_kills()
        self.launch.machine = describe_machine()
        commit, commit_time, dirty = current_commit()
        started = datetime.fromtimestamp(self.launch.started, UTC)
        manifest = Manifest(
            started=started.isoformat(timespec="milliseconds"),
            commit=commit,
            commit_time=commit_time,
            dirty=dirty,
            sweep=Sweep(subject=self.launch.program, command=command),
            cases=[],
            command="watch",
            machine=self.launch.machine,
        )
        if not self.folder.is_run:
            self.folder.write_manifest(manifest)
        self._write()

    def end(self, exit_code: int, moment: float) -> None:
        """`moment` is on the monotonic clock."""
        from benchbed.probes.machine import oom_kills

        self.launch.wall_s = moment - self._origin
        self.launch.exit_code = exit_code
        self.launch.was_out_of_memory = (oom_kills() or 0) > (self._kills_before or 0)
        self._write()

    def _write(self) -> None:
        name = f"{FOLDER}/{self.launch.id}.launch.json"
        self.folder.write(name, msgspec.json.encode(self.launch))


def _check_usable(folder: RunFolder) -> None:
    """The machines of one job share a folder, so a watched run that goes on may be joined."""
    if (folder.path / FOLDER).is_dir():
        from benchbed.store.timelines import is_under_way, read_launches

        launches = read_launches(folder.path, lambda _: None)
        if any(map(is_under_way, launches)) or not launches:
            return
    if folder.is_run:
        raise BenchbedError(f"{folder.path} already holds a run. Give another --out.")
    folder.check_usable(resume=False)
