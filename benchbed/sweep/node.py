"""What runs on a Dask worker: the same local supervisor, with the inputs sent along."""

import threading
import time
from typing import Any

import msgspec

from benchbed.spec import BenchbedError, Case
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import PROTOCOL, Declaration
from benchbed.spec.record import Record, Software
from benchbed.spec.sweep import Sweep
from benchbed.store import hiding
from benchbed.store.privacy import scrub
from benchbed.subjects import kind_of
from benchbed.supervisor.host import Host
from benchbed.supervisor.place import Place
from benchbed.sweep import shipping
from benchbed.sweep.schedule import Schedule

_hosts: dict[bytes, tuple[Host, threading.Lock]] = {}  # kept between tasks, to import only once
_WATCH_EVERY_S = 0.5


class Offer(msgspec.Struct):
    """What a node can do for one backend."""

    devices: list[str]
    software: Software | None
    problem: str | None


class Welcome(msgspec.Struct):
    offers: dict[str, Offer] = {}
    declarations: list[Declaration] = []
    problem: str | None = None  # with the subject's file
    notices: list[str] = []


Measured = list[tuple[Record, bytes | None]]


def join(
    key: bytes,
    protocol: int,
    sweep: bytes,
    files: dict[str, bytes],
    labels: list[str],
    project: bytes,
) -> bytes:
    """Gives a Welcome. The node keeps its processes for as long as the driver holds that result."""
    import dask
    from distributed import get_worker

    if protocol != PROTOCOL:
        raise RuntimeError(f"its benchbed speaks worker protocol {PROTOCOL}, not {protocol}")
    notices: list[str] = []
    given = msgspec.json.decode(sweep, type=Sweep)
    place = Place(given, notices.append)
    # A nanny tunes malloc and the thread pools for Dask's own tasks.
    for name, value in dask.config.get("distributed.nanny.pre-spawn-environ", {}).items():
        if place.workspace.env.get(name) == str(value):
            del place.workspace.env[name]
    try:
        _unpack(place, files)
        if shipped := msgspec.msgpack.decode(project, type=shipping.Project | None):
            shipping.unpack(shipped, place)
        inputs = kind_of(given).inputs_on_node(place.scratch.path)
    except BaseException:
        place.scratch.remove()
        raise
    host, busy = Host(given, inputs, place=place), threading.Lock()
    with busy:
        _hosts[key] = host, busy
        threading.Thread(target=_close_with_driver, args=(key, get_worker()), daemon=True).start()
        return msgspec.json.encode(_welcome(host, labels, notices))


def _unpack(place: Place, files: dict[str, bytes]) -> None:
    folder = place.scratch.path
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    if place.workspace.source_file:
        place.workspace.source_file = folder / next(iter(files))


def _welcome(host: Host, labels: list[str], notices: list[str]) -> Welcome:
    welcome = Welcome(notices=notices)
    try:
        welcome.declarations = host.declarations()
    except CaseFailed as failure:
        return Welcome(problem=failure.reason)
    except BenchbedError as error:
        return Welcome(problem=str(error))
    hiding.remember(host.sweep, welcome.declarations)
    if not labels:
        for declaration in welcome.declarations:
            labels += [str(name).lower() for name in declaration.axes.get("backend", [])]
        labels = list(dict.fromkeys(labels))
    for label, survey in host.servers.surveys(labels).items():
        if isinstance(survey, CaseFailed):
            welcome.offers[label] = Offer([], None, survey.reason)
        else:
            welcome.offers[label] = Offer(
                [d.name for d in survey.devices], survey.origin.software, None
            )
    return welcome


def _close_with_driver(key: bytes, worker: Any) -> None:
    """The scheduler drops a client's results when it goes, however it ends."""
    while (task := worker.state.tasks.get(key.decode())) and task.state not in (
        "cancelled",
        "released",
    ):
        time.sleep(_WATCH_EVERY_S)
    host, busy = _hosts.pop(key)
    host.abandon()
    with busy:
        host.close()


def measure(key: bytes, cases: bytes, budget: float) -> bytes | None:
    """All the rounds of a group of cases, so that they come from one machine. Gives Measured, or
    None if this worker has restarted since it joined."""
    joined = _hosts.get(key)
    if joined is None:
        return None
    host, busy = joined
    kept: dict[str, tuple[Record, bytes | None]] = {}

    def keep(record: Record, weights: bytes | None) -> None:
        kept[record.id] = record, weights or kept.get(record.id, (None, None))[1]

    def load(case: Case) -> Record | None:
        return kept[case.id][0] if case.id in kept else None

    with busy:
        group = msgspec.json.decode(cases, type=list[Case])
        Schedule(host, group, load, keep).run(time.monotonic(), budget)
    return msgspec.json.encode([(scrub(record), weights) for record, weights in kept.values()])
