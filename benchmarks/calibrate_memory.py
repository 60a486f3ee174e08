"""Holds `profile --memory` against a plain run of a torch script on a GPU, or against `profile`."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

BY_HAND = [sys.executable, str(Path(__file__).parent / "standalone/peak.py"), "12"]
PROFILE = [sys.executable, "-m", "benchbed", "profile", "--format", "json"]


def output_of(*command: str) -> tuple[str, float]:
    began = time.monotonic()
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout, time.monotonic() - began


def count(script: list[str]) -> None:
    counted = json.loads(output_of(*BY_HAND, *script)[0].splitlines()[-1])
    peak = json.loads(output_of(*PROFILE, "--memory", "--", sys.executable, *script)[0])["peak"]
    total = sum(peak["roles"].values())
    print(f"The peak is in the phase {peak['phase']}.")
    print(f"all roles {total:,} against {counted['bytes']:,}: {total / counted['bytes'] - 1:+.2%}")
    # Most gradients do not exist yet at the peak, so the step's highest level is compared.
    gradients = max(point["parts"].get("gradients", 0) for point in peak["course"])
    for role, size in (peak["roles"] | {"gradients": gradients}).items():
        print(f"{role} {size:,}" + (f" against {counted[role]:,}" if role in counted else ""))


def compare_times(script: list[str]) -> None:
    """Without a script, it takes the built-in model."""
    command = ["--", sys.executable, *script] if script else []
    for _ in range(2):
        plain_s = output_of(*PROFILE, *command)[1]
        memory_s = output_of(*PROFILE, "--memory", *command)[1]
        print(f"{memory_s:.1f} s against {plain_s:.1f} s: {memory_s / plain_s:.2f} times as long")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["count", "time"])
    parser.add_argument("script", nargs=argparse.REMAINDER, help="with its arguments")
    options = parser.parse_args()
    (count if options.what == "count" else compare_times)(options.script)
