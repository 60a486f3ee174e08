"""The Python API. Keyword arguments are the axes and settings of docs/sweeps.md."""

import importlib
import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from benchbed.analysis.labels import naming_axes
from benchbed.analysis.results import Results, to_frame
from benchbed.analysis.row import Row
from benchbed.analysis.summary import mixture_warnings, summarize
from benchbed.analysis.traces import Operator, summarize_trace
from benchbed.diagnose.profile import profile_case, profile_memory
from benchbed.diagnose.verify import verify_sweep
from benchbed.regression.compare import compare_runs
from benchbed.search import runner as search
from benchbed.search.tries import Tuning
from benchbed.spec import BenchbedError, Case
from benchbed.spec.case import AXES
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import MemoryLine
from benchbed.spec.sweep import SETTINGS, Sweep
from benchbed.spec.text import printable
from benchbed.store.folder import RunFolder, output_path
from benchbed.store.privacy import restore
from benchbed.supervisor.console import warn
from benchbed.sweep.options import describe_option, parse_baseline, read_sweep
from benchbed.sweep.progress import in_notebook
from benchbed.sweep.runner import run_sweep

if TYPE_CHECKING:
    from pandas import DataFrame

PathLike = str | os.PathLike
Source = PathLike | Callable | None  # a sweep file, a file of subjects, or a subject


def run(
    sweep: Source = None,
    *,
    out: PathLike | None = None,
    resume: bool = False,
    scheduler: str | None = None,
    client: Any = None,
    **options: Any,
) -> "DataFrame":
    """Run a sweep, save it, and give a row for each case. `attrs["path"]` is the run's folder.

    `sweep` is a function under `@benchbed.subject`, a file of such functions, or a sweep file.
    Without it, the built-in MLP is measured. In a notebook, an interrupt gives the rows that are
    finished. Each axis takes a value or a list, and so do a subject's own.
    """
    folder = RunFolder.at(out, resume)
    try:
        results = run_into(folder, sweep, options, resume, client or scheduler)
    except KeyboardInterrupt:
        if not (in_notebook() and folder.is_run):
            raise
        warn(f"Interrupted. To go on: benchbed.run(out={str(folder.path)!r}, resume=True)")
        results = Results([folder.path], lambda _: None)
    print("\n".join(map(printable, summarize(results))))
    return results.frame()


run.__doc__ = inspect.cleandoc(run.__doc__ or "") + "".join(
    f"\n\n{title}:\n" + "\n".join(f"  {name}: {describe_option(name)}" for name in names)
    for title, names in (("Axes", AXES), ("Settings", SETTINGS))
)


def run_into(
    folder: RunFolder, file: Source, options: dict[str, Any], resume: bool, client: Any
) -> Results:
    """What `benchbed run` and `run` share."""
    sweep = read_sweep(file, options, _stored(folder, file, resume))
    import_plotting = partial(importlib.import_module, "benchbed.views.canvas")
    run_sweep(sweep, folder, resume, client, while_starting=import_plotting)
    return _with_plot(folder)


def _stored(folder: RunFolder, file: Source, resume: bool) -> Sweep | None:
    """The sweep to go on with. A sweep file says everything anew."""
    is_sweep_file = isinstance(file, PathLike) and ".py" not in Path(file).name.lower()
    if resume and folder.is_run and not is_sweep_file:
        return restore(folder.read_manifest().sweep)
    return None


def _with_plot(folder: RunFolder) -> Results:
    from benchbed.views import canvas, charts  # only now, since Matplotlib is slow to import

    results = Results([folder.path], warn)
    folder.write("throughput.png", canvas.png(charts.THROUGHPUT, results.rows))
    for name, chart in (("latency", charts.LATENCY), ("time-to-target", charts.TIME_TO_TARGET)):
        if any(row.get(chart.ys[0].column) for row in results.rows):
            folder.write(f"{name}.png", canvas.png(chart, results.rows))
    return results


def tune(
    sweep: Source = None, *, out: PathLike | None = None, resume: bool = False, **options: Any
) -> "DataFrame":
    """Search for the largest, the fastest and the recommended batch size, and give a row for each
    combination of the other axes. `attrs["path"]` is the run that holds the tries.

    With `target_accuracy`, it searches batch size and learning rate for the shortest time to it.
    """
    folder = RunFolder.at(out, resume)
    return to_frame(
        tuning_columns(tune_into(folder, sweep, options, resume)), path=str(folder.path)
    )


def tune_into(
    folder: RunFolder, file: Source, options: dict[str, Any], resume: bool
) -> list[tuple[Case, Tuning]]:
    sweep = read_sweep(file, options, _stored(folder, file, resume))
    if options.get("target_accuracy") or sweep.target_accuracy != Sweep().target_accuracy:
        sweep = msgspec.structs.replace(
            sweep, epochs=sweep.epochs or search.MOST_EPOCHS, seconds=None
        )
    found = search.tune(sweep, folder, resume)
    _with_plot(folder)
    return found


def tuning_columns(found: list[tuple[Case, Tuning]]) -> list[dict[str, Any]]:
    rows = [Row.of_case(case) for case, _ in found]
    leading = [axis for axis in naming_axes(rows) if axis != "batch_size"]
    return [
        row.to_columns(leading)
        | msgspec.structs.asdict(tuning)
        | {axis: value for axis, value in row.axes.items() if axis != "batch_size"}
        for row, (_, tuning) in zip(rows, found, strict=True)
    ]


def report(
    results: "DataFrame | PathLike | Iterable[PathLike]",
    out: PathLike,
    *,
    title: str | None = None,
    baseline: Mapping[str, Any] | None = None,
) -> Path:
    """Write one HTML page that needs no network, and give its path.

    `results` are paths, or a frame from `run` or `load`, with the rows that you have kept of it.
    """
    from benchbed.views.report import write_report

    paths, kept = [results] if isinstance(results, PathLike) else results, None
    if hasattr(results, "attrs"):
        frame: Any = results
        if not frame.attrs.get("paths") or "run" not in frame:
            raise BenchbedError("report needs paths, or the rows of one frame from run or load")
        paths = frame.attrs["paths"]
        named = frame[["run", "id", "name"]]
        kept = set(
            named.astype(object).where(named.notna(), None).itertuples(index=False, name=None)
        )
    found = Results(paths, _warning, None, parse_baseline(baseline or {}))
    if kept is not None:
        found.keep(lambda row: (row.run, row.id, row.name) in kept)
    return write_report(found, Path(out), title)


def load(
    *paths: PathLike, samples: float | None = None, baseline: Mapping[str, Any] | None = None
) -> "DataFrame":
    """A row for each case of some runs, folders of runs, Julia logs or pytest-benchmark files.

    Imported rows get a throughput only if `samples` says how many each timing trained on.
    """
    results = Results(paths, _warning, samples, parse_baseline(baseline or {}))
    for message in mixture_warnings(results.rows):
        _warning(message)
    return results.frame()


def load_samples(*paths: PathLike) -> "DataFrame":
    """A row for each timed block."""
    return Results(paths, _warning).samples()


def load_epochs(*paths: PathLike) -> "DataFrame":
    """A row for each epoch of runs made with `epochs`."""
    return Results(paths, _warning).epochs()


def compare(
    base: "PathLike | DataFrame", head: "PathLike | DataFrame", *, threshold: float | str = 0.03
) -> "DataFrame":
    """A verdict for each case and metric of two runs: paths, or whole frames of one run each.

    `attrs["notes"]` says what differs between the machines and libraries.
    """
    outcome = compare_runs(_run_path(base), _run_path(head), threshold, _warning)
    for note in outcome.notes:
        warn(note)
    return to_frame([one.to_columns() for one in outcome.judgements], notes=outcome.notes)


def verify(sweep: Source = None, **options: Any) -> "DataFrame":
    """Train without timing, hold every step to the reference, and give a row for each case."""
    return to_frame([one.to_columns() for one in verify_sweep(read_sweep(sweep, options))])


def profile(
    sweep: Source = None, *, out: PathLike | None = None, memory: bool = False, **options: Any
) -> "DataFrame":
    """One case's operators or kernels, by falling time. `out` is the trace file, for Perfetto.
    `attrs` has `case`, `trace`, `kernels_per_step`, `copies_per_step` and `gpu_busy_share`.

    With `memory`, its lines of source by the host bytes that they allocate, and still hold.
    `out` is then memray's flame graph, and `attrs` has `case` and `flame_graph`.
    """
    try:
        if memory:
            lines, about = profile_memory_into(out, sweep, options)
            return to_frame(msgspec.to_builtins(lines), MemoryLine.__struct_fields__, **about)
        rows, totals = profile_into(out, sweep, options)
    except CaseFailed as failure:
        raise BenchbedError(f"cannot profile this case: {failure}") from None
    return to_frame(rows, tuple(Operator.__annotations__), **totals)


def profile_memory_into(
    out: PathLike | None, file: Source, options: dict[str, Any]
) -> tuple[list[MemoryLine], dict[str, Any]]:
    page = output_path(out or f"{RunFolder.at(None).path}-memory.html")
    case, lines = profile_memory(read_sweep(file, options), page)
    return lines, {"case": str(case), "flame_graph": str(page)}


def profile_into(
    out: PathLike | None, file: Source, options: dict[str, Any]
) -> tuple[list[Operator], dict[str, Any]]:
    trace = output_path(out or f"{RunFolder.at(None).path}-trace.json")
    case, steps = profile_case(read_sweep(file, options), trace)
    rows, totals = summarize_trace(trace, steps)
    return rows, {"case": str(case), "trace": str(trace)} | totals


def _run_path(run: Any) -> PathLike:
    if isinstance(run, str | os.PathLike):
        return run
    if "path" not in getattr(run, "attrs", {}):
        raise BenchbedError("compare needs a run's path, or the frame of a single run")
    return run.attrs["path"]


def _warning(message: str) -> None:
    warnings.warn(message, stacklevel=3)
