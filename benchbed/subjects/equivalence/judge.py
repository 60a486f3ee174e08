"""The verdict on a candidate's run, from the leader's and from harmless variations of that."""

from benchbed.spec.training import (
    NOT_FINITE,
    Comparison,
    Start,
    Trace,
    Training,
    last_common_step,
)
from benchbed.subjects.equivalence import causes, tensors
from benchbed.subjects.equivalence.first_steps import judge_first_steps
from benchbed.subjects.equivalence.inquiry import (
    Inquiry,
    Vary,
)
from benchbed.subjects.equivalence.later_steps import judge_later_steps
from benchbed.subjects.equivalence.ranks import explained_by_data, other_shuffle
from benchbed.subjects.equivalence.schedules import other_schedule
from benchbed.subjects.equivalence.seeding import other_seeding
from benchbed.subjects.equivalence.state import other_state

_COMPENSATED = 1e-4


def judge(leader: Trace, candidate: Trace, vary: Vary, across_frameworks: bool) -> Comparison:
    inquiry = Inquiry(leader, candidate, vary, across_frameworks)
    if reason := _why_unknown(inquiry):
        return Comparison(Training.UNKNOWN, reason)
    has_tensors = candidate.start != Start.OWN and bool(leader.weights or not leader.trains)
    difference = _other_program(inquiry)
    difference = difference or other_shuffle(leader, candidate)
    if has_tensors and not difference:
        if found := explained_by_data(leader, candidate):
            return found
        difference = judge_first_steps(inquiry)
        difference = difference or other_state(leader, candidate, inquiry.is_exact)
    difference = difference or other_seeding(leader, candidate)
    difference = difference or judge_later_steps(inquiry, has_tensors)
    difference = difference or _other_length(leader, candidate) or other_schedule(inquiry)
    if difference:
        return Comparison(Training.DIFFERENT, difference)
    if candidate.start == Start.COPIED:
        inquiry.remarks.append("It starts from other weights, so it was given the baseline's.")
    if leader.samplers and candidate.samplers and leader.samplers != candidate.samplers:
        inquiry.remarks.append("They shuffle their data differently, so both were given one order.")
    is_whole = bool(leader.ended_after and candidate.ended_after)
    sentences = [*_agreement(inquiry, has_tensors), *inquiry.remarks]
    last = last_common_step(leader, candidate)
    if leader.may_end and inquiry.verdict != Training.UNKNOWN:
        planned = f", of {leader.planned_steps:,} planned" if leader.planned_steps else ""
        covered = f"This covers the script only up to step {last:,}{planned}."
        sentences.insert(0, "This covers the whole script." if is_whole else covered)
    return Comparison(inquiry.verdict, " ".join(sentences), is_whole=is_whole, last_step=last)


def _other_length(leader: Trace, candidate: Trace) -> str | None:
    if candidate.ended_after and candidate.ended_after < (leader.ended_after or leader.last_step):
        return f"It ends after {candidate.ended_after:,} steps, and the baseline goes on."
    if leader.ended_after and leader.ended_after < (candidate.ended_after or candidate.last_step):
        return f"The baseline ends after {leader.ended_after:,} steps, and this version goes on."
    theirs, mine = leader.planned_steps, candidate.planned_steps
    if theirs and mine and theirs != mine and not (leader.ended_after and candidate.ended_after):
        return f"It is set to take {mine:,} steps, and the baseline {theirs:,}."
    return None


def _why_unknown(inquiry: Inquiry) -> str | None:
    leader, candidate = inquiry.leader, inquiry.candidate
    if not (leader.steps and candidate.steps):
        return "The script ends after its first step. Give it more steps."
    if NOT_FINITE in leader.losses[: len(leader.steps)]:
        return "The baseline's loss is not finite in its first steps."
    if leader.has_gpu_generator or candidate.has_gpu_generator:
        return "It has a random generator of its own on the GPU. Draw on the CPU instead."
    if leader.dropouts != candidate.dropouts and leader.draws[1:] != candidate.draws[1:]:
        return (
            "The two differ both in their dropout layers and in the random numbers that they "
            "draw, as if one had dropout written by hand. Use the framework's in both."
        )
    if leader.skipped_updates or candidate.skipped_updates:
        return "A gradient scaler skips some of the first updates. Lower its init_scale."
    if leader.starts_late != candidate.starts_late and not inquiry.is_port:
        return "Only one of the two scripts uses a torch optimiser, so their steps do not align."
    if leader.trains and not (any(leader.losses) or (leader.weights and candidate.is_paired)):
        return "Neither a loss nor weights can be compared. Pass both to benchbed.mark."
    return None


def _other_program(inquiry: Inquiry) -> str | None:
    """The differences that no rounding and no random number can explain."""
    leader, candidate = inquiry.leader, inquiry.candidate
    if leader.trains != candidate.trains:
        return "Only one of the two trains."
    if NOT_FINITE in candidate.losses and NOT_FINITE not in leader.losses:
        step = candidate.first_step + candidate.losses.index(NOT_FINITE)
        return f"At step {step}, its loss is not finite."
    if not candidate.is_paired:
        return None if inquiry.is_port else causes.other_model(leader, candidate)
    if candidate.start == Start.OWN:
        return None
    return causes.other_trained_tensors(leader, candidate) or causes.other_initialisation(
        leader, candidate
    )


def _agreement(inquiry: Inquiry, has_tensors: bool) -> list[str]:
    if inquiry.verdict == Training.UNKNOWN:
        return []
    last = last_common_step(inquiry.leader, inquiry.candidate)
    if not has_tensors:
        return [f"The loss curves agree up to step {last:,}. No tensors were compared."]
    what = "gradients and updates" if inquiry.is_exact else inquiry.part
    sentences = [f"The {what} agree in {inquiry.first_steps()}"]
    if last > inquiry.candidate.steps[-1].number:
        curve = "loss curves" if inquiry.compares_losses else "sizes of the updates"
        sentences.append(f"the {curve} agree up to step {last:,}")
    if not inquiry.tensors_are_sharp:
        inquiry.remarks.append("This model magnifies rounding, so only a large fault would show.")
    return [f"{', and '.join(sentences)}, given the same random numbers."]


def may_compensate(leader: Trace, candidate: Trace) -> bool:
    """Whether both the gradients and the optimiser differ, as when a penalty in the loss replaces
    weight decay. Only the updates can then tell."""
    errors = tensors.errors(leader, candidate, "gradients").values()
    first = [by_step.get(leader.first_step, 0) for by_step in errors]
    has_other_settings = candidate.settings and candidate.settings != leader.settings
    is_float32 = leader.precision == candidate.precision == "float32"
    return bool(has_other_settings and is_float32 and max(first, default=0) > _COMPENSATED)
