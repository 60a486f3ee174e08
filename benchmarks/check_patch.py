"""Holds a patch from `benchbed faster` against a stopwatch. Run it where the search ran.

python check_patch.py faster.patch updates|epochs FIRST COUNT script.py [...]

Each version of the script runs in a copy of the folder. The two take turns, because a machine's
speed can drift by more from one run to the next than the patch gains. `--promised` only sets the
lengths of the turns, so that both versions end at about the same time.
"""

import argparse
import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STOPWATCH = Path(__file__).absolute().with_name("standalone") / "stopwatch.py"


class Version:
    def __init__(self, folder, arguments):
        self.output = folder / "stopwatch.txt"
        self.turns = []
        with self.output.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, STOPWATCH, *arguments],
                cwd=folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.send(signal.SIGSTOP)

    def send(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def moments(self):
        lines = self.output.read_text(errors="replace").splitlines()
        return [float(line.split()[1]) for line in lines if line.startswith("stopwatch: ")]

    def take_turn(self, seconds):
        if self.process.poll() is not None:
            sys.exit(f"The script ended too soon:\n{self.output.read_text()[-2000:]}")
        began = time.monotonic()
        self.send(signal.SIGCONT)
        time.sleep(seconds)
        self.send(signal.SIGSTOP)
        self.turns.append((began, time.monotonic()))

    def seconds(self):
        """For which it ran between its two moments."""
        first, last = self.moments()
        return sum(max(0, min(end, last) - max(began, first)) for began, end in self.turns)


def copy_of_folder(stack):
    """Beside the folder, so that a path such as ../data still leads to the data."""
    copy = stack.enter_context(tempfile.TemporaryDirectory(dir=Path.cwd().parent))
    return Path(shutil.copytree(".", copy, dirs_exist_ok=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--promised", type=float, default=1)
    parser.add_argument("patch", type=Path)
    parser.add_argument("stopwatch", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folders = [copy_of_folder(stack), copy_of_folder(stack)]
        subprocess.run(["git", "apply", given.patch.absolute()], cwd=folders[1], check=True)
        plain, patched = versions = [Version(folder, given.stopwatch) for folder in folders]
        for version in versions:
            stack.callback(version.send, signal.SIGKILL)
        for version in versions:
            while not version.moments():
                version.take_turn(0.25)
        for version, seconds in itertools.cycle([(plain, given.promised), (patched, 1)]):
            if all(len(one.moments()) == 2 for one in versions):
                break
            if len(version.moments()) < 2:
                version.take_turn(seconds)
        before, after = plain.seconds(), patched.seconds()
    print(f"stopwatch: {before:.2f} s, and {after:.2f} s with the patch: {before / after:.2f}")


if __name__ == "__main__":
    main()
