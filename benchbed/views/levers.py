"""The table and the plot of the combinations that `benchbed faster` tried."""

from typing import TYPE_CHECKING, Any

from benchbed.analysis.lever_rounds import HOW_TRIES_COMPARE
from benchbed.spec.text import format_bytes, format_count, format_seconds
from benchbed.views.tables import Column, figures, filled, text_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Rows = list[dict[str, Any]]

_LONGEST_REASON = 120
_COLOURS = {
    "recommended": "#009E73",
    "trains alike": "#56B4E9",
    "trains differently": "#D55E00",
    "training not known": "#999999",
}


def levers_table(rows: Rows) -> str:
    def column(title: str, key: str, show: Any) -> Column:
        return figures(title, [row[key] for row in rows], show)

    def interval(row: dict[str, Any]) -> str:
        low, high = row["speedup_low"], row["speedup_high"]
        return f"{low:.2f} to {high:.2f}" if low and low != high else ""

    def training(row: dict[str, Any]) -> str:
        return row["training"] or ("not checked" if row["speedup"] and row["lines"] else "")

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
    return f"{text_table(filled(columns))}\n\n{HOW_TRIES_COMPARE}"


def _kind(row: dict[str, Any]) -> str:
    if row["recommended"]:
        return "recommended"
    if row["training"] in ("same", "close") or not row["lines"]:
        return "trains alike"
    return "trains differently" if row["training"] == "different" else "training not known"


def draw_levers(rows: Rows, ax: "Axes | None" = None) -> Any:
    """Gives the new figure, or `ax` if there is one."""
    import matplotlib.pyplot as plt
    from matplotlib.patches import Patch

    from benchbed.views.canvas import escape_mathtext

    result: Any = ax
    if ax is None:
        result, ax = plt.subplots(figsize=(9, 1.6 + 0.3 * len(rows)), layout="constrained")
        if "inline" in plt.get_backend():
            plt.close(result)  # or a notebook would show it twice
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
        ax.barh(place, speedup, color=_COLOURS[_kind(row)])
        if row["speedup_low"]:
            ax.hlines(place, row["speedup_low"], min(row["speedup_high"], 1.5 * speedup), "black")
    ax.set_yticks(range(len(rows)), [escape_mathtext(row["levers"]) for row in rows])
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.axvline(1, color="black", linewidth=1)
    ax.set_xlabel("speed-up over the code as it is (lines: 95% interval)")
    ax.spines[["top", "right"]].set_visible(False)
    kinds = {_kind(row) for row in rows if row["speedup"]}
    handles = [Patch(color=_COLOURS[kind], label=kind) for kind in _COLOURS if kind in kinds]
    ax.legend(handles=handles, loc="center left", bbox_to_anchor=(1.01, 0.5), frameon=False)
    return result
