"""Every command and example in the docs runs, in a project like the one that the docs describe.

Each runs as it is written, with a few flags added that make it quick.
"""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest
from helpers import PAGES, ROOT, cli, cli_process, needs

import benchbed
from benchbed.supervisor.pool import ServerPool
from benchbed.sweep.options import read_sweep

pytestmark = needs("torch")

BRIEFLY = "--rounds 1 --seconds 0.02 --no-stats"
SHORTENING = {
    "run": BRIEFLY,
    "gate": "--seconds 0.02 --budget 0 --metrics time --threshold 90%",
    "faster": "--levers fused --seconds 0.05",
    "profile": "--seconds 0.1",
    "tune": "--seconds 0.02 --batch-size 32,64",
}
# These would otherwise train on all of MNIST, or in every framework.
SPECIAL_SHORTENING = {
    "benchbed run": f"{BRIEFLY} --backend numpy --batch-size 100",
    "benchbed tune --backend torch --format json": f"{SHORTENING['tune']} --weights dense",
    "benchbed tune --backend torch --target-accuracy 0.97": (
        "--weights dense --data easy.npz --hidden 8 --batch-size 16 --learning-rate 0.1"
    ),
}
PORTS = """
import numpy as np

import benchbed

INPUTS = np.linspace(0, 1, 32, dtype="float32").reshape(8, 4)


@benchbed.subject(backend="torch", batch_size=8)
def in_torch():
    import torch

    weights = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=0.001)

    def step():
        optimizer.zero_grad()
        loss = (torch.from_numpy(INPUTS) @ weights).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return benchbed.Step(step, [weights])


@benchbed.subject(backend="numpy", batch_size=8)
def in_numpy():
    weights = np.ones(4, "float32")

    def step():
        outputs = INPUTS @ weights
        weights[:] -= 0.001 * 2 * outputs @ INPUTS / 8
        return (outputs**2).mean()

    return benchbed.Step(step, [weights])
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def shown_commands():
    """The lines of `console` blocks, and the commands with arguments in running text."""
    lines = []
    for page in PAGES:
        for block in blocks(page, "console"):
            lines += [line.partition(" #")[0].strip() for line in block.splitlines()]
        lines += re.findall(r"`(benchbed \w+ (?!\.\.\.)[^`]+)`", " ".join(page.read_text().split()))
    return list(dict.fromkeys(lines))


COMMANDS = shown_commands()
ON_A_CLUSTER = [line for line in COMMANDS if "10.0.0.5" in line]
BISECTING = [line for line in COMMANDS if line.startswith("git bisect")]
INSTALLING = [line for line in COMMANDS if re.match(r"(python3 -m venv|pip install|\. )", line)]
ALONE = [line for line in COMMANDS if line not in ON_A_CLUSTER + BISECTING + INSTALLING]


def shell(script):
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def readers_shell(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.invalid")


@pytest.fixture
def project():
    """The docs' own script and subject, with the options and files that other pages mention."""
    script = blocks(ROOT / "docs/tutorial.md", "python")[0]
    script = script.replace("args =", 'parser.add_argument("--fused", type=int, default=0)\nargs =')
    script = script.replace("parameters())", "parameters(), fused=bool(args.fused) or None)")
    script = script.replace("args =", 'parser.add_argument("--token")\nargs =')
    Path("train.py").write_text(script)
    subject = blocks(ROOT / "docs/subjects.md", "python")[0]
    subject = subject.replace("256])", '256], variant="plain")')
    Path("bench.py").write_text(subject.replace("batch_size):", "batch_size, variant):"))
    Path("ports.py").write_text(PORTS)
    shutil.copy(ROOT / "docs/examples/keras_adapter.py", ".")

    rows = [f"{row % 3},{row % 7},{row % 3 + row / 100}" for row in range(90)]
    Path("wine.csv").write_text("\n".join(["class,acid,colour", *rows]))
    np.savez("easy.npz", X=np.tile(np.eye(2), (60, 1)), y=np.tile([0, 1], 60))
    for name in ("old", "new"):
        launcher = Path(f"envs/{name}/bin/python")
        launcher.parent.mkdir(parents=True)
        launcher.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
        launcher.chmod(0o755)
    shell("git init -qb main && git add . && git commit -qm first && git tag v1.0")


def shortened(line):
    """The words after `benchbed`, with the added flags before any `--`."""
    words = shlex.split(line.partition("benchbed ")[2])
    added = SPECIAL_SHORTENING.get(line, SHORTENING.get(words[0], ""))
    if "keras" in line:
        added += " --batch-size 100 --hidden 8"
    own = list(takewhile(lambda word: word != "--", words))
    return [*own, *added.split(), *words[len(own) :]]


@pytest.mark.parametrize(
    "line",
    [pytest.param(line, marks=[pytest.mark.gpu] * ("--device gpu" in line)) for line in ALONE],
)
def test_a_command_runs(line, project, monkeypatch):
    monkeypatch.setattr(ServerPool, "retire_if_used", lambda *_: None)  # of other interpreters
    variables = line.partition("benchbed ")[0].split()
    if "keras" in line and not (find_spec("keras") and find_spec("jax")):
        pytest.skip("needs Keras and JAX")
    if "results/first" in line and not re.search("--backend.*--out", line):
        first = next(other for other in ALONE if re.search("--backend.*results/first", other))
        assert cli(*shortened(first)).returncode == 0
    env = os.environ | dict(variable.split("=") for variable in variables)
    if "benchbed watch" in line:
        Path("train.py").write_text(Path("train.py").read_text().replace("(1000)", "(2)"))
        assert "It ended after 64 steps" in cli_process(*shortened(line)).stderr
        return
    done = cli(*shortened(line), env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "unsupported" not in done.stdout


def test_the_commands_that_bisect_run(project, reused_servers):
    Path("bench.py").write_text(Path("bench.py").read_text().replace("784", "78400"))
    culprit = shell("git commit -qam wider && git rev-parse HEAD").strip()
    shell("git commit -q --allow-empty -m later")
    script = "\n".join(BISECTING) + " --seconds 0.02 --budget 0 --metrics bytes --batch-size 32"
    assert f"{culprit} is the first" in shell(script)


@needs("distributed")
def test_the_commands_for_a_cluster_run():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    lines = [
        line.replace("10.0.0.5", "127.0.0.1").replace("8786", str(port)) for line in ON_A_CLUSTER
    ]
    scheduler, worker, sweep = map(shlex.split, lines)
    shutil.copytree(ROOT / "benchmarks", "benchmarks")
    scheduler += [f"--port={port}", "--dashboard-address=127.0.0.1:0"]
    worker += ["--no-nanny", "--dashboard-address=127.0.0.1:0"]
    servers = [subprocess.Popen(words, stderr=subprocess.DEVNULL) for words in (scheduler, worker)]
    try:
        done = cli(*sweep[1:], backend="numpy", batch_size=2048, epochs=1, hidden=8, out="run")
    finally:
        for server in reversed(servers):
            server.terminate()
            server.wait()
    assert list(benchbed.load("run").status) == ["ok"], done.stderr


def test_the_commands_that_install_and_test_are_those_of_ci():
    """Installing takes minutes, so .ci/run does it once, before it starts these tests."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    named = re.findall(r"\.\[(\w+)\]", " ".join(INSTALLING))
    assert named and set(named) <= set(extras)
    (testing,) = [line for line in INSTALLING if "pytest" in line]
    for part in testing.split(" && "):
        assert part.removeprefix("pip install ") in (ROOT / ".ci/run").read_text()


def test_the_benchmarks_take_the_arguments_that_the_docs_give():
    """They take up to an hour each, so they are only started as far as their help."""
    manual = "".join(page.read_text() for page in PAGES)
    arguments = {}
    for script, rest in re.findall(r"`python (benchmarks/\w+\.py)([^`]*)`", manual):
        arguments.setdefault(script, set()).update(re.findall(r"--[\w-]+|[a-z]{3,}", rest))
    for script, words in arguments.items():
        text = shell(shlex.join([sys.executable, str(ROOT / script), "--help"]))
        assert text.startswith("usage:") and [word for word in words if word not in text] == []


EXAMPLES = [
    pytest.param(language, code, id=f"{page.stem}-{language}-{index}")
    for page in PAGES
    if page.stem != "tutorial"
    for language in ("sh", "python", "toml")
    for index, code in enumerate(blocks(page, language))
]
QUICK_RUNS = """\
import functools, benchbed
benchbed.run = functools.partial(benchbed.run, rounds=1, seconds=0.02, stats=False)
"""


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_an_example_runs(language, code, project, reused_servers):
    if language == "toml":
        Path("example.toml").write_text(code)
        assert read_sweep("example.toml", {}) != read_sweep(None, {})
    elif language == "sh":
        assert shell(code)
    elif "def test_" in code:
        Path("test_example.py").write_text(code)
        assert "passed" in shell("python -m pytest --benchmark-max-time=0.05 test_example.py")
    else:
        Path("example.py").write_text(QUICK_RUNS + code)
        shell("python example.py")


def test_the_tutorial_runs_from_start_to_end(reused_servers):
    tutorial = ROOT / "docs/tutorial.md"
    Path("train.py").write_text(blocks(tutorial, "python")[0])
    output = shell("".join(blocks(tutorial, "sh")))
    assert re.search(r"time +slower", output)
    assert "of which one operator" in output and "could not be profiled" not in output
    assert not Path("model.pt").exists()
