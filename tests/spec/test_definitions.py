"""An axis, a metric or a framework is defined once, and all else follows from it."""

import json
import os
import re
from pathlib import Path

import msgspec
import pytest
from helpers import cli

import benchbed
from benchbed.spec import Case
from benchbed.spec.case import AXES
from benchbed.spec.errors import CaseFailed
from benchbed.spec.metrics import METRICS
from benchbed.spec.protocol import Job
from benchbed.supervisor import host as host_module
from benchbed.supervisor.host import Host
from benchbed.sweep.options import read_sweep
from benchbed.sweep.plan import plan

PLUG_IN = {
    "demo-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: demo\nVersion: 1\n",
    "demo-1.dist-info/entry_points.txt": "[benchbed.frameworks]\ndemo = demo_about:DEMO\n",
    "demo_about.py": """
from benchbed.spec import Framework
DEMO = Framework(name="demo", adapter="demo_adapter:Demo", variables={"DEMO_MODE": "fast"},
                 preloads=("demo_library",), libraries=("demo_library",), sources=("*.kernel",))
""",
    "demo_library.py": "import os\n__version__, IMPORTED_BY = '7.1', os.getpid()",
    "demo_adapter.py": """
import os, msgspec, demo_library, planted
class Demo(planted.Honest):
    def evidence(self):
        seen = f"{os.environ['DEMO_MODE']} {demo_library.IMPORTED_BY == os.getppid()}"
        return msgspec.structs.replace(self.inner.evidence(), technique=seen)
""",
    "step.kernel": "one",
}


def test_a_plug_in_brings_its_own_variables_preloads_libraries_and_sources(tiny, tmp_path):
    for name, text in PLUG_IN.items():
        Path("site", name).parent.mkdir(parents=True, exist_ok=True)
        Path("site", name).write_text(text)
    env = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{os.environ['PYTHONPATH']}"}
    assert cli("run", env=env, out="run", **tiny | {"backend": "demo"}).returncode == 0
    [row] = json.loads(cli("show", "run", format="json").stdout)
    assert (row["technique"], row["versions"]["demo_library"]) == ("fast True", "7.1")
    Path("site/step.kernel").write_text("two")
    assert "the code of" in cli("run", "--resume", env=env, out="run").stderr


def test_a_worker_refuses_an_axis_that_it_does_not_know(tiny, monkeypatch):
    newer = msgspec.defstruct("Newer", [("momentum", float, 0.5)], bases=(Case,), kw_only=True)
    monkeypatch.setattr(host_module, "Job", lambda case, **job: Job(case=newer(**case.axes), **job))
    with Host(read_sweep(None, tiny)) as host, pytest.raises(CaseFailed, match="momentum"):
        host.start(plan(host)[0]).__enter__()


def test_every_axis_is_a_flag_and_every_axis_and_metric_a_column(tiny):
    help_text = cli("run", "--help").stdout
    assert [name for name in AXES if f"--{name.replace('_', '-')}" not in help_text] == []
    assert {*AXES, *METRICS} <= set(benchbed.run(**tiny).columns)


def test_only_the_subjects_know_what_kind_a_subject_is():
    asking = []
    for file in Path(benchbed.__file__).parent.rglob("*.py"):
        if "subjects" not in file.parts[-3:]:
            asking += re.findall(r".*(?:\.is_script|\b(?:Mlp|Step|Script)Kind).*", file.read_text())
    assert asking == []
