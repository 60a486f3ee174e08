"""Says where a stalled worker stood, from the stacks that it dumped."""

import contextlib
import re
import socket
import time
from collections.abc import Callable

from benchbed.observer.places import frames_in_dump, is_ours, place_in_dump
from benchbed.observer.ranks import may_wait_for_ranks
from benchbed.spec.protocol import (
    ASKS_EXCESS,
    ASKS_STEP,
    EXCESS_MARK,
    NO_STEP_ADVICE,
    STEP_MARK,
    Phase,
)

_QUIET_S = 0.3
_EXPLAINING_S = 5.0


def read_stacks(connection: socket.socket) -> str:
    """Let the worker dump its stacks, and then its step. `worker/stalls.py` is the other end."""
    connection.settimeout(_QUIET_S)
    dumped = _drain(connection)
    with contextlib.suppress(OSError):
        connection.send(ASKS_STEP)
    dumped += _drain(connection)
    # The first line is faulthandler's heading, after the zeros that filled the socket.
    return dumped.partition(b"\n")[2].decode(errors="replace")


def read_excess(connection: socket.socket, read_log: Callable[[], str]) -> str | None:
    """A worker's own account of why it is over its memory limit."""
    deadline = time.monotonic() + _EXPLAINING_S
    with contextlib.suppress(OSError):
        connection.send(ASKS_EXCESS)
        while time.monotonic() < deadline:
            if found := re.search(f"{EXCESS_MARK}(.*)", read_log()):
                return found[1]
            time.sleep(0.02)
    return None


def _drain(connection: socket.socket) -> bytes:
    received = b""
    with contextlib.suppress(OSError):
        while piece := connection.recv(2**16):
            received += piece
    return received


def describe_stall(phase: Phase, patience: float, held: str, stacks: str) -> str:
    """`held` is the worker's host memory, in words."""
    where = place_in_dump(stacks)
    if phase == "starting":
        return (
            f"the script took no training step in {patience:g} s{where}. If it needs longer to "
            f"start, raise --start-timeout. {NO_STEP_ADVICE}"
        )
    if step := _step_in(stacks):
        where += f", in step {step:,}"
    flag = "--timeout" if phase == "running" else "--start-timeout"
    return (
        f"no progress for {patience:g} s while {phase}{where}, with {held} of host memory held. "
        f"If it only needs longer, raise {flag}."
    )


def describe_ranks_stall(patience: float, stacks: dict[int, str]) -> str:
    """For a launched job, from each rank's stacks. It names the ranks that the others wait for."""
    steps = {rank: _step_in(dump) for rank, dump in stacks.items()}
    waiting = {rank for rank, dump in stacks.items() if _is_waiting(dump)}
    suspects = [rank for rank, dump in stacks.items() if rank not in waiting and _has_script(dump)]
    advice = "If it only needs longer, raise --timeout."
    if not suspects and len(waiting) < len(stacks):
        idle, busy = min(stacks.keys() - waiting), min(waiting, default=0)
        return (
            f"no progress for {patience:g} s: rank {busy} waits{place_in_dump(stacks[busy])}, for "
            f"rank {idle}, which has ended or has finished its steps. All ranks must take the "
            "same number of steps."
        )
    # On a GPU, a rank that waits may do so at any line. But it has got further.
    rank = min(suspects or stacks, key=lambda one: steps[one] or 0)
    where = place_in_dump(stacks[rank]) + (f", in step {steps[rank]:,}" if steps[rank] else "")
    if len(stacks) == 1:
        return f"no progress for {patience:g} s{where}. {advice}"
    if not suspects:
        return f"no progress for {patience:g} s: every rank waits for another, rank {rank}{where}."
    return f"rank {rank}: no progress for {patience:g} s{where}. {advice}"


def _step_in(stacks: str) -> int | None:
    found = re.search(rf"^{STEP_MARK}(\d+)$", stacks, re.MULTILINE)
    return int(found[1]) if found else None


def _is_waiting(stacks: str) -> bool:
    theirs = [frame for frame in frames_in_dump(stacks) if not is_ours(frame[0])]
    return any(may_wait_for_ranks(file, function) for file, _, function in theirs[:1])


def _has_script(stacks: str) -> bool:
    return not any(file.endswith("/probes/handoff.py") for file, _, _ in frames_in_dump(stacks)[:1])
