"""The work behind a command, which the command line and the Python API share."""

import importlib
import os
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from benchbed.analysis.answers import Section
from benchbed.analysis.answers.levers import PATCH_FILE, SAME_PATCH_FILE, lever_answer
from benchbed.analysis.labels import naming_axes
from benchbed.analysis.results import Results
from benchbed.analysis.row import Row
from benchbed.analysis.traces import Operator, summarize_trace
from benchbed.diagnose.profile import profile_case, profile_memory
from benchbed.search import runner as search
from benchbed.search.lever_results import lever_rows, lever_search
from benchbed.search.levers import search_levers
from benchbed.search.tries import Tuning
from benchbed.spec import Case
from benchbed.spec.protocol import MemoryLine
from benchbed.spec.sweep import Sweep
from benchbed.store.folder import RunFolder, output_path, write_file
from benchbed.store.hiding import hide
from benchbed.supervisor.console import warn
from benchbed.sweep.options import read_sweep
from benchbed.sweep.resuming import Source, sweep_for
from benchbed.sweep.runner import run_sweep

PathLike = str | os.PathLike


def run_into(
    folder: RunFolder, file: Source, options: dict[str, Any], resume: bool, client: Any
) -> Results:
    """What `benchbed run` and `run` share."""
    import_plotting = partial(importlib.import_module, "benchbed.views.saved_plots")
    with sweep_for(folder, file, options, resume) as sweep:
        run_sweep(sweep, folder, resume, client, while_starting=import_plotting)
    return _with_plot(folder)


def _with_plot(folder: RunFolder) -> Results:
    # Only now, since Matplotlib is slow to import.
    from benchbed.views.saved_plots import saved_plots

    results = Results([folder.path], warn)
    for name, content in saved_plots(results.rows).items():
        folder.write(name, content)
    return results


def tune_into(
    folder: RunFolder, file: Source, options: dict[str, Any], resume: bool
) -> list[tuple[Case, Tuning]]:
    with sweep_for(folder, file, options, resume) as sweep:
        if options.get("target_accuracy") or sweep.target_accuracy != Sweep().target_accuracy:
            epochs = sweep.epochs or search.MOST_EPOCHS
            sweep = msgspec.structs.replace(sweep, epochs=epochs, seconds=None)
        found = search.tune(sweep, folder, resume)
    _with_plot(folder)
    return hide(found)


def tuning_columns(found: list[tuple[Case, Tuning]]) -> list[dict[str, Any]]:
    rows = [Row.of_case(case) for case, _ in found]
    leading = [axis for axis in naming_axes(rows) if axis != "batch_size"]
    return [
        row.to_columns(leading)
        | msgspec.structs.asdict(tuning)
        | {axis: value for axis, value in row.axes.items() if axis != "batch_size"}
        for row, (_, tuning) in zip(rows, found, strict=True)
    ]


def faster_into(
    folder: RunFolder, file: Source, options: dict[str, Any], resume: bool
) -> tuple[str, list[dict[str, Any]], str | None]:
    """The answer in words, the rows, and the command that applies the patch, if there is one."""
    with sweep_for(folder, file, options, resume) as sweep:
        found = search_levers(sweep, folder, resume)
    from benchbed.views import canvas, levers, tables

    rows = hide(lever_rows(found))
    manifest = folder.read_manifest()
    manifest.search = lever_search(found)
    folder.write_manifest(manifest)
    for name, combination in ((PATCH_FILE, found.best), (SAME_PATCH_FILE, found.best_same)):
        (folder.path / name).unlink(missing_ok=True)  # a resumed search may change its mind
        if combination in found.patches:
            folder.write(name, found.patches[combination].diff())
    folder.write("levers.png", canvas.figure_png(levers.draw_levers(rows)))
    answer = hide(lever_answer(manifest.search, found.tries.records.values()))
    words = tables.text_sections([Section(part.heading, part.lines) for part in answer])
    patch = found.patches.get(found.best) if found.best else None
    return words, rows, patch.command(folder.path / PATCH_FILE) if patch else None


def profile_memory_into(
    out: PathLike | None, file: Source, options: dict[str, Any]
) -> tuple[list[MemoryLine], dict[str, Any]]:
    page = output_path(out or f"{RunFolder.at(None).path}-memory.html")
    case, steps, lines, peak = profile_memory(read_sweep(file, options), page)
    about: dict[str, Any] = {"case": str(case), "steps": steps, "flame_graph": str(page)}
    about["plot"] = None
    if peak.course:
        from benchbed.views import canvas, peak_plots

        about["plot"] = str(page.with_name(f"{page.stem}-step.png"))
        write_file(Path(about["plot"]), canvas.figure_png(peak_plots.draw_course(peak)))
    return lines, about | {"peak": msgspec.to_builtins(peak) | {"roles": peak.roles}}


def profile_into(
    out: PathLike | None, file: Source, options: dict[str, Any]
) -> tuple[list[Operator], dict[str, Any]]:
    trace = output_path(out or f"{RunFolder.at(None).path}-trace.json")
    case, steps, split = profile_case(read_sweep(file, options), trace)
    rows, totals = summarize_trace(trace, steps)
    return rows, {"case": str(case), "trace": str(trace)} | totals | split
