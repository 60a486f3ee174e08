"""Each cause of running out of memory is planted, and must be named."""

import subprocess
import sys

import pytest
from helpers import BENCHBED, ROOT, cli, needs

import benchbed

pytestmark = needs("torch")
SCRIPT = ROOT / "tests/scripts/runs_out.py"
HOLDS_A_SIXTH = """
import sys, torch
held = torch.empty(torch.cuda.mem_get_info()[1] // 6, dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()
"""


def line_with(comment):
    lines = SCRIPT.read_text().splitlines()
    return f"{SCRIPT.name}:{next(n for n, line in enumerate(lines, 1) if comment in line)}"


WORDS = {
    "batch": "the batch is too large",
    "model": "The model cannot fit at any batch size, since it needs at least 1.",
    "leak": f"another 40.0 MiB. `history` grows with it, at {line_with('the leaking line')}",
    "evaluation": "Run it under torch.no_grad()",
    "fragments": "The memory is fragmented: 7",
}


def run(causes, device, **options):
    name = "cuda" if device == "gpu" else "cpu"
    script = benchbed.script([sys.executable, str(SCRIPT), "{cause}", name], cause=causes)
    frame = benchbed.run(script, device=device, rounds=1, **options)
    return frame.set_index("cause")


def watch(*words):
    command = [*BENCHBED, "watch", "--out", "run", "--", sys.executable, SCRIPT, *words]
    assert subprocess.run(command, capture_output=True, timeout=120).returncode == 1
    return benchbed.load("run").iloc[0]


def test_the_causes_on_the_cpu():
    frame = run(["batch", "model", "leak", "evaluation"], "cpu", memory_limit="900MiB")
    for cause, row in frame.iterrows():
        assert row.status == "out-of-memory"
        assert WORDS[cause] in row.reason
    assert "weights (309 MiB)" in frame.reason["model"]


def test_tune_gives_the_cause_when_no_batch_fits():
    script = benchbed.script([sys.executable, str(SCRIPT), "model", "cpu", "--{batch_size}"])
    (reason,) = benchbed.tune(script, device="cpu", batch_size=1, memory_limit="900MiB").reason
    assert WORDS["model"] in reason


def test_a_watched_run_gives_the_request_that_failed():
    row = watch("absurd", "cpu")
    assert row.status == "out-of-memory"
    assert (
        f"{line_with('the absurd line')} in <module>, after step 4: a request for 1.00 PiB"
        in row.reason
    )
    assert "optimiser state (516 KiB), gradients (258 KiB) and weights (258 KiB)" in row.reason


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_growth_names_the_line_whose_tensors_stay(device):
    frame = run(["slow-leak"], device, seconds=0.2)
    summary = cli("show", frame.attrs["path"]).stdout
    assert "memory-growth" in frame.findings.sum()
    assert f"made at {line_with('the slowly leaking line')}" in " ".join(summary.split())


@pytest.mark.gpu
def test_the_causes_on_a_gpu():
    for cause, row in run(list(WORDS), "gpu", memory_limit="1GiB").iterrows():
        assert row.status == "out-of-memory"
        assert "a request for " in row.reason
        assert WORDS[cause] in row.reason


@pytest.mark.gpu
@pytest.mark.parametrize("cause", WORDS)
def test_the_causes_in_a_watched_run_on_a_gpu(cause):
    assert WORDS[cause] in watch(cause, "cuda", "1024").reason


@pytest.mark.gpu
def test_another_process_on_the_card_is_named():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDS_A_SIXTH], **pipes) as neighbour:
        neighbour.stdout.readline()
        assert "Another process" in run(["neighbour"], "gpu").reason["neighbour"]
