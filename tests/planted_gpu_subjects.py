"""Users' steps whose faults show on a GPU alone."""

import numpy as np

import benchbed


def spoiled(labels, fault, roll):
    return {"unpaired": roll(labels, 1), "zeroed": 0 * labels}.get(fault, labels)


@benchbed.subject(backend="torch", batch_size=128, fault="none")
def convnet(device, batch_size, fault):
    import torch
    from torch import nn

    device = torch.device("cpu") if fault == "left on the cpu" else device
    torch.backends.cuda.matmul.allow_tf32 = fault == "tf32"
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(4)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.1), nn.Linear(2048, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    where = {"device": device} if fault in ("data on the device", "own generator") else {}
    if fault == "own generator":
        where["generator"] = torch.Generator(device).manual_seed(0)
    labels = torch.randint(10, (4, batch_size), **where)
    images = torch.randn(10, 3, 32, 32, **where)[labels]

    def step(batch):
        inputs, labels = (part.to(device) for part in batch)
        if labels.is_cuda:
            labels = spoiled(labels, fault, torch.roll)
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=fault == "autocast"):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        if fault == "item":
            loss.item()
        return loss

    return benchbed.Step(step, model, batches=list(zip(images, labels, strict=True)))


@benchbed.subject(backend="jax", batch_size=128, fault="none")
def jax_model(device, batch_size, fault):
    import jax

    inputs = np.random.randn(batch_size, 32).astype("float32")
    labels = inputs[:, :10].argmax(axis=1)
    if device.platform == "gpu":
        labels = spoiled(labels, fault, np.roll)
    state = {"weight": jax.random.normal(jax.random.key(0), (32, 10)) / 10}
    targets = jax.nn.one_hot(labels, 10)
    gradient = jax.jit(
        jax.value_and_grad(lambda w: -(jax.nn.log_softmax(inputs @ w) * targets).mean())
    )

    def step():
        loss, slope = gradient(state["weight"])
        state["weight"] -= slope
        return loss

    return benchbed.Step(step, lambda: state)


@benchbed.subject(backend="torch", batch_size=128, fault="none")
def graphed(device, batch_size, fault):
    """A CUDA graph writes every step's loss to the same memory."""
    import torch

    assert device.type == "cuda", "a graph needs a GPU, so there is no twin"
    weight, count = torch.ones(8, device=device), torch.zeros((), device=device)
    bad_step = 20 if fault == "one bad loss" else -1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        count += 1
        weight -= 1e-5
        loss = weight.sum() / (count - bad_step).abs().clamp(max=1)

    def step(batch):
        graph.replay()
        return loss

    masks = [torch.ones(batch_size, 5, device=device)] * 3
    return benchbed.Step(step, [weight, count], batches=masks, tokens=lambda mask: mask.sum())
