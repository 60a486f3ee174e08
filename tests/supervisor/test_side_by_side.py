"""Cases are opened side by side, and whatever is timed stays alone."""

import json
import re
from pathlib import Path

import planted_subjects
import pytest
from helpers import cli, git, needs

import benchbed
from benchbed.supervisor.cards import Cards
from benchbed.supervisor.servers import Servers

ADAPTERS = """
import os, time
from pathlib import Path
from benchbed.backends import choices
from benchbed.backends.choices import is_faster
from planted import Honest

def wait_for(name):
    deadline = time.monotonic() + 20
    while not Path(name).exists():
        assert time.monotonic() < deadline, f"{name} never appeared"
        time.sleep(0.01)

class Ticks(Honest):
    def start(self, *arguments):
        with open("ticks", "a", buffering=1) as ticks:
            while not Path("chosen").exists():
                print(time.monotonic(), file=ticks)
                time.sleep(0.002)
        return super().start(*arguments)

class Chooses(Honest):
    def start(self, *arguments):
        wait_for("ticks")
        moments = []
        def route():
            time.sleep(0.02)
            moments.append(time.monotonic())
        is_faster("a route", route, route)
        Path("chosen").write_text(f"{moments[1]} {moments[-1]}")
        return super().start(*arguments)

class ChoosesSlowly(Honest):
    def start(self, *arguments):
        wait_for("stepping")
        with choices.alone():
            time.sleep(3)
        return super().start(*arguments)

class StepsMeanwhile(Honest):
    def work(self, batches):
        if self.asked == 4:  # the first step of the checks, which has the short timeout
            Path("stepping").touch()
            time.sleep(0.5)
        super().work(batches)

class TorchNotesItsSteps(Honest):
    def __init__(self):
        import torch
        super().__init__()

    def start(self, *arguments):
        wait_for("ticks")
        return super().start(*arguments)

    def work(self, batches):
        if self.asked == 4:
            time.sleep(0.05)
            began = time.monotonic()
            time.sleep(0.1)
            Path("chosen").write_text(f"{began} {time.monotonic()}")
        super().work(batches)

class NeedsTheDevice(Honest):
    def start(self, *arguments):
        for other in Path().glob("process-*"):
            assert not Path("/proc", other.name.partition("-")[2]).exists(), "two contexts"
        Path(f"process-{os.getpid()}").touch()
        return super().start(*arguments)
"""


@pytest.fixture(autouse=True)
def adapters():
    Path("adapters.py").write_text(ADAPTERS)


@pytest.mark.parametrize(
    "adapter", ["Chooses", pytest.param("TorchNotesItsSteps", marks=needs("torch"))]
)
def test_a_route_is_chosen_and_torch_steps_with_the_other_cases_paused(adapter, tiny, all_cores):
    frame = benchbed.run(**tiny | {"backend": f"adapters:Ticks,adapters:{adapter}"})
    assert list(frame.status) == ["ok", "ok"], list(frame.reason)
    assert list(frame.compiled_beside) == [1, 1]
    first, last = map(float, Path("chosen").read_text().split())
    ticks = list(map(float, Path("ticks").read_text().split()))
    assert ticks[0] < first
    assert not [tick for tick in ticks if first < tick < last]


def test_a_case_that_is_paused_for_another_has_not_stalled(tiny, all_cores):
    options = {"backend": "adapters:StepsMeanwhile,adapters:ChoosesSlowly", "timeout": 2}
    frame = benchbed.run(**tiny | options)
    assert list(frame.status) == ["ok", "ok"], list(frame.reason)


def test_a_users_first_case_shows_its_size_before_others_open_beside_it(all_cores):
    options = {"seconds": 0.01, "rounds": 1, "stats": False, "device": "cpu"}
    frame = benchbed.run(planted_subjects.honest, batch_size=[1, 2, 3], **options)
    assert list(frame.compiled_beside) == [0, 1, 1]


def test_an_exclusive_device_gets_one_worker_at_a_time(tiny, monkeypatch):
    options = tiny | {"backend": "adapters:NeedsTheDevice", "seed": "0,1"}
    assert "two contexts" in cli("run", **options).stdout
    monkeypatch.setattr(Cards, "is_exclusive", lambda *_: True)
    done = cli("run", **options)
    assert (done.returncode, "exclusive-process mode" in done.stderr) == (0, True)

    for words in (["init"], ["add", "adapters.py"], ["commit", "-m", "Base"]):
        git(*words)
    del options["rounds"], options["seed"]
    gate = json.loads(cli("gate", base="HEAD", metrics="bytes", format="json", **options).stdout)
    assert [one["verdict"] for one in gate["verdicts"]] == ["same"]
    assert any("exclusive-process mode" in note for note in gate["notes"])


def test_a_first_answer_comes_after_one_round(tiny):
    lines = cli("run", **tiny | {"rounds": 2}).stderr.splitlines()
    [at] = [at for at, line in enumerate(lines) if line.startswith("Provisional")]
    assert re.search(r"Speed: .*samples/s \(no interval\)", lines[at])
    assert lines[at + 1].startswith("2/2")


def test_a_users_run_loads_no_other_framework_and_not_the_built_in_model(own_servers, monkeypatch):
    started = []
    server = Servers.server
    monkeypatch.setattr(
        Servers, "server", lambda h, label: started.append(label) or server(h, label)
    )
    Path("bench.py").write_text(
        "import sys, benchbed, planted_subjects\n"
        "@benchbed.subject(backend='numpy')\n"
        "def train():\n"
        "    assert not [name for name in sys.modules if 'subjects.mlp' in name]\n"
        "    return planted_subjects.regression()\n"
    )
    assert benchbed.run("bench.py", rounds=1, seconds=0.01).status[0] == "ok"
    assert set(started) == {"numpy"}
