"""How sharp is the default sweep, and are its intervals and its turns honest?

    python benchmarks/sharpness.py sweeps [--threads 1] [--release PYTHON] [--keep FOLDER]
    python benchmarks/sharpness.py coverage
    python benchmarks/sharpness.py turns

`sweeps` runs the default sweep twice, in turn with another release's if its interpreter is given.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import benchbed
from benchbed.supervisor import turns
from benchbed.supervisor.host import Host
from benchbed.supervisor.member import Member, new_record
from benchbed.supervisor.stretches import Length
from benchbed.sweep.options import read_sweep
from benchbed.sweep.plan import plan


def sweep(python, out, flags):
    """The speed-ups over NumPy."""
    began = time.monotonic()
    command = [python, "-m", "benchbed", "run", "--device=cpu", f"--out={out}", *flags]
    subprocess.run(command, cwd=out.parent, check=True, capture_output=True)
    frame = benchbed.load(out, baseline={"backend": "numpy"}).query("backend != 'numpy'")
    width = np.median(np.sqrt(frame.speedup_high / frame.speedup_low)) - 1
    print(f"{out.name}: {time.monotonic() - began:.0f} s, median interval ±{width:.1%}", flush=True)
    return frame.set_index("id").speedup


def sweeps(given, folder):
    pythons = {"this": sys.executable} | ({"release": given.release} if given.release else {})
    flags, found = [f"--threads={given.threads}"] if given.threads else [], {}
    for repeat in range(given.repeats):
        for name, python in pythons.items():
            found.setdefault(name, []).append(sweep(python, folder / f"{name}-{repeat}", flags))
    for name, (first, *others) in found.items():
        for second in others:
            rms = np.sqrt(np.mean(np.log(first / second) ** 2))
            print(f"{name}: a ratio differs between two sweeps by {rms:.1%} RMS")


def coverage(given, folder):
    """One backend under two labels: every true speed-up is 1."""
    labels = {name: {"adapter": "numpy"} for name in ("one", "other")}
    options = {
        "seed": range(6),
        "stats": False,
        "rounds": 3,
        "seconds": 0.25,
        "threads": given.threads,
    }
    frame = benchbed.run(
        backends=labels, baseline={"backend": "one"}, out=folder / "twice", **options
    )
    other = frame.query("backend == 'other'")
    held = (other.speedup_low < 1) & (other.speedup_high > 1)
    print(f"{held.sum()} of {len(held)} intervals hold 1")


def step_times(members, seconds):
    for member in members:
        member.round.block_steps, member.round.block_seconds = [], []
    turns.time_in_turns(members, Length(seconds))
    return [member.round.step_s for member in members]


def in_turns(given, folder):
    """The same workers, now in turns and now one at a time, so that drift cancels."""
    options = {"device": "cpu", "batch_size": [100, 1024], "threads": given.threads}
    with Host(read_sweep(None, options)) as host, ExitStack() as stack:
        members = [stack.enter_context(Member(host, new_record(host, c))) for c in plan(host)]
        for member in members:
            member.open()
        ratios = [
            np.divide(step_times(members, 0.15), [step_times([m], 0.15)[0] for m in members])
            for _ in range(8)
        ]
    backends = np.array([member.record.case.backend for member in members])
    for backend in dict.fromkeys(backends):
        print(
            f"{backend}: in turns ÷ alone {np.median(np.array(ratios)[:, backends == backend]):.3f}"
        )


if __name__ == "__main__":
    parts = {"sweeps": sweeps, "coverage": coverage, "turns": in_turns}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--release", help="an interpreter that has another release")
    parser.add_argument("--keep", type=Path, help="an existing folder for the runs")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[given.part](given, (given.keep or Path(scratch)).absolute())
