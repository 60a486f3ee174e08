"""The rounds by which a try of `benchbed faster` is judged."""

from statistics import median

from msgspec.structs import replace

from benchbed.analysis.recompiles import is_set_up
from benchbed.analysis.row import Row
from benchbed.analysis.rows import record_row
from benchbed.analysis.speedups import ratio
from benchbed.spec import Status
from benchbed.spec.levers import join_levers, split_levers
from benchbed.spec.record import Record, Round
from benchbed.stats.speedups import Interval

Combination = tuple[str, ...]
PLAIN: Combination = ()
HOW_TRIES_COMPARE = (
    "A speed-up without an interval is from one short round. It is rough, and often too high, "
    "because that round may leave out evaluation and an epoch's end. For the same reason, that "
    "try's peak memory may be too low. The machine's speed may drift between tries, so each try's "
    "samples/s is its speed-up times the samples/s of the unchanged code."
)
_SPEEDS = ("samples_per_s", "samples_per_s_low", "samples_per_s_high", "tokens_per_s", "step_s")
_COVERAGE = ("first_timed_step", "last_timed_step", "timed_passes")


def peak_bytes(row: Row) -> float | None:
    return row.peak_device_bytes if row.on_gpu else row.peak_rss_bytes


def _without_set_up(timed: Round) -> Round:
    """Compiling once more, as for a short last batch, is a cost of setting up."""
    if not (timed.recompile_s and timed.recompile_s < timed.seconds and is_set_up(timed)):
        return timed
    seconds = list(timed.block_seconds)
    left_s = timed.recompile_s
    usual_s = median(s / steps for s, steps in zip(seconds, timed.block_steps, strict=True))
    for at in sorted(range(len(seconds)), key=seconds.__getitem__, reverse=True):
        taken_s = max(0.0, min(left_s, seconds[at] - usual_s * timed.block_steps[at]))
        seconds[at] -= taken_s
        left_s -= taken_s
    compile_s = timed.compile_s + timed.recompile_s
    return replace(timed, block_seconds=seconds, compile_s=compile_s, recompile_s=0)


def judged_rows(record: Record, plain: Record) -> tuple[Row, Row]:
    """A try's row and that of the plain code, from the rounds that they shared.

    A try that has fresh rounds is judged by those alone, since its first may have been lucky.
    """
    if record.status != Status.OK:
        return record_row(record), record_row(plain)
    rounds = record.rounds[1:] if record is not plain and record.rounds[1:] else record.rounds
    groups = {one.group for one in rounds}
    shared = [one for one in plain.rounds if one.group in groups] or plain.rounds
    pair = _row_of(record, rounds), _row_of(plain, shared)
    # Only a first round compiles into an empty cache.
    for row, whole in zip(pair, (record, plain), strict=True):
        row.compile_s = _without_set_up(whole.rounds[0]).compile_s
        row.compiled_beside = whole.rounds[0].compiled_beside
    own, base = pair
    if base.speed_note and not own.speed_note:
        own.speed_note = f"the plain code is not ranked in these rounds: {base.speed_note}"
    return pair


def _row_of(record: Record, rounds: list[Round]) -> Row:
    return record_row(replace(record, rounds=list(map(_without_set_up, rounds))))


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

    def plain_final_rounds(self) -> list[Round]:
        """Those of the plain code that were timed in turns with a finalist's fresh rounds."""
        groups = {one.group for key in self.tried for one in self.records[key].rounds[1:]}
        return [one for one in self.records[PLAIN].rounds if one.group in groups]

    def shown_rows(self, combination: Combination) -> tuple[Row, Row]:
        """Its `rows`, at the speed that the machine had during the final rounds."""
        row, plain = self.rows(combination)
        whole = self.records[PLAIN]
        usual = _row_of(whole, self.plain_final_rounds() or whole.rounds)
        if combination == PLAIN:
            for name in _COVERAGE:
                setattr(row, name, getattr(usual, name))
        if row.verified and plain.step_s and usual.step_s:
            factor = plain.step_s / usual.step_s
            if plain.samples_per_s and usual.samples_per_s:
                factor = usual.samples_per_s / plain.samples_per_s
            for one in (row, plain):
                for name in _SPEEDS:
                    if value := getattr(one, name):
                        setattr(one, name, value / factor if name == "step_s" else value * factor)
        return row, plain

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
    timed = {tuple(split_levers(row.get("levers"))): row for row in rows if row.verified}
    tries = JudgedTries({one: row.record for one, row in timed.items() if row.record})
    for one, row in timed.items() if PLAIN in timed else ():
        own, _ = tries.shown_rows(one)
        for name in (*_SPEEDS, *_COVERAGE, "rounds", "log_speeds", "speed_note"):
            setattr(row, name, getattr(own, name))
        if one:
            row.speedup, row.speedup_low, row.speedup_high = tries.speedup(one) or (None,) * 3
