"""Does a launched script get the counts and the speed that its own stopwatch shows?

    python benchmarks/calibrate_launchers.py speeds|interrupts|gate

`speeds` runs each command plainly and under benchbed, in turns. `interrupts` stops twenty runs of
two ranks at random moments, and looks for processes that are left. `gate` slows rank 1 alone.
"""

import argparse
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import chdir
from pathlib import Path

import psutil

import benchbed

SCRIPT = Path(__file__).absolute().with_name("standalone") / "any_ranks.py"
BENCHBED = [sys.executable, "-m", "benchbed"]
TWO_RANKS = "torchrun --nproc-per-node 2 train.py"
COMMANDS = (
    "python train.py",
    "bash train.sh",
    "A=1 python train.py",
    "uv run --no-project --offline python train.py",
    "accelerate launch --num_processes 1 train.py",
    "torchrun --nproc-per-node 1 train.py",
    TWO_RANKS,
    "python train.py spawn",
)


def speeds() -> None:
    for command in COMMANDS:
        ratios = []
        for _ in range(2):
            plain = subprocess.run(command, shell=True, capture_output=True, text=True, check=True)
            truth = float(plain.stdout.rpartition("samples/s ")[2])
            script = benchbed.script(command)
            (row,) = benchbed.run(
                script, backend="torch", rounds=1, seconds=2, stats=False
            ).itertuples()
            ratios.append(row.samples_per_s / truth)
        counts = f"{row.ranks} × {row.samples_per_s * row.step_s / row.ranks:g} samples"
        error = statistics.geometric_mean(ratios) - 1
        print(f"{command}: {counts} in {row.step_s * 1e3:.1f} ms, {error:+.1%}", flush=True)


def interrupts() -> None:
    for _ in range(20):
        mark = uuid.uuid4().hex
        number = random.choice([signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
        command = [*BENCHBED, "run", "--backend=torch", "--seconds=4", "--", *TWO_RANKS.split()]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        driver = subprocess.Popen(command, env=os.environ | {"MARK": mark}, **quiet)
        time.sleep(moment_s := random.uniform(1, 14))
        driver.send_signal(number)
        driver.wait(20)
        time.sleep(1)
        left = [
            one.pid
            for one in psutil.process_iter(["environ"])
            if (one.info["environ"] or {}).get("MARK") == mark
        ]
        print(f"{number.name} after {moment_s:.1f} s: {len(left)} processes are left", flush=True)


def gate() -> None:
    identity = "-c user.name=benchbed -c user.email=benchbed@example.invalid"
    subprocess.run(f"git init -q && git add . && git {identity} commit -qm base", shell=True)
    script = Path("train.py")
    line = "            optimizer.zero_grad()\n"
    slower = f"            time.sleep(0.004 * (rank == 1))\n{line}"
    script.write_text(script.read_text().replace(line, slower))
    subprocess.run([*BENCHBED, "gate", "--base=HEAD", "--", *TWO_RANKS.split()])


if __name__ == "__main__":
    parts = {"speeds": speeds, "interrupts": interrupts, "gate": gate}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    chosen = parts[parser.parse_args().part]
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        shutil.copy(SCRIPT, "train.py")
        Path("train.sh").write_text("python train.py\n")
        chosen()
