"""Does benchbed report the speed that a stopwatch shows?

    python benchmarks/calibrate_truth.py [SUBJECT ...]

Each subject of awkward_subjects.py is measured by `benchbed run --threads 1`. Just before and just
after, a stopwatch times a plain loop over each of its variants, in processes of their own. The
stopwatch's two readings show how far the machine itself drifted meanwhile.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import awkward_subjects

from benchbed.spec.step import AXES_ATTRIBUTE

VARIANTS = ("plain", "awkward")
WARM_UP_STEPS, STEPS, LEAST_SECONDS = 100, 2000, 3
TOLERANCE = 0.05
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC"), "1")


def plain_loop(name: str, variant: str) -> float:
    """Samples a second, with nothing of benchbed's but the Step that holds the function."""
    step = getattr(awkward_subjects, name)(awkward_subjects.BATCH, variant)
    if step.batches is None:
        losses = (step.run() for _ in itertools.count())
    else:
        losses = (step.run(batch) for _ in itertools.count() for batch in step.batches)

    def take(count: int) -> None:
        for loss in itertools.islice(losses, count):
            last = loss
        getattr(last, "block_until_ready", lambda: None)()

    take(WARM_UP_STEPS)
    began, steps = time.perf_counter(), 0
    while time.perf_counter() - began < LEAST_SECONDS:
        take(STEPS)
        steps += STEPS
    samples = awkward_subjects.SAMPLES_A_STEP.get((name, variant), awkward_subjects.BATCH)
    return steps * samples / (time.perf_counter() - began)


def stopwatch(name: str, variant: str) -> float:
    command = [sys.executable, __file__, "--plain-loop", variant, name]
    return float(subprocess.check_output(command, env=os.environ | ONE_THREAD))


def benchbed_rows(name: str) -> dict[str, dict]:
    benchbed = [sys.executable, "-m", "benchbed"]
    options = ["--threads=1", "--device=cpu", "--baseline=variant=plain", "--no-stats"]
    with tempfile.TemporaryDirectory() as folder:
        subject, out = f"{awkward_subjects.__file__}:{name}", f"--out={folder}"
        subprocess.run([*benchbed, "run", subject, *options, out], capture_output=True, check=True)
        rows = json.loads(subprocess.check_output([*benchbed, "show", folder, "--format=json"]))
    return {row["variant"]: row for row in rows}


def compare(name: str) -> bool:
    """Print one line of the table, and say whether every figure is close enough or withheld."""
    before = {variant: stopwatch(name, variant) for variant in VARIANTS}
    rows = benchbed_rows(name)
    after = {variant: stopwatch(name, variant) for variant in VARIANTS}
    truth = {v: statistics.harmonic_mean([before[v], after[v]]) for v in VARIANTS}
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
    drift = max(abs(after[variant] / before[variant] - 1) for variant in VARIANTS)
    verdict = "ok" if passes else "MISSED"
    print(
        f"| {name} | {true_speedup:.2f} | {' | '.join(cells)} | {drift:.1%} | {verdict} | "
        f"{(reason or '')[:60]} |",
        flush=True,
    )
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*")
    parser.add_argument("--plain-loop", choices=VARIANTS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.plain_loop:
        print(plain_loop(given.subjects[0], given.plain_loop))
        return
    members = vars(awkward_subjects).items()
    names = given.subjects or [name for name, one in members if hasattr(one, AXES_ATTRIBUTE)]
    print(f"benchbed's error against the stopwatch, for {Path(awkward_subjects.__file__).name}")
    print("| Subject | True speed-up | Plain | Awkward | Speed-up | Stopwatch's drift | | Reason |")
    results = [compare(name) for name in names]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
