"""Times a torch script from one update to a later one: stopwatch.py FIRST STEPS script.py [...]"""

import os
import runpy
import sys
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

first, steps = map(int, sys.argv[1:3])
moments: list[float] = []
count = 0


def note_update(*_: object) -> None:
    global count
    count += 1
    if count in (first, first + steps):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        moments.append(time.perf_counter())
    if len(moments) == 2:
        print(f"\nstopwatch: {(moments[1] - moments[0]) / steps * 1e3:.2f} ms a step", flush=True)
        os._exit(0)


register_optimizer_step_post_hook(note_update)
sys.argv = sys.argv[3:]
sys.path[0] = str(Path(sys.argv[0]).absolute().parent)
runpy.run_path(sys.argv[0], run_name="__main__")
