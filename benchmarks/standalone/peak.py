"""Counts a torch script's memory by hand, after some updates: peak.py UPDATES script.py [...]"""

import json
import os
import runpy
import sys
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

updates = int(sys.argv[1])
count = 0


def note_update(optimizer: torch.optim.Optimizer, *_: object) -> None:
    global count
    count += 1
    if count < updates:
        return
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    state = [value for values in optimizer.state.values() for value in values.values()]
    sizes = {
        "bytes": torch.cuda.max_memory_allocated(),
        "weights": sum(weight.nbytes for weight in weights),
        "gradients": sum(weight.grad.nbytes for weight in weights if weight.grad is not None),
        "optimizer": sum(value.nbytes for value in state if getattr(value, "is_cuda", False)),
    }
    print(f"\n{json.dumps(sizes)}", flush=True)
    os._exit(0)


register_optimizer_step_post_hook(note_update)
sys.argv = sys.argv[2:]
sys.path[0] = str(Path(sys.argv[0]).absolute().parent)
runpy.run_path(sys.argv[0], run_name="__main__")
