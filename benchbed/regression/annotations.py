"""GitHub's workflow commands, which mark the lines that an explanation names."""

import os

from benchbed.probes.git import git
from benchbed.regression.trees import matching_lines
from benchbed.spec import BenchbedError

HEAD_VARIABLE = "BENCHBED_PULL_REQUEST_HEAD"


def annotation(file: str, line: int, message: str) -> str:
    name = _escaped(file).replace(":", "%3A").replace(",", "%2C")
    line = line_in_pull_request(file, line)
    return f"::error file={name},line={line},title=benchbed::{_escaped(message)}"


def line_in_pull_request(file: str, line: int) -> int:
    """The gate runs a pull request's merge commit, but GitHub marks the lines of its head."""
    head = os.environ.get(HEAD_VARIABLE)
    if not head:
        return line
    try:
        own, merged = (git("show", f"{commit}:{file}", strip=False) for commit in (head, "HEAD"))
    except BenchbedError:
        return line
    return matching_lines(own.split("\n"), merged.split("\n")).get(line, line)


def _escaped(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
