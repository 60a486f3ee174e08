"""Does benchbed hold any framework, or a user's step, back?

    python benchmarks/yardstick.py [--script torch,torch_onednn] [--batch-size 100] [--pairs 4]
    python benchmarks/yardstick.py --script subject

Times an adapter against an expert's script in standalone/, and against itself with statistics off,
in alternating blocks on one pinned thread. `subject` sets a user's step against a plain loop.
"""

import argparse
import importlib
import math
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchbed.data.batches import BatchOrder, Stream
from benchbed.data.prepared import map_arrays, prepare_mnist
from benchbed.probes.heap import keep_freed_memory
from benchbed.spec.record import Round
from benchbed.stats.intervals import geometric_interval
from benchbed.supervisor.host import Host
from benchbed.supervisor.member import Member, core_to_pin, new_record
from benchbed.supervisor.passes import Extras
from benchbed.sweep.options import read_sweep
from benchbed.sweep.plan import plan
from benchbed.worker import process

SUBJECT = Path(__file__).with_name("subjects") / "numpy_model.py"


def block_steps(batch_size: int) -> int:
    return max(1, 1200 // batch_size)


def plain_loop(batch_size: int):
    step = importlib.import_module("subjects.numpy_model").regression(batch_size, 2048, "train")
    return lambda batches: [step.run() for _ in batches][-1]


def serve_script(name: str, batch_size: int, core: int) -> None:
    """Time a block of the standalone script for each line read, under a worker's settings."""
    if name != "subject":
        process.flush_denormals()
        os.environ["TF_NUM_INTEROP_THREADS"] = "1"
    keep_freed_memory()
    os.sched_setaffinity(0, {core})
    process.set_threads(1)
    arrays = map_arrays(prepare_mnist())
    if name == "subject":
        train = plain_loop(batch_size)
    else:
        script = importlib.import_module(f"standalone.{name}_mlp")
        train = script.make_trainer(arrays["train_inputs"], arrays["train_labels"])
    order = BatchOrder(len(arrays["train_inputs"]), batch_size, 0, Stream.TRAINING)
    for _ in sys.stdin:
        batches, began = order.take(block_steps(batch_size)), time.perf_counter()
        loss = train(batches)
        print(time.perf_counter() - began, loss, flush=True)


def script_turn(script: subprocess.Popen, measured: Round) -> float:
    script.send_signal(signal.SIGCONT)
    print(file=script.stdin, flush=True)
    seconds, loss = map(float, script.stdout.readline().split())
    script.send_signal(signal.SIGSTOP)
    assert math.isfinite(loss)
    measured.block_seconds.append(seconds)
    return seconds


def member_turn(member: Member) -> float:
    with member.awake() as worker:
        member.add(worker.run(block_steps(worker.case.batch_size)))
    assert member.ok, member.record.reason
    return member.round.block_seconds[-1]


def speed_ratios(name: str, hosts: list[Host], seconds: float) -> tuple[float, float]:
    [case], standalone = plan(hosts[0]), Round(compile_s=0)
    command = [
        sys.executable,
        __file__,
        "serve",
        name,
        str(case.batch_size),
        str(core_to_pin(case)),
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with ExitStack() as stack:
        script = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        stack.callback(script.kill)
        script_turn(script, Round(compile_s=0))  # it compiles
        members = [stack.enter_context(Member(host, new_record(host, case))) for host in hosts]
        for member in members:
            member.open()
            member.begin_timing(refill_steps=1)
        turns = [
            *(partial(member_turn, m) for m in members),
            partial(script_turn, script, standalone),
        ]
        while standalone.seconds < seconds:
            for turn in random.sample(turns, len(turns)):
                turn()
        for member in members:
            member.read(Extras())
            member.close(Extras())
            assert member.ok, member.record.reason
    with_stats, without = (member.round.seconds for member in members)
    return standalone.seconds / with_stats, without / with_stats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--script", default="numpy,torch,torch_onednn,tensorflow,jax,subject")
    parser.add_argument("--batch-size", type=int, default=100)
    parser.add_argument("--pairs", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=2)
    given = parser.parse_args()
    for name in given.script.split(","):
        axes = {"batch_size": given.batch_size, "threads": 1, "device": "cpu"}
        file = SUBJECT if name == "subject" else None
        axes |= (
            {"features": 2048} if file else {"backend": name.partition("_")[0], "weights": "dense"}
        )
        with (
            Host(read_sweep(file, axes)) as on,
            Host(read_sweep(file, axes | {"stats": False})) as off,
        ):
            ratios = [speed_ratios(name, [on, off], given.seconds) for _ in range(given.pairs)]
        script, stats = (
            "{:.3f} ({:.3f} to {:.3f})".format(*geometric_interval(r))
            for r in zip(*ratios, strict=True)
        )
        print(f"{name}: benchbed ÷ script {script}; statistics on ÷ off {stats}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve_script(sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
    else:
        main()
