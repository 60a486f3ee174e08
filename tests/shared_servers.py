"""Lets the tests share fork servers, since starting one takes up to ten seconds.

Each test has a folder, an import path and a few variables of its own. A shared server is started
without regard to these, and each worker is given them when it is forked.
"""

import os
import sys
from pathlib import Path

from benchbed.spec.requests import Fork
from benchbed.supervisor.pool import ServerPool
from benchbed.supervisor.processes import Launch
from benchbed.worker import server as worker_server

# No library reads these while it is imported.
PER_TEST = (
    "PYTHONPATH",
    "PYTEST_CURRENT_TEST",
    "PLANTED_",
    "MPLBACKEND",
    "GITHUB_STEP_SUMMARY",
    "PYTHONDONTWRITEBYTECODE",
)


def lasting(variables):
    return {name: value for name, value in dict(variables).items() if not name.startswith(PER_TEST)}


FOLDER = str(Path(__file__).parent)
PATH = os.pathsep.join([FOLDER, *sys.path])
SHARED = ServerPool()
usual_environment = {}


class SharingPool(ServerPool):
    """Starts servers of its own only where a test has changed how they are started."""

    def server(self, launch, imports, timeout):
        variables = lasting(launch.variables)
        is_usual = lasting(os.environ) == usual_environment and not launch.early_variables
        is_usual &= (
            launch.python == sys.executable and usual_environment.items() <= variables.items()
        )
        if not is_usual or any(module.startswith("demo") for module in imports.modules):
            return super().server(launch, imports, timeout)
        neutral = Launch(launch.python, FOLDER, (*variables.items(), ("PYTHONPATH", PATH)))
        with_hook = imports._replace(modules=(*imports.modules, __name__))
        return _ForOneTest(SHARED.server(neutral, with_hook, timeout), launch)


class _ForOneTest:
    def __init__(self, server, launch):
        self._server, self._variables = server, dict(launch.variables)

    def __getattr__(self, name):
        return getattr(self._server, name)

    def ask(self, request, descriptors=()):
        if isinstance(request, Fork):
            own = {k: v for k, v in self._variables.items() if k.startswith(PER_TEST)}
            request.environment = own | request.environment
        return self._server.ask(request, descriptors)


def _become_worker_on_the_tests_path(*arguments, become_worker=worker_server.become_worker):
    sys.path[:] = os.environ["PYTHONPATH"].split(os.pathsep)
    sys.dont_write_bytecode = bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    become_worker(*arguments)


if "pytest" not in sys.modules:  # this is a server
    worker_server.become_worker = _become_worker_on_the_tests_path
