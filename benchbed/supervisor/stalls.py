"""Says where a stalled worker stood, from the stacks that it dumped."""

import contextlib
import re
import socket
from pathlib import Path

from benchbed.observer.places import is_ours, is_users
from benchbed.spec.protocol import NO_STEP_ADVICE, STEP_MARK, Phase

_QUIET_S = 0.3


def read_stacks(connection: socket.socket) -> str:
    """Let the worker dump its stacks, and then its step. `worker/stalls.py` is the other end."""
    connection.settimeout(_QUIET_S)
    dumped = _drain(connection)
    with contextlib.suppress(OSError):
        connection.send(b"?")
    dumped += _drain(connection)
    # The first line is faulthandler's heading, after the zeros that filled the socket.
    return dumped.partition(b"\n")[2].decode(errors="replace")


def _drain(connection: socket.socket) -> bytes:
    received = b""
    with contextlib.suppress(OSError):
        while piece := connection.recv(2**16):
            received += piece
    return received


def describe_stall(phase: Phase, patience: float, held: str, stacks: str) -> str:
    """`held` is the worker's host memory, in words."""
    where = _place(stacks)
    if phase == "starting":
        return (
            f"the script took no training step in {patience:g} s{where}. If it needs longer to "
            f"start, raise --start-timeout. {NO_STEP_ADVICE}"
        )
    if step := re.search(rf"^{STEP_MARK}(\d+)$", stacks, re.MULTILINE):
        where += f", in step {int(step[1]):,}"
    flag = "--timeout" if phase == "running" else "--start-timeout"
    return (
        f"no progress for {patience:g} s while {phase}{where}, with {held} of host memory held. "
        f"If it only needs longer, raise {flag}."
    )


def _place(stacks: str) -> str:
    """The innermost line of the user's code on the main thread, which is dumped last."""
    main_thread = re.split(r"(?m)^(?:Current t|T)hread 0x", stacks)[-1]
    frames = re.findall(r'File "(.+)", line (\d+) in (\S+)', main_thread)
    users = [frame for frame in frames if is_users(frame[0])]
    for file, line, function in users or [frame for frame in frames[:1] if not is_ours(frame[0])]:
        return f", at {Path(file).name}:{line} in {function}"
    return ""
