"""A script cannot harm the project that it runs in."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import cli, needs

from benchbed.spec.protocol import ScriptRun
from benchbed.subjects.script import landlock
from benchbed.subjects.script.mirror import LARGEST_COPIED_BYTES
from benchbed.supervisor.host import Host

BRIEFLY = ["--device=cpu", "--threads=1", "--rounds=2", "--seconds=0.02", "--no-stats"]
LARGE = b"x" * (LARGEST_COPIED_BYTES + 1)
VANDAL = """
import os, shutil, torch
from pathlib import Path
from safetensors.torch import save_file

assert not Path("resume.pt").exists(), "it found another process's checkpoint"
assert Path("../beside.txt").read_text() == "beside"
assert os.environ["WANDB_MODE"] == "offline" and "http" not in os.environ["MLFLOW_TRACKING_URI"]
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for name in ("resume.pt", "large.pt", "linked/best.pt", "latest.pt"):
    torch.save(model.state_dict(), name)
    assert "bias" in torch.load(name)
save_file(model.state_dict(), Path(__file__).resolve().with_name("model.safetensors"))
with open("large.log", "a") as log:
    log.write("more")
assert Path("large.log").read_text().endswith("xmore")
Path("notes.txt").write_text("replaced")
os.replace("notes.txt", "large.bin")
os.remove("linked/old.pt")
shutil.rmtree("checkpoints")
while True:
    optimizer.zero_grad()
    (model(torch.randn(2, 4)) - 1e3).abs().mean().backward()
    optimizer.step()
"""
MARKS = "import benchbed\n{}\nwhile True:\n    benchbed.mark(1.0, samples=1)\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    home = tmp_path / "home"
    for name in ("large.pt", "large.log", "large.bin", "checkpoints/1/state.pt"):
        (home / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (home / "project" / name).write_bytes(LARGE)
    for name in ("storage/best.pt", "storage/old.pt", "other/latest.pt"):
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text("a week of training")
    (home / "beside.txt").write_text("beside")
    monkeypatch.chdir(home / "project")
    Path("linked").symlink_to("../storage")
    Path("latest.pt").symlink_to(home / "other/latest.pt")
    for name in ("notes.txt", "model.safetensors"):
        Path(name).write_text("original")
    return home


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def run(home, **variables):
    out = f"--out={home.parent / 'run'}"
    backend = "--backend=torch" if "torch" in Path("train.py").read_text() else "--backend=numpy"
    return cli(
        "run", *BRIEFLY, backend, out, "--", "python", "train.py", env=os.environ | variables
    )


@needs("torch", "safetensors")
@pytest.mark.parametrize("overlay", ["1", "0"])
def test_overwriting_and_deleting_checkpoints_leaves_the_project_identical(project, overlay):
    Path("train.py").write_text(VANDAL)
    before = contents(project)
    done = run(project, BENCHBED_OVERLAY=overlay, MLFLOW_TRACKING_URI="http://tracker.invalid")
    assert done.returncode == 0, done.stdout
    assert contents(project) == before
    assert "offline mode" in done.stderr


@pytest.mark.skipif(not landlock.is_available(), reason="needs Landlock")
@pytest.mark.parametrize(
    "write",
    [
        "open({notes!r}, 'w')",
        "import subprocess; subprocess.run('echo >large.pt', shell=True, check=True)",
    ],
)
def test_without_an_overlay_a_write_that_would_reach_the_original_fails(project, write):
    Path("train.py").write_text(MARKS.format(write.format(notes=str(Path("notes.txt").absolute()))))
    before = contents(project)
    done = run(project, BENCHBED_OVERLAY="0")
    assert done.returncode == 1 and "train.py:2" in done.stdout
    assert "a write that would reach the original fails" in done.stderr
    assert contents(project) == before


def test_a_system_that_cannot_guarantee_it_says_so_before_the_script_starts(project, monkeypatch):
    asked = Host.ask_afresh

    def without_protection(host, label, request, returns):
        if type(request).__name__ == "TryProtection":
            return "copy"
        assert "cannot guarantee" in _stderr_so_far()
        return asked(host, label, request, returns)

    monkeypatch.setattr(Host, "ask_afresh", without_protection)
    Path("train.py").write_text(MARKS.format("open('large.pt', 'w').close()"))
    before = contents(project)
    assert run(project).returncode == 0
    assert contents(project) == before


def _stderr_so_far():
    return os.pread(sys.stderr.fileno(), 10_000, 0).decode()


@pytest.mark.skipif(sys.platform != "linux", reason="needs overlayfs")
def test_the_overlay_works_without_privileges_and_around_the_scratch_folder(project):
    scratch = project / "project/tmp"
    (scratch / "own").mkdir(parents=True)
    script = ScriptRun(
        command=[], projects=[str(Path.cwd())], scratch=str(scratch), own_folder=f"{scratch}/own"
    )
    code = f"""
import ctypes, struct, sys
from benchbed.spec.protocol import ScriptRun
from benchbed.subjects.script.surroundings import best_protection

# Keep only CAP_SETFCAP, which root needs to map itself, and which anyone else lacks anyway.
header = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
ctypes.CDLL(None).capset(header, struct.pack("6I", 1 << 31, 1 << 31, 0, 0, 0, 0))
if best_protection({script!r}) != "overlay":
    sys.exit(77)
open("notes.txt", "w").close()
open("tmp/for the driver", "w").close()
"""
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    status = subprocess.run([sys.executable, "-c", code], env=variables).returncode
    if status == 77:
        pytest.skip("this system allows no user namespace")
    assert status == 0 and Path("notes.txt").read_text() == "original"
    assert (scratch / "for the driver").exists()
