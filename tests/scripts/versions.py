"""A script whose training is changed by its argument."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

changes = set(sys.argv[1].split("+"))


class Augmented(Dataset):
    rows = torch.randn(48, 4)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + 0.1 * torch.randn(4)


if "other-start" in changes:
    torch.rand(1)
critic = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
generator = nn.Linear(4, 4)
optimizer = torch.optim.Adam(critic.parameters(), 0.01, weight_decay=0.01)
generator_optimizer = torch.optim.SGD(generator.parameters(), 0.2 if "rate" in changes else 0.1)
loader = DataLoader(Augmented(), 8, shuffle=True, num_workers=int("worker" in changes))
if "eval" in changes:
    critic.eval()

while True:
    for real in loader:

        def closure(real=real):
            if "stale" not in changes:
                optimizer.zero_grad()
            loss = (critic(real) - real[:, :1]).square().mean()
            (2 * loss if "doubled" in changes else loss).backward()
            return loss

        optimizer.step(closure)
        if "gan" in changes:
            generator_optimizer.zero_grad()
            critic(generator(real)).square().mean().backward()
            generator_optimizer.step()
