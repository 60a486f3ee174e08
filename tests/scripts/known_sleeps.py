"""A torch loop whose parts are sleeps. It prints how long each really took.

Its arguments plant faults from a step on, as in `slowdown=300`.
"""

import json
import os
import signal
import sys
import time
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils.data import DataLoader, Dataset

given = {"epochs": 3, "pauses": 1} | {
    name: int(value) for name, value in (word.split("=") for word in sys.argv[1:])
}
NEVER = 10**9
spent = Counter()


@contextmanager
def part(name):
    began = time.monotonic()
    yield
    spent[name] += time.monotonic() - began


class Rows(Dataset):
    def __len__(self):
        return 398

    def __getitem__(self, index):
        if index % 4 == 0 and given["pauses"]:
            with part("data"):
                time.sleep(0.002)
        return torch.full((8,), index / 398), torch.zeros(1)


class Model(torch.nn.Linear):
    def forward(self, inputs):
        time.sleep(0.005)
        return super().forward(inputs)


torch.manual_seed(0)
model = Model(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01 * given.get("learns", 1))
kept, step = [], 0
for _ in range(given["epochs"]):
    model.train()
    for inputs, targets in DataLoader(Rows(), batch_size=4):
        step += 1
        with part("training"):
            loss = (model(inputs) - targets).square().mean()
            if step >= given.get("nan", NEVER):
                loss = loss * float("nan")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if step >= given.get("slowdown", NEVER):
            time.sleep(0.01)  # the slow line
        if step >= given.get("leak", NEVER):
            kept.append(torch.ones(2**17))  # the leaking line
        if step == given.get("hang"):
            time.sleep(3600)  # the hanging line
        if step == given.get("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if step == given.get("crash"):
            raise ValueError("a secret")  # the crashing line
    if given["pauses"]:
        model.eval()
        with part("evaluation"), torch.no_grad():
            for _ in range(80):
                model(inputs)
        model.train()

        class Slow:
            def __reduce__(self):
                time.sleep(0.3)
                return int, ()

        with part("checkpoints"):
            torch.save([model.state_dict(), Slow()], "model.pt")
        with part("other"):
            time.sleep(0.3)
print(json.dumps(spent))
