"""What an exception in a framework, an adapter or a user's code means for the case."""

import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from benchbed.observer.memory.errors import is_out_of_memory, message_of
from benchbed.observer.memory.shortage import Circumstances
from benchbed.observer.places import users_line
from benchbed.spec.errors import CaseFailed, Status
from benchbed.spec.protocol import over_limit
from benchbed.spec.shortage import Shortage

_LONGEST_MESSAGE = 500

circumstances = Circumstances()  # of the one case that this process runs


def failure_of(error: BaseException) -> CaseFailed:
    reason = message_of(error)[:_LONGEST_MESSAGE]
    if not is_out_of_memory(error):
        return CaseFailed(Status.CRASHED, reason)
    return _explained(reason, lambda: circumstances.of_error(error), type(error).__name__)


def explained_excess(used: int, limit: int, frame: FrameType | None) -> CaseFailed:
    """`frame` is where the training stands, or None between two steps."""
    reason = over_limit(used, limit)
    if frame and (line := users_line(frame)):
        reason = f"{line}: {reason}"
    return _explained(reason, lambda: circumstances.at(frame, circumstances.on_gpu, in_use=used))


def _explained(reason: str, examine: Callable[[], dict[str, Any]], kind: str = "") -> CaseFailed:
    try:
        shortage = Shortage(**examine())
    except Exception:  # a process without memory may fail again, and the status must stand
        traceback.print_exc()
        return CaseFailed(Status.OUT_OF_MEMORY, reason)
    request = shortage.describe_request()
    reason = f"{kind}: {request}" if request else reason.rstrip(".")
    return CaseFailed(Status.OUT_OF_MEMORY, f"{reason}. {shortage.explain()}")
