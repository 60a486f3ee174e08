"""Writes a run's records, and protects the rounds that an earlier start of the run verified."""

from benchbed.spec import BenchbedError, Status
from benchbed.spec.errors import FAILURES
from benchbed.spec.record import Record
from benchbed.store.folder import RunFolder
from benchbed.supervisor.host import Host
from benchbed.supervisor.sources import edited_since

# These show that the case computes the wrong thing, so its earlier timings do not count either.
_DISPROVING = {Status.WRONG_RESULT, Status.WRONG_DEVICE, Status.DIVERGED}


class Keeper:
    """Raises BenchbedError if the stored rounds ran another version of the user's code."""

    def __init__(self, folder: RunFolder, host: Host) -> None:
        self._folder, self._ledger = folder, host.servers.sources
        self._verified_earlier: set[str] = set()
        sources: dict[str, str] = {}
        for record in folder.records([], lambda _: None):
            if record.status == Status.OK:
                self._verified_earlier.add(record.id)
                sources |= record.sources
        if edited := edited_since(host.workspace.source_root, sources):
            raise BenchbedError(
                f"cannot resume {folder.path}, since this has changed: the content of "
                f"{', '.join(edited)}. Undo the change, or start a new run with another --out."
            )
        self._ledger.add(sources)

    def keep(self, record: Record, weights: bytes | None = None) -> None:
        self._ledger.add(record.sources)
        is_mishap = record.status in FAILURES - _DISPROVING
        stored = None
        if is_mishap and record.id in self._verified_earlier:
            stored = self._folder.find_record(record.id)
        if stored is None:
            self._folder.write_record(record, weights)
            return
        stored.failed_resume = f"{record.status}: {record.reason}"
        stored.log, stored.stacks = record.log, record.stacks
        self._folder.write_record(stored)
