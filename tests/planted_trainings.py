"""Versions of one training: honest ones, altered ones, and some with a silent bug."""

import copy
import time
from unittest import mock

import numpy as np

import benchbed
from benchbed.observer.levers import Lever

ROWS, FEATURES, CLASSES = 64, 12, 4


@benchbed.subject(backend="torch", batch_size=16, variant="plain")
def torch_model(batch_size, variant):
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    changes = set(variant.split("+"))
    inputs = torch.randn(ROWS, FEATURES)
    data = TensorDataset(inputs, inputs[:, :CLASSES].argmax(1))
    if "other start" in changes:
        torch.rand(1)
    width = 48 if "wider" in changes else 32
    norm = nn.BatchNorm1d(width) if "batch norm" in changes else nn.LayerNorm(width)
    dropout = nn.Dropout(0.5 if "more dropout" in changes else 0.2)
    if "dropout by channel" in changes:
        dropout = nn.Dropout1d(0.2)
    if "dropout by hand" in changes:
        dropout.forward = lambda hidden: hidden * torch.empty_like(hidden).bernoulli_(0.8) / 0.8
    model = nn.Sequential(
        nn.Linear(FEATURES, width), norm, nn.ReLU(), dropout, nn.Linear(width, CLASSES)
    )
    model[0].requires_grad_("frozen" not in changes)
    model[0].weight.data *= 3 if "larger start" in changes else 1
    norm.weight.data *= 5 if "larger gain" in changes else 1
    if "symmetric" in changes:
        nn.init.constant_(model[0].weight, float(model[0].weight.detach().std()))
    model.train("eval" not in changes)
    if "frozen norm" in changes:
        norm.requires_grad_(False).eval()
    optimizer = torch.optim.AdamW(
        model[:-1].parameters() if "forgotten head" in changes else model.parameters(),
        lr=0.01,
        eps=1e-4 if "epsilon" in changes else 1e-8,
        weight_decay=0.0 if "no decay" in changes else 0.01,
        fused="fused" in changes or None,
    )
    if changes & {"sgd", "penalty"}:
        optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.01 * ("sgd" in changes))
    decay_step = 8 if "early decay" in changes else 12
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [decay_step])
    scaler = torch.amp.GradScaler("cpu", enabled=bool(changes & {"scaler", "overflow"}))
    forward = torch.compile(model, backend="aot_eager") if "compiled" in changes else model
    parts = 4 if changes & {"accumulation", "undivided"} else 1
    factor = {"undivided": 1, "ascent": -1, "zero": 0}.get(variant, 1 / parts)

    def step(batch):
        inputs, labels = (part[:-2] for part in batch) if "dropped rows" in changes else batch
        if "extra pass" in changes and schedule.last_epoch == 6:
            list(loader)
        if "other noise" in changes:
            torch.rand(1)
        if changes & {"noise", "other noise"}:
            inputs = inputs + torch.randn_like(inputs)
        if "late fault" in changes and schedule.last_epoch >= 10:
            labels = labels.roll(1)
        if "stale" not in changes:
            optimizer.zero_grad(set_to_none="zeroed in place" not in changes)
        for some, their_labels in zip(inputs.chunk(parts), labels.chunk(parts), strict=True):
            with torch.autocast("cpu", torch.bfloat16, enabled="bfloat16" in changes):
                loss = nn.functional.cross_entropy(forward(some), their_labels)
            if "penalty" in changes:
                loss = loss + 0.005 * sum(weight.square().sum() for weight in model.parameters())
            scaler.scale(factor * loss).backward()
        if "overflow" in changes and schedule.last_epoch % 2:
            model[0].bias.grad[0] = float("inf")
        scaler.step(optimizer)
        scaler.update(1024.0)
        schedule.step()
        return loss

    loader = DataLoader(data, batch_size, shuffle=True)
    average = copy.deepcopy(model).requires_grad_(False)
    return benchbed.Step(step, [model, average] if "average" in changes else model, batches=loader)


def regression(start_seed=0):
    inputs = np.random.default_rng(1).normal(size=(ROWS, FEATURES)).astype("float32")
    start = np.random.default_rng(start_seed).normal(size=FEATURES).astype("float32")
    return inputs, inputs[:, 0], start


@benchbed.subject(backend="numpy", variant="plain")
def numpy_port(variant):
    inputs, targets, weight = regression(2 if variant == "other start" else 0)
    rate = 0.06 if variant == "faster rate" else 0.05

    def step():
        errors = inputs @ weight - targets
        weight[...] -= rate * 2 * (inputs.T @ errors) / ROWS
        return np.mean(errors**2) * (ROWS if variant == "sum" else 1)

    return benchbed.Step(step, [weight], samples=ROWS)


@benchbed.subject(backend="jax", variant="plain")
def jax_port(variant):
    import jax

    inputs, targets, start = regression()
    state = {"weight": jax.numpy.asarray(start), "steps": 0}
    dtype = "bfloat16" if variant == "bfloat16" else "float32"

    @jax.jit
    @jax.value_and_grad
    def gradient(weight):
        outputs = jax.numpy.asarray(inputs, dtype) @ weight.astype(dtype)
        return ((outputs.astype("float32") - targets) ** 2).mean()

    def step():
        loss, slope = gradient(state["weight"])
        state["steps"] += 1
        has_decayed = variant == "early decay" and state["steps"] > 8
        state["weight"] -= (0.025 if has_decayed else 0.05) * slope
        return loss

    return benchbed.Step(step, lambda: state, samples=ROWS)


@benchbed.subject(backend="numpy", batch_size=8, result="accuracy")
def scored(batch_size, result):
    """Its accuracy reaches 1 after five passes."""
    seen = np.zeros(1)

    def step(batch):
        seen[...] += len(batch)
        return 1 / seen[0]

    def score():
        return {"accuracy": min(1, seen[0] / 8000), "percent": 97.0, "nothing": None}[result]

    batches = list(np.zeros((1600 // batch_size, batch_size, 2)))
    return benchbed.Step(step, [seen], batches=batches, score=score, samples=len)


@benchbed.subject(backend="torch", loading_s=0.0)
def sleepy(loading_s):
    """Its time goes to sleeps: one for each row that is loaded, and one for each that is used."""
    import torch

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 512

        def __getitem__(self, index):
            time.sleep(loading_s)
            return torch.full((4,), index / 512)

    class Model(torch.nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) + 0 * nap(len(inputs))

    def nap(rows):
        time.sleep(rows * 0.0005)
        return rows

    model = Model(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(batch):
        optimizer.zero_grad()
        loss = (model(batch) - 1).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return benchbed.Step(step, model, batches=torch.utils.data.DataLoader(Rows(), 8), samples=len)


def planted_lever(name, wrapper):
    return Lever(
        name=f"planted_trainings:{name}",
        library="torch",
        is_used=lambda _: False,
        apply=lambda site: site.wrap_models(wrapper),
        lines=f"# {name}",
        rivals="planted",
    )


SKIPS = planted_lever("SKIPS", lambda call: lambda inputs: call(inputs[:2]))
HURRIES = planted_lever("HURRIES", mock.patch("time.sleep", lambda _: None))
CRASHES = planted_lever("CRASHES", lambda call: lambda inputs: 1 / 0)
HANGS = planted_lever("HANGS", lambda call: lambda inputs: time.sleep(600))


def watched(model, loss, trained=None, before_update=lambda: None):
    """The layers that each finding would name after a few steps in this process."""
    import torch

    from benchbed.observer.torch.symptoms import watch_symptoms

    weights = dict(model.named_parameters())
    start = copy.deepcopy(weights)
    optimizer = torch.optim.SGD((trained or model).parameters(), 0.1)
    with watch_symptoms(weights, model) as watch:
        for step in range(16):
            model.zero_grad()
            loss(torch.randn(8, 4), step).backward()
            before_update()
            optimizer.step()
            if watch.has_seen_enough:
                break
        seen = watch.symptoms()
    unmoved = {name for name in weights if torch.equal(weights[name], start[name])}
    found = {
        "unmoved": unmoved - set(seen["may_rest"]),
        "zero-gradients": seen["zero_gradients"],
        "eval-mode": seen["in_eval_mode"],
    }
    return {
        code: sorted({name.split(".")[0] for name in names})
        for code, names in found.items()
        if names
    }


def watched_habits():
    """Honest habits and their faulty twins. Models are lists, so a layer's name is its place."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    found = {}

    def stack(count):
        return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))

    layers = nn.ModuleList(stack(3))
    for name, loss in {
        "experts chosen by row": lambda x, _: layers[0](x[:3]).sum() + layers[1](x[3:]).sum(),
        "experts chosen by step": lambda x, step: layers[step // 5 % 2](x).sum(),
        "skipped last layer": lambda x, step: layers[1](layers[0](x[step % 4 :])).mean(),
    }.items():
        found[name] = watched(layers, loss)

    critic = stack(1)
    found["cancelled bias"] = watched(critic, lambda x, _: (critic(x) - critic(x + 1)).mean())
    found["loss times zero"] = watched(critic, lambda x, _: 0 * critic(x).mean())

    probe = nn.ModuleList([nn.TransformerEncoderLayer(4, 1, 4), nn.Linear(4, 1)])

    def probe_loss(inputs, _):
        return probe[1](torch.no_grad()(probe[0])(inputs)).square().mean()

    found["linear probe"] = watched(probe, probe_loss, trained=probe[1])
    found["optimised under no_grad"] = watched(probe, probe_loss)

    student = stack(1).append(nn.Dropout())
    student[0].bias.register_hook(lambda gradient: 1e-7 * gradient)  # as before a batch norm
    teacher = copy.deepcopy(student).eval()
    pair = nn.ModuleList([student, teacher])

    def pair_loss(inputs, _):
        return (student(inputs) - torch.no_grad()(teacher)(inputs)).square().mean()

    def follow():
        teacher[0].weight.data.lerp_(student[0].weight.data, 0.1)

    found["teacher"] = watched(pair, pair_loss, before_update=follow)
    found["teacher that never follows"] = watched(pair, pair_loss)
    student.eval()
    found["student in eval"] = watched(pair, pair_loss, before_update=follow)

    two = stack(2)

    def whole(inputs, _):
        return two(inputs).square().mean()

    def first(inputs, _):
        return two[0](inputs).square().mean()

    found["some gradients dropped"] = watched(two, whole, before_update=two[1].zero_grad)
    found["all gradients dropped"] = watched(two, whole, before_update=two.zero_grad)
    found["unused layer"] = watched(two, first, trained=two[0])
    two[1].optimizer = torch.optim.SGD(two[1].parameters(), 0.1)
    found["layer that waits for its turn"] = watched(two, first, trained=two[0])
    found["optimiser that never steps"] = watched(two, whole, trained=two[0])
    return found
