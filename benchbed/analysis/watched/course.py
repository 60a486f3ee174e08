"""The course of a watched training: its wall clock, and its findings in words."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from benchbed.analysis.recompiles import recompile_sentences
from benchbed.analysis.watched.changes import Leak, find_leak, find_recompiling, find_slowdown
from benchbed.analysis.watched.wall_clock import wall_clock
from benchbed.observer.timeline.journal import host_token
from benchbed.spec.text import format_bytes, format_count, format_duration, format_seconds
from benchbed.spec.timeline import Rank, Timeline, mean_step_s

_LEAST_SILENCE_S = 60  # of a process that writes every two seconds
_LATEST_WAITS = 20  # steps
_LEAST_SHARE_OF_LEAK = 0.2  # that a variable must explain to be blamed


class Change(NamedTuple):
    step: int
    sentence: str
    next_step: str


@dataclass
class Course:
    timeline: Timeline
    parts: dict[str, float]  # seconds
    leak: Leak | None
    changes: dict[str, Change]  # by the finding's code


def course_of(timeline: Timeline) -> Course:
    leaks = {id(rank): find_leak(rank) for rank in timeline.ranks}
    searches: dict[str, Callable[[Rank], Change | None]] = {
        "stall": _stall,
        "memory-growth": lambda rank: _memory_growth(rank, leaks[id(rank)]),
        "slowdown": _slowdown,
        "recompiles": _recompiles,
    }
    changes = {}
    for code, search in searches.items():
        if found := next(_of_each_rank(search, timeline), None):
            changes[code] = found
    leak = next(filter(None, leaks.values()), None)
    return Course(timeline, wall_clock(timeline.lead), leak, changes)


def _of_each_rank(search: Callable[[Rank], Change | None], timeline: Timeline) -> Iterator[Change]:
    for rank in sorted(timeline.ranks, key=_order_of_suspicion):
        if found := search(rank):
            who = f"On rank {rank.process.rank}, " if rank.process.ranks > 1 else ""
            yield found._replace(sentence=who + found.sentence)


def _order_of_suspicion(rank: Rank) -> tuple:
    """When one rank hangs or slows down, so do those that wait for it. On a GPU they may wait at
    any line, but they have got further."""
    stall = rank.process.stalls[-1] if rank.process.stalls else None
    waits = rank.training.rank_facts.waits if rank.training.rank_facts else {}
    latest_s = sum(waits[step][0] for step in sorted(waits)[-_LATEST_WAITS:])
    return bool(stall and stall.may_wait_for_ranks), stall.step if stall else 0, latest_s


def _stall(rank: Rank) -> Change | None:
    process = rank.process
    for stall in reversed(process.stalls):
        step = stall.step - rank.training.steps_before
        has_ended_well = process.has_ended and not process.error and not rank.launch.exit_code
        # Work after the last step, such as an export, is no stall once it is known to be that.
        is_the_end = step == rank.steps and (has_ended_well or not rank.ends_process)
        if not 0 < step <= rank.steps or is_the_end:
            continue
        if step < rank.steps:
            pause = next(one for one in rank.stretches if one.last_step > step)
            words = f"no step came for {format_duration(pause.longest_s)} after step {step:,}"
            words += f". Before it went on, it stood at {stall.line}."
        else:
            waited = format_duration(process.seen_s - rank.stretches[-1].ended_s)
            has, stands = ("has come", "stands") if rank.is_running else ("came", "stood")
            words = f"no step {has} in the {waited} after step {step:,}."
            words += f" It {stands} at {stall.line}."
        return Change(step, words, "The last part of `benchbed show` gives each process's stack.")
    silent_s = time.time() - process.written
    is_heard = rank.is_running and process.host == host_token() and not process.why_stopped
    if is_heard and silent_s > _LEAST_SILENCE_S:
        words = f"it has not answered for {format_duration(silent_s)}, since step {rank.steps:,}."
        cause = "It is suspended, or hangs in native code that holds Python's lock."
        return Change(rank.steps, words, cause)
    return None


def _memory_growth(rank: Rank, leak: Leak | None) -> Change | None:
    if not leak:
        return None
    memory = "device" if leak.is_on_device else "host"
    words = f"from step {leak.step:,}, {memory} memory grows by "
    words += f"{format_bytes(leak.bytes_per_step)} a step"
    if left := leak.steps_until_full:
        since = [one for one in rank.stretches[1:] if one.last_step >= leak.step]
        words += f", and would be full in {format_count(left)} more steps"
        words += f" (about {format_duration(left * mean_step_s(since))})"
    growing = rank.training.growing
    size = growing.bytes_per_step if growing else None
    if growing and (size is None or size >= _LEAST_SHARE_OF_LEAK * leak.bytes_per_step):
        place = f", at {growing.line}" if growing.line else ""
        if size is None:
            words += f". `{growing.name}` keeps the graph of every step{place}."
            return Change(leak.step, words, "Add the loss's .detach() or .item() to it.")
        words += f". `{growing.name}` grows with it{place}."
        return Change(leak.step, words, "Keep less, or keep numbers in place of tensors.")
    return Change(
        leak.step,
        f"{words}. No variable of the script was seen to grow as much.",
        "Look at the loader's workers, and at what a library keeps.",
    )


def _slowdown(rank: Rank) -> Change | None:
    if not (found := find_slowdown(rank)):
        return None
    before, after = format_seconds(found.before_s), format_seconds(found.after_s)
    words = f"from step {found.step:,}, a step takes {after} in place of {before}."
    if found.is_gradual:
        words = f"from step {found.step:,}, a step's time climbs from {before} to {after}."
    added = format_seconds(min(found.added_s, found.after_s - found.before_s))
    if found.is_data:
        place = f", at {found.line}," if found.line else ""
        words += f" Waiting for data{place} accounts for {added} of the rise."
        return Change(found.step, words, "Look at the data set, and at the disk that it reads.")
    if found.line:
        return Change(found.step, f"{words} {found.line} accounts for {added} of the rise.", "")
    return Change(
        found.step,
        f"{words} No line has grown more than the others.",
        "Look for other work on the machine, for heat, or for larger batches.",
    )


def _recompiles(rank: Rank) -> Change | None:
    if not (found := find_recompiling(rank)):
        return None
    words = f"from step {found.step:,}, {found.share:.0%} of the time goes to compiling."
    return Change(found.step, words, recompile_sentences(rank.training.recompiles))
