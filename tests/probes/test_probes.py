"""Allocations, GC and memory, each against a planted amount."""

from pathlib import Path

import pytest
from helpers import BACKENDS, measure, needs

import benchbed
from benchbed.probes.cgroups import cpu_quota

MIB = 2**20
LONG = {"device": "cpu", "weights": "dense", "hidden": "8", "batch_size": 3000, "epochs": 8}


def planted_bytes_a_step():
    usual, planted = (
        r.rounds[0].usage.allocations for r in measure(backend="planted:Honest,planted:Allocates")
    )
    return (planted.bytes - usual.bytes) / planted.steps


@pytest.mark.parametrize("backend", BACKENDS)
def test_four_mib_a_step_are_counted_within_five_percent(backend, monkeypatch):
    monkeypatch.setenv("PLANTED_BACKEND", backend)
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")  # the default follows the CPU
    assert planted_bytes_a_step() == pytest.approx(4 * MIB, rel=0.05)


@needs("tensorflow")
def test_the_pool_that_tensorflow_keeps_with_onednn_hides_nothing(monkeypatch, capsys):
    monkeypatch.setenv("PLANTED_BACKEND", "tensorflow")
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "1")
    assert planted_bytes_a_step() == pytest.approx(4 * MIB, rel=0.05)
    benchbed.run(backend="planted:LeaksInCycles", **LONG)
    assert "a reference cycle" in capsys.readouterr().out


def test_garbage_cycles_show_as_gc_time(tiny):
    frame = benchbed.run(**tiny | {"backend": "numpy,planted:MakesGarbage", "seconds": 0.2})
    assert frame.gc_share[0] < 0.02 < 0.1 < frame.gc_share[1]
    assert frame.gc_gen0[1] > 10


def test_the_default_heap_faults_where_the_steady_one_does_not():
    options = {"heap": "steady,default", "hidden": "8", "batch_size": 100, "weights": "dense"}
    frame = benchbed.run(backend="planted:AllocatesMuch", device="cpu", rounds=1, **options)
    assert frame.page_faults_per_step[1] > 10 * frame.page_faults_per_step[0] + 10


def test_the_steady_heap_keeps_large_buffers_from_other_threads():
    options = {"hidden": "6000", "weights": "sparse", "density": 0.001, "seconds": 0.3}
    [record] = measure(backend="planted:AllocatesInAThread", **options)
    [measured] = record.rounds
    pages_in_the_buffer = 80 * MIB / 4096
    assert measured.churn.page_faults / sum(measured.block_steps) < pages_in_the_buffer / 10


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("Leaks", "A collection does not free it"),
        ("LeaksInCycles", "a reference cycle"),
        ("LeaksIntoFreeHeap", "A collection does not free it"),
        ("LeaksOutsideTheHeap", "A collection does not free it"),
    ],
)
def test_a_leak_is_named_with_its_rate(fault, words, capsys):
    frame = benchbed.run(backend=f"planted:{fault}", **LONG)
    assert "memory-growth" in frame.findings[0]
    assert frame.growth_bytes_per_step[0] == pytest.approx(MIB, rel=0.1)
    assert frame.steps_until_full[0] > 0
    assert words in capsys.readouterr().out


def test_an_rss_that_climbs_back_through_free_heap_is_no_leak():
    frame = benchbed.run(backend="planted:WandersThroughFreeHeap", out="run", **LONG)
    rss = benchbed.load_epochs("run").rss_bytes
    assert rss.diff().min() > 8 * MIB
    assert frame.growth_bytes_per_step[0] == 0


@pytest.mark.parametrize(
    ("fault", "leaks"), [("WidensTheHeapInJumps", False), ("LeaksInJumps", True)]
)
def test_a_jump_of_the_rss_in_each_quarter_is_a_leak_unless_it_is_free_heap(fault, leaks):
    frame = benchbed.run(backend=f"planted:{fault}", out="run", **LONG | {"epochs": 24})
    rss = benchbed.load_epochs("run").rss_bytes
    assert rss[[3, 9, 15, 21]].diff().min() > 64 * MIB
    assert (frame.growth_bytes_per_step[0] > 0) == leaks


def test_a_leak_under_a_cap_runs_out_of_memory_with_its_growth_reported():
    frame = benchbed.run(backend="planted:Leaks", memory_limit="500MiB", **LONG | {"epochs": 100})
    assert frame.status[0] == "out-of-memory"
    assert "after epoch" in frame.reason[0]
    assert frame.growth_bytes_per_step[0] == pytest.approx(MIB, rel=0.1)


def test_a_slowdown_is_named(tiny):
    options = {"backend": "planted:SlowsDown", "seconds": None, "epochs": 12, "stats": False}
    frame = benchbed.run(**tiny | options)
    assert "slowdown" in frame.findings[0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_honest_long_run_raises_no_finding(backend):
    frame = benchbed.run(backend=backend, device="cpu", workload="soak", epochs=9)
    assert frame.status[0] == "ok"
    assert frame.growth_bytes_per_step[0] == 0
    # These are up to the machine. TensorFlow leaves oneDNN off on some CPUs that have AVX-512.
    assert set(frame.findings[0]) <= {"noisy", "slowdown", "handicapped"}


def test_without_statistics_the_figures_are_null(tiny):
    frame = benchbed.run(**tiny, stats=False)
    assert frame.samples_per_s[0] > 0
    assert frame[["allocs", "gc_s", "peak_rss_bytes", "peak_device_bytes"]].isna().all(axis=None)


def test_without_memray_allocations_are_null_with_the_reason(
    tiny, tmp_path, monkeypatch, own_servers
):
    (tmp_path / "memray.py").write_text("raise ImportError('no build for this platform')")
    monkeypatch.syspath_prepend(tmp_path)
    frame = benchbed.run(**tiny)
    assert frame.status[0] == "ok"
    assert frame.allocs.isna()[0]
    assert "no build for this platform" in frame.unmeasured[0]["allocs"]


@pytest.mark.parametrize(("limit", "cores"), [("150000 100000", 1.5), ("max 100000", None)])
def test_the_cgroup_quota_is_read(limit, cores, tmp_path):
    (tmp_path / "cpu.max").write_text(limit)
    assert cpu_quota(tmp_path) == cores


HELPER = """
import os, sys, time, numpy as np, benchbed

shared = np.ones(100 * 2**17)
ready, done = os.pipe()
if not os.fork():
    own = np.ones(int(sys.argv[1]) * 2**17)
    os.write(done, b".")
    time.sleep(600)
os.read(ready, 1)
while True:
    benchbed.mark(1.0, samples=1)
"""


def test_the_peak_holds_a_child_process_and_counts_shared_pages_once():
    Path("train.py").write_text(HELPER)
    script = benchbed.script("python train.py {mebibytes}", mebibytes=[0, 200])
    without, held = benchbed.run(script, device="cpu", rounds=1, seconds=0.01).peak_rss_bytes
    assert held - without == pytest.approx(200 * MIB, rel=0.1)
    Path("alone.py").write_text(HELPER.replace("if not os.fork():", "os.write(done, b'.')\nif 0:"))
    alone = benchbed.run(benchbed.script("python alone.py"), device="cpu", rounds=1, seconds=0.01)
    assert without - alone.peak_rss_bytes[0] < 30 * MIB
