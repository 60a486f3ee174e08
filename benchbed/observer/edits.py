"""Where in the user's source a lever can be written as plain code."""

import itertools
import sys
from typing import Literal, NamedTuple

from benchbed.observer.places import is_users, original_path


class CallPlace(NamedTuple):
    """A call in the user's source, by where it ends. Columns count bytes, as Python's do."""

    file: str
    end_line: int
    end_column: int


class Edit(NamedTuple):
    kind: Literal["arguments", "autocast", "statement"]
    place: CallPlace | None = None  # a statement goes after the script's imports
    text: str = ""  # the name that is called, the device, or the statement
    arguments: tuple[tuple[str, str], ...] = ()  # each name with its value's source
    given: tuple[str, ...] = ()  # those of them that the call already passes, in whichever way


def users_call() -> CallPlace | None:
    """The innermost call on this thread's stack that the user's code has made."""
    frame = sys._getframe()
    while not is_users(frame.f_code.co_filename):
        if frame.f_back is None:
            return None
        frame = frame.f_back
    positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
    _, end_line, _, end_column = next(positions)
    if end_line is None or end_column is None:
        return None
    return CallPlace(original_path(frame.f_code.co_filename), end_line, end_column)
