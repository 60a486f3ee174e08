"""Compares the ranks of one job with each other: their mistakes, and their waits."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import fmean, median
from typing import NamedTuple

from benchbed.spec.ranks import RankFacts, RankUse
from benchbed.spec.text import format_bytes, format_count, format_seconds

NEXT_STEPS = {
    "ranks-differ": "",  # its remedy depends on the cause
    "same-data": "Give the loader a DistributedSampler, or each rank a seed of its own.",
    "same-order": "Call the sampler's set_epoch(epoch) before each epoch.",
    "needless-sync": "Run all but the last batch of each update inside model.no_sync().",
    "straggler": "",  # its sentence says where to look
}
WRONG_TRAINING = ("ranks-differ", "same-data", "same-order")

_FEWEST_INPUTS, _FEWEST_WAITS = 3, 10
# Unlike processors may round an update differently.
_LEAST_GAP_TO_MOVEMENT = 0.01
_LEAST_WAITING_SHARE, _LEAST_WAITING_S, _LEAST_SHARE_OF_STEPS = 0.2, 0.002, 0.8
_MOST_RANKS_LISTED = 16


def mistakes(ranks: Sequence[RankFacts]) -> dict[str, str]:
    """A sentence by the code of each finding."""
    found = {
        "ranks-differ": next(filter(None, (_parting(*pair) for pair in _pairs(ranks))), None),
        "same-data": _same_data(ranks),
        "same-order": _same_order(ranks),
        "needless-sync": _needless_sync(ranks),
    }
    return {code: sentence for code, sentence in found.items() if sentence}


def _pairs(ranks: Sequence[RankFacts]) -> Iterator[tuple[RankFacts, RankFacts]]:
    """Each rank with the first of those that should hold the same weights."""
    is_silent = not any(one.peers or one.moves_tensors or one.is_split for one in ranks)
    for one in ranks:
        first = next((other for other in ranks if is_silent or other.rank in one.peers), one)
        if first is not one:
            yield first, one


def _parting(first: RankFacts, other: RankFacts) -> str | None:
    steps = sorted(first.weights.keys() & other.weights.keys())
    apart = []
    for step in steps:
        gap = math.dist(first.weights[step], other.weights[step])
        movement = math.dist(first.weights[step], first.weights[steps[0]])
        apart.append(gap > _LEAST_GAP_TO_MOVEMENT * movement)
    if len(steps) < _FEWEST_INPUTS or not all(apart[-2:]):
        return None
    since = next(step for at, step in enumerate(steps) if all(apart[at:]))
    words = f"the weights of ranks {first.rank} and {other.rank} differ from step {since:,} on"
    if first.has_ddp:
        words += ", so each trains a model of its own."
        return f"{words} Call the DistributedDataParallel model itself, and not its `.module`."
    words += f", and they had exchanged no gradients or weights by step {steps[-1]:,}."
    return f"{words} Unless they do so later, wrap the model in DistributedDataParallel."


def _same_data(ranks: Sequence[RankFacts]) -> str | None:
    """Ranks that split a model rightly share their data, and are not each other's peers."""
    for one, other in combinations(ranks, 2):
        varies = len(set(one.inputs.values())) >= _FEWEST_INPUTS  # a made-up batch may be constant
        if other.rank in one.peers and varies and one.has_inputs_of(other):
            who = "every rank trains"
            if len(ranks) < one.ranks or not all(map(one.has_inputs_of, ranks)):
                who = f"ranks {one.rank} and {other.rank} train"
            return f"{who} on the same batches, so the samples counted are repeats."
    return None


def _same_order(ranks: Sequence[RankFacts]) -> str | None:
    if all(len(one.orders) > 1 and len(set(one.orders)) == 1 for one in ranks):
        return "every epoch has the same order, although the sampler is set to shuffle."
    return None


def _needless_sync(ranks: Sequence[RankFacts]) -> str | None:
    if (count := min(one.syncs_an_update for one in ranks)) > 1:
        return f"the gradients are averaged over the ranks {count} times for each update."
    return None


class WaitSplit(NamedTuple):
    """Seconds a step, for a usual rank among those that do not arrive last."""

    communication_s: float  # the wait of the rank that arrives last
    waiting_s: float  # for that rank
    data_s: float


def _common_steps(ranks: Sequence[RankFacts]) -> list[int]:
    """Those in which all were timed. The collectives of split weights cannot be seen."""
    if len(ranks) < 2 or any(one.is_split for one in ranks):
        return []
    return sorted(set.intersection(*(set(one.waits) for one in ranks)))


def split_waits(ranks: Sequence[RankFacts]) -> WaitSplit | None:
    if not (steps := _common_steps(ranks)):
        return None
    splits = []
    for step in steps:
        (least_s, _), *others = sorted(one.waits[step] for one in ranks)
        total_s, data_s = map(median, zip(*others, strict=True))
        splits.append((least_s, total_s - least_s, data_s))
    return WaitSplit(*map(fmean, zip(*splits, strict=True)))


def straggler(ranks: Sequence[RankUse], step_s: float) -> tuple[int, str] | None:
    """The rank that the others wait for in nearly every step, and a sentence on it."""
    steps = _common_steps([one.facts for one in ranks])
    if len(steps) < _FEWEST_WAITS:
        return None
    slow = min(ranks, key=lambda one: median(one.facts.waits[step][0] for step in steps))
    others = [one for one in ranks if one is not slow]
    leads, longer_loads = [], []
    for step in steps:
        own_wait_s, own_data_s = slow.facts.waits[step]
        leads.append(median(one.facts.waits[step][0] for one in others) - own_wait_s)
        longer_loads.append(own_data_s - median(one.facts.waits[step][1] for one in others))
    lead_s = median(leads)
    is_steady = fmean(lead > lead_s / 3 for lead in leads) >= _LEAST_SHARE_OF_STEPS
    if not is_steady or lead_s < max(_LEAST_WAITING_S, _LEAST_WAITING_SHARE * step_s):
        return None

    words = f"rank {slow.facts.rank} keeps the others waiting for {format_seconds(lead_s)} of a "
    words += f"step's {format_seconds(step_s)}."
    extra = {n: s - median(one.lines.get(n, 0) for one in others) for n, s in slow.lines.items()}
    line = max(extra, key=extra.__getitem__, default=None)
    place = f"at {line}" if line and extra[line] > lead_s / 2 else ""
    if median(longer_loads) > lead_s / 2:
        words += f" It takes that much longer to load a batch{place and f', {place}'}."
    elif place:
        words += f" It spends that time {place}."
    else:
        words += " Its loading is no slower. Look for larger batches, or a slower or shared device."
    return slow.facts.rank, words


def rank_lines(ranks: Sequence[RankUse]) -> list[str]:
    """One for each rank. Of many, those that wait least."""
    steps = _common_steps([one.facts for one in ranks])

    def mean_wait_s(one: RankUse, at: int = 0) -> float:
        return fmean(one.facts.waits[step][at] for step in steps) if steps else 0.0

    shown = sorted(ranks, key=mean_wait_s)[:_MOST_RANKS_LISTED]
    lines = []
    for one in sorted(shown, key=lambda one: one.facts.rank):
        parts = (
            [f"{format_count(one.samples / one.steps)} samples a step on average"]
            if one.samples
            else []
        )
        if steps:
            parts.append(f"{format_seconds(mean_wait_s(one))} of a step in collectives")
            parts.append(f"{format_seconds(mean_wait_s(one, 1))} waiting for data")
        for size, where in ((one.peak_rss_bytes, "host"), (one.peak_device_bytes, "GPU")):
            parts += [f"at most {format_bytes(size)} on the {where}"] if size else []
        lines.append(f"Rank {one.facts.rank}: {', '.join(parts) or 'nothing was counted'}.")
    if left_out := len(ranks) - len(shown):
        lines.append(f"The other {left_out:,} ranks wait longer in collectives than these.")
    return lines
