"""How often does a sweep's answer call two backends tied that are not?

    python benchmarks/calibrate_rankings.py [--sweeps 1000] [--noise KIND ...] [--seed 0]

Each sweep has the default sweep's 32 cases, and one noisy backend. The real schedule chooses the
rounds, and the ties are read from the printed answer. Nothing is measured, and the noise is seeded,
so every machine prints the same figures.
"""

import argparse
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace
from unittest import mock

import numpy as np
from numpy.random import Generator

from benchbed.analysis import answers
from benchbed.analysis.row import Row
from benchbed.analysis.rows import record_row
from benchbed.analysis.speedups import add_speedups, share_noise
from benchbed.spec import Case, Status
from benchbed.spec.record import Record, Round
from benchbed.spec.sweep import Sweep
from benchbed.sweep import schedule

BACKENDS = ("numpy", "torch", "tensorflow", "jax")
SIZES = {100: 0.65, 512: 0.92, 1024: 0.98, 2048: 1.0}  # with the share of the best speed
WEIGHTS = {"dense": 1.0, "sparse": 1.3}
DIFFERENT = 1.15
QUIET = 0.03  # the standard deviation of a round's log speed, on two cores at a quiet time
DRIFT = 0.04  # that of the machine's speed, from one group to the next
NOISES = {
    "scatter": "each of its rounds scatters by 6% to 30%",
    "stalls": "a tenth of its rounds take 1.5 to 5 times as long",
    "shared": "its cases scatter together, by 6% to 30% from one group to the next",
}


class Simulation:
    """A sweep on a made-up machine. A round of one case takes a second of its clock."""

    def __init__(self, random: Generator, speeds: dict[Case, float], noise: str = "") -> None:
        """The backend of the first case is the noisy one."""
        self._random = random
        self._speeds = speeds
        self._noise = noise
        self._noisy = next(iter(speeds)).backend
        self._scatter = random.uniform(0.06, 0.3)
        self._records: dict[str, Record] = {}
        self._clock = 0

    def run(self, rounds: float, sweep: Sweep | None = None) -> list[Row]:
        """The budget allows for so many rounds of all the cases."""
        host = SimpleNamespace(sweep=sweep or Sweep(stats=False))
        with mock.patch.multiple(
            schedule,
            add_rounds=self._add_rounds,
            time=SimpleNamespace(monotonic=lambda: self._clock),
            new_record=lambda _, case: Record(id=case.id, case=case, status=Status.OK),
        ):
            planned = schedule.Schedule(host, list(self._speeds), self._load, self._keep)
            planned.run(0, rounds * len(self._speeds))
        rows = [record_row(record) for record in self._records.values()]
        share_noise(rows)
        add_speedups(rows, host.sweep.baseline)
        return rows

    def _load(self, case: Case) -> Record | None:
        return self._records.get(case.id)

    def _keep(self, record: Record, _: bytes | None) -> None:
        self._records[record.id] = record

    def _add_rounds(self, _, rivals, keep, *__) -> None:
        group = str(self._clock)
        drift = self._random.normal(0, DRIFT)
        shared = self._random.normal(0, self._scatter)
        for record in itertools.chain(*rivals):
            error = drift + self._random.normal(0, QUIET)
            if record.case.backend == self._noisy:
                error += self._disturbance(shared)
            seconds = record.case.batch_size / self._speeds[record.case] * math.exp(error)
            timed = Round(compile_s=0, block_steps=[1], block_seconds=[seconds], group=group)
            timed.block_samples = [record.case.batch_size]
            record.rounds.append(timed)
            self._clock += 1
            keep(record, None)

    def _disturbance(self, shared: float) -> float:
        if self._noise == "scatter":
            return self._random.normal(0, self._scatter)
        if self._noise == "stalls" and self._random.random() < 0.1:
            return math.log(self._random.uniform(1.5, 5))
        return shared if self._noise == "shared" else 0


def true_levels(random: Generator) -> dict[str, float]:
    """Each backend's speed. The noisy one is just 15% from the best other, which is the hardest."""
    noisy, best, *others = BACKENDS
    levels = {noisy: DIFFERENT ** random.choice([-1, 1]), best: 1.0}
    for backend in others:
        levels[backend] = 1 / random.choice([1, 1.05, DIFFERENT, 1.35])
    return levels


def true_speeds(levels: dict[str, float]) -> dict[Case, float]:
    speeds = {}
    for backend, weights, size in itertools.product(levels, WEIGHTS, SIZES):
        density = {"density": 0.1} if weights == "sparse" else {}
        case = Case(backend=backend, weights=weights, batch_size=size, threads=2, **density)
        speeds[case] = 1e5 * levels[backend] * WEIGHTS[weights] * SIZES[size]
    return speeds


def claims(rows: list[Row]) -> Iterator[tuple[str, str, str]]:
    """What the printed answer says of each pair of backends, with the leader first."""
    for section in answers.fastest(rows):
        for sentence in re.split(r"\. ", " ".join(section.lines)):
            names = re.findall("|".join(BACKENDS), sentence)
            verdict = re.search("tied|cannot tell|times as fast", sentence)
            for other in names[1:] if verdict else ():
                yield verdict[0], names[0], other


def tally(noise: str, sweeps: int, seed: int = 0) -> Counter[str]:
    random = np.random.default_rng(seed)
    counts = Counter[str]()
    for _ in range(sweeps):
        levels = true_levels(random)
        # A slow machine has time for the first three rounds alone.
        rows = Simulation(random, true_speeds(levels), noise).run(random.choice([3, 4, 6]))
        for verdict, leader, other in claims(rows):
            lead = levels[leader] / levels[other]
            counts[verdict] += 1
            if verdict == "tied" and max(lead, 1 / lead) >= DIFFERENT - 1e-9:
                counts["false ties"] += 1
            if verdict == "times as fast" and lead < 1:
                counts["reversed leads"] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=1000, help="for each kind of noise")
    parser.add_argument("--noise", nargs="+", choices=NOISES, default=list(NOISES))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for noise in arguments.noise:
        counts = tally(noise, arguments.sweeps, arguments.seed)
        print(f"{noise} ({NOISES[noise]}), in {arguments.sweeps:,} sweeps:")
        print(f"  {counts['tied']:,} ties. {counts['false ties']:,} truly differ by 15% or more.")
        leads = counts["times as fast"]
        print(f"  {leads:,} leads. {counts['reversed leads']:,} name the slower backend.")
        print(f"  {counts['cannot tell']:,} times it cannot tell.", flush=True)


if __name__ == "__main__":
    main()
