"""The Dask workers that a sweep can use, as they come, go, freeze and restart."""

import time
import uuid
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from benchbed import backends
from benchbed.spec import BenchbedError, Case
from benchbed.spec.protocol import PROTOCOL
from benchbed.supervisor.console import warn
from benchbed.supervisor.host import Host
from benchbed.sweep import node, shipping

_LEAST_SILENCE_S = 10  # a busy worker's heartbeat can be late


@dataclass(eq=False)
class Node:
    address: str
    joined: Any  # a future. While it is held, the node keeps its processes
    welcome: node.Welcome | None = None
    heartbeat: Any = None
    heard_at: float = field(default_factory=time.monotonic)

    def can_run(self, case: Case) -> bool:
        offer = self.welcome.offers.get(case.backend) if self.welcome else None
        return offer is not None and case.device in offer.devices


class Nodes:
    def __init__(self, client: Any, host: Host) -> None:
        self._client, self._host, self._sweep = client, host, host.sweep
        self._known: dict[str, Node] = {}
        self.ever: list[Node] = []  # that gave their welcome, those that have gone too

    def refresh(self) -> list[Node]:
        """Ask the scheduler for its workers, and give the nodes that answer."""
        try:
            workers = self._client.scheduler_info(n_workers=-1)["workers"]
        except Exception as error:
            raise BenchbedError(f"lost the Dask scheduler ({error}); use --resume") from None
        if self._client.status != "running":
            raise BenchbedError("lost the Dask scheduler; use --resume")
        for address in self._known.keys() - workers.keys():
            self.forget(self._known[address])
        for address, about in workers.items():
            one = self._known.get(address) or self._known.setdefault(address, self._join(address))
            if one.heartbeat != about["last_seen"]:
                one.heartbeat, one.heard_at = about["last_seen"], time.monotonic()
            if one.welcome is None and one.joined.done():
                self._greet(one)
        return self.live()

    def live(self) -> list[Node]:
        """The nodes that answered at the last refresh, and have not been forgotten since."""
        patience = max(_LEAST_SILENCE_S, self._sweep.timeout)
        return [one for one in self._known.values() if time.monotonic() - one.heard_at < patience]

    def forget(self, one: Node) -> None:
        """If it is still there, it joins anew."""
        if self._known.get(one.address) is one:
            self._known.pop(one.address).joined.cancel()

    def leave(self) -> None:
        for one in list(self._known.values()):
            self.forget(one)

    def _greet(self, one: Node) -> None:
        try:
            one.welcome = msgspec.json.decode(one.joined.result(timeout=30), type=node.Welcome)
        except Exception as error:
            warn(f"A Dask worker is left out; is benchbed installed there? {error}")
            one.welcome = node.Welcome()
        told = {notice for other in self.ever if other.welcome for notice in other.welcome.notices}
        for notice in one.welcome.notices:
            if notice not in told:
                warn(f"On a Dask worker: {notice}")
        self.ever.append(one)

    def _join(self, address: str) -> Node:
        sweep, key = self._sweep, f"benchbed-join-{uuid.uuid4().hex}"
        labels = sweep.axes.get("backend") or list(sweep.backends)
        if not (labels or self._host.kind.declares_axes):
            labels = backends.installed()
        # Not the bare key, which Dask would take for a reference to the task itself.
        arguments = (
            key.encode(),
            PROTOCOL,
            msgspec.json.encode(sweep),
            self._files,
            labels,
            self._project,
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return Node(
                address, self._client.submit(node.join, *arguments, key=key, workers=[address])
            )

    def measure(self, one: Node, cases: list[Case], budget: float) -> Any:
        arguments = one.joined.key.encode(), msgspec.json.encode(cases), budget
        return self._client.submit(node.measure, *arguments, workers=[one.address], pure=False)

    @cached_property
    def _project(self) -> bytes:
        return msgspec.msgpack.encode(shipping.pack(self._host))

    @cached_property
    def _files(self) -> dict[str, bytes]:
        """What the user brought travels with the task, so no file system need be shared. It is
        read once, so that a node that joins late gets the same code."""
        files = self._host.kind.files_for_node(self._sweep, self._host.inputs)
        return {name: path.read_bytes() for name, path in files.items()}
