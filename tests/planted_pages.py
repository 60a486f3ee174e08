"""Made-up runs that bring out the hard cases of the page and the plots."""

import shutil

from helpers import ROOT, made_up, store

from benchbed.spec.record import Churn, LeverSearch
from benchbed.spec.sweep import Sweep
from benchbed.spec.training import Comparison, Symptoms, Training
from benchbed.store.folder import RunFolder

HOSTILE = "<img src=x onerror='window.planted=1'>"
CODE = ["with torch.autocast('cpu'):", f"    loss = model(x)  # `x` {HOSTILE}"]
BEST = "one-thread+channels-last+fused-optimizer+bfloat16+compile"


def search(path):
    """As `faster` leaves it. The recommended try has a long name, and a thread count of its own."""
    records = {}
    for levers, seconds in {"none": 4, BEST: 2, "workers": 3, "bfloat16": 3.2, "tf32": 3.5}.items():
        axes = {"subject": "train", "backend": "torch", "own_axes": (("levers", levers),)}
        axes["threads"] = 1 if levers == BEST else 2
        record = made_up([seconds / 1000] * 3, churn=Churn(gc_s=0.05), **axes)
        records[levers] = record
    plain = records["none"].id
    records[BEST].training = Comparison(Training.CLOSE, "The losses agree.", plain)
    records["bfloat16"].training = Comparison(Training.UNKNOWN, "The scaler skips.", plain)
    records["tf32"].training = Comparison(Training.DIFFERENT, "The losses part.", plain)
    code = dict.fromkeys([BEST, "workers"], "\n".join(CODE))
    return store(
        path,
        list(records.values()),
        sweep=Sweep(baseline={"levers": "none"}),
        command="faster",
        search=LeverSearch(recommended=BEST, best_same="workers", code=code),
    )


def sick(path):
    """One script at three batch sizes, two of which never clear their gradients."""
    records = []
    for size in (8, 16, 32):
        record = made_up(subject="train", backend="torch", batch_size=size, churn=Churn(gc_s=9e-6))
        record.rounds[0].loss_curve = [(step, size / step) for step in range(1, 30)]
        record.rounds[0].block_rss_bytes = [2**20 * mebibytes for mebibytes in (1001, 1002, 1004)]
        if size > 8:
            record.symptoms = Symptoms(never_cleared=[HOSTILE])
        records.append(record)
    return store(path, records)


def wild(path):
    """The intervals of jax are far wider than a plot has room for."""
    records = []
    for size in (8, 64):
        records.append(made_up(backend="torch", batch_size=size))
        records.append(made_up([0.001, 0.02], backend="jax", batch_size=size, threads=1))
    return store(path, records)


def crowded(path):
    """More rows and more panels than the page shows at first. Five points lie on each spot."""
    records = []
    for backend in ("numpy", "torch", "tensorflow", "jax", "native"):
        for width in range(1, 8):
            for size in (8, 16, 32):
                records.append(made_up(backend=backend, hidden=str(width), batch_size=size))
    return store(path, records)


def leaky_soak(path):
    """The reference soak, with host memory that grows by 21 MiB in JAX."""
    shutil.copytree(ROOT / "results/reference/soak-gpu", path)
    folder = RunFolder(path)
    for record in folder.records([], print):
        (measured,) = record.rounds
        start, leak = (982, 21) if record.case.backend == "jax" else (830, 0)
        blocks = len(measured.block_steps)
        measured.block_rss_bytes = [int((start + leak * n / blocks) * 2**20) for n in range(blocks)]
        measured.usage.refilled_free_heap = False
        folder.write_record(record)
    return path
