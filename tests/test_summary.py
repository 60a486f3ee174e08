"""The few sentences that come first."""

import io
import re
import warnings

import pytest
from helpers import ROOT, cli, made_up, results_of, store

import benchbed
from benchbed.analysis.results import Results
from benchbed.analysis.summary import summarize
from benchbed.spec.record import Churn, Epoch

REFERENCE = ROOT / "results/reference"


def summary_of(records, **manifest):
    return summarize(results_of(store("run", records, **manifest)))


@pytest.mark.parametrize("path", [REFERENCE, *sorted(REFERENCE.iterdir())], ids=lambda p: p.name)
def test_every_reference_run_fits_twelve_lines_and_stays_under_the_peak(path):
    results = Results([path], print)
    assert 1 < len(summarize(results)) <= 12
    assert all((row.peak_share or 0) <= 1 for row in results.rows)


def test_problems_come_worst_first_and_are_merged():
    statuses = ["wrong-result", "crashed", "stalled", "diverged", "out-of-memory", "wrong-device"]
    records = [made_up(status=s, seed=i) for i, s in enumerate(statuses * 3)]
    records += [made_up([0.001, 0.002], churn=Churn(gc_s=0.02), batch_size=b) for b in (1, 2, 3)]
    lines = summary_of(records)
    kinds = [line.partition(":")[0] for line in lines]
    assert len(lines) <= 12
    assert kinds.index("wrong-result") < kinds.index("crashed") < kinds.index("gc-heavy")
    assert "and 2 more: the collector" in lines[kinds.index("gc-heavy")]


def test_it_says_what_was_trained_and_what_tuned_is():
    first, second, *_ = summary_of([made_up(backend="torch")])
    assert "MLP (hidden 300x100) training on MNIST" in first
    assert "--mode eager,tuned" in second


def test_with_a_target_the_best_batch_size_is_the_soonest_to_it():
    small, large = made_up([0.001]), made_up([0.002], batch_size=2048)
    for record, accuracy in ((small, 0.98), (large, 0.9)):
        record.rounds[0].epochs = [Epoch(seconds=0.03, loss=1, accuracy=accuracy)]
    assert "Soonest to the target accuracy: batch 100," in "\n".join(summary_of([small, large]))
    assert "to target" in cli("show", "run").stdout


def test_a_speed_has_the_same_interval_in_the_summary_and_the_table():
    output = cli("show", store("run", [made_up([0.001, 0.0012, 0.0014])])).stdout
    in_summary, in_table = re.findall(r"±\d+%", output)[:2]
    assert in_summary == in_table


@pytest.mark.parametrize(
    "rounds, doubt", [([1], "(no interval)"), ([1, 1.01, 0.99], "(ratio ±1.9%)")]
)
def test_a_finding_that_compares_two_cases_gives_its_interval_or_says_it_has_none(rounds, doubt):
    step_times = {100: 0.001, 512: 0.001, 1024: 0.004}
    records = [
        made_up([seconds * factor for factor in rounds], device="gpu", batch_size=size)
        for size, seconds in step_times.items()
    ]
    *_, launch_bound, drop = summary_of(records)
    assert launch_bound.startswith("launch-bound")
    assert drop.startswith("throughput-drop")
    assert doubt in launch_bound
    assert doubt in drop


def test_a_gpu_pays_only_after_its_set_up():
    cpu, gpu = made_up([0.002]), made_up([0.001], device="gpu")
    gpu.rounds[0].compile_s = 30.1
    assert "pays after about 30,00" in "\n".join(summary_of([cpu, gpu]))
    frame = benchbed.load("run")
    assert frame.gpu_payback_steps[1] == pytest.approx(30_000, abs=1)
    assert "repaid after 30,00" in benchbed.plot.gpu_speedup(frame).axes[0].get_xlabel()


def test_a_frame_starts_with_the_answer_and_help_lists_the_axes():
    columns = list(benchbed.load(store("run", [made_up()])).columns)
    assert columns.index("samples_per_s") < columns.index("speedup") < 8
    assert "batch_size: samples a step [default: 100,512,1024,2048]" in benchbed.run.__doc__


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
