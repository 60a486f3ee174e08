"""Has a second worker repeat a subject's first steps on the CPU."""

import msgspec

from benchbed.spec import Case, Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.record import Check
from benchbed.subjects import kind_of
from benchbed.supervisor.host import Host


def needs_twin(case: Case) -> bool:
    return kind_of(case).needs_twin(case)


def check_twin(host: Host, case: Case) -> list[Check] | str:
    """The checks that passed, or why there is no twin. Raises CaseFailed if the two differ."""
    patience = host.sweep.timeout
    try:
        with host.start(msgspec.structs.replace(case, device="cpu")) as twin:
            return twin.repeat_on_cpu(host.resolve(case).id, patience)
    except CaseFailed as failure:
        if failure.status == Status.WRONG_RESULT:
            raise
        if failure.status == Status.STALLED:
            return f"its first steps take more than {patience:g} s on the CPU (--timeout)"
        return f"it does not run on the CPU ({failure.reason})"
