"""The verdicts of a gate or a comparison, as text and as an exit code."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any

import msgspec

from benchbed.analysis.answers import Section
from benchbed.regression.annotations import annotation
from benchbed.regression.verdicts import GATED, GATES, REGRESSIONS, Judgement, Verdict
from benchbed.spec.text import listed
from benchbed.spec.training import Comparison, Training
from benchbed.store.hiding import hide
from benchbed.views import tables
from benchbed.views.formats import to_json

if TYPE_CHECKING:
    from benchbed.regression.explain import Explanation
    from benchbed.regression.reach import Unreached

SKIP_COMMIT = 125  # what `git bisect run` takes for "cannot tell"
_UNTELLING = {
    Verdict.MISSING,
    Verdict.BROKEN,
    Verdict.INCONCLUSIVE,
    Verdict.NOT_MEASURED,
    Verdict.NEW,
}
_IN_DOUBT = {Verdict.INCONCLUSIVE, Verdict.NOT_MEASURED}
_CAVEATS = {
    Training.DIFFERENT: "the head trains differently",
    Training.UNKNOWN: "the head is not known to train the same",
}


def _failing(strict: bool, same_training: bool) -> set[str]:
    """The verdicts, on a metric or on the training, that fail under these flags."""
    failing: set[str] = set(REGRESSIONS)
    if strict:
        failing |= {*_IN_DOUBT, Verdict.NOT_RUN}
    if same_training:
        failing |= {Training.DIFFERENT, Training.UNKNOWN} if strict else {Training.DIFFERENT}
    return failing


@dataclass
class Outcome:
    judgements: list[Judgement]
    notes: list[str]
    sides: dict[str, dict] = field(default_factory=dict)  # what each side really imported
    trainings: dict[str, Comparison] = field(default_factory=dict)  # by case
    explanations: "dict[str, Explanation]" = field(default_factory=dict)  # the same
    unreached: "Unreached | None" = None

    def __post_init__(self) -> None:
        # Before any rendering, whose escapes would make a secret harder to recognise.
        self.judgements = hide(self.judgements)
        if self.unreached:
            self.notes = [self.unreached.note, *self.notes]
        self.notes = hide(self.notes)
        self.sides = hide(self.sides)
        self.trainings = dict(hide(list(self.trainings.items())))
        self.explanations = dict(hide(list(self.explanations.items())))

    @property
    def verdicts(self) -> set[Verdict]:
        return {judgement.verdict for judgement in self.judgements} - {Verdict.NOT_COMPARED}

    @property
    def is_in_doubt(self) -> bool:
        return bool(self.verdicts & _IN_DOUBT)

    def exit_code(
        self, strict: bool = False, bisect: bool = False, same_training: bool = False
    ) -> int:
        verdicts = self.verdicts
        trainings = {one.verdict for one in self.trainings.values()} if same_training else set()
        if Training.DIFFERENT in trainings:
            return 1
        is_unknown = Training.UNKNOWN in trainings
        if bisect and not verdicts & {Verdict.SLOWER, Verdict.WORSE}:
            return SKIP_COMMIT if not verdicts or verdicts & _UNTELLING or is_unknown else 0
        if not verdicts:
            return 2
        return int(bool(self.failures(strict, same_training)))

    def failures(self, strict: bool = False, same_training: bool = False) -> list[str]:
        """The verdicts that make the exit code 1."""
        failing = _failing(strict, same_training)
        rows = [row for row in self._table_rows() if row.verdict in failing]
        return [f"{row.case} ({row.metric}: {row.verdict})" for row in rows]

    def _noted(self, judgement: Judgement) -> Judgement:
        """A gain is never shown without the fact that the head trains differently."""
        training = self.trainings.get(judgement.case)
        if judgement.verdict not in (Verdict.FASTER, Verdict.BETTER) or not training:
            return judgement
        notes = [_CAVEATS.get(training.verdict), judgement.note]
        return judgement._replace(note="; ".join(filter(None, notes)) or None)

    def _table_rows(self) -> list[Judgement]:
        """Each case's verdict on its training follows those on its metrics."""
        rows: list[Judgement] = []
        for case, judgements in groupby(self.judgements, lambda one: one.case):
            rows += map(self._noted, judgements)
            if training := self.trainings.get(case):
                verdict: Any = training.verdict
                rows.append(Judgement(case, "training", verdict))
        if self.unreached:
            places = listed(self.unreached.places) if self.unreached.places else None
            rows.append(Judgement("the change", "lines", Verdict.NOT_RUN, note=places))
        return rows

    def _verdict_columns(self, judgement: Judgement) -> dict[str, Any]:
        training = self.trainings.get(judgement.case)
        return self._noted(judgement).to_columns() | {
            "training": training and training.verdict.value,
            "training_note": training and training.note,
        }

    def _explanation_columns(self) -> list[dict[str, Any]]:
        return [
            {"case": case, **msgspec.to_builtins(one), "text": one.lines()}
            for case, one in self.explanations.items()
        ]

    def annotations(self) -> list[str]:
        commands = []
        for one in self.explanations.values():
            for cause, text in zip(one.causes, one.lines(), strict=False):
                if cause.file:
                    message = f"{one.headline}\n{' '.join(text.split())}"
                    commands.append(annotation(cause.file, cause.line or 1, message))
        return commands

    def _columns(self) -> list[tables.Column]:
        def shown(judgement: Judgement, *values: float | None) -> str:
            known = [value for value in values if value is not None]
            return " to ".join(_signed(judgement.metric, value) for value in known)

        rows = self._table_rows()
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
            verdicts = list(map(self._verdict_columns, self.judgements))
            return to_json(
                {
                    "verdicts": verdicts,
                    "notes": self.notes,
                    "sides": self.sides,
                    "explanations": self._explanation_columns(),
                    "lines_not_run": self.unreached.places if self.unreached else [],
                }
            )
        trainings = [f"{case}: {one.verdict}. {one.note}" for case, one in self.trainings.items()]
        sections = []
        for one in self.explanations.values():
            lines = one.lines()
            if style == "markdown":  # whose lists have no columns
                lines = [" ".join(line.split()) for line in lines]
            sections.append(Section(one.headline, lines))
        sections += [Section("Training", trainings), Section("Notes", self.notes)]
        notes = [section for section in sections if section.lines]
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
