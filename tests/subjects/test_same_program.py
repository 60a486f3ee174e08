"""A worker runs the program that plain Python would, and only one version of it."""

import platform
import textwrap
from pathlib import Path

import pytest
from helpers import cli, needs

import benchbed
from benchbed import BenchbedError

QUICK = {"device": "cpu", "seconds": 0.05, "rounds": 1, "stats": False}


def write(body="pass", top="", backend="numpy", result="planted_subjects.regression()"):
    Path("bench.py").write_text(
        f"{textwrap.dedent(top)}\nimport benchbed, planted_subjects\n"
        f"@benchbed.subject(backend={backend!r}, batch_size=32, seed=0)\n"
        f"def train(batch_size):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        f"    return {result}\n"
    )


def run_ok(**options):
    frame = benchbed.run("bench.py", **QUICK | options)
    assert set(frame.status) == {"ok"}, list(frame.reason)
    return frame


def test_the_collector_denormals_and_tensorflows_pool_are_left_alone(own_servers):
    write("""
        import gc, os, numpy as np
        assert gc.get_freeze_count() < 2000  # Python 3.12 keeps its immortal objects there
        assert np.float32(1e-38) / np.float32(16) > 0
        assert "TF_NUM_INTEROP_THREADS" not in os.environ
    """)
    run_ok(threads=1)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_variables_at_the_top_of_the_file_take_effect_once(start, monkeypatch):
    monkeypatch.setenv("BENCHBED_START", start)
    top = """
        import os
        os.environ["NPY_PROMOTION_NOTE"] = os.environ.get("NPY_PROMOTION_NOTE", "") + "x"
        os.environ["NUMPY_MADVISE_HUGEPAGE"] = "0"
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        import numpy, threadpoolctl
    """
    body = """
        assert os.environ["NPY_PROMOTION_NOTE"] == "x"
        assert not numpy._core.multiarray._get_madvise_hugepage()
        assert {pool["num_threads"] for pool in threadpoolctl.threadpool_info()} == {1}
        assert "OMP_NUM_THREADS" not in os.environ
    """
    write(body, top)
    assert run_ok().tuning[0]["OPENBLAS_NUM_THREADS"] == "1"


@needs("jax")
def test_variables_reach_a_framework_as_they_would_in_plain_python():
    top = """
        import os
        os.environ["JAX_ENABLE_X64"] = "1"
        import jax
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"
        os.environ["JAX_DEBUG_INFS"] = "1"  # too late, in plain Python too
    """
    body = """
        os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
        state = [jax.numpy.ones(2)]
        assert (state[0].dtype, jax.device_count()) == ("float64", 3)
        assert not jax.config.jax_debug_infs
        def step():
            state[0] += 1
            return state[0][0]
    """
    write(body, top, "jax", "benchbed.Step(step, lambda: state)")
    assert "late-variable" in run_ok().findings[0]


@needs("jax")
def test_finding_the_weights_is_not_timed():
    body = """
        import time, jax
        state, update = [jax.numpy.ones(2)], jax.jit(lambda w: (w + 1, w[0]))
        def step():
            state[0], loss = update(state[0])
            return loss
        def weights():
            time.sleep(0.02)
            return state
    """
    write(body, backend="jax", result="benchbed.Step(step, weights)")
    run_ok(out="run", seconds=0.01)
    assert benchbed.load_samples("run").seconds.min() < 0.02


def test_only_the_step_is_pinned(all_cores):
    top = """
        import concurrent.futures, itertools, multiprocessing, os, subprocess, sys
        numbers = itertools.count(1)

        def each_step():
            if next(numbers) != 12:
                return
            cores = {"step": os.sched_getaffinity(0)}
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    cores[method] = pool.apply(os.sched_getaffinity, [0])
            with concurrent.futures.ThreadPoolExecutor() as threads:
                cores["thread"] = threads.submit(os.sched_getaffinity, 0).result()
            code = "import os; print(os.sched_getaffinity(0))"
            cores["program"] = eval(subprocess.check_output([sys.executable, "-c", code]))
            cores["step again"] = os.sched_getaffinity(0)
            pinned = [name for name, allowed in cores.items() if len(allowed) == 1]
            open("pinned", "w").write(", ".join(pinned))
    """
    write(top=top, result="planted_subjects.regression(32, each_step)")
    run_ok(threads=1)
    assert Path("pinned").read_text() == "step, step again"


def test_the_other_cases_turns_do_not_show_on_a_subjects_clock():
    body = """
        import time
        began, steps = time.time(), []
        def each_step():
            time.sleep(0.01)
            steps.append(time.time())
            assert time.time() - began < 30
            if len(steps) == 20:
                gaps = sorted(b - a for a, b in zip(steps, steps[1:]))
                assert gaps[-1] < 1.5, gaps
        if Path("first").exists():
            time.sleep(1.5)  # meanwhile the first case is paused
        Path("first").touch()
    """
    write(body, "from pathlib import Path", result="planted_subjects.regression(32, each_step)")
    run_ok(seed=[0, 1], seconds=0.15)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("torch", marks=needs("torch"))])
def test_a_loss_whose_memory_is_reused_is_copied(backend):
    body = f"""
        import {backend} as library
        weight, loss = library.zeros(1), library.zeros(())
        def step():
            weight[...] += 1
            loss[...] = float("inf") if weight[0] == 20 else 1.0
            return loss
    """
    write(body, backend=backend, result="benchbed.Step(step, [weight])")
    assert benchbed.run("bench.py", **QUICK).reason[0] == "the loss is inf at step 20"


@pytest.mark.parametrize("file", ["bench.py", "helper.py"])
@pytest.mark.parametrize("edit", ["# edited", "def ("])
def test_a_file_that_is_saved_during_a_run_stops_it(file, edit):
    Path("helper.py").write_text("")
    write(f"import helper; open({file!r}, 'a').write({edit!r} + '\\n')")
    done = cli("run", "bench.py", out="run", device="cpu", seconds=0.05, rounds=2)
    assert done.returncode == 2
    assert f"{file} changed while it was being measured" in done.stderr
    assert list(benchbed.load("run").rounds) == [1]


def test_a_resume_is_refused_after_an_edit_to_a_module_that_the_function_imports():
    Path("helper.py").write_text("")
    write("import helper")
    run_ok(out="run")
    Path("helper.py").write_text("# edited")
    with pytest.raises(BenchbedError, match=r"cannot resume.*the content of helper\.py"):
        benchbed.run(out="run", resume=True, rounds=2)
    Path("helper.py").write_text("")
    assert benchbed.run(out="run", resume=True, rounds=2).rounds[0] == 2


def test_a_resume_that_fails_keeps_the_verified_rounds():
    Path("data").touch()
    write("open('data')")
    before = run_ok(out="run", rounds=2)
    Path("data").rename("moved")
    done = cli("run", "--resume", out="run", rounds=3)
    assert (done.returncode, "FileNotFoundError" in done.stdout) == (1, True)
    kept = benchbed.load("run").iloc[0]
    assert (kept.status, kept.rounds, kept.step_s) == ("ok", 2, before.step_s[0])

    Path("moved").rename("data")
    after = benchbed.run(out="run", resume=True, rounds=3).iloc[0]
    assert (after.rounds, "failed-resume" in after.findings) == (3, False)


def test_a_resume_that_shows_a_wrong_result_does_not_leave_the_case_ok():
    result = "planted_subjects.regression(rate=0 if Path('broken').exists() else 0.01)"
    write(top="from pathlib import Path", result=result)
    run_ok(out="run")
    Path("broken").touch()
    assert benchbed.run(out="run", resume=True, rounds=2).status[0] == "wrong-result"


def test_a_resume_is_refused_if_the_data_has_another_length():
    # A hidden file is not among those whose content a resume compares.
    Path(".length").write_text("4")
    batches = "[0] * int(open('.length').read())"
    write(result=f"planted_subjects.regression(batches={batches})")
    run_ok(out="run")
    Path(".length").write_text("40")
    with pytest.raises(BenchbedError, match="a pass had 4 batches, and now has 40"):
        benchbed.run(out="run", resume=True, rounds=2)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_the_allocator_is_left_alone_unless_a_steady_heap_is_asked_for():
    result = "planted_subjects.regression(each_step=lambda: numpy.ones(2**26, 'uint8'))"
    write(top="import os; os.environ['NUMPY_MADVISE_HUGEPAGE'] = '0'; import numpy", result=result)
    plain, steady = run_ok(stats=True), run_ok(stats=True, heap="steady", out="steady")
    assert (plain.heap[0], steady.heap[0], plain.id[0]) == ("default", "steady", steady.id[0])
    assert plain.page_faults_per_step[0] > 10 * (1 + steady.page_faults_per_step[0])
    timing = benchbed.compare(steady, plain).iloc[0]
    assert (timing.verdict, timing.note) == ("inconclusive", "the heaps differ")
