"""What explains a difference between two versions with different numbers of ranks."""

import math

from benchbed.spec.training import Comparison, Trace, Training

OVERLAPPING = "overlapping"  # among a trace's samplers
_SAME_SUM = 1e-6


def other_shuffle(leader: Trace, candidate: Trace) -> str | None:
    """A comparison gives all samplers one seed, which would hide this."""
    for who, one, other in (("Its", candidate, leader), ("The baseline's", leader, candidate)):
        if OVERLAPPING in one.samplers and OVERLAPPING not in other.samplers:
            return f"{who} ranks give DistributedSampler different seeds, so their samples overlap."
    return None


def explained_by_data(leader: Trace, candidate: Trace) -> Comparison | None:
    """None if the two have as many ranks, or train on the same samples."""
    if leader.ranks == candidate.ranks:
        return None
    mine, theirs = candidate.samples_a_step, leader.samples_a_step
    if mine and theirs and mine != theirs:
        note = (
            f"A step holds {mine:,} samples over all ranks, and {theirs:,} in the baseline. For "
            "the same training, divide the batch size by the number of ranks."
        )
        return Comparison(Training.DIFFERENT, note)
    sums = [sum(one.input_sums) for one in (leader, candidate)]
    if math.isclose(*sums, rel_tol=_SAME_SUM, abs_tol=_SAME_SUM):
        return None
    for who, one in (("Its", candidate), ("The baseline's", leader)):
        if one.ranks > 1 and len(set(one.input_sums)) == 1:
            return Comparison(Training.DIFFERENT, f"{who} ranks all train on the same batches.")
    note = (
        "The two do not train on the same samples in their first steps. Another order of the data, "
        "or other random augmentations, make their gradients differ, and would hide any fault. For "
        "a verdict, share out one order with a DistributedSampler, and do not augment."
    )
    return Comparison(Training.UNKNOWN, note)


def may_be_batch_norm(leader: Trace, candidate: Trace) -> bool:
    has_statistics = any(one.has_batch_statistics and one.ranks > 1 for one in (leader, candidate))
    is_open = leader.ranks != candidate.ranks and not explained_by_data(leader, candidate)
    return has_statistics and is_open


def explained_by_batch_norm(frozen: Comparison) -> Comparison:
    """`frozen` is the verdict with batch norm's statistics frozen in both."""
    if frozen.verdict in (Training.SAME, Training.CLOSE):
        note = (
            "Batch norm explains the difference: each rank normalises over its own samples alone. "
            "With its statistics frozen in both versions, they train alike. SyncBatchNorm "
            "normalises over all the ranks."
        )
        return Comparison(Training.DIFFERENT, note)
    remark = "Both ran with batch norm's statistics frozen for this, since those differ too."
    return Comparison(Training.DIFFERENT, f"{frozen.note} {remark}")
