"""Times live workers in alternating short blocks, so that all of them meet the same noise."""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from benchbed.probes import machine
from benchbed.spec import Case
from benchbed.spec.protocol import Block
from benchbed.supervisor.member import Member
from benchbed.supervisor.stretches import (
    FixedStretch,
    Length,
    LongStretch,
    Stretch,
    TimedStretch,
)
from benchbed.worker.session import Session


class _TurnLength(NamedTuple):
    usual_s: float
    longest_s: float  # for code with periodic work
    shortest_on_gpu_s: float = 0.0  # for such code, since each turn begins with a cold step


# Longer turns would save untimed steps. But the fewer turns a round has, the less of the machine's
# noise it shares with its rivals, and the wider the intervals of their ratios are.
TURN_SECONDS = 0.025
_IN_A_SWEEP = _TurnLength(TURN_SECONDS, 0.25, 0.125)
# A cold start costs the gate's two sides alike, so they can take shorter turns, which are sharper.
_IN_A_PAIR = _TurnLength(0.015, 0.02)
_IN_A_PAIR_ON_A_GPU = _TurnLength(0.015, 0.1)  # where each turn ends with a wait for the device
# A pause leaves the caches cold. The built-in model then takes one untimed step, if a step is
# shorter than this. A user's steps must all be timed, so they get longer turns instead.
_SHORT_STEP_S = 0.05
_TURNS_A_STRETCH = 8
# A loader's reads and sleeps finish while its worker is paused. Long turns make that negligible.
_PREFETCHING_STEPS, _PREFETCHING_SECONDS = 64, (0.5, 3.0)
_FIRST_PASS_SHARE = 1 / 3  # of a round's length, up to which the first pass is left as warm-up
_LEAST_PAIRED_BLOCKS = 5
_ENOUGH_CALLS, _CALLS_A_TURN = 1000, 250


def time_in_turns(members: Sequence[Member], length: Length) -> None:
    """Time a stretch of each member. All advance at the same pace, and end together."""
    for member in members:
        _warm_up([member], length, TURN_SECONDS)
    stretches = {member: _stretch([member], length) for member in members if member.can_step}

    while stretches:
        wanted = {
            member: _turn_steps(member, stretch, _IN_A_SWEEP)
            for member, stretch in stretches.items()
        }
        due = next_turns(stretches, wanted)
        for member in turn_order(due):
            stretch = stretches[member]
            is_cold = len(members) > 1 and member.worker.step_s < _SHORT_STEP_S
            lead_in = int(is_cold and not member.host.kind.has_periodic_work)
            block = _take_turn(member, stretch.next_block(wanted[member]), lead_in)
            if block:
                member.add(block)
                stretch.note_pause(block.steps, _busy_seconds(block))
                stretch.add(block.steps, block.seconds, block.pass_steps)
            if not block or stretch.is_done():
                del stretches[member]


def next_turns(stretches: dict[Member, Stretch], turn_steps: dict[Member, int]) -> list[Member]:
    """Those whose turn it is. One that is more than a turn ahead of another waits for it."""
    progress, after_turn = {}, {}
    for member, stretch in stretches.items():
        goal = stretch.goal()
        progress[member] = stretch.steps / goal
        after_turn[member] = (stretch.steps + turn_steps[member]) / goal
    earliest_end = min(after_turn.values())
    return [member for member in stretches if progress[member] < earliest_end]


def turn_order(members: list[Member]) -> list[Member]:
    """Random, but the backends that do the same work follow each other. A machine's noise changes
    within a second, so the nearer two turns are, the more of it cancels in their ratio."""
    rivals: dict[Case, list[Member]] = {}
    for member in random.Random().sample(members, len(members)):
        rivals.setdefault(replace(member.record.case, backend=""), []).append(member)
    return [member for same_work in rivals.values() for member in same_work]


def time_in_step(members: Sequence[Member], length: Length) -> None:
    """Time the very same steps of each member, in the same blocks. One's end is that of all."""
    _warm_up(members, length, _IN_A_PAIR.usual_s)
    if not all(member.can_step for member in members):
        return
    stretch = _stretch(members, length, _LEAST_PAIRED_BLOCKS)
    turn = _IN_A_PAIR_ON_A_GPU if members[0].record.case.on_gpu else _IN_A_PAIR
    while not stretch.is_done():
        wanted = max(_turn_steps(member, stretch, turn) for member in members)
        # A side that is much the slower must not be given blocks that outlast its timeout.
        wanted = min(wanted, *(m.worker.block_steps(_PREFETCHING_SECONDS[1]) for m in members))
        steps = stretch.next_block(wanted)
        order = random.Random().sample(list(members), len(members))
        # Every side takes its turn, so that a fault that both have shows in both.
        blocks = [block for member in order if (block := _take_turn(member, steps))]
        if len(blocks) < len(members) or len({block.steps for block in blocks}) > 1:
            return
        for member, block in zip(order, blocks, strict=True):
            member.add(block)
        seconds = statistics.fmean(block.seconds for block in blocks)
        stretch.note_pause(steps, max(map(_busy_seconds, blocks)))
        stretch.add(steps, seconds, _longest([block.pass_steps for block in blocks]))


def _busy_seconds(block: Block) -> float:
    """A loader's restart is left out, since whole passes already give it its true weight."""
    return block.seconds - (block.input_wait_s or 0)


def _take_turn(member: Member, steps: int, lead_in: int = 0) -> Block | None:
    """None if the member has failed, or its script has ended."""
    with member.awake() as worker:
        return worker.run_up_to(steps, lead_in)
    return None


def _warm_up(members: Sequence[Member], length: Length, turn_s: float) -> None:
    """Bring members that are to take the same steps up to their first timed step."""
    if not members[0].host.kind.has_periodic_work:
        refill_steps = members[0].worker.block_steps(min(length.seconds, turn_s))
        for member in members:
            member.begin_timing(refill_steps=refill_steps)
        return
    leader = members[0]
    untimed = max(member.worker.steps_taken for member in members)
    if not leader.is_first:
        untimed = length.later_start or (leader.record.rounds[0].first_step or 0) - 2
    elif (pass_steps := leader.opening.pass_steps) and not leader.record.crashed_after:
        # The first pass fills caches and compiles for new shapes, which a long run does only once.
        most_s = _FIRST_PASS_SHARE * length.seconds
        most_steps = _FIRST_PASS_SHARE * min(member.worker.steps_left for member in members)
        if pass_steps * leader.worker.step_s <= most_s and pass_steps <= most_steps:
            # A script's first evaluation, which may compile too, comes only after that pass.
            leader.warm_up_to(pass_steps - (not leader.opening.may_end), most_s)
            untimed = max(untimed, leader.worker.steps_taken)
    for member in members:
        if member.ok:
            member.warm_up_to(untimed)
        member.begin_timing(refill_steps=1)


def _stretch(members: Sequence[Member], length: Length, least_blocks: int = 1) -> Stretch:
    step_s = statistics.fmean(member.worker.step_s for member in members)
    steps_left = max(1, min(member.worker.steps_left for member in members))
    if not length.is_limit:
        return TimedStretch(step_s, length.seconds, least_blocks, steps_left)
    if not members[0].is_first:
        record = members[0].record
        return FixedStretch(step_s, length.later_steps_of(record.id) or record.rounds[0].steps)
    if reach := min(filter(None, (m.record.crashed_after for m in members)), default=None):
        return FixedStretch(step_s, max(1, (reach - members[0].worker.steps_taken) // 2))
    if length.runs_on:
        return TimedStretch(step_s, length.seconds, least_blocks, steps_left)
    has_passes = any(member.opening.restarts_batches for member in members)
    pass_steps = _longest([member.opening.pass_steps for member in members])
    most_steps = min(length.most_steps, steps_left)
    return LongStretch(step_s, length.seconds, has_passes, pass_steps, most_steps)


def _longest(passes: list[int | None]) -> int | None:
    """None unless all the lengths are known."""
    known = [steps for steps in passes if steps]
    return max(known) if len(known) == len(passes) else None


def _turn_steps(member: Member, stretch: Stretch, length: _TurnLength) -> int:
    worker, total_s = member.worker, stretch.goal() * stretch.step_s
    turn_s = length.usual_s
    if member.opening.prefetches:
        shortest, longest = _PREFETCHING_SECONDS
        turn_s = min(max(shortest, _PREFETCHING_STEPS * stretch.step_s), longest)
    elif member.host.kind.has_periodic_work:
        shortest_s = length.shortest_on_gpu_s if member.record.case.on_gpu else 0
        turn_s = min(max(turn_s, shortest_s, total_s / _TURNS_A_STRETCH), length.longest_s)
        if member.opening.restarts_batches and not stretch.pass_steps:
            return min(worker.block_steps(min(turn_s, total_s)), stretch.cautious_block())
    return worker.block_steps(min(turn_s, total_s))


def time_calls(members: Sequence[Member], seconds: float) -> None:
    """Time single calls, for latency, in the members that only predict. A high percentile needs
    many calls, so each gets up to three times `seconds`."""
    due = [member for member in members if member.ok and not member.opening.trains]
    while due:
        least_s = min(sum(member.round.call_seconds) for member in due)
        for member in random.Random().sample(due, len(due)):
            calls = member.round.call_seconds
            if sum(calls) > least_s + TURN_SECONDS:
                continue
            with member.awake() as worker:
                count = min(_CALLS_A_TURN, max(4, 2 * worker.block_steps(TURN_SECONDS)))
                calls += [round(call, 8) for call in worker.call(Session.time_calls, count)]
            if not member.ok or len(calls) >= _ENOUGH_CALLS or sum(calls) >= 3 * seconds:
                due.remove(member)


@contextmanager
def watching_load(members: Sequence[Member]) -> Iterator[list[str]]:
    """Gives a list that ends up with a sentence, if other processes took cores that were needed."""

    def others_seconds() -> float:
        ours = sum(member.worker.child.cpu_seconds() for member in members) + time.process_time()
        return machine.busy_seconds() - ours

    found: list[str] = []
    before, began = others_seconds(), time.monotonic()
    yield found
    window = time.monotonic() - began
    if window > 0.2 and members and all(member.ok for member in members):
        others = (others_seconds() - before) / window
        needed = max(1 if m.record.case.on_gpu else m.record.case.threads or 1 for m in members)
        if others > max(0, len(machine.allowed_cpus()) - needed) + 0.4:
            found.append(f"other processes kept {others:.1f} CPU cores busy")
