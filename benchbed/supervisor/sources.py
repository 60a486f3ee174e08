"""Makes sure that all the rounds of a run execute the same version of the user's code."""

from pathlib import Path

from benchbed.probes.sources import digest_of
from benchbed.spec import BenchbedError
from benchbed.store.privacy import restore_text, scrub_text


class SourceLedger:
    """Holds the digest that each source file had when a worker first imported it."""

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}

    def add_imported(self, root: Path, digests_by_path: dict[str, str]) -> dict[str, str]:
        """Enter what a worker has imported, and give the same digests by their stored names.

        A file inside `root` is named by its relative path, so that the project may be moved, or
        copied to the nodes of a cluster.
        """
        named = {}
        for path, digest in digests_by_path.items():
            is_inside = Path(path).is_relative_to(root)
            named[str(Path(path).relative_to(root)) if is_inside else scrub_text(path)] = digest
        self.add(named)
        return named

    def add(self, digests: dict[str, str]) -> None:
        """Raises BenchbedError if a file differs from the version that is already entered."""
        for name, digest in digests.items():
            if self._digests.setdefault(name, digest) != digest:
                raise BenchbedError(
                    f"{name} changed while it was being measured. Timings of different code are "
                    "never pooled, so benchbed has stopped. Start again, or undo the change and "
                    "use --resume to keep the rounds that are finished."
                )


def edited_since(root: Path, digests: dict[str, str]) -> list[str]:
    """The names of the files that no longer have these digests."""
    edited = []
    for name, digest in digests.items():
        file = root / restore_text(name)
        if file.is_file() and digest_of(file) != digest:
            edited.append(name)
    return edited
