"""What `benchbed profile --memory` prints about the peak."""

from collections.abc import Iterable
from typing import Any

from benchbed.analysis.answers import Section
from benchbed.observer.memory import ledger, roles
from benchbed.spec.memory import ROLE_NAMES, MemoryPeak
from benchbed.spec.text import format_bytes, joined

_MOST_LISTED = 8
_LEAST_SHARE = 0.005  # of the peak without its data, for a module or a line to be listed
_NOTABLE_GAP = 0.02
_LARGE_SHARE = 0.25
_WHEN = {
    ledger.LOADING: "while a batch is loaded",
    ledger.FORWARD: "in the forward pass",
    ledger.BACKWARD: "in the backward pass",
    ledger.UPDATE: "in the optimiser's update",
    ledger.EVALUATION: "in an evaluation",
    ledger.ELSEWHERE: "outside the model and the optimiser",
}


def peak_sections(peak: MemoryPeak) -> list[Section]:
    least = _LEAST_SHARE * (peak.bytes - peak.parts.get(roles.DATA, 0))

    def largest(sizes: Iterable[tuple[Any, int]]) -> list[str]:
        notable = [(name, size) for name, size in sizes if size >= least]
        return _listed(notable[:_MOST_LISTED])

    by_role = [(name, peak.parts.get(role, 0)) for role, name in ROLE_NAMES.items()]
    lines = _listed(by_role)
    if peak.reserved_bytes and peak.reserved_bytes > peak.bytes:
        unused = format_bytes(peak.reserved_bytes - peak.bytes)
        lines.append(f"The allocator had reserved another {unused}, which it had not handed out.")
    if peak.evaluation_graphs >= _LARGE_SHARE * peak.bytes and ledger.FORWARD in peak.phases:
        lines.append(
            f"The evaluation keeps {format_bytes(peak.evaluation_graphs)} of those activations. "
            "Unless a backward pass needs them, run it under torch.no_grad()."
        )
    kept = [f"{format_bytes(one.bytes):>10} a step  {one}" for one in peak.kept[:_MOST_LISTED]]
    sections = [
        Section(headline(peak), lines),
        Section("The largest modules at the peak", largest(peak.modules.items())),
        Section(
            "The lines that made the most of it",
            largest((line, line.bytes) for line in peak.lines),
        ),
        Section("The highest level in each phase", _listed(peak.phases.items())),
        Section("Tensors that pile up, by the line that made them", kept),
        Section("What this leaves out", list(_gaps(peak))),
    ]
    return [section for section in sections if section.lines]


def headline(peak: MemoryPeak) -> str:
    words = f"The peak is {format_bytes(peak.bytes)} on the {'GPU' if peak.on_gpu else 'CPU'}"
    if not peak.phase:
        return words
    return f"{words}, {_WHEN.get(peak.phase, f'in the {peak.phase}')}"


def _listed(sizes: Iterable[tuple[Any, int]]) -> list[str]:
    return [f"{format_bytes(size):>10}  {name}" for name, size in sizes if size]


def _gaps(peak: MemoryPeak) -> Iterable[str]:
    if not peak.phase:
        passing = (roles.GRADIENTS, roles.ACTIVATIONS, roles.TEMPORARIES)
        missing = [role for role in passing if not peak.parts.get(role)]
        yield (
            f"The step could not be traced, so its {joined(missing)} are counted together, and "
            "there are no modules, lines or phases."
        )
        if not (peak.on_gpu or peak.parts.keys() & {roles.DATA, roles.ARRAYS}):
            yield "The data is not counted."
        return
    if ledger.EVALUATION not in peak.phases and (step := peak.awaited_until):
        yield f"No evaluation came by step {step:,}. To wait for a later one, raise --seconds."
    if peak.ran_eagerly:
        yield "Compiled code ran eagerly in the trace. Once compiled, it often needs less."
    counted = peak.allocator_peak_bytes or 0
    if counted > (1 + _NOTABLE_GAP) * peak.bytes:
        yield (
            f"torch's own peak is {format_bytes(counted)}. It counts rounded sizes, and the steps "
            "that were not recorded."
        )
