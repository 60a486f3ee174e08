"""Gives a job ports of its own for its rendezvous.

Jobs that are timed in turns are alive together. Without network namespaces they would all ask for
the same port, or meet a real training on it.
"""

import contextlib
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchbed.observer.patches import Patches


def use_own_ports(folder: Path) -> None:
    """All the job's processes give the same folder. A link there leads from a port to its own."""

    def settle(port: int, own: int) -> int:
        link = folder / f"port-{port}"
        with contextlib.suppress(FileExistsError):
            link.symlink_to(str(own))
        return int(link.readlink().name)

    def own_port(port: int) -> int:
        free = _free_port()
        return port and settle(port, settle(free, free))

    def create(original: Callable, store: Any, *given: Any, **named: Any) -> None:
        if "port" in named:
            named["port"] = own_port(named["port"])
        else:
            given = given[0], own_port(given[1]), *given[2:]
        original(store, *given, **named)
        settle(store.port, store.port)  # the system may have chosen it

    if torch.distributed.is_available():
        Patches().wrap(torch.distributed.TCPStore, "__init__", create)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
