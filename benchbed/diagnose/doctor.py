"""What can run on this machine, and what would make its timings noisy."""

import time
from collections.abc import Iterator

from benchbed import backends
from benchbed.probes import cgroups, gpu, machine
from benchbed.spec import Case, Device
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import Survey
from benchbed.spec.sweep import Sweep
from benchbed.spec.text import format_bytes
from benchbed.store import hiding
from benchbed.supervisor.host import Host


def examine(sweep: Sweep) -> dict[str, list[str]]:
    """Lines, by heading."""
    hiding.admit(sweep)
    noise = list(_noise())
    with Host(sweep) as host:
        report = {
            "Machine": [f"{host.machine}, {format_bytes(host.machine.memory_bytes)} of memory"]
        }
        labels = list(sweep.backends) or backends.installed()
        for label, survey in host.servers.surveys(labels).items():
            report[label] = hiding.hide(list(_backend(host, label, survey)))
    for name in backends.missing():
        report.setdefault(name, [f"not installed; {backends.install_hint(name)}"])
    return report | {"Noise": noise or ["no other load, and no CPU quota"]}


def _backend(host: Host, label: str, survey: Survey | CaseFailed) -> Iterator[str]:
    if isinstance(survey, CaseFailed):
        yield str(survey)
        return
    software = survey.origin.software
    yield ", ".join(map(" ".join, software.versions.items()))
    yield ", ".join(f"{name}: {value}" for name, value in software.tuning.items())
    yield from (f"handicapped: {handicap}" for handicap in software.handicaps)
    for device in survey.devices:
        yield _try_device(host, label, device)
    if gpu.card_count() and not any(device.name.startswith("gpu") for device in survey.devices):
        hidden = not gpu.visible_cards(host.servers.variables(label))
        why = "CUDA_VISIBLE_DEVICES hides it" if hidden else survey.why_no_gpu
        yield f"the GPU goes unused: {why or 'this backend offers none'}"


def _try_device(host: Host, label: str, device: Device) -> str:
    name = f"{device.name} ({device.description})" if device.description else device.name
    try:
        with host.start(Case(backend=label, device=device.name)) as worker:
            worker.open()
    except CaseFailed as failure:
        return f"{name}: {failure}"
    return f"{name}: computes there, and matches the reference"


def _noise() -> Iterator[str]:
    before, window = machine.busy_seconds(), 0.5
    time.sleep(window)
    cores = len(machine.allowed_cpus())
    if (busy := (machine.busy_seconds() - before) / window) > 0.2:
        yield f"load: other processes keep {busy:.1f} of {cores} cores busy"
    if (quota := cgroups.cpu_quota()) and quota < cores:
        yield f"a CPU quota allows {quota:g} of {cores} cores: more threads than that are throttled"
    if (governor := machine.frequency_governor()) not in ("", "performance"):
        yield f"the frequency governor is {governor}, so the clock speed follows the load"
    for card, name in zip(gpu.visible_cards(), gpu.cards()[0], strict=True):
        if count := len(gpu.other_processes(card)):
            yield f"{count} process(es) already hold {name}"
