"""What is saved once a watched run has ended."""

from benchbed.analysis.results import Results
from benchbed.store.folder import RunFolder
from benchbed.supervisor.console import warn


def save_plot(folder: RunFolder) -> Results:
    results = Results([folder.path], warn)
    if any(row.course for row in results.rows):
        # Only now, since Matplotlib is slow to import.
        from benchbed.views.canvas import figure_png
        from benchbed.views.timeline import draw_timeline

        folder.write("timeline.png", figure_png(draw_timeline(results.rows)))
    return results
