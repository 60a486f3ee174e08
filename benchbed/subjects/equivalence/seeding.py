"""Seeds each step, and notices where the code's own seeding repeats its random numbers.

A comparison seeds every step and every batch itself, which would hide that. But no two steps get
the same seed, so a generator's state can recur only if the code has set it.
"""

import hashlib
import pickle
import random

import numpy as np

from benchbed.backends.probe import Probe
from benchbed.backends.toolkit import Toolkit
from benchbed.probes import handoff
from benchbed.spec.training import Trace, last_common_step
from benchbed.subjects.user.stepper import Stepper

_FRAMEWORKS = "the framework's generator"
_RANK_STRIDE = 2_654_435_761


def _digest(state: bytes) -> int:
    """Unlike `hash`, it is the same in every process."""
    return int.from_bytes(hashlib.blake2b(state, digest_size=8).digest())


class SeedingWatch:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._offsets = [0, 0, 0]  # of this rank's seed, for each generator
        self._seeded: dict[str, int] = {}
        self._first_seen: dict[tuple[str, int], int] = {}  # the step that ended in each state
        self._repeats: dict[str, tuple[int, int]] = {}

    def _states(self) -> dict[str, int]:
        return {
            "Python's generator": hash(random.getstate()[1]),
            "NumPy's generator": _digest(pickle.dumps(np.random.get_state())),
            _FRAMEWORKS: _digest(self._probe.random_state()),
        }

    def meet_ranks(self, runner: Stepper) -> None:
        """A generator that the code has seeded alike on all ranks stays so, and so does one that
        it has seeded differently."""
        own = self._states()
        first = runner.gather(own)[0]
        self._offsets = [_RANK_STRIDE * runner.rank * (own[name] != first[name]) for name in own]

    def begin_step(self, seed: int, toolkit: Toolkit) -> None:
        python, numpy, framework = ((seed + offset) % 2**32 for offset in self._offsets)
        random.seed(python)
        np.random.seed(numpy)
        handoff.call(toolkit.seed_step, framework)
        self._seeded = self._states()

    def end_step(self, number: int) -> None:
        for name, state in self._states().items():
            if state == self._seeded[name]:
                continue
            first = self._first_seen.setdefault((name, state), number)
            if first != number:
                self._repeats.setdefault(name, (first, number))

    def repeats(self) -> dict[str, tuple[int, int]]:
        """For each generator that the training draws from, two steps that end in the same state."""
        fresh = [name for name, _ in self._first_seen]
        in_use = {name for name in self._repeats if fresh.count(name) > 1}
        if self._probe.has_replaced_draws:
            in_use.add(_FRAMEWORKS)
        return {name: steps for name, steps in self._repeats.items() if name in in_use}


def other_seeding(leader: Trace, candidate: Trace) -> str | None:
    last_step = last_common_step(leader, candidate)
    for who, one, other in (("It", candidate, leader), ("The baseline", leader, candidate)):
        rest = "the baseline does not" if one is candidate else "this version does not"
        for name, (first, again) in one.reseeded.items():
            if again <= last_step and name not in other.reseeded:
                return (
                    f"{who} gives {name} the same seed in steps {first:,} and {again:,}, and "
                    f"{rest}. So its batches, augmentations or dropout masks repeat."
                )
        for name in one.alike_in_workers:
            if name not in other.alike_in_workers and len(one.losses) <= len(other.losses) + 1:
                return (
                    f"{who} gives {name} the same seed in several of its loader's processes, and "
                    f"{rest}. So its augmentations repeat."
                )
    return None
