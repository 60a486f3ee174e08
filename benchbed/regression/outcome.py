"""The verdicts of a gate or a comparison, as text and as an exit code."""

from dataclasses import dataclass, field

from benchbed.analysis.summary import Section
from benchbed.regression.verdicts import GATED, GATES, REGRESSIONS, Judgement, Verdict
from benchbed.views import tables
from benchbed.views.formats import to_json

SKIP_COMMIT = 125  # what `git bisect run` takes for "cannot tell"
_UNTELLING = {
    Verdict.MISSING,
    Verdict.BROKEN,
    Verdict.INCONCLUSIVE,
    Verdict.NOT_MEASURED,
    Verdict.NEW,
}


@dataclass
class Outcome:
    judgements: list[Judgement]
    notes: list[str]
    sides: dict[str, dict] = field(default_factory=dict)  # what each side really imported

    @property
    def verdicts(self) -> set[Verdict]:
        return {judgement.verdict for judgement in self.judgements} - {Verdict.NOT_COMPARED}

    @property
    def is_in_doubt(self) -> bool:
        return bool(self.verdicts & {Verdict.INCONCLUSIVE, Verdict.NOT_MEASURED})

    def exit_code(self, strict: bool = False, bisect: bool = False) -> int:
        verdicts = self.verdicts
        if bisect and not verdicts & {Verdict.SLOWER, Verdict.WORSE}:
            return SKIP_COMMIT if not verdicts or verdicts & _UNTELLING else 0
        if not verdicts:
            return 2
        return int(bool(verdicts & REGRESSIONS) or (strict and self.is_in_doubt))

    def _columns(self) -> list[tables.Column]:
        def shown(judgement: Judgement, *values: float | None) -> str:
            known = [value for value in values if value is not None]
            return " to ".join(_signed(judgement.metric, value) for value in known)

        rows = self.judgements
        columns = [
            tables.Column("case", [row.case for row in rows]),
            tables.Column("metric", [row.metric for row in rows]),
            tables.Column("verdict", [row.verdict for row in rows]),
            tables.Column("change", [shown(row, row.change) for row in rows], []),
            tables.Column("interval", [shown(row, row.low, row.high) for row in rows], []),
            tables.figures("processes", [row.processes for row in rows], str),
            tables.Column("note", [row.note or "" for row in rows]),
        ]
        return tables.filled(columns)

    def render(self, style: str) -> str:
        if style == "json":
            verdicts = [judgement.to_columns() for judgement in self.judgements]
            return to_json({"verdicts": verdicts, "notes": self.notes, "sides": self.sides})
        notes = [Section("Notes", self.notes)] if self.notes else []
        if style == "markdown":
            parts = tables.markdown_table(self._columns()), tables.markdown_sections(notes)
        else:
            parts = tables.text_table(self._columns()), tables.text_sections(notes)
        return "\n\n".join(filter(None, parts))


def _signed(metric: str, change: float) -> str:
    unit = GATED[metric].unit
    if GATES[metric].relative:
        return f"{change:+.1%}"
    if unit == "share":
        return f"{100 * change:+.2f} points"
    size = tables.FORMATS[unit](abs(change))
    if size.partition(" ")[0] == "0":
        return "0"
    return f"{'-' if change < 0 else '+'}{size}"
