"""Makes an ordinary record of each watched training, with its status."""

import signal
from collections import Counter

from benchbed.spec import Case, Status
from benchbed.spec.backend import DeviceMemory
from benchbed.spec.ranks import SHARED_SAMPLES, WHY_UNCOUNTED, RankUse, counted_ranks
from benchbed.spec.record import Churn, Level, Record, Round, Software, Uncounted, Usage
from benchbed.spec.text import counted_names
from benchbed.spec.timeline import (
    COMPILING,
    DATA,
    MODEL_AXIS,
    Error,
    Launch,
    Process,
    Rank,
    Stretch,
    Timeline,
)
from benchbed.store.timelines import Watched, is_under_way

_WARM_UP_STEPS = 10
_STEPS_TO_MOVE = 50  # more than a loop accumulates gradients for
_POLITE_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def watched_records(watched: Watched) -> list[tuple[Record, Timeline | None]]:
    if not watched.timelines:
        return [(_without_steps(watched, launch), None) for launch in watched.launches[:1]]
    totals = Counter(one.lead.process.program for one in watched.timelines)
    seen: Counter[str] = Counter()
    records: list[tuple[Record, Timeline | None]] = []
    for timeline in watched.timelines:
        program, training = timeline.lead.process.program, timeline.lead.training
        seen[program] += 1
        own_axes = ((MODEL_AXIS, seen[program]),) if totals[program] > 1 else ()
        case = _case(program, training.framework, training.device, own_axes)
        records.append((_record(case, timeline), timeline))
    return records


def _case(program: str, backend: str, device: str, own_axes: tuple = ()) -> Case:
    return Case(
        subject=program,
        backend=backend,
        device=device,
        heap="default",
        own_axes=own_axes,
        is_script=True,
        chooses_batch_size=True,
    )


def _without_steps(watched: Watched, launch: Launch) -> Record:
    status, reason = Status.UNSUPPORTED, "no training step was seen"
    failed = sorted((one for one in watched.processes if one.error), key=_distance_from_cause)
    errors = [one.error for one in failed if one.error]
    stopped = [one.why_stopped for one in watched.processes if one.why_stopped]
    if is_under_way(launch):
        reason = "no training step has been seen yet"
    elif stopped:
        reason = f"watching stopped before the first step: {stopped[0]}"
    elif launch.exit_code and not was_interrupted(launch):
        is_full = launch.was_out_of_memory or any(error.is_out_of_memory for error in errors)
        status = Status.OUT_OF_MEMORY if is_full else Status.CRASHED
        ending = f"it raised {errors[0].kind} at {errors[0].line}" if errors else _exit(launch)
        if errors and failed[0].rank:
            ending = f"rank {failed[0].rank}: {ending}"
        reason = f"{ending}, before any training step{_shortage(errors[0]) if errors else ''}"
    elif calls := sum(one.model_calls for one in watched.processes):
        reason += f", although a model or a compiled function was called {calls:,} times"
    if status == Status.UNSUPPORTED and not (launch.exit_code or stopped or is_under_way(launch)):
        reason += ". If the command does train, call benchbed.mark(loss) after each step"
    case = _case(launch.program, "", "")
    return Record(id=case.id, case=case, status=status, reason=reason, machine=launch.machine)


def _record(case: Case, timeline: Timeline) -> Record:
    lead, training = timeline.lead, timeline.lead.training
    timed = timed_stretches(lead.stretches)
    status, reason = _status(timeline)
    if status == Status.OK and not timed:
        status = Status.UNSUPPORTED
        reason = f"it has taken {lead.steps:,} of the two or more steps that a timing needs"
    uncounted = None
    if training.uncounted or not all(one.samples for one in timed):
        why = training.uncounted or "benchbed has not yet seen what a step holds"
        uncounted = Uncounted(why, shapes="")
    elif _counted(timeline) is None:
        uncounted = Uncounted(WHY_UNCOUNTED, shapes="")
    return Record(
        id=case.id,
        case=case,
        status=status,
        reason=reason,
        machine=lead.launch.machine,
        software=Software(versions=lead.process.versions, code=""),
        verification=Level.INVARIANTS,
        ranks=lead.process.ranks,
        uncounted=uncounted,
        observed_axes={"batch_size": training.batch_size} if training.batch_size else {},
        rounds=[_round(timeline, timed)] if timed else [],
        stacks=_stacks(timeline),
        description=_description(timeline),
        weights_unseen=not training.weights_moved,
    )


def timed_stretches(stretches: list[Stretch]) -> list[Stretch]:
    """Those after the first step, and after any compiling in the first few."""
    first = 1
    for at, one in enumerate(stretches[:-1]):
        if one.last_step <= _WARM_UP_STEPS and one.parts.get(COMPILING, 0) > one.seconds / 2:
            first = at + 1
    return [one for one in stretches[first:] if one.seconds > 1e-9]


def _round(timeline: Timeline, timed: list[Stretch]) -> Round:
    lead = timeline.lead
    every = [one for rank in timeline.ranks for one in rank.stretches]
    tokens = sum(one.tokens or 0 for one in timed) * _job_to_lead(timeline, "tokens")
    samples_factor = _job_to_lead(timeline, "samples")
    peak_device = max(rank.training.peak_device_bytes or 0 for rank in timeline.ranks)
    return Round(
        compile_s=max(0.0, timed[0].began_s - lead.began_s),
        first_step=timed[0].first_step,
        block_steps=[one.steps for one in timed],
        block_seconds=[one.seconds for one in timed],
        block_samples=[round(one.samples * samples_factor) or one.steps for one in timed],
        block_rss_bytes=[one.rss_bytes for one in timed],
        block_device_bytes=[one.device_bytes for one in timed],
        tokens=round(tokens) or None,
        input_wait_s=sum(one.parts.get(DATA, 0.0) for one in timed),
        recompile_s=sum(one.parts.get(COMPILING, 0.0) for one in timed),
        loss_curve=[(one.last_step, one.loss) for one in lead.stretches if one.loss is not None],
        churn=Churn(gc_s=sum(one.gc_s for one in timed)),
        usage=Usage(
            ranks=[use for rank in timeline.ranks if (use := _use_of(rank))],
            peak_rss_bytes=max(one.rss_bytes or 0 for one in every) or None,
            device_memory=DeviceMemory(in_use=timed[-1].device_bytes or 0, peak=peak_device)
            if peak_device
            else None,
        ),
    )


def _use_of(rank: Rank) -> RankUse | None:
    timed = timed_stretches(rank.stretches)
    if not (timed and rank.training.rank_facts):
        return None
    steps, lines = sum(one.steps for one in timed), Counter[str]()
    for one in timed:
        lines.update(one.lines)
    return RankUse(
        facts=rank.training.rank_facts,
        steps=steps,
        samples=0 if rank.training.uncounted else sum(one.samples for one in timed),
        peak_rss_bytes=max(one.rss_bytes or 0 for one in rank.stretches) or None,
        peak_device_bytes=rank.training.peak_device_bytes,
        lines={line: seconds / steps for line, seconds in lines.items()},
    )


def _counted(timeline: Timeline) -> list[Rank] | None:
    """The ranks whose samples add up to the job's."""
    facts = [rank.training.rank_facts for rank in timeline.ranks if rank.training.rank_facts]
    if len(facts) < len(timeline.ranks):
        return timeline.ranks
    numbers = counted_ranks(facts)
    return None if numbers is None else [r for r in timeline.ranks if r.process.rank in numbers]


def _job_to_lead(timeline: Timeline, work: str) -> float:
    """The work of all the ranks in a step, over that of the leading one."""

    def rate(rank: Rank) -> float:
        return sum(getattr(one, work) or 0 for one in rank.stretches) / rank.steps

    if not (own := rate(timeline.lead)):
        return 0.0
    return sum(rate(rank) or own for rank in _counted(timeline) or [timeline.lead]) / own


def _distance_from_cause(process: Process) -> int:
    """Once a rank has failed, the others lose their connection, or their launcher kills them."""
    if not process.error:
        return 2 if not process.has_ended else 4
    return 3 if process.error.follows_other_rank else int(not process.error.is_in_script)


def _status(timeline: Timeline) -> tuple[Status, str | None]:
    ranks = sorted(timeline.ranks, key=lambda rank: _distance_from_cause(rank.process))
    for check in (_divergence, _bad_ending, _stillness):
        found = [(rank, failure) for rank in ranks if (failure := check(rank))]
        if not found:
            continue
        first, (status, reason) = found[0]
        distance = _distance_from_cause(first.process)
        alike = [rank for rank, _ in found if _distance_from_cause(rank.process) == distance]
        is_named = len(alike) < first.process.ranks and (first.process.error or len(alike) == 1)
        return status, (f"rank {first.process.rank}: " if is_named else "") + reason
    return Status.OK, None


def _divergence(rank: Rank) -> tuple[Status, str] | None:
    training = rank.training
    if training.loss_is_finite is False:
        return Status.DIVERGED, f"the loss stopped being finite at step {training.not_finite_at:,}"
    if not training.weights_are_finite:
        return Status.DIVERGED, f"the weights were not finite at step {training.weights_seen_at:,}"
    return None


def _stillness(rank: Rank) -> tuple[Status, str] | None:
    training = rank.training
    first, last = training.weights_first_seen_at or 0, training.weights_seen_at or 0
    if not training.weights_moved and last - first >= _STEPS_TO_MOVE:
        return Status.WRONG_RESULT, f"the weights did not change from step {first:,} to {last:,}"
    return None


def _bad_ending(rank: Rank) -> tuple[Status, str] | None:
    process, launch = rank.process, rank.launch
    if rank.is_running or not rank.ends_process or process.why_stopped or is_interrupted(rank):
        return None
    if error := process.error:
        status = Status.OUT_OF_MEMORY if error.is_out_of_memory else Status.CRASHED
        reason = f"it raised {error.kind} at {error.line}, after step {rank.steps:,}"
        return status, reason + _shortage(error)
    after = f"after step {rank.steps:,}" if process.has_ended else f"soon after step {rank.steps:,}"
    if not process.has_ended and launch.was_out_of_memory:
        return Status.OUT_OF_MEMORY, f"the kernel killed it for lack of memory, {after}"
    if launch.exit_code and rank.ends_command:
        return Status.CRASHED, f"{_exit(launch)}, {after}"
    # `os._exit` also skips the last record, but leaves a good exit code.
    if not process.has_ended and not (launch.exit_code == 0 and rank.ends_command):
        return Status.CRASHED, f"its process vanished {after}, as a killed one does"
    return None


def _shortage(error: Error) -> str:
    if not error.shortage:
        return ""
    request = error.shortage.describe_request()
    return f"{f': {request}' if request else ''}. {error.shortage.explain()}"


def is_interrupted(rank: Rank) -> bool:
    if rank.process.error and not rank.process.error.follows_other_rank:
        return rank.ends_process and rank.process.error.kind == "KeyboardInterrupt"
    return rank.ends_command and was_interrupted(rank.launch)


def was_interrupted(launch: Launch) -> bool:
    """A shell reports a signal as 128 more than its number."""
    has_died_of_one = any(launch.exit_code in (-one, 128 + one) for one in _POLITE_SIGNALS)
    return has_died_of_one or launch.was_told_to_stop


def _exit(launch: Launch) -> str:
    code = launch.exit_code or 0
    if -code in set(signal.Signals):
        return f"the command was killed by {signal.Signals(-code).name}"
    return f"the command ended with exit code {code}"


def _description(timeline: Timeline) -> str:
    rank, training = timeline.lead, timeline.lead.training
    words = f"trains {counted_names(training.models) or 'a model'}"
    if training.parameters:
        words += f" ({training.parameters:,} trainable parameters)"
    if training.optimizers:
        words += f" with {counted_names(training.optimizers)}"
    words += f", in {training.framework} on the {training.device.upper()}."
    each = f" on each of {rank.process.ranks} ranks" if rank.process.ranks > 1 else ""
    if not training.one_step:
        return words
    words += f" A step is {training.one_step}{each}."
    is_shared = len(_counted(timeline) or timeline.ranks) < len(timeline.ranks)
    return f"{words} {SHARED_SAMPLES}" if is_shared else words


def _stacks(timeline: Timeline) -> str | None:
    if not any(rank.process.stalls for rank in timeline.ranks):
        return None
    names = {one.process.pid: f", rank {one.process.rank}" for one in timeline.ranks}
    threads = [
        (at, one, thread) for one in timeline.stacks for at, thread in enumerate(one.threads)
    ]
    lines = []
    for at, stacks, thread in sorted(threads, key=lambda entry: entry[0] > 0):
        rank = names.get(stacks.pid, "") if len(names) > 1 else ""
        which = "another thread" if at else "main thread"
        lines.append(f"Process {stacks.pid}{rank}, {which}, innermost call last:")
        # A forked process still has the frames of its parent.
        forks = [depth for depth, line in enumerate(thread) if line.endswith(" in _bootstrap")]
        lines += [f"  {line}" for line in thread[max(forks, default=-1) + 1 :]]
    return "\n".join(lines) or None
