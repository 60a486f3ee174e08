"""Users' steps with one fault each, and honest ones to set beside them."""

import threading
import time

import numpy as np

import benchbed


def regression(batch_size=32, each_step=lambda: None, rate=0.01, batches=None):
    inputs, weight = np.random.randn(batch_size, 64), np.zeros(64)
    targets = inputs @ np.random.randn(64)

    def step(batch=None):
        each_step()
        errors = inputs @ weight - targets
        weight[...] -= rate * inputs.T @ errors / batch_size
        return np.mean(errors**2)

    return benchbed.Step(step, {"weight": weight}, batches=batches)


numpy_subject = benchbed.subject(backend="numpy")


@benchbed.subject(backend="numpy", batch_size=[8, 16], rate=0.01, shape=[(2, 3)], kind="a")
def honest(batch_size, rate, shape, kind, device):
    assert (shape, type(rate), type(kind), device) == ((2, 3), float, str, "cpu")
    return regression(batch_size, rate=rate)


@numpy_subject
def never_steps():
    return regression(rate=0)


@numpy_subject
def nan():
    return regression(rate=1e200)


@numpy_subject
def mistaken():
    return regression(each_step=lambda: {}["absent"])  # the line to blame


@numpy_subject
def returns_nothing():
    return benchbed.Step(lambda: None, [np.ones(2)])


@numpy_subject
def one_frozen():
    step = regression()
    return benchbed.Step(step.run, step.weights | {"forgotten": np.ones(3)})


@numpy_subject
def accumulates():
    step, calls = regression(), iter(range(1, 10**9))
    return benchbed.Step(lambda: step.run() if next(calls) % 40 == 0 else 1.0, step.weights)


@numpy_subject
def finishes_later():
    weight = np.zeros(2)

    def step():
        threading.Timer(0.01, np.add, (weight, 1, weight)).start()
        time.sleep(0.002)
        return 1.0

    return benchbed.Step(step, [weight])


@numpy_subject
def learns_while_predicting():
    step = regression()
    return benchbed.Step(step.run, step.weights, trains=False)


class Loader:
    def __init__(self, lengths, seconds=0):
        self.lengths, self.seconds = lengths, seconds

    def __iter__(self):
        for length in self.lengths:
            time.sleep(self.seconds)
            yield np.zeros((length, 3)), np.zeros(length)


@numpy_subject
def slow_loader():
    return regression(batches=Loader([4] * 9, 0.003))


@benchbed.subject(backend="numpy", batch_size=10)
def short_last_batch(batch_size):
    return regression(batches=Loader([10, 10, 10, 3]))


@benchbed.subject(backend="numpy", batch_size=500)
def ignores_batch_size(batch_size):
    return regression(batch_size, batches=list(Loader([4] * 9)))


@numpy_subject
def runs_dry():
    return regression(batches=iter(Loader([4] * 5)))


@numpy_subject
def leaks():
    kept = []
    return regression(each_step=lambda: (kept.append(np.ones(4096)), time.sleep(0.002)))  # a leak


@numpy_subject
def allocates():
    return regression(each_step=lambda: np.ones(2**17))  # a MiB a step


@benchbed.subject(backend="numpy", pause=0.0)
def predicts(pause):
    weight, calls = np.ones((8, 8)), iter(range(1, 10**9))

    def call():
        if pause and next(calls) % 50 == 0:
            time.sleep(pause)
        return weight @ weight

    return benchbed.Step(call, [weight], trains=False)


@benchbed.subject(backend="numpy", batch_size=16, bytes_a_sample=0, knee=0)
def sized(batch_size, bytes_a_sample, knee):
    """Each step takes the same time up to the knee, and in proportion beyond it."""
    held = np.ones(batch_size * bytes_a_sample, np.uint8)
    seconds = 0.005 * max(1, batch_size / knee) if knee else 0.001
    return regression(each_step=lambda: (held, time.sleep(seconds)))


@benchbed.subject(backend="numpy", fault="none", side="device")
def differs_from_its_twin(fault, side):
    """A test gives the twin the other side, since it has no second device."""
    on_device = side == "device"
    if fault == "needs a gpu" and not on_device:
        raise RuntimeError("no such operator on the CPU")
    inputs, weight = np.random.randn(64, 16), np.random.default_rng(int(on_device)).normal(size=16)
    targets = inputs @ np.random.randn(16)
    if fault == "unpaired" and on_device:
        targets = np.roll(targets, 1)
    unseeded = np.random.default_rng()

    def step():
        errors = inputs @ weight - targets
        noise = 30 * unseeded.normal(size=16) if fault == "unseeded" else 0
        weight[...] -= 0.05 * (inputs.T @ errors / 64 + noise)
        return np.mean(errors**2)

    return benchbed.Step(step, [weight])
