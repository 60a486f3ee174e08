"""What the levers can see of a user's code, and can change in it."""

from collections.abc import Callable
from typing import Any

from benchbed.probes.machine import allowed_cpus
from benchbed.spec import Case


class Site:
    """It is created before the code builds anything, and then watches the code's first step."""

    library: str | None = None  # whose levers apply
    loop: str | None = None  # "trainer" or "lightning", if one of those runs the training

    def __init__(self, case: Case, has_fixed_threads: bool) -> None:
        self.on_gpu, self.is_script = case.on_gpu, case.is_script
        self.has_fixed_threads = has_fixed_threads
        self.keras_model: Any = None
        self.step_wrappers: list[Callable[[Callable], Callable]] = []  # for a Step's function

    @property
    def cpus(self) -> int:
        return len(allowed_cpus())

    def begin_first_step(self) -> None:
        pass

    def end_first_step(self) -> None:
        pass
