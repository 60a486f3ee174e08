"""A small model with ways to waste memory: fills_memory.py cpu|gpu [evaluates] [keeps] [widens]"""

import sys

import torch
from torch import nn

ROWS, WIDTH, CLASSES = 256, 32, 1000


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in "ab")
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, values):
        for block in self.blocks:
            values = block(values)
        return self.head(values)


device = "cuda" if sys.argv[1] == "gpu" else "cpu"
model = Model().to(device)
optimizer = torch.optim.Adam(model.parameters())
inputs = torch.randn(ROWS, WIDTH, device=device)
labels = torch.randint(CLASSES, (ROWS,), device=device)
losses = []
if "evaluates" in sys.argv:  # a short one, as Lightning makes to check the code
    model.eval()(inputs[:1])
    model.train()
for step in range(160):
    optimizer.zero_grad(set_to_none=False)
    with torch.autocast(device, torch.bfloat16, enabled="widens" in sys.argv):
        logits = model(inputs)
    logits = logits.float()  # the widening line
    loss = nn.functional.cross_entropy(logits, labels)  # the line of the loss
    loss.backward()
    optimizer.step()
    if "keeps" in sys.argv:
        losses.append(loss)
    if "evaluates" in sys.argv and step == 150:
        model.eval()
        scores = [model(inputs).logsumexp(1) for _ in range(8)]  # the evaluating line
        del scores
        model.train()
