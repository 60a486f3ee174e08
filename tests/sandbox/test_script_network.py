"""A measured script reaches its own processes, and no other server."""

import errno
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import cli
from test_script_files import EACH_WAY, MARKS, run

from benchbed.sandbox import network
from benchbed.sandbox.policy import Means, Policy
from benchbed.supervisor.protection import explained

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can protect files")
OWN_SERVER = """
import socket, subprocess, sys
own = socket.create_server(("127.0.0.1", 0))
socket.create_connection(own.getsockname()).close()
child = f"import socket; socket.create_connection({own.getsockname()})"
subprocess.run([sys.executable, "-c", child], check=True)
"""
EVERY_ROUTE = """
import contextlib, os
assert os.environ["WANDB_MODE"] == "offline" and os.environ["HF_HUB_OFFLINE"] == "1"
assert os.environ["MLFLOW_TRACKING_URI"].startswith("file:")
with contextlib.suppress(OSError):
    socket.create_connection({tracker})
with contextlib.suppress(OSError):
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"loss", {metrics})
with contextlib.suppress(OSError):
    socket.socket(socket.AF_UNIX).connect({database!r})
subprocess.run([sys.executable, "-c", "import socket; socket.create_connection({tracker})"])
"""


@pytest.fixture
def tracker():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


def was_reached(server):
    try:
        if server.type == socket.SOCK_DGRAM:
            server.recv(10)
        else:
            server.accept()[0].close()
    except BlockingIOError:
        return False
    return True


@EACH_WAY
def test_a_script_reaches_its_own_processes_alone(overlay, tracker):
    metrics, database = socket.socket(type=socket.SOCK_DGRAM), socket.socket(socket.AF_UNIX)
    with metrics, database:
        metrics.bind(("127.0.0.1", 0))
        database.bind("database")
        database.listen()
        routes = EVERY_ROUTE.format(
            tracker=tracker.getsockname(), metrics=metrics.getsockname(), database="database"
        )
        done, _ = run(
            MARKS.format(OWN_SERVER + routes),
            BENCHBED_OVERLAY=overlay,
            MLFLOW_TRACKING_URI=f"http://127.0.0.1:{tracker.getsockname()[1]}",
        )
        assert done.returncode == 0, done.stdout
        assert "cannot reach the network" in done.stderr
        for server in (tracker, metrics, database):
            server.setblocking(False)
            assert not was_reached(server), server


@EACH_WAY
def test_a_script_that_needs_the_network_is_told_so_and_can_be_allowed(overlay, tracker):
    source = MARKS.format(f"import socket\nsocket.create_connection({tracker.getsockname()})")
    reason = run(source, BENCHBED_OVERLAY=overlay)[1].reason[0]
    assert "train.py:3" in reason and "--allow-network" in reason
    assert not was_reached(tracker)
    assert run(source, "--allow-network", BENCHBED_OVERLAY=overlay)[0].returncode == 0
    assert was_reached(tracker)


def test_without_the_kernels_help_pythons_own_sockets_are_refused(tracker):
    code = f"""
from benchbed.sandbox import network
network.refuse_in_python()
{OWN_SERVER}
socket.create_connection({tracker.getsockname()})
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ConnectionRefusedError" in done.stderr and "line 11" in done.stderr
    assert not was_reached(tracker)


@pytest.mark.parametrize("host", ["tracker.invalid", "203.0.113.1", "2001:db8::1"])
def test_another_machine_is_refused_even_on_a_port_of_the_scripts_own(host, tracker):
    """This only asks for the decision. It connects to nothing."""
    port = tracker.getsockname()[1]
    assert network.connection_error(host, port, os.getpid()) == errno.ENETUNREACH
    assert network.connection_error("::ffff:127.0.0.1", port, os.getpid()) == 0


@pytest.mark.parametrize(
    "error",
    [
        "URLError: <urlopen error [Errno -3] Temporary failure in name resolution>",
        "OSError: We couldn't connect to 'https://huggingface.co' to load the files",
        "OfflineModeIsEnabled: Cannot reach the hub: offline mode is enabled.",
        "TypeError: Cannot use artifact when in offline mode.",
    ],
)
def test_the_libraries_words_for_a_missing_network_are_understood(error):
    assert "--allow-network" in explained(error, "", Policy(Means("overlay", "namespace"), "/own"))
    assert explained(error, "", Policy(Means("overlay", None), "/own")) == error


def test_a_stall_sends_the_script_no_signal():
    source = """
import faulthandler, signal, time, benchbed

def requeue(number, _):
    open("allowed/requeued", "w").close()

for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT}:
    signal.signal(number, requeue)
faulthandler.dump_traceback_later(1000)
for step in range(12):
    benchbed.mark(1.0, samples=1)
time.sleep(1000)
"""
    Path("train.py").write_text(source)
    flags = ["--backend=numpy", "--device=cpu", "--timeout=1", "--allow-writes=allowed"]
    done = cli("verify", *flags, "--", "python", "train.py")
    assert "at train.py:12 in <module>, in step 13" in " ".join(done.stdout.split())
    assert not Path("allowed/requeued").exists()
