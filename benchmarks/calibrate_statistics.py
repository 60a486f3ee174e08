"""How often are the verdicts of gate, compare and history wrong on simulated timings?

    python benchmarks/calibrate_statistics.py [gate] [compare] [history] [power] [--trials 200]

Nothing is measured, and the noise is seeded, so every machine prints the same rates.
"""

import argparse
import math
import statistics
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from benchbed.regression.verdicts import Rule, Verdict, is_settled
from benchbed.stats.steps import find_new_step, find_steps

THRESHOLD = 0.03
MOST_PAIRS = 40
LENGTHS = (20, 50, 100, 300)
NOISES = (0.01, 0.03, 0.1)


def draw(random: Generator, count: int, heavy: bool) -> NDArray:
    """Draws noise of variance 1: normal, or Student's t with 3 degrees of freedom if `heavy`."""
    if heavy:
        return random.standard_t(3, count) / math.sqrt(3)
    return random.normal(size=count)


def gate_memory(random: Generator, rise: float, noise: float) -> tuple[Verdict, int]:
    """Returns the gate's last verdict on memory, and the number of pairs that it took.

    `noise` is the standard deviation of a pair's log ratio.
    """
    rule, pairs = Rule(THRESHOLD, 1, ["memory"]), []
    for error in noise * draw(random, MOST_PAIRS, heavy=False):
        head = (1 + rise) * math.exp(error)
        pairs.append(({"time": 1.0, "memory": 1.0}, {"time": 1.0, "memory": head}))
        judgements = rule.paired("", pairs)
        if is_settled(judgements):
            break
    return judgements[0].verdict, len(pairs)


def suite_fails(random: Generator, factors: Sequence[float], shared: float, own: float) -> bool:
    """Whether `compare` fails a suite in which each benchmark's time is multiplied by a factor.

    Each process has normal noise of `shared`, which all its benchmarks have in common, and each
    benchmark has heavy-tailed noise of `own` on top.
    """
    count = len(factors)
    base = np.exp(random.normal(0, shared) + own * draw(random, count, heavy=True))
    head = np.exp(random.normal(0, shared) + own * draw(random, count, heavy=True)) * factors
    pairs = [({"time": old}, {"time": new}) for old, new in zip(base, head, strict=True)]
    judgements = Rule(THRESHOLD, 2 * count).suite("time", [""] * count, pairs)
    judgements.append(Rule(THRESHOLD, 2).whole_set("", pairs))
    return any(judgement.verdict == Verdict.SLOWER for judgement in judgements)


def unchanged_series(
    random: Generator, length: int, noise: float, correlation: float, heavy: bool
) -> NDArray:
    """Returns timings whose logarithms are AR(1) noise with the standard deviation `noise`."""
    warm_up = 30
    values = draw(random, warm_up + length, heavy) * noise * math.sqrt(1 - correlation**2)
    for at in range(1, len(values)):
        values[at] += correlation * values[at - 1]
    return np.exp(values[warm_up:])


def reported_steps(seconds: NDArray) -> list[int]:
    """Returns the indices of all the steps that `history` reports, both lasting and possible."""
    timings = seconds.tolist()
    indices = [step.index for step in find_steps(timings, THRESHOLD)]
    if new_step := find_new_step(timings, max(indices, default=0), THRESHOLD):
        indices.append(new_step.index)
    return indices


def print_gate(random: Generator, trials: int) -> None:
    print(f"gate: verdicts on memory, with at most {MOST_PAIRS} pairs")
    for rise in (0, 0.1):
        for noise in (0.01, 0.03, 0.05, 0.1):
            gates = [gate_memory(random, rise, noise) for _ in range(trials)]
            verdicts = Counter(verdict for verdict, _ in gates)
            passed = verdicts[Verdict.SAME] + verdicts[Verdict.NOT_WORSE] + verdicts[Verdict.BETTER]
            print(
                f"  rise {rise:3.0%}, noise {noise:3.0%}: passes {passed / trials:6.1%}, "
                f"worse {verdicts[Verdict.WORSE] / trials:6.1%}, "
                f"inconclusive {verdicts[Verdict.INCONCLUSIVE] / trials:6.1%}, "
                f"median {statistics.median(pairs for _, pairs in gates):.0f} pairs"
            )


def print_compare(random: Generator, trials: int) -> None:
    counts = (5, 26, 100)
    for shared, own in ((0.05, 0.05), (0.05, 0.1), (0.1, 0.1)):
        print(f"compare: failed suites of {counts}; shared noise {shared:.0%}, own {own:.0%}")
        for words, factor, changed in (
            ("unchanged", 1, 0),
            ("one takes 10 times as long", 10, 1),
            ("three take twice as long", 2, 3),
            ("three take 3 times as long", 3, 3),
            ("all take 1.5 times as long", 1.5, max(counts)),
            ("all take twice as long", 2, max(counts)),
        ):
            rates = []
            for count in counts:
                factors = np.ones(count)
                factors[:changed] = factor
                failures = sum(suite_fails(random, factors, shared, own) for _ in range(trials))
                rates.append(f"{failures / trials:6.1%}")
            print(f"  {words:28}", *rates, flush=True)


def print_history(random: Generator, trials: int) -> None:
    print(f"history: unchanged series of {LENGTHS} runs with a false step, at noise of {NOISES}")
    for correlation in (0, 0.3, 0.6, 0.8):
        for heavy in (False, True):
            cells = []
            for length in LENGTHS:
                # One series is scaled to each noise, which matters only beside the threshold.
                alarms = np.zeros(len(NOISES))
                for _ in range(trials):
                    series = unchanged_series(random, length, 1, correlation, heavy)
                    alarms += [bool(reported_steps(series**noise)) for noise in NOISES]
                cells.append(" ".join(f"{count / trials:5.1%}" for count in alarms))
            tails = "heavy " if heavy else "normal"
            print(f"  correlation {correlation:.1f}, {tails}:", " | ".join(cells), flush=True)


def print_power(random: Generator, trials: int) -> None:
    sizes, noise = (0.04, 0.06, 0.1, 0.2), 0.02
    print(f"history: steps of {sizes} found within 3 runs of their place, at noise of {noise:.0%}")
    for correlation in (0, 0.6):
        for length, at in ((20, 10), (100, 50), (100, 97), (100, 99)):
            rates = []
            for size in sizes:
                found = 0
                for _ in range(trials):
                    series = unchanged_series(random, length, noise, correlation, heavy=False)
                    series[at:] *= 1 + size
                    found += any(abs(index - at) <= 3 for index in reported_steps(series))
                rates.append(f"{found / trials:4.0%}")
            place = f"{at:2} runs before and {length - at:2} after"
            print(f"  correlation {correlation:.1f}, {place}:", *rates, flush=True)


PARTS = {
    "gate": print_gate,
    "compare": print_compare,
    "history": print_history,
    "power": print_power,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--trials", type=int, default=200, help="simulations for each figure")
    arguments = parser.parse_args()
    for part in arguments.parts:
        if part not in PARTS:
            parser.error(f"unknown part {part!r}: choose from {', '.join(PARTS)}")
    for part in arguments.parts or PARTS:
        PARTS[part](np.random.default_rng(0), arguments.trials)


if __name__ == "__main__":
    main()
