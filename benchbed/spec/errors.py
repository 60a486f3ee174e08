"""The two ways in which things go wrong: bad input, and a case that does not count."""

from collections.abc import Iterable
from difflib import get_close_matches
from enum import StrEnum


class BenchbedError(ValueError):
    """Bad input, or nothing to work on. The message is meant for the user as it stands."""


class Status(StrEnum):
    OK = "ok"
    UNSUPPORTED = "unsupported"
    UNAVAILABLE = "unavailable"
    WRONG_DEVICE = "wrong-device"
    WRONG_RESULT = "wrong-result"
    DIVERGED = "diverged"
    OUT_OF_MEMORY = "out-of-memory"
    STALLED = "stalled"
    CRASHED = "crashed"
    IMPORTED = "imported"


FAILURES = frozenset(Status) - {Status.OK, Status.UNSUPPORTED, Status.IMPORTED}
NOT_RUN = frozenset({Status.UNSUPPORTED, Status.UNAVAILABLE})


class CaseFailed(Exception):
    """Ends one case with a status. The sweep goes on."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(status, reason)
        self.status = status
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.status}: {self.reason}"


def too_few_steps(steps: int) -> CaseFailed:
    counted = "1 step" if steps == 1 else f"{steps:,} steps"
    return CaseFailed(
        Status.UNSUPPORTED,
        f"the script ended after {counted}, which is too few. Give it more epochs or steps: "
        "a timing needs at least five, and a profile about ten",
    )


def wrong(reason: str) -> CaseFailed:
    return CaseFailed(Status.WRONG_RESULT, reason)


def unknown(what: str, value: object, choices: Iterable[str]) -> BenchbedError:
    """The error for a misspelling, with the nearest right spelling."""
    choices = list(choices)
    nearest = get_close_matches(str(value), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return BenchbedError(f"unknown {what} {value!r}.{hint} Choose from: {', '.join(choices)}.")
