"""Findings: plain sentences with their figures and a next step."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from benchbed.analysis import ranks
from benchbed.analysis.answers.phrases import ratio_interval, speed_interval
from benchbed.analysis.heap_luck import STEADY_HEAP_VARIABLES
from benchbed.analysis.labels import alike_but_for, case_name, naming_axes
from benchbed.analysis.recompiles import keeps_compiling, recompile_sentences
from benchbed.analysis.row import Row
from benchbed.analysis.speedups import beats, ratio, speed_half_width
from benchbed.analysis.symptoms import NEXT_STEPS, symptom_sentences
from benchbed.spec import Status
from benchbed.spec.text import format_bytes, format_count, format_duration, format_seconds, listed
from benchbed.subjects import kind_of

_PAGE_BYTES = 4096
_MOST_MICRO_BATCHES = 64

Found = Iterator[tuple[Row, str]]


class Finding(NamedTuple):
    code: str
    case: str
    sentence: str
    next_step: str

    @property
    def with_next_step(self) -> str:
        return f"{self.sentence} {self.next_step}".strip()


class Detector(NamedTuple):
    search: Callable[[list[Row]], Found]
    next_step: str
    is_serious: bool = False  # the training is wrong, or a long run would not reach its end


def find(rows: list[Row]) -> list[Finding]:
    """The findings, worst first. Also sets each row's `findings` to its codes."""
    axes, findings = naming_axes(rows), []
    measured = [row for row in rows if not row.course]
    for code, detector in DETECTORS.items():
        searched = rows if code in ranks.NEXT_STEPS else measured
        found = [(row, text, detector.next_step) for row, text in detector.search(searched)]
        for row in rows:
            if row.course and (change := row.course.changes.get(code)):
                found.append((row, change.sentence, change.next_step))
        for row, sentence, next_step in found:
            row.findings.append(code)
            findings.append(Finding(code, case_name(row, axes), sentence, next_step))
    return findings


def _each(sentence_for: Callable[[Row], str | None]) -> Callable[[list[Row]], Found]:
    """A search that looks at one row at a time."""
    return lambda rows: ((row, sentence) for row in rows if (sentence := sentence_for(row)))


def _collapsed(row: Row) -> str | None:
    if row.classes_predicted == 1 and row.accuracy != 1:
        return f"every test row is given one class (accuracy {row.accuracy:.1%})."
    return None


def _memory_growth(row: Row) -> str | None:
    if not (rate := row.growth_bytes_per_step):
        return None
    memory = {True: "device memory", False: "host memory", None: "memory"}[row.grows_on_device]
    sentence, left = f"{memory} grows by {format_bytes(rate)} a step", row.steps_until_full
    if row.status == Status.OUT_OF_MEMORY:
        untimed = (row.record.rounds[-1].first_step or 0) if row.record else 0
        sentence += f", and ran out after about {untimed + (row.steps or 0):,.0f} steps"
    elif left is not None:
        when = f" (about {format_duration(left * row.step_s)})" if row.step_s else ""
        sentence += f", and would run out in {format_count(left)} more steps{when}"
    freed = row.freed_by_collection_bytes
    if freed is not None and freed > rate * (row.steps or 0) / 3:
        sentence += f". A collection frees {format_bytes(freed)}: a reference cycle holds it"
    elif freed is not None:
        sentence += ". A collection does not free it"
    if line := row.record and row.record.rounds[0].usage.kept_at:
        sentence += f". The tensors that stay alive are made at {line}"
    return sentence + "."


def _gpu_idle(rows: list[Row]) -> Found:
    """A verified GPU row has shown where it ran, so only imported rows can be suspected."""
    for twins in alike_but_for((row for row in rows if row.status == Status.IMPORTED), "device"):
        cpu = next((row for row in twins if row.device == "cpu"), None)
        for row in twins:
            seconds, allocated = row.train_s, row.alloc_bytes
            if not (cpu and row.on_gpu and seconds and allocated):
                continue
            if _near(seconds, cpu.train_s, 0.1) and _near(allocated, cpu.alloc_bytes, 0.05):
                yield row, (
                    f"its time ({format_seconds(seconds)}) and allocated host bytes "
                    f"({format_bytes(allocated)}) repeat the CPU's, so it probably "
                    "never ran on the GPU."
                )  # fmt: skip


def _near(value: float, other: float | None, within: float) -> bool:
    return bool(other and abs(value / other - 1) < within)


def _unmoved(row: Row) -> str | None:
    if not (row.verified and row.record):
        return None
    excused = row.record.symptoms.may_rest if row.record.symptoms else []
    names = [name for name in row.record.unmoved if name not in excused]
    return f"these trainable tensors never moved: {listed(names)}." if names else None


def _symptom(code: str, row: Row) -> str | None:
    if not (row.verified and row.record) or kind_of(row).has_reference:
        return None
    return symptom_sentences(row.record.symptoms, row.record.rounds[0].loss_curve).get(code)


def _among_ranks(code: str, row: Row) -> str | None:
    rounds = [one for one in row.record.rounds if len(one.usage.ranks) > 1] if row.record else []
    if not rounds:
        return None
    if code != "straggler":
        return ranks.mistakes([one.facts for one in rounds[0].usage.ranks]).get(code)
    found = [ranks.straggler(one.usage.ranks, one.step_s) for one in rounds]
    return found[0][1] if found[0] and all(one and one[0] == found[0][0] for one in found) else None


def _stopped_updating(row: Row) -> str | None:
    if row.verified and row.record and any(one.stopped_updating for one in row.record.rounds):
        return (
            "the weights stopped changing during the timed steps, which may have made them faster."
        )
    return None


def _missed_updates(row: Row) -> str | None:
    if row.verified and row.record and any(one.missed_updates for one in row.record.rounds):
        return "no timed step updated the weights, although later steps did. It is not ranked."
    return None


def _failed_resume(row: Row) -> str | None:
    if row.record and (failure := row.record.failed_resume):
        return f"its verified rounds are kept, but the next one failed: {failure}."
    return None


def _crashes_later(row: Row) -> str | None:
    if row.verified and row.record and row.record.crash and row.record.crashed_after:
        steps, reason = row.record.crashed_after, row.record.crash.rstrip(".")
        return f"it crashed after about {steps:,} steps, so fewer were timed: {reason}."
    return None


def _ends_early(row: Row) -> str | None:
    if row.verified and row.record and (steps := row.record.ends_after):
        return f"the script ends after {steps:,} steps, which limits how many can be timed."
    return None


def _weights_unseen(row: Row) -> str | None:
    if row.verified and row.record and row.record.weights_unseen:
        return "benchbed cannot see the weights, so it has not checked that they change."
    return None


def _late_variable(row: Row) -> str | None:
    if row.record and (names := row.record.late_variables):
        return f"the subject sets {', '.join(names)} after its framework was loaded."
    return None


def _other_batch_size(row: Row) -> str | None:
    record = row.record
    if not (record and row.verified) or record.case.chooses_batch_size:
        return None
    found = record.first_batch
    parts, rest = divmod(found or 0, row.batch_size)
    may_accumulate = not (record.uncounted or kind_of(record.case).sees_each_batch)
    if may_accumulate and not rest and parts <= _MOST_MICRO_BATCHES:
        return None
    if found and not 0.5 * row.batch_size < found <= row.batch_size:
        return f"its batches seem to hold {found:,.0f} samples, not {row.batch_size:,}."
    return None


def _handicapped(row: Row) -> str | None:
    software = row.record.software if row.record and row.verified else None
    return f"{'; '.join(software.handicaps)}." if software and software.handicaps else None


def _input_bound(row: Row) -> str | None:
    if (row.input_wait_share or 0) >= 0.2:
        return f"{row.input_wait_share:.0%} of the time is spent waiting for batches."
    return None


def _host_sync(row: Row) -> str | None:
    if row.record and row.verified and (places := row.record.rounds[0].usage.host_syncs):
        return f"in each step, the host waits for the GPU at {listed(places)}."
    return None


def _recompiles(row: Row) -> str | None:
    if not keeps_compiling(row):
        return None
    rounds = row.record.rounds if row.record else []
    causes = recompile_sentences([found for one in rounds for found in one.recompiles])
    return f"{row.recompile_share:.0%} of the timed blocks' time goes to compiling. {causes}"


def _validation_heavy(row: Row) -> str | None:
    rounds = row.record.rounds if row.record and row.verified else []
    evaluation_s = sum(one.evaluation_s or 0 for one in rounds)
    if evaluation_s and (share := evaluation_s / sum(one.seconds for one in rounds)) >= 0.2:
        return f"{share:.0%} of the time is spent in validation."
    return None


def _gc_heavy(row: Row) -> str | None:
    if (row.gc_share or 0) >= 0.2:
        return f"garbage collection takes {row.gc_share:.0%} of the time."
    return None


def _heap_luck(row: Row) -> str | None:
    if not (row.heap_luck and row.heap_luck.unlucky.seconds > row.heap_luck.lucky.seconds):
        return None
    lucky, unlucky = row.heap_luck
    return (
        f"its speed differs from process to process. A step took {format_seconds(lucky.seconds)} "
        f"with {lucky.page_faults:,.0f} page faults in one, and {format_seconds(unlucky.seconds)} "
        f"with {unlucky.page_faults:,.0f} in another."
    )


def _heap_churn(row: Row) -> str | None:
    if "heap-luck" in row.findings:
        return None
    faults, steps = row.page_faults_per_step or 0, row.steps or 1
    # Touching each page once is a start, or a leak. Churn is touching them again.
    if faults < 100 or faults * steps * _PAGE_BYTES < (row.peak_rss_bytes or 0):
        return None
    if row.system_s and row.train_s and row.step_s and row.system_s >= 0.05 * row.train_s:
        system, step = format_seconds(row.system_s / steps), format_seconds(row.step_s)
        return f"{faults:,.0f} page faults and {system} of system time in a step of {step}."
    return None


def _speeds_up(row: Row) -> str | None:
    if row.drift and row.drift < 1:
        return (
            f"the last timed steps are {1 / row.drift:.1f} times as fast as the first, so its "
            "speed depends on which steps are timed. It is not ranked."
        )
    return None


def _slowdown(row: Row) -> str | None:
    if row.drift and row.drift > 1:
        return (
            f"the last timed steps take {row.drift:.1f} times as long as the first, so its speed "
            "depends on which steps are timed. It is not ranked."
        )
    if (row.slowdown or 0) >= 1.5:
        return f"late epochs take at least {row.slowdown:.1f} times as long as early ones."
    return None


def _by_batch_size(rows: list[Row]) -> Iterator[list[Row]]:
    timed = (row for row in rows if row.samples_per_s and row.is_ranked and row.batch_size)
    for series in alike_but_for(timed, "batch_size"):
        yield sorted(series, key=lambda row: row.batch_size)


def _launch_bound(rows: list[Row]) -> Found:
    for series in _by_batch_size([row for row in rows if row.verified and row.on_gpu]):
        for row in series:
            larger = next((r for r in series if r.batch_size >= 2 * row.batch_size), None)
            if not (larger and larger.step_s and row.step_s):
                continue
            more_samples = larger.batch_size / row.batch_size - 1
            if larger.step_s / row.step_s - 1 < 0.1 * more_samples:
                yield row, (
                    f"a step takes {format_seconds(row.step_s)}, and at batch "
                    f"{larger.batch_size} only {format_seconds(larger.step_s)} "
                    f"({_doubt(row, larger)}), so launching kernels sets the time."
                )  # fmt: skip


def _throughput_drop(rows: list[Row]) -> Found:
    for series in _by_batch_size(rows):
        for smaller, row in pairwise(series):
            assert row.samples_per_s and smaller.samples_per_s
            loss = 1 - row.samples_per_s / smaller.samples_per_s
            # Without intervals, only a drop too large for noise counts.
            clear = beats(smaller, row) if row.samples_per_s_high else loss > 0.25
            if loss > 0.1 and clear and row.batch_size > smaller.batch_size:
                yield row, (
                    f"{loss:.0%} fewer samples a second than at batch {smaller.batch_size} "
                    f"({_doubt(row, smaller)})."
                )  # fmt: skip


def _doubt(row: Row, other: Row) -> str:
    found = ratio(row, other)
    if not (found and found.low):
        return "no interval"
    return f"ratio {ratio_interval(found)}"


def _noisy(row: Row) -> str | None:
    if row.contention:
        return f"{row.contention} while it was timed."
    if "heap-luck" in row.findings:  # which already says why the interval is wide
        return None
    # Where a speed-up is sharp, the row answers its question even if the machine drifted.
    is_compared = row.baseline is not row and row.speedup and row.speedup_high
    if is_compared and row.get("speedup_high") < 1.25 * row.get("speedup"):
        return None
    if (speed_half_width(row) or 0) > 0.25:
        return f"its interval is {speed_interval(row)} samples/s, from {row.rounds} rounds."
    return None


DETECTORS = {
    **{
        code: Detector(_each(partial(_symptom, code)), step, is_serious=True)
        for code, step in NEXT_STEPS.items()
    },
    **{
        code: Detector(_each(partial(_among_ranks, code)), step, code in ranks.WRONG_TRAINING)
        for code, step in ranks.NEXT_STEPS.items()
    },
    "stall": Detector(lambda _: iter(()), "", is_serious=True),  # only a watched run can have it
    "failed-resume": Detector(_each(_failed_resume), "Fix that, and resume again."),
    "crashes-later": Detector(
        _each(_crashes_later),
        "If that is only the end of a schedule or of the data, extend it.",
        is_serious=True,
    ),
    "weights-unseen": Detector(_each(_weights_unseen), "Pass them to benchbed.mark as weights=."),
    "ends-early": Detector(_each(_ends_early), "Give it more epochs or steps."),
    "stopped-updating": Detector(
        _each(_stopped_updating),
        "Look for a gradient scaler that skips updates, or a learning rate that reaches zero.",
        is_serious=True,
    ),
    "missed-updates": Detector(_each(_missed_updates), "Time more steps."),
    "collapsed": Detector(
        _each(_collapsed),
        "Run `benchbed verify` on this case to see where it goes wrong.",
        is_serious=True,
    ),
    "memory-growth": Detector(
        _each(_memory_growth),
        "Something is kept from step to step: `benchbed profile --memory` lists what stays.",
        is_serious=True,
    ),
    "unmoved": Detector(
        _each(_unmoved),
        "Check that the optimiser has them, that the loss uses them, and that their updates are "
        "not lost in rounding.",
        is_serious=True,
    ),
    "other-batch-size": Detector(
        _each(_other_batch_size),
        "Pass batch_size on to the loader, and check any samples= that you give.",
    ),
    "slowdown": Detector(
        _each(_slowdown),
        "Look for data that is sorted by length, for something that grows, or for heat.",
    ),
    "speeds-up": Detector(
        _each(_speeds_up), "Look for data that is sorted by length, or for a cache that fills."
    ),
    "late-variable": Detector(
        _each(_late_variable), "It may have no effect there: set it at the top of the file."
    ),
    "handicapped": Detector(
        _each(_handicapped), "`benchbed doctor` lists the variables that can cause this."
    ),
    "recompiles": Detector(_each(_recompiles), ""),  # each cause has a next step of its own
    "validation-heavy": Detector(
        _each(_validation_heavy), "Raise validation_freq, or validate on fewer or larger batches."
    ),
    "input-bound": Detector(
        _each(_input_bound),
        "Load with more workers or parallel calls, prefetch, or prepare the data beforehand.",
    ),
    "host-sync": Detector(
        _each(_host_sync),
        "Keep the loss as a tensor, and read values such as .item() less often.",
    ),
    "gpu-idle": Detector(
        _gpu_idle, "Check that both the model and the data are moved to the GPU.", is_serious=True
    ),
    "gc-heavy": Detector(
        _each(_gc_heavy),
        "Make fewer short-lived objects: `benchbed profile --memory` names the lines.",
    ),
    "heap-luck": Detector(
        _each(_heap_luck),
        f"To always get the fast one, start Python with {STEADY_HEAP_VARIABLES}. "
        "--heap steady measures that.",
    ),
    "heap-churn": Detector(
        _each(_heap_churn), "Reuse buffers. Running with --heap steady,default shows what it costs."
    ),
    "launch-bound": Detector(_launch_bound, "Use a larger batch, or launch fewer kernels a step."),
    "throughput-drop": Detector(
        _throughput_drop, "Use the smaller batch; `benchbed profile` shows what grew."
    ),
    "noisy": Detector(_each(_noisy), "Stop other work, or raise --budget."),
}
