import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest

import benchbed
from benchbed import BenchbedError

ADAPTER = """
from pathlib import Path
from planted import Honest

class Flaky(Honest):
    def work(self, batches):
        assert self.case.seed == 0 or Path("mended").exists()
        self.inner.train(batches)
"""


@pytest.fixture
def run(tiny):
    Path("flaky.py").write_text(ADAPTER)
    options = tiny | {"backend": "flaky:Flaky", "seed": [0, 1], "out": "run"}
    assert list(benchbed.run(**options).status) == ["ok", "crashed"]
    return options


def edit_manifest(change):
    manifest = json.loads(Path("run/run.json").read_text())
    change(manifest)
    Path("run/run.json").write_text(json.dumps(manifest))


def test_resume_runs_only_what_failed_or_is_missing(run):
    before = benchbed.load("run")
    Path("mended").touch()
    after = benchbed.run(out="run", resume=True)
    assert list(after.status) == ["ok", "ok"]
    assert after.samples_per_s[0] == before.samples_per_s[0]
    assert list(benchbed.run(out="run", resume=True, rounds=2).rounds) == [2, 2]
    assert len(benchbed.load_samples("run").query("seed == 0 and round == 0")) > 0


def test_resume_names_what_has_changed(run, digits):
    def refused(words, **options):
        with pytest.raises(BenchbedError, match=words):
            benchbed.run(out="run", resume=True, **options)

    np.savez("other.npz", X=digits[0][::-1], y=digits[1])
    refused("the data", data="other.npz")
    refused("seconds 0.01 → 0.02", seconds=0.02)
    refused("the environment of flaky:Flaky", backends={"flaky:Flaky": {"env": {"A": "1"}}})
    Path("flaky.py").write_text(ADAPTER + "# edited")
    refused("the code of")
    edit_manifest(lambda m: m["software"]["flaky:Flaky"]["versions"].update(numpy="0.1"))
    refused("numpy 0.1 →")
    edit_manifest(lambda m: m["machine"].update(cpu="Another CPU"))
    refused("the machine .*Another CPU")


def test_nothing_is_overwritten(run, tiny):
    with pytest.raises(BenchbedError, match="already holds a run"):
        benchbed.run(**run)
    with pytest.raises(BenchbedError, match="is not a run"):
        benchbed.run(**tiny, out=".")
    with pytest.raises(BenchbedError, match="give --out"):
        benchbed.run(**tiny, resume=True)


def test_a_full_disk_keeps_the_finished_cases(tiny, monkeypatch):
    room, fsync = iter(range(2)), os.fsync

    def fill_up(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(BenchbedError, match=r"No space.*--resume"):
        patch.setattr(os, "fsync", fill_up)
        benchbed.run(**tiny, seed=[0, 1, 2], out="run")
    with pytest.warns(match="2 of 3 cases have no record"):
        assert list(benchbed.load("run").status) == ["ok"]
    assert list(benchbed.run(out="run", resume=True).status) == ["ok"] * 3


READS_AND_WRITES = """
import json, random, benchbed

settings = json.load(open("settings.json"))
open(".env").read()
open("state.txt", "w").write(str(random.SystemRandom().random()))
open("state.txt").read()
while True:
    benchbed.mark(1.0, samples=settings["samples"])
"""


def test_resume_refuses_an_edited_config_but_not_what_the_script_writes_itself():
    files = {"train.py": READS_AND_WRITES, "settings.json": '{"samples": 4}', ".env": "A=1"}
    for name, text in (files | {"state.txt": ""}).items():
        Path(name).write_text(text)
    options = {"device": "cpu", "seconds": 0.01, "stats": False, "out": "run"}
    benchbed.run(benchbed.script("python train.py"), rounds=1, **options)
    assert list(benchbed.run(out="run", resume=True, rounds=2).rounds) == [2]
    (record,) = Path("run/cases").iterdir()
    assert json.loads(record.read_text())["sources"].keys() == {"train.py", "settings.json"}
    Path("settings.json").write_text('{"samples": 8}')
    with pytest.raises(BenchbedError, match=r"has changed: the content of settings\.json"):
        benchbed.run(out="run", resume=True, rounds=3)
