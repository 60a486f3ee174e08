"""Users' steps whose true speed is known exactly.

Most of them run on a made-up clock, which the step itself advances. A thousand steps of 10 ms then
take no real time, and the machine's noise cannot reach the figures.
"""

import itertools

import numpy as np

import benchbed
from benchbed.subjects.step import feed, runner
from benchbed.subjects.user import stepper

now = 0.0


def spend(seconds):
    global now
    now += seconds


def clocked(seconds_of_step, **options):
    runner.perf_counter = stepper.perf_counter = feed.perf_counter = lambda: now
    weight, numbers = np.ones(8), itertools.count(1)

    def step(batch=None):
        spend(seconds_of_step(next(numbers), batch))
        weight[...] -= 1e-6
        return float(weight @ weight)

    return benchbed.Step(step, [weight], **options)


class Loader:
    """It has no length, so the end of a pass must be seen."""

    def __init__(self, batches, restart_s=0):
        self.batches, self.restart_s = batches, restart_s

    def __iter__(self):
        spend(self.restart_s)
        return iter(self.batches)


@benchbed.subject(backend="numpy", batch_size=32, every=0)
def pauses(batch_size, every):
    """The pauses add a quarter to its time."""
    return clocked(lambda n, _: 0.01 * (1 + (every / 4 if every and n % every == 0 else 0)))


@benchbed.subject(backend="numpy", batch_size=32, restart_s=0.0, length=400)
def restarts(batch_size, restart_s, length):
    batches = Loader([np.zeros((batch_size, 2))] * length, restart_s)
    return clocked(lambda *_: 0.005, batches=batches)


@benchbed.subject(backend="numpy", batch_size=8, order=["shuffled", "rising", "falling"])
def lengths(batch_size, order):
    sizes = np.linspace(10, 400, 1000).astype(int)[:: -1 if order == "falling" else 1]
    if order == "shuffled":
        np.random.shuffle(sizes)
    batches = Loader([np.zeros((batch_size, size)) for size in sizes])
    return clocked(lambda _, batch: 5e-5 * batch.shape[1], batches=batches)


@benchbed.subject(backend="numpy", batch_size=16)
def checkpoints(batch_size):
    """Without its pause, every batch size would be equally fast."""
    return clocked(lambda n, _: batch_size * 1e-5 + 0.5 * (n % 200 == 0))


@benchbed.subject(backend="numpy", batch_size=16, knee=128)
def levels_off(batch_size, knee):
    return clocked(lambda *_: 1e-5 * max(batch_size, knee))


@benchbed.subject(backend="numpy", batch_size=32, last_update=10**9, every=1)
def stops_updating(batch_size, last_update, every):
    step, numbers = clocked(lambda *_: 0.01), itertools.count(1)

    def run():
        number = next(numbers)
        if number <= last_update and number % every == 0:
            return step.run()
        spend(0.01)
        return 8.0

    return benchbed.Step(run, step.weights)


@benchbed.subject(backend="numpy", batch_size=8, parts=[1, 4], stated=False, width=2)
def micro_batches(batch_size, parts, stated, width):
    def count(batch):
        spend(1)  # counting is no part of the step
        return sum(map(len, batch))

    counts = {"samples": count, "tokens": 100 * parts} if stated else {}
    batches = [[np.zeros((batch_size, 2))] * parts] * 5
    return clocked(lambda *_: 0.005 * width, batches=batches, **counts)


@benchbed.subject(backend="numpy", batch_size=32, last=500)
def ends(batch_size, last):
    def seconds(number, _):
        assert number <= last, "the schedule has ended"
        return 0.01

    return clocked(seconds)


@benchbed.subject(backend="numpy", batch_size=32)
def decays(batch_size):
    return clocked(lambda number, _: 0.002 + 1e-5 * number)
