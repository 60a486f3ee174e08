"""What driver and worker say to each other: JSON lines on a socket, so that stdout stays free."""

import select
import socket
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from benchbed.spec import Case, Device, Evidence, Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.record import Check, Churn, Software
from benchbed.spec.text import format_bytes

PROTOCOL = 1  # raise it when two releases could misread each other

# A worker's own work is "running". The others get the longer timeout, and "checking", being the
# harness's work, is also kept out of the memory limit.
Phase = Literal["running", "compiling", "checking"]


class Request(msgspec.Struct):
    method: str
    arguments: dict[str, Any]


class Reply(msgspec.Struct, omit_defaults=True):
    """A result, a failure, or word of a new phase while the result is still to come."""

    result: Any = None
    failure: tuple[Status, str] | None = None
    phase: Phase | None = None


class Job(msgspec.Struct, kw_only=True):
    adapter: str
    case: Case
    data: str | None  # the folder of prepared arrays
    init: str | None
    scratch: str  # shared by the sweep's workers
    stats: bool
    memory_limit: int | None
    pinned_cpu: int | None


class Origin(msgspec.Struct, kw_only=True):
    software: Software
    adapter_module: str
    modules: dict[str, str]  # files by module name, libraries left out


class Survey(msgspec.Struct, kw_only=True):
    devices: list[Device]
    why_no_gpu: str | None
    origin: Origin


class Opening(msgspec.Struct, kw_only=True):
    evidence: Evidence
    checks: list[Check]
    start_s: float
    compile_s: float  # with `start_s`
    first_predict_s: float
    flops_per_step: int
    steps_per_epoch: int


class Block(msgspec.Struct, kw_only=True):
    steps: int
    seconds: float
    loss: float  # the mean
    rss_bytes: int | None = None
    device_bytes: int | None = None
    churn: Churn | None = None


class Score(msgspec.Struct, kw_only=True):
    """On the host's test labels. Precision, recall and F1 are means over the classes."""

    accuracy: float
    mean_precision: float
    mean_recall: float
    f1: float
    classes_predicted: int
    confusion: list[list[int]] | None  # a row for each true class


class Diagnosis(msgspec.Struct, kw_only=True):
    steps: int = 0
    evidence: Evidence | None = None
    score: Score | None = None
    left_at_step: int | None = None
    left_at_layer: str | None = None
    first_non_finite: str | None = None
    faults: dict[str, str] = {}  # sentences, by code
    notes: list[str] = []


def over_limit(used: int, limit: int) -> CaseFailed:
    """The worker sees this between blocks, and the driver during one."""
    reason = f"{format_bytes(used)} in use, over the limit of {format_bytes(limit)}"
    return CaseFailed(Status.OUT_OF_MEMORY, reason)


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.descriptors: list[int] = []  # those that came with the messages so far
        self._buffer = b""

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        line = msgspec.json.encode(message) + b"\n"
        sent = socket.send_fds(self.connection, [line], descriptors) if descriptors else 0
        if sent < len(line):
            self.connection.sendall(line[sent:])

    def receive(self, timeout: float | None = None) -> bytes | None:
        """The next line, or None if it is not there in time. EOFError if the peer is gone."""
        while b"\n" not in self._buffer:
            if timeout is not None:
                poll = select.poll()
                poll.register(self.connection, select.POLLIN)
                if not poll.poll(timeout * 1000):
                    return None
            piece, descriptors, *_ = socket.recv_fds(self.connection, 2**16, 8)
            if not piece:
                raise EOFError
            self._buffer += piece
            self.descriptors += descriptors
        line, _, self._buffer = self._buffer.partition(b"\n")
        return line
