"""Does the verdict on training pass honest changes, and catch altered training?

    python benchmarks/calibrate_training.py [--models resnet,lstm] [--variants fused] [--seed 1]

Each variant in training_pairs.py is compared with the plain training of the same model.
"""

import argparse
import time
from collections import Counter
from pathlib import Path

from training_pairs import ALTERED, HONEST, MODELS, applies

from benchbed.spec.training import Training
from benchbed.supervisor.host import Host
from benchbed.supervisor.training import Baseline, Version, curve_seconds
from benchbed.sweep.options import read_sweep
from benchbed.sweep.plan import plan


def calibrate(given: argparse.Namespace) -> None:
    options = {"device": given.device, "threads": 1, "seed": given.seed}
    sweep = read_sweep(Path(__file__).with_name("training_pairs.py"), options)
    counts = {"honest": Counter[Training](), "altered": Counter[Training]()}
    with Host(sweep) as host:
        cases = {(one.axes["model"], one.axes["variant"]): one for one in plan(host)}
        for model in given.models.split(","):
            with Baseline(Version(host, cases[model, "plain"]), curve_seconds(sweep)) as baseline:
                for variant in given.variants.split(","):
                    if not applies(model, variant):
                        continue
                    began = time.monotonic()
                    found = baseline.compare(Version(host, cases[model, variant]))
                    counts["honest" if variant in HONEST else "altered"][found.verdict] += 1
                    seconds = time.monotonic() - began
                    print(f"{model} {variant}: {found.verdict}, {seconds:.0f} s. {found.note}")
    for kind, verdicts in counts.items():
        shown = ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in Training)
        print(f"{verdicts.total()} {kind} pairs: {shown}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--variants", default=",".join(HONEST + ALTERED))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    calibrate(parser.parse_args())
