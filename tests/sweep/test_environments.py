"""Other interpreters, and a real Dask cluster on loopback."""

import os
import signal
import subprocess
import sys
import threading
import time
import venv
from pathlib import Path

import psutil
import pytest
from helpers import BENCHBED, cli, eventually, flags, needs
from msgspec.structs import replace

import benchbed
from benchbed.sweep import shipping


def make_environment(path, sees_our_packages=True):
    venv.create(path, symlinks=True)
    site = next(Path(path).glob("lib/*/site-packages"))
    if sees_our_packages:
        root = Path(benchbed.__file__).parents[1]
        (site / "ours.pth").write_text("\n".join([str(root), *filter(None, sys.path)]))
    return site


@needs("torch", "tensorflow")
def test_two_frameworks_run_from_two_environments(tiny, reused_servers):
    for name, other in (("torch", "tensorflow"), ("tensorflow", "torch")):
        (make_environment(name + "-env") / f"{other}.py").write_text("raise ImportError('absent')")
    Path("sweep.toml").write_text(
        """
        [backends.torch]
        python = "torch-env/bin/python"
        [backends.tensorflow]
        python = "tensorflow-env/bin/python"
        [backends.misplaced]
        adapter = "torch"
        python = "tensorflow-env/bin/python"
        [backends.labelled]
        adapter = "planted:Honest"
        python = "torch-env/bin/python"
        env = { PLANTED_BACKEND = "torch" }
        """
    )
    frame = benchbed.run("sweep.toml", **tiny | {"backend": None}).set_index("backend")
    assert list(frame.status) == ["ok", "ok", "unavailable", "ok"]
    assert "torch" in frame.versions["labelled"]


def test_an_interpreter_without_a_matching_benchbed_gets_a_clear_message(tiny, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    make_environment("bare", sees_our_packages=False)
    (make_environment("newer") / "newer.pth").write_text("")
    custom = next(Path("newer").glob("lib/*/site-packages")) / "zz.pth"
    custom.write_text("import benchbed.spec.protocol as p; p.PROTOCOL = 99")
    tables = {
        n: {"adapter": "numpy", "python": f"{n}/bin/python"} for n in ("bare", "newer", "absent")
    }
    frame = benchbed.run(**tiny | {"backend": None}, backends=tables)
    assert set(frame.status) == {"unavailable"}
    assert "Install this release of benchbed" in frame.reason[0]
    assert "speaks worker protocol 99" in frame.reason[1]
    assert "cannot start" in frame.reason[2]


@pytest.fixture
def cluster(tmp_path):
    from distributed import Client, LocalCluster

    workers = []
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as scheduler,
        Client(scheduler, set_as_default=False) as client,
    ):

        def add_worker(name, **variables):
            """In a folder of its own, where the driver's relative paths mean nothing."""
            (tmp_path / name).mkdir()
            command = [
                sys.executable,
                "-m",
                "distributed.cli.dask_worker",
                scheduler.scheduler_address,
            ]
            command += ["--host=127.0.0.1", "--nthreads=1", "--no-nanny", "--no-dashboard"]
            command += ["--dashboard-address=127.0.0.1:0"]
            env = os.environ | variables
            workers.append(subprocess.Popen(command, cwd=tmp_path / name, env=env))
            client.wait_for_workers(len(workers), timeout=60)
            return workers[-1]

        yield client, add_worker
        for worker in workers:
            worker.kill()
            worker.wait()


@needs("distributed")
def test_a_sweep_that_loses_a_node_matches_a_local_one(cluster, tiny, capsys):
    client, add_worker = cluster
    victim, _ = add_worker("a"), add_worker("b")
    options = tiny | {"data": "tiny.npz", "backend": "numpy,planted:Frozen", "hidden": "8x8"}
    options |= {"seed": range(4), "mode": "tuned,compiled", "seconds": 0.4, "stats": False}

    def kill_half_way():
        eventually(lambda: len(list(Path("spread/cases").glob("*.json"))) >= 4)
        while not all(client.processing().values()):
            time.sleep(0.01)
        victim.kill()

    killer = threading.Thread(target=kill_half_way, daemon=True)
    killer.start()
    spread = benchbed.run(**options, client=client, out="spread")
    assert victim.poll() is not None
    local = benchbed.run(**options | {"seconds": 0.01})
    assert spread[["id", "status"]].equals(local[["id", "status"]])
    assert set(spread.status) == {"ok", "unsupported", "wrong-result"}
    assert set(spread.query("status == 'ok'").rounds) == {1}
    assert spread.machine.notna().all()


@needs("distributed")
def test_a_case_goes_only_where_its_backend_and_device_exist(cluster, tiny, tmp_path):
    client, add_worker = cluster
    add_worker("a"), add_worker("b")
    (tmp_path / "b/only_here.py").write_text("from planted import Honest")
    options = tiny | {"backend": "only_here:Honest", "device": "cpu,gpu:7", "seed": "0,1,2"}
    assert cli("run", scheduler=client.scheduler.address, out="run", **options).returncode == 1
    assert list(benchbed.load("run").status) == ["ok"] * 3 + ["unavailable"] * 3


def lose_patience_sooner(monkeypatch):
    from benchbed.sweep import cluster_nodes

    monkeypatch.setattr(cluster_nodes, "_LEAST_SILENCE_S", 4)


@needs("distributed")
def test_a_frozen_node_is_left_behind(cluster, tiny, monkeypatch, tmp_path):
    client, add_worker = cluster
    # With device locks of its own, as on another machine: it may freeze while it holds one.
    frozen, _ = add_worker("a", TMPDIR=str(tmp_path / "a")), add_worker("b")
    lose_patience_sooner(monkeypatch)

    def freeze():
        eventually(lambda: Path("run/run.json").exists() and all(client.processing().values()))
        frozen.send_signal(signal.SIGSTOP)

    threading.Thread(target=freeze, daemon=True).start()
    options = tiny | {"seconds": 0.3, "seed": range(8), "timeout": 4, "stats": False}
    assert set(benchbed.run(**options, client=client, out="run").status) == {"ok"}


@needs("distributed")
def test_a_node_that_forgets_the_sweep_joins_again_and_an_exception_is_told(cluster, tiny, capsys):
    client, add_worker = cluster
    add_worker("a")

    def plant(fault):
        from benchbed.sweep import node

        real = vars(node).setdefault("real_schedule", node.Schedule)

        class Forgetful(dict):
            """As after a restart on the same address, the first sweep that joined is unknown."""

            def get(self, key):
                self.lost = getattr(self, "lost", key)
                return None if key == self.lost else super().get(key)

        node._hosts = Forgetful() if fault == "restart" else node._hosts
        node.Schedule = real if fault == "restart" else lambda *_: 1 / 0

    client.run(plant, "restart")
    assert list(benchbed.run(**tiny, client=client).status) == ["ok"]
    assert capsys.readouterr().err.count("A Dask worker was lost") == 1
    client.run(plant, "exception")
    assert "raised ZeroDivisionError" in benchbed.run(**tiny, client=client).reason[0]


@needs("distributed")
def test_a_killed_driver_leaves_no_worker_on_a_node(cluster, tiny, tmp_path):
    client, add_worker = cluster
    node = psutil.Process(add_worker("a").pid)
    options = tiny | {"backend": "planted:HangsNatively", "scheduler": client.scheduler.address}
    driver = subprocess.Popen([*BENCHBED, "run", *flags(options)])
    assert eventually((tmp_path / "a/hanging").exists)
    driver.kill()
    driver.wait()
    assert eventually(lambda: not node.children(recursive=True), 30)


@needs("distributed")
def test_a_script_runs_on_a_node_in_the_shared_folder_or_in_a_copy(cluster, tmp_path, monkeypatch):
    client, add_worker = cluster
    add_worker("node")
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("large").write_bytes(bytes(2**21))
    Path("samples").write_text("3")
    Path("train.py").write_text("""
import os, benchbed
samples = int(open("samples").read()) + os.path.exists("large")
open("samples", "w").close()
while True:
    benchbed.mark(1.0, samples=samples)
""")

    def samples_a_step():
        options = {"client": client, "device": "cpu", "rounds": 1, "seconds": 0.01, "stats": False}
        (row,) = benchbed.run(benchbed.script("python train.py"), **options).itertuples()
        return round(row.samples_per_s * row.step_s)

    assert samples_a_step() == 4
    pack = shipping.pack
    elsewhere = {"top": "/absent", "working_folder": "/absent"}
    monkeypatch.setattr(shipping, "pack", lambda host: replace(pack(host), **elsewhere))
    assert samples_a_step() == 3


@needs("distributed")
def test_a_subject_travels_with_its_imports_and_the_nannys_settings_stay_out(cluster, monkeypatch):
    client, add_worker = cluster
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    add_worker("a")
    Path("beside.py").write_text("import os\nassert 'MALLOC_TRIM_THRESHOLD_' not in os.environ")
    Path("bench.py").write_text("import beside\nfrom planted_subjects import honest")
    frame = benchbed.run("bench.py", client=client, seconds=0.02, rounds=2, stats=False)
    assert list(frame.status) == ["ok", "ok"]
    assert frame.speedup_low.notna().all()
