"""Plain torch loops that know nothing of benchbed: python loops.py LOOP BATCH_SIZE"""

import itertools
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

LOOP, BATCH = sys.argv[1], int(sys.argv[2])
LENGTH = 5


def mlp(outputs=1):
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, outputs))


def adam(*models):
    return torch.optim.Adam([weight for model in models for weight in model.parameters()])


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def loader(rows=4 * BATCH, **options):
    return DataLoader(TensorDataset(torch.randn(rows, 4)), BATCH, **options)


def forever(batches):
    while True:
        yield from batches


def random_batches():
    return (torch.randn(BATCH, 4) for _ in itertools.count())


class Language(nn.Module):
    def __init__(self, is_recurrent):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 4), nn.Linear(4, 20)
        self.lstm = nn.LSTM(4, 4) if is_recurrent else None

    def forward(self, input_ids, attention_mask=None):
        hidden = self.embedding(input_ids)
        return self.head(self.lstm(hidden)[0] if self.lstm else hidden)


def accumulation():
    model = mlp()
    optimizer = adam(model)
    for index, inputs in enumerate(random_batches()):
        model(inputs).square().mean().backward()
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()


def short_last_batch_and_evaluation():
    model, train, held_out = mlp(), loader(3 * BATCH + 2), loader(2 * BATCH)
    optimizer = adam(model)
    while True:
        for (inputs,) in train:
            update(optimizer, model(inputs).square().mean())
        for (inputs,) in held_out:
            model(inputs).mean().item()  # gradients are left on, as many scripts leave them


def gan(batches=None):
    generator, critic = mlp(4), mlp()
    generator_optimizer, critic_optimizer = adam(generator), adam(critic)
    for real in batches or random_batches():
        fake = generator(torch.randn(len(real), 4))
        critic_optimizer.zero_grad()
        critic(real).square().mean().backward()
        (critic(fake.detach()) - 1).square().mean().backward()
        critic_optimizer.step()
        update(generator_optimizer, critic(fake).square().mean())


def gan_with_loader():
    gan(inputs for (inputs,) in forever(loader()))


def gan_with_short_last_batch():
    gan(inputs for (inputs,) in forever(loader(20)))


def gan_with_slow_generator():
    generator, critic = mlp(4), mlp()
    generator_optimizer, critic_optimizer = adam(generator), adam(critic)
    for index, (real,) in enumerate(forever(loader())):
        fake = generator(torch.randn(BATCH, 4))
        update(critic_optimizer, (critic(fake.detach()) + critic(real) - 1).square().mean())
        if index % 3 == 0:
            update(generator_optimizer, critic(generator(torch.randn(BATCH, 4))).square().mean())


def never_updates():
    model = mlp()
    optimizer = adam(model)
    for inputs in random_batches():
        optimizer.zero_grad()
        model(inputs).mean().backward()


def siamese(batches=None):
    model = mlp()
    optimizer = adam(model)
    for inputs in batches or random_batches():
        update(optimizer, (model(inputs) - model(inputs + 1)).square().mean())


def siamese_with_loader():
    siamese(inputs for (inputs,) in forever(loader()))


def part_of_each_batch():
    model = mlp()
    optimizer = adam(model)
    for (inputs,) in forever(loader()):
        update(optimizer, model(inputs[:2]).square().mean())


def time_major_by_hand():
    model = Language(is_recurrent=True)
    while True:
        model.zero_grad()
        model(torch.randint(20, (LENGTH, BATCH))).square().mean().backward()
        for weight in model.parameters():
            weight.data.add_(weight.grad, alpha=-0.01)


def padded():
    model = Language(is_recurrent=False)
    optimizer, mask = adam(model), torch.ones(BATCH, LENGTH)
    mask[:, 3:] = 0
    while True:
        update(optimizer, model(torch.randint(20, (BATCH, LENGTH)), mask).square().mean())


def lbfgs():
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3)
    for inputs in random_batches():

        def closure(inputs=inputs):
            optimizer.zero_grad()
            loss = (model(inputs) - inputs[:, :1]).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)


def checkpointed():
    from torch.utils.checkpoint import checkpoint

    first, second = mlp(4), mlp()
    optimizer = adam(first, second)
    for inputs in random_batches():
        update(optimizer, checkpoint(second, first(inputs), use_reentrant=True).square().mean())


def teacher_and_forward():
    teacher, student = mlp().requires_grad_(False), mlp()
    optimizer = adam(student)
    for inputs in random_batches():
        target = teacher(torch.cat([inputs, inputs]))[:BATCH]
        update(optimizer, (student.forward(inputs) - target).square().mean())


def skipping_scaler():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", growth_interval=10**6)
    optimizer = adam(model)
    for index, inputs in enumerate(random_batches()):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(inputs).float().square().mean()
        scaler.scale(loss).backward()
        if index % 2:
            model[0].weight.grad.fill_(torch.inf)
        scaler.step(optimizer)
        scaler.update(1024.0)


def bare_tensors():
    weights = torch.zeros(4, requires_grad=True)
    optimizer = torch.optim.SGD([weights], 0.01)
    for (inputs,) in forever(loader()):
        update(optimizer, (inputs @ weights - inputs[:, 0].sin()).square().mean())


def compiled(in_place=False):
    graphs = []

    def count_graphs(graph, _):
        graphs.append(graph)
        assert len(graphs) == 1, "the model was compiled again"
        return graph

    class Model(nn.Sequential):  # `Module.compile` skips the classes that torch itself defines
        def forward(self, inputs):
            return super().forward(inputs)

    model = Model(*mlp())
    optimizer = adam(model)
    if in_place:
        model.compile(backend=count_graphs, fullgraph=True)
    else:
        model = torch.compile(model, backend=count_graphs, fullgraph=True)
    for inputs in random_batches():
        update(optimizer, model(inputs).square().mean())


def compiled_in_place():
    compiled(in_place=True)


def saves_whole_model():
    model = nn.LSTM(4, 4, batch_first=True)
    optimizer = adam(model)
    while True:
        update(optimizer, model(torch.randn(BATCH, LENGTH, 4))[0].square().mean())
        torch.save(model, "model.pt")
        torch.load("model.pt", weights_only=False)(torch.randn(1, 1, 4))


if __name__ == "__main__":
    globals()[LOOP]()
