"""Cases on Dask distributed: a group at a time on each node that has their backends and device."""

import contextlib
import math
import time
from collections import Counter
from typing import Any

import msgspec

from benchbed.spec import BenchbedError, Case, Status
from benchbed.spec.record import Record, Software
from benchbed.store import hiding
from benchbed.supervisor.console import warn
from benchbed.supervisor.groups import MOST_MEMBERS, Keep
from benchbed.supervisor.host import Host
from benchbed.sweep import node
from benchbed.sweep.cluster_nodes import Node, Nodes
from benchbed.sweep.plan import expand, require_source_file
from benchbed.sweep.schedule import default_budget, rival_sets

_ATTEMPTS = 3  # a case that takes down every node must not be retried for ever
_POLL_S = 0.05


class Cluster:
    """`client` is a Dask client, or a scheduler's address."""

    def __init__(self, client: Any, host: Host) -> None:
        self._client, self._host, self._sweep = client, host, host.sweep
        self._exit = contextlib.ExitStack()
        self._nodes = Nodes(client, host)
        self._waiting: list[Case] = []
        self._losses = Counter[Case]()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(Exception), self._exit:  # the scheduler may be gone
            self._nodes.leave()

    def plan(self) -> list[Case]:
        hiding.admit(self._sweep)
        declarations = []
        if self._host.kind.declares_axes:
            require_source_file(self._host)
            answered = [one for one in self._welcomes() if one.offers or one.declarations]
            declarations = answered[0].declarations
        return expand(self._sweep, self._host.inputs, self._devices, None, declarations)

    def software(self, label: str) -> Software | None:
        found = [offer.software for offer in self._offers(label)]
        return min(filter(None, found), key=msgspec.json.encode, default=None)

    def _offers(self, label: str) -> list[node.Offer]:
        welcomes = [one.welcome for one in self._nodes.ever if one.welcome]
        return [welcome.offers[label] for welcome in welcomes if label in welcome.offers]

    def _welcomes(self) -> list[node.Welcome]:
        """Waits for the nodes that are there to answer, and for one at least."""
        if isinstance(self._client, str):
            self._client = self._exit.enter_context(_connect(self._client))
            self._nodes = Nodes(self._client, self._host)
        deadline = time.monotonic() + self._sweep.start_timeout
        if not (live := self._nodes.refresh()):
            warn("Waiting for a Dask worker to join.")
        while not (live and all(one.welcome for one in live)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            live = self._nodes.refresh()
        welcomes = [one.welcome for one in self._nodes.ever if one.welcome]
        if not any(welcome.offers or welcome.declarations for welcome in welcomes):
            if problem := next(filter(None, (welcome.problem for welcome in welcomes)), None):
                raise BenchbedError(f"no Dask worker can load {self._sweep.subject}: {problem}")
            raise BenchbedError("no Dask worker that can run benchbed has joined the scheduler")
        return welcomes

    def _devices(self, labels: list[str]) -> dict[str, list[str]]:
        self._welcomes()
        return {
            label: sorted({d for offer in self._offers(label) for d in offer.devices}) or ["cpu"]
            for label in labels
        }

    def run(self, cases: list[Case], keep: Keep) -> None:
        for case in cases:
            if any(one.can_run(case) for one in self._nodes.ever):
                self._waiting.append(case)
            else:
                keep(self._unavailable(case), None)
        running: dict[str, tuple[Node, list[Case], Any]] = {}
        last_work = time.monotonic()
        while self._waiting or running:
            live = self._nodes.refresh()
            for address, (one, group, future) in list(running.items()):
                if future.done() or one not in live:
                    del running[address]
                    self._collect(one, group, future, keep)
            live = self._nodes.live()  # a node that has restarted must join again before it works
            for one in live:
                if one.address not in running and (group := self._take(one, len(cases), len(live))):
                    # Nodes work side by side, so each may spend the whole budget on its share.
                    budget = default_budget(self._sweep, len(cases)) * len(group) / len(cases)
                    budget *= len(live) if self._sweep.budget else 1
                    running[one.address] = one, group, self._nodes.measure(one, group, budget)
            if running:
                last_work = time.monotonic()
            elif time.monotonic() - last_work > self._sweep.start_timeout:
                while self._waiting:
                    keep(self._unavailable(self._waiting.pop()), None)
            time.sleep(_POLL_S)

    def _take(self, one: Node, cases: int, nodes: int) -> list[Case]:
        """Choose a node's next group: whole sets of rivals, leaving work for the other nodes."""
        if not (possible := [case for case in self._waiting if one.can_run(case)]):
            return []
        size = min(MOST_MEMBERS, cases if nodes == 1 else max(4, math.ceil(cases / nodes / 2)))
        group: list[Case] = []
        for rivals in rival_sets(possible, self._sweep)[0]:
            if group and len(group) + len(rivals) > size:
                break
            group += rivals
        # Cases that cannot share a device, and those that have lost nodes twice, go one by one.
        if self._sweep.epochs or self._sweep.memory_limit or self._losses[group[0]] > 1:
            group = group[:1]
        self._waiting = [case for case in self._waiting if case not in group]
        return group

    def _collect(self, one: Node, group: list[Case], future: Any, keep: Keep) -> None:
        from distributed import KilledWorker

        result = None
        try:
            if future.status in ("finished", "error"):
                result = future.result(timeout=30)
        except (KilledWorker, TimeoutError):
            pass
        except Exception as error:
            reason = f"its Dask task raised {type(error).__name__}: {error}"
            for case in group:
                keep(_failed(case, Status.CRASHED, reason), None)
            return
        if result:
            for record, weights in msgspec.json.decode(result, type=node.Measured):
                keep(record, weights)
            return
        if future.status == "finished":  # the worker has restarted on its old address
            self._nodes.forget(one)
        future.cancel()
        warn(
            f"A Dask worker was lost or does not answer, so {len(group)} case(s) run again. "
            "If it is frozen, end it: other workers on its machine wait for its device."
        )
        self._losses.update(group)
        for case in group:
            if self._losses[case] < _ATTEMPTS:
                self._waiting.append(case)
            else:
                keep(_failed(case, Status.CRASHED, f"its node was lost {_ATTEMPTS} times"), None)

    def _unavailable(self, case: Case) -> Record:
        reason = f"no Dask worker has {case.backend} on {case.device}"
        problem = next(filter(None, (offer.problem for offer in self._offers(case.backend))), None)
        return _failed(case, Status.UNAVAILABLE, f"{reason}: {problem}" if problem else reason)


def _failed(case: Case, status: Status, reason: str) -> Record:
    return Record(id=case.id, case=case, status=status, reason=reason)


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise BenchbedError("a scheduler needs Dask; add with: pip install distributed") from None
    try:
        return Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BenchbedError(f"cannot reach a Dask scheduler at {address}: {error}") from None
