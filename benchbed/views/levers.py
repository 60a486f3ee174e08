"""The table and the plot of the combinations that `benchbed faster` tried."""

from typing import TYPE_CHECKING, Any

from benchbed.analysis.lever_rounds import HOW_TRIES_COMPARE
from benchbed.spec.text import format_bytes, format_count, format_seconds
from benchbed.views.colours import BUILT_IN_LOOKS
from benchbed.views.tables import Column, figures, filled, text_table
from benchbed.views.training_words import NOT_CHECKED

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Rows = list[dict[str, Any]]

_LONGEST_REASON = 120
# Each kind of try borrows a backend's colour, and has a hatching for readers who cannot see it.
_KINDS = {
    "recommended": (BUILT_IN_LOOKS["jax"], ""),
    "trains alike": (BUILT_IN_LOOKS["numpy"], "//"),
    "trains differently": (BUILT_IN_LOOKS["torch"], "xx"),
    "training unknown": (BUILT_IN_LOOKS["tensorflow"], "\\\\"),
    f"training {NOT_CHECKED}": (BUILT_IN_LOOKS["native"], ".."),
}


def levers_table(rows: Rows) -> str:
    def column(title: str, key: str, show: Any) -> Column:
        return figures(title, [row[key] for row in rows], show)

    def interval(row: dict[str, Any]) -> str:
        low, high = row["speedup_low"], row["speedup_high"]
        return f"{low:.2f} to {high:.2f}" if low and low != high else ""

    def training(row: dict[str, Any]) -> str:
        return row["training"] or (NOT_CHECKED if row["speedup"] and row["lines"] else "")

    def remark(row: dict[str, Any]) -> str:
        reason = row["reason"] or ""
        reason = reason if len(reason) <= _LONGEST_REASON else f"{reason[:_LONGEST_REASON]}…"
        status = "" if row["status"] == "ok" else row["status"]
        return ": ".join(filter(None, ["recommended" * row["recommended"], status, reason]))

    columns = [
        Column("levers", [row["levers"] for row in rows]),
        column("speed-up", "speedup", "{:.2f}".format),
        Column("95%", list(map(interval, rows)), []),
        column("samples/s", "samples_per_s", format_count),
        column("step", "step_s", format_seconds),
        column("peak memory", "peak_memory_bytes", format_bytes),
        column("set-up", "compile_s", format_seconds),
        Column("training", list(map(training, rows))),
        Column("note", list(map(remark, rows))),
    ]
    has_rough = any(row["speedup"] and not row["speedup_low"] for row in rows)
    return text_table(filled(columns)) + f"\n\n{HOW_TRIES_COMPARE}" * has_rough


def _kind(row: dict[str, Any]) -> str:
    if row["recommended"]:
        return "recommended"
    if row["training"] in ("same", "close") or not row["lines"]:
        return "trains alike"
    if row["training"] == "different":
        return "trains differently"
    return f"training {row['training'] or NOT_CHECKED}"


def _bar_style(kind: str, is_dark: bool) -> dict[str, Any]:
    from matplotlib.colors import to_rgba

    look, hatching = _KINDS[kind]
    colour = look.colour(is_dark)
    # A hatched bar is pale, so that the line of its interval shows on it.
    filling = to_rgba(colour, 0.2) if hatching else colour
    return {"facecolor": filling, "edgecolor": colour, "hatch": hatching}


def draw_levers(rows: Rows, ax: "Axes | None" = None) -> Any:
    """Gives the new figure, or `ax` if there is one."""
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    from benchbed.views import marks
    from benchbed.views.canvas import escape_mathtext, new_figure

    result: Any = ax
    if ax is None:
        result = new_figure(9, 1.6 + 0.3 * len(rows))
        ax = result.subplots()
    is_dark = marks.is_dark(ax)
    ink = marks.ink(ax)
    is_cut = False
    for place, row in enumerate(rows):
        speedup = row["speedup"]
        if not speedup:
            ax.text(
                0,
                place,
                f" {row['status'] if row['status'] != 'ok' else 'not ranked'}",
                va="center",
            )
            continue
        ax.barh(place, speedup, **_bar_style(_kind(row), is_dark))
        if row["speedup_low"]:
            bar = [place], [speedup], [row["speedup_low"]], [row["speedup_high"]]
            is_cut |= marks.draw_intervals(ax, *bar, ink, is_upright=False, linewidth=2)
    ax.set_yticks(range(len(rows)), [escape_mathtext(row["levers"]) for row in rows])
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.axvline(1, color=ink, linewidth=1)
    ax.set_xlabel("speed-up over the code as it is (lines: 95% interval)")
    ax.spines[["top", "right"]].set_visible(False)
    kinds = {_kind(row) for row in rows if row["speedup"]}
    handles: list[Any] = []
    for kind in _KINDS:
        if kind in kinds:
            handles.append(Patch(label=kind, **_bar_style(kind, is_dark)))
    if is_cut:
        handles.append(Line2D([], [], label=marks.GOES_ON, **marks.goes_on_style(ax, -90)))
    ax.legend(handles=handles, loc="center left", bbox_to_anchor=(1.01, 0.5), frameon=False)
    return result
