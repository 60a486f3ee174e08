"""How often is the gate wrong, and how long does it take?

    python benchmarks/calibrate_gate.py steady [--runs 20] [--slowdown 0.02]
    python benchmarks/calibrate_gate.py periodic [--runs 20] [--jobs 10]
    python benchmarks/calibrate_gate.py kinds [--runs 4] [--slowdown 0.06]
    python benchmarks/calibrate_gate.py script [--runs 4] [--jobs 4]
    python benchmarks/calibrate_gate.py explain [--device gpu]

Each runs the real command in a small repository whose head has a planted cost. `steady` slows every
step of the built-in model in torch. `periodic` gives a user's step of 10 ms a cost of 10% that
comes only now and then. That step sleeps, so several gates can run side by side. `kinds` gates
each step of steady_steps.py, unchanged or with a cost in every step. `script` gates a script of
3,000 steps whose head has a cost that the first 1,000 steps do not show. `explain`
gates the commits of planted_regressions.py, and checks which function the explanation names first.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import planted_regressions as planted

ADAPTER = """
import time
import benchbed.backends

class Slowed:
    def __init__(self, inner=None):
        self.inner = inner or benchbed.backends.get("{backend}")

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def start(self, *arguments):
        return Slowed(self.inner.start(*arguments))

    def train(self, batches):
        began = time.perf_counter()
        self.inner.train(batches)
        until = began + (time.perf_counter() - began) * (1 + {slowdown})
        while time.perf_counter() < until:
            pass
"""
SUBJECT = """
import itertools, time
import numpy as np
import benchbed

EVERY, RESTART_S, PASS_STEPS = {every}, {restart_s}, 300


class Loader:
    def __iter__(self):
        time.sleep(RESTART_S)
        return iter([np.zeros((32, 4))] * PASS_STEPS)


@benchbed.subject(backend="numpy", batch_size=32)
def train(batch_size):
    weight, numbers = np.ones(8), itertools.count(1)

    def step(batch):
        is_due = EVERY and next(numbers) % EVERY == 0
        time.sleep(0.01 + (0.001 * EVERY if is_due else 0))
        weight[...] -= 1e-6
        return float(weight @ weight)

    return benchbed.Step(step, [weight], batches=Loader())
"""
PERIODIC_COSTS = {
    "unchanged": (0, 0),
    "every 10 steps": (10, 0),
    "every 40 steps": (40, 0),
    "every 200 steps": (200, 0),
    "once a pass": (0, 0.3),
}
SCRIPT = """
import multiprocessing, time
import numpy as np
import benchbed

COST = {cost!r}
time.sleep(3 if COST == "a slower start" else 0)


def help_out():
    held = np.ones(2**25 if COST == "256 MiB in a helper process" else 1)
    time.sleep(1000)


multiprocessing.get_context("fork").Process(target=help_out, daemon=True).start()
weight, kept = np.ones(8), []
for step in range(3000):
    is_late = step >= 2000
    time.sleep(0.0039 if is_late and COST == "30% more in the last third" else 0.003)
    if step == 2500 and COST == "256 MiB from step 2,500":
        kept.append(np.ones(2**25))
    weight -= 1e-6
    benchbed.mark(weight @ weight, samples=32, weights=[weight])
"""
SCRIPT_COSTS = {  # each with its share of the whole run's time
    "none": 0,
    "30% more in the last third": 0.1,
    "a slower start": 0,
    "256 MiB in a helper process": 0,
    "256 MiB from step 2,500": 0,
}
ONE_THREAD = ["--threads", "1"]
SHARP = [*ONE_THREAD, "--threshold", "1%"]
STEADY_ROWS = [(0, SHARP), (0.02, SHARP), (0.05, ONE_THREAD), (0.10, [])]


def commit_base(folder: str) -> None:
    identity = ["-c", "user.name=benchbed", "-c", "user.email=benchbed@example.invalid"]
    for step in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Base"]):
        subprocess.run(["git", *step], cwd=folder, check=True)


def gate(base: str, head: str, flags: list[str], _: int) -> tuple[str, float, float]:
    """The verdict, the estimated change in time, and the seconds that the command took."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch:
        Path(folder, "bench.py").write_text(base)
        commit_base(folder)
        Path(folder, "bench.py").write_text(head)

        command = [sys.executable, "-m", "benchbed", "gate", "--base=HEAD", "--format=json"]
        env = os.environ | {"TMPDIR": scratch}  # with its own device lock, it waits for no other
        began = time.monotonic()
        done = subprocess.run(
            [*command, "--device=cpu", *flags], cwd=folder, env=env, capture_output=True, text=True
        )
    if not done.stdout:
        sys.exit(done.stderr)
    timing, *others = json.loads(done.stdout)["verdicts"]
    alarms = [f"{row['metric']} worse" for row in others if row["verdict"] == "worse"]
    verdict, seconds = ", ".join([timing["verdict"], *alarms]), time.monotonic() - began
    print(f"  {verdict} {timing['change']:+.2%} after {seconds:.0f} s", file=sys.stderr, flush=True)
    return verdict, timing["change"], seconds


def report(title: str, truth: float, one_gate: partial, given: argparse.Namespace) -> None:
    with ThreadPoolExecutor(given.jobs) as threads:
        verdicts, changes, seconds = zip(*threads.map(one_gate, range(given.runs)), strict=True)
    error = math.sqrt(statistics.fmean((change - truth) ** 2 for change in changes))
    print(
        f"{title}: {dict(Counter(verdicts))}, RMS error of the estimate {error:.1%}, "
        f"median {statistics.median(seconds):.0f} s",
        flush=True,
    )


def steady(given: argparse.Namespace) -> None:
    base = ADAPTER.format(slowdown=0, backend=given.backend)
    for slowdown, flags in STEADY_ROWS:
        if given.slowdown in (None, slowdown):
            head = ADAPTER.format(slowdown=slowdown, backend=given.backend)
            case = ["--backend=bench:Slowed", "--weights=dense", *flags]
            title = f"planted {slowdown:.0%}, {' '.join(flags) or 'all threads'}"
            report(title, slowdown, partial(gate, base, head, case), given)


def periodic(given: argparse.Namespace) -> None:
    base = SUBJECT.format(every=0, restart_s=0)
    for title, (every, restart_s) in PERIODIC_COSTS.items():
        head = SUBJECT.format(every=every, restart_s=restart_s)
        truth = 0 if head == base else 0.1
        report(title, truth, partial(gate, base, head, ["bench.py", *ONE_THREAD]), given)


def kinds(given: argparse.Namespace) -> None:
    base, slowdown = Path(__file__).with_name("steady_steps.py").read_text(), given.slowdown or 0
    head = base.replace("SLOWDOWN = 0.0", f"SLOWDOWN = {slowdown}  # the head")
    for name in ("conv1d", "conv2d", "transformer", "jitted", "logistic"):
        one_gate = partial(gate, base, head, [f"bench.py:{name}", *ONE_THREAD])
        report(f"{name}, planted {slowdown:.0%}", slowdown, one_gate, given)


def script(given: argparse.Namespace) -> None:
    base = SCRIPT.format(cost="")
    for cost, truth in SCRIPT_COSTS.items():
        flags = [*ONE_THREAD, "--", "python", "bench.py"]
        report(cost, truth, partial(gate, base, SCRIPT.format(cost=cost), flags), given)


def explain_one(
    base: dict[str, str], head: dict[str, str], flags: list[str]
) -> tuple[list[dict], float]:
    """The gate's explanations, and the seconds that they took."""
    with tempfile.TemporaryDirectory() as folder:
        for files in (base, head):
            for name, text in files.items():
                Path(folder, name).write_text(text)
            if files is base:
                commit_base(folder)
        command = [sys.executable, "-m", "benchbed", "gate", "--base=HEAD", "--format=json", *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([*command, "--", "python", "train.py"], cwd=folder, **pipes) as gate:
            began, log = math.nan, []
            for line in gate.stderr:
                log.append(line)
                if "profiling both sides" in line:
                    began = time.monotonic()
            output = gate.stdout.read() or sys.exit("".join(log))
            return json.loads(output)["explanations"], time.monotonic() - began


def explain(given: argparse.Namespace) -> None:
    base, harmless, regressions = planted.FILES, planted.HARMLESS, planted.REGRESSIONS
    flags = [*ONE_THREAD, "--device=cpu"]
    if given.device == "gpu":
        base, harmless = planted.GPU_FILES, planted.GPU_HARMLESS
        regressions, flags = planted.GPU_REGRESSIONS, ["--device=gpu", "--metrics=time"]
    if given.seconds:
        flags.append(f"--seconds={given.seconds}")
    right = 0
    for name, (function, edit) in regressions.items():
        head = planted.edited(base, [*harmless, edit])
        explanations, seconds = explain_one(base, head, flags)
        causes = [cause for one in explanations for cause in one["causes"]]
        is_right = bool(causes) and causes[0]["function"] == function
        right += is_right
        print(f"{name}: {'right' if is_right else 'WRONG'}, explained in {seconds:.0f} s")
        for one in explanations:
            print("\n    ".join([f"  {one['headline']}", *one["text"]]), flush=True)
    print(f"The first line names the right function for {right} of {len(regressions)}.")


def main() -> None:
    parts = {"steady": steady, "periodic": periodic, "kinds": kinds}
    parts |= {"script": script, "explain": explain}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=1, help="gates that run side by side")
    parser.add_argument("--backend", default="torch", help="for steady")
    parser.add_argument(
        "--slowdown", type=float, help="the cost for kinds, or the one row of steady"
    )
    parser.add_argument("--seconds", type=float, help="for explain: the length of each pair")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu", help="for explain")
    given = parser.parse_args()
    parts[given.part](given)


if __name__ == "__main__":
    main()
