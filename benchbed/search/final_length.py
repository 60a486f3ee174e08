"""How many steps the final rounds of a search time. They are to hold an epoch's end, and the work
that a script does every few hundred steps."""

import math

from benchbed.spec.sweep import PERIODIC_WORK_STEPS
from benchbed.spec.training import Trace

_EARLIEST_START = 12  # after the steps that open a case


def final_steps(affordable: int, pass_steps: int | None) -> int:
    """Any run of steps that is as long as a pass holds one end of an epoch."""
    if pass_steps and pass_steps <= affordable:
        wanted = math.ceil(PERIODIC_WORK_STEPS / pass_steps)
        return pass_steps * min(wanted, affordable // pass_steps)
    return min(PERIODIC_WORK_STEPS, affordable)


def covering_steps(pass_steps: int | None) -> int:
    """The fewest that hold an epoch's end or the periodic work."""
    return min(PERIODIC_WORK_STEPS, pass_steps or PERIODIC_WORK_STEPS)


def start_of_second_pass(pass_steps: int, recording: Trace | None) -> int | None:
    """The untimed steps that leave out the first epoch's end, if the code has a second epoch.

    A GPU meets the short last batch and the evaluation for the first time there. Choosing and
    compiling their kernels takes seconds, which a long run spends only once.
    """
    start = max(pass_steps + 2, _EARLIEST_START)
    if not recording:
        return None
    known_end = recording.ended_after or recording.planned_steps
    if known_end:
        return start if known_end >= start + pass_steps else None
    return start if recording.first_step + len(recording.losses) > start else None
