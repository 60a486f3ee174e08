"""What `benchbed history` prints and draws."""

import io
import textwrap
from typing import TYPE_CHECKING

from benchbed.regression.history import BenchmarkHistory, Change
from benchbed.spec.text import format_seconds
from benchbed.stats.steps import FEWEST_RUNS
from benchbed.views.tables import Column, figures, filled, text_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PANELS = 12
_STEP_WORDS = {True: "lasting", False: "possible: too new to tell"}


def changes_text(history: list[BenchmarkHistory]) -> str:
    changes: list[Change] = []
    steady_lengths = []
    for series in history:
        changes += series.changes
        if not series.is_short and not series.changes:
            steady_lengths.append(len(series.rows))
    parts = []
    if changes:
        parts.append(_changes_table(changes))
    if steady_lengths:
        count, longest = len(steady_lengths), max(steady_lengths)
        parts.append(f"No lasting step in {count} benchmark(s) over up to {longest} runs.")
    if warning := too_few_runs(history):
        parts.append(warning)
    return "\n".join(parts)


def _changes_table(changes: list[Change]) -> str:
    columns = [
        Column("benchmark", [change.benchmark for change in changes]),
        figures("index", [change.index for change in changes], str),
        figures("time", [change.change for change in changes], "{:+.1%}".format),
        Column("step", [_STEP_WORDS[change.lasting] for change in changes]),
        Column("commit", [str(change.commit or "")[:12] for change in changes]),
        Column("run", [change.run for change in changes]),
        Column("versions", [", ".join(change.versions) for change in changes]),
    ]
    return text_table(filled(columns))


def too_few_runs(history: list[BenchmarkHistory]) -> str | None:
    lengths = [len(series.rows) for series in history if series.is_short]
    if not lengths:
        return None
    return (
        f"{len(lengths)} benchmark(s) have too few runs for a lasting step: {max(lengths)} at "
        f"most, and it takes {FEWEST_RUNS}."
    )


def history_png(history: list[BenchmarkHistory]) -> bytes:
    """Draws a panel for each benchmark. Those that have steps come first."""
    from benchbed.views.canvas import QuietFigure, escape_mathtext
    from benchbed.views.colours import colour

    shown = sorted(history, key=lambda series: not series.changes)[:_MOST_PANELS]
    figure = QuietFigure((9, 0.4 + 2.3 * len(shown)), layout="constrained")
    for ax, series in zip(figure.subplots(len(shown), squeeze=False).flat, shown, strict=True):
        line_colour = colour(series.rows[0].backend)
        ax.plot(series.indices, series.seconds, ".-", color=line_colour, linewidth=0.6)
        _draw_steps(ax, series)
        title = escape_mathtext(textwrap.shorten(series.name, 100))
        ax.set(xlabel="run", ylabel="time", title=title)
        ax.xaxis.get_major_locator().set_params(integer=True)
        ax.yaxis.set_major_formatter(lambda value, _: format_seconds(value))
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=110)
    return content.getvalue()


def _draw_steps(ax: "Axes", series: BenchmarkHistory) -> None:
    """Marks each step, and draws the two levels from which its size was computed."""
    from benchbed.views.canvas import escape_mathtext

    for step, change in zip(series.all_steps, series.changes, strict=True):
        left = series.indices[step.start] - 0.5
        edge = series.indices[step.index] - 0.5
        right = series.indices[step.end - 1] + 0.5
        levels = [step.before, step.after]
        ax.hlines(levels, [left, edge], [edge, right], "black", "-" if change.lasting else ":")
        ax.axvline(edge, color="grey", linestyle=":")
        doubt = "" if change.lasting else "?"
        text = escape_mathtext(f"{change.change:+.1%}{doubt} {str(change.commit or '')[:8]} ")
        transform = ax.get_xaxis_transform()
        ax.text(edge, 1, text, transform=transform, rotation=90, va="top", ha="right", size=8)
