"""Trains with and without CUDA graphs, once for each thing that a replay could freeze.

It prints, for each, the largest difference of the weights, the replays, and any refusal.
"""

import json
import random
import sys
from unittest import mock

import torch
from torch import nn

from benchbed.observer.torch.graphed_model import GraphedModel
from benchbed.observer.torch.graphed_update import graph_updates

STEPS, CHANGE = 60, 15
SCALE = 1.0
torch.backends.cudnn.allow_tf32 = False


class Model(nn.Module):
    def __init__(self, trap):
        super().__init__()
        self.trap, self.temperature, self.calls = trap, 1.0, 0
        self.first = nn.Linear(8, 16, bias=False)
        self.rest = nn.Sequential(nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 4))

    def forward(self, inputs):
        hidden = self.first(inputs)
        if self.trap == "branch on the data" and inputs.mean() > 0:
            hidden = -hidden
        may_read = self.trap == "shortcut" and not torch.cuda.is_current_stream_capturing()
        if may_read and not inputs.any():
            hidden = torch.zeros_like(hidden)
        if self.trap == "random layers" and random.random() < 0.5:
            hidden = -hidden
        if self.trap == "counter":
            self.calls += 1
        return self.rest(hidden) * SCALE / (self.temperature + self.calls), hidden


def change(trap, model, group):
    global SCALE
    match trap:
        case "rate by hand":
            group["lr"] /= 10
        case "weight decay":
            group["weight_decay"] = 1.0
        case "dropout rate":
            model.rest[2].p = 0.6
        case "evaluation mode":
            model.eval()
        case "unfrozen layer":
            model.first.requires_grad_(True)
        case "attribute":
            model.temperature = 3.0
        case "global":
            SCALE = 0.3
        case "hook":
            model.first.register_forward_hook(lambda _, __, output: -output)


def loss_of(trap, call, inputs, is_late):
    inputs.requires_grad_(trap == "gradient penalty")
    with torch.autocast("cuda", torch.bfloat16, enabled=trap == "autocast"):
        outputs, hidden = call(inputs)
    loss = (outputs - inputs.detach()[:, :4]).square().mean()
    if trap == "siamese":
        loss = loss + call(-inputs)[0].square().mean()
    if trap == "another output" and is_late:
        loss = loss + hidden.square().mean()
    if trap == "gradient penalty" and is_late:
        loss = loss + torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()
    return loss


def train(trap, has_graphs):
    global SCALE
    SCALE = 1.0
    torch.manual_seed(0)
    random.seed(0)
    model, refusals = Model(trap).cuda(), []
    model.first.requires_grad_(trap != "unfrozen layer")
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    cycle = trap == "one cycle" and torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, STEPS)
    call = GraphedModel(model, model, refusals.append) if has_graphs else model
    if has_graphs:
        graph_updates(optimizer)
    for step in range(STEPS):
        if step == CHANGE:
            change(trap, model, optimizer.param_groups[0])
        optimizer.zero_grad(set_to_none=trap != "gradients set to zero")
        for _ in range(3 if trap == "accumulation" else 1):
            inputs = torch.randn(5 if trap == "short batch" and step % 9 == 8 else 12, 8).cuda()
            loss = loss_of(trap, call, inputs, step >= CHANGE)
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if cycle:
            cycle.step()
    return torch.cat([one.flatten().float() for one in model.state_dict().values()]), refusals


results = {}
for name in sys.argv[1:]:
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", side_effect=replay, autospec=True
    ) as spy:
        graphed, refusals = train(name, has_graphs=True)
    difference = float((graphed - train(name, has_graphs=False)[0]).abs().max())
    results[name] = difference, spy.call_count, "".join(refusals)
    print(name, results[name], file=sys.stderr)
print(json.dumps(results))
