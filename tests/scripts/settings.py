"""Writes down, in its 20th step, what could change its speed: python settings.py LIBRARY FILE"""

import gc
import json
import os
import sys
import time
from pathlib import Path

import numpy as np

import benchbed


def in_torch():
    import torch

    switches = torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.fp32_precision
    return [torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), *switches]


def in_jax():
    import jax

    return {name: repr(value) for name, value in jax.config.values.items()}


def in_tensorflow():
    import tensorflow as tf

    threads = tf.config.threading
    counts = threads.get_intra_op_parallelism_threads(), threads.get_inter_op_parallelism_threads()
    return [tf.compat.v1.get_seed(None), *counts, tf.config.optimizer.get_jit()]


read, weight = globals()[f"in_{sys.argv[1]}"], np.ones(1)
read()
for step in range(40):
    if step == 20:
        found = {"library": read(), "variables": dict(os.environ)}
        found["collector"] = gc.isenabled(), gc.get_threshold()
        found["has denormals"] = bool(np.float32(1e-38) / 100)
        found["is traced"] = bool(sys.gettrace() or sys.getprofile())
        Path(sys.argv[2]).write_text(json.dumps(found))
    time.sleep(0.001)
    benchbed.mark(1 / (step + 1), samples=1)
