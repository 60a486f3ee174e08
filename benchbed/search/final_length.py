"""How many steps the final rounds of a search time. They are to hold an epoch's end, and the work
that a script does every few hundred steps."""

import math

from benchbed.spec.sweep import PERIODIC_WORK_STEPS


def final_steps(affordable: int, pass_steps: int | None) -> int:
    """Any run of steps that is as long as a pass holds one end of an epoch."""
    if pass_steps and pass_steps <= affordable:
        wanted = math.ceil(PERIODIC_WORK_STEPS / pass_steps)
        return pass_steps * min(wanted, affordable // pass_steps)
    return min(PERIODIC_WORK_STEPS, affordable)


def covering_steps(pass_steps: int | None) -> int:
    """The fewest that hold an epoch's end or the periodic work."""
    return min(PERIODIC_WORK_STEPS, pass_steps or PERIODIC_WORK_STEPS)
