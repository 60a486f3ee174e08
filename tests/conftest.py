import os
import sys
import tempfile
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import shared_servers
from hypothesis import settings
from threadpoolctl import threadpool_limits

from benchbed.backends import FRAMEWORKS
from benchbed.data.prepared import map_arrays, prepare_mnist
from benchbed.probes.gpu import cards
from benchbed.probes.machine import allowed_cpus
from benchbed.supervisor import servers, training
from benchbed.supervisor.pool import ServerPool
from benchbed.views import saved_plots

pytest_plugins = ["pytester"]
ALL_CORES = allowed_cpus()
TESTS_WITH_PLOTS = ("test_plots", "test_cli", "test_counting", "test_training", "test_tune")
matplotlib.use("Agg")
settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run those in tests/thorough.txt")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        slow = Path(__file__).with_name("thorough.txt").read_text().splitlines()
        for item in items:
            if item.name in slow or item.originalname in slow:
                item.add_marker(pytest.mark.skip(reason="it runs with --thorough"))
    if not cards()[0]:
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="no NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def own_devices(tmp_path_factory):
    """Parallel test processes get their own device locks and cores, so that none waits."""
    tempfile.tempdir = os.environ["TMPDIR"] = str(tmp_path_factory.mktemp("tmp"))
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    )
    os.environ.pop("GITHUB_STEP_SUMMARY", None)
    os.environ.pop("GITHUB_ACTIONS", None)
    # Each case compiles into an empty cache. Without this, torch.compile would first try every
    # vector instruction set of the CPU, each with a C++ build and a new import of torch.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
    if (name := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores, count = allowed_cpus(), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, cores[int(name[2:]) % count :: count] or cores)
        threadpool_limits(len(allowed_cpus()))  # NumPy has already made a thread for each core
    yield
    shared_servers.SHARED.stop_all()
    assert not set(FRAMEWORKS) & set(sys.modules), "only a worker may import a framework"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def fork_servers(request, monkeypatch):
    if not {"own_servers", "all_cores"} & set(request.fixturenames):
        monkeypatch.setattr(servers, "ServerPool", shared_servers.SharingPool)


@pytest.fixture
def reused_servers(monkeypatch):
    """For a test that starts benchbed in other processes, and does not look at its intervals. A new
    server for each round would take most of its time."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("reusing_servers")), os.pathsep)
    monkeypatch.setattr(ServerPool, "retire_if_used", lambda *_: None)


@pytest.fixture(autouse=True)
def quick_plots(request, monkeypatch):
    """Drawing a run's plots takes longer than many a test's run."""
    if request.module.__name__ not in TESTS_WITH_PLOTS:
        monkeypatch.setattr(saved_plots, "png", lambda *_: b"not drawn")
        monkeypatch.setattr(saved_plots, "peak_parts", lambda _: {})


@pytest.fixture(autouse=True)
def short_recordings(monkeypatch):
    """Most of the tests' scripts never end, so each comparison would follow them for a minute."""
    monkeypatch.setattr(training, "SCRIPT_SECONDS", 0.5)


@pytest.fixture
def keras_preloaded(monkeypatch):
    """Importing Keras takes seconds, which each worker would otherwise spend again."""
    monkeypatch.setattr(shared_servers, "extra_modules", ["keras"])


@pytest.fixture
def own_servers():
    """For a test of how fork servers start and end."""


@pytest.fixture
def all_cores():
    """For a test that needs more than the one core of a parallel test process."""
    if len(ALL_CORES) < 2 or not hasattr(os, "sched_setaffinity"):
        pytest.skip("needs two cores")
    own = allowed_cpus()
    os.sched_setaffinity(0, ALL_CORES)
    yield
    os.sched_setaffinity(0, own)


@pytest.fixture(scope="session")
def digits():
    """The first 120 images of MNIST as 0–255, and their labels."""
    arrays = map_arrays(prepare_mnist())
    images = np.rint(arrays["train_inputs"][:120] * 255).astype(np.uint8)
    return images, arrays["train_labels"][:120]


@pytest.fixture
def tiny(digits, tmp_path):
    """Options for the cheapest real case."""
    np.savez(tmp_path / "tiny.npz", X=digits[0], y=digits[1])
    return {
        "data": str(tmp_path / "tiny.npz"),
        "backend": "numpy",
        "device": "cpu",
        "weights": "dense",
        "hidden": "8",
        "batch_size": 10,
        "seconds": 0.01,
        "rounds": 1,
    }
