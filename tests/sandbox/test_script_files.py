"""A measured script changes no file, and leaves none behind."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest
from helpers import BENCHBED, ROOT, cli, eventually, needs
from systems import ORDINARY_USER, OTHER_GROUP

import benchbed
from benchbed.spec import BenchbedError
from benchbed.supervisor.scratch import Scratch
from benchbed.sweep.options import read_sweep

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can protect files")
BRIEFLY = ["--device=cpu", "--threads=1", "--seconds=0.02", "--no-stats"]
MARKS = "import benchbed\n{}\nwhile True:\n    benchbed.mark(1.0, samples=1)\n"
EACH_WAY = pytest.mark.parametrize("overlay", ["1", "0"], ids=["overlay", "landlock"])
NAMES = (
    "written appended replaced moved removed truncated linked folder/file checkpoints/1/state "
    "data/a/1.txt data/b/2.txt array.npy model.safetensors model.h5 native-written native-emptied "
    "native-truncated native-removed native-moved native-replaced native-mode native-open-mode "
    "native-time shell-written shell-appended shell-removed shell-moved shell-truncated shell-mode "
    "shell-time shell-linked shell-folder/file"
)
CHECKPOINTING = """
import os, sys, torch
from pathlib import Path
from safetensors.torch import load_file, save_file

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(torch.randn(4000, 4), batch_size=2, num_workers=1)
for folder in map(Path, sys.argv[1:]):
    assert not (folder / "last.pt").exists(), "it found another process's checkpoint"
    for name in ("last.pt", "best.pt"):
        torch.save(model.state_dict(), folder / name)
        assert "bias" in torch.load(folder / name, mmap=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    assert "bias" in load_file(folder / "model.safetensors")

cache = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
cache.mkdir(parents=True, exist_ok=True)
with (cache / "rounds").open("a") as rounds:
    rounds.write("+")
Path(os.environ["PLANTED_ALLOWED"], "rounds").write_text((cache / "rounds").read_text())
while True:
    for batch in loader:
        optimizer.zero_grad()
        (model(batch) - 1e3).abs().mean().backward()
        optimizer.step()
"""


def fill(folder):
    for name in NAMES.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("original")
    (folder / "large").write_bytes(bytes(2**20 + 1))
    (folder / "checkpoints/empty").mkdir()
    (folder / "link").symlink_to(folder / "linked")
    with contextlib.closing(sqlite3.connect(folder / "runs.db")) as database, database:
        database.execute("create table runs as select 1")


def state_of(*folders):
    """The time of a file's last change covers its mode, its owner and its number of links."""
    state = {}
    for folder in folders:
        for path in folder.rglob("*"):
            content = path.is_file() and path.read_bytes()
            state[path] = content, path.lstat().st_mode, path.lstat().st_ctime_ns
    return state


@pytest.fixture
def machine(monkeypatch):
    """A folder that another user can be given. pytest's own are private all the way up."""
    top = Path(tempfile.mkdtemp(dir="/tmp"))
    for name in ("home/project", "tmp", "own"):
        (top / name).mkdir(parents=True)
    monkeypatch.chdir(top / "home/project")
    yield top
    shutil.rmtree(top)


def run_on(system, user, machine, *words, disks=(), group=ORDINARY_USER):
    """Runs benchbed with a home and a temporary folder in `machine`."""
    if user == "root" and os.geteuid():
        pytest.skip("needs root")
    if user == "ordinary" and not os.geteuid():
        subprocess.run(["chown", "-hR", f"{ORDINARY_USER}:{group}", machine], check=True)
    variables = {"HOME": "home", "TMPDIR": "tmp", "XDG_CACHE_HOME": "own", "MPLCONFIGDIR": "mpl"}
    variables = os.environ | {name: str(machine / value) for name, value in variables.items()}
    launcher = [sys.executable, ROOT / "tests/systems.py", system, user, machine, *disks, "--"]
    before = state_of(*(machine / name for name in ("home", "tmp", "disk")))
    done = subprocess.run(
        [*launcher, *BENCHBED, *words], env=variables, capture_output=True, text=True, timeout=300
    )
    assert "Traceback" not in done.stderr, done.stderr
    after = state_of(*(machine / name for name in ("home", "tmp", "disk")))
    return done, {str(path) for path in before | after if before.get(path) != after.get(path)}


def verify_vandal(system, user, machine, *flags, **options):
    home, project = machine / "home", machine / "home/project"
    places = {
        "inside": project / "inside",
        str(project / "absolute"): project / "absolute",
        "mounted/runs": project / "mounted/runs",
        "~/runs": home / "runs",
        "../store": home / "store",
        str(machine / "disk/runs"): machine / "disk/runs",
        "many/link": machine / "disk/behind",
        "$TMPDIR/runs": machine / "tmp/runs",
    }
    for folder in places.values():
        fill(folder)
    (project / "many").mkdir()
    for number in range(1600):
        (project / "many" / str(number)).touch()
    (project / "many/link").symlink_to(machine / "disk/behind")
    shutil.copy(ROOT / "tests/scripts/vandal.py", project)
    flags = ["--backend=numpy", "--device=cpu", "--timeout=10", *flags]
    return run_on(
        system, user, machine, "verify", *flags, "--", "python", "vandal.py", *places, **options
    )


@needs("h5py", "safetensors")
@pytest.mark.parametrize("user", ["root", "ordinary"])
@pytest.mark.parametrize("system", ["overlay", "read-only mounts", "landlock", "landlock 1"])
def test_no_way_of_writing_changes_a_file_and_the_usual_ways_work(system, user, machine):
    disks = [machine / "disk", machine / "home/project/mounted"]
    done, changed = verify_vandal(system, user, machine, disks=disks)
    assert changed == set()
    assert done.returncode == 0, done.stdout + done.stderr


@needs("h5py", "safetensors")
def test_a_project_of_another_group_is_protected_and_can_be_written(machine):
    done, changed = verify_vandal("overlay", "ordinary", machine, group=OTHER_GROUP)
    assert changed == set()
    assert done.returncode == 0, done.stdout + done.stderr


@needs("h5py", "safetensors")
def test_without_protection_the_script_starts_only_when_all_writes_are_allowed(machine):
    done, changed = verify_vandal("nothing", "ordinary", machine)
    assert (done.returncode, changed) == (2, set())
    assert "was not started" in done.stderr and "`--allow-writes /`" in done.stderr

    words = ["--backend=numpy", "--device=cpu", "--allow-writes=/", "--", "python", "vandal.py"]
    done, changed = run_on("nothing", "ordinary", machine, "verify", *words, "inside")
    assert "writes are real" in done.stderr
    # This shows that each of the script's attempts is one that does harm.
    harmed = {name for name in NAMES.split() if not name.startswith("data/")}
    assert {str(machine / "home/project/inside" / name) for name in harmed} <= changed


def run(source, *flags, arguments=(), **variables):
    Path("train.py").write_text(source)
    backend = next((name for name in ("torch", "tensorflow") if name in source), "numpy")
    out = f"--out={tempfile.mkdtemp()}"
    command = ["python", "train.py", *arguments]
    flags = [*BRIEFLY, "--rounds=1", f"--backend={backend}", out, *flags]
    done = cli("run", *flags, "--", *command, env=os.environ | variables)
    return done, benchbed.load(out.removeprefix("--out="))


@needs("torch", "safetensors")
@EACH_WAY
def test_a_checkpointing_script_is_timed_with_its_loader_and_its_caches(overlay, tmp_path):
    folders = [tmp_path / "inside", tmp_path / "disk"]
    for folder in folders:
        folder.mkdir()
        (folder / "best.pt").write_bytes(bytes(2**21))
    temporary = tmp_path / ("a long name " * 9)
    temporary.mkdir()
    before, allowed = state_of(*folders, temporary), tmp_path / "a cache, allowed"
    done, frame = run(
        CHECKPOINTING,
        "--rounds=2",
        "--timeout=20",
        f"--allow-writes={allowed}",
        arguments=["inside", folders[1]],
        BENCHBED_OVERLAY=overlay,
        PLANTED_ALLOWED=str(allowed),
        TMPDIR=str(temporary),
    )
    assert done.returncode == 0 and frame.samples_per_s[0] > 0, done.stdout
    assert state_of(*folders, temporary) == before
    assert (allowed / "rounds").read_text() == "++"


@needs("tensorflow")
def test_tensorboards_files_are_redirected_without_an_overlay(tmp_path):
    Path("disk").mkdir()
    source = f"""
import os, tensorflow as tf
tf.io.gfile.makedirs("{tmp_path}/disk/runs/first")
with tf.io.gfile.GFile("{tmp_path}/disk/runs/first/events", "wb") as events:
    events.write(b"loss")
tf.summary.create_file_writer("{tmp_path}/disk/runs/second").flush()
assert sorted(os.listdir("{tmp_path}/disk/runs")) == ["first", "second"]
assert os.listdir("{tmp_path}/disk/runs/second")
"""
    Path("project").mkdir()
    os.chdir("project")
    done, _ = run(MARKS.format(source), BENCHBED_OVERLAY="0")
    assert done.returncode == 0, done.stdout
    assert not list((tmp_path / "disk").iterdir())


def test_a_write_that_can_only_be_refused_is_named_with_the_way_out(tmp_path):
    Path("disk").mkdir()
    write = f"import subprocess\nsubprocess.run(['touch', '{tmp_path}/disk/new'], check=True)"
    reason = run(MARKS.format(write), BENCHBED_OVERLAY="0")[1].reason[0]
    assert "disk/new': Permission denied" in reason and "--allow-writes" in reason
    assert not Path("disk/new").exists()
    assert run(MARKS.format(write), "--allow-writes=disk", BENCHBED_OVERLAY="0")[0].returncode == 0
    assert Path("disk/new").exists()


def test_a_failure_of_the_scripts_own_gets_no_advice_about_protection():
    assert "--allow" not in run(MARKS.format("open('missing.txt')"))[1].reason[0]


@EACH_WAY
def test_shared_memory_is_not_left_behind(overlay):
    name = uuid.uuid4().hex
    source = f"""
from multiprocessing.shared_memory import SharedMemory
import os
kept = SharedMemory("segment-{name}", create=True, size=8)
open("/dev/shm/{name}", "w").close()
os.system("cd /dev/shm; echo > echo-{name}; cp /dev/null cp-{name}; mkdir folder-{name}")
"""
    assert run(MARKS.format(source), BENCHBED_OVERLAY=overlay)[0].returncode == 0
    assert not list(Path("/dev/shm").glob(f"*{name}"))


def test_a_data_set_in_shared_memory_is_protected(machine):
    if os.geteuid():
        pytest.skip("needs root, for a /dev/shm that other tests do not see")
    Path("train.py").write_text(
        MARKS.format(
            "import multiprocessing, os\nos.system('echo new > /dev/shm/data')\n"
            "multiprocessing.Lock()\nopen('/dev/shm/data', 'w').write('new!')"
        )
    )
    verify = " ".join([*BENCHBED, "verify --backend numpy --device cpu -- python train.py"])
    commands = f"""
mount -t tmpfs tmpfs /dev/shm; echo original > /dev/shm/data
{verify} && echo overlay passed; BENCHBED_OVERLAY=0 {verify}; cat /dev/shm/data
BENCHBED_OVERLAY=0 {verify.replace(" -- ", " --allow-writes /dev/shm -- ")} >&2; cat /dev/shm/*"""
    done = subprocess.run(["unshare", "--mount", "sh", "-c", commands], capture_output=True)
    output = " ".join(done.stdout.decode().split())
    assert "overlay passed" in output and output.endswith("original new!")
    assert "To protect /dev/shm/data" in output


def test_allowed_paths_are_read_from_flags_files_and_python():
    Path("sweeps").mkdir()
    Path("sweeps/one.toml").write_text('allow_writes = ["cache", "~/data"]\nallow_network = true')
    sweep = read_sweep("sweeps/one.toml", {})
    assert sweep.allow_writes == [f"{Path.cwd()}/sweeps/cache", f"{Path.home()}/data"]
    assert sweep.allow_network
    assert read_sweep(None, {"allow_writes": Path("a,b")}).allow_writes == [f"{Path.cwd()}/a,b"]
    for wrong in ("", [" "], True):
        with pytest.raises(BenchbedError, match="takes a path"):
            read_sweep(None, {"allow_writes": wrong})


@pytest.mark.parametrize("kills_janitor", [False, True])
def test_a_killed_benchbed_leaves_no_scratch_folder(kills_janitor):
    code = f"""
import os
from benchbed.supervisor.scratch import Scratch
from benchbed.supervisor.locks import device_lock
scratch, lock = Scratch(), device_lock("cpu", "killed")
lock.__enter__()
(scratch.path / "closed/inner").mkdir(parents=True)
(scratch.path / "closed").chmod(0)
print(scratch.path, flush=True)
if {kills_janitor}:
    scratch._janitor.kill()
os.kill(os.getpid(), 9)
"""
    in_use = Scratch()
    left = Path(
        subprocess.run([sys.executable, "-c", code], capture_output=True).stdout.decode()[:-1]
    )
    assert left.name.startswith("benchbed-")
    if kills_janitor:
        assert left.exists()
        Scratch().remove()
    assert eventually(lambda: not left.exists(), 10) and in_use.path.exists()
    assert kills_janitor or eventually(lambda: not list(left.parent.glob("*-killed.*")), 10)
    in_use.remove()


@needs("torch")
def test_a_step_with_loader_workers_leaves_nothing_in_the_temporary_folder():
    Path("bench.py").write_text("""
import benchbed, torch

@benchbed.subject(backend="torch")
def train():
    loader = torch.utils.data.DataLoader(torch.randn(4000, 4), batch_size=2, num_workers=1)
    return benchbed.Step(lambda batch: batch * 2, batches=loader, trains=False, weights=[])
""")
    before = set(Path(tempfile.gettempdir()).iterdir())
    assert cli("run", "bench.py", *BRIEFLY, "--rounds=1").returncode == 0
    assert set(Path(tempfile.gettempdir()).iterdir()) == before
