"""Prints the clock at two moments of a script's training, and ends it.

python stopwatch.py updates|epochs FIRST COUNT script.py [...]

It counts the updates of a torch script, or the epochs of a Keras script.
"""

import os
import runpy
import sys
import time
from pathlib import Path

unit, first, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
seen = 0


def note(*_: object) -> None:
    global seen
    seen += 1
    if seen in (first, first + count):
        if unit == "updates" and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        print(f"\nstopwatch: {time.monotonic()}", flush=True)
    if seen == first + count:
        os._exit(0)


if unit == "updates":
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(note)
else:
    import keras

    keras.callbacks.History.on_epoch_end = note

sys.argv = sys.argv[4:]
sys.path[0] = str(Path(sys.argv[0]).absolute().parent)
runpy.run_path(sys.argv[0], run_name="__main__")
