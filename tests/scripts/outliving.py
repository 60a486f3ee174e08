"""600 steps, with state and seeds that no gradient shows: python outliving.py CHANGE+CHANGE"""

import sys

import numpy as np
import torch
from torch import nn

CHANGES = sys.argv[1].split("+")


class Noisy(torch.utils.data.Dataset):
    inputs = torch.randn(600, 4, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + 0.1 * np.random.randn(), self.inputs[index, :1]


def seed_worker(_):
    np.random.seed(0 if "constant-worker-seed" in CHANGES else torch.initial_seed() % 2**32)


def update_average():
    share = {"still-average": 0, "quick-average": 0.02}.get(CHANGES[-1], 0.01)
    for name, weight in model.named_parameters():
        if "rebound-average" in CHANGES:
            average[name] = average[name].lerp(weight.detach(), share)
        else:
            average[name].lerp_(weight.detach(), share)


torch.manual_seed("other-start" in CHANGES)
momentum = {"no-momentum": 0, "low-momentum": 0.01}.get(CHANGES[-1], 0.1)
model = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32, momentum=momentum), nn.Linear(32, 1))
average = {name: weight.detach().clone() for name, weight in model.named_parameters()}
optimizer = torch.optim.SGD(model.parameters(), 0.01, fused="fused" in CHANGES or None)
loader = torch.utils.data.DataLoader(
    Noisy(), 4, shuffle=True, num_workers=int("worker" in CHANGES), worker_init_fn=seed_worker
)
step = 0
for epoch in range(2 if "fewer-epochs" in CHANGES else 4):
    if "constant-seed" in CHANGES and epoch:
        torch.manual_seed(1)
    if "seed-by-epoch" in CHANGES and epoch:
        torch.manual_seed(epoch)
    for inputs, targets in loader:
        step += 1
        if "late-stop" in CHANGES and step == 580:
            optimizer.param_groups[0]["lr"] = 0
        if "late-labels" in CHANGES and step >= 598:
            targets = targets.roll(1)
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
        if not ("stopped-average" in CHANGES and step > 100):
            update_average()
if "stopped-average" in CHANGES:
    average.clear()  # as the end of a `main` frees its variables
