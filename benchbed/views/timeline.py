"""A watched run over time: where its wall clock went, and its steps, loss and memory."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator

from benchbed.analysis.labels import case_name, differing
from benchbed.analysis.row import Row
from benchbed.analysis.watched.answers import PART_NAMES
from benchbed.analysis.watched.rows import stretch_rows
from benchbed.spec.text import format_duration
from benchbed.spec.timeline import PARTS
from benchbed.views.canvas import FORMATTERS, Quantity, escape_mathtext, new_figure

_QUANTITIES = (
    Quantity("step_s", "time a step, with pauses", "seconds"),
    Quantity("loss", "loss", "number"),
    Quantity("rss_bytes", "host memory", "bytes"),
    Quantity("device_bytes", "GPU memory in use", "bytes"),
    Quantity("learning_rate", "learning rate", "number"),
)
_COLOURS = ("#999999", "#cc79a7", "#0072b2", "#e69f00", "#009e73", "#56b4e9", "#d9d9d9")
_MOST_TRAININGS = 10
_WIDEST_LINEAR = 20  # the ratio of the largest value to the smallest


def draw_timeline(rows: list[Row], ax: Axes | None = None) -> Figure | Axes:
    """Given `ax`, it draws only the time a step."""
    rows = [row for row in rows if row.course][-_MOST_TRAININGS:]
    axes = differing(rows) or ["subject"]
    names = [escape_mathtext(case_name(row, axes)) for row in rows]
    tables = [list(stretch_rows(row.course.timeline)) for row in rows if row.course]
    if ax is not None:
        _draw_quantity(ax, _QUANTITIES[0], rows, tables, names)
        return ax
    shown = [
        quantity
        for quantity in _QUANTITIES
        if any(one[quantity.column] is not None for table in tables for one in table)
    ]
    heights = [0.5 + 0.3 * len(rows), *[2.2] * math.ceil(len(shown) / 2)]
    figure = new_figure(11, sum(heights) + 1.4)
    grid = figure.add_gridspec(len(heights), 2, height_ratios=heights)
    _draw_wall_clock(figure.add_subplot(grid[0, :]), rows, names)
    for at, quantity in enumerate(shown):
        panel = figure.add_subplot(grid[1 + at // 2, at % 2])
        _draw_quantity(panel, quantity, rows, tables, names if at == 0 else [])
    return figure


def _draw_wall_clock(ax: Axes, rows: list[Row], names: list[str]) -> None:
    starts = [0.0] * len(rows)
    for part, colour in zip(PARTS, _COLOURS, strict=True):
        seconds = [row.course.parts[part] for row in rows if row.course]
        if any(seconds):
            label = PART_NAMES.get(part, part)
            ax.barh(range(len(rows)), seconds, left=starts, color=colour, label=label)
            starts = [start + more for start, more in zip(starts, seconds, strict=True)]
    ax.set_yticks(range(len(rows)), names)
    ax.invert_yaxis()
    ax.xaxis.set_major_formatter(lambda seconds, _: format_duration(seconds))
    ax.set_title("Where the wall clock went", pad=24)
    ax.legend(ncols=len(PARTS), loc="lower center", bbox_to_anchor=(0.5, 0.98), frameon=False)


def _draw_quantity(
    ax: Axes, quantity: Quantity, rows: list[Row], tables: list[list[dict]], names: list[str]
) -> None:
    drawn = []
    for at, table in enumerate(tables):
        known = [one for one in table if one[quantity.column] is not None]
        for number, rank in enumerate(dict.fromkeys(one["rank"] for one in known)):
            steps = [one["last_step"] for one in known if one["rank"] == rank]
            values = [one[quantity.column] for one in known if one["rank"] == rank]
            label = names[at] if len(names) > 1 and not number else None
            marker = "o" if len(steps) < 10 else None
            ax.plot(steps, values, color=f"C{at}", linewidth=1, marker=marker, label=label)
            drawn += values
    if drawn and 0 < min(drawn) * _WIDEST_LINEAR < max(drawn) and quantity.unit != "bytes":
        ax.set_yscale("log")
        ax.yaxis.set_minor_formatter(lambda *_: "")
    elif drawn and min(drawn) >= 0:
        ax.set_ylim(0, 1.08 * max(drawn) or 1)
    for row in rows:
        _mark_changes(ax, row, quantity)
    ax.yaxis.set_major_formatter(lambda value, _: FORMATTERS[quantity.unit](value))
    if quantity.unit == "bytes" and drawn:
        ax.yaxis.set_major_locator(MultipleLocator(2 ** math.ceil(math.log2(max(drawn) / 5 + 1))))
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.locator_params(axis="x", nbins=6, integer=True)
    ax.set(title=quantity.title, xlabel="step")
    ax.grid(alpha=0.25)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small")


def _mark_changes(ax: Axes, row: Row, quantity: Quantity) -> None:
    for code, change in row.course.changes.items() if row.course else ():
        if quantity.unit == ("bytes" if code == "memory-growth" else "seconds"):
            label = f"{code}, step {change.step:,}"
            ax.axvline(change.step, color="#d55e00", linestyle="--", linewidth=1, label=label)
