"""Intervals, findings, formats and plots, on records with known answers."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import msgspec
import numpy as np
import pytest
from helpers import MACHINE, ROOT, made_up, needs, results_of, store
from hypothesis import given
from hypothesis import strategies as st

import benchbed
from benchbed.analysis.summary import summarize
from benchbed.spec.record import Churn, Recompile
from benchbed.spec.text import format_count
from benchbed.stats.intervals import geometric_interval
from benchbed.stats.trends import growth_per_step
from benchbed.views.formats import FORMATS

HOSTILE = "=1+1 <script>alert(1)</script> $x^$ [red]|\x1b[2J"
PLOTS = ["throughput", "gpu_speedup", "sparse_crossover", "allocations", "gc", "memory"]
PLOTS += ["speedup", "latency", "peak_share", "payback", "time_to_target"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def around(seconds):
    return [seconds, seconds * 1.01, seconds * 0.99]


def shown(style, records):
    return FORMATS[style](results_of(store("run", records)))


def texts(figure):
    figure.savefig(io.BytesIO())
    return "\n".join(text.get_text() for text in figure.findobj(plt.Text))


def test_the_interval_covers_the_truth_95_times_in_100():
    rounds = np.exp(np.random.default_rng(0).normal(0, 0.1, (2000, 3)))
    covered = [low < 1 < high for _, low, high in map(geometric_interval, rounds)]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.015)


@given(st.lists(st.floats(1, 1e6), min_size=2, max_size=9), st.floats(0.01, 100))
def test_the_interval_scales_with_its_values(values, factor):
    scaled = geometric_interval([value * factor for value in values])
    assert scaled == pytest.approx([end * factor for end in geometric_interval(values)], rel=1e-6)


@given(st.integers(4, 200), st.integers(0, 199))
def test_one_jump_in_memory_is_no_growth_and_a_slope_is(blocks, jump):
    assert growth_per_step([10] * blocks, [2**30 * (i >= jump) for i in range(blocks)]) == 0
    assert growth_per_step([10] * blocks, [10 * 2**20 * i for i in range(blocks)]) == 2**20


def test_one_round_gives_no_interval_and_no_verdict():
    records = [made_up([0.001]), made_up([0.009], backend="torch")]
    assert "One round gives no interval, so a ranking may be luck" in shown("table", records)
    assert benchbed.load("run").samples_per_s_low.isna().all()


@pytest.mark.parametrize(
    ("records", "codes"),
    [
        ([made_up(), made_up(around(0.003), batch_size=512)], [[], []]),
        ([made_up(churn=Churn(gc_s=0.01))], [["gc-heavy"]]),
        ([made_up(churn=Churn(page_faults=300_000, system_s=0.01))], [["heap-churn"]]),
        ([made_up(churn=Churn(page_faults=30_000, system_s=0.01))], [[]]),  # each page once
        ([made_up([0.001, 0.002, 0.0015])], [["noisy"]]),
        ([made_up(), made_up(around(0.009), batch_size=512)], [[], ["throughput-drop"]]),
        ([made_up(device="gpu"), made_up(device="gpu", batch_size=512)], [["launch-bound"], []]),
        ([made_up(), made_up(device="gpu")], [[], []]),
    ],
)
def test_findings(records, codes):
    assert list(benchbed.load(store("run", records)).findings) == codes


@pytest.mark.parametrize(
    ("length", "blocks", "cause", "is_finding"),
    [
        *((4, 1, "shape", False), (4, 9, "shape", True), (4, 1, "keras", True)),
        *((1, 1, "shape", True), (1, 1, "first", False), (4, 9, "first", True)),
    ],
)
def test_compiling_once_for_a_short_batch_is_no_finding(length, blocks, cause, is_finding):
    record = made_up([0.001], subject="train")
    (timed,) = record.rounds
    for name in ("steps", "samples", "seconds", "rss_bytes", "device_bytes"):
        setattr(timed, f"block_{name}", getattr(timed, f"block_{name}") * length)
    timed.first_step, timed.recompile_s, timed.compiling_blocks = 14, 0.0075 * length, blocks
    timed.recompiles = [Recompile("step", None, cause)]
    results = results_of(store("run", [record]))
    assert ("recompiles" in results.rows[0].findings) == is_finding
    assert ("Compiling took 25%" in " ".join(summarize(results).notes)) != is_finding


def test_a_backend_is_fastest_only_where_the_intervals_say_so():
    assert "at batch 100, 2.00 times as fast as numpy" in shown(
        "table", [made_up(), made_up(around(0.0005), backend="torch")]
    )
    assert "torch and numpy are tied" in shown(
        "table", [made_up(), made_up(around(0.00099), backend="torch")]
    )


@pytest.mark.parametrize("stall, is_ahead", [(10, False), (3.5, True)])
def test_a_backend_that_leads_only_between_its_stalls_is_not_called_fastest(stall, is_ahead):
    steady, stalling = made_up(), made_up(around(0.0008), backend="torch")
    for record in (steady, stalling):
        for group, one in zip("abc", record.rounds, strict=True):
            one.group = group
    assert "times as fast as numpy" in shown("table", [steady, stalling])
    stalling.rounds[0].block_seconds[0] *= stall
    results = results_of(store("stall", [steady, stalling]))
    speeds = {row.backend: row.samples_per_s for row in results.rows}
    assert (speeds["torch"] > speeds["numpy"]) == is_ahead
    leader, other = ("torch", "numpy") if is_ahead else ("numpy", "torch")
    speed = format_count(max(speeds.values()))
    [answer] = summarize(results).answers[0].lines
    assert answer.startswith(f"This run cannot tell whether {leader} is faster than {other} (")
    assert f"{leader} reaches {speed} samples/s" in answer


def test_unlike_machines_and_precisions_are_warned_of_and_never_pooled():
    other = msgspec.structs.replace(MACHINE, cpu="Other CPU")
    store("a", [made_up()])
    store("b", [made_up(around(0.002), machine=other), made_up(machine=other, precision="float64")])
    with pytest.warns() as caught:
        assert len(benchbed.load("a", "b")) == 3
    assert "different machines" in str(caught[0].message)
    assert "mix precisions" in str(caught[1].message)


def test_the_time_format():
    line = "batch size 100: 0.030 seconds (300 allocations: 30.000 MiB, 0.00% gc time)"
    assert line in shown("time", [made_up()]).splitlines()


def test_names_stay_text():
    records = [made_up(backend=HOSTILE), made_up(backend="_hidden")]
    assert next(csv.DictReader(io.StringIO(shown("csv", records))))["backend"].startswith("'=1+1")
    assert "<script>alert(1)</script> $x^$ [red]" in shown("table", records)
    assert "\x1b" not in shown("table", records) + shown("time", records)
    assert r"&lt;script&gt;alert(1)&lt;/script&gt; \$x^\$ \[red\]\|" in shown("markdown", records)
    drawn = texts(benchbed.plot.throughput(benchbed.load("run")))
    assert r"\$x^\$" in drawn
    assert "_hidden" in drawn


def test_the_github_export_has_only_verified_cases():
    [entry] = json.loads(shown("github", [made_up(), made_up(status="crashed", seed=1)]))
    assert (entry["name"], entry["unit"]) == ("numpy cpu dense batch 100", "samples/s")
    assert entry["value"] == pytest.approx(100_000, rel=1e-3)


@needs("pytest_benchmark")
def test_pytest_benchmark_reads_our_export():
    Path("ours.json").write_text(shown("pytest-benchmark", [made_up(), made_up(backend="jax")]))
    command = [sys.executable, "-m", "pytest_benchmark", "compare", "ours.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "jax cpu dense batch 100" in done.stdout


@pytest.mark.parametrize("name", PLOTS)
@pytest.mark.parametrize("statuses", [["ok"], ["crashed"], ["ok", "stalled"], []])
def test_every_plot_copes_with_few_failed_or_no_cases(name, statuses):
    run = store("run", [made_up(status=s, batch_size=10 + i) for i, s in enumerate(statuses)])
    plot, ax = getattr(benchbed.plot, name), plt.subplots()[1]
    drawn = texts(plot(benchbed.load(run)))
    assert plot(benchbed.load(run), ax=ax) is ax
    if name not in ("gpu_speedup", "sparse_crossover"):
        assert ("failed" in drawn) == bool(set(statuses) - {"ok"})


def test_the_epoch_plots():
    run = ROOT / "tests/fixtures/format-1"
    assert "time an epoch" in texts(benchbed.plot.epochs(benchbed.load_epochs(run)))
    assert "test accuracy" in texts(benchbed.plot.accuracy(benchbed.load_epochs(run)))
    with pytest.raises(benchbed.BenchbedError, match="load_epochs"):
        benchbed.plot.epochs(benchbed.load(run))


def test_break_even_and_crossover_are_marked():
    sizes = [made_up(around(1e-5 * size), batch_size=size) for size in (100, 400)]
    sizes += [made_up(around(2e-3), batch_size=size, device="gpu") for size in (100, 400)]
    assert "break-even at batch 200" in texts(
        benchbed.plot.gpu_speedup(benchbed.load(store("a", sizes)))
    )
    sparse = [made_up(around(d / 50), weights="sparse", density=d) for d in (0.01, 0.02, 0.1)]
    frame = benchbed.load(store("b", [made_up(), *sparse]))
    assert "crossover at density 0.05" in texts(benchbed.plot.sparse_crossover(frame))
    assert "none in range" in texts(benchbed.plot.sparse_crossover(frame[frame.density != 0.1]))


def test_no_crossover_is_claimed_within_noise():
    masked = [
        made_up(around(seconds), weights="masked", density=density)
        for density, seconds in ((0.01, 0.000995), (0.1, 0.001005))
    ]
    frame = benchbed.load(store("run", [made_up(), *masked]))
    assert "none in range (always within noise)" in texts(benchbed.plot.sparse_crossover(frame))


def test_cases_of_one_batch_size_stand_side_by_side():
    def places(run, sizes):
        records = [made_up(backend=b, batch_size=s) for b in ("jax", "torch", "x") for s in sizes]
        [ax] = benchbed.plot.throughput(benchbed.load(store(run, records))).axes
        assert list(ax.get_xticks()) == sizes
        assert ("the same for every point" in ax.get_xlabel()) == (len(sizes) == 1)
        bars = [bar.get_segments()[0][0][0] for bar in ax.collections]
        assert bars == [line.get_xdata()[0] for line in ax.lines]
        return bars, ax.get_xlim()

    (first, second, third), (left, right) = places("one", [100])
    assert left < first < second == 100 < third < right
    assert places("two", [100, 200])[0] == [100, 100, 100]


def test_varying_axes_are_never_averaged_and_a_backend_keeps_its_colour():
    records = [
        made_up(backend=b, mode=m, device=d)
        for b in ("jax", "torch")
        for m in ("eager", "tuned")
        for d in ("cpu", "gpu")
    ]
    frame = benchbed.load(store("run", records))
    figure = benchbed.plot.throughput(frame)
    looks = [{(line.get_color(), line.get_linestyle()) for line in ax.lines} for ax in figure.axes]
    assert list(map(len, looks)) == [4, 4]
    alone = benchbed.plot.memory(frame[frame.backend == "torch"])
    assert alone.axes[0].lines[0].get_color() == figure.axes[0].lines[-1].get_color()
