"""The rounds by which a try of `benchbed faster` is judged."""

from msgspec.structs import replace

from benchbed.analysis.row import Row
from benchbed.analysis.rows import record_row
from benchbed.analysis.speedups import ratio
from benchbed.spec import Status
from benchbed.spec.levers import NONE, join_levers
from benchbed.spec.record import Record
from benchbed.stats.speedups import Interval

Combination = tuple[str, ...]
PLAIN: Combination = ()
HOW_TRIES_COMPARE = (
    "A speed-up without an interval is from one short round, and may be far off. Dividing two "
    "speeds in the table may not give the speed-up, which uses only rounds that were run together."
)
_SPEEDS = ("samples_per_s", "samples_per_s_low", "samples_per_s_high", "tokens_per_s", "step_s")


def judged_rows(record: Record, plain: Record) -> tuple[Row, Row]:
    """A try's row and that of the plain code, from the rounds that they shared.

    A try that has fresh rounds is judged by those alone, since its first may have been lucky.
    """
    if record.status != Status.OK:
        return record_row(record), record_row(plain)
    rounds = record.rounds[1:] if record is not plain and record.rounds[1:] else record.rounds
    groups = {one.group for one in rounds}
    shared = [one for one in plain.rounds if one.group in groups] or plain.rounds
    pair = record_row(replace(record, rounds=rounds)), record_row(replace(plain, rounds=shared))
    # Only a first round compiles into an empty cache.
    for row, whole in zip(pair, (record, plain), strict=True):
        row.compile_s = whole.rounds[0].compile_s
        row.compiled_beside = whole.rounds[0].compiled_beside
    own, base = pair
    if base.speed_note and not own.speed_note:
        own.speed_note = f"the plain code is not ranked in these rounds: {base.speed_note}"
    return pair


class JudgedTries:
    def __init__(self, records: dict[Combination, Record]) -> None:
        self.records = records

    @property
    def tried(self) -> list[Combination]:
        return [one for one in self.records if one]

    def name(self, combination: Combination) -> str:
        return join_levers(list(combination))

    def rows(self, combination: Combination) -> tuple[Row, Row]:
        """Its row and that of the plain code, from the rounds by which it is judged."""
        return judged_rows(self.records[combination], self.records[PLAIN])

    def speedup(self, combination: Combination) -> Interval | None:
        row, plain = self.rows(combination)
        return ratio(row, plain) if row.verified else None

    def gain(self, combination: Combination) -> float:
        """Its speed-up for choosing among the tries, or 0 if it has none.

        The machine's speed may drift within a single round. That must not end the search, since
        only fresh rounds can confirm a winner.
        """
        if found := self.speedup(combination):
            return found.value
        row, plain = self.rows(combination)
        is_comparable = row.verified and row.rounds == 1 and row.unit == plain.unit
        if is_comparable and row.samples_per_s and plain.samples_per_s:
            return row.samples_per_s / plain.samples_per_s
        return 0.0


def use_judged_rounds(rows: list[Row]) -> None:
    """Give a stored search's rows the speeds and speed-ups that the search printed."""
    timed = [(row, row.record) for row in rows if row.verified and row.record]
    plain = next((record for row, record in timed if row.get("levers") == NONE), None)
    for row, record in timed:
        if plain is None or record is plain:
            continue
        own, base = judged_rows(record, plain)
        for name in (*_SPEEDS, "rounds", "log_speeds", "speed_note"):
            setattr(row, name, getattr(own, name))
        row.speedup, row.speedup_low, row.speedup_high = ratio(own, base) or (None, None, None)
