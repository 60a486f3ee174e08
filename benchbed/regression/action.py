"""The action's second step: finds and fetches the base of a GitHub event, and runs the gate."""

import json
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchbed.probes.git import git, is_shallow
from benchbed.regression.annotations import HEAD_VARIABLE
from benchbed.spec import BenchbedError

_FIRST_PUSH = "0" * 40


def trust_workspace() -> None:
    """In a container job the checkout belongs to another user. No settings file is changed."""
    count = int(os.environ.get("GIT_CONFIG_COUNT", "0"))
    os.environ[f"GIT_CONFIG_KEY_{count}"] = "safe.directory"
    os.environ[f"GIT_CONFIG_VALUE_{count}"] = "*"
    os.environ["GIT_CONFIG_COUNT"] = str(count + 1)


def find_base(given: str, event: dict[str, Any]) -> str | None:
    """The commit to compare with, fetched if need be. None if nothing came before."""
    if given:
        return _fetched(given)
    if request := event.get("pull_request"):
        if _is_merge_commit(request):  # it may sit on a newer base than the event names
            return _fetched(_parents_of_head()[0])
        return _fork_point(request["base"]["sha"])
    if group := event.get("merge_group"):
        return _fetched(group["base_sha"])
    if "before" not in event:
        raise BenchbedError("this event has no base commit: give the input base")
    if event["before"] != _FIRST_PUSH:
        with suppress(BenchbedError):  # a forced push may have dropped it
            return _fetched(event["before"])
    default_branch = event["repository"]["default_branch"]
    if event.get("ref") != f"refs/heads/{default_branch}":
        return _fork_point(f"origin/{default_branch}")
    parents = _parents_of_head()
    return _fetched(parents[0]) if parents else None


def _is_merge_commit(request: dict[str, Any]) -> bool:
    return _parents_of_head()[1:] == [request["head"]["sha"]]


def _fork_point(revision: str) -> str:
    """Where HEAD branched off. The commits that came after that are other people's."""
    tip = _fetched(revision)
    deepening = iter(["--deepen=50", "--unshallow"])
    while True:
        with suppress(BenchbedError):
            return git("merge-base", "HEAD", tip)
        if not (is_shallow() and (option := next(deepening, None))):
            return tip  # the two share no history
        git("fetch", "--quiet", "--no-tags", option, "origin", tip, _commit("HEAD"))


def _parents_of_head() -> list[str]:
    """From the commit itself, since a shallow clone hides them from every other command."""
    header = git("cat-file", "commit", "HEAD").partition("\n\n")[0]
    return [line.split()[1] for line in header.splitlines() if line.startswith("parent ")]


def _fetched(revision: str) -> str:
    with suppress(BenchbedError):
        return _commit(revision)
    # With --depth, a full clone would become shallow for the job's later steps.
    shallow = is_shallow()
    if shallow and ("~" in revision or "^" in revision):
        git("fetch", "--quiet", "--no-tags", "--unshallow", "origin")
        return _commit(revision)
    options = ["--quiet", "--no-tags", *(["--depth=1"] if shallow else [])]
    git("fetch", *options, "--end-of-options", "origin", revision.removeprefix("origin/"))
    return _commit("FETCH_HEAD")


def _commit(revision: str) -> str:
    return git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")


def gate_arguments(base: str) -> list[str]:
    try:
        flags = shlex.split(os.environ.get("BENCHBED_ARGS", ""))
    except ValueError as error:
        raise BenchbedError(f"the input args cannot be split into words: {error}") from None
    # benchbed splits a command that it gets as one word.
    subject = os.environ.get("BENCHBED_COMMAND") or os.environ.get("BENCHBED_FILE")
    return ["gate", "--base", base, *flags, *(["--", subject] if subject else [])]


def main() -> None:
    trust_workspace()
    path = os.environ.get("GITHUB_EVENT_PATH")
    event = json.loads(Path(path).read_bytes()) if path else {}
    try:
        base = find_base(os.environ.get("BENCHBED_BASE", "").strip(), event)
        if base is None:
            print("::notice title=benchbed::This is the first commit, so nothing was compared.")
            return
        arguments = gate_arguments(base)
        if (request := event.get("pull_request")) and _is_merge_commit(request):
            with suppress(BenchbedError):  # only the annotations need it
                os.environ[HEAD_VARIABLE] = _fetched(request["head"]["sha"])
    except BenchbedError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    os.execv(sys.executable, [sys.executable, "-m", "benchbed", *arguments])


if __name__ == "__main__":
    main()
