"""Plots of the frames that `benchbed.run`, `load` and `load_epochs` give.

Each takes the frame, filtered as you like, and returns a Figure. Given `ax=`, it draws everything
there, with line styles in place of panels, and returns that Axes.
"""

import os

import msgspec
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchbed.analysis.results import Results
from benchbed.analysis.row import Row
from benchbed.spec import BenchbedError
from benchbed.spec.memory import MemoryPeak
from benchbed.views import charts
from benchbed.views.canvas import draw
from benchbed.views.levers import draw_levers
from benchbed.views.peak_plots import draw_course, draw_roles, peak_parts
from benchbed.views.timeline import draw_timeline

__all__ = [
    "accuracy",
    "allocations",
    "epochs",
    "gc",
    "gpu_speedup",
    "latency",
    "levers",
    "loss",
    "memory",
    "memory_roles",
    "memory_through_step",
    "payback",
    "peak_share",
    "sparse_crossover",
    "speedup",
    "throughput",
    "time_to_target",
    "timeline",
]


def throughput(frame: pd.DataFrame, *, ax: Axes | None = None) -> Figure | Axes:
    """Plot samples a second against batch size.

    Parameters
    ----------
    frame : pandas.DataFrame
        Rows from `benchbed.run` or `benchbed.load`.
    ax : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure.

    Returns
    -------
    The new Figure, or `ax` if it was given.

    Examples
    --------
    >>> benchbed.plot.throughput(benchbed.load("results/first"))
    """
    return draw(charts.THROUGHPUT, _rows(frame), ax)


def speedup(frame: pd.DataFrame, *, ax: Axes | None = None) -> Figure | Axes:
    """Plot each case's speed-up over its baseline, with the interval.

    Parameters
    ----------
    frame : pandas.DataFrame
        Rows from `benchbed.run` or `benchbed.load`.
    ax : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure.

    Returns
    -------
    The new Figure, or `ax` if it was given.

    Examples
    --------
    >>> benchbed.plot.speedup(benchbed.load("results/first"))
    """
    return draw(charts.SPEEDUP, _rows(frame), ax)


def latency(frame: pd.DataFrame, *, ax: Axes | None = None) -> Figure | Axes:
    """Plot the median and the 99th-percentile time of a call.

    Parameters
    ----------
    frame : pandas.DataFrame
        Rows from `benchbed.run` or `benchbed.load`.
    ax : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure. They show only the median.

    Returns
    -------
    The new Figure, or `ax` if it was given.

    Examples
    --------
    >>> benchbed.plot.latency(benchbed.load("results/first"))
    """
    return draw(charts.LATENCY, _rows(frame), ax)


def peak_share(frame: pd.DataFrame, *, ax: Axes | None = None) -> Figure | Axes:
    """Plot useful FLOP/s as a share of the device's rate in a large matrix product.

    Parameters
    ----------
    frame : pandas.DataFrame
        Rows from `benchbed.run` or `benchbed.load`.
    ax : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure.

    Returns
    -------
    The new Figure, or `ax` if it was given.

    Examples
    --------
    >>> benchbed.plot.peak_share(benchbed.load("results/first"))
    """
    return draw(charts.PEAK_SHARE, _rows(frame), ax)


def payback(frame: pd.DataFrame, *, ax: Axes | None = None) -> Figure | Axes:
    """Plot the steps after which the GPU, or compiling, has paid for its set-up.

    Parameters
    ----------
    frame : pandas.DataFrame
        Rows from `benchbed.run` or `benchbed.load`.
    ax : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure.

    Returns
    -------
    The new Figure, or `ax` if it was given.

    Examples
    --------
    >>> benchbed.plot.payback(benchbed.load("results/first"))
    """
    return draw(charts.PAYBACK, _rows(frame), ax)


def time_to_target(frame: pd.DataFrame, *, ax: Axes | None = None) -> Figure | Axes:
    """Plot the training time until the target accuracy, against batch size.

    Parameters
    ----------
    frame : pandas.DataFrame
        Rows from `benchbed.run` or `benchbed.load`.
    ax : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure.

    Returns
    -------
    The new Figure, or `ax` if it was given.

    Examples
    --------
    >>> benchbed.plot.time_to_target(benchbed.load("results/first"))
    """
    return draw(charts.TIME_TO_TARGET, _rows(frame), ax)


def gpu_speedup(frame: pd.DataFrame, *, ax: Axes | None = None) -> Figure | Axes:
    """Plot the GPU's speed over the CPU's, and mark the batch size at which they are equal.

    Parameters
    ----------
    frame : pandas.DataFrame
        Rows from `benchbed.run` or `benchbed.load`.
    ax : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure.

    Returns
    -------
    The new Figure, or `ax` if it was given.

    Examples
    --------
    >>> benchbed.plot.gpu_speedup(benchbed.load("results/first"))
    """
    return draw(charts.GPU_SPEEDUP, charts.gpu_over_cpu(_rows(frame)), ax)


def sparse_crossover(
    frame: pd.DataFrame, *, fastest_dense: bool = False, ax: Axes | None = None
) -> Figure | Axes:
    """Plot sparse and masked speed over dense speed, and mark the density of equal speed.

    Parameters
    ----------
    frame : pandas.DataFrame
        Rows from `benchbed.run` or `benchbed.load`.
    fastest_dense : bool, default False
        Compare with the dense case of the fastest precision, instead of each row's own precision.
    ax : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure.

    Returns
    -------
    The new Figure, or `ax` if it was given.

    Examples
    --------
    >>> benchbed.plot.sparse_crossover(benchbed.load("results/first"))
    """
    if fastest_dense:
        points = charts.sparse_over_fastest_dense(_rows(frame))
        return draw(charts.SPARSE_AGAINST_FASTEST, points, ax)
    return draw(charts.SPARSE, charts.sparse_over_dense(_rows(frame)), ax)


def allocations(frame: pd.DataFrame, *, ax: Axes | None = None) -> Figure | Axes:
    """Plot the host's bytes and allocations a step. Imported rows show their totals.

    Parameters
    ----------
    frame : pandas.DataFrame
        Rows from `benchbed.run` or `benchbed.load`.
    ax : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure. They show only the bytes.

    Returns
    -------
    The new Figure, or `ax` if it was given.

    Examples
    --------
    >>> benchbed.plot.allocations(benchbed.load("results/first"))
    """
    rows = _rows(frame)
    return draw(charts.allocations_of(rows), rows, ax)


def gc(frame: pd.DataFrame, *, ax: Axes | None = None) -> Figure | Axes:
    """Plot the garbage collector's share of the time, and the page faults a step.

    Parameters
    ----------
    frame : pandas.DataFrame
        Rows from `benchbed.run` or `benchbed.load`.
    ax : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure. They show only the share.

    Returns
    -------
    The new Figure, or `ax` if it was given.

    Examples
    --------
    >>> benchbed.plot.gc(benchbed.load("results/first"))
    """
    return draw(charts.GC, _rows(frame), ax)


def memory(frame: pd.DataFrame, *, ax: Axes | None = None) -> Figure | Axes:
    """Plot the peak memory of the host and of the device.

    Parameters
    ----------
    frame : pandas.DataFrame
        Rows from `benchbed.run` or `benchbed.load`.
    ax : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure. They show only the host's memory.

    Returns
    -------
    The new Figure, or `ax` if it was given.

    Examples
    --------
    >>> benchbed.plot.memory(benchbed.load("results/first"))
    """
    return draw(charts.MEMORY, _rows(frame), ax)


def memory_roles(frame: pd.DataFrame, *, ax: Axes | None = None) -> Figure | Axes:
    """Plot the built-in model's peak memory by role, with a bar for each case.

    Parameters
    ----------
    frame : pandas.DataFrame
        Rows from `benchbed.run` or `benchbed.load`. The roles are read from the stored runs.
    ax : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure.

    Returns
    -------
    The new Figure, or `ax` if it was given.

    Examples
    --------
    >>> benchbed.plot.memory_roles(benchbed.run(weights="dense,sparse", batch_size=100))
    """
    rows = _stored_rows(frame)
    if not any(map(peak_parts, rows)):
        raise BenchbedError(
            "this plot needs verified cases of the built-in model, measured with statistics"
        )
    return draw_roles(rows, ax)


def memory_through_step(frame: pd.DataFrame, *, ax: Axes | None = None) -> Figure | Axes:
    """Plot the memory in each role through the step that has the highest peak.

    Parameters
    ----------
    frame : pandas.DataFrame
        From `benchbed.profile` with `memory=True`, for torch.
    ax : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure.

    Returns
    -------
    The new Figure, or `ax` if it was given.

    Examples
    --------
    >>> benchbed.plot.memory_through_step(benchbed.profile(train, memory=True))
    """
    if not frame.attrs.get("peak", {}).get("course"):
        raise BenchbedError("this plot needs torch's steps, traced by profile(..., memory=True)")
    return draw_course(msgspec.convert(frame.attrs["peak"], MemoryPeak), ax)


def epochs(frame: pd.DataFrame, *, ax: Axes | None = None) -> Figure | Axes:
    """Plot memory and time by epoch.

    Parameters
    ----------
    frame : pandas.DataFrame
        Rows from `benchbed.load_epochs`.
    ax : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure. They show only the host's memory.

    Returns
    -------
    The new Figure, or `ax` if it was given.

    Examples
    --------
    >>> benchbed.plot.epochs(benchbed.load_epochs("results/first"))
    """
    return draw(charts.EPOCHS, _epoch_rows(frame), ax)


def accuracy(frame: pd.DataFrame, *, ax: Axes | None = None) -> Figure | Axes:
    """Plot test accuracy against training time.

    Parameters
    ----------
    frame : pandas.DataFrame
        Rows from `benchbed.load_epochs`.
    ax : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure.

    Returns
    -------
    The new Figure, or `ax` if it was given.

    Examples
    --------
    >>> benchbed.plot.accuracy(benchbed.load_epochs("results/first"))
    """
    return draw(charts.ACCURACY, _epoch_rows(frame), ax)


def loss(frame: pd.DataFrame, *, ax: Axes | None = None) -> Figure | Axes:
    """Plot the training loss against the step, from each case's first round.

    Parameters
    ----------
    frame : pandas.DataFrame
        Rows from `benchbed.run` or `benchbed.load`. The curves are read from the stored runs.
    ax : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure.

    Returns
    -------
    The new Figure, or `ax` if it was given.

    Examples
    --------
    >>> benchbed.plot.loss(benchbed.load("results/first"))
    """
    return draw(charts.LOSS, charts.loss_points(_stored_rows(frame)), ax)


def levers(frame: pd.DataFrame, *, ax: Axes | None = None) -> Figure | Axes:
    """Plot the speed-up of each combination of levers that was tried.

    Parameters
    ----------
    frame : pandas.DataFrame
        Rows from `benchbed.faster`.
    ax : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure.

    Returns
    -------
    The new Figure, or `ax` if it was given.

    Examples
    --------
    >>> benchbed.plot.levers(benchbed.faster(train))
    """
    if "recommended" not in frame:
        raise BenchbedError("this plot needs the rows of benchbed.faster")
    return draw_levers(_records(frame), ax)


def timeline(run: str | os.PathLike | pd.DataFrame, *, ax: Axes | None = None) -> Figure | Axes:
    """Plot where a watched run's wall clock went, and its time a step, loss and memory.

    Parameters
    ----------
    run : path or pandas.DataFrame
        The folder of a watched run, or rows of its frame.
    ax : matplotlib.axes.Axes, optional
        Draw on these axes instead of a new figure. They show only the time a step.

    Returns
    -------
    The new Figure, or `ax` if it was given.

    Examples
    --------
    >>> benchbed.plot.timeline("results/night")
    """
    rows = (
        _stored_rows(run) if isinstance(run, pd.DataFrame) else Results([run], lambda _: None).rows
    )
    if not any(row.course for row in rows):
        raise BenchbedError("this plot needs a run in which `benchbed watch` has seen steps")
    return draw_timeline(rows, ax)


def _stored_rows(frame: pd.DataFrame) -> list[Row]:
    if not frame.attrs.get("paths") or not {"run", "id"} <= set(frame.columns):
        raise BenchbedError("this plot needs the rows of one frame from run or load")
    wanted = set(zip(frame["run"], frame["id"], strict=True))
    stored = Results(frame.attrs["paths"], lambda _: None).rows
    return [row for row in stored if (row.run, row.id) in wanted]


def _records(frame: pd.DataFrame) -> list:
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _rows(frame: pd.DataFrame) -> list[Row]:
    return list(map(Row.from_columns, _records(frame)))


def _epoch_rows(frame: pd.DataFrame) -> list[Row]:
    if "epoch" not in frame:
        raise BenchbedError("this plot needs a row for each epoch: use benchbed.load_epochs(path)")
    return _rows(frame)
