"""Marks steps without a framework, and then runs the code that it is given: marked.py STEPS CODE"""

import os  # noqa: F401
import signal  # noqa: F401
import sys
import time

from benchbed.observer.marks import marked

steps = int(sys.argv[1])
for step in range(steps):
    if steps < 1000:
        time.sleep(0.001)
    marked.publish(1 / (step + 1), 4, None, None)
exec(sys.argv[2] if len(sys.argv) > 2 else "")
