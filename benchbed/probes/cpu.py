"""What the processor is, and what it offers."""

import platform
import re
from functools import cache
from pathlib import Path

from benchbed.probes.system_files import read_system_file


@cache
def cpu_model(description: Path = Path("/proc/cpuinfo")) -> str:
    # The library takes a second, so x86 Linux, which states the name, is asked directly.
    if model := re.search(r"^model name\s*: (?!ARMv\d)(.+)", read_system_file(description), re.M):
        return model[1].strip()
    import cpuinfo

    return cpuinfo.get_cpu_info().get("brand_raw") or f"unknown {platform.machine()} processor"


@cache
def widest_vectors() -> int | None:
    """In bits, on x86 with AVX2 or better. None where there is no choice that we know of."""
    flags = _flags()
    if {"avx512f", "avx512vl", "avx512dq", "avx512bw"} <= flags:
        return 512
    return 256 if "avx2" in flags else None


def has_fast_arithmetic(precision: str) -> bool:
    """False for a 16-bit type that this CPU emulates, which is slower than float32."""
    instructions = {
        "bfloat16": {"avx512_bf16", "amx_bf16", "bf16"},
        "float16": {"avx512_fp16", "amx_fp16", "asimdhp"},
    }
    return precision not in instructions or bool(instructions[precision] & _flags())


def _flags() -> set[str]:
    # The kernel's word, which no variable of a library can mask.
    lines = read_system_file(Path("/proc/cpuinfo")).splitlines()
    return {*next((line for line in lines if line.startswith(("flags", "Features"))), "").split()}
