"""A round for each of several cases: as many as fit are kept alive together, and timed in turns."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from benchbed.probes import gpu, machine
from benchbed.spec import Case, Status
from benchbed.spec.protocol import Block
from benchbed.spec.record import Epoch, Record
from benchbed.supervisor import turns
from benchbed.supervisor.host import Host
from benchbed.supervisor.member import Extras, Member
from benchbed.supervisor.rounds import complete_round
from benchbed.supervisor.stretches import Length, round_length

MOST_MEMBERS = 32
_SPARE_BYTES = 2**29  # beyond what the next workers are expected to take
_EPOCH_BLOCK_S = 0.25

Keep = Callable[[Record, bytes | None], None]  # takes a record, and the weights to save with it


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
) -> None:
    """Add a round to each record, all of one device. Each inner list stays in one group, if
    memory allows."""
    length = length or round_length(host.sweep)
    waiting = [list(records) for records in rivals]
    while waiting:
        with ExitStack() as stack:
            group = _Group(host, stack, keep)
            group.fill(waiting, on_open)
            group.measure(length)
        for record in group.crowded_out:
            add_rounds(host, [[record]], keep, length)


class _Group:
    def __init__(self, host: Host, stack: ExitStack, keep: Keep) -> None:
        self._host, self._sweep, self._stack, self._keep = host, host.sweep, stack, keep
        self._members: list[Member] = []
        self._largest: list[int] = [0, 0]  # bytes that one member took, of the host and the GPU
        self._contention: str | None = None
        self.crowded_out: list[Record] = []  # out of memory in company, so owed a try alone

    def fill(self, waiting: list[list[Record]], on_open: Callable[[Record], None]) -> None:
        """Takes cases off the front of the list."""
        while waiting and self._has_room(waiting[0][0].case, len(waiting[0])):
            while waiting[0] and self._has_room(waiting[0][0].case, 1):
                on_open(waiting[0][0])
                self._admit(waiting[0].pop(0))
            if not waiting[0]:
                waiting.pop(0)

    def _free(self, case: Case) -> list[int | None]:
        card = self._host.card(case)
        return [machine.available_memory(), gpu.free_bytes(card) if card else None]

    def _has_room(self, case: Case, count: int) -> bool:
        if not self._members:
            return True
        needs_device_alone = self._sweep.epochs or self._sweep.memory_limit
        if needs_device_alone or self.crowded_out or len(self._members) + count > MOST_MEMBERS:
            return False
        # One more than asked for: checks and probes take memory for a while.
        return all(
            free is None or free > (count + 1) * largest + _SPARE_BYTES
            for free, largest in zip(self._free(case), self._largest, strict=True)
        )

    def _admit(self, record: Record) -> None:
        case, card = record.case, self._host.card(record.case)
        if card and not self._members and (others := gpu.process_count(card)):
            self._contention = f"{others} other process(es) held the GPU"
        before, member = self._free(case), self._stack.enter_context(Member(self._host, record))
        member.open()
        if not member.ok:
            self._release(member, in_company=bool(self._members))
            return
        self._members.append(member)
        taken = [(a or 0) - (b or 0) for a, b in zip(before, self._free(case), strict=True)]
        self._largest = list(map(max, self._largest, taken))

    def measure(self, length: Length) -> None:
        def timing(members: Sequence[Member]) -> None:
            if self._sweep.epochs:
                for member in members:
                    _train_epochs(member, self._sweep.epochs)
            else:
                turns.time_in_turns(members, length)
                turns.time_calls(members, self._sweep.round_seconds)

        complete_round(self._members, timing, self._extras, self._end)

    def _extras(self, member: Member) -> Extras:
        sweep, case = self._sweep, member.record.case
        has_statistics = sweep.stats and member.is_first
        return Extras(
            energy=has_statistics and case.on_gpu and not sweep.epochs,
            weights=sweep.save_weights and member.is_first,
            collection=sweep.stats and bool(sweep.epochs),
            allocations=has_statistics,
            growth=has_statistics and bool(case.subject),
            observation=has_statistics and bool(case.subject),
        )

    def _end(self, member: Member) -> None:
        usage = member.round.usage
        usage.contention = self._contention or usage.contention
        if not (self._sweep.epochs or member.is_first):
            usage.gpu = None  # NVML counts for the whole card, so the others' turns are in it
        self._release(member, in_company=len(self._members) > 1)

    def _release(self, member: Member, in_company: bool) -> None:
        record = member.record
        if record.status == Status.OUT_OF_MEMORY and in_company:
            record.rounds = [one for one in record.rounds if one is not member.round]
            record.status, record.reason, record.log = Status.OK, None, None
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
            score = worker.evaluate()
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
