"""On a real GPU: python -m pytest -m gpu"""

import pytest
from helpers import ROOT, cli, measure, needs

import benchbed
from benchbed.testing import check_backend

pytestmark = pytest.mark.gpu
on_each = pytest.mark.parametrize(
    "backend", [pytest.param(n, marks=needs(n)) for n in ("torch", "jax")]
)


@on_each
def test_conformance(backend):
    statuses = check_backend(backend, device="gpu")
    assert list(statuses.values()).count("unsupported") <= 1


@on_each
def test_the_default_model_runs_with_device_statistics(backend):
    frame = benchbed.run(backend=backend, device="gpu", batch_size=100, seconds=2, rounds=1)
    assert list(frame.status) == ["ok", "ok"]
    assert (frame.peak_device_bytes > 60_000 * 784 * 4).all()
    assert frame.peak_device_bytes.le(frame.reserved_device_bytes).all()
    assert (frame.reserved_device_bytes < 4 * 2**30).all()  # nothing is preallocated
    assert (frame[["gpu_utilization", "device_allocs"]] > 0).all(axis=None)


@on_each
def test_a_cpu_run_passed_off_as_a_gpu_run_is_refused(backend, monkeypatch):
    monkeypatch.setenv("PLANTED_BACKEND", backend)
    assert measure(backend="planted:WrongDevice", device="gpu")[0].status == "wrong-device"


@on_each
def test_real_tf32_under_float32_is_refused(backend, monkeypatch):
    monkeypatch.setenv("PLANTED_BACKEND", backend)
    [record] = measure(backend="planted:AlwaysTf32", device="gpu", hidden="256", batch_size=256)
    assert record.status == "wrong-result"


@on_each
def test_a_leak_under_a_cap_runs_out_of_memory_with_its_growth(backend, monkeypatch):
    monkeypatch.setenv("PLANTED_BACKEND", backend)
    options = {"workload": "soak", "epochs": 50, "memory_limit": "1GiB"}
    frame = benchbed.run(backend="planted:Leaks", device="gpu", **options)
    assert frame.status[0] == "out-of-memory"
    assert frame.growth_bytes_per_step[0] == pytest.approx(2**20, rel=0.1)


@on_each
def test_shuffle_parity(backend):
    frame = benchbed.verify(ROOT / "benchmarks/shuffle-parity.toml", backend=backend, device="gpu")
    assert list(frame.status) == ["ok"] * 4
    assert frame.accuracy.min() > 0.85


@on_each
def test_profile_lists_real_kernels(backend):
    frame = benchbed.profile(backend=backend, device="gpu", hidden="24x12", batch_size=48)
    assert (frame.kind == "kernel").sum() >= 5
    assert frame.attrs["kernels_per_step"] >= 5
    assert 0 < frame.attrs["gpu_busy_share"] <= 1


@needs("torch")
def test_doctor_says_why_a_gpu_goes_unused(tmp_path):
    tables = (
        '[backends.torch]\n[backends.blind]\nadapter = "torch"\nenv = { CUDA_VISIBLE_DEVICES = "" }'
    )
    (tmp_path / "sweep.toml").write_text(tables)
    output = cli("doctor", "sweep.toml").stdout
    assert output.count("computes there") == 3
    assert output.count("the GPU goes unused") == 1
