"""Runs a command as a shell would, with the observer in each of its Python processes."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchbed.observer.environment import variables
from benchbed.observer.timeline.start import VARIABLE
from benchbed.spec import BenchbedError
from benchbed.spec.levers import in_order, join_levers, read_levers, split_levers
from benchbed.spec.script import split_variables
from benchbed.supervisor.console import warn
from benchbed.watching.launch import Launching
from benchbed.watching.signals import Relay

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # a shell's exit codes
_SUBSCRIBER = "benchbed.observer.timeline.start:watch_this_process"
_POLL_S = 1.0


def watch_command(
    words: list[str], out: Path | None, environment: Mapping[str, str], levers: str | None = None
) -> int:
    """Gives the command's exit code, or minus the signal that killed it."""
    leading, command = split_variables(words)
    if not command:
        raise BenchbedError("give the command after `--`: benchbed watch -- python train.py")
    environment = {**environment, **leading}
    names = in_order(split_levers(read_levers(levers)))
    launching = None
    try:
        launching = Launching(out, _program_of(command))
        launching.launch.levers = join_levers(names)
        environment |= variables(_SUBSCRIBER, environment)
        environment[VARIABLE] = json.dumps(launching.settings | {"levers": names})
    except OSError as error:
        warn(f"benchbed cannot make the run's folder, so the command runs unwatched: {error}")

    relay = Relay()
    try:
        process = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        relay.close()
        warn(f"error: cannot run {shlex.quote(command[0])}: {error.strerror}.{_hint(command)}")
        if launching:
            launching.abandon()
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
    relay.deliver = process.send_signal
    _let_go_of_input()
    ended, faults = threading.Event(), list[Exception]()
    follower = threading.Thread(target=_follow, args=(launching, words, ended, faults), daemon=True)
    follower.start()
    exit_code = process.wait()
    moment = time.monotonic()
    ended.set()
    relay.close()
    # Another Ctrl-C gives up the summary, and no more.
    with contextlib.suppress(KeyboardInterrupt), _shielded(faults):
        follower.join()
        if launching and not faults:
            launching.launch.was_told_to_stop = relay.has_passed_stop
            launching.end(exit_code, moment)
            _conclude(launching)
    return exit_code


def _program_of(command: list[str]) -> str:
    """For a run that shows no step. Otherwise each process names itself."""
    scripts = [word for word in command if word.endswith((".py", ".sh"))]
    return Path((scripts or command)[0]).name


def _hint(command: list[str]) -> str:
    return " Put `python` before it." if command[0].endswith(".py") else ""


def _let_go_of_input() -> None:
    """The input is the command's alone, and nothing that benchbed starts may read it."""
    with open(os.devnull) as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)


@contextlib.contextmanager
def _shielded(faults: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        faults.append(error)
        warn(f"benchbed has stopped following the command, which is not affected: {error}")


def _follow(
    launching: Launching | None, words: list[str], ended: threading.Event, faults: list[Exception]
) -> None:
    if launching:
        with _shielded(faults):
            launching.describe(words)
            # Until the first step, benchbed's imports would compete with the command's.
            while not (launching.has_seen_steps or ended.wait(_POLL_S)):
                pass
            from benchbed.watching.alerts import Alerts

            Alerts(launching.folder.path).follow(ended)


def _conclude(launching: Launching) -> None:
    from benchbed.views.formats import as_table
    from benchbed.watching.ending import save_plot

    results = save_plot(launching.folder)
    with contextlib.suppress(OSError):
        print(f"\n{as_table(results, sys.stderr)}", file=sys.stderr, flush=True)
    plot = ", with timeline.png" if any(row.course for row in results.rows) else ""
    warn(f"Saved in {launching.shown_path}{plot}.")
