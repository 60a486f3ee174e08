"""Other people's machines, from made-up system files and NVML answers."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
from helpers import measure

from benchbed.probes import cgroups, cpu, gpu, machine
from benchbed.supervisor import child

CARDS = [("H100", "GPU-aaaa-1111"), ("T4", "GPU-bbbb-2222")]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture
def two_cards(monkeypatch):
    answers = {
        "nvmlDeviceGetCount": lambda: len(CARDS),
        "nvmlDeviceGetHandleByIndex": CARDS.__getitem__,
        "nvmlDeviceGetName": lambda card: card[0],
        "nvmlDeviceGetUUID": lambda card: card[1],
        "nvmlDeviceGetCudaComputeCapability": lambda card: (7, 5) if card[0] == "T4" else (9, 0),
        "nvmlSystemGetDriverVersion": lambda: "1.0",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.setattr(gpu, "_connected", lambda pid: True)


@pytest.mark.parametrize(
    ("visible", "names"),
    [
        ("1", ("T4",)),
        ("GPU-bb", ("T4",)),
        ("1,0", ("T4", "H100")),
        ("0,7,1", ("H100",)),
        ("", ()),
        ("GPU-", ()),
    ],
)
def test_the_visible_cards_are_the_machines_identity(visible, names, two_cards):
    assert machine.describe_machine({"CUDA_VISIBLE_DEVICES": visible}).gpus == names


@pytest.mark.parametrize(
    ("visible", "answer"), [("0", True), ("1", False), ("0,1", None), ("", None)]
)
def test_the_cards_say_whether_they_have_bfloat16(visible, answer, two_cards):
    assert machine.describe_machine({"CUDA_VISIBLE_DEVICES": visible}).gpu_has_bfloat16 is answer


def test_one_card_has_one_lock_however_it_is_named(two_cards):
    ways = [(1, {}), (0, {"CUDA_VISIBLE_DEVICES": "1"}), (0, {"CUDA_VISIBLE_DEVICES": "GPU-bbbb"})]
    assert {gpu.uuid(gpu.find_card(*way)) for way in ways} == {"GPU-bbbb-2222"}


def test_doctor_names_the_card_that_is_really_busy(two_cards, monkeypatch):
    from benchbed.diagnose import doctor

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setattr(gpu, "other_processes", lambda card: {7} if card[0] == "T4" else set())
    assert "1 process(es) already hold T4" in list(doctor._noise())


def test_our_own_processes_do_not_count_as_holding_a_card(monkeypatch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as worker:
        holders = [SimpleNamespace(pid=pid) for pid in (os.getpid(), worker.pid, os.getppid())]
        monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: holders)
        assert gpu.other_processes("card") == {os.getppid()}


def not_supported(card):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.mark.parametrize("other", ["DEFAULT", "PROHIBITED"])
def test_only_a_card_in_exclusive_process_mode_is_exclusive(other, two_cards, monkeypatch):
    modes = {
        "H100": pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        "T4": getattr(pynvml, f"NVML_COMPUTEMODE_{other}"),
    }
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeMode", lambda card: modes[card[0]])
    assert [gpu.is_exclusive(card) for card in gpu.visible_cards({})] == [True, False]


def test_a_card_that_does_not_tell_its_mode_is_not_exclusive(two_cards, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeMode", not_supported)
    assert gpu.is_exclusive(gpu.find_card(0, {})) is False


@pytest.mark.parametrize(
    ("answer", "throttled"),
    [
        (lambda card: pynvml.nvmlClocksEventReasonSwPowerCap, True),
        (lambda card: pynvml.nvmlClocksEventReasonHwThermalSlowdown, True),
        (lambda card: pynvml.nvmlClocksEventReasonGpuIdle, False),
        (not_supported, None),
    ],
    ids=["power", "heat", "idle", "refused"],
)
def test_throttling_is_read_without_the_deprecated_query(answer, throttled, two_cards, monkeypatch):
    monkeypatch.delattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons", raising=False)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", answer)
    for query in ("TotalEnergyConsumption", "UtilizationRates", "MemoryInfo"):
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{query}", not_supported)
    monkeypatch.setattr(gpu, "_SAMPLE_EVERY_S", 0)
    meter = gpu.GpuMeter(gpu.find_card(0, {}))
    meter.sample()
    assert meter.read(samples=1, training_s=1, unmeasured={}).throttled is throttled


def test_a_processor_without_a_model_name_is_asked_of_the_library(monkeypatch):
    write({"arm": "processor\t: 0\nCPU part\t: 0xd0c\n", "x86": "model name\t: Some CPU\n"})
    library = SimpleNamespace(get_cpu_info=lambda: {"brand_raw": "Neoverse-N1"})
    monkeypatch.setitem(sys.modules, "cpuinfo", library)
    names = [cpu.cpu_model(Path(name)) for name in ("arm", "absent", "x86")]
    assert names == ["Neoverse-N1", "Neoverse-N1", "Some CPU"]


def test_a_nested_quota_of_cgroup_version_1_is_found():
    write({"member": "4:cpu,cpuacct:/jobs/7\n3:memory:/jobs/7\n"})
    for folder, quota in (("", -1), ("jobs", 300_000), ("jobs/7", -1)):
        write(
            {
                f"root/cpu/{folder}/cpu.cfs_quota_us": str(quota),
                f"root/cpu/{folder}/cpu.cfs_period_us": "100000",
            }
        )
    write({"root/memory/memory.limit_in_bytes": str(2**63 - 4096)})
    write(
        {
            "root/memory/jobs/7/memory.limit_in_bytes": "900",
            "root/memory/jobs/7/memory.stat": "total_rss 5",
        }
    )
    assert cgroups.cpu_quota(Path("root"), Path("member")) == 3
    assert cgroups.memory_limits(Path("root"), Path("member")) == [(900, 5)]


def test_a_containers_memory_limit_is_the_machines_size(monkeypatch):
    write({"member": "0::/a/b", "root/a/memory.max": "4000", "root/a/b/memory.max": "max"})
    write({"root/a/memory.stat": "anon 1000\nfile 2500\nshmem 0"})
    limits = cgroups.memory_limits(Path("root"), Path("member"))
    monkeypatch.setattr(cgroups, "memory_limits", lambda: limits)
    assert (machine.describe_machine().memory_bytes, machine.available_memory()) == (4000, 3000)


def test_workers_start_without_forking_as_on_macos(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setenv("BENCHBED_START", "spawn")
    monkeypatch.setattr(os, "killpg", refuse)
    flushes, crashes = measure(backend="planted:Flushes,planted:Segfault", threads=1)
    assert flushes.evidence.technique == "True ('1', '1') {1}"
    assert (crashes.status, "last words" in crashes.log) == ("crashed", True)
    [spawned] = measure(backend="planted:NamesItsStart", threads=3)
    assert spawned.evidence.technique == "6 arguments, Accelerate gets 3"


def test_a_worker_is_stopped_before_the_machine_is_full(monkeypatch):
    monkeypatch.setattr(
        child, "available_memory", lambda: 2**20 if Path("hanging").exists() else 2**40
    )
    [record] = measure(backend="planted:HangsNatively")
    assert (record.status, "nearly full" in record.reason) == ("out-of-memory", True)
