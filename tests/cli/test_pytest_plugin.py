import json
from pathlib import Path

import planted_subjects
import pytest
from helpers import cli, needs

import benchbed
from benchbed.data.prepared import prepare_mnist

CACHE = prepare_mnist().parent  # found before pytester moves the home folder


@needs("pytest_benchmark")
def test_the_fixture_saves_verified_cases_only(pytester):
    pytester.makepyfile(
        """
        import pytest

        @pytest.mark.parametrize("backend", ["numpy", "planted:StopsWorking"])
        def test_it(benchbed_case, backend):
            benchbed_case(backend=backend, hidden="8", batch_size=4000)
        """
    )
    options = "--benchmark-only", "--benchmark-max-time=0.01", "-p", "no:xdist"
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTEST_XDIST_WORKER", raising=False)
        patch.setenv("BENCHBED_CACHE", str(CACHE))
        pytester.runpytest_subprocess(*options, "--benchmark-autosave").assert_outcomes(
            passed=1, failed=1
        )
        again = pytester.runpytest_subprocess(*options, "--benchmark-compare", "-k", "numpy")
    again.stdout.fnmatch_lines(["*batch 4000*2 tests*"])
    [saved] = json.loads(next(pytester.path.glob(".benchmarks/*/*.json")).read_text())["benchmarks"]
    assert saved["extra_info"]["samples_per_s"] > 0
    assert saved["extra_info"]["alloc_bytes_per_step"] > 0
    file, measured = (
        next(pytester.path.glob(".benchmarks/*/*.json")),
        ["step_s", "samples_per_s", "allocs_per_step"],
    )
    assert dict(benchbed.load(file).iloc[0][measured]) == {
        key: saved["extra_info"][key] for key in measured
    }
    assert (
        json.loads(cli("show", file, format="github").stdout)[0]["value"]
        == saved["extra_info"]["samples_per_s"]
    )


@needs("pytest_benchmark")
@pytest.mark.benchmark(max_time=0.01)
def test_the_fixture_takes_a_subject(benchbed_case):
    info = benchbed_case(planted_subjects.honest, batch_size=8)
    assert (info["verification"], info["batch_size"]) == ("invariants", 8)


@needs("pytest_benchmark")
@pytest.mark.benchmark(max_time=0.01)
@pytest.mark.benchbed(subject=planted_subjects.honest)
def test_the_marker_gives_a_test_for_each_case(benchbed_case, benchmark, request):
    size = benchbed_case()["batch_size"]
    assert f"batch-{size}" in request.node.name
    assert benchmark.group == f"batch {size}, times are for 16 steps"


def test_a_file_of_an_earlier_fixture_is_read_by_its_steps_per_call():
    extra = {"steps_per_call": 40, "samples_per_s": 5.0, "technique": ""}
    Path("b.json").write_text(
        json.dumps({"benchmarks": [{"name": "t", "stats": {"median": 0.064}, "extra_info": extra}]})
    )
    assert benchbed.load("b.json").step_s[0] == pytest.approx(0.0016)
