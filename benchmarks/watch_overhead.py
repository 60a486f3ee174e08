"""What does `benchbed watch` add to a step, and to the start?

    python benchmarks/watch_overhead.py [--model mlp|resnet18|bert] [--traceml]

A plain and a watched process take blocks of steps in turns. The one that waits is suspended, with
its launcher. Each set has new processes, and the interval is over the sets.
"""

import argparse
import contextlib
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchbed.stats.intervals import geometric_interval

SCRIPT = str(Path(__file__).absolute().with_name("standalone") / "in_turns.py")
# Otherwise the heap's luck would differ between processes by more than the overhead.
STEADY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**31)}
WARM_UP_S = 4


class Trainee:
    def __init__(self, command: list[str], folder: Path, core: int | None) -> None:
        folder.mkdir()
        pipes = {name: str(folder / name) for name in ("ASKS", "ANSWERS")}
        for path in pipes.values():
            os.mkfifo(path)
        began = time.perf_counter()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        environment = os.environ | STEADY | pipes | {"OMP_NUM_THREADS": "1"}
        self._process = psutil.Popen(command, cwd=folder, env=environment, **quiet)
        self._asks = Path(pipes["ASKS"]).open("w", 1)  # noqa: SIM115
        self._answers = Path(pipes["ANSWERS"]).open()  # noqa: SIM115
        self._family: list[psutil.Process] = []
        self.take(1)
        self.start_s = time.perf_counter() - began
        self._family = [self._process, *self._process.children(recursive=True)]
        # On one core, the launcher's work counts too.
        for process in self._family if core is not None else ():
            for thread in process.threads():
                os.sched_setaffinity(thread.id, {core})
        warming = time.perf_counter()
        while time.perf_counter() - warming < WARM_UP_S:
            self.step_s = self.take(10) / 10

    def take(self, steps: int) -> float:
        self._signal(signal.SIGCONT)
        print(steps, file=self._asks)
        seconds = float(self._answers.readline())
        self._signal(signal.SIGSTOP)
        return seconds

    def _signal(self, number: int) -> None:
        for process in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def end(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.wait()


def one_set(given: argparse.Namespace) -> dict[str, tuple[float, float]]:
    """Each way's seconds a step, and its seconds up to the end of the first step."""
    script = [SCRIPT, given.model]
    commands = {
        "plain": [sys.executable, *script],
        "benchbed": [sys.executable, "-m", "benchbed", "watch", "--", sys.executable, *script],
    }
    if given.twice:
        commands["plain again"] = commands["plain"]
    if given.traceml:
        commands["TraceML"] = ["traceml", "run", SCRIPT, "--args", given.model, "traceml"]
    core = max(os.sched_getaffinity(0)) if given.model == "mlp" else None
    names = list(commands)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        trainees = {}
        for name in random.sample(names, len(names)):
            trainees[name] = Trainee(commands[name], Path(scratch, name), core)
            stack.callback(trainees[name].end)
        steps = max(1, round(given.block_seconds / trainees["plain"].step_s))
        seconds = dict.fromkeys(names, 0.0)
        for turn in range(given.turns):
            for name in names[:: 1 if turn % 2 else -1]:
                seconds[name] += trainees[name].take(steps)
        return {n: (seconds[n] / steps / given.turns, trainees[n].start_s) for n in names}


def measure(given: argparse.Namespace) -> None:
    sets = [one_set(given) for _ in range(given.sets)]
    step_s = statistics.median(one["plain"][0] for one in sets)
    print(f"{given.model}: a plain step takes {step_s * 1e3:.2f} ms")
    for name in list(sets[0])[1:]:
        ratios = [one[name][0] / one["plain"][0] for one in sets]
        ratio, low, high = geometric_interval(ratios)
        start_s = statistics.median(one[name][1] - one["plain"][1] for one in sets)
        print(f"  {name}: {ratio - 1:+.2%} a step ({low - 1:+.2%} to {high - 1:+.2%})", end="")
        print(f", {start_s:+.2f} s at the start. Sets: {', '.join(f'{r:.4f}' for r in ratios)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=["mlp", "resnet18", "bert"], default="mlp")
    parser.add_argument("--traceml", action="store_true", help="also time an installed TraceML")
    parser.add_argument("--twice", action="store_true", help="add a plain one, to show the noise")
    parser.add_argument("--sets", type=int, default=5, help="two or more")
    parser.add_argument("--turns", type=int, default=40)
    parser.add_argument("--block-seconds", type=float, default=0.3)
    measure(parser.parse_args())
