"""Stored watched runs, made from a function of the step."""

import time
from pathlib import Path

import msgspec
from helpers import MACHINE

from benchbed.analysis.results import Results
from benchbed.spec.record import Manifest
from benchbed.spec.sweep import Sweep
from benchbed.spec.timeline import Launch, Process, Stretch, Training
from benchbed.store.folder import RunFolder

STEPS_A_STRETCH = 20


def store_watched(path, step_s=lambda _: 0.01, steps=4000, training=None, process=None, **fields):
    """Each of `fields` gives a field of a stretch from its first step."""
    stretches = [Stretch(training=0, first_step=1, began_s=0, steps=1, seconds=2, samples=8)]
    stretches[0].parts = {"start-up": 2}
    for step in range(2, steps, STEPS_A_STRETCH):
        seconds = STEPS_A_STRETCH * step_s(step)
        values = {"samples": 8 * STEPS_A_STRETCH, "lines": {"train.py:9 in main": seconds}}
        values |= {"loss": 1 / step, "rss_bytes": 2**30, "held_bytes": 2**30}
        values |= {name: value(step) for name, value in fields.items()}
        place = {"training": 0, "first_step": step, "began_s": stretches[-1].ended_s}
        stretches.append(Stretch(**place, steps=STEPS_A_STRETCH, seconds=seconds, **values))
    facts = {"framework": "torch", "batch_size": 8, "weights_moved": True, "loss_is_finite": True}
    who = {"host": "elsewhere", "pid": 1, "program": "train.py"}
    seen = {"seen_s": stretches[-1].ended_s, "written": time.time(), "has_ended": True}
    seen |= {"trainings": [Training(number=0, **facts | (training or {}))]} | (process or {})
    launch = Launch(id="l", started=0, machine=MACHINE, **who)
    if seen["has_ended"]:
        launch.wall_s, launch.exit_code = seen["seen_s"] + 1, 0
    folder = RunFolder(path)
    sweep = Sweep(subject="train.py", command=["bash", "train.sh"])
    folder.write_manifest(Manifest(started="2026-01-01", sweep=sweep, cases=[], command="watch"))
    folder.write("timeline/l.launch.json", msgspec.json.encode(launch))
    folder.write("timeline/p.process.json", msgspec.json.encode(Process(launch="l", **who, **seen)))
    folder.write("timeline/p.stretches.jsonl", msgspec.json.Encoder().encode_lines(stretches))
    (row,) = Results([Path(path)], print).rows
    return row
