"""What does benchbed itself cost, and does that grow with the size of a sweep?

python benchmarks/scaling.py [overhead] [sweep] [report]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np
import psutil

from benchbed.store.folder import RunFolder
from benchbed.supervisor.groups import add_round
from benchbed.supervisor.host import Host
from benchbed.supervisor.member import new_record
from benchbed.sweep.options import read_sweep
from benchbed.sweep.plan import plan

BENCHBED = [sys.executable, "-m", "benchbed"]
REFERENCE = Path(__file__).parents[1] / "results/reference/default-cpu"


def overhead(folder: Path) -> None:
    """Seconds a case and round of the default sweep, beyond imports, compiling and timed work."""
    costs: dict[str, list[float]] = {}
    with Host(read_sweep(None, {"device": "cpu", "seconds": 0.1})) as host:
        for case in plan(host):
            record, began = new_record(host, case), time.monotonic()
            for _ in range(3):
                add_round(host, record)
            work = sum(
                r.compile_s + r.first_predict_s + sum(r.block_seconds) for r in record.rounds
            )
            assert record.status == "ok", record.reason
            costs.setdefault(case.backend, []).append((time.monotonic() - began - work) / 3)
    for backend, seconds in costs.items():
        print(f"{backend}: {np.mean(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")


def sweep(folder: Path) -> None:
    """The driver's memory and its cost a case, from the first record to the last."""
    random = np.random.default_rng(0)
    np.savez(folder / "tiny.npz", X=random.random((60, 4)), y=np.arange(60) % 2)
    for count in (100, 1000):
        out = folder / f"sweep-{count}"
        flags = "--backend numpy --weights dense --hidden 4 --batch-size 10 --seconds 0.001"
        command = [*BENCHBED, "run", *flags.split(), "--rounds=1", "--no-stats", f"--out={out}"]
        command += [f"--data={folder / 'tiny.npz'}", "--seed=" + ",".join(map(str, range(count)))]
        with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as driver:
            lines = (line for line in driver.stderr if b" left " in line)
            seen = [(time.monotonic(), driver.memory_info().rss >> 20) for _ in lines]
        (start, first), (end, last) = seen[0], seen[-2]
        print(f"{count} cases: {(end - start) / (count - 2):.3f} s a case, {first} → {last} MiB")


def report(folder: Path) -> None:
    """Loading and reporting copies of the reference run's records, under other seeds."""
    source = RunFolder(REFERENCE)
    manifest, records = source.read_manifest(), list(source.records([], print))
    for count in (1000, 10_000):
        run = RunFolder(folder / f"report-{count}")
        run.write_manifest(msgspec.structs.replace(manifest, cases=[]))
        (run.path / "cases").mkdir()
        for index in range(count):
            record = records[index % len(records)]
            seed = index // len(records)
            case = msgspec.structs.replace(record.case, seed=seed)
            # Groups of its own for each copy, since no real group has thousands of members.
            rounds = [msgspec.structs.replace(r, group=f"{r.group} {seed}") for r in record.rounds]
            copy = msgspec.structs.replace(record, case=case, id=case.id, rounds=rounds)
            (run.path / f"cases/{case.id}.json").write_bytes(msgspec.json.encode(copy))
        began = time.monotonic()
        child = subprocess.Popen([*BENCHBED, "report", run.path, f"--out={folder / 'page.html'}"])
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        print(f"{count} cases: {time.monotonic() - began:.1f} s, {usage.ru_maxrss >> 10} MiB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (overhead, sweep, report)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    chosen = parser.parse_args().parts
    with tempfile.TemporaryDirectory() as scratch:
        for name in chosen:
            parts[name](Path(scratch))
