"""Does `tune` find what is there?

python benchmarks/calibrate_tune.py knee       ten searches of a planted speed curve
python benchmarks/calibrate_tune.py accuracy   its choice for 97% on MNIST, against a full grid
python benchmarks/calibrate_tune.py memory     a convnet's largest batch on a GPU, and 200 steps
"""

import argparse
import itertools
import math
import tempfile
import time
from pathlib import Path

import numpy as np

import benchbed
from benchbed.search.accuracy import SEEDS, AccuracySearch
from benchbed.search.tries import Tries
from benchbed.store.folder import RunFolder
from benchbed.supervisor.host import Host
from benchbed.supervisor.stretches import round_length
from benchbed.sweep.options import read_sweep
from benchbed.sweep.plan import plan
from benchbed.sweep.runner import begin_run

SIZES, RATES = [64, 128, 256, 512, 1024], [0.001, 0.002, 0.004, 0.008, 0.016]


@benchbed.subject(backend="numpy", batch_size=8)
def knee_at_128(batch_size):
    matrix, weight = np.random.rand(max(128, batch_size), 256), np.random.rand(256, 256)

    def step():
        weight[0, 0] += 1
        return (matrix @ weight)[0, 0]

    return benchbed.Step(step, [weight])


@benchbed.subject(backend="torch", batch_size=32)
def convnet(device, batch_size):
    import torch
    from torch import nn

    layers = [nn.Conv2d(3, 64, 3, 2), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, 2)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    images = torch.randn(batch_size, 3, 96, 96, device=device)

    def step():
        optimizer.zero_grad()
        loss = model(images).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return benchbed.Step(step, model)


def knee(folder):
    found = [
        benchbed.tune(knee_at_128, threads=1, seconds=0.1, out=folder / str(i)) for i in range(10)
    ]
    print("recommended:", [int(frame.recommended_batch_size[0]) for frame in found])


def memory(folder):
    options = {"device": "gpu", "memory_limit": "4GiB", "timeout": 10}
    row = benchbed.tune(convnet, out=folder / "search", **options).iloc[0]
    tries = benchbed.load(folder / "search")
    failed = tries.query("status == 'out-of-memory'").batch_size.min()
    print(f"largest {row.largest_batch_size} in {row.tries} tries; {failed} does not fit")
    seconds = 220 * tries.step_s.max()
    options |= {"batch_size": int(row.largest_batch_size), "seconds": seconds, "rounds": 1}
    again = benchbed.run(convnet, out=folder / "again", **options).iloc[0]
    print(f"at that size: {again.status}, {again.steps:.0f} steps")


def accuracy(folder):
    options = {"backend": "torch", "weights": "dense", "threads": 1, "device": "cpu", "epochs": 8}
    began = time.monotonic()
    row = benchbed.tune(target_accuracy=0.97, out=folder / "search", **options).iloc[0]
    search_s, began = time.monotonic() - began, time.monotonic()
    choice = row.recommended_batch_size, row.recommended_learning_rate
    print(f"tune: {choice} after {row.tries} tries and {search_s:.0f} s", flush=True)
    sizes, rates = sorted({*SIZES, int(choice[0])}), sorted({*RATES, float(choice[1])})
    with Host(read_sweep(None, options | {"stats": False, "batch_size": 100})) as host:
        keeper = begin_run(run := RunFolder(folder / "grid"), host, [], {}, is_search=True)
        tries = Tries(host, run, keeper, round_length(host.sweep))
        grid = AccuracySearch(tries, plan(host)[0], sizes, rates, 60_000)
        points = list(itertools.product(range(len(sizes)), range(len(rates))))
        for point, seed in itertools.product(points, range(SEEDS)):
            grid.try_point(point, seed, math.inf)
    costs = {(sizes[a], rates[b]): grid.cost((a, b)) for a, b in points}
    best = min(costs, key=costs.get)
    print(f"grid: {best} after {SEEDS * len(points)} tries and {time.monotonic() - began:.0f} s")
    print(f"tune's choice ÷ the grid's best: {costs[choice] / costs[best]:.2f}")


if __name__ == "__main__":
    parts = {"knee": knee, "memory": memory, "accuracy": accuracy}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    chosen = parts[parser.parse_args().part]
    with tempfile.TemporaryDirectory() as scratch:
        chosen(Path(scratch))
