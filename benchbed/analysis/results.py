"""Everything that some paths hold, as rows and as tidy frames."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from benchbed.analysis.findings import find
from benchbed.analysis.labels import axis_columns, identity, naming_axes, own_axes
from benchbed.analysis.lever_rounds import use_judged_rounds
from benchbed.analysis.payback import add_payback
from benchbed.analysis.row import COLUMNS, SAMPLES, Row
from benchbed.analysis.rows import source_rows
from benchbed.analysis.scaling import add_scaling
from benchbed.analysis.speedups import add_speedups, check_baseline, share_noise
from benchbed.analysis.training import add_training
from benchbed.analysis.watched.rows import STRETCH_COLUMNS, stretch_rows
from benchbed.spec.metrics import METRICS
from benchbed.spec.record import Epoch, Record, Round
from benchbed.store.sources import Source, Warn, read_sources

if TYPE_CHECKING:
    import pandas as pd

_ANSWERS = ("samples_per_s", "speedup", "speedup_low", "speedup_high", "status", "step_s")


class Results:
    """`baseline` stands in for the one that each run was made with."""

    def __init__(
        self,
        paths: Iterable[str | os.PathLike],
        warn: Warn,
        samples: float | None = None,
        baseline: Mapping[str, Any] | None = None,
    ) -> None:
        self.sources = read_sources(paths, warn)
        self.rows: list[Row] = []
        self.recorded: list[tuple[Source, Record, Row]] = []
        for source in self.sources:
            rows = source_rows(source, samples)
            share_noise(rows)
            stored = source.manifest.sweep.baseline if source.manifest else {}
            self.baseline = dict(baseline or stored)
            if self.baseline or not source.is_watched:  # its models are no rivals
                add_speedups(rows, self.baseline)
            is_search = bool(source.manifest and source.manifest.command == "faster")
            if is_as_searched := is_search and self.baseline == stored:
                use_judged_rounds(rows)
            add_scaling(rows)
            add_training(rows, self.baseline, is_as_searched)
            self.rows += rows
            self.recorded += [(source, row.record, row) for row in rows if row.record]
        check_baseline(self.rows, baseline or {})
        add_payback(self.rows)
        self.findings = find(self.rows)
        # First what tells the rows apart and answers the question, since a notebook hides the rest.
        leading = [*naming_axes(self.rows), *_ANSWERS, *axis_columns(self.rows)]
        self.column_names = tuple(dict.fromkeys([*leading, *COLUMNS]))
        self._keys = (*identity(self.rows), "own_axes", "status", "id", "run", "machine", "round")

    def frame(self) -> "pd.DataFrame":
        attrs = {"path": str(self.sources[0].path)} if len(self.sources) == 1 else {}
        frame = to_frame(self.columns(), self.column_names, **attrs)
        frame.attrs["paths"] = [str(source.path.absolute()) for source in self.sources]
        numbers = {*METRICS, "timed_passes"} - set(own_axes(self.rows))
        return frame.astype(dict.fromkeys(numbers, float))

    def keep(self, is_wanted: Callable[[Row], bool]) -> None:
        """Leave the other rows out. Speed-ups stay against the baselines that they had."""
        self.rows = list(filter(is_wanted, self.rows))
        self.recorded = [entry for entry in self.recorded if is_wanted(entry[2])]
        for row in self.rows:
            row.findings = []
        self.findings = find(self.rows)

    def columns(self) -> list[dict[str, Any]]:
        return [row.to_columns(self.column_names) for row in self.rows]

    def _rounds(self) -> Iterator[tuple[Row, dict[str, Any], Round]]:
        for _, record, row in self.recorded:
            for number, one in enumerate(record.rounds):
                yield row, row.to_columns(self._keys) | {"round": number}, one

    def samples(self) -> "pd.DataFrame":
        rows = []
        for row, keys, one in self._rounds():
            for block, samples in enumerate(one.block_samples):
                steps, seconds = one.block_steps[block], one.block_seconds[block]
                speed = samples / seconds if row.verified and row.unit == SAMPLES else None
                timing = {"steps": steps, "seconds": seconds, "samples_per_s": speed}
                rows.append(keys | {"block": block} | timing)
        return to_frame(rows, (*self._keys, "block", "steps", "seconds", "samples_per_s"))

    def timeline(self) -> "pd.DataFrame":
        keys = ("run", "id", "subject", *own_axes(self.rows))
        rows = []
        for row in self.rows:
            if row.course:
                names = row.to_columns(keys)
                rows += [names | stretch for stretch in stretch_rows(row.course.timeline)]
        paths = [str(source.path.absolute()) for source in self.sources]
        return to_frame(rows, (*keys, *STRETCH_COLUMNS), paths=paths)

    def epoch_columns(self) -> list[dict[str, Any]]:
        rows = []
        for _, keys, one in self._rounds():
            elapsed = 0.0
            for number, epoch in enumerate(one.epochs, 1):
                elapsed += epoch.seconds
                rows.append(
                    keys | {"epoch": number, "train_s": elapsed} | msgspec.structs.asdict(epoch)
                )
        return rows

    def epochs(self) -> "pd.DataFrame":
        return to_frame(
            self.epoch_columns(), (*self._keys, "epoch", "train_s", *Epoch.__struct_fields__)
        )


def to_frame(rows: list, columns: tuple[str, ...] | None = None, **attrs: Any) -> "pd.DataFrame":
    import pandas as pd  # here, since `benchbed show` needs none of it

    frame = pd.DataFrame(rows, columns=columns and list(columns))
    frame.attrs = attrs
    return frame
