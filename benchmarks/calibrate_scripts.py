"""Does benchbed report an unedited script's speed as a stopwatch shows it?

    python benchmarks/calibrate_scripts.py --samples 64 [--device gpu] -- python train.py

Run it in a copy of the script's project: the stopwatch's process is not protected. That process is
the plain script, with one hook that counts its steps. After each of benchbed's blocks it takes the
very same steps, on the same core, so that the machine's drift cancels.

`--samples` is the hand count of a full step's samples. `--rows` gives the samples in a pass, if its
last batch is short. `--step-at` says which call ends a step, and `--calls` how many make one.
For a loop in TensorFlow or JAX, `--step-line` gives the line of the statement that begins a step.
"""

import argparse
import ast
import contextlib
import io
import math
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Callable
from pathlib import Path
from unittest import mock

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC", "TF_NUM_INTRAOP_THREADS"), "1"
)


def serve_plain_script(given: argparse.Namespace) -> None:
    """Take as many steps as each line of input asks for, and answer with their seconds."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    calls_left, began = given.calls, time.perf_counter()

    def count(*_: object) -> None:
        nonlocal calls_left, began
        calls_left -= 1
        if calls_left:
            return
        if given.device == "gpu":
            sys.modules["torch"].cuda.synchronize()
        if jax := sys.modules.get("jax"):  # it runs many steps ahead of the host
            jax.block_until_ready(jax.live_arrays())
        print(time.perf_counter() - began, file=answers)
        calls_left = given.calls * int(sys.stdin.readline())
        began = time.perf_counter()

    def after(owner: type, name: str) -> None:
        original = getattr(owner, name)
        setattr(owner, name, lambda *words, **named: (original(*words, **named), count())[0])

    sys.argv = given.command[1:]
    sys.path[0] = str(Path(sys.argv[0]).absolute().parent)
    if given.step_line:
        calls_left += 1  # the first one begins a step, and ends none
        run_with_counter(sys.argv[0], given.step_line, count)
    elif given.step_at == "keras":
        import keras

        after(keras.callbacks.CallbackList, "on_train_batch_end")
    elif given.step_at == "backward":
        import torch

        after(torch.Tensor, "backward")
    else:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        register_optimizer_step_post_hook(count)
    runpy.run_path(sys.argv[0], run_name="__main__")


def run_with_counter(file: str, line: int, count: Callable) -> None:
    """Run the script with a call of `count` before the statement that begins on this line."""

    class Inserter(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> object:
            if isinstance(node, ast.stmt) and node.lineno == line:
                return [ast.copy_location(ast.parse("count_step()").body[0], node), node]
            return self.generic_visit(node)

    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__file__=file, count_step=count)
    exec(compile(Inserter().visit(ast.parse(Path(file).read_text())), file, "exec"), vars(main))
    sys.exit()


class Stopwatch:
    def __init__(self, given: argparse.Namespace, pinned_cpu: int | None) -> None:
        variables = os.environ | (ONE_THREAD if given.device == "cpu" else {})
        self._process = subprocess.Popen(
            [sys.executable, __file__, "--plain", *sys.argv[1:]],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        self._process.stdout.readline()
        self._steps = 1
        if pinned_cpu is not None:
            os.sched_setaffinity(self._process.pid, {pinned_cpu})
        os.killpg(self._process.pid, signal.SIGSTOP)

    def lap(self, first_step: int, steps: int) -> float:
        os.killpg(self._process.pid, signal.SIGCONT)
        if first_step > self._steps + 1:
            self._take(first_step - self._steps - 1)
        seconds = self._take(steps)
        os.killpg(self._process.pid, signal.SIGSTOP)
        return seconds

    def _take(self, steps: int) -> float:
        print(steps, file=self._process.stdin, flush=True)
        self._steps += steps
        return float(self._process.stdout.readline())

    def end(self) -> None:
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def hand_count(given: argparse.Namespace, first_step: int, steps: int) -> int:
    if not given.rows:
        return steps * given.samples
    pass_steps = math.ceil(given.rows / given.samples)
    last = given.rows - (pass_steps - 1) * given.samples
    numbers = range(first_step, first_step + steps)
    return sum(given.samples if number % pass_steps else last for number in numbers)


def calibrate(given: argparse.Namespace) -> None:
    import benchbed
    from benchbed.supervisor import member, turns

    take_turn = turns._take_turn
    stopwatches: dict[member.Member, Stopwatch] = {}
    laps: dict[member.Member, list[tuple[int, int, float]]] = {}

    def turn_and_lap(one, *arguments):
        if one not in stopwatches:
            while stopwatches:
                stopwatches.popitem()[1].end()
            cpu = None if one.opening.prefetches else member.core_to_pin(one.record.case)
            stopwatches[one] = Stopwatch(given, cpu)
        block = take_turn(one, *arguments)
        if block:
            seconds = stopwatches[one].lap(block.first_step, block.steps)
            counted = hand_count(given, block.first_step, block.steps)
            laps.setdefault(one, []).append((block.samples, counted, seconds))
        return block

    options = {"threads": 1} if given.device == "cpu" else {}
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [stopwatch.end() for stopwatch in stopwatches.values()])
        stack.enter_context(mock.patch.object(turns, "_take_turn", turn_and_lap))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        (row,) = benchbed.run(
            benchbed.script(given.command),
            out=stack.enter_context(tempfile.TemporaryDirectory()),
            device=given.device,
            rounds=given.rounds,
            budget=given.budget,
            **options,
        ).itertuples()
    if row.status != "ok":
        sys.exit(f"{row.status}: {row.reason}")

    # A round that a script's early end cut short was taken back.
    kept = [laps[one] for one in laps if any(one.round is other for other in one.record.rounds)]
    rates = [sum(lap[1] for lap in some) / sum(lap[2] for lap in some) for some in kept]
    truth = math.prod(rates) ** (1 / len(rates))
    is_exact = all(found == counted for some in kept for found, counted, _ in some)
    print(f"{row.subject} {row.description}")
    print(f"  steps {row.first_timed_step} to {row.last_timed_step}, findings {row.findings}")
    print(f"  samples {'exact in every block' if is_exact else 'WRONG'}, {row.step_s * 1e3:.2f} ms")
    error = (row.samples_per_s or math.nan) / truth - 1
    print(f"  stopwatch {truth:,.1f} samples/s, benchbed {error:+.1%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, required=True)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--step-at", choices=["update", "backward", "keras"], default="update")
    parser.add_argument("--step-line", type=int)
    parser.add_argument("--calls", type=int, default=1)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--budget", type=float)
    parser.add_argument("--plain", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()
    if not arguments.command[1:2] or not Path(arguments.command[1]).is_file():
        parser.error("the command must be `python FILE ...`")
    if arguments.plain:
        serve_plain_script(arguments)
    else:
        calibrate(arguments)
