"""Runs get shared, so what is stored names no user, host or home folder."""

import contextlib
import getpass
import re
import socket
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec

from benchbed.spec.record import Record
from benchbed.spec.sweep import Sweep

Stored = TypeVar("Stored", Record, Sweep)


def scrub(stored: Stored) -> Stored:
    replace = msgspec.structs.replace
    if isinstance(stored, Record):
        texts = {name: getattr(stored, name) for name in ("reason", "log", "stacks")}
        return replace(stored, **{name: text and scrub_text(text) for name, text in texts.items()})
    backends = {
        label: replace(
            environment,
            python=environment.python and _without_home(environment.python),
            env={name: _without_home(value) for name, value in environment.env.items()},
        )
        for label, environment in stored.backends.items()
    }
    data, init = (path and _without_home(path) for path in (stored.data, stored.init))
    return replace(stored, data=data, init=init, backends=backends)


def scrub_text(text: str) -> str:
    text = _without_home(text)
    for pattern, stand_in in _names():
        text = pattern.sub(stand_in, text)
    return text


def _without_home(text: str) -> str:
    home = str(Path.home())
    return re.sub(rf"(?<![\w/.-]){re.escape(home)}(?![\w.-])", "~", text) if home != "/" else text


@cache
def _names() -> list[tuple[re.Pattern, str]]:
    names = {socket.gethostname(): "<host>"}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    return [
        (re.compile(rf"(?<!\w){re.escape(name)}(?!\w)"), to) for name, to in names.items() if name
    ]
