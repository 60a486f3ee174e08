"""The answers that come first, and the notes after them."""

import io
import math
import random
import re
import shutil
import warnings

import pytest
from helpers import ROOT, cli, made_up, results_of, store, stored_search

import benchbed
from benchbed.analysis.answers import Section
from benchbed.analysis.results import Results
from benchbed.analysis.summary import Summary, summarize
from benchbed.spec.protocol import HOOKS_PHASE
from benchbed.spec.record import Allocations, Churn, Epoch, TimeSplit
from benchbed.spec.text import format_bytes, format_count, format_interval, format_ratio
from benchbed.stats.speedups import mean_speedup, pooled_noise
from benchbed.store.folder import RunFolder
from benchbed.views.tables import text_summary

REFERENCE = ROOT / "results/reference"


def summary_of(records, **manifest):
    return summarize(results_of(store("run", records, **manifest)))


def answers_of(records, **manifest):
    return {title: " ".join(lines) for title, lines in summary_of(records, **manifest).answers}


def timed(seconds, noise=(1, 1.01, 0.99), **axes):
    """A record whose rounds were timed in turns with those of every other record."""
    record = made_up([seconds * factor for factor in noise], **axes)
    for number, one in enumerate(record.rounds):
        one.group = f"round {number}"
    return record


def sparse(seconds, density, **axes):
    return timed(seconds, weights="sparse", density=density, **axes)


@pytest.mark.parametrize("path", [REFERENCE, *sorted(REFERENCE.iterdir())], ids=lambda p: p.name)
def test_every_reference_run_has_a_short_summary_and_stays_under_the_peak(path):
    results = Results([path], print)
    summary = summarize(results)
    assert all(1 <= len(lines) <= 9 for _, lines in summary.answers)
    assert 1 <= len(summary.notes) <= 14
    assert all((row.peak_share or 0) <= 1 for row in results.rows)


def test_problems_come_worst_first_and_are_merged():
    statuses = ["wrong-result", "crashed", "stalled", "diverged", "out-of-memory", "wrong-device"]
    records = [made_up(status=s, seed=i) for i, s in enumerate(statuses * 3)]
    records += [made_up([0.001, 0.002], churn=Churn(gc_s=0.02), batch_size=b) for b in (1, 2, 3)]
    lines = summary_of(records).notes
    kinds = [line.partition(":")[0] for line in lines]
    assert kinds.index("wrong-result") < kinds.index("crashed") < kinds.index("gc-heavy")
    assert "2 other cases have this too: see the table." in lines[kinds.index("gc-heavy")]


def test_it_says_what_was_trained_and_what_tuned_is():
    first, second, *_ = summary_of([made_up(backend="torch")]).notes
    assert "MLP (hidden 300x100) training on MNIST" in first
    assert "--mode eager,tuned" in second


def test_with_a_target_the_best_batch_size_is_the_soonest_to_it():
    small, large = made_up([0.001]), made_up([0.002], batch_size=2048)
    for record, accuracy in ((small, 0.98), (large, 0.9)):
        record.rounds[0].epochs = [Epoch(seconds=0.03, loss=1, accuracy=accuracy)]
    assert answers_of([small, large])["Best batch size"].startswith(
        "100 (in 30 ms, and 2048 never did) These reach the target accuracy soonest"
    )
    assert "to target" in cli("show", "run").stdout


@pytest.mark.parametrize(
    "step_times, interval",
    [([0.001, 0.00101, 0.00102], "±2.5%"), ([0.001, 0.0012, 0.0014], "55,400 to 128,000")],
)
def test_a_speed_has_the_same_interval_in_the_summary_and_the_table(step_times, interval):
    answers, *_, table = cli("show", store("run", [made_up(step_times)])).stdout.split("\n\n")
    assert f"samples/s ({interval})" in answers
    assert f" {interval} " in table


def test_figures_have_three_significant_digits():
    counts = [0.012345, 0.5, 12.34, 99.96, 94_312, 999_600]
    assert [*map(format_count, counts)] == ["0.0123", "0.5", "12.3", "100", "94,300", "1,000,000"]
    assert [*map(format_ratio, [1, 0.45, 0.004567, 99.96])] == ["1.00", "0.450", "0.00457", "100"]
    assert [*map(format_bytes, [2**20 * 1.234, 2**20 * 312.5])] == ["1.23 MiB", "312 MiB"]
    assert format_interval(0.02, 1.4, format_ratio) == "0.0200 to 1.40"


def test_a_slow_step_does_not_read_as_no_samples_a_second():
    output = cli("show", store("run", [made_up([40, 40.1, 39.9], batch_size=1)])).stdout
    assert "0.025 samples/s" in output


def test_the_default_sweep_answers_its_four_questions_before_anything_else():
    output = cli("show", REFERENCE / "default-cpu").stdout
    block, notes, table, *_ = output.split("\n\n")
    titled = [re.match(r"(\S.*?) {3,}", line) for line in block.splitlines()]
    titles = [found for found in titled if found]
    assert sorted(found[1] for found in titles[:2]) == ["Fastest, dense", "Fastest, sparse"]
    expected = ["Best batch size", "Sparse weights", "Allocations", "Checks"]
    assert [found[1] for found in titles[2:]] == expected
    assert len({found.end() for found in titles}) == 1
    assert "All 32 cases matched a float64 reference." in block
    assert "Linux" in notes and "Linux" not in block
    assert {"allocated/step", "GC"} <= set(table.splitlines()[0].split())


def test_backends_that_tie_at_their_best_are_ranked_over_all_batch_sizes():
    records = []
    for size, lead in ((100, 1.4), (200, 1.4), (400, 1.4), (800, 1.001)):
        seconds = 0.001 * math.sqrt(size / 100)
        records.append(timed(seconds, backend="numpy", batch_size=size))
        records.append(timed(seconds / lead, (0.99, 1, 1.01), backend="torch", batch_size=size))
    summary = summary_of(records)
    at_best, over_all = summary.answers[0].lines
    assert at_best.startswith(
        "torch and numpy are tied at their best (1.00×, ±2.9%). torch reaches 283,000"
    )
    assert over_all.startswith("Over all batch sizes, torch is 1.29 times as fast as numpy (±")
    assert not any("--budget" in note for note in summary.notes), "a tie is settled"


def test_only_batch_sizes_that_every_backend_has_are_pooled():
    records = [timed(0.001, batch_size=size) for size in (1, 2, 4)]
    records += [timed(0.002, backend="torch", batch_size=size) for size in (1, 2)]
    fastest = answers_of(records)["Fastest"]
    assert "Over batch sizes 1 and 2, numpy is 2.00 times as fast as torch" in fastest


@pytest.mark.parametrize("shared_noise", [0, 0.05, 0.2])
@pytest.mark.parametrize("same_groups", [True, False])
def test_the_interval_over_batch_sizes_covers_the_truth(shared_noise, same_groups):
    """Shared noise slows one backend at every batch size of a group, as a busy neighbour may."""
    generator, covered = random.Random(0), 0
    for _ in range(200):
        pairs, disturbance = [], {}
        for size in range(4):
            case, baseline = {}, {}
            for number in range(3):
                name = str(number) if same_groups else f"{size} {number}"
                disturbance.setdefault(name, generator.gauss(0, shared_noise))
                case[name] = 0.1 * size + disturbance[name] + generator.gauss(0, 0.05)
                baseline[name] = generator.gauss(0, 0.05)
            pairs.append((case, baseline))
        found = mean_speedup(pairs, pooled_noise([side for pair in pairs for side in pair]))
        covered += found.low <= math.exp(0.15) <= found.high
    assert covered >= 184


def test_the_best_batch_size_is_named_for_each_backend_with_those_that_tie():
    step_times = {
        "numpy": {32: 0.001, 64: 0.001, 128: 0.001, 256: 0.001},
        "torch": {32: 0.002, 64: 0.001, 128: 0.002, 256: 0.004},
        "jax": {32: 0.001, 64: 0.004, 128: 0.004, 256: 0.02},
    }
    records = [
        timed(
            seconds,
            (1, 1.01, 0.99) if size == 64 else (0.99, 1, 1.01),
            backend=name,
            batch_size=size,
        )
        for name, by_size in step_times.items()
        for size, seconds in by_size.items()
    ]
    records[8].rounds[0].block_seconds[0] *= 1.01
    answer = answers_of(records)["Best batch size"]
    assert answer == "numpy 256; torch 64, tied with 128 and 256; jax 128, tied with 32"


def test_sparse_weights_are_judged_for_each_backend():
    records = []
    for backend, seconds in (("numpy", 0.002), ("torch", 0.0005), ("jax", 0.001)):
        records += [timed(0.001, backend=backend), sparse(seconds, 0.1, backend=backend)]
    records[-1].rounds[0].block_seconds[0] *= 1.01
    assert re.match(
        r"Faster than dense: torch \(2.00×, ±.*\. Tied with dense: jax .*\. "
        r"Slower than dense: numpy \(0.500×, ±.*\. "
        r"This is at density 0.1, against dense weights in float32\.",
        answers_of(records)["Sparse weights"],
    )


def test_a_gain_at_one_batch_size_and_a_loss_at_another_are_not_averaged_away():
    records = [timed(0.001, batch_size=size) for size in (1, 2)]
    records += [sparse(0.0005, 0.1, batch_size=1), sparse(0.002, 0.1, batch_size=2)]
    assert "faster than dense at batch 1, slower at 2." in answers_of(records)["Sparse weights"]


@pytest.mark.parametrize(
    "step_times, answer",
    [
        (
            [0.0005, 0.002],
            "faster than dense below a density of about 0.032. At 0.01 they are 2.00",
        ),
        ([0.0005, 0.0008], "faster than dense at every density tried, up to 0.1."),
        ([0.002, 0.004], "slower than dense at every density tried, down to 0.01."),
        (
            [0.000999, 0.004],
            "not shown to be faster than dense at any density tried, and slower at 0.1.",
        ),
        ([0.002, 0.0005], "faster than dense at density 0.1."),
    ],
)
def test_the_density_below_which_sparse_weights_pay_is_stated(step_times, answer):
    records = [timed(0.001, (0.99, 1, 1.01)), *map(sparse, step_times, (0.01, 0.1))]
    assert answers_of(records)["Sparse weights"].startswith(answer)


def test_the_backend_that_allocates_most_and_the_cost_of_collections_are_named():
    small, large = made_up(churn=Churn(gc_s=0.003)), made_up(backend="torch")
    for one in large.rounds:
        one.usage.allocations = Allocations(steps=8, count=80, bytes=24 * 2**23)
    assert answers_of([small, large])["Allocations"] == (
        "torch allocates the most, 24.0 MiB a step. For the same work: numpy 1.00 MiB. "
        "Garbage collection takes up to 10.0% of the time (numpy)."
    )


def test_cases_without_a_timing_are_counted_among_the_checks():
    records = [made_up(), made_up(status="crashed", seed=1), made_up(status="unsupported", seed=2)]
    assert answers_of(records)["Checks"] == (
        "1 case matched a float64 reference. 1 case failed and got no timing. "
        "1 case could not run here."
    )


def test_a_users_own_axis_reads_as_it_is_typed():
    own = {"subject": "train", "source": "bench.py"}
    records = [made_up(own_axes=(("leak", leak),), **own) for leak in ("none", "list")]
    assert "leak=none: 100,000 samples/s" in answers_of(records)["Speed"]


def test_a_narrow_terminal_keeps_the_block_aligned_and_loses_no_word():
    summary = summarize(Results([REFERENCE / "default-cpu"], print))
    text = text_summary(summary, width=70)
    assert max(map(len, text.splitlines())) <= 70
    assert text.split() == text_summary(summary).split()
    starts = {line[:18].strip() for line in text.partition("\n\n")[0].splitlines()}
    assert starts == {"", *(title for title, _ in summary.answers)}


def test_a_long_title_does_not_push_the_other_answers_aside():
    long_title = "The patch that was measured, in faster.patch"
    summary = Summary([Section("Speed", ["fast"]), Section(long_title, ["+ line"])], [])
    assert text_summary(summary).splitlines() == ["Speed   fast", long_title, "        + line"]


@pytest.mark.parametrize(
    "rounds, doubt", [([1], "(no interval)"), ([1, 1.01, 0.99], "(ratio ±1.9%)")]
)
def test_a_finding_that_compares_two_cases_gives_its_interval_or_says_it_has_none(rounds, doubt):
    step_times = {100: 0.001, 512: 0.001, 1024: 0.004}
    records = [
        made_up([seconds * factor for factor in rounds], device="gpu", batch_size=size)
        for size, seconds in step_times.items()
    ]
    *_, launch_bound, drop = summary_of(records).notes
    assert launch_bound.startswith("launch-bound")
    assert drop.startswith("throughput-drop")
    assert doubt in launch_bound
    assert doubt in drop


def test_a_gpu_pays_only_after_its_set_up():
    cpu, gpu = made_up([0.002]), made_up([0.001], device="gpu")
    gpu.rounds[0].compile_s = 30.1
    assert "pays after about 30,000 steps" in answers_of([cpu, gpu])["GPU"]
    frame = benchbed.load("run")
    assert frame.gpu_payback_steps[1] == pytest.approx(30_000, abs=1)
    assert "repaid after 30,00" in benchbed.plot.gpu_speedup(frame).axes[0].get_xlabel()


def test_a_frame_starts_with_the_answer_and_help_lists_the_axes():
    columns = list(benchbed.load(store("run", [made_up()])).columns)
    assert columns.index("samples_per_s") < columns.index("speedup") < 8
    assert "batch_size: samples a step [default: 100,512,1024,2048;" in benchbed.run.__doc__


def test_a_wild_interval_and_another_script_do_not_spoil_a_plot():
    frame = benchbed.load(store("run", [made_up([0.001, 0.02], backend="モデル")]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figure = benchbed.plot.throughput(frame)
        figure.savefig(io.BytesIO())
    low, high = figure.axes[0].get_ylim()
    assert (high / low < 100, caught) == (True, [])


def test_saved_is_not_the_last_word_when_every_case_failed(tiny):
    done = cli("run", **tiny | {"backend": "planted:NoWork"})
    assert done.stderr.splitlines()[-1].startswith("error: no case gave a timing")


def test_a_stored_search_gives_the_timed_steps_of_the_final_rounds():
    folder = RunFolder(shutil.copytree(ROOT / "tests/fixtures/format-2/search", "search"))
    for record in folder.records([], pytest.fail):
        record.rounds[0].first_step = 2
        folder.write_record(record)
    rows = results_of("search").rows
    assert [(row.first_timed_step, row.last_timed_step) for row in rows] == [(14, 93), (22, 101)]


def test_a_stored_search_gives_no_advice_on_rounds_or_on_a_discarded_try():
    results = results_of(stored_search())
    assert "gc-heavy" in results.rows[2].findings
    assert all("not among the search" in row.training_note for row in results.rows[1:])
    notes = " ".join(summarize(results).notes)
    assert "gc-heavy" not in notes and "--rounds" not in notes


def test_several_runs_are_told_apart():
    store("runs/sizes", [timed(0.001, batch_size=size) for size in (8, 64)])
    store("runs/other", [timed(0.001, batch_size=128)])
    text = cli("show", "runs").stdout
    assert re.search(r"Best batch size +run sizes: 64", text)
    assert "come from 2 runs" in text and re.search(r"mode +run +samples/s", text)


def test_allocations_are_ranked_for_each_kind_of_weights():
    records = []
    for weights, hungry in (("dense", "numpy"), ("sparse", "jax")):
        for backend in ("numpy", "jax"):
            axes = {"weights": weights, "backend": backend}
            records.append(timed(0.001, **axes, **{"density": 0.1} if weights == "sparse" else {}))
            size = 2**22 if backend == hungry else 2**20
            records[-1].rounds[0].usage.allocations = Allocations(steps=1, count=1, bytes=size)
    text = answers_of(records)["Allocations"]
    assert "dense: numpy allocates the most" in text and "sparse: jax allocates the most" in text


@pytest.mark.parametrize(
    ("seconds", "hooks_share", "words"),
    [
        (0.0002, 0.4, "hooks take about 40% of a step's 200 µs"),
        (0.0002, 0.01, None),
        (0.0002, None, "Their share was not measured"),
        (0.02, None, None),
    ],
)
def test_a_script_with_short_steps_is_told_of_the_hooks_overhead(seconds, hooks_share, words):
    record = timed(seconds, subject="train.py", is_script=True)
    if hooks_share:
        phases = {HOOKS_PHASE: hooks_share * seconds, "forward": (1 - hooks_share) * seconds}
        record.time_split = TimeSplit(100, phases)
    notes = [one for one in summarize(results_of(store("run", [record]))).notes if "hooks" in one]
    assert words in notes[0] if words else not notes


def test_a_script_that_a_placeholder_names_is_shown_by_its_value():
    axes = {"subject": "{script}", "is_script": True, "own_axes": (("script", "jobs/a.py"),)}
    record = timed(0.02, **axes)
    record.description = "trains a model."
    text = cli("show", store("run", [record])).stdout
    assert "a.py trains a model" in text and "{script}" not in text + str(record.case)


def test_the_reason_of_a_lone_crash_is_printed_once_and_in_full():
    crashed = made_up(status="crashed", seed=1)
    crashed.reason = "ValueError: " + "a long story " * 20 + "ends here"
    text = cli("show", store("run", [made_up(), crashed])).stdout
    assert (text.count("ValueError"), text.count("ends here")) == (1, 1)


def test_the_notes_of_a_cpu_run_do_not_speak_of_cuda():
    on_cpu, on_gpu = (made_up(backend="torch", device=device) for device in ("cpu", "gpu"))
    assert "CUDA" not in cli("show", store("cpu", [on_cpu])).stdout
    assert "CUDA graphs" in cli("show", store("gpu", [on_gpu])).stdout


def test_a_single_timed_step_and_a_script_with_a_bare_name_read_as_sentences():
    record = made_up([0.1], subject="train", is_script=True)
    record.description = "trains Sequential."
    measured = record.rounds[0]
    measured.first_step, measured.block_steps = 14, [1]
    for name in ("block_seconds", "block_samples", "block_rss_bytes", "block_device_bytes"):
        del getattr(measured, name)[1:]
    text = cli("show", store("run", [record])).stdout
    assert "The script `train` trains Sequential." in text
    assert "Work that does not come in every step may be missed." in text
