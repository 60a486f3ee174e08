"""Says why a gate has found a regression."""

from collections.abc import Sequence
from statistics import fmean

import msgspec

from benchbed.analysis.rows import record_row
from benchbed.regression.causes import Cause, with_waits
from benchbed.regression.pairs import Pairs
from benchbed.regression.profiles import Profiles
from benchbed.regression.sides import Side
from benchbed.regression.verdicts import Judgement, Verdict
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import OTHER_PHASE
from benchbed.spec.record import version_differences
from benchbed.spec.text import format_bytes, format_seconds, listed
from benchbed.supervisor.console import warn

_LONGEST_NAME = 80
_NOTABLE_MEMORY = 0.025  # of the peak
_MEMORY_TITLES = {
    "allocated": "allocated in a step",
    "kept": "leaked in a step",
    "role": "at the peak, in role",
    "module": "at the peak, in module",
    "peak": "at the peak, made at",
}
_TITLES = {OTHER_PHASE: "outside the model"} | _MEMORY_TITLES


class Explanation(msgspec.Struct, kw_only=True):
    headline: str
    causes: list[Cause] = []
    share_explained: float | None = None  # of the slowdown, by the user's functions
    remarks: list[str] = []

    def lines(self) -> list[str]:
        causes = [describe(cause, is_first=cause is self.causes[0]) for cause in self.causes]
        return [*causes, *self.remarks]


def explain(sides: Sequence[Side], pairs: Pairs, judgements: list[Judgement]) -> Explanation | None:
    """None unless a verdict is `slower` or `worse`. A profile that fails is only a remark."""
    worse = {
        one.metric: one for one in judgements if one.verdict in (Verdict.SLOWER, Verdict.WORSE)
    }
    if not worse:
        return None
    found = Explanation(headline=_headline(pairs, worse))
    if read := sides[0].read | sides[1].read:
        found.remarks.append(f"The code reads files that have changed: {listed(sorted(read))}.")
    old, new = (side.about["imported"].get(pairs.case.backend, {}) for side in sides)
    if differences := version_differences(old.get("versions", {}), new.get("versions", {})):
        found.remarks.append(f"The libraries differ: {', '.join(differences)}.")
    if "start" in worse:
        old_s, new_s = (fmean(one.compile_s for one in r.rounds) for r in pairs.records)
        found.remarks.append(
            f"Setting up, until the first steps are taken, lasts {format_seconds(new_s)} against "
            f"{format_seconds(old_s)}."
        )
    if "memory" in worse:
        found.remarks += _memory_of_helpers(pairs)
    if worse.keys() <= {"accuracy", "start"}:  # no profile of the steps shows these
        return found if found.remarks else None
    if pairs.changed_step_size:
        found.remarks.append("The sides were not profiled, since their steps hold different work.")
        return found
    if sides[0].host.cards.is_exclusive(pairs.case):
        found.remarks.append("The sides were not profiled, because the GPU admits one process.")
        return found

    warn(f"{pairs.case}: profiling both sides, to find the cause")
    try:
        _add_causes(found, sides, pairs, set(worse))
    except CaseFailed as failure:
        found.remarks.append(f"The sides could not be profiled in full: {failure.reason}.")
    if not found.causes:
        found.remarks.append("No difference between their profiles stands clear of the noise.")
    return found


def _memory_of_helpers(pairs: Pairs) -> list[str]:
    """No profile sees into the processes that the code starts."""
    old, new = (record.rounds[0].usage.helpers_bytes or 0 for record in pairs.records)
    total = pairs.records[0].rounds[0].usage.peak_rss_bytes or 0
    if pairs.case.on_gpu or new - old < _NOTABLE_MEMORY * total:
        return []
    return [
        f"Its other processes, such as a loader's workers, hold {format_bytes(new)} against "
        f"{format_bytes(old)}. They were not profiled: gate without them to find the line."
    ]


def _headline(pairs: Pairs, worse: dict[str, Judgement]) -> str:
    timing = worse.get("time")
    if timing is None:
        return f"{pairs.case}: worse in {listed(list(worse))}"
    old, new = (format_seconds(record_row(record).step_s or 0) for record in pairs.records)
    interval = f"{timing.low:.0%} to {timing.high:.0%}"
    if sizes := pairs.changed_step_size:
        return (
            f"{pairs.case}: {timing.change:.0%} slower for each sample ({interval}), where {sizes}"
        )
    headline = f"{pairs.case}: {timing.change:.0%} slower ({interval}), {old} → {new} a step"
    if onset := pairs.slowdown_onset():
        headline += f". The slowdown begins at about step {float(f'{onset:.2g}'):,.0f}"
    return headline


def _add_causes(found: Explanation, sides: Sequence[Side], pairs: Pairs, worse: set[str]) -> None:
    is_slower = bool(worse & {"time", "gc", "latency", "p99"})
    work = None
    if is_slower and pairs.case.on_gpu:
        with Profiles(sides, pairs, blocks_launches=True) as blocking:
            work = blocking.time_causes()
    with Profiles(sides, pairs) as profiles:
        if is_slower:
            _add_time_causes(found, profiles, work)
        if worse & {"bytes", "memory", "growth"}:
            _add_memory_causes(found, profiles, worse, pairs.case.on_gpu)
        if not (found.causes or is_slower):
            # New work that comes now and then can raise a peak, and miss the short memory profile.
            found.causes += profiles.new_periodic_work()
            if found.causes:
                remark = "No usual step takes more memory, so this new work may be why."
                found.remarks.append(remark)


def _add_memory_causes(
    found: Explanation, profiles: Profiles, worse: set[str], on_gpu: bool
) -> None:
    kept, allocated = profiles.host_causes()
    at_peak: list[Cause] = []
    if "memory" in worse or ("growth" in worse and on_gpu):
        kept_tensors, at_peak = profiles.peak_causes()
        kept = kept_tensors + kept if on_gpu else kept
    if worse & {"growth", "memory"}:
        found.causes += kept
    if "memory" in worse:
        found.causes += at_peak
    if "bytes" in worse or ("memory" in worse and not (at_peak or on_gpu)):
        found.causes += allocated


def _add_time_causes(found: Explanation, profiles: Profiles, gpu_work: list[Cause] | None) -> None:
    found.causes = profiles.time_causes()
    if gpu_work is not None:
        found.causes = with_waits(gpu_work, found.causes, profiles.slowdown_s)
    explained_s = sum(cause.amount for cause in found.causes)
    if found.causes:
        found.share_explained = explained_s / profiles.slowdown_s
        found.remarks.insert(0, describe_share(found.share_explained, gpu_work is not None))
    found.causes += profiles.operator_causes(explained_s or profiles.slowdown_s)
    if found.causes and not explained_s:
        found.remarks.append("No line of your code stands clear of the profile's noise.")
    if profiles.prefetches and any(cause.phase == "loading" for cause in found.causes):
        found.remarks.append(
            "The batches are prepared by other processes or threads, which were not profiled, "
            "so the line named is only where the loop waits. Gate without loader workers to "
            "find the line that has become slower."
        )


def describe_share(share: float, on_gpu: bool) -> str:
    if share > 1.1:
        why = "The profile is a separate measurement, and other lines may have become faster."
        if on_gpu:
            why = "The host and the GPU work at the same time, which can hide part of the cost."
        return f"These lines add up to {share:.0%} of the slowdown. {why}"
    part = "nearly all" if share > 0.9 else f"about {share:.0%}"
    return f"These lines account for {part} of the slowdown."


def describe(cause: Cause, is_first: bool = False) -> str:
    if cause.kind in ("role", "module"):
        title, what = _TITLES[cause.kind], str(cause.name)[:_LONGEST_NAME]
        if cause.phase:
            what += f" (the peak is in the phase {cause.phase})"
    elif cause.name:
        title = f"one {cause.kind}" if is_first else f"of which one {cause.kind}"
        what = cause.name[:_LONGEST_NAME]
        if abs(cause.more_calls or 0) >= 0.5:
            what += f", {cause.more_calls:+.3g} calls a step"
    else:
        title, what = _TITLES.get(cause.phase or cause.kind, str(cause.phase)), _place(cause)
    show = format_bytes if cause.kind in _MEMORY_TITLES else format_seconds
    return f"{title:<22} {'+' + show(cause.amount):>11}   {what}"


def _place(cause: Cause) -> str:
    place = f"{cause.file}:{cause.line} in {cause.function}" if cause.file else "outside your code"
    if cause.is_changed:
        place += " (changed in this commit)"
    if cause.each_time_s:
        when = f"every {cause.period:,} steps" if cause.period else "once in the profile"
        if cause.period == 1:
            when = "in every step"
        place += f": {when}, {format_seconds(cause.each_time_s)}"
    return place
