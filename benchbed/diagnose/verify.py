"""Trains each case without timing it, and checks every step."""

from benchbed.spec import Case
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import Diagnosis, Verification
from benchbed.spec.record import Level
from benchbed.spec.sweep import Sweep
from benchbed.supervisor import twins
from benchbed.supervisor.host import Host
from benchbed.sweep.plan import plan
from benchbed.sweep.progress import Progress

_VERIFY_DEFAULTS: dict[str, list] = {
    "batch_size": [512],
    "weights": ["dense"],
    "precision": ["float32", "float64"],
    "feed": ["resident", "stream"],
}


def verify_sweep(sweep: Sweep) -> list[Verification]:
    with Host(sweep) as host:
        cases, rows = plan(host, _VERIFY_DEFAULTS), []
        with Progress(len(cases)) as progress:
            for case in cases:
                rows.append(verify_case(host, case))
                progress.advance(f"{case}: {rows[-1].status}")
    return rows


def verify_case(host: Host, case: Case) -> Verification:
    try:
        with host.start(case, tries_twin=twins.needs_twin(case)) as worker:
            found = worker.diagnose(host.sweep.epochs or 1)
        if found.wants_twin:
            checks = twins.check_twin(host, case)
            if isinstance(checks, str):
                found.notes.append(f"no CPU twin: {checks}")
            else:
                found.verification = Level.TWIN
    except CaseFailed as failure:
        found = Diagnosis(faults={failure.status.value: failure.reason})
    return Verification(host.resolve(case), found)
