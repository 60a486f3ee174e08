"""Has each benchbed that a test starts take all its rounds from the same fork servers."""

import gc
import os
import sys

if "benchbed.worker" in sys.orig_argv:
    # A worker's first full collection would otherwise walk, and so copy, all of a framework.
    os.register_at_fork(before=gc.freeze)
else:
    from benchbed.supervisor.pool import ServerPool

    ServerPool.retire_if_used = lambda *_: None
