"""The cases that a search has tried. They are stored as a run, so a search resumes."""

from collections.abc import Callable

import msgspec

from benchbed.spec import Case, Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.record import Record
from benchbed.store.folder import RunFolder
from benchbed.store.secrets import hide_text
from benchbed.supervisor.console import warn
from benchbed.supervisor.host import Host
from benchbed.supervisor.member import new_record
from benchbed.supervisor.stretches import Length
from benchbed.sweep.keeper import Keeper


class Tuning(msgspec.Struct, kw_only=True):
    """The answer for one combination of the other axes. What was not found is None."""

    largest_batch_size: int | None = None
    fastest_batch_size: int | None = None
    recommended_batch_size: int | None = None
    recommended_learning_rate: float | None = None
    samples_per_s: float | None = None  # at the recommended size
    share_of_fastest: float | None = None
    share_of_fastest_low: float | None = None
    share_of_fastest_high: float | None = None
    time_to_target_s: float | None = None
    time_to_target_with_compile_s: float | None = None
    ended_by: str | None = None
    tries: int = 0
    status: str = Status.OK.value
    reason: str | None = None
    coverage: str | None = None  # which steps of a user's code the speeds rest on
    comparison: str | None = None  # how the finalists stand against the fastest, in sentences


class Tries:
    def __init__(self, host: Host, folder: RunFolder, keeper: Keeper, length: Length) -> None:
        self.host, self.length, self._folder, self._keeper = host, length, folder, keeper

    def record(
        self, case: Case, measure: Callable[[Record], object], answers: set[Status]
    ) -> Record:
        """Stored, or else measured. Raises CaseFailed on a failure other than the `answers`."""
        record = self._folder.find_record(case.id)
        if record is None or record.status not in {Status.OK, *answers}:
            record = new_record(self.host, case)
            measure(record)
            self.keep(record)
            is_explained = record.status == Status.OUT_OF_MEMORY and record.status in answers
            why = f": {hide_text(str(record.reason))}" if is_explained else ""
            warn(f"{record.planned_case}: {record.status}{why}")
        if record.status not in {Status.OK, *answers}:
            raise CaseFailed(record.status, f"at batch {case.batch_size}, {record.reason}")
        return record

    def keep(self, record: Record, weights: bytes | None = None) -> None:
        self._keeper.keep(record, weights)
        manifest = self._folder.read_manifest()
        if record.id not in manifest.cases:
            manifest.cases.append(record.id)
            self._folder.write_manifest(manifest)
