"""The fork servers that are running. The pool knows nothing of sweeps or cases."""

import threading
from typing import NamedTuple

from benchbed.supervisor.processes import Launch, Server
from benchbed.worker.requests import Request
from benchbed.worker.server import ForkServer


class Imports(NamedTuple):
    """What a server imports before it forks, and the variables that it sets first."""

    modules: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()
    left_out: tuple[str, ...] = ()  # optional imports of those modules, which only take time


NO_IMPORTS = Imports()


class ServerPool:
    def __init__(self) -> None:
        self._servers: dict[tuple[Launch, Imports], Server] = {}
        self._retired: list[Server] = []  # each ends with its last worker
        self._lock = threading.Lock()

    def server(
        self, launch: Launch, imports: Imports, timeout: float, so_far: Imports = NO_IMPORTS
    ) -> Server:
        """A running server that has made these imports and no others.

        If one has made the imports `so_far`, it makes the rest, which saves starting another.
        """
        with self._lock:
            self._forget_dead_servers()
            server = self._servers.get((launch, imports))
            if server is None:
                server = self._servers.pop((launch, so_far), None) or Server(launch, timeout)
                self._servers[launch, imports] = server
        variables = dict(imports.variables)
        server.ask(Request.of(ForkServer.preload, imports.modules, variables, imports.left_out))
        return server

    def retire_if_used(self, launch: Launch, imports: Imports, case_id: str) -> None:
        """Make sure that the case's next round comes from a server that gave it no earlier one.

        The workers of one server share its layout in memory and its hash seed. These can change a
        step's time severalfold, so such rounds would be one sample that is counted several times.
        """
        with self._lock:
            server = self._servers.get((launch, imports))
            if server and case_id in server.timed_cases:
                self._retired.append(self._servers.pop((launch, imports)))
                server.retire()

    def stop(self, launch: Launch, imports: Imports) -> None:
        with self._lock:
            server = self._servers.pop((launch, imports), None)
        if server:
            server.close()

    def stop_all(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()
        while self._retired:
            self._retired.pop().close()

    def _forget_dead_servers(self) -> None:
        for key, server in list(self._servers.items()):
            if not server.alive:
                self._servers.pop(key).close()
