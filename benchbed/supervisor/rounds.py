"""The life of a round: its workers are opened, timed, read and closed."""

import uuid
from collections.abc import Callable, Sequence

from benchbed.spec.record import Record
from benchbed.supervisor.host import Host
from benchbed.supervisor.member import Extras, Member
from benchbed.supervisor.turns import watching_load

Timing = Callable[[Sequence[Member]], None]  # begins the members' timing, and adds their blocks


def complete_round(
    members: Sequence[Member],
    timing: Timing,
    extras: Callable[[Member], Extras],
    on_end: Callable[[Member], None] = lambda _: None,
) -> None:
    """Time members that are open, then read, verify and end each one."""
    group = uuid.uuid4().hex[:12]
    with watching_load(members) as load:
        timing(members)
    for member in members:
        member.round.group = group
        if member.ok and member.round.block_steps:
            member.finish(extras(member))
        member.round.usage.contention = next(iter(load), None)
        member.end()
        on_end(member)


def lone_round(
    host: Host, record: Record, timing: Callable[[Member], None], extras: Extras
) -> None:
    """Add a round to the record, or mark it as failed. `timing` adds the blocks."""
    with Member(host, record) as member:
        member.open()
        if member.ok:
            complete_round([member], lambda _: timing(member), lambda _: extras)
