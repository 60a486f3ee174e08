"""Tells the ranks of a torch job apart, and those that wait from the one that they wait for."""

import contextlib
import os
import re
import sys
from pathlib import Path

_WAITING_FRAME = re.compile(
    r"/torch/distributed/|/torch/nn/parallel/distributed\.py:|/torch/autograd/graph\.py:"
)
_LOST_PEER = re.compile(
    r"connection (was )?(closed|reset)|broken pipe|NCCL communicator was aborted|gloo/transport"
    r"|remote process exited|collective operation timeout",
    re.IGNORECASE,
)


def rank_and_ranks() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if hasattr(distributed, "is_initialized") and distributed.is_initialized():  # type: ignore[union-attr]
        return distributed.get_rank(), distributed.get_world_size()  # type: ignore[union-attr]
    return 0, 1


def announced_rank() -> int | None:
    """As a launcher gives it, before the process has joined a group."""
    given = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or ""
    return int(given) if given.isdigit() else None


def is_other_rank(pid: int) -> bool:
    """For a child process. Under Lightning, the first rank starts the others."""
    with contextlib.suppress(OSError):
        found = re.search(rb"(?:^|\0)LOCAL_RANK=(\d+)", Path(f"/proc/{pid}/environ").read_bytes())
        return bool(found) and found[1].decode() != os.environ.get("LOCAL_RANK", "0")  # type: ignore[index]
    return False


def may_wait_for_ranks(file: str, function: str) -> bool:
    """For the innermost frame that is not benchbed's. DDP waits at the end of a backward pass."""
    return bool(_WAITING_FRAME.search(f"{file}:{function}"))


def is_about_lost_peer(message: str) -> bool:
    """Whether an error only follows from the end of another rank."""
    return bool(_LOST_PEER.search(message))


def is_about_child(error: BaseException) -> bool:
    """Whether it is a launcher's report that one of its processes has failed."""
    kinds = "ChildFailedError", "ProcessRaisedException", "CalledProcessError"
    return type(error).__name__ in kinds
