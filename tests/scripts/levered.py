"""Reports how it is being trained: python levered.py REPORT [LINES]

LINES is a lever's own, which are put in as a user would.
"""

import json
import os
import sys
from pathlib import Path

import torch
from torch import nn

lines = sys.argv[2] if len(sys.argv) > 2 else ""
seen = {"compiled": []}
compile_for_real = torch.compile


def compile_quickly(function, mode=None):
    def backend(graph, _, **__):
        seen["compiled"] = [mode]
        return graph

    return compile_for_real(function, backend=backend, mode=mode)


def add_lines(start, in_place_of_dots=""):
    if lines.startswith(start):
        filled = lines.replace("model(...)", "model(inputs)").replace("...", in_place_of_dots)
        exec(filled, globals())
    return lines.startswith(start)


if planted := os.environ.get("PLANTED_THREADS"):
    threads, *cores = map(int, planted.split())
    os.sched_setaffinity(0, cores)  # a parallel test process has only one
    torch.set_num_threads(threads)
torch.compile = compile_quickly
data = torch.randn(16, 3, 4, 4)
model = nn.Sequential(nn.Conv2d(3, 4, 3))
convolution = model[0]
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(data, 4, num_workers=int("persistent" in sys.argv[1]))
add_lines(("torch.", "model"))
add_lines("optimizer", "model.parameters()")
add_lines("loader", "data, 4" + ", num_workers=1" * ("persistent" in lines))

while True:
    for inputs in loader:
        optimizer.zero_grad()
        if not add_lines("with"):
            output = model(inputs)
        output.square().mean().backward()
        optimizer.step()
        gradient = convolution.weight.grad
        seen |= {
            "bfloat16": bool((gradient == gradient.bfloat16().float()).all()),
            "channels_last": not convolution.weight.is_contiguous(),
            "fused": optimizer.param_groups[0]["fused"],
            "loader": [loader.num_workers, loader.persistent_workers, loader.pin_memory],
            "flags": [torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark],
            "threads": torch.get_num_threads(),
        }
        Path(sys.argv[1]).write_text(json.dumps(seen))
