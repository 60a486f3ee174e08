"""Lines on panels. A backend is a colour and a marker. Any other axis is a panel or a style."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import matplotlib.pyplot as plt
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchbed.analysis.crossover import crossover
from benchbed.analysis.labels import group, identity, label
from benchbed.analysis.row import Row
from benchbed.spec.errors import FAILURES
from benchbed.spec.metrics import METRICS, Unit
from benchbed.spec.text import format_bytes, format_seconds, printable
from benchbed.views.colours import backend_looks
from benchbed.views.marks import GOES_ON, draw_intervals, goes_on_style, ink, is_dark

# A line's dashes and how its marker is filled. The filling tells lone points apart.
_STYLES = [
    *(("-", "full"), ("--", "none"), (":", "left"), ("-.", "bottom")),
    *(((0, (5, 3)), "right"), ((0, (1, 3)), "top")),
]
_MARKER_SIZE = 6
_PANEL_AXES = ("machine", "subject", "task", "workload", "device", "hidden", "weights")
_MOST_PANELS, _MOST_LINES = 12, 24
_X_MARGIN = 1.25  # times the outermost x, on a logarithmic axis
FORMATTERS: dict[str, Callable[[float], str]] = {
    "bytes": lambda value: format_bytes(value, 1).replace(".0 ", " "),
    "seconds": format_seconds,
    "share": lambda value: f"{100 * value:.4g}%",
    "ratio": lambda value: f"{value:g}×",
    "count": ticker.EngFormatter(sep=" "),
    "number": lambda value: f"{value:g}",
}


@dataclass(frozen=True)
class Quantity:
    column: str  # with an interval if rows have `column_low` and `column_high`
    title: str
    unit: Unit = "count"
    log: bool = False

    @classmethod
    def of(cls, column: str) -> "Quantity":
        metric = METRICS[column]
        return cls(column, metric.title, metric.unit, metric.log_scale)


@dataclass(frozen=True)
class Chart:
    title: str
    x: Quantity
    ys: tuple[Quantity, ...]
    parity: tuple[str, str] | None = None  # for a ratio: what passing 1 is called, and its x
    overlays: tuple[str, ...] = ()  # axes whose lines share a panel, where they would get one each

    def measured(self, rows: list[Row]) -> list[Quantity]:
        """The quantities for which some row has a figure. Zero is a figure."""
        return [y for y in self.ys if any(row.get(y.column) is not None for row in rows)]


# It stands in for the batch size where no case has one.
_NO_X = Quantity("place", "batch size not known", "number", log=True)


class _LogTicks(ticker.LogLocator):
    """More ticks in each decade where the axis spans few."""

    def tick_values(self, vmin: float, vmax: float) -> Any:
        subs = (1, 1.5, 2, 3, 5, 7) if vmax < 12 * vmin else (1, 2, 5)
        return ticker.LogLocator(subs=subs, numticks=12).tick_values(vmin, vmax)


class QuietFigure(Figure):
    """Labels are users' text, in any script. The font shows a box for a letter that it lacks."""

    def draw(self, renderer: Any) -> None:
        with _without_font_warnings():
            super().draw(renderer)

    def get_tightbbox(self, *arguments: Any, **options: Any) -> Any:
        with _without_font_warnings():
            return super().get_tightbbox(*arguments, **options)


@contextmanager
def _without_font_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ |Matplotlib currently does not support")
        yield


def new_figure(width: float, height: float) -> Figure:
    figure = plt.figure(figsize=(width, height), layout="constrained", FigureClass=QuietFigure)
    if "inline" in plt.get_backend():
        plt.close(figure)  # or a notebook would show it twice
    return figure


def use_byte_ticks(axis: Axis, most: float) -> None:
    axis.set_major_locator(ticker.MultipleLocator(2 ** int(most / 6).bit_length()))
    axis.set_major_formatter(lambda value, _: FORMATTERS["bytes"](value))


def escape_mathtext(text: str) -> str:
    return printable(text).replace("$", r"\$")


def draw(chart: Chart, rows: list[Row], ax: Axes | None = None) -> Figure | Axes:
    rows = [row for row in rows if row.get("status") != "unsupported"]
    if rows and chart.x.column == "batch_size" and not any(row.batch_size for row in rows):
        chart = replace(chart, x=_NO_X)
        rows = [replace(row, extra={**row.extra, _NO_X.column: 1}) for row in rows]
    rows = [row for row in rows if row.get(chart.x.column)]
    ys = chart.measured(rows) or [chart.ys[0]]
    if ax is not None:
        _fill(chart, ys, rows, [], [ax], ax)
        ax.set_title(chart.title)
        return ax
    facets = _facets(chart, rows)
    count = min(_MOST_PANELS // len(ys), len(group(rows, facets)) or 1) * len(ys)
    columns = 2 if count == 4 or len(ys) == 2 else min(count, 3)
    height = math.ceil(count / columns)
    figure = new_figure(4.2 * columns + 2.4, 3.1 * height + 0.6)
    grid = figure.subplots(height, columns, squeeze=False)
    for unused in grid.flat[count:]:
        unused.remove()
    hidden = _fill(chart, ys, rows, facets, list(grid.flat[:count]), figure)
    left_out = f" ({hidden:,} points not shown: filter the rows)" if hidden else ""
    figure.suptitle(chart.title + left_out)
    return figure


def _splitting(rows: list[Row], axes: list[str], given: list[str]) -> list[str]:
    """Those of the axes that split the rows further than the ones before them do."""
    chosen: list[str] = []
    for axis in axes:
        if len(group(rows, [*given, *chosen, axis])) > len(group(rows, given + chosen)):
            chosen.append(axis)
    return chosen


def _style_axes(chart: Chart, rows: list[Row], facets: list[str]) -> list[str]:
    axes = [
        a for a in ("machine", *identity(rows)) if a not in (chart.x.column, "backend", *facets)
    ]
    chosen = _splitting(rows, axes, facets)
    return chosen + _splitting(rows, ["run"], [*facets, *chosen, "backend", chart.x.column])


def _facets(chart: Chart, rows: list[Row]) -> list[str]:
    facets = _splitting(rows, [axis for axis in _PANEL_AXES if axis not in chart.overlays], [])
    while len(group(rows, styles := _style_axes(chart, rows, facets))) > 4:
        facets.append(styles[0])
    return facets


def _fill(
    chart: Chart,
    ys: list[Quantity],
    rows: list[Row],
    facets: list[str],
    panels: list[Axes],
    legend_owner: Figure | Axes,
) -> int:
    """Draws, and gives the number of rows that found no room."""
    style_axes = _style_axes(chart, rows, facets)
    styles = dict(zip(group(rows, style_axes), cycle(_STYLES), strict=False))
    looks = backend_looks(row.backend for row in rows)
    legend: dict[str, dict[str, Any]] = {}
    is_cut = False
    cells = [(members, y) for members in group(rows, facets).values() or [[]] for y in ys]
    shown, mode = set(), [] if "mode" in facets else ["mode"]
    for index, (ax, (members, y)) in enumerate(zip(panels, cells, strict=False)):
        notes: list[str] = []
        lines = list(group(members, ["backend", *style_axes]).items())[:_MOST_LINES]
        shifts = _shifts(chart.x, members, len(lines))
        for rank, ((backend, *key), series) in enumerate(lines):
            dashes, filling = styles[tuple(key)]
            colour = looks[backend].colour(is_dark(ax))
            style: dict[str, Any] = {"color": colour, "marker": looks[backend].marker}
            style |= {"linestyle": dashes, "fillstyle": filling, "markersize": _MARKER_SIZE}
            words = label(series[0], dict.fromkeys(["backend", *mode, *style_axes]))
            name = escape_mathtext(words or "unnamed")
            legend[name] = style
            series.sort(key=lambda row: row.get(chart.x.column))
            is_cut |= _series(ax, chart.x, y, series, style, rank, shifts[rank])
            if chart.parity:
                parity = _mark_parity(ax, chart, series, colour)
                notes.append(f"{name}: {parity}{_payback(chart, series)}")
            shown |= set(map(id, series))
        _label_axes(ax, chart, y, members, "\n".join(notes))
        title = escape_mathtext(label(members[0], facets)) if members else ""
        ax.set_title(textwrap.fill(title, 48, max_lines=4), fontsize="medium")
        if index >= len(ys) and y.log and ax.get_yscale() == panels[index % len(ys)].get_yscale():
            ax.sharey(panels[index % len(ys)])
            ax.autoscale()
    entries = dict(islice(legend.items(), _MOST_LINES))
    if any(row.get("status") in FAILURES for row in rows):
        entries["failed"] = {"color": ink(panels[0]), "linestyle": "", "marker": "x"}
    if is_cut:
        entries[GOES_ON] = goes_on_style(panels[0])
    _legend(legend_owner, entries)
    return len(rows) - len(shown)


def _shifts(x: Quantity, rows: list[Row], count: int) -> list[float]:
    """A factor on x for each line. With one x, they stand side by side, or they would overlap."""
    if not x.log or len(group(rows, [x.column])) > 1:
        return [1] * count
    return [_X_MARGIN ** ((2 * rank + 1) / count - 1) for rank in range(count)]


def _series(
    ax: Axes, x: Quantity, y: Quantity, rows: list[Row], style: dict, rank: int, shift: float
) -> bool:
    """Draws one line, and says whether the bar of an interval was cut short."""
    is_cut = False
    for one in group(rows, ["round"]).values():
        xs = [row.get(x.column) * shift for row in one]
        values, lows, highs = (
            [math.nan if (v := row.get(y.column + end)) is None else v for row in one]
            for end in ("", "_low", "_high")
        )
        ax.plot(xs, values, **style, linewidth=1.5, markevery=1 + len(xs) // 13)
        if not all(map(math.isnan, lows)):
            bars = xs, values, lows, highs
            is_cut |= draw_intervals(ax, *bars, style["color"], linewidth=3, alpha=0.35)
        failed = [at for at, row in zip(xs, one, strict=True) if row.get("status") in FAILURES]
        if failed := failed[-1:] if one[0].get("epoch") else failed:
            heights = [0.04 + 0.05 * (rank % 6)] * len(failed)
            at_foot = ax.get_xaxis_transform()
            ax.plot(failed, heights, "x", color=style["color"], mew=2, transform=at_foot)
    return is_cut


def _mark_parity(ax: Axes, chart: Chart, series: list[Row], colour: str) -> str:
    """Ring the point where the ratio first passes 1, on log scales, and put it into words."""
    assert chart.parity
    name, place = chart.parity
    known = [row for row in series if row.get("ratio")]
    if known and all((r.get("ratio_low") or 1) < 1 < (r.get("ratio_high") or 1) for r in known):
        return f"{name}, none in range (always within noise)"
    points = [(row.get(chart.x.column), row.get("ratio")) for row in known]
    if at := crossover(points):
        ax.plot(at, 1, "o", markersize=13, fillstyle="none", color=colour)
        return f"{name} at {place.format(at)}"
    side = f" (each step is {'faster' if points[0][1] >= 1 else 'slower'})" if points else ""
    return f"{name}, none in range{side}"


def _payback(chart: Chart, series: list[Row]) -> str:
    steps = [row.gpu_payback_steps for row in series if row.gpu_payback_steps]
    if not steps or chart.x.column != "batch_size":
        return ""
    return f",\nset-up repaid after {min(steps):,.0f} to {max(steps):,.0f} steps"


def _label_axes(ax: Axes, chart: Chart, y: Quantity, rows: list[Row], notes: str) -> None:
    values = [row.get(y.column) for row in rows if row.get(y.column) is not None]
    xs = sorted({row.get(chart.x.column) for row in rows})
    if chart.x.log and xs:
        ax.set_xscale("log")
        ax.set_xlim(xs[0] / _X_MARGIN, xs[-1] * _X_MARGIN)
        ax.xaxis.set_minor_locator(ticker.NullLocator())
        if len(xs) <= 8:
            ax.set_xticks([] if chart.x is _NO_X else xs)
    elif chart.x.column == "epoch":
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    if chart.parity:
        ax.axhline(1, color="grey", linewidth=1)
    if not values:
        ax.text(0.5, 0.5, "not measured", ha="center", color="grey", transform=ax.transAxes)
        ax.set_yticks([])
    elif y.log and min(values) > 0:
        ax.set_yscale("log", base=2 if y.unit == "bytes" else 10)
        if y.unit != "bytes":
            ax.yaxis.set_major_locator(_LogTicks())
            # Room at the foot, where failed cases are marked.
            ax.update_datalim([(xs[0], min(values) / 1.6), (xs[0], max(values) * 1.1)])
            ax.autoscale(axis="y")
        ax.yaxis.set_minor_locator(ticker.NullLocator())
    elif y.column not in ("accuracy", "loss"):
        top = max(1.1 * max(values), 0.01 if y.unit == "share" else 0) or 1
        ax.set_ylim(-0.03 * top, top)  # so that a marker at zero is whole
        if y.unit == "bytes":
            use_byte_ticks(ax.yaxis, max(values))
    ax.xaxis.set_major_formatter(lambda value, _: FORMATTERS[chart.x.unit](value))
    ax.yaxis.set_major_formatter(lambda value, _: FORMATTERS[y.unit](value))
    is_shared = chart.x.log and len(xs) == 1 and chart.x is not _NO_X
    shared = " (the same for every point)" if is_shared else ""
    ax.set_xlabel(
        f"{chart.x.title}{shared}\n\n{notes}".rstrip(), fontsize="small" if notes else None
    )
    ax.set_ylabel(y.title)
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)


def _legend(owner: Figure | Axes, entries: dict[str, dict[str, Any]]) -> None:
    if not entries:
        return
    handles = [Line2D([], [], **style) for style in entries.values()]
    names = [" " + textwrap.fill(name, 28, max_lines=3) for name in entries]  # "_x" would be hidden
    options: dict[str, Any] = {"frameon": False, "fontsize": "small", "handlelength": 3}
    if isinstance(owner, Figure):
        owner.legend(handles, names, loc="outside right center", **options)
    else:
        owner.legend(handles, names, loc="center left", bbox_to_anchor=(1.01, 0.5), **options)


def png(chart: Chart, rows: list[Row]) -> bytes:
    return figure_png(draw(chart, rows))


def figure_png(figure: Figure | Axes) -> bytes:
    """It closes the figure."""
    assert isinstance(figure, Figure)
    content = io.BytesIO()
    try:
        figure.savefig(content, format="png", dpi=110, metadata={"Software": None})
    finally:
        plt.close(figure)
    return content.getvalue()
