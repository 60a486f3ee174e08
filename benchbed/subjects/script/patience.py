"""Says what a script is doing if it takes no step for a long time, and may give it up."""

import _thread
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from benchbed.observer.finder import Steps
from benchbed.observer.places import is_users
from benchbed.observer.program import FRAMEWORKS
from benchbed.spec.protocol import NO_STEP_ADVICE

PATIENCE_S = 45.0
_BUSY_SHARE = 0.4  # of a core
_MANY_CALLS = 100
_PREPARING = ("<frozen importlib", "/_inductor/", "/_dynamo/output_graph", "/jax/_src/compiler")

Report = Callable[[str, bool], None]  # takes a sentence, and whether waiting on is of no use


def watch_start(
    steps: Steps, imported: list[str], report: Report, is_only_process: bool = True
) -> None:
    """`imported` is kept up to date with the frameworks that the script has imported."""
    main, cpu_before = threading.get_ident(), time.process_time()

    def look() -> None:
        time.sleep(PATIENCE_S)
        if steps.count or steps.are_over or main not in sys._current_frames():
            return
        frames = [frame for frame, _ in traceback.walk_stack(sys._current_frames()[main])]
        files = [frame.f_code.co_filename for frame in frames]
        users = [frame for frame in frames if is_users(frame.f_code.co_filename)]
        is_starting = any("subprocess" in file or "multiprocessing" in file for file in files[:3])
        if not is_only_process and (is_starting or not users):
            return  # it is a launcher
        where = ""
        if users:
            code = users[0].f_code
            where = f", and is at {Path(code.co_filename).name}:{users[0].f_lineno}"
        sentences = [f"the script has taken no training step in {PATIENCE_S:g} s{where}"]
        sentences.append(what_was_seen(steps, imported))

        is_busy = time.process_time() - cpu_before > _BUSY_SHARE * PATIENCE_S
        is_preparing = any(part in file for file in files for part in _PREPARING)
        marks_steps = any({"benchbed", "mark"} & frame.f_globals.keys() for frame in users)
        # With an optimiser, it may be evaluating first. Without calls, it may be preparing data.
        may_begin = steps.has_optimizer or (bool(imported) and steps.model_calls < _MANY_CALLS)
        may_begin |= not is_only_process  # this one may only prepare the data
        report(". ".join(sentences), is_busy and not (is_preparing or marks_steps or may_begin))

    # Not one of `threading`'s, which a script may list or join.
    _thread.start_new_thread(look, ())


def what_was_seen(steps: Steps, imported: list[str]) -> str:
    if detail := next(filter(None, (finder.why_no_step() for finder in steps.finders)), None):
        return detail
    if not imported:
        return f"It has imported none of {', '.join(FRAMEWORKS)}. {NO_STEP_ADVICE}"
    calls = "no call" if not steps.model_calls else f"{steps.model_calls:,} calls"
    return (
        f"benchbed has seen {calls} of a model in {imported[0]}, and no gradient. {NO_STEP_ADVICE}"
    )
