"""Trains each case without timing it, and checks every step."""

import sys

from benchbed.analysis import ranks
from benchbed.analysis.row import Row
from benchbed.analysis.speedups import check_baseline
from benchbed.analysis.symptoms import NEXT_STEPS, symptom_sentences
from benchbed.analysis.training import pairs_to_compare
from benchbed.spec import Case
from benchbed.spec.errors import NOT_RUN, CaseFailed
from benchbed.spec.protocol import Diagnosis, Verification
from benchbed.spec.record import Level
from benchbed.spec.sweep import Sweep
from benchbed.store.hiding import hide
from benchbed.subjects import kind_of
from benchbed.subjects.base import Subject
from benchbed.supervisor import twins
from benchbed.supervisor.console import warn
from benchbed.supervisor.host import Host
from benchbed.supervisor.live import LiveWorker
from benchbed.supervisor.training import (
    Baseline,
    Version,
    curve_seconds,
    require_script,
    script_seconds,
)
from benchbed.sweep.plan import plan
from benchbed.sweep.progress import Progress

_VERIFY_DEFAULTS: dict[str, list] = {
    "batch_size": [512],
    "weights": ["dense"],
    "precision": ["float32", "float64"],
    "feed": ["resident", "stream"],
}
_NOTHING_TO_COMPARE = (
    "warning: no training is compared with the baseline. That takes two cases of your own code "
    "that train, with the same batch size and seed."
)


def verify_sweep(sweep: Sweep, whole: bool = False) -> list[Verification]:
    """With `whole`, each script runs to its own end."""
    with Host(sweep) as host:
        cases, verified = plan(host, _VERIFY_DEFAULTS), {}
        if whole:
            require_script(cases)
        rows = {Row.of_case(host.settings.resolve(case)): case for case in cases}
        if not host.kind.has_reference:
            check_baseline(list(rows), sweep.baseline)
        if sweep.baseline and not any(pairs_to_compare(list(rows), sweep.baseline)):
            warn(_NOTHING_TO_COMPARE)
        with Progress(len(cases)) as progress:
            for case in cases:
                # With a baseline, it is the comparison that runs to the end.
                to_end = whole and kind_of(case).has_end and not sweep.baseline
                verified[case] = verify_case(host, case, to_end)
                progress.advance(f"{case}: {verified[case].status}")
            candidates: dict[Case, list[Case]] = {}
            for row, base in pairs_to_compare(list(rows), sweep.baseline):
                if verified[rows[row]].status not in NOT_RUN:
                    candidates.setdefault(rows[base], []).append(rows[row])
                    progress.extend(1)
            for base_case, others in candidates.items():
                lengths = curve_seconds(sweep), script_seconds(sweep, whole)
                with Baseline(Version(host, base_case), *lengths) as baseline:
                    for case in others:
                        found = verified[case].training = baseline.compare(Version(host, case))
                        progress.advance(f"{case}: training {found.verdict}")
    return hide(list(verified.values()))


def verify_case(host: Host, case: Case, to_end: bool = False) -> Verification:
    epochs = sys.maxsize if to_end else host.sweep.epochs or 1

    def diagnose(worker: LiveWorker) -> Diagnosis:
        found = worker.call(Subject.diagnose, epochs, worker.ends_after)
        if found.symptoms is None and not worker.ends_after:
            worker.require_more_steps()
        return found

    try:
        found = host.fitted(case, diagnose)
        if twins.needs_twin(case):
            if why_not := twins.check_twin(host, case, found.device_bytes):
                found.notes.append(f"no CPU twin: {why_not}")
            else:
                found.verification = Level.TWIN
    except CaseFailed as failure:
        found = Diagnosis(faults={failure.status.value: failure.reason})
    found.warnings = symptom_sentences(found.symptoms, found.loss_curve)
    found.warnings |= ranks.mistakes(found.ranks) if found.ranks else {}
    next_steps = NEXT_STEPS | ranks.NEXT_STEPS
    found.notes += [f"{text} {next_steps[code]}".strip() for code, text in found.warnings.items()]
    return Verification(host.settings.resolve(case), found)
