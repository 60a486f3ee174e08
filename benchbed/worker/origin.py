"""Which code this process runs, and what sets its speed."""

import os
import re

import msgspec

from benchbed import backends
from benchbed.probes import side_imports, side_reads, software
from benchbed.probes.cpu import widest_vectors
from benchbed.probes.environment import THREAD_VARIABLES
from benchbed.spec.protocol import Origin, SubjectCode
from benchbed.subjects.step.loading import module_name

_SLOW_SWITCHES = (
    "CUDA_LAUNCH_BLOCKING",
    "JAX_DISABLE_JIT",
    "JAX_DEBUG_NANS",
    "TORCHDYNAMO_DISABLE",
)
_INSTRUCTION_CAPS = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")


def read_origin(adapter: str, code: SubjectCode | None, has_command: bool = False) -> Origin:
    module = backends.target(adapter).partition(":")[0]
    modules, frameworks = software.own_modules(module), backends.frameworks_for(adapter)
    found = software.describe_software(modules, frameworks, (code and code.function) or b"")
    in_use = [one for one in frameworks if not one.module or one in backends.imported()]
    names = [name for one in in_use for name in one.steering]  # a fixed list: no secret is stored
    if code or has_command:
        names += THREAD_VARIABLES
    tuning = {name: os.environ[name] for name in names if name in os.environ}
    handicaps = _slow_settings(tuning)
    for toolkit in backends.toolkits():
        tuning |= toolkit.kernels()
        handicaps += toolkit.handicaps()
    if has_command:
        module = "__main__"
    elif code and code.file:
        module = module_name(code.file)
    return Origin(
        software=msgspec.structs.replace(found, tuning=tuning, handicaps=handicaps),
        adapter_module=module,
        modules=modules,
        borrowed=side_imports.borrowed,
        opened=sorted(side_reads.opened),
    )


def _slow_settings(variables: dict[str, str]) -> list[str]:
    slow = [n for n in _SLOW_SWITCHES if variables.get(n, "").lower() in ("1", "true")]
    # The caps bind oneDNN and MKL, which NumPy's usual build does not use.
    for name in _INSTRUCTION_CAPS if backends.imported() else ():
        cap = variables.get(name, "").upper()
        width = 128 if re.fullmatch(r"SSE.*|AVX", cap) else 256 if cap.startswith("AVX2") else 512
        if width < (widest_vectors() or 0):
            slow.append(name)
    return [f"{name}={variables[name]} is set" for name in slow]
