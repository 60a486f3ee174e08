"""Runs out of memory in the way that it is told: runs_out.py CAUSE cpu|cuda [LIMIT_MIB]

It suits a limit of 1 GiB on a GPU, and of 0.5 GiB more than torch itself takes on the CPU.
"""

import sys

import torch
from torch import nn

cause, device = sys.argv[1:3]
MIB = 2**18  # values in float32
if sys.argv[3:] and sys.argv[3].isdigit():
    card = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(int(sys.argv[3]) * 2**20 / card)

width = 9000 if cause == "model" else 256
rows = 200_000 if cause == "batch" else 4096 if cause == "evaluation" else 8
layers = [nn.Linear(width, width), *(nn.Tanh() for _ in range(8)), nn.Linear(width, 1)]
model = nn.Sequential(*layers).to(device)
optimizer = torch.optim.Adam(model.parameters())
inputs = torch.randn(rows, width, device=device)
history = []
for step in range(100_000):
    optimizer.zero_grad()
    loss = model(inputs).square().mean()  # the forward line
    loss.backward()
    optimizer.step()
    if cause == "leak":
        history.append(torch.ones(40 * MIB, device=device))  # the leaking line
    if cause == "slow-leak":
        history.append(torch.ones(MIB // 16, device=device))  # the slowly leaking line
    if cause == "evaluation" and step == 3:
        model.eval()
        history = [model(inputs) for _ in range(1000)]
    if cause == "fragments" and step == 3:
        # Each small block pins a large segment, which the allocator then cannot give back.
        large = [torch.ones(100 * MIB, device=device) for _ in range(8)]
        del large
        for _ in range(8):
            history += [torch.ones(size * MIB, device=device) for size in (95, 5)]
        del history[::2]
        torch.ones(400 * MIB, device=device)
    if cause == "neighbour" and step == 3:
        # It would fit on an empty card. It fails, so the card is never filled.
        torch.empty(torch.cuda.mem_get_info()[0] // 4 + 8192 * MIB, device=device)
    if cause == "absurd" and step == 3:
        model(inputs[:1].expand(2**40, width))  # the absurd line
