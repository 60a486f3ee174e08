"""Each device's rate in a large matrix product, by the fastest library that the sweep uses."""

import contextlib

import msgspec

from benchbed.spec import Case
from benchbed.spec.errors import CaseFailed
from benchbed.supervisor.host import Host


class Peaks:
    def __init__(self, host: Host, cases: list[Case]) -> None:
        self._host, self._labels = host, list(dict.fromkeys(case.backend for case in cases))
        self._known: dict[tuple, float | None] = {}

    def of(self, case: Case) -> float | None:
        precisions = list(self._host.kind.precisions(case))
        key = case.device, case.threads, *precisions
        if key not in self._known:
            rates: list[float] = []
            for label in self._labels:
                if rate := self._measure(msgspec.structs.replace(case, backend=label), precisions):
                    rates.append(rate)
                if rates and case.on_gpu:
                    break  # they all call cuBLAS
            self._known[key] = max(rates, default=None)
        return self._known[key]

    def _measure(self, case: Case, precisions: list[str]) -> float | None:
        """None where the library cannot do it."""
        host = self._host.with_sweep(msgspec.structs.replace(self._host.sweep, memory_limit=None))
        with contextlib.suppress(CaseFailed), host.spawn(case, None) as worker:
            return worker.measure_peak(precisions)
        return None
