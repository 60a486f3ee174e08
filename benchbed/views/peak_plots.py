"""Memory by role: through one step, and at the peaks of several cases."""

import textwrap
from itertools import groupby

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from msgspec.structs import replace

from benchbed.analysis.labels import differing, label
from benchbed.analysis.row import Row
from benchbed.observer.memory import roles
from benchbed.spec.memory import ROLE_NAMES, Level, MemoryPeak, with_step
from benchbed.spec.text import format_bytes
from benchbed.views.canvas import FORMATTERS, escape_mathtext, new_figure, use_byte_ticks
from benchbed.views.marks import ink
from benchbed.views.peaks import headline

# Paul Tol's muted colours, in the order of stacking. What lasts longest is at the bottom.
_COLOURS = {
    roles.WEIGHTS: "#332288",
    roles.INDICES: "#CC6677",
    roles.BUFFERS: "#999933",
    roles.OPTIMIZER: "#88CCEE",
    roles.WORKSPACES: "#882255",
    roles.DATA: "#DDCC77",
    roles.GRADIENTS: "#117733",
    roles.ACTIVATIONS: "#AA4499",
    roles.TEMPORARIES: "#44AA99",
    roles.UNSPLIT: "#BBBBBB",
}
_NARROWEST_NAMED = 0.06  # of the step's allocations
_MOST_BARS = 40


def draw_course(peak: MemoryPeak, ax: Axes | None = None) -> Figure | Axes:
    panel = ax or new_figure(10, 4.2).subplots()
    points, top = peak.course, peak.bytes
    data_set = min(point.parts.get(roles.DATA, 0) for point in points)
    if data_set > top / 2:  # it would dwarf all that changes
        top -= data_set
        points = [_without_data(point, data_set) for point in points]
        panel.set_ylabel(f"leaving out {format_bytes(data_set)} of data that stays")
    edges = [0, *(point.allocation for point in points)]
    shown = [role for role in _COLOURS if any(point.parts.get(role) for point in points)]
    panel.stackplot(
        edges,
        [[point.parts.get(role, 0) for point in (points[0], *points)] for role in shown],
        labels=[ROLE_NAMES[role] for role in shown],
        colors=[_COLOURS[role] for role in shown],
        step="pre",
    )
    start = 0
    for phase, members in groupby(points, key=lambda point: point.phase):
        end = list(members)[-1].allocation
        if end - start >= _NARROWEST_NAMED * edges[-1]:
            for edge in (start, end):
                panel.axvline(edge, color=ink(panel), linewidth=0.5, alpha=0.5)
            name = textwrap.fill(phase, 10)
            panel.text((start + end) / 2, 1.12 * top, name, ha="center", va="center", size=9)
        start = end
    panel.axhline(top, color=ink(panel), linewidth=0.8, linestyle=":")
    panel.set(xlim=(0, edges[-1]), ylim=(0, 1.2 * top), title=headline(peak))
    panel.set_xlabel(f"allocations in step {peak.step:,}, in order")
    panel.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    use_byte_ticks(panel.yaxis, top)
    return _finished(panel, ax, is_stacked_upwards=True)


def _without_data(point: Level, size: int) -> Level:
    return replace(point, parts=point.parts | {roles.DATA: point.parts[roles.DATA] - size})


def peak_parts(row: Row) -> dict[str, int]:
    """The data set is the same in every case, and far larger than the model, so it is left out."""
    usage = row.record.rounds[0].usage if row.verified and row.record else None
    if not (usage and usage.lasting_bytes):
        return {}
    on_device = usage.device_memory.peak if usage.device_memory else None
    on_host = usage.allocations.passing_bytes if usage.allocations and not row.on_gpu else None
    parts = with_step(usage.lasting_bytes, on_device, on_host)
    return {role: size for role, size in parts.items() if role != roles.DATA}


def draw_roles(rows: list[Row], ax: Axes | None = None) -> Figure | Axes:
    rows = [row for row in rows if peak_parts(row)]
    title = "Peak memory by role, without the data set"
    if len(rows) > _MOST_BARS:
        title += f" ({len(rows) - _MOST_BARS:,} cases not shown: filter the rows)"
    # The kinds of weights go next to each other.
    others = differing(rows, "weights")
    others = [axis for axis in others if axis not in ("density", "layout", "pattern", "block_size")]
    order = list(dict.fromkeys(label(row, others) for row in rows))
    rows = sorted(rows, key=lambda row: order.index(label(row, others)))[:_MOST_BARS]
    panel = ax or new_figure(10, 1.6 + 0.28 * max(len(rows), 5)).subplots()
    places = [at + order.index(label(row, others)) / 2 for at, row in enumerate(rows)]
    parts, ends = list(map(peak_parts, rows)), [0] * len(rows)
    for role, colour in _COLOURS.items():
        sizes = [one.get(role, 0) for one in parts]
        if any(sizes):
            panel.barh(places, sizes, left=ends, color=colour, label=ROLE_NAMES[role])
            ends = [end + size for end, size in zip(ends, sizes, strict=True)]
    for place, end in zip(places, ends, strict=True):
        panel.text(end, place, f" {FORMATTERS['bytes'](end)}", va="center", size=8)
    axes = differing(rows) or ["backend"]
    panel.set_yticks(places, [escape_mathtext(label(row, axes)) for row in rows], size=9)
    panel.invert_yaxis()
    panel.set(title=title, xlim=(0, 1.15 * max(ends)))
    use_byte_ticks(panel.xaxis, max(ends))
    return _finished(panel, ax, is_stacked_upwards=False)


def _finished(panel: Axes, given: Axes | None, is_stacked_upwards: bool) -> Figure | Axes:
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(
        loc="center left",
        bbox_to_anchor=(1.01, 0.5),
        frameon=False,
        fontsize="small",
        reverse=is_stacked_upwards,
    )
    figure = panel.figure
    assert isinstance(figure, Figure)
    return given or figure
