"""What the launcher and the job's processes say to each other. Each message is a tuple that begins
with its kind. All of them run inside one sandbox, on a socket that only their user can reach."""

import io
import pickle
import socket
from multiprocessing.connection import Connection
from typing import Any

VARIABLE = "BENCHBED_JOB"  # names the job's folder
SETTINGS, PLAN, LIFELINE = "settings.json", "plan", "lifeline"

# From a process that has taken no step, each on a connection of its own:
SLOW = "slow"  # a sentence, and whether waiting on is of no use
ENDED = "ended"  # a sentence on what was seen, and the framework
FAILED = "failed"  # a status, a reason, the rank if it is known, and whether that ends the job
# From a trainee:
JOINED = "joined"  # a `Joining`, as a dict
PHASE = "phase"
STEPS = "steps"  # how many it wants to take. The answer is how many it may
GATHER = "gather"  # a value. The answer has that of each rank
DONE = "done"  # the `Reply` to a request


def crash_file(folder: str, pid: int) -> str:
    """Where a trainee dumps its stacks if a signal kills it."""
    return f"{folder}/crash-{pid}"


class _Pickler(pickle.Pickler):
    """Only the launcher has the real msgspec, so a struct travels as its class and its fields."""

    def reducer_override(self, value: Any) -> Any:
        names = getattr(type(value), "__struct_fields__", None)
        if not isinstance(names, tuple):
            return NotImplemented
        return _build, (type(value), {name: getattr(value, name) for name in names})


def _build(kind: type, fields: dict[str, Any]) -> Any:
    return kind(**fields)


def encoded(message: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=5).dump(message)
    return buffer.getvalue()


def connect(address: str, descriptors: list[int]) -> Connection:
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        socket.send_fds(link, [b"!"], descriptors)
        return Connection(link.detach())


def tell(address: str, *message: Any) -> None:
    with connect(address, []) as connection:
        connection.send_bytes(encoded(message))
