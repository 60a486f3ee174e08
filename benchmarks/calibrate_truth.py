"""Does benchbed report the speed that a stopwatch shows?

    python benchmarks/calibrate_truth.py [SUBJECT ...] [--rounds 3]

Each subject of awkward_subjects.py is measured by benchbed with one thread, and by a stopwatch
around a plain loop in a process of its own.

A subject that sleeps gets one uninterrupted loop of 2,000 steps or more. One that computes runs at
the speed of the machine, which can drift by a half within a minute. Its plain loop therefore goes
on for a little after each of benchbed's blocks, on the same core, and the stopwatch adds up those
laps.
"""

import argparse
import contextlib
import io
import itertools
import os
import subprocess
import sys
import tempfile
import time
from unittest import mock

import awkward_subjects

import benchbed
from benchbed.spec.step import AXES_ATTRIBUTE

VARIANTS = ("plain", "awkward")
WARM_UP_STEPS, STEPS = 100, 2000
TOLERANCE = 0.05
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC"), "1")


def sleeps(name: str) -> bool:
    return getattr(getattr(awkward_subjects, name), AXES_ATTRIBUTE)["backend"] == "numpy"


def serve_plain_loop(name: str, variant: str) -> None:
    """Take as many steps as each line of input asks for, and print their seconds."""
    if not sleeps(name) and name != "torch_loader_process":  # whose loader needs another core
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    step = getattr(awkward_subjects, name)(awkward_subjects.BATCH, variant)
    if step.batches is None:
        losses = (step.run() for _ in itertools.count())
    else:
        losses = (step.run(batch) for _ in itertools.count() for batch in step.batches)
    for line in sys.stdin:
        began = time.perf_counter()
        for loss in itertools.islice(losses, int(line)):
            last = loss
        getattr(last, "block_until_ready", lambda: None)()
        print(time.perf_counter() - began, flush=True)


class Stopwatch:
    def __init__(self, name: str, variant: str, stack: contextlib.ExitStack) -> None:
        command = [sys.executable, __file__, "--plain-loop", variant, name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, env=os.environ | ONE_THREAD, **pipes)
        self._loop = stack.enter_context(process)
        self._samples = awkward_subjects.SAMPLES_A_STEP.get((name, variant), awkward_subjects.BATCH)
        self._steps, self._seconds = 0, 0.0

    def take(self, steps: int) -> float:
        print(steps, file=self._loop.stdin, flush=True)
        return float(self._loop.stdout.readline())

    def lap(self, steps: int) -> None:
        self._seconds += self.take(steps)
        self._steps += steps

    @property
    def samples_per_s(self) -> float:
        return self._steps * self._samples / self._seconds


def measure(name: str, rounds: int) -> tuple[dict[str, dict], dict[str, float]]:
    """benchbed's rows and the stopwatch's samples a second, both by variant."""
    from benchbed.supervisor import turns  # here, so that the plain loop does not import it

    take_turn = turns._take_turn

    def turn_and_lap(member, *arguments):
        block = take_turn(member, *arguments)
        stopwatches[member.record.case.axes["variant"]].lap(block.steps)
        return block

    with contextlib.ExitStack() as stack:
        stopwatches = {variant: Stopwatch(name, variant, stack) for variant in VARIANTS}
        for stopwatch in stopwatches.values():
            stopwatch.take(WARM_UP_STEPS)
            if sleeps(name):
                stopwatch.lap(STEPS)
        if not sleeps(name):
            stack.enter_context(mock.patch.object(turns, "_take_turn", turn_and_lap))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        frame = benchbed.run(
            f"{awkward_subjects.__file__}:{name}",
            out=stack.enter_context(tempfile.TemporaryDirectory()),
            baseline={"variant": "plain"},
            threads=1,
            device="cpu",
            rounds=rounds,
            stats=False,
        )
    rows = frame.astype(object).where(frame.notna(), None).set_index("variant").to_dict("index")
    return rows, {variant: stopwatch.samples_per_s for variant, stopwatch in stopwatches.items()}


def compare(name: str, rounds: int) -> bool:
    """Print one line of the table, and say whether every figure is close enough or withheld."""
    rows, truth = measure(name, rounds)
    awkward, true_speedup = rows["awkward"], truth["awkward"] / truth["plain"]
    reason = awkward["speed_note"] or (awkward["unmeasured"] or {}).get("samples_per_s")

    figures = [(rows[variant]["samples_per_s"], truth[variant]) for variant in VARIANTS]
    figures.append((awkward["speedup"], true_speedup))
    cells, passes = [], True
    for found, expected in figures:
        if found is None:
            cells.append("withheld")
            passes &= bool(reason)
        else:
            cells.append(f"{found / expected - 1:+.1%}")
            passes &= abs(found / expected - 1) <= TOLERANCE
    verdict = "ok" if passes else "MISSED"
    print(
        f"| {name} | {true_speedup:.2f} | {' | '.join(cells)} | {verdict} | "
        f"{(reason or '')[:60]} |",
        flush=True,
    )
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plain-loop", choices=VARIANTS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.plain_loop:
        serve_plain_loop(given.subjects[0], given.plain_loop)
        return
    members = vars(awkward_subjects).items()
    names = given.subjects or [name for name, one in members if hasattr(one, AXES_ATTRIBUTE)]
    print("benchbed's error against the stopwatch")
    print("| Subject | True speed-up | Plain | Awkward | Speed-up | | Reason |")
    results = [compare(name, given.rounds) for name in names]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
