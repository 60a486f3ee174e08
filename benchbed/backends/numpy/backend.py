"""What NumPy can do."""

from benchbed.backends.numpy.trainer import NumpyTrainer
from benchbed.spec import Case, Dataset, Device, Model


class NumpyBackend:
    def devices(self) -> list[Device]:
        return [Device("cpu")]

    def unsupported(self, case: Case) -> str | None:
        if case.on_gpu:
            return "NumPy computes on the CPU only"
        if case.mode == "compiled":
            return "NumPy has no compiler"
        if case.precision in ("tf32", "bfloat16"):
            return f"NumPy has no {case.precision}"
        return None

    def start(self, case: Case, model: Model, data: Dataset) -> NumpyTrainer:
        return NumpyTrainer(case, model, data)
