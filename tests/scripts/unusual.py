"""Honest trainings that look like bugs, and their faulty twins: python unusual.py NAME"""

import sys

import torch
from torch import nn
from torch.nn.functional import cross_entropy

NAME = sys.argv[1]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(4, 32, bias=False)
        self.experts = nn.ModuleList(nn.Linear(4, 3) for _ in range(32))

    def forward(self, inputs):
        share, chosen = self.router(inputs).softmax(1).max(1)
        if NAME == "cancelled router":
            share = share / (share + 1e-20)
        outputs = inputs.new_zeros(len(inputs), 3)
        for number, expert in enumerate(self.experts):
            rows = chosen == number
            outputs[rows] = expert(inputs[rows]) * share[rows, None]
        return outputs


class Residual(nn.Sequential):
    def forward(self, inputs):
        return inputs + super().forward(inputs)


def build():
    if NAME in ("experts", "cancelled router"):
        return Experts()
    branch = Residual(nn.Linear(4, 4), nn.BatchNorm1d(4))
    backbone = nn.Sequential(branch, nn.Dropout(0.1))
    model = nn.Sequential(backbone, nn.Linear(4, 3))
    if NAME == "closed branch":
        nn.init.zeros_(branch[1].weight)
    switched_off = {
        "frozen norm": branch[1],
        "frozen norms": branch,
        "backbone left in eval": backbone,
        "model left in eval": model,
    }
    switched_off.get(NAME, nn.Identity()).eval()
    return model


model = build()
groups = [{"params": part.parameters()} for part in model.children()]
optimizer = torch.optim.SGD(groups, 1e-7 if NAME == "closed branch" else 0.01)
if NAME == "rate of zero":
    optimizer.param_groups[1]["lr"] = 0


def batches():
    while True:
        if NAME == "rollouts":  # each has a loader of its own
            rollout = torch.utils.data.TensorDataset(torch.randn(160, 4))
            for _ in range(2):
                yield from (inputs for (inputs,) in torch.utils.data.DataLoader(rollout, 16))
        else:
            yield torch.randn(4, 4)


for step, inputs in enumerate(batches()):
    loss = cross_entropy(model(inputs), inputs[:, :3].argmax(1))
    if NAME in ("growing rewards", "rollouts"):
        loss = loss + min(step, 50) / 5
    if NAME == "explosion":
        loss = loss + 1.2 ** min(step, 50)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
