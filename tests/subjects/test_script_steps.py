"""The steps, samples and tokens of unedited scripts, with the real libraries."""

from pathlib import Path

import pytest
from helpers import ROOT, cli, needs

import benchbed
from benchbed.store.folder import RunFolder
from benchbed.supervisor.host import Host
from benchbed.sweep.options import read_sweep
from benchbed.sweep.plan import plan

SCRIPTS = ROOT / "tests/scripts"
BRIEFLY = {"device": "cpu", "threads": 1, "rounds": 1, "seconds": 0.02, "stats": False}


def take_steps(command, steps, backend="torch", **axes):
    """The opening, one block of exactly so many steps, and the closing."""
    sweep = read_sweep(benchbed.script(command, **axes), BRIEFLY | {"backend": backend})
    with Host(sweep) as host, host.start(plan(host)[0]) as worker:
        return worker.open(), worker.run(steps), worker.close()


def loop(name, is_told=False):
    command = ["python", SCRIPTS / "loops.py", name, "{batch_size}" if is_told else "6"]
    return take_steps(command, 12, **{"batch_size": 6} if is_told else {})


@needs("torch")
@pytest.mark.parametrize(
    ("name", "samples", "tokens", "described"),
    [
        ("accumulation", 12 * 18, None, "3 batches of 6 samples"),
        ("short_last_batch_and_evaluation", 3 * 20, None, "1 batch of 6 samples"),
        ("gan", 12 * 6, None, "2 × Adam"),
        ("gan_with_loader", 12 * 6, None, "1 batch of 6 samples"),
        ("gan_with_slow_generator", 12 * 18, None, "3 batches of 6 samples"),
        ("siamese_with_loader", 12 * 6, None, "1 batch of 6 samples"),
        ("time_major_by_hand", 12 * 6, 12 * 30, "1 batch of 6 × 5 tokens."),
        ("padded", 12 * 6, 12 * 18, "less padding, taking the first axis"),
        ("lbfgs", 12 * 6, None, "LBFGS"),
        ("checkpointed", 12 * 6, None, "1 batch of 6 samples"),
        ("teacher_and_forward", 12 * 6, None, "49 trainable and 0 frozen"),
        ("skipping_scaler", 12 * 6, None, "in bfloat16 with float32 weights"),
        ("bare_tensors", 12 * 6, None, "4 trainable"),
        ("compiled", 12 * 6, None, "trains Model"),
        ("compiled_in_place", 12 * 6, None, "trains Model"),
        ("saves_whole_model", 12 * 6, None, "trains LSTM"),
    ],
)
@pytest.mark.internals
def test_a_torch_loop_is_counted_exactly(name, samples, tokens, described):
    opening, block, closing = loop(name)
    assert (block.samples, block.tokens, closing.uncounted) == (samples, tokens, None)
    assert described in opening.description
    assert opening.observed_axes["batch_size"] == 6
    assert "gan" not in name or closing.unmoved == []


@needs("torch")
def test_a_script_that_never_updates_is_stopped_soon():
    script = benchbed.script(["python", SCRIPTS / "loops.py", "never_updates", "6"])
    (reason,) = benchbed.run(script, backend="torch", **BRIEFLY).reason
    assert "4,096 backward passes, but never called an optimiser's step()" in reason


@needs("torch")
def test_a_script_that_ignores_its_batch_size_is_named_also_under_accumulation():
    command = ["python", SCRIPTS / "loops.py", "accumulation", "6", "{batch_size}"]
    frame = benchbed.run(benchbed.script(command), batch_size=[3, 6, 18], **BRIEFLY)
    assert ["other-batch-size" in found for found in frame.findings] == [True, False, False]


@needs("torch")
def test_the_steps_of_a_gan_have_the_numbers_that_its_loop_gives_them():
    command = ["python", SCRIPTS / "loops.py", "gan_with_short_last_batch", "6"]
    sweep = read_sweep(benchbed.script(command), BRIEFLY | {"backend": "torch"})
    with Host(sweep) as host, host.start(plan(host)[0]) as worker:
        worker.open()
        blocks = [worker.run(1) for _ in range(4)]
    assert {block.first_step % 4: block.samples for block in blocks} == {1: 6, 2: 6, 3: 6, 0: 2}


@needs("torch")
@pytest.mark.parametrize(("name", "samples"), [("accumulation", 18), ("gan", 6), ("padded", 6)])
def test_the_placeholder_confirms_a_count(name, samples):
    opening, block, closing = loop(name, is_told=True)
    assert (block.samples, closing.uncounted) == (12 * samples, None)
    assert "first axis" not in opening.description


@needs("torch")
@pytest.mark.parametrize(
    ("name", "reason"),
    [("siamese", "may share their samples"), ("part_of_each_batch", "once with shape (2, 4)")],
)
def test_an_uncertain_count_is_withheld(name, reason):
    script = benchbed.script(["python", SCRIPTS / "loops.py", name, "6"])
    (row,) = benchbed.run(script, backend="torch", **BRIEFLY).to_dict("records")
    assert row["status"] == "ok" and row["step_s"] > 0
    assert not row["samples_per_s"] or row["samples_per_s"] != row["samples_per_s"]
    assert reason in row["unmeasured"]["samples_per_s"]
    assert "benchbed.mark" in row["unmeasured"]["samples_per_s"]


@pytest.mark.parametrize(
    ("library", "tokens", "model"),
    [
        pytest.param("lightning", None, "Regressor (5 trainable", marks=needs("lightning")),
        pytest.param("accelerate", None, "Linear (5 trainable", marks=needs("accelerate")),
        pytest.param("trainer", 2 * 40 * 5, "GPT2LMHeadModel", marks=needs("transformers")),
    ],
)
def test_a_library_that_accumulates_is_counted_over_two_passes(library, tokens, model):
    opening, block, closing = take_steps(["python", SCRIPTS / "libraries.py", library], 8)
    assert (block.samples, block.tokens, block.pass_steps) == (2 * 40, tokens, 4)
    assert model in opening.description and "2 batches of 6" in opening.description
    assert closing.uncounted is None and block.input_wait_s > 0


@needs("keras")
@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=needs(name)) for name in ("tensorflow", "jax", "torch")]
)
def test_keras_fit_is_counted_without_its_validation(backend, keras_preloaded):
    command = ["python", SCRIPTS / "libraries.py", "keras"]
    opening, block, closing = take_steps(command, 14, backend)
    assert (block.samples, block.pass_steps, closing.uncounted) == (2 * 40, 7, None)
    assert f"Sequential (5 trainable and 0 frozen parameters) with SGD, in {backend}" in (
        opening.description
    )


@needs("jax")
def test_a_jax_loop_is_found_by_its_mark_and_its_framework_is_detected():
    Path("train.py").write_text("""
import benchbed, jax

step = jax.jit(lambda weights: (weights - 1e-3, weights.sum()), donate_argnums=0)
weights = jax.numpy.zeros(3)
while True:
    weights, loss = step(weights)
    benchbed.mark(loss, samples=7, tokens=70, weights={"w": weights})
""")
    (row,) = benchbed.run(benchbed.script("python train.py"), **BRIEFLY).itertuples()
    assert (row.backend, row.status, row.batch_size, row.findings) == ("jax", "ok", 7, [])
    assert row.samples_per_s * row.step_s == pytest.approx(7)
    assert row.tokens_per_s * row.step_s == pytest.approx(70)


@needs("torch")
def test_a_mark_overrides_the_hooks_and_a_script_gets_all_the_statistics():
    Path("train.py").write_text("""
import benchbed, torch

model, kept = torch.nn.Linear(4, 1), []
optimizer = torch.optim.SGD(model.parameters(), 0.01)
while True:
    for _ in range(2):
        loss = (model(torch.randn(6, 4)) - 1e3).abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    kept.append(torch.ones(2**18))
    benchbed.mark(loss, samples=100)
""")
    options = BRIEFLY | {"stats": True, "backend": "torch"}
    (row,) = benchbed.run(benchbed.script("python train.py"), **options).itertuples()
    assert row.samples_per_s * row.step_s == pytest.approx(100)
    assert "Linear (5 trainable" in row.description and "weights-unseen" not in row.findings
    assert row.alloc_bytes_per_step == pytest.approx(2**20, rel=0.1)
    assert row.growth_bytes_per_step == pytest.approx(2**20, rel=0.3)
    assert row.flops_per_s * row.step_s == pytest.approx(2 * 2 * 48)


def test_a_mark_does_nothing_outside_benchbed():
    assert benchbed.mark(object(), samples="not even a number") is None


@needs("torch")
@pytest.mark.internals
def test_loading_and_evaluation_count_as_time_and_the_profile_names_them():
    Path("train.py").write_text("""
import time, torch

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 10
    def __getitem__(self, index):
        time.sleep(0.003)
        return torch.randn(4)

def evaluate():
    time.sleep(0.02)

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
while True:
    for inputs in torch.utils.data.DataLoader(Slow(), 2):
        optimizer.zero_grad()
        (model(inputs) - 1e3).abs().mean().backward()
        optimizer.step()
    evaluate()
""")
    _, block, _ = take_steps("python train.py", 10)
    assert block.input_wait_s >= 10 * 0.006
    assert block.seconds - block.input_wait_s >= 2 * 0.02

    script = benchbed.script("python train.py", backend="torch", device="cpu", threads=1)
    found = benchbed.profile(script, seconds=0.3).attrs
    seconds = {one["phase"]: one["s_per_step"] for one in found["phases"]}
    assert seconds["loading"] > 0.004 and seconds["everything else"] > 0.002
    slowest = {(one["function"], one["line"], one["phase"]) for one in found["lines"][:2]}
    assert slowest == {("__getitem__", 8, "loading"), ("evaluate", 12, "everything else")}


@needs("torch")
@pytest.mark.parametrize("expression", ["table @ table", "table[table > 0]", "array @ array"])
def test_the_time_of_an_operator_or_of_indexing_is_charged_to_its_own_line(expression):
    Path("train.py").write_text(f"""
import torch

def square(table):
    product = {expression}
    return product

model, table = torch.nn.Linear(4, 1), torch.randn(900, 900)
array, optimizer = table.numpy(), torch.optim.SGD(model.parameters(), 1e-4)
while True:
    square(table)
    model(table[0, :4]).backward()
    optimizer.step()
""")
    script = benchbed.script("python train.py", backend="torch", device="cpu", threads=1)
    slowest = benchbed.profile(script, seconds=0.1).attrs["lines"][0]
    assert (slowest["function"], slowest["line"]) == ("square", 5)


@needs("torch")
@pytest.mark.internals
def test_the_profile_of_a_step_splits_its_time_too():
    Path("bench.py").write_text("""
import time, torch, benchbed

class Pause(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        time.sleep(0.008)
        return inputs.clone()
    @staticmethod
    def backward(context, gradient):
        time.sleep(0.016)
        return gradient

@benchbed.subject(batch_size=2)
def train(batch_size):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    optimizer.register_step_pre_hook(lambda *_: time.sleep(0.004))
    def step():
        loss = Pause.apply(model(torch.ones(batch_size, 4))).sum()
        loss.backward()
        optimizer.step()
        return loss
    return benchbed.Step(step, model)
""")
    text = cli("profile", "bench.py", device="cpu", threads=1, seconds=0.3).stdout
    order = [text.index(word) for word in ("forward", "backward", "optimiser", "bench.py:11")]
    assert order == sorted(order) and order[-1] < text.index("aten::")
    shares = [float(line.split("%")[0]) for line in text.splitlines() if "%" in line]
    assert shares[1] > shares[0] > shares[2]


def test_a_repeated_first_round_keeps_the_time_of_the_cold_start(tmp_path_factory):
    Path("train.py").write_text("""
import sys, time, pathlib, benchbed
cache = pathlib.Path(sys.argv[1])
benchbed.mark(1.0, samples=3)
time.sleep(0 if cache.exists() else 0.5)
cache.touch()
for step in range(100):
    benchbed.mark(1.0, samples=3)
""")
    script = benchbed.script(["python", "train.py", tmp_path_factory.mktemp("cache") / "filled"])
    (row,) = benchbed.run(script, backend="numpy", device="cpu", rounds=1).itertuples()
    assert "ends-early" in row.findings and row.compile_s > 0.4


SHORT = """
import sys, time, torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), float(sys.argv[2]))
for step in range(int(sys.argv[1])):
    (model(torch.ones(3, 4)) - 1e3).abs().mean().backward()
    optimizer.step()
model.half()
time.sleep(float(sys.argv[3]))
"""


def run_short(count, rate=1e-4, ending_s=0, **options):
    Path("train.py").write_text(SHORT)
    script = benchbed.script(f"python train.py {{count}} {rate} {ending_s}", count=count)
    return benchbed.run(script, backend="torch", device="cpu", out="run", **{"rounds": 1} | options)


@needs("torch")
def test_a_short_script_is_timed_up_to_its_last_step():
    frame = run_short([4, 5, 10, 100], rounds=2)
    assert list(frame.status) == ["unsupported", "ok", "ok", "ok"]
    assert "ended after 4 steps" in frame.reason[0] and "more epochs" in frame.reason[0]
    assert list(frame.first_timed_step[1:]) == [5, 6, 14]
    assert list(frame.last_timed_step[1:]) == [5, 10, 100]
    assert list(frame.samples_per_s[1:] * frame.step_s[1:]) == pytest.approx([3, 3, 3])
    assert all("ends-early" in findings for findings in frame.findings[1:])
    assert [RunFolder("run").find_record(one).ends_after for one in frame.id[1:]] == [5, 10, 100]


@needs("torch")
def test_a_script_that_ends_while_it_is_timed_still_gets_its_statistics_and_findings():
    frame = run_short([5, 40])
    assert frame.unmeasured[0]["allocs"] == "the script ends too soon"
    assert frame.allocs_per_step[1] > 0 and frame.flops_per_s[1] > 0
    assert "stale-gradients" in frame.findings[1]


@needs("torch")
def test_what_a_script_does_after_its_last_step_is_not_timed():
    frame = run_short(20, ending_s=2, stats=False)
    assert frame.last_timed_step[0] == 20
    assert frame.train_s[0] < 2


@needs("torch")
def test_a_short_script_whose_weights_never_move_is_refused():
    assert run_short(20, rate=0).reason[0].startswith("no weight moved in 20 steps")


@needs("torch")
def test_verify_finds_the_bug_in_a_script_that_ends_with_its_first_epoch():
    Path("train.py").write_text(SHORT)
    script = benchbed.script("python train.py {count} 1e-4 0", count=[6, 10, 11, 40])
    frame = benchbed.verify(script, backend="torch", device="cpu")
    assert list(frame.status) == ["ok"] * 4, list(frame.reason)
    assert list(frame.findings) == [["stale-gradients"]] * 4


@needs("torch")
def test_faster_sees_the_optimiser_of_a_script_that_ends_in_its_first_steps():
    in_a_function = SHORT.replace("\n", "\n    ").replace("    import", "def main():\n    import")
    Path("train.py").write_text(f"{in_a_function}\nmain()")
    script = benchbed.script("python train.py 10 1e-4 0")
    tried = benchbed.faster(script, levers="fused", device="cpu", threads=1, seconds=0.02)
    assert set(tried.levers) == {"none", "fused"}


def test_a_profile_is_fitted_into_a_short_script():
    Path("train.py").write_text("import benchbed\nfor _ in range(40): benchbed.mark(1.0)")
    found = benchbed.profile(benchbed.script("python train.py"), backend="numpy").attrs
    assert 5 < found["sampled_steps"] < 28
