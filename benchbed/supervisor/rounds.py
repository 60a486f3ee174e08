"""The life of a round: its workers are opened, timed, read and closed."""

import uuid
from collections.abc import Callable, Sequence
from functools import partial

from benchbed.spec.record import Record
from benchbed.supervisor.crew import Crew
from benchbed.supervisor.host import Host
from benchbed.supervisor.member import Member
from benchbed.supervisor.passes import Extras
from benchbed.supervisor.turns import watching_load

Timing = Callable[[Sequence[Member]], None]  # begins the members' timing, and adds their blocks


def complete_round(
    members: Sequence[Member],
    timing: Timing,
    extras: Callable[[Member], Extras],
    on_end: Callable[[Member], None] = lambda _: None,
    at_once: int = 1,
) -> None:
    """Time members that are open, then read, verify and end each one.

    Up to `at_once` members are verified side by side. `on_end` is called once all have ended.
    """
    group = uuid.uuid4().hex[:12]
    with watching_load(members) as load:
        timing(members)
    timed = [member for member in members if member.ok and member.round.block_steps]
    for member in timed:
        member.read(extras(member))
    with Crew(at_once) as crew:
        for member in timed:
            if len(crew.busy) == crew.size:
                crew.next_done().end()
            crew.begin(member, partial(member.close, extras(member)))
        while crew.busy:
            crew.next_done().end()

    for member in members:
        member.end()
        member.round.group = group
        member.round.usage.contention = next(iter(load), None)
    for member in timed:
        member.make_up_passes(extras(member))
        if extras(member).twin:
            member.check_twin()
    for member in members:
        on_end(member)


def lone_round(
    host: Host, record: Record, timing: Callable[[Member], None], extras: Extras
) -> None:
    """Add a round to the record, or mark it as failed. `timing` adds the blocks."""
    with Member(host, record) as member:
        member.open()
        if member.ok:
            complete_round([member], lambda _: timing(member), lambda _: extras)
