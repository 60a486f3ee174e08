"""Stored runs, and other tools' files."""

import json
from pathlib import Path

import pytest
from helpers import made_up, store
from hypothesis import given
from hypothesis import strategies as st

import benchbed
from benchbed import BenchbedError
from benchbed.analysis.row import Row
from benchbed.store.julia import read_julia
from benchbed.views.formats import _time_line

LOG = """\
# Knet:

CPU:

batch size 64: 40.5 seconds (5.20 M allocations: 30.000 GiB, 4.00% gc time)
batch size128: 25.0 seconds (1.50 k allocations: 16.000 GiB, 51.00% gc time)

GPU:

batch size 64 41.0 seconds (3.30 M allocations: 30.100 GiB, 4.10% gc time)
batch size 128: 2.0 seconds (1.50 k allocations: 16.000 MiB)

# Other:

GPU:

batch size 64: 37 seconds
"""


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:50],
        lambda text: "",
        lambda text: text.replace('"block_steps":[10,10,10]', '"block_steps":[]'),
        lambda text: text.replace('"format":2', '"format":3'),
    ],
)
def test_a_damaged_record_is_reported_and_the_others_load(damage):
    records = [made_up(seed=seed) for seed in range(3)]
    path = store("run", records) / f"cases/{records[1].id}.json"
    path.write_text(damage(path.read_text()))
    with pytest.warns() as caught:
        assert list(benchbed.load("run").seed) == [0, 2]
    assert path.name in str(caught[0].message)


def test_a_newer_format_says_so_and_a_damaged_manifest_loses_no_case():
    manifest = store("run", [made_up()]) / "run.json"
    manifest.write_text('{"format": 3}')
    with pytest.raises(BenchbedError, match=r"format 3.*upgrade"):
        benchbed.load("run")
    manifest.write_text("{")
    with pytest.warns(match="damaged"):
        assert len(benchbed.load("run")) == 1


@pytest.mark.parametrize(
    "content",
    [
        LOG.encode(),
        LOG.replace("\n", "\r\n").encode("utf-8-sig"),
        LOG.encode("utf-16"),
        LOG.replace("\n", "\x1b[0m\n\x1b[1;32m").encode(),
        ("My timings from last week, see below\n```\n" + LOG + "```").encode(),
        LOG.replace("\n", "\n> ").encode(),
        LOG.replace(" seconds", "\xa0SECONDS").replace("40.5", "40,5").encode(),
    ],
)
def test_a_julia_log_with_headings(content):
    Path("log.txt").write_bytes(content)
    frame = benchbed.load("log.txt")
    assert list(frame.backend) == ["Knet"] * 4 + ["Other"]
    assert list(frame.device) == ["cpu", "cpu", "gpu", "gpu", "gpu"]
    assert list(frame.batch_size) == [64, 128, 64, 128, 64]
    assert list(frame.train_s) == [40.5, 25, 41, 2, 37]
    assert list(frame.findings) == [[], ["gc-heavy"], ["gpu-idle"], [], []]
    assert (frame.allocs[0], frame.alloc_bytes[0], frame.gc_s[0]) == (5.2e6, 30 * 2**30, 1.62)
    assert set(zip(frame.status, frame.verified, strict=True)) == {("imported", False)}
    assert frame.samples_per_s.isna().all()
    assert benchbed.load("log.txt", samples=100).samples_per_s[1] == 4


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("0.000000 seconds", {"train_s": 0}),
        ("0.5 seconds (1 allocation: 96 bytes)", {"allocs": 1, "alloc_bytes": 96}),
        ("1.0 seconds (2.00 k allocations: 2.000 MB, 9.00% gc time)", {"alloc_bytes": 2**21}),
        (
            "2.0 seconds (3 allocations: 1.0 TiB, 2 lock conflicts, 110.00% compilation time)",
            {"compile_s": 2.2},
        ),
        (
            "2.0 seconds (50.00% compilation time: 9% of which was recompilation)",
            {"compile_s": 1},
        ),
        (
            "1.0 seconds (4 CPU allocations: 1.0 KiB) "
            "(1.20 k GPU allocations: 2.0 MiB, 0.6% memmgmt time)",
            {"allocs": 4, "device_allocs": 1200, "device_alloc_bytes": 2**21},
        ),
    ],
)
def test_the_forms_of_a_time_line(line, expected):
    Path("log.txt").write_text(line)
    [row] = read_julia(Path("log.txt"), pytest.fail)
    assert {key: row[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "line",
    [
        "1.5 seconds (3 allocations: 4 furlongs)",
        "1.5 seconds (3 alloc",
        "1,234 seconds",
        "12 ms",
        "1 234.5 seconds",
        "-2 seconds",
    ],
)
def test_a_line_that_looks_like_a_timing_is_reported(line):
    Path("log.txt").write_text(f"1.0 seconds\n{line}")
    with pytest.warns(match="line 2: looks like a timing"):
        assert len(benchbed.load("log.txt")) == 1


@given(st.floats(0.1, 1e5), st.integers(1, 10**12), st.integers(1, 10**14), st.floats(0, 1))
def test_our_time_lines_read_back(tmp_path_factory, seconds, allocs, size, share):
    row = {
        "batch_size": 512,
        "train_s": seconds,
        "allocs": allocs,
        "alloc_bytes": size,
        "gc_share": share,
    }
    path = tmp_path_factory.mktemp("log") / "log.txt"
    path.write_text(_time_line(Row.from_columns(row)))
    [read] = read_julia(path, pytest.fail)
    assert {key: read[key] for key in row} == pytest.approx(row, rel=0.006, abs=1e-4)


def test_pytest_benchmark_files_old_and_new():
    new = {
        "name": "t",
        "fullname": "a.py::t",
        "params": {"batch_size": 8},
        "stats": {"median": 0.5, "ops": float("inf")},
    }
    old = {"name": "u", "stats": {"mean": 0.25}}
    Path("b.json").write_text(json.dumps({"benchmarks": [new, old], "commit_info": {"id": "abc"}}))
    frame = benchbed.load("b.json")
    assert list(zip(frame.name, frame.step_s, frame.commit, strict=True)) == [
        ("a.py::t", 0.5, "abc"),
        ("u", 0.25, "abc"),
    ]
    assert frame.batch_size[0] == 8
    Path("b.json").write_text('{"values": []}')
    with pytest.raises(BenchbedError, match="not a pytest-benchmark file"):
        benchbed.load("b.json")


def julia_rows(text, *columns):
    Path("log.txt").write_text(text)
    return [tuple(map(row.get, columns)) for row in read_julia(Path("log.txt"), pytest.fail)]


def test_only_a_real_heading_labels_rows():
    text = """# Lux
    1.0 seconds
    ┌ Info: Loss:
    #Warm
    # second try
    julia> using CUDA
    julia> net = gpu(net);
    2.0 seconds
    ## And now with Knet, on the CPU this time
    3.0 seconds
    Afterwards I moved everything to the GPU and got this
    4.0 seconds"""
    rows = julia_rows(text, "backend", "device")
    assert rows == [("Lux", None), ("Lux", None), ("Knet", "cpu"), ("Knet", None)]


TRIAL = """BenchmarkTools.Trial: 9 samples with 1 evaluation.
 Range (min … max):  1.0 ms …   9.0 ms  ┊ GC (min … max): 0.00% … 60.00%
 Time  (median):     1.5 ms             ┊ GC (median):    2.00%
 Time  (mean ± σ):   2.5 ms ± 400.0 μs  ┊ GC (mean ± σ):  3.00% ±  8.00%
  1 ms   Histogram: frequency by time   9 ms <
 Memory estimate: 2.00 KiB, allocs estimate: 3."""  # noqa: RUF001
OLD_TRIAL = """BenchmarkTools.Trial:
  memory estimate:  2.00 KiB
  allocs estimate:  3
  minimum time:     1.0 ms (0.00% GC)
  median time:      1.5 ms (2.00% GC)"""
ON_BOTH = "2.0 seconds (9 CPU allocations: 2 KiB, 4% gc time) (5 GPU allocations: 1 GiB, {})"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# 2.0 seconds (1 allocation: 2 KiB)", (2, 2048, None, None)),
        ("2.0 seconds (1 allocation: 2 KiB)  # second try", (2, 2048, None, None)),
        ("julia> @btime f($x);\n  1.5 µs (3 allocations: 2.00 KiB)", (1.5e-6, 2048, None, None)),
        (TRIAL, (0.0015, 2048, 0.02, None)),
        (OLD_TRIAL, (0.0015, 2048, 0.02, None)),
        ("elapsed time: 2.0 seconds (2048 bytes allocated, 4.00% gc time)", (2, 2048, 0.04, None)),
        (ON_BOTH.format("11% gc time of which 3% spent allocating"), (2, 2048, 0.04, 0.11)),
        (ON_BOTH.format("11% memmgmt time"), (2, 2048, 0.04, 0.11)),
        ("2.0 seconds (9 CPU allocations: 2 KiB), 11.0% GPU memmgmt time", (2, 2048, None, 0.11)),
        ("2.0 seconds (9 CPU allocations: 2 KiB) (11% GPU memmgmt time)", (2, 2048, None, 0.11)),
    ],
)
def test_the_other_forms_of_a_julia_timing(text, expected):
    [row] = julia_rows(text, "train_s", "alloc_bytes", "gc_share", "device_gc_share")
    assert row == pytest.approx(expected)


def test_compare_takes_the_warm_one_of_a_repeated_timing():
    for name, seconds in (("before", 3), ("after", 9)):
        cold = "30.0 seconds (9 allocations: 4 GiB, 90.00% compilation time)"
        Path(name).write_text(
            f"julia> @time fit!(m)\n{cold}\njulia> @time fit!(m)\n{seconds} seconds"
        )
    row = benchbed.compare("before", "after").iloc[0]
    assert (row.case, row.verdict, row.change) == ("fit!(m)", "slower", pytest.approx(2))


def test_the_commit_unknown_is_no_commit():
    benchmarks = [{"name": "t", "stats": {"median": 1}}]
    Path("b.json").write_text(
        json.dumps({"benchmarks": benchmarks, "commit_info": {"id": "unknown"}})
    )
    assert benchbed.load("b.json").commit.isna()[0]
