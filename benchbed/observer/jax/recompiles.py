"""Times JAX's compiling, and finds the cause of each compilation."""

from functools import cache
from typing import Any

import jax

from benchbed.observer.jax.private import call_being_compiled
from benchbed.observer.recompiles import Compilations


@cache
def compilations() -> Compilations:
    """Those from the first call on."""
    found = Compilations()

    def note(event: str, seconds: float, fun_name: str = "", **_: Any) -> None:
        # Not tracing, whose spans nest, and which eager code does all the time.
        if event.endswith(("/backend_compile_duration", "/jaxpr_to_mlir_module_duration")):
            found.seconds += seconds
        if event.endswith("/jaxpr_to_mlir_module_duration"):
            function, arguments = call_being_compiled()
            found.note(function, fun_name.removeprefix("jit(").removesuffix(")"), arguments)

    jax.monitoring.register_event_duration_secs_listener(note)
    return found
