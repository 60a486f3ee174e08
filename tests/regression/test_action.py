"""The action, on scratch repositories and with the events that GitHub sends."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import ROOT, git
from test_gate_subjects import write

from benchbed.regression import action, action_install
from benchbed.regression.annotations import line_in_pull_request
from benchbed.spec import BenchbedError

NO_COMMIT = "0" * 40
STEPS = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]


def commit(name):
    Path(name).touch()
    git("add", "--all")
    git("commit", "-m", name)
    return git("rev-parse", "HEAD").strip()


@pytest.fixture
def commits(tmp_path, monkeypatch):
    """A pull request whose base has moved on since it was opened, with GitHub's merge commit."""
    (tmp_path / "origin").mkdir()
    monkeypatch.chdir(tmp_path / "origin")
    git("init", "--initial-branch=main")
    write()
    found = {"first": commit("first"), "opened on": commit("second")}
    git("checkout", "-b", "change")
    write("kept.append(np.ones(4096))")
    found["head"] = commit("a leak")
    git("checkout", "main")
    found["moved"] = commit("another change")
    git("checkout", "--detach")
    git("merge", "--no-ff", "--no-edit", "change")
    git("update-ref", "refs/pull/1/merge", "HEAD")
    git("update-ref", "refs/pull/1/head", "change")
    git("checkout", "main")
    return found


@pytest.fixture
def check_out(tmp_path, monkeypatch):
    def as_githubs_action_does(ref, depth=("--depth=1",)):
        (tmp_path / "runner").mkdir()
        monkeypatch.chdir(tmp_path / "runner")
        git("init")
        git("remote", "add", "origin", (tmp_path / "origin").as_uri())
        git("fetch", "--no-tags", *depth, "origin", ref)
        git("checkout", "--detach", "FETCH_HEAD")

    return as_githubs_action_does


def pull_request(commits):
    base, head = ({"sha": commits[name]} for name in ("opened on", "head"))
    return {
        "action": "synchronize",
        "before": NO_COMMIT,
        "pull_request": {"base": base, "head": head},
    }


def push(branch, before):
    repository = {"default_branch": "main"}
    return {"ref": f"refs/heads/{branch}", "before": before, "repository": repository}


@pytest.mark.parametrize(
    ("ref", "given", "event", "base"),
    [
        ("refs/pull/1/merge", "", pull_request, "moved"),
        ("change", "", pull_request, "opened on"),
        ("change", "", lambda commits: push("change", commits["first"]), "first"),
        ("change", "", lambda _: push("change", NO_COMMIT), "opened on"),
        ("change", "", lambda _: push("change", "1" * 40), "opened on"),
        ("main", "", lambda _: push("main", NO_COMMIT), "opened on"),
        ("change", "", lambda commits: {"merge_group": {"base_sha": commits["moved"]}}, "moved"),
        ("change", "origin/main", lambda _: {}, "moved"),
        ("change", "HEAD~2", lambda _: {}, "first"),
    ],
)
def test_the_base_of_an_event_in_a_shallow_checkout(ref, given, event, base, commits, check_out):
    check_out(ref)
    assert action.find_base(given, event(commits)) == commits[base]
    git("cat-file", "-e", f"{commits[base]}:bench.py")


def events_about_the_change(commits):
    head = commits["head"]
    return {
        "pull_request": pull_request(commits),
        "pull_request_target": pull_request(commits),
        "push": push("change", commits["first"]) | {"after": head},
        "merge_group": {"merge_group": {"base_sha": commits["first"], "head_sha": head}},
        "issue_comment": {"issue": {"number": 1, "pull_request": {}}},
        "workflow_run": {"workflow_run": {"head_sha": head}},
        "check_run": {"check_run": {"head_sha": head}},
        "check_suite": {"check_suite": {"head_sha": head}},
        "status": {"sha": head},
    }


def test_every_event_is_refused_unless_its_change_is_checked_out(commits, check_out, monkeypatch):
    check_out("main")
    monkeypatch.setenv("BENCHBED_BASE", commits["first"])
    events = events_about_the_change(commits)
    for name, event in events.items():
        with pytest.raises(BenchbedError, match=f"under review is commit {commits['head'][:12]}"):
            action.gate_arguments(name, event)
    assert action.gate_arguments("schedule", {"schedule": "0 0 * * *"})
    assert action.gate_arguments("issue_comment", {"issue": {"number": 2}})
    for ref in ("change", "refs/pull/1/merge"):
        git("fetch", "--depth=1", "origin", ref)
        git("checkout", "--detach", "FETCH_HEAD")
        for name, event in events.items():
            assert action.gate_arguments(name, event)[:3] == ["gate", "--base", commits["first"]]
    monkeypatch.setenv("BENCHBED_ARGS", f"--head {commits['moved']}")
    with pytest.raises(BenchbedError, match="under review"):
        action.gate_arguments("pull_request", events["pull_request"])


def test_pull_request_target_exits_2_and_says_what_to_do(commits, check_out, monkeypatch, capsys):
    check_out("main")
    Path("event.json").write_text(json.dumps(pull_request(commits)))
    variables = {"GITHUB_EVENT_PATH": "event.json", "GITHUB_EVENT_NAME": "pull_request_target"}
    monkeypatch.setattr(os, "environ", os.environ | variables)
    monkeypatch.setattr(os, "execv", lambda *_: pytest.fail("the gate was started"))
    with pytest.raises(SystemExit, match="2"):
        action.main()
    assert "Run the workflow `on: pull_request`" in capsys.readouterr().err


def test_a_squashed_pull_request_and_a_tag_are_their_change_but_a_deletion_is_none(commits):
    squashed = pull_request(commits)
    squashed["pull_request"] |= {"merged": True, "merge_commit_sha": commits["moved"]}
    tag = {"before": commits["first"], "after": "1" * 40, "head_commit": {"id": commits["moved"]}}
    assert action.gate_arguments("pull_request", squashed)[2] == commits["opened on"]
    assert action.gate_arguments("push", tag)[2] == commits["first"]
    with pytest.raises(BenchbedError, match="deleted a branch"):
        action.gate_arguments("push", {"deleted": True, "after": NO_COMMIT})


def test_a_commit_is_never_compared_with_itself(commits, check_out, monkeypatch):
    check_out("main")
    new_branch = push("new", NO_COMMIT) | {"after": commits["moved"]}
    assert action.gate_arguments("push", new_branch) is None
    monkeypatch.setenv("BENCHBED_BASE", "main")
    for name, event in (("push", new_branch), ("workflow_dispatch", {})):
        with pytest.raises(BenchbedError, match="the base and the head are both"):
            action.gate_arguments(name, event)
    monkeypatch.setenv("BENCHBED_ARGS", "--head=envs/new/bin/python")
    assert action.gate_arguments("workflow_dispatch", {})
    monkeypatch.delenv("BENCHBED_ARGS")
    Path("bench.py").write_text("# a patch that the job has applied")
    assert action.gate_arguments("workflow_dispatch", {})


def test_an_annotation_has_the_line_number_of_the_pull_requests_head(commits, monkeypatch):
    git("checkout", "change")
    Path("bench.py").write_text("\n# Two lines from the base.\n" + Path("bench.py").read_text())
    commit("as if merged")
    assert line_in_pull_request("bench.py", 15) == 15
    monkeypatch.setenv("BENCHBED_PULL_REQUEST_HEAD", commits["head"])
    assert line_in_pull_request("bench.py", 15) == 13


def test_a_full_clone_stays_full(commits, check_out):
    check_out("change", depth=())
    assert action.find_base("main", {}) == commits["moved"]
    assert git("rev-parse", "--is-shallow-repository").strip() == "false"
    with pytest.raises(BenchbedError, match="give the input base"):
        action.find_base("", {"schedule": "0 0 * * *"})


def test_the_step_gates_a_pull_request_in_a_container_and_keeps_its_inputs_as_text(
    commits, check_out, tmp_path, reused_servers
):
    check_out("refs/pull/1/merge")
    Path("data").mkdir()
    np.save("data/rows.npy", np.ones(8))
    Path(".git/info").mkdir(exist_ok=True)
    Path(".git/info/exclude").write_text("/data/\n")
    (tmp_path / "event.json").write_text(json.dumps(pull_request(commits)))
    assert not any("${{" in step["run"] for step in STEPS)

    def act(arguments, command=""):
        inputs = {"PYTHON": sys.executable, "FILE": "bench.py", "BASE": "", "ARGS": arguments}
        env = os.environ | {f"BENCHBED_{name}": value for name, value in inputs.items()}
        env |= {
            "BENCHBED_COMMAND": command,
            "GITHUB_ACTIONS": "true",
            "GITHUB_EVENT_PATH": str(tmp_path / "event.json"),
            "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md"),
            "GIT_TEST_ASSUME_DIFFERENT_OWNER": "1",
        }
        return subprocess.run(
            ["sh", "-ec", STEPS[1]["run"]], env=env, capture_output=True, text=True
        )

    git("fetch", "--depth=1", "origin", "main")  # the scratch origin would not trust its caller
    done = act("--metrics 'growth' --seconds 0.02")
    assert done.returncode == 1, done.stderr
    assert "| growth | worse |" in (tmp_path / "summary.md").read_text()
    assert "::error file=bench.py,line=13," in done.stderr
    assert "unknown metric '$(touch planted)'" in act("--metrics '$(touch planted)'").stderr
    assert "cannot read $(touch planted)" in act("", "python '$(touch planted)' --size 2").stderr
    assert not Path("planted").exists()


def test_the_install_keeps_every_version_and_does_without_pip(monkeypatch):
    pins = action_install.constraints().splitlines()
    assert f"numpy=={np.__version__}" in pins and not any("benchbed" in pin for pin in pins)
    monkeypatch.setattr(action_install, "find_spec", lambda _: None)
    monkeypatch.setattr(action_install.shutil, "which", lambda name: f"/bin/{name}")
    assert action_install.installer() == ["/bin/uv", "pip", "install", "--python", sys.executable]
