"""Runs in each format, as the releases stored them."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, cli, results_of

import benchbed
from benchbed.analysis.summary import answer_of_search
from benchbed.spec.record import FORMAT
from benchbed.store.folder import RunFolder
from benchbed.store.migration import migrate_manifest, migrate_record

FIXTURES = ROOT / "tests/fixtures"


def assert_rows(run, expected):
    frame = benchbed.load(run)
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    for row, old in zip(rows, expected, strict=True):
        for column, value in old.items():
            assert row[column] == (pytest.approx(value) if isinstance(value, float) else value)


def test_a_sweep_opens_whole():
    expected = json.loads((FIXTURES / "format-1-rows.json").read_text())
    assert len(expected) == 4
    assert_rows(FIXTURES / "format-1", expected)
    assert len(benchbed.load_epochs(FIXTURES / "format-1")) == 8


def test_the_current_format_has_stored_runs():
    assert (FIXTURES / f"format-{FORMAT}").is_dir()


@pytest.mark.parametrize(
    ("kind", "answer"),
    [
        ("sweep", "Both cases matched a float64 reference."),
        ("search", "+loader = DataLoader(Rows(), batch_size=16, shuffle=True, num_workers=2)"),
        ("watched", "same-order: ranks.py"),
        ("ranks", "Rank 1: 16 samples a step on average, 1.64 ms of a step in collectives"),
    ],
)
def test_each_kind_of_run_in_format_2_opens_whole(kind, answer):
    run = FIXTURES / "format-2" / kind
    assert_rows(run, json.loads((FIXTURES / "format-2-rows.json").read_text())[kind])
    done = cli("show", run)
    assert answer in done.stdout and not done.stderr


def test_the_epochs_and_the_timeline_in_format_2_open_whole():
    assert len(benchbed.load_epochs(FIXTURES / "format-2/sweep")) == 4
    by_rank = benchbed.load_timeline(FIXTURES / "format-2/watched").groupby("rank")
    assert by_rank[["steps", "samples"]].sum().to_numpy().tolist() == [[60, 960], [60, 960]]


def test_a_search_gives_the_answer_that_was_stored_as_sentences():
    run = FIXTURES / "format-1-search"
    text = (run / "run.json").read_text().replace("of the main process", "on the host")
    stored = dict(json.loads(text)["answer"])
    answer = {part.heading: part.lines for part in answer_of_search(results_of(run))}
    assert "training steps alone" in next(iter(answer.values())).pop(), "that sentence is newer"
    assert answer == stored and len(stored) == 4
    assert RunFolder(run).read_manifest().command == "faster"


def test_the_parts_of_an_answer_that_need_a_gpu_or_a_lower_precision_are_kept():
    manifest = {
        "answer": [
            ["Recommended: compile+bf16, 3.1 times as fast.", ["Compiling took 9 s, and ..."]],
            ["Add to your code", ["first", "    second"]],
            ["The best that trains exactly the same: fused, 1.1 times as fast.", ["third"]],
            [
                "What still limits the speed",
                ["In each step, the host waits for the GPU at a.py:3."],
            ],
        ]
    }
    migrate_manifest(manifest)
    search = manifest["search"]
    assert (search["recommended"], search["best_same"]) == ("compile+bf16", "fused")
    assert search["code"] == {"compile+bf16": "first\n    second", "fused": "third"}
    assert (search["compiling"], search["host_syncs"]) == (["compile+bf16"], ["a.py:3"])


def test_a_search_for_a_batch_size_is_known_by_its_command():
    manifest = {"is_search": True}
    migrate_manifest(manifest)
    assert manifest["command"] == "tune"


def test_steps_without_numbers_are_judged_by_their_mean_batch():
    rounds = [{"block_steps": [2, 2], "block_samples": [16, 16]}]
    record = {"case": {"subject": "train", "batch_size": 32}, "rounds": rounds}
    migrate_record(record)
    assert record["first_batch"] == 8


def test_a_damaged_record_is_reported_and_the_others_load():
    shutil.copytree(FIXTURES / "format-1", "run")
    min(Path("run/cases").iterdir()).write_text('{"format": 1, "case": 7, "rounds": [3]}')
    done = cli("show", "run")
    assert "is damaged" in done.stderr and "3 cases" in done.stdout
