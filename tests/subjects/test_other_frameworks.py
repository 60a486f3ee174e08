"""Unedited scripts in TensorFlow, Keras and JAX."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import cli, needs
from test_script_steps import BRIEFLY, SCRIPTS, take_steps
from test_training import assert_verdicts

import benchbed
from benchbed.analysis.recompiles import recompile_sentences
from benchbed.supervisor.host import Host
from benchbed.sweep.options import read_sweep
from benchbed.sweep.plan import plan

FILES = {"jax": "jax_loops.py", "tensorflow": "tape_loops.py"}
PASS = 7  # steps, for 40 samples


def loop(backend, name, steps=PASS, file=None):
    return take_steps(["python", SCRIPTS / (file or FILES[backend]), name], steps, backend)


@pytest.fixture(autouse=True)
def with_keras(keras_preloaded):
    pass


@needs("jax", "flax", "tensorflow")
@pytest.mark.parametrize(
    ("backend", "name", "samples", "described"),
    [
        ("jax", "eager", 40, "(25 trainable"),
        ("jax", "donated", 40, "A step is 1 batch of 6 samples"),
        ("jax", "compiled_gradient", 40, "(25 trainable"),
        ("jax", "accumulated", 7 * 40, "7 batches"),
        ("jax", "with_optax_and_evaluation", 40, "(25 trainable and 0 frozen parameters) with Opt"),
        ("jax", "with_flax", 40, "(35 trainable"),
        ("jax", "gathered", 7 * 5, "1 batch of 5 samples"),
        ("jax", "like_a_weight", 7 * 6, "1 batch of 6 samples"),
        ("jax", "mapped", 40, "(25 trainable"),
        ("tensorflow", "eager", 40, "Sequential (31 trainable and 0 frozen parameters) with Adam"),
        ("tensorflow", "compiled", 40, "A step is 1 batch of 6 samples"),
        ("tensorflow", "with_xla", 40, "(31 trainable"),
        ("tensorflow", "by_hand", 40, "(4 trainable"),
        ("tensorflow", "gan", 40, "2 × Sequential (80 trainable"),
    ],
)
def test_a_loop_is_counted_exactly_and_its_weights_are_checked(backend, name, samples, described):
    opening, block, closing = loop(backend, name)
    assert (block.samples, closing.uncounted) == (samples, None)
    assert described in opening.description
    assert not opening.weights_unseen
    assert closing.unmoved == [] or name in ("gan", "with_flax")
    assert block.loss not in (0, 1, 7) or name in ("accumulated", "like_a_weight")


@needs("jax", "tensorflow")
@pytest.mark.parametrize(
    ("backend", "name"), [("jax", "scanned"), ("tensorflow", "epoch_in_a_graph")]
)
def test_a_compiled_epoch_is_timed_and_gets_no_guess_at_its_samples(backend, name):
    assert "takes several gradients" in loop(backend, name)[2].uncounted.reason


@needs("jax", "tensorflow")
@pytest.mark.parametrize(("backend", "name"), [("jax", "donated"), ("tensorflow", "compiled")])
def test_weights_that_stand_still_or_diverge_are_refused(backend, name):
    script = benchbed.script(["python", SCRIPTS / FILES[backend], name, "{rate}"])
    frame = benchbed.run(script, backend=backend, rate=[0, 1e30], **BRIEFLY)
    assert list(frame.status) == ["wrong-result", "diverged"], list(frame.reason)


@needs("jax", "tensorflow")
@pytest.mark.parametrize(
    ("backend", "names"),
    [("jax", ["donated", "compiled_gradient"]), ("tensorflow", ["compiled", "eager"])],
)
def test_the_same_training_is_recognised_however_it_is_compiled(backend, names):
    path = SCRIPTS / FILES[backend]
    Path("train.py").write_text(
        f"import runpy, sys\nsys.argv[1:] = sys.argv[1].split()\nrunpy.run_path({str(path)!r})"
    )
    expected = {
        names[1]: ("same", "loss curves"),
        f"{names[0]} 0.012": ("different", "Every update is 1."),
    }
    script = benchbed.script("python train.py {variant}")
    assert_verdicts(script, expected, base=names[0], backend=backend)


@needs("jax", "tensorflow")
@pytest.mark.parametrize(
    ("backend", "name", "words"),
    [
        ("jax", "new_closure", "is a new function or closure each time"),
        ("jax", "static_number", "each new value of the Python number `scale`"),
        ("jax", "new_shape", "`update` at jax_loops.py"),
        ("tensorflow", "new_closure", "is a new function or closure each time"),
        ("tensorflow", "python_number", "each new value of the Python number `rate`"),
        ("tensorflow", "new_shape", "each new shape of `inputs`"),
    ],
)
def test_a_recompile_is_named_with_its_cause(backend, name, words):
    opening, block, _ = loop(backend, name, steps=3)
    assert words in recompile_sentences(block.recompiles)
    assert block.recompile_s > 0 and not opening.weights_unseen


TORCH_RECOMPILES = """
import itertools, sys, torch
torch._dynamo.config.recompile_limit = 100
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)

@torch.compile(backend="eager", dynamic=False)
def scaled(inputs, factor):
    return inputs * factor

for step in itertools.count(2):
    rows, factor = (step, 2) if sys.argv[1] == "shape" else (2, step)
    optimizer.zero_grad()
    model(scaled(torch.ones(rows, 4), factor)).sum().backward()
    optimizer.step()
"""


@needs("torch")
@pytest.mark.internals
@pytest.mark.parametrize(("cause", "argument"), [("shape", "inputs"), ("number", "factor")])
def test_torch_gives_the_cause_of_a_recompile_too(cause, argument):
    Path("train.py").write_text(TORCH_RECOMPILES)
    (found,) = set(take_steps(["python", "train.py", cause], 2)[1].recompiles)
    assert (found.function, found.cause, found.argument) == ("scaled", cause, argument)


@needs("keras", "jax", "tensorflow")
@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
@pytest.mark.parametrize("name", ["single_batches", "folds", "own_step", "slow_dataset"])
def test_keras_is_counted_in_each_of_its_loops(backend, name):
    _, block, closing = loop(backend, name, file="keras_loops.py")
    assert (block.samples, closing.uncounted, closing.stopped_updating) == (40, None, False)
    assert ((block.input_wait_s or 0) > 0.03) == (name == "slow_dataset")


@needs("keras", "jax", "tensorflow")
@pytest.mark.parametrize(
    ("backend", "file", "name"),
    [("jax", "keras_loops.py", "slow_generator"), ("tensorflow", "tape_loops.py", "slow_data")],
)
def test_the_wait_for_batches_is_measured(backend, file, name):
    block = loop(backend, name, 2 * PASS, file)[1]
    assert 0.05 < block.input_wait_s < block.seconds


@needs("keras", "jax")
def test_validation_and_callbacks_are_phases_of_their_own():
    command = ["--", "python", SCRIPTS / "keras_loops.py", "validated"]
    flags = ["--backend=jax", "--device=cpu", "--seconds=0.3"]
    found = json.loads(cli("profile", *flags, "--format=json", *command).stdout)
    assert {"validation", "callbacks"} <= {one["phase"] for one in found["phases"]}
    lines = {(one["source"], one["phase"]) for one in found["lines"]}
    assert ("time.sleep(0.003)", "callbacks") in lines
    block = loop("jax", "validated", 2 * PASS, "keras_loops.py")[1]
    assert 0 < block.evaluation_s < block.seconds


# What docs/method.md lists. The rest must be as it is under plain Python.
OWN_VARIABLES = (
    *(
        "BENCHBED_",
        "PYTEST_",
        "PYTHON",
        "WANDB_",
        "COMET_",
        "NEPTUNE_",
        "CLEARML_",
        "MLFLOW_",
        "HF_",
    ),
    *("CUDA_", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR", "TF_CPP_MIN_LOG_LEVEL"),
    *("TF_FORCE_GPU_ALLOW_GROWTH", "XLA_PYTHON_CLIENT_PREALLOCATE", "CUPY_CACHE_DIR", "TPU_"),
)


@needs("torch", "jax", "tensorflow")
@pytest.mark.parametrize("library", ["torch", "jax", "tensorflow"])
def test_the_timed_steps_have_the_settings_of_plain_python(library, tmp_path_factory):
    file = tmp_path_factory.mktemp("settings") / "found.json"
    command = [SCRIPTS / "settings.py", library, file]
    subprocess.run([sys.executable, *command], check=True, capture_output=True, env=os.environ)
    plain = json.loads(file.read_text())
    options = {"device": "cpu", "allow_writes": file.parent}
    with Host(read_sweep(benchbed.script(["python", *command]), options)) as host:
        (case,) = plan(host)
        with host.start(case) as worker:
            worker.open()
            worker.run(15)
    measured = json.loads(file.read_text())
    changed = plain.pop("variables").items() ^ measured.pop("variables").items()
    assert [name for name, _ in changed if not name.startswith(OWN_VARIABLES)] == []
    assert case.backend == library
    assert measured == plain


@pytest.mark.parametrize(
    ("before", "outcome"),
    [("", "give a --start-timeout"), ("import benchbed", "waits up to 600 s")],
)
def test_hard_work_without_a_step_is_reported_soon(before, outcome):
    Path("sitecustomize.py").write_text(
        "from benchbed.subjects.script import patience\npatience.PATIENCE_S = 0.3"
    )
    Path("train.py").write_text(
        f"{before}\nimport time\nwhile time.process_time() < 1.5:\n    sum(range(1000))"
    )
    Path("sweep.toml").write_text(
        f'command = "python train.py"\n[backends.numpy]\nenv.PYTHONPATH = "{Path.cwd()}"\n'
        'env.BENCHBED_TEST_MARK = "own servers"'
    )
    done = cli("run", "sweep.toml", device="cpu", rounds=1)
    text = " ".join((done.stdout + done.stderr).split())
    assert "no training step in 0.3 s, and is at train.py:" in text and outcome in text
    assert "It has imported none of torch, tensorflow, jax" in text


@needs("jax")
def test_a_loop_that_drops_its_updated_weights_is_told_so():
    script = benchbed.script(["python", SCRIPTS / "jax_loops.py", "forgetful"], backend="jax")
    (row,) = benchbed.verify(script, device="cpu").itertuples()
    assert row.status != "ok" and "always of the same weights" in row.reason
