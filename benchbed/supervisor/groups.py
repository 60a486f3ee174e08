"""A round for each of several cases: as many as fit are kept alive together, and timed in turns."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from benchbed.probes import gpu
from benchbed.spec import Case, Status
from benchbed.spec.protocol import Block
from benchbed.spec.record import Epoch, Record
from benchbed.subjects.base import Subject
from benchbed.supervisor import turns
from benchbed.supervisor.crew import Crew
from benchbed.supervisor.host import Host
from benchbed.supervisor.live import FIRST_STEPS
from benchbed.supervisor.member import Member
from benchbed.supervisor.passes import Extras
from benchbed.supervisor.room import Room
from benchbed.supervisor.rounds import complete_round
from benchbed.supervisor.stretches import Length, round_length

MOST_MEMBERS = 32
_EPOCH_BLOCK_S = 0.25

Keep = Callable[[Record, bytes | None], None]  # takes a record, and the weights to save with it
Meanwhile = Callable[[int], None]  # takes the number of members that are still building


def add_round(host: Host, record: Record, length: Length | None = None) -> bytes | None:
    """Measure one case alone, or mark its record as failed. Gives the weights, if any are kept."""
    kept: list[bytes | None] = []
    add_rounds(host, [[record]], lambda _, weights: kept.append(weights), length)
    return kept[0]


def add_rounds(
    host: Host,
    rivals: Sequence[Sequence[Record]],
    keep: Keep,
    length: Length | None = None,
    on_open: Callable[[Record], None] = lambda _: None,
    extras: Extras | None = None,
    meanwhile: Meanwhile | None = None,
) -> None:
    """Add a round to each record, all of one device. Each inner list stays in one group, if
    memory allows. `extras` stand in for those that the sweep asks for.

    A record that has had its first round may be in several lists, and gets a round for each. Those
    rounds are built side by side, and timed one after another. `meanwhile` is other untimed work,
    which is done while the first group builds.
    """
    length = length or round_length(host.sweep)
    waiting = [list(records) for records in rivals if records]
    host.servers.renew([one.planned_case for records in rivals for one in records if one.rounds])
    while waiting:
        with ExitStack() as stack:
            group = _Group(host, waiting[0][0].case, length, stack, keep)
            group.fill(waiting, on_open, meanwhile)
            group.measure(extras)
        meanwhile = None
        for record in group.crowded_out:
            add_rounds(host, [[record]], keep, length, extras=extras)
        if group.cut_short:
            waiting.append(group.cut_short)


class _Group:
    """The cases that are alive together. `case` is any one of them."""

    def __init__(
        self, host: Host, case: Case, length: Length, stack: ExitStack, keep: Keep
    ) -> None:
        self._length = length
        self._host, self._sweep, self._stack, self._keep = host, host.sweep, stack, keep
        self._members: list[Member] = []
        self._room = Room(host, case)
        is_exclusive = host.cards.is_exclusive(case)
        self._is_for_one = bool(self._sweep.epochs or self._sweep.memory_limit or is_exclusive)
        self._cores_each: int | None = None
        self._most_at_once = 1  # of the members that were built side by side
        self._card = host.cards.of(case)
        self._earlier_holders = gpu.other_processes(self._card) if self._card else set()
        self.crowded_out: list[Record] = []  # out of memory in company, so owed a try alone
        self.cut_short: list[Record] = []  # to be repeated with fewer steps

    def fill(
        self,
        waiting: list[list[Record]],
        on_open: Callable[[Record], None],
        meanwhile: Meanwhile | None,
    ) -> None:
        """Build cases from the front of the list, side by side as far as cores and memory allow."""
        cpus = self._host.machine.cpus
        if not self._is_for_one:
            self._cores_each = max(1, cpus // sum(map(len, waiting)))
        with Crew(cpus) as crew:
            while waiting and self._make_room(crew, waiting[0][0].case, len(waiting[0])):
                rivals = waiting[0]
                while rivals and self._make_room(crew, rivals[0].case, 1):
                    on_open(rivals[0])
                    self._begin(crew, rivals.pop(0))
                if rivals:
                    break
                waiting.pop(0)
            if meanwhile:
                meanwhile(len(crew.busy))
            while crew.busy:
                self._collect(crew)

    def _make_room(self, crew: Crew, case: Case, count: int) -> bool:
        """Whether so many more cases can join. It waits for busy members until that is clear."""
        while crew.busy:
            if len(crew.busy) < crew.size and self._has_room(case, count, len(crew.busy)):
                return True
            self._collect(crew)
        return not self._members or self._has_room(case, count, building=0)

    def _has_room(self, case: Case, count: int, building: int) -> bool:
        if self._is_for_one or self.crowded_out or len(self._members) + count > MOST_MEMBERS:
            return False
        return self._room.fits(case, count, building)

    def _begin(self, crew: Crew, record: Record) -> None:
        member = self._stack.enter_context(Member(self._host, record))
        member.start()
        if not member.ok:
            self._release(member, in_company=False)
            return
        self._members.append(member)
        member.worker.cores = self._cores_each
        crew.begin(member, partial(self._build, member))
        busy = crew.busy
        self._most_at_once = max(self._most_at_once, len(busy))
        for one in busy:
            one.built_beside = max(one.built_beside, len(busy) - 1)

    def _build(self, member: Member) -> None:
        """A long way to the first timed step is taken beside the others, too."""
        member.build()
        if member.ok and not member.is_first and self._length.later_start:
            member.warm_up_to(self._length.later_start - FIRST_STEPS)

    def _collect(self, crew: Crew) -> None:
        member = crew.next_done()
        if member.ok:
            self._room.note_built(member.worker, member.opening.device_bytes, len(crew.busy))
            return
        self._members.remove(member)
        member.end()
        self._release(member, in_company=bool(self._members or member.built_beside))

    def measure(self, extras: Extras | None) -> None:
        rounds: dict[int, list[Member]] = defaultdict(list)
        seen = Counter[int]()
        for member in self._members:
            rounds[seen[id(member.record)]].append(member)
            seen[id(member.record)] += 1
        for members in rounds.values():
            self._measure_round(self._settled(members), extras)

    def _settled(self, members: list[Member]) -> list[Member]:
        """Those that have opened."""
        settled = []
        for member in members:
            member.settle()
            if member.ok:
                settled.append(member)
            else:
                self._release(member, in_company=len(self._members) > 1)
        return settled

    def _measure_round(self, members: list[Member], extras: Extras | None) -> None:
        def timing(members: Sequence[Member]) -> None:
            if self._sweep.epochs:
                for member in members:
                    _train_epochs(member, self._sweep.epochs)
            else:
                turns.time_in_turns(members, self._length)
                turns.time_calls(members, self._sweep.round_seconds)

        extras_of = (lambda _: extras) if extras else self._extras
        complete_round(members, timing, extras_of, self._end, self._most_at_once)

    def _extras(self, member: Member) -> Extras:
        sweep, case = self._sweep, member.record.case
        has_statistics = sweep.stats and member.is_first
        return Extras(
            energy=has_statistics and case.on_gpu and not sweep.epochs,
            weights=sweep.save_weights and member.is_first,
            collection=sweep.stats and bool(sweep.epochs),
            allocations=has_statistics,
            **dict.fromkeys(self._host.kind.further_passes, has_statistics),
        )

    def _end(self, member: Member) -> None:
        if member.needs_shorter_start() or member.forgive_late_crash(self._length):
            self.cut_short.append(member.record)
            return
        usage = member.round.usage
        usage.contention = self._gpu_contention() or usage.contention
        if not (self._sweep.epochs or member.is_first):
            usage.gpu = None  # NVML counts for the whole card, so the others' turns are in it
        self._release(member, in_company=len(self._members) > 1)

    def _gpu_contention(self) -> str | None:
        """A worker that has just been killed is listed for a while, and in a container the ids are
        the host's. So only a process that was there both before and after the round counts."""
        if not self._earlier_holders:
            return None
        count = len(self._earlier_holders & gpu.other_processes(self._card))
        if not count:
            return None
        return f"{count} other {'process' if count == 1 else 'processes'} held the GPU"

    def _release(self, member: Member, in_company: bool) -> None:
        record = member.record
        if record.status == Status.OUT_OF_MEMORY and in_company:
            member.take_back()
            self.crowded_out.append(record)
            return
        self._keep(record, member.weights if member.ok else None)


def _train_epochs(member: Member, epochs: int) -> None:
    member.begin_timing()
    if not member.ok:
        return
    with member.awake() as worker:
        for _ in range(epochs):
            blocks: list[Block] = []
            while not (blocks and blocks[-1].ends_epoch):
                blocks.append(worker.run(worker.block_steps(_EPOCH_BLOCK_S)))
                member.add(blocks[-1])
            score = worker.call(Subject.evaluate)
            member.round.classes_predicted = score.classes_predicted if score else None
            steps = sum(block.steps for block in blocks)
            epoch = Epoch(
                seconds=round(sum(block.seconds for block in blocks), 9),
                loss=sum(block.loss * block.steps for block in blocks) / steps,
                accuracy=score.accuracy if score else None,
                rss_bytes=blocks[-1].rss_bytes,
                device_bytes=blocks[-1].device_bytes,
            )
            member.round.epochs.append(epoch)
