"""Holds `profile --memory` against a plain run on a GPU: calibrate_memory.py script.py [...]

With --time first, it also times `profile` with and without --memory.
"""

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


def main(script: list[str], is_timed: bool) -> None:
    counted = json.loads(output_of(*BY_HAND, *script)[0].splitlines()[-1])
    text, memory_s = output_of(*PROFILE, "--memory", "--", sys.executable, *script)
    peak = json.loads(text)["peak"]
    total = sum(peak["roles"].values())
    print(f"{' '.join(script)}, with the peak in the phase {peak['phase']}:")
    print(
        f"  all roles {total:,} against {counted['bytes']:,}: {total / counted['bytes'] - 1:+.2%}"
    )
    # Most gradients do not exist yet at the peak, so the step's highest level is compared.
    gradients = max(point["parts"].get("gradients", 0) for point in peak["course"])
    for role, size in (peak["roles"] | {"gradients": gradients}).items():
        print(f"  {role} {size:,}" + (f" against {counted[role]:,}" if role in counted else ""))
    if is_timed:
        plain_s = output_of(*PROFILE, "--", sys.executable, *script)[1]
        print(f"  {memory_s:.1f} s against {plain_s:.1f} s without --memory")


if __name__ == "__main__":
    has_flag = sys.argv[1] == "--time"
    main(sys.argv[1 + has_flag :], has_flag)
