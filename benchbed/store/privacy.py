"""Runs get shared, so what is stored names no user, host or home folder, and holds no secret."""

import contextlib
import getpass
import re
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from benchbed.spec.record import LeverSearch, Record
from benchbed.spec.sweep import Sweep
from benchbed.store.hiding import hide

Stored = TypeVar("Stored", Record, Sweep)


def scrub(stored: Stored) -> Stored:
    stored = hide(stored)  # first, since a secret may have the user's name in it
    if isinstance(stored, Record):
        names = "reason", "log", "stacks", "why_no_twin", "failed_resume", "crash"
        texts = {name: getattr(stored, name) for name in names}
        if stored.training:
            note = scrub_text(stored.training.note)
            stored = replace(stored, training=replace(stored.training, note=note))
        return replace(stored, **{name: text and scrub_text(text) for name, text in texts.items()})
    return replace(_with_paths(stored, _scrub_path), function=None)


def scrub_search(search: LeverSearch) -> LeverSearch:
    """Only these parts hold names from the user's code."""
    places = {scrub_text(hide(place)): seconds for place, seconds in search.slow_lines.items()}
    host_syncs = [scrub_text(place) for place in hide(search.host_syncs)]
    code = {name: scrub_text(hide(lines)) for name, lines in search.code.items()}
    return replace(search, code=code, slow_lines=places, host_syncs=host_syncs)


def restore(sweep: Sweep) -> Sweep:
    """A stored sweep as it was given, for the same user on the same machine."""
    return _with_paths(sweep, restore_text)


def _with_paths(sweep: Sweep, change: Callable[[str], str]) -> Sweep:
    backends = {
        label: replace(
            environment,
            python=environment.python and change(environment.python),
            env={name: change(value) for name, value in environment.env.items()},
        )
        for label, environment in sweep.backends.items()
    }
    data, init, subject = (
        path and change(path) for path in (sweep.data, sweep.init, sweep.subject)
    )
    command = sweep.command and list(map(change, sweep.command))
    sweep = replace(sweep, allow_writes=list(map(change, sweep.allow_writes)))
    return replace(sweep, data=data, init=init, subject=subject, command=command, backends=backends)


def scrub_text(text: str) -> str:
    home = str(Path.home())
    if home != "/":
        text = re.sub(rf"(?<![\w/.-]){re.escape(home)}(?![\w.-])", "~", text)
    for stand_in, name in _names().items():
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stand_in, text)
    return text


def _scrub_path(text: str) -> str:
    return scrub_text(text) if "/" in text else text


def restore_text(text: str) -> str:
    text = re.sub(r"(?<![^:=\s])~(?=[/:\s]|$)", lambda _: str(Path.home()), text)
    for stand_in, name in _names().items():
        text = text.replace(stand_in, name)
    return text


def _names() -> dict[str, str]:
    names = {"<host>": socket.gethostname()}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names["<user>"] = getpass.getuser()
    return {stand_in: name for stand_in, name in names.items() if name}
