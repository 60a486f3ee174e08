"""A long training with passes of 10 steps: python scheduled.py SCHEDULE"""

import math
import sys

import torch
from torch.optim import lr_scheduler

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(torch.randn(40, 4), 4)


def clamped_cosine(epoch):
    return (1 + math.cos(math.pi * min(epoch, 900) / 900)) / 2


def in_sequence(milestone):
    parts = [lr_scheduler.ConstantLR(optimizer, 1), lr_scheduler.StepLR(optimizer, milestone - 5)]
    return lr_scheduler.SequentialLR(optimizer, parts, [5])


name = sys.argv[1]
scheduler = {
    "plain": lambda: lr_scheduler.MultiStepLR(optimizer, [500, 800]),
    "by-step": lambda: lr_scheduler.MultiStepLR(optimizer, [5000, 8000]),
    "earlier": lambda: lr_scheduler.MultiStepLR(optimizer, [500, 700]),
    "sequence": lambda: in_sequence(600),
    "none": lambda: None,
    "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, 900),
    "clamped-cosine": lambda: lr_scheduler.LambdaLR(optimizer, clamped_cosine),
}[name]()
for _ in range(900):
    for inputs in loader:
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :1]).square().mean().backward()
        optimizer.step()
        if name == "by-step":
            scheduler.step()
    if scheduler and name != "by-step":
        scheduler.step()
