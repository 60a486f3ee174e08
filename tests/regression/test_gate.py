"""The gate on a small repository. The planted changes are too large for noise to matter."""

import json
import os
import sys
from pathlib import Path

import pytest
from helpers import BENCHBED, ROOT, cli, flags, git

ADAPTER = """
import time
import numpy as np
from planted import Honest

class Ours(Honest):
    def work(self, batches):
        for _ in batches:
            {each_step}
        self.inner.train(batches)
"""
EXTRA_MIB = "np.ones(2**20, np.uint8)"


def write(each_step, path="ours.py"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(ADAPTER.format(each_step=each_step))


def commit(each_step, path="ours.py"):
    write(each_step, path)
    git("add", path)
    git("commit", "--allow-empty", "-m", each_step)
    return git("rev-parse", "HEAD").strip()


@pytest.fixture
def case(tiny):
    git("init")
    return {k: v for k, v in tiny.items() if k != "rounds"} | {"backend": "ours:Ours", "threads": 1}


def verdicts(done):
    return {row["metric"]: row["verdict"] for row in json.loads(done.stdout)["verdicts"]}


def test_a_slowdown_in_the_working_tree_fails_and_the_tree_is_untouched(case, tmp_path_factory):
    base = commit("pass")
    write("time.sleep(0.005)")
    before, summary = sorted(Path().rglob("*")), tmp_path_factory.mktemp("ci") / "summary.md"
    env = os.environ | {"GITHUB_STEP_SUMMARY": str(summary)}
    done = cli("gate", base="HEAD", format="json", env=env, **case)
    assert (done.returncode, verdicts(done)["time"]) == (1, "slower")
    sides = json.loads(done.stdout)["sides"]
    old, new = (sides[role]["imported"]["ours:Ours"] for role in ("base", "head"))
    assert (sides["base"]["commit"], old["adapter"]) == (base, "ours.py")
    assert old["code"] != new["code"]
    assert "| slower |" in summary.read_text()
    assert sorted(Path().rglob("*")) == before


def test_one_extra_mib_a_step_fails(case):
    base, head = commit("pass"), commit(EXTRA_MIB)
    done = cli("gate", base=base, head=head, metrics="bytes,accuracy", format="json", **case)
    assert (done.returncode, verdicts(done)) == (1, {"bytes": "worse", "accuracy": "same"})


def test_a_broken_head_is_a_regression_and_a_broken_base_is_nothing_to_compare(case):
    good, bad = commit("pass"), commit("batches[:] = 0; batches = batches[:1]")
    done = cli("gate", base=good, format="json", **case)
    assert (done.returncode, verdicts(done)) == (1, {"status": "broken"})
    Path("ours.py").unlink()
    assert cli("gate", base=good, **case).returncode == 1
    assert cli("gate", base=bad, head=good, **case).returncode == 2
    done = cli("gate", base="no-such-branch", **case)
    assert done.returncode == 2 and "Its branches are: " in done.stderr


def test_a_side_can_be_a_script_that_starts_an_interpreter(case):
    commit(f"__import__('os').environ.get('OLD') or {EXTRA_MIB}")
    path = os.pathsep.join([str(ROOT), *filter(None, sys.path)])
    Path("old").write_text(
        f'#!/bin/sh\necho hello\nOLD=1 PYTHONPATH="{path}" "{sys.executable}" "$@"\n'
    )
    Path("old").chmod(0o755)
    done = cli("gate", base="./old", metrics="bytes", format="json", **case)
    assert (done.returncode, verdicts(done)) == (1, {"bytes": "worse"})


def test_git_bisect_finds_the_commit_and_skips_one_that_cannot_run(case, reused_servers):
    good, _, _ = commit("pass"), commit("raise SystemExit"), commit("pass  # mended")
    culprit, last = commit(EXTRA_MIB), commit(EXTRA_MIB + "  # still")
    git("bisect", "start", last, good)
    options = flags(case | {"base": good, "metrics": "bytes"})
    assert f"{culprit} is the first" in git(
        "bisect", "run", *BENCHBED, "gate", "--bisect", *options
    )
    assert cli("gate", "--bisect", base=good, head=f"{last}~3", **case).returncode == 125
