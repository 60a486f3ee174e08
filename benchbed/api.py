"""The Python API. Keyword arguments are the axes and settings of docs/sweeps.md."""

import inspect
import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from benchbed.actions import (
    PathLike,
    Source,
    faster_into,
    profile_into,
    profile_memory_into,
    run_into,
    tune_into,
    tuning_columns,
)
from benchbed.analysis.results import Results, to_frame
from benchbed.analysis.summary import mixture_warnings, summarize
from benchbed.analysis.traces import Operator
from benchbed.diagnose.verify import verify_sweep
from benchbed.regression.compare import compare_runs
from benchbed.spec import BenchbedError
from benchbed.spec.case import AXES
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import MemoryLine
from benchbed.spec.sweep import SETTINGS
from benchbed.store.folder import RunFolder
from benchbed.store.hiding import hidden_errors
from benchbed.supervisor.console import warn
from benchbed.sweep.options import describe_option, parse_baseline, read_sweep
from benchbed.sweep.progress import in_notebook
from benchbed.views.tables import terminal_width, text_summary
from benchbed.watching.block import WatchedRun, watch_block

if TYPE_CHECKING:
    from pandas import DataFrame


@hidden_errors()
def run(
    sweep: Source = None,
    *,
    out: PathLike | None = None,
    resume: bool = False,
    scheduler: str | None = None,
    client: Any = None,
    **options: Any,
) -> "DataFrame":
    """Measure a sweep, save it, and print its summary.

    Parameters
    ----------
    sweep : function, script or path, optional
        A function under `@benchbed.subject`, a `benchbed.script`, a file of those (`bench.py`, or
        `bench.py:train` for one of them), or a TOML sweep file. The default is the built-in model.
    out : path, optional
        The folder for the run. The default is a new one under `results/`.
    resume : bool, default False
        Go on with the run in `out`.
    scheduler : str, optional
        The address of a Dask scheduler on which to run the cases.
    client : distributed.Client, optional
        The same, as a client that is already connected.
    **options
        The axes and settings listed below, and a subject's own axes. Give an axis a value or a
        list of values.

    Returns
    -------
    pandas.DataFrame
        A row for each case. `attrs["path"]` is the run's folder. In a notebook, an interrupt
        returns the rows that are finished.

    Examples
    --------
    >>> frame = benchbed.run(train, batch_size=[32, 256], device="cpu")
    >>> frame[["batch_size", "samples_per_s", "speedup"]]
    """
    folder = RunFolder.at(out, resume)
    try:
        results = run_into(folder, sweep, options, resume, client or scheduler)
    except KeyboardInterrupt:
        if not (in_notebook() and folder.is_run):
            raise
        warn(f"Interrupted. To go on: benchbed.run(out={str(folder.path)!r}, resume=True)")
        results = Results([folder.path], lambda _: None)
    print(text_summary(summarize(results), terminal_width()))
    return results.frame()


run.__doc__ = inspect.cleandoc(run.__doc__ or "") + "".join(
    f"\n\n{title}:\n" + "\n".join(f"  {name}: {describe_option(name)}" for name in names)
    for title, names in (("Axes", AXES), ("Settings", SETTINGS))
)


@hidden_errors()
def tune(
    sweep: Source = None, *, out: PathLike | None = None, resume: bool = False, **options: Any
) -> "DataFrame":
    """Search for the largest, the fastest and the recommended batch size.

    Parameters
    ----------
    sweep : function, script or path, optional
        A function under `@benchbed.subject`, a `benchbed.script`, a file of those (`bench.py`, or
        `bench.py:train` for one of them), or a TOML sweep file. The default is the built-in model.
    out : path, optional
        The folder for the run. The default is a new one under `results/`.
    resume : bool, default False
        Go on with the run in `out`.
    **options
        The axes and settings of `run`. One `batch_size` is where the search starts, and several
        are its bounds. With `target_accuracy`, it searches for the batch size and learning rate
        that reach that accuracy soonest.

    Returns
    -------
    pandas.DataFrame
        A row for each combination of the other axes, with `recommended_batch_size`,
        `fastest_batch_size`, `largest_batch_size`, `samples_per_s` and `ended_by`.
        `attrs["path"]` is the folder in which every batch size that was tried is stored.

    Examples
    --------
    >>> benchbed.tune(train, memory_limit="8GiB").recommended_batch_size
    """
    folder = RunFolder.at(out, resume)
    return to_frame(
        tuning_columns(tune_into(folder, sweep, options, resume)), path=str(folder.path)
    )


@hidden_errors()
def faster(
    sweep: Source = None, *, out: PathLike | None = None, resume: bool = False, **options: Any
) -> "DataFrame":
    """Search for levers that make your training faster and leave it unchanged, and print them.

    Parameters
    ----------
    sweep : function, script or path
        A function under `@benchbed.subject`, a `benchbed.script`, or a file of those.
    out : path, optional
        The folder for the run. The default is a new one under `results/`.
    resume : bool, default False
        Go on with the search in `out`.
    **options
        The axes of `run`, with one value each. `budget` is a limit in seconds. By default the
        search aims at 300. `levers` limits it to the levers that you name.

    Returns
    -------
    pandas.DataFrame
        A row for each combination that was tried, finalists first, with `levers`, `speedup`,
        `training`, the `lines` to add, and `recommended`, which is true for one row at most.
        `attrs["path"]` is the run's folder, which holds `faster.patch` for a script.

    Examples
    --------
    >>> tried = benchbed.faster(benchbed.script("python train.py"), budget=120)
    >>> tried.query("recommended").lines
    """
    folder = RunFolder.at(out, resume)
    try:
        answer, rows, _ = faster_into(folder, sweep, options, resume)
    except CaseFailed as failure:
        raise BenchbedError(failure.reason) from None
    print(answer)
    return to_frame(rows, path=str(folder.path))


def report(
    results: "DataFrame | PathLike | Iterable[PathLike]",
    out: PathLike,
    *,
    title: str | None = None,
    baseline: Mapping[str, Any] | None = None,
) -> Path:
    """Write one HTML page that needs no network.

    Parameters
    ----------
    results : DataFrame, path or list of paths
        Stored runs, or a frame from `run` or `load`. Only the rows that are in the frame are shown.
    out : path
        The page to write. Its name must end in `.html`.
    title : str, optional
        The default names what was measured.
    baseline : dict, optional
        What the speed-ups are against, such as `{"mode": "eager"}`.

    Returns
    -------
    pathlib.Path
        The page.

    Examples
    --------
    >>> benchbed.report(frame.query("device == 'gpu'"), "report.html")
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
    """Read stored runs, or other tools' results.

    Parameters
    ----------
    *paths : path
        Runs, folders of runs, Julia logs or pytest-benchmark files.
    samples : float, optional
        How many samples each imported timing trained on. Without it, those rows have no throughput.
    baseline : dict, optional
        What the speed-ups are against, such as `{"mode": "eager"}`. The default is the run's own.

    Returns
    -------
    pandas.DataFrame
        A row for each case, as from `run`.

    Examples
    --------
    >>> benchbed.load("results/before", "results/after")
    """
    results = Results(paths, _warning, samples, parse_baseline(baseline or {}))
    for message in mixture_warnings(results.rows):
        _warning(message)
    return results.frame()


def load_samples(*paths: PathLike) -> "DataFrame":
    """Read the timed blocks of stored runs.

    Parameters
    ----------
    *paths : path
        Runs, or folders of runs.

    Returns
    -------
    pandas.DataFrame
        A row for each block, with its case, `round`, `steps`, `seconds` and `samples_per_s`.

    Examples
    --------
    >>> benchbed.load_samples("results/first").plot(x="block", y="samples_per_s")
    """
    return Results(paths, _warning).samples()


def load_epochs(*paths: PathLike) -> "DataFrame":
    """Read the epochs of runs that were made with `epochs`.

    Parameters
    ----------
    *paths : path
        Runs, or folders of runs.

    Returns
    -------
    pandas.DataFrame
        A row for each epoch, with its case, time, loss, accuracy and memory.

    Examples
    --------
    >>> benchbed.plot.accuracy(benchbed.load_epochs("results/first"))
    """
    return Results(paths, _warning).epochs()


def load_timeline(*paths: PathLike) -> "DataFrame":
    """Read watched runs over time.

    Parameters
    ----------
    *paths : path
        Runs that `watch` has made, or is still making.

    Returns
    -------
    pandas.DataFrame
        A row for each stretch of steps and each rank, with its time, samples, loss, learning rate
        and memory. The columns from `start_up_s` to `other_s` add up to `seconds`.

    Examples
    --------
    >>> benchbed.load_timeline("results/night").plot(x="last_step", y="step_s")
    """
    results = Results(paths, _warning)
    if not any(source.is_watched for source in results.sources):
        raise BenchbedError("only a run that `benchbed watch` has made has a timeline")
    return results.timeline()


def watch(out: PathLike | None = None) -> AbstractContextManager[WatchedRun]:
    """Record the training inside a `with` block, which runs as it would anyway.

    Parameters
    ----------
    out : path, optional
        The folder for the run. The default is a new one under `results/`.

    Returns
    -------
    A context manager. Its result has the run's `folder`, and a `frame` with a row for each model.

    Examples
    --------
    >>> with benchbed.watch() as run:
    ...     model.fit(x, y, epochs=20)
    >>> benchbed.plot.timeline(run.folder)
    """
    return watch_block(out)


def compare(
    base: "PathLike | DataFrame", head: "PathLike | DataFrame", *, threshold: float | str = 0.03
) -> "DataFrame":
    """Judge one stored run against another.

    Parameters
    ----------
    base, head : path or DataFrame
        Each is a run, a pytest-benchmark file, or the whole frame of one run.
    threshold : float or str, default 0.03
        The smallest change in time that matters, such as 0.03 or "3%".

    Returns
    -------
    pandas.DataFrame
        A row for each case and metric, with its `verdict` and `change`. `attrs["notes"]` says what
        differs between the machines and the libraries.

    Examples
    --------
    >>> benchbed.compare("results/before", "results/after").query("verdict == 'slower'")
    """
    outcome = compare_runs(_run_path(base), _run_path(head), threshold, _warning)
    for note in outcome.notes:
        warn(note)
    return to_frame([one.to_columns() for one in outcome.judgements], notes=outcome.notes)


@hidden_errors()
def verify(sweep: Source = None, *, whole: bool = False, **options: Any) -> "DataFrame":
    """Train without timing, and check every step.

    Parameters
    ----------
    sweep : function, script or path, optional
        A function under `@benchbed.subject`, a `benchbed.script`, a file of those (`bench.py`, or
        `bench.py:train` for one of them), or a TOML sweep file. The default is the built-in model.
    whole : bool, default False
        Run a script to its own end, however long that takes.
    **options
        The axes and settings of `run`. `epochs` says how long to train, by default one epoch.
        With `baseline`, each case's training is compared with that one's.

    Returns
    -------
    pandas.DataFrame
        A row for each case, with its `status`, the `reason` for a failure, and `notes`. With a
        baseline, `training` and `training_note` say whether it trains alike.

    Examples
    --------
    >>> benchbed.verify(train, device="gpu")[["status", "reason"]]
    """
    verified = verify_sweep(read_sweep(sweep, options), whole)
    return to_frame([one.to_columns() for one in verified])


@hidden_errors()
def profile(
    sweep: Source = None, *, out: PathLike | None = None, memory: bool = False, **options: Any
) -> "DataFrame":
    """Find where one case spends its time, or its memory.

    Parameters
    ----------
    sweep : function, script or path, optional
        A function under `@benchbed.subject`, a `benchbed.script`, a file of those (`bench.py`, or
        `bench.py:train` for one of them), or a TOML sweep file. The default is the built-in model.
    out : path, optional
        Where to write the trace for Perfetto, or with `memory` the flame graph.
    memory : bool, default False
        Find what is alive at the peak of a step, and which lines allocate on the host.
    **options
        The axes of `run`, with one value each.

    Returns
    -------
    pandas.DataFrame
        A row for each operator or kernel, slowest first. `attrs` has `case`, `trace`,
        `kernels_per_step`, `copies_per_step` and `gpu_busy_share`. For your own code it also has
        `phases` and `lines`, which split a step's time. With `memory`, there is a row for each
        line, and `attrs` has `case`, `flame_graph`, `plot` and `peak`.

    Examples
    --------
    >>> benchbed.profile(train, batch_size=256).head()
    """
    try:
        if memory:
            lines, about = profile_memory_into(out, sweep, options)
            return to_frame(msgspec.to_builtins(lines), MemoryLine.__struct_fields__, **about)
        rows, totals = profile_into(out, sweep, options)
    except CaseFailed as failure:
        raise BenchbedError(f"cannot profile this case: {failure}") from None
    return to_frame(rows, tuple(Operator.__annotations__), **totals)


def _run_path(run: Any) -> PathLike:
    if isinstance(run, str | os.PathLike):
        return run
    if "path" not in getattr(run, "attrs", {}):
        raise BenchbedError("compare needs a run's path, or the frame of a single run")
    return run.attrs["path"]


def _warning(message: str) -> None:
    warnings.warn(message, stacklevel=3)
