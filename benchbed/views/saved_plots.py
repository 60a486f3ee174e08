"""The plots that are saved in a run's folder."""

from benchbed.analysis.row import Row
from benchbed.views import charts
from benchbed.views.canvas import figure_png, png
from benchbed.views.peak_plots import draw_roles, peak_parts


def saved_plots(rows: list[Row]) -> dict[str, bytes]:
    """Each file's name and content. Throughput is always there, since it also shows failures."""
    files = {"throughput.png": png(charts.THROUGHPUT, rows)}
    for name, chart in (
        ("allocations.png", charts.allocations_of(rows)),
        ("gc.png", charts.GC),
        ("latency.png", charts.LATENCY),
        ("time-to-target.png", charts.TIME_TO_TARGET),
    ):
        if chart.measured(rows):
            files[name] = png(chart, rows)
    if any(row.training for row in rows):
        files["loss.png"] = png(charts.LOSS, charts.loss_points(rows))
    if any(map(peak_parts, rows)):
        files["roles.png"] = figure_png(draw_roles(rows))
    return files
