"""Lets the tests share fork servers, since starting one takes up to ten seconds.

Each test has a folder, an import path and a few variables of its own. A shared server is started
without regard to these, and each worker is given them when it is forked.
"""

import gc
import os
import sys
from pathlib import Path

from benchbed import backends
from benchbed.probes import sources
from benchbed.supervisor.pool import NO_IMPORTS, Imports, ServerPool
from benchbed.supervisor.processes import Launch

# No test depends on a library's having read one of these while it was imported.
PER_TEST = (
    "PYTHONPATH",
    "PATH",
    "GIT_",
    "HF_",
    "PYTEST_CURRENT_TEST",
    "PLANTED_",
    "MPLBACKEND",
    "BENCHBED_OVERLAY",
    "MLFLOW_",
    "GITHUB_",
    "PYTHONDONTWRITEBYTECODE",
    "OPENBLAS_THREAD_TIMEOUT",
)
# A test that sets one of these looks at the servers themselves.
NEEDS_OWN_SERVERS = {"BENCHBED_TEST_MARK", "BENCHBED_START"}
KINDS = (
    "benchbed.subjects.mlp.kind",
    "benchbed.subjects.mlp.inference",
    "benchbed.subjects.step.kind",
    "benchbed.subjects.step.subject",
    "benchbed.subjects.script.kind",
    "benchbed.subjects.script.subject",
)
FOLDER = str(Path(__file__).parent)
SEARCH_PATHS = (
    ("PYTHONPATH", os.pathsep.join([FOLDER, *sys.path])),
    ("PATH", os.environ.get("PATH", os.defpath)),
)
SHARED = ServerPool()
extra_modules = []  # a test may name a library that all its workers import


class SharingPool(ServerPool):
    def server(self, launch, imports, timeout, so_far=NO_IMPORTS):
        variables = dict(launch.variables)
        is_special = launch.early_variables or NEEDS_OWN_SERVERS & variables.keys()
        has_plug_in = any(module.startswith("demo") for module in imports.modules)
        if launch.python != sys.executable or is_special or has_plug_in:
            return super().server(launch, imports, timeout, so_far)
        lasting = {name: v for name, v in variables.items() if not name.startswith(PER_TEST)}
        neutral = Launch(launch.python, FOLDER, (*sorted(lasting.items()), *SEARCH_PATHS))
        widened = _widened(imports, variables.get("PLANTED_BACKEND"))
        return _ForOneTest(SHARED.server(neutral, widened, timeout), variables)


def _widened(imports, planted_backend):
    """One set of imports for each framework, so that one server does for all its tests."""
    if imports == NO_IMPORTS:
        return Imports((__name__,))
    modules, variables = ["memray", __name__, *KINDS], ()
    for name in ("numpy", *backends.FRAMEWORKS, "native"):
        framework = backends.BUILT_IN[name]
        is_wanted = framework.module in imports.modules or name == planted_backend
        # TensorFlow imports JAX, which its survey then finds.
        is_wanted |= name == "jax" and "tensorflow" in modules
        if is_wanted or name == "numpy":
            modules += [framework.adapter.partition(":")[0], *framework.preloads]
            modules += framework.compiler_preloads
    # Keras chooses its backend as it is imported, which TensorFlow does too.
    if "tensorflow" in modules or extra_modules:
        variables = tuple(one for one in imports.variables if one[1] != "tensorflow")
    if set(modules) & set(backends.FRAMEWORKS):
        modules += extra_modules
    return Imports(tuple(modules), variables)


class _ForOneTest:
    def __init__(self, server, variables):
        self._server, self._variables = server, variables

    def __getattr__(self, name):
        return getattr(self._server, name)

    def fork(self, request, descriptors):
        own = {name: v for name, v in self._variables.items() if name.startswith(PER_TEST)}
        request.environment = own | request.environment
        return self._server.fork(request, descriptors)


def _take_the_tests_path(watch_imports=sources.watch_imports):
    """A new worker calls this once. It returns, so that it is not taken for a user's frame."""
    sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)
    sys.dont_write_bytecode = bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    watch_imports()


def _freeze_imports(server=os.getpid()):  # noqa: B008
    """A worker's first full collection would otherwise walk, and so copy, all of a framework."""
    if os.getpid() == server:
        gc.freeze()


if "pytest" not in sys.modules:  # this is a server
    os.register_at_fork(before=_freeze_imports)
    sources.watch_imports = _take_the_tests_path
