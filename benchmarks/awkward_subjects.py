"""Subjects whose true speed a short or careless measurement gets wrong, for calibrate_truth.py.

Each has a plain variant and an awkward one. `SAMPLES_A_STEP` holds the count made by hand.
"""

import gc
import itertools
import queue
import tempfile
import threading
import time

import numpy as np

import benchbed

BATCH = 32
SAMPLES_A_STEP = {("micro_batches", "awkward"): 4 * BATCH, ("stated_samples", "awkward"): 4 * BATCH}


def variants(backend):
    return benchbed.subject(backend=backend, batch_size=BATCH, variant=["plain", "awkward"])


def sleeper(seconds_of_step, **options):
    """A step that sleeps for `seconds_of_step(number, batch)`."""
    weight, numbers = np.ones(8), itertools.count(1)

    def step(batch=None):
        time.sleep(seconds_of_step(next(numbers), batch))
        weight[...] -= 1e-6
        return float(weight @ weight)

    return benchbed.Step(step, [weight], **options)


@variants("numpy")
def pause_every_200_steps(batch_size, variant):
    pause_s = 0.3 if variant == "awkward" else 0
    return sleeper(lambda number, _: 0.002 + pause_s * (number % 200 == 0))


@variants("numpy")
def pause_every_3_steps(batch_size, variant):
    pause_s = 0.003 if variant == "awkward" else 0
    return sleeper(lambda number, _: 0.002 + pause_s * (number % 3 == 0))


@variants("numpy")
def pause_by_the_clock(batch_size, variant):
    last_saved = time.time()

    def seconds(*_):
        nonlocal last_saved
        if variant == "plain" or time.time() - last_saved < 0.3:
            return 0.002
        last_saved = time.time()
        return 0.1

    return sleeper(seconds)


@variants("numpy")
def slow_restart(batch_size, variant):
    class Loader:
        def __iter__(self):
            time.sleep(0.5 if variant == "awkward" else 0)
            return iter([np.zeros((batch_size, 4))] * 400)

    return sleeper(lambda *_: 0.002, batches=Loader())


@variants("numpy")
def prefetching_thread(batch_size, variant):
    ready = queue.Queue(4)

    def read():
        while True:
            time.sleep(0.004 if variant == "awkward" else 0.001)
            ready.put(np.zeros((batch_size, 4)))

    threading.Thread(target=read, daemon=True).start()
    return sleeper(lambda *_: 0.002, batches=(ready.get() for _ in itertools.count()))


@variants("numpy")
def sorted_by_length(batch_size, variant):
    lengths = np.linspace(10, 400, 1000).astype(int)
    if variant == "plain":
        np.random.shuffle(lengths)
    batches = [np.zeros((batch_size, length)) for length in lengths]
    return sleeper(lambda _, batch: 1e-5 * batch.shape[1], batches=batches)


@variants("numpy")
def keeps_getting_slower(batch_size, variant):
    growth_s = 2e-6 if variant == "awkward" else 0
    return sleeper(lambda number, _: 0.001 + growth_s * number)


def lists_of_micro_batches(batch_size, variant):
    return [[np.zeros((batch_size, 4))] * (4 if variant == "awkward" else 1)] * 10


@variants("numpy")
def micro_batches(batch_size, variant):
    batches = lists_of_micro_batches(batch_size, variant)
    return sleeper(lambda _, batch: 0.001 + 0.0005 * len(batch), batches=batches)


@variants("numpy")
def stated_samples(batch_size, variant):
    return sleeper(
        lambda _, batch: 0.001 + 0.0005 * len(batch),
        batches=lists_of_micro_batches(batch_size, variant),
        samples=lambda batch: sum(map(len, batch)),
    )


def trainer(model, loss_of, after_step=lambda number, optimizer: None, **options):
    import torch

    optimizer, numbers = torch.optim.AdamW(model.parameters(), 1e-4), itertools.count(1)

    def step(batch=None):
        optimizer.zero_grad()
        loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        after_step(next(numbers), optimizer)
        return loss

    return benchbed.Step(step, model, **options)


def mlp_trainer(batch_size, after_step):
    import torch
    from torch import nn

    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    inputs, targets = torch.randn(64, batch_size, 256), torch.randn(64, batch_size, 10)
    return trainer(
        model,
        lambda batch: nn.functional.mse_loss(model(batch[0]), batch[1]),
        lambda number, optimizer: after_step(number, model, optimizer),
        batches=list(zip(inputs, targets, strict=True)),
    )


@variants("torch")
def torch_checkpoint_and_validation(batch_size, variant):
    import torch

    held_out = torch.randn(40_000, 256)

    def after_step(number, model, optimizer):
        if variant == "awkward" and number % 200 == 0:
            with torch.no_grad(), tempfile.TemporaryFile() as file:
                for rows in held_out.split(1000):
                    model(rows)
                torch.save([model.state_dict(), optimizer.state_dict()], file)

    return mlp_trainer(batch_size, after_step)


@variants("torch")
def torch_manual_collection(batch_size, variant):
    def after_step(number, *_):
        if variant == "awkward" and number % 100 == 0:
            gc.collect()

    return mlp_trainer(batch_size, after_step)


@variants("torch")
def torch_denormals(batch_size, variant):
    import torch

    model = torch.nn.Linear(64, 64)
    inputs = torch.randn(batch_size, 64) * (1e-39 if variant == "awkward" else 1)
    targets = torch.randn(batch_size, 64)
    return trainer(model, lambda _: (model(inputs) - targets).square().mean())


@variants("torch")
def torch_time_major(batch_size, variant):
    import torch
    from torch import nn

    model = nn.LSTM(16, 32, batch_first=variant == "plain")
    shape = (batch_size, 12, 16) if variant == "plain" else (12, batch_size, 16)
    batches = list(torch.randn(20, *shape))
    return trainer(model, lambda batch: (model(batch)[0] - 0.5).square().mean(), batches=batches)


@variants("torch")
def torch_loader_process(batch_size, variant):
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    data = TensorDataset(torch.randn(100 * batch_size, 256), torch.randn(100 * batch_size, 10))
    options = {}
    if variant == "awkward":
        options = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10))
    return trainer(
        model,
        lambda batch: nn.functional.mse_loss(model(batch[0]), batch[1]),
        batches=DataLoader(data, batch_size, shuffle=True, **options),
    )


@variants("jax")
def jax_many_weights(batch_size, variant):
    import jax
    import jax.numpy as jnp

    inputs, targets = jnp.asarray(np.random.randn(2, batch_size, 256))
    frozen = {f"layer {n}": jnp.ones(4) for n in range(1000 if variant == "awkward" else 1)}
    state = {"weight": jnp.zeros((256, 256)), "frozen": frozen}

    @jax.jit
    def update(weight):
        loss, gradient = jax.value_and_grad(lambda w: ((inputs @ w - targets) ** 2).mean())(weight)
        return weight - 1e-3 * gradient, loss

    def step():
        state["weight"], loss = update(state["weight"])
        return loss

    return benchbed.Step(step, lambda: state)
