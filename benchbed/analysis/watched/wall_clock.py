"""Where a watched training's wall clock went."""

from benchbed.spec.timeline import OTHER, PARTS, TRAINING, Rank, Stretch, mean_step_s
from benchbed.store.timelines import parts_within

_RECENT_SHARE = 0.5  # of the steps so far, whose pace foretells the rest


def parts_of(stretch: Stretch) -> dict[str, float]:
    """Every part, in their usual order. They add up to its seconds."""
    parts = dict.fromkeys(PARTS, 0.0) | stretch.parts
    parts[TRAINING] = max(0.0, stretch.seconds - sum(stretch.parts.values()))
    return parts


def wall_clock(rank: Rank) -> dict[str, float]:
    """The same for a whole training, with the time after its last step."""
    totals = dict.fromkeys(PARTS, 0.0)
    for stretch in rank.stretches:
        for part, seconds in parts_of(stretch).items():
            totals[part] += seconds
    after_s = max(0.0, rank.ended_s - rank.began_s - sum(totals.values()))
    known = rank.process.since_last_step if rank.training.after is None else rank.training.after
    after = parts_within(known, after_s)
    for part, seconds in after.items():
        totals[part] += seconds
    totals[OTHER] += max(0.0, after_s - sum(after.values()))
    return totals


def seconds_left(rank: Rank) -> float | None:
    """At the recent pace, with its evaluations and pauses. None unless the total is known."""
    planned = rank.training.planned_steps or 0
    recent = [one for one in rank.stretches[1:] if one.last_step > rank.steps * _RECENT_SHARE]
    if not (rank.is_running and recent) or planned <= rank.steps:
        return None
    return (planned - rank.steps) * mean_step_s(recent)
