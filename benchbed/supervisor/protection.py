"""Confines a host's scripts, tells the user how, and explains the failures that this causes."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchbed.sandbox import shared_memory
from benchbed.sandbox.approvals import Approver
from benchbed.sandbox.policy import Means, Policy, is_inside
from benchbed.spec import BenchbedError
from benchbed.spec.sweep import Sweep
from benchbed.spec.text import listed, user_path
from benchbed.store.privacy import scrub_text
from benchbed.supervisor.child import Child
from benchbed.supervisor.scratch import Scratch, remove_tree
from benchbed.worker.server import Worker

NAMESPACE_SWITCH = "BENCHBED_OVERLAY"
_NO_PROTECTION = (
    "the script was not started, because this system cannot keep it from changing your files. "
    "benchbed starts a script many times and stops it early, which can overwrite good checkpoints "
    "with half-trained ones. Protection needs Linux, with mount namespaces or with Landlock "
    "(kernel 5.13 or later). To go on without it, point the script's outputs at a folder that you "
    "can lose, and give `--allow-writes /`. All its writes are then real."
)
_REFUSED_WRITE = re.compile(
    r"read-?only (file system|database)|permission denied|operation not permitted"
    r"|value too large for defined data type|invalid cross-device link",
    re.IGNORECASE,
)
_REFUSED_CONNECTION = re.compile(
    r"network is unreachable|connection refused|failure in name resolution|could not resolve host"
    r"|name or service not known|(couldn.t|could not|failed to|unable to) (connect|reach)"
    r"|connect(ion)?error|offline ?mode|HF_HUB_OFFLINE|LocalEntryNotFoundError"
    r"|max retries exceeded",
    re.IGNORECASE,
)
_LAST_LINES = 12  # of a script's output. Earlier complaints are ones that it has survived


class Protection:
    def __init__(self, sweep: Sweep, scratch: Scratch) -> None:
        self._scratch, self._allows_network = scratch, sweep.allow_network
        self.allowed = tuple(map(_existing_path, sweep.allow_writes))
        self.means: Means | None = None  # until they are chosen

    def choose(self, find_means: Callable[[str, bool], Means]) -> None:
        """Raises BenchbedError if the user's files cannot be protected."""
        with self._own_folder() as folder:
            found = find_means(folder, os.environ.get(NAMESPACE_SWITCH) != "0")
        allows_all_writes = "/" in self.allowed
        if not (found.files or allows_all_writes):
            raise BenchbedError(_NO_PROTECTION)
        self.means = Means(
            files=None if allows_all_writes else found.files,
            network=None if self._allows_network else found.network,
        )

    def notice(self) -> str:
        assert self.means
        files = "Whatever the script writes is discarded"
        if not self.means.files:
            files = "The script's writes are real"
        elif self.allowed:
            files += f", except under {listed([scrub_text(path) for path in self.allowed])}"
        if not self.means.network:
            return f"{files}. It can reach the network."
        if self.means.network == "audit hook":
            return (
                f"{files}. Its Python code cannot reach the network, but this system cannot stop "
                "native code or other programs from doing so."
            )
        return f"{files}. It cannot reach the network."

    @contextmanager
    def _own_folder(self) -> Iterator[str]:
        folder = tempfile.mkdtemp(prefix="", dir=self._scratch.path)
        try:
            yield folder
        finally:
            remove_tree(Path(folder))

    @contextmanager
    def confining(self, child: Child) -> Iterator[None]:
        """For a worker that has done nothing yet. Leaving the block ends it, and deletes what it
        wrote. Raises CaseFailed if it cannot be confined."""
        assert self.means
        with self._own_folder() as folder:
            policy = Policy(self.means, folder, (str(self._scratch.exchange), *self.allowed))
            child.runs_script = True
            earlier_segments, approver = shared_memory.entries(), None
            try:
                child.call(Worker.confine, policy)
                if listeners := child.take_descriptors():
                    approver = Approver(listeners[0], policy, int(child.pid or 0))
                child.explain = lambda reason, output: explained(reason, output, policy)
                if policy.means.files != "overlay":
                    child.before_end = lambda: _remove_segments(child, earlier_segments)
                yield
            finally:
                child.end()
                if approver:
                    approver.close()


def _existing_path(given: str) -> str:
    """The kernel can allow only what exists, so a missing folder is made."""
    path = user_path(given).resolve()
    try:
        if not path.exists():
            path.mkdir(parents=True)
    except OSError as error:
        raise BenchbedError(f"--allow-writes: cannot create {given}: {error.strerror}") from None
    return str(path)


def _remove_segments(child: Child, earlier: set[Path]) -> None:
    """A process that is killed cannot remove the shared memory that it has made."""
    if new := shared_memory.entries() - earlier:
        for segment in new & shared_memory.mapped_by(int(child.pid or 0)):
            segment.unlink(missing_ok=True)


def explained(reason: str, output: str, policy: Policy) -> str:
    """A script's failure, with the way out if its confinement may be the cause."""
    lines = [reason, *reversed(output.splitlines()[-_LAST_LINES:])]
    for line in lines:
        advice = _advice_for(line, policy)
        if advice:
            quoted = "" if line in reason else f" It printed: {line.strip()[:300].rstrip('.')}."
            reason = f"{reason.rstrip('.')}.{quoted} {advice}"
            break
    return reason.replace(str(policy.shadow_root), "")


def _advice_for(line: str, policy: Policy) -> str | None:
    if policy.means.network and _REFUSED_CONNECTION.search(line):
        return (
            "benchbed cuts a script off from the network. If the script downloads something, run "
            "it once yourself first. If it uploads or logs to a service, switch that off. If it "
            "must stream its data, give --allow-network."
        )
    if not policy.means.files:
        return None
    if "No space left on device" in line:
        return (
            "What a script writes goes to a scratch folder under TMPDIR, and so does a copy of "
            "each file that it opens for writing. Open large data files read-only, or set TMPDIR."
        )
    if not _REFUSED_WRITE.search(line):
        return None
    folder = shared_memory.FOLDER
    is_about_sharing = str(folder) in line or not re.search(r"\w/|/\w|: '", line)
    if policy.means.files == "landlock" and is_about_sharing:
        at_risk = shared_memory.users_files(policy.writable)
        if at_risk and not is_inside(folder, policy.writable):
            return (
                f"To protect {at_risk[0]}, benchbed refuses all writes in {folder}, where loader "
                f"workers share their memory. Move it elsewhere, or give --allow-writes {folder}."
            )
    return (
        "benchbed keeps a script from changing your files, and could not send this write to its "
        "scratch folder. Have the script write to a new folder under its working folder. To let "
        "the real write happen, give --allow-writes with that path."
    )
