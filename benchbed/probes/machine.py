"""Facts about this machine. None names a user or a host, and none changes from minute to minute."""

import math
import os
import platform
import re
from pathlib import Path

import psutil

from benchbed.probes import gpu
from benchbed.spec.record import Machine

_CGROUPS = Path("/sys/fs/cgroup")


def describe_machine() -> Machine:
    model = re.search(r"^model name\s*: (.+)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    gpus, driver = gpu.cards()
    return Machine(
        system=f"{platform.system()} {platform.machine()}",
        cpu=model[1].strip() if model else platform.processor() or platform.machine(),
        cpus=usable_cpus(),
        memory_bytes=psutil.virtual_memory().total,
        gpus=gpus,
        gpu_driver=driver,
    )


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cpus() -> int:
    """Thread pools ignore a container's quota, so the smaller of it and the affinity."""
    return max(1, math.floor(min(len(allowed_cpus()), cpu_quota() or math.inf)))


def cpu_quota(root: Path = _CGROUPS) -> float | None:
    """The tightest quota on this process's cgroup or one above it, in cores."""
    own = re.search(r"^0::/(.*)", _read(Path("/proc/self/cgroup")), re.MULTILINE)
    group = Path(own[1] if own else "")
    limits = [_read(root / folder / "cpu.max").split() for folder in (group, *group.parents)]
    limits.append([_read(root / f"cpu/cpu.cfs_{name}_us") for name in ("quota", "period")])
    quotas = [int(pair[0]) / int(pair[1]) for pair in limits if pair and pair[0].isdigit()]
    return min(quotas, default=None)


def busy_seconds() -> float:
    """CPU time spent so far, by anyone, on the cores that this process may use."""
    cores, allowed = psutil.cpu_times(percpu=True), set(allowed_cpus())
    return sum(t.user + t.nice + t.system for core, t in enumerate(cores) if core in allowed)


def oom_kills() -> int | None:
    count = re.search(r"^oom_kill (\d+)", _read(Path("/proc/vmstat")), re.MULTILINE)
    return int(count[1]) if count else None


def frequency_governor() -> str:
    return _read(Path("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
