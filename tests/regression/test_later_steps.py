"""What the gate makes of changes that its usual steps do not reach."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, flags, git, needs
from hypothesis import given
from hypothesis import strategies as st
from test_gate import verdicts

from benchbed.regression.statements import changed_statements
from benchbed.regression.verdicts import Rule
from benchbed.stats.changes import late_onset

SCRIPT = """
import time, numpy as np, benchbed
weight = np.ones(3)

def log():
    pass

for step in range(1, 401):
    weight += 1
    time.sleep(0.002)
    if step > 300:
        log()
    benchbed.mark(1 / step, samples=4, weights=[weight])
"""


def gate(base, head, *words, **options):
    git("init")
    Path("train.py").write_text(base)
    git("add", ".")
    git("commit", "--allow-empty", "-m", "Base")
    Path("train.py").write_text(head)
    usual = {"base": "HEAD", "threads": 1, "budget": 0, "format": "json", "backend": "numpy"}
    return cli("gate", *words, *flags(usual | options), "--", "python", "train.py")


def test_a_slowdown_after_the_usual_steps_fails_and_is_explained():
    done = gate(SCRIPT, SCRIPT.replace("pass", "time.sleep(0.008)"), "--whole", metrics="time")
    assert (done.returncode, verdicts(done)) == (1, {"time": "slower"})
    answer = json.loads(done.stdout)
    assert answer["verdicts"][0]["change"] == pytest.approx(1, abs=0.4)
    assert answer["verdicts"][0]["training_note"].startswith("This covers the whole script.")
    assert answer["lines_not_run"] == []
    (explanation,) = answer["explanations"]
    assert "begins at about step 3" in explanation["headline"].replace("step 29", "step 3")
    assert explanation["causes"][0]["function"] == "log"


def test_changed_lines_that_never_ran_are_named_and_fail_under_strict():
    head = SCRIPT.replace("pass", "print(1)\n    print(2)").replace("(3)", "(3) * 1")
    done = gate(SCRIPT, head, "--strict", metrics="bytes", seconds=0.02)
    assert (done.returncode, verdicts(done)) == (1, {"bytes": "same"})
    assert json.loads(done.stdout)["lines_not_run"] == ["train.py:6-7"]
    assert "never ran in steps 1 to" in done.stderr
    assert gate(SCRIPT, head, metrics="bytes", seconds=0.02).returncode == 0


ELSEWHERE = """
import multiprocessing, threading, numpy as np, benchbed

def in_thread():
    return {0}

def in_fork():
    return {0}

def in_spawn():
    return {0}

def never():
    return {0}

if __name__ == "__main__":
    helpers = [threading.Thread(target=in_thread)]
    for method, target in (("fork", in_fork), ("spawn", in_spawn)):
        helpers.append(multiprocessing.get_context(method).Process(target=target))
    for helper in helpers:
        helper.start()
        helper.join()
    weight = np.ones(3)
    while True:
        weight += 1
        benchbed.mark(1.0, samples=4, weights=[weight])
"""


def test_lines_count_in_whichever_thread_or_process_they_run():
    done = gate(ELSEWHERE.format(0), ELSEWHERE.format(1), metrics="bytes", seconds=0.01)
    assert json.loads(done.stdout)["lines_not_run"] == ["train.py:14"]


COMPILED = """
import torch

def scaled(values):
    return values * {0}

@torch.jit.script
def scripted(values):
    return values * {0}

model = torch.nn.Linear(2, 1)
forward = torch.compile(lambda values: model(scaled(values)), backend="eager")
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
while True:
    optimizer.zero_grad()
    forward(scripted(torch.ones(4, 2))).sum().backward()
    optimizer.step()
"""


@needs("torch")
@pytest.mark.internals
def test_compiled_lines_count_as_run(reused_servers):
    options = {"metrics": "start", "seconds": 0.01, "backend": "torch"}
    done = gate(COMPILED.format(1), COMPILED.format(1.0), **options)
    assert json.loads(done.stdout)["lines_not_run"] == []
    assert "not known whether" not in done.stderr


def test_whole_needs_a_script():
    done = cli("verify", "--whole", backend="numpy")
    assert done.returncode == 2 and "has no end" in done.stderr


def changed(old, new):
    return [list(one.lines) for one in changed_statements(old.encode(), new.encode())]


def test_only_statements_count_as_changed():
    old = "def f(a):\n    if a:\n        b = g(a, 1)\n        h()\n    return b\n"
    reworded = '# note\ndef f(a):\n    "Doc."\n    if (a):\n        b = g(\n a, 1)\n        h()\n'
    assert changed(old, reworded + "    return b\n") == []
    assert changed(old, old.replace("g(a, 1)", "g(a,\n 2)")) == [[3, 4]]
    assert changed(old, old.replace("        h()\n", "")) == [[3]]
    assert changed(old, old.replace("        h()", "    h()")) == [[4]]
    assert changed(old, old.replace("if a", "if not a")) == [[2]]
    kernel = "@triton.jit\ndef kernel():\n    x = {}\n"
    assert changed(kernel.format(1), kernel.format(2)) == []


def test_every_form_of_statement_can_be_read():
    source = """
try:
    import a
except* ValueError:
    b = 1
else:
    c: int
finally:
    del b
match a:
    case [1, *rest] if rest:
        d = 1
@wrap
class A(B):
    async def f(self):
        async with a as b:
            while b:
                break
            else:
                return
"""
    lines = [[3], [5], [9], [10], [12], [13, 14], [15], [16], [17], [18], [20]]
    assert changed("", source) == lines


def test_a_long_pair_departs_only_beyond_the_threshold_and_the_noise():
    def pairs(*ratios):
        return [({"time": 1.0}, {"time": ratio}) for ratio in ratios]

    rule, quiet, noisy = Rule(0.03, 1), pairs(1, 1.001, 0.999, 1), pairs(1, 1.05, 0.95, 1)
    assert not rule.departs("time", quiet, *pairs(1.02))
    assert rule.departs("time", quiet, *pairs(1.05)) and rule.departs("time", quiet, *pairs(0.9))
    assert not rule.departs("time", noisy, *pairs(1.05))


@given(st.integers(0, 2**32), st.integers(10, 90))
def test_the_onset_of_a_slowdown_is_found_and_a_steady_one_has_none(seed, block):
    old, new = 1 + 0.02 * np.random.default_rng(seed).normal(size=(2, 100))
    late = new + 0.5 * (np.arange(100) >= block)
    assert late_onset([10] * 100, old, late) == pytest.approx(10 * block, abs=20)
    assert late_onset([10] * 100, old, new + 0.5) is None
