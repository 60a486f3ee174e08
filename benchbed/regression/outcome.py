"""The verdicts of a gate or a comparison, as text and as an exit code."""

from dataclasses import dataclass, field

from benchbed.analysis import tables
from benchbed.analysis.formats import to_json
from benchbed.analysis.summary import Section
from benchbed.regression.verdicts import METRICS, REGRESSIONS, Judgement

SKIP_COMMIT = 125  # what `git bisect run` takes for "cannot tell"


@dataclass
class Outcome:
    judgements: list[Judgement]
    notes: list[str]
    sides: dict[str, dict] = field(default_factory=dict)  # what each side really imported

    @property
    def verdicts(self) -> set[str]:
        return {judgement.verdict for judgement in self.judgements} - {"not compared"}

    def exit_code(self, strict: bool = False, bisect: bool = False) -> int:
        verdicts = self.verdicts
        if bisect and not verdicts & {"slower", "worse"}:
            return SKIP_COMMIT if not verdicts or verdicts & {"broken", "inconclusive"} else 0
        if not verdicts:
            return 2
        return int(bool(verdicts & set(REGRESSIONS)) or (strict and "inconclusive" in verdicts))

    def _columns(self) -> list[tables.Column]:
        def shown(judgement: Judgement, *values: float | None) -> str:
            known = [value for value in values if value is not None]
            return " to ".join(METRICS[judgement.metric].show(value) for value in known)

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
            verdicts = [judgement._asdict() for judgement in self.judgements]
            return to_json({"verdicts": verdicts, "notes": self.notes, "sides": self.sides})
        notes = [Section("Notes", self.notes)] if self.notes else []
        if style == "markdown":
            parts = tables.markdown_table(self._columns()), tables.markdown_sections(notes)
        else:
            parts = tables.plain_table(self._columns()), tables.plain_sections(notes)
        return "\n\n".join(filter(None, parts))
