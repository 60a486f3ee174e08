"""The patch that `faster` writes."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, cli_process, git, needs

import benchbed
from benchbed.analysis.answers.levers import _about_patch
from benchbed.observer.edits import CallPlace, Edit
from benchbed.probes.patched_sources import use_versions
from benchbed.search.final_length import final_steps
from benchbed.search.patches import write_patch
from benchbed.spec.levers import Offer
from benchbed.subjects.base import Subject
from benchbed.supervisor.host import Host
from benchbed.supervisor.training import Baseline, Version
from benchbed.sweep.options import read_sweep
from benchbed.sweep.plan import plan


def patched(source, given=(), rest=b""):
    """With more workers for the call that ends the source, which `rest` then follows."""
    file = Path("train.py").absolute()
    file.write_bytes(source + rest)
    lines = source.removeprefix(b"\xef\xbb\xbf").rstrip().splitlines()
    place = CallPlace(str(file), len(lines), len(lines[-1]))
    edit = Edit("arguments", place, "DataLoader", (("num_workers", "4"),), given)
    patch = write_patch([Offer("workers", False, None, "", [edit])], "train.py", Path.cwd())
    Path("faster.patch").write_bytes(patch.diff())
    git(*shlex.split(patch.command(Path("faster.patch")))[1:])
    return file.read_bytes()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"DataLoader(rows,  8)", b"DataLoader(rows,  8, num_workers=4)"),
        (b"a.DataLoader(rows, num_workers = n)\n", b"a.DataLoader(rows, num_workers = 4)\n"),
        (b"DataLoader(rows, **more)\n", b'DataLoader(rows, **{**more, "num_workers": 4})\n'),
        (
            b"x = 1\r\nDataLoader(\r\n  rows,\r\n  8,\r\n)\r\n",
            b"x = 1\r\nDataLoader(\r\n  rows,\r\n  8,\r\n  num_workers=4,\r\n)\r\n",
        ),
        (
            "\ufeff# é\né = DataLoader(é)\n".encode(),
            "\ufeff# é\né = DataLoader(é, num_workers=4)\n".encode(),
        ),
        (
            b"# coding: latin-1\n# \xe9\nDataLoader(x)\n",
            b"# coding: latin-1\n# \xe9\nDataLoader(x, num_workers=4)\n",
        ),
    ],
)
def test_git_takes_the_patch_and_the_formatting_stays(before, after):
    assert patched(before) == after


@pytest.mark.parametrize(
    ("call", "given"), [(b"make(rows)", ()), (b"DataLoader(*all)", ("num_workers",))]
)
def test_a_call_that_cannot_be_edited_leaves_the_lever_to_apply(call, given):
    head = b'"""About."""\nfrom __future__ import annotations\nimport os\n'
    assert (
        patched(head + call, given) == head + b'import benchbed\nbenchbed.apply("workers")\n' + call
    )


TOKEN = b"hf_" + b"AbCdEfGhIjKlMnOpQrStUvWxYz01234567"
LOGIN = b'login("%s")\n' % TOKEN


@pytest.mark.parametrize(
    ("source", "rest", "after"),
    [
        (LOGIN + b"DataLoader(x)\n", b"go()\n", LOGIN + b"DataLoader(x, num_workers=4)\ngo()\n"),
        (b"DataLoader(x)\n", LOGIN, b"DataLoader(x, num_workers=4)\n" + LOGIN),
        (
            b'import os\nDataLoader(get("%s"))\n' % TOKEN,
            b"go()\n",
            b'import os\nimport benchbed\nbenchbed.apply("workers")\n'
            b'DataLoader(get("%s"))\ngo()\n' % TOKEN,
        ),
    ],
    ids=["before", "after", "in the line"],
)
def test_a_secret_in_the_source_stays_out_of_the_patch(source, rest, after):
    assert patched(source, rest=rest) == after
    assert TOKEN not in Path("faster.patch").read_bytes()


def test_in_a_subfolder_the_command_also_patches_the_files_outside_it(monkeypatch):
    git("init")
    top, loading = Path.cwd(), Path("data.py").absolute()
    loading.write_text("import os\nDataLoader(x)\n")
    Path("exp 1").mkdir()
    monkeypatch.chdir("exp 1")
    Path("train.py").write_text("import data\n")
    edit = Edit("arguments", CallPlace(str(loading), 2, 13), "DataLoader", (("num_workers", "4"),))
    patch = write_patch([Offer("workers", False, None, "", [edit])], "train.py", top)
    Path("faster.patch").write_bytes(patch.diff())
    command = patch.command(Path("faster.patch"))
    assert command == "git -C .. apply 'exp 1/faster.patch'"
    subprocess.run(command, shell=True, check=True)
    assert "num_workers=4" in loading.read_text()


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("-f(size=args.size)\n+f(size=args.size, num_workers=4)\n go()", None),
        ("-f(num_workers=0, fused=False)\n+f(num_workers=4, fused=True)\n go()", None),
        ("-f(a=8)\n-f(a=b)\n+f(a=8, fused=True)\n+f(a=b, fused=True)\n go()", None),
        ("-f(num_workers=args.jobs)\n+f(num_workers=4)\n go()", "fixes num_workers at 4"),
        ("-f()\n+f(num_workers=4)", "--unidiff-zero"),
        ('+benchbed.apply("fused")\n go()', "needs benchbed installed"),
    ],
)
def test_the_answer_says_what_a_patch_needs_and_what_it_overrides(lines, words):
    sentences = list(_about_patch(f"+++ b/train.py\n{lines}"))
    assert [words in one for one in sentences] == ([True] if words else [])


@pytest.mark.parametrize(
    ("affordable", "pass_steps", "steps"),
    [(900, None, 500), (900, 391, 782), (450, 391, 391), (300, 391, 300), (10**5, 64, 512)],
)
def test_the_final_rounds_hold_whole_passes_and_periodic_work(affordable, pass_steps, steps):
    assert final_steps(affordable, pass_steps) == steps


def test_a_patched_script_runs_like_the_file_itself():
    Path("helper.py").write_text("VALUE = 1\n")
    Path("train.py").write_text("raise SystemExit(1)\n")
    report = "import sys, helper\nprint(helper.VALUE, __name__, __spec__, __file__, sys.argv)\n"
    versions = {"train.py": report, "helper.py": "VALUE = 2\n"}
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        f"from {use_versions.__module__} import use_versions\n"
        f"use_versions({ {str(Path(name).resolve()): text for name, text in versions.items()} })"
    )
    command = [sys.executable, "train.py", "x"]
    shown = subprocess.check_output(command, env={"PYTHONPATH": f"site:{ROOT}"}, text=True)
    assert shown == f"2 __main__ None {Path('train.py').absolute()} ['train.py', 'x']\n"


GAN = """
import torch
from torch import nn

torch.manual_seed(0)
maker, critic = nn.Linear(2, 4), nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
first = torch.optim.Adam(critic.parameters())
second = torch.optim.SGD(maker.parameters(), 0.1)
while True:
    made = maker(torch.randn(8, 2))
    made.detach().numpy()
    for optimizer, inputs, label in ((first, made.detach(), 0.0), (second, made, 1.0)):
        optimizer.zero_grad()
        score = critic(inputs)
        nn.BCELoss()(score, torch.full((8, 1), label)).backward()
        optimizer.step()
"""
TRAINER = """
import torch, transformers

torch.manual_seed(0)
data = [{"input_ids": row, "labels": row} for row in torch.randint(20, (40, 4))]
sizes = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=20, n_positions=8)
settings = transformers.TrainingArguments("out", optim="sgd", max_steps=10**4, learning_rate=0.1)
transformers.Trainer(transformers.GPT2LMHeadModel(sizes), settings, train_dataset=data).train()
"""
LIGHTNING = """
import lightning, torch

class Copier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, rows):
        return (self.layer(rows) - rows).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

torch.manual_seed(0)
trainer = lightning.Trainer(precision="bf16-mixed", gradient_clip_val=1, max_epochs=-1)
trainer.fit(Copier(), torch.utils.data.DataLoader(torch.randn(400, 4), 8))
"""
FABRIC = """
import lightning, torch

torch.manual_seed(0)
fabric, model = lightning.Fabric(accelerator="cpu"), torch.nn.Linear(4, 1)
model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
while True:
    optimizer.zero_grad()
    output = model(torch.randn(8, 4))
    fabric.backward(output.square().mean())
    optimizer.step()
"""


@needs("torch", "lightning", "transformers")
@pytest.mark.parametrize(
    ("source", "levers", "verdict", "added"),
    [
        (GAN, "fused+bf16", "close", ["(), fused=True)", "0.1, fused=True)", "(inputs).float()"]),
        (TRAINER, "fused", "same", ['benchbed.apply("fused")']),
        (LIGHTNING, "fused", "close", ['benchbed.apply("fused")']),
        (FABRIC, "bf16", "close", ['torch.autocast("cpu", torch.bfloat16)']),
    ],
    ids=["gan", "trainer", "lightning", "fabric"],
)
def test_the_patched_script_runs_and_trains_the_same(source, levers, verdict, added):
    Path("train.py").write_text(source)
    options = {"backend": "torch", "device": "cpu", "threads": 1, "levers": f"none,{levers}"}
    with Host(read_sweep(benchbed.script("python train.py"), options)) as host:
        plain, levered = plan(host)
        with host.start(plain) as worker:
            worker.open()
            offers = worker.call(Subject.offer_levers, levers.split("+"))
        patch = write_patch(offers.levers, offers.script, Path.cwd())
        assert all(words in patch.text() for words in added), patch.text()
        host.patched[levered] = patch.versions
        with Baseline(Version(host, plain), 0) as baseline:
            found = baseline.compare(Version(host, levered))
    assert found.verdict == verdict, found.note
    assert Path("train.py").read_text() == source


@needs("torch")
def test_watch_applies_levers_without_an_edit_and_the_checkpoint_stays_loadable():
    Path("train.py").write_text("""
import io, torch
model = torch.nn.Sequential(torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(20):
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
torch.save(model, saved := io.BytesIO())
print(optimizer.param_groups[0]["fused"], *model.state_dict(), b"benchbed" in saved.getvalue())
""")
    done = cli_process(
        "watch", "--out=run", "--levers=fused+bf16+graphs", "--", sys.executable, "train.py"
    )
    assert done.stdout == "True 0.weight 0.bias False\n"
    assert "the lever graphs is not applied: for a GPU only" in done.stderr
    assert "It was started with `--levers fused+bf16+graphs`." in " ".join(done.stderr.split())
    assert benchbed.load("run").levers[0] == "fused+bf16+graphs"


@needs("torch")
def test_a_patched_script_may_have_a_hook_of_its_own_for_all_optimizers():
    Path("train.py").write_text("""
import benchbed, torch
from torch.optim.optimizer import register_optimizer_step_post_hook

benchbed.apply("fused")
updates = []
register_optimizer_step_post_hook(lambda *_: updates.append(None))
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(5):
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
print(optimizer.param_groups[0]["fused"], len(updates))
""")
    assert subprocess.check_output([sys.executable, "train.py"], text=True) == "True 5\n"
