"""Secrets reach the script, and nothing that is stored or shown. All of them here are made up."""

import json
import os
import shlex
import string
import textwrap
from pathlib import Path
from urllib.parse import quote, quote_plus

import msgspec
import pytest
import typer
from helpers import cli, git, made_up, needs, store
from hypothesis import given
from hypothesis import strategies as st

import benchbed
from benchbed.cli.measure import resumable
from benchbed.regression.causes import Cause
from benchbed.regression.explain import Explanation
from benchbed.regression.outcome import Outcome
from benchbed.regression.verdicts import Judgement, Verdict
from benchbed.spec.record import Manifest
from benchbed.spec.sweep import Environment, Sweep
from benchbed.store import hiding, secrets
from benchbed.store.folder import RunFolder
from benchbed.store.secrets import STAND_IN, hide_text, hide_variable, hide_words, remember_words

TOKEN = "q7Zp2LmX9vRt4KwB8nYc3Hd6"
BRIEFLY = ["--backend=numpy", "--device=cpu", "--threads=1", "--seconds=0.02"]
TRAIN = """
import os, sys, time
import numpy as np
import benchbed

assert "hidden" not in str(sys.argv) + os.environ.get("LAB", "")
if "--fail" in sys.argv:
    words = [word.split("=")[-1] for word in sys.argv[1:]]
    words += [os.environ.get(name, "") for name in ("LAB", "MY_API_KEY")]
    print(*words, sep="\\n")
    raise RuntimeError("refused: " + " and ".join(reversed(words)))
weights = np.zeros(3)
while True:
    weights += 1
    time.sleep(0.0005)
    benchbed.mark(weights.sum(), samples=4, weights=weights)
"""
# Each has the place of the secret as X.
SECRET_FORMS = [
    "--token X",
    "--api-key=X",
    "--hf_token X",
    "--apiKey X",
    "--db-pass X",
    "--hf-auth X",
    "--client-secret X",
    "wandb.key=X",
    "+logger.wandb.api_key=X",
    "WANDB.API_KEY X",
    "--data postgres://me:X@db:5432/rows",
    "redis://:X@cache",
    "https://x-access-token:X@github.com/me/data",
    "--url=https://host/rows.csv?split=train&token=X&page=2",
    "--header 'Authorization: Bearer X'",
    "--header 'X-Api-Key: X'",
    "--user me:X",
    """--config '{"lr": 0.1, "hub": {"token": "X"}}'""",
    "--options lr=0.1,password=X,epochs=2",
    "--db 'host=db password=X user=me'",
    "--set token=X",
    "'python train.py --token X --lr 0.1'",
]
INNOCENT = """
    --max-tokens 512 --tokenizer gpt2 --pad-token eos --eos_token '<|endoftext|>' --token 50256
    --sort-key length --key input_ids --metric-key val_loss_epoch10 --tokens-per-batch 4096
    --model meta-llama/Meta-Llama-3.1-8B-Instruct TinyLlama/TinyLlama-1.1B-Chat-v1.0 --pass 2
    --arch EfficientNetV2B0 --net vit_base_patch16_224.augreg2_in21k --x Wav2Vec2ForPreTraining
    --y Qwen2VLForConditionalGeneration --z resnext101_32x8d --encoder MobileNetV3Small100
    --hidden 512x512x256x128x64 --note resnet50x4bs256lr3e4
    --revision 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b --run-id q7Zp2LmX9vRt4KwB8n
    --from 9f86d081884c7d659a2feaa0c55ad015 --load runs/2026-01-02_10-11-12/e3b0c44298fc1c14/last
    --token-file token.txt --api-key ~/keys/wandb --secret /run/secrets/hub --use-auth-token True
    --no-password rows --use_auth_token --lr 3e-4 --token {token} 'wandb.key=${oc.env:KEY}'
    --data http://localhost:8080/me@home?key=name s3://bucket/a@b docker://torch:2.1@sha256:abc
    --task sk-learn-compatible-estimator hf_transfer_enabled --prompt 'the token is basic stuff'
    --config '{"max_tokens": 5, "pad_token": "<pad>", "key": "image"}' --auth none
"""


@pytest.fixture(autouse=True)
def as_a_new_process():
    forget()
    yield
    forget()


def forget():
    for known in (secrets._given, secrets._on_axes, hiding._planned_values):
        known.clear()


def leaks(text, *values):
    """The pieces of the values that the text holds."""
    pieces = [value[at : at + 8] for value in values for at in range(len(value) - 7)]
    return [piece for piece in pieces if piece in text]


def everything_in(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return "".join(path.read_text("latin-1") for path in files)


@pytest.mark.parametrize("form", SECRET_FORMS)
@given(st.text(string.ascii_letters + string.digits + "_-", min_size=4).map("a1".__add__))
def test_a_secret_is_hidden_and_the_rest_of_the_command_is_kept(form, value):
    def command(secret):
        words = shlex.split(f"python train.py {form} --lr 0.1")
        return [word.replace("X-Api", "x-api").replace("X", secret) for word in words]

    assert hide_words(command(value)) == command(STAND_IN)
    assert hide_words(command(STAND_IN)) == command(STAND_IN)


def test_awkward_secrets_are_hidden_whole():
    for word, value in [
        ("postgres://me:X@db/rows", "p@ss:w0rd"),
        ("s3://me:X@bucket", "wJal/K7MD+bPx"),
        ("--password=X", "a b,c&d'e"),
        ("--password=X", "1"),
        ("https://X@github.com/me/data", TOKEN),
        ("https://host/a?X-Amz-Expires=60&X-Amz-Signature=X", "9f86d081884c7d659a2f"),
        ("https://host/a?sv=2022&sig=X", "abc%2Bdef%2Fghi%3D"),
        ("https://hooks.slack.com/services/X", f"T0/B0/{TOKEN}"),
    ]:
        before, _, after = word.rpartition("X")
        assert hide_words([before + value + after]) == [before + STAND_IN + after]


def test_a_well_known_shape_is_hidden_under_any_name_and_in_any_text():
    shapes = [prefix + TOKEN for prefix in ("hf_", "ghp_", "github_pat_", "sk-", "sk-proj-")]
    shapes += ["AKIA" + TOKEN[:16].upper(), f"eyJ{TOKEN}.eyJ{TOKEN}.{TOKEN}"]
    for value in shapes:
        assert hide_words([value, "--model", value]) == [STAND_IN, "--model", STAND_IN]
        assert hide_text(f"401 for {value}, sorry") == f"401 for {STAND_IN}, sorry"


def test_ordinary_settings_and_output_stay_readable(monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    monkeypatch.setenv("PWD", "/workspace")
    monkeypatch.setenv("BUILD", TOKEN)
    words = [*shlex.split(INNOCENT), "/workspace/postgres"]
    assert hide_words(words) == words
    for name, value in {
        "OMP_NUM_THREADS": "4",
        "TOKENIZERS_PARALLELISM": "false",
        "XLA_FLAGS": "--xla_gpu_autotune_level=2",
        "CUDA_VISIBLE_DEVICES": "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6",
        "MODEL_REVISION": "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b",
        "LD_PRELOAD": "/usr/lib/x86_64-linux-gnu/libtcmalloc.so.4",
        "HF_TOKEN_PATH": "/keys/hub",
    }.items():
        assert hide_variable(name, value) == value
    for text in (
        "login(token=args.hf_token2, password=os.environ['PASSWORD'])",
        "usage: train.py [--token TOKEN] [--api-key API_KEY]",
        "KeyError: 'token', or unexpected token: identifier",
        f"postgres is not in /workspace for build {TOKEN}",
    ):
        assert hide_text(text) == text


def test_a_short_secret_is_hidden_only_beside_its_name():
    remember_words(["--password", "1", "--api-key=test", "db://me:loss@host"])
    prose = "test 1 of the loss at train.py:1"
    assert hide_text(prose) == prose
    printed = "Namespace(api_key='{}', password={}, lr=1) ['--api-key', '{}']"
    assert hide_text(printed.format("test", 1, "test")) == printed.format(*[STAND_IN] * 3)


def test_a_secret_that_was_never_given_is_hidden_if_the_output_names_it():
    for text in ("{'api_key': 'X'}", "password=X", "Bearer X", "GET https://me:X@host/a"):
        assert hide_text(text.replace("X", TOKEN)) == text.replace("X", STAND_IN)


def test_a_guess_is_hidden_under_a_stand_in_that_shows_a_change():
    values = [TOKEN, TOKEN[::-1], "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b"]
    values += ["wJalrXUtnFEMI/K7MDENG/bPxRfiCY9z2Lq0Tk4Vb", "8932f937-d72c-4106-c12f-20bd9faed9f6"]
    hidden = {hide_variable("LAB", value) for value in values}
    assert len(hidden) == len(values) and all(map(secrets.has_stand_in, hidden))


@given(st.text(string.punctuation + " é\n", max_size=4), st.integers(1, 30), st.integers(5, 30))
def test_a_secret_is_hidden_when_it_is_quoted_encoded_wrapped_or_cut(marks, cut, width):
    forget()
    value = TOKEN[:10] + marks + TOKEN[10:]
    remember_words([f"--password={value}"])
    padding = "and so on " * 30
    spelled = [spell(value) for spell in (repr, json.dumps, quote, quote_plus, shlex.quote)]
    spelled += [repr(value.encode()), "\n    ".join(textwrap.wrap(value, width))]
    for text in spelled:
        hidden = hide_text(f"refused: {text}, sorry")
        assert hidden.startswith("refused: ") and hidden.endswith(", sorry")
        assert not any(TOKEN[at : at + 4] in hidden for at in range(len(TOKEN) - 3)), text
    assert not leaks(hide_text(f"{padding}{value[:cut]}. If those are flags"), TOKEN)
    assert TOKEN[:4] not in hide_text(padding + value[:cut])
    assert TOKEN[-4:] not in hide_text(value[-cut:] + padding)


@given(st.lists(st.text("ab1-=:/@{}\"' \\") | st.sampled_from(["--token", "://", TOKEN])))
def test_any_command_can_be_hidden_and_hiding_it_again_changes_nothing(words):
    hidden = hide_words(words)
    assert len(hidden) == len(words) and hide_words(hidden) == hidden


def test_the_gates_outcome_hides_secrets_in_every_form_and_keeps_its_cases_apart():
    cases = [made_up(subject="a", own_axes=(("password", one),)).case for one in ("ab", "cd")]
    hiding.remember_cases(cases)
    remember_words(["--token", f"a_{TOKEN}"])
    text = f"refused a_{TOKEN}"
    cause = Cause(kind="time", amount=1.0, file="train.py", line=1, function=text)
    outcome = Outcome(
        [Judgement(str(case), "status", Verdict.BROKEN, note=text) for case in cases],
        [text],
        {"head": {"side": text}},
        explanations={str(cases[0]): Explanation(headline=text, causes=[cause])},
    )
    outputs = [outcome.render(style) for style in ("table", "markdown", "json")]
    for output in (*outputs, *outcome.annotations()):
        assert "refused" in output and not leaks(output, TOKEN) and "password=ab" not in output
    assert len(set(outcome.failures())) == 2


def test_a_run_from_an_earlier_release_opens_whole_and_shows_no_secret():
    values = ["hunter2hunter2", "correct-horse-1", "correct-horse-2", TOKEN]
    sweep = Sweep(
        subject="train.py",
        command=["python", "train.py", "--password", values[0], "--api-key={k}"],
        own_axes={"k": [f"{values[1]},{values[2]}"]},
        baseline={"k": values[1]},
        backends={"numpy": Environment(env={"LAB": TOKEN})},
    )
    records = [made_up(subject="train.py", own_axes=(("k", one),)) for one in values[1:3]]
    records.append(made_up(status="crashed", subject="train.py", seed=1))
    records[-1].reason = f"refused {' '.join(values)}"
    manifest = Manifest(started="2026-01-01", sweep=sweep, cases=[one.id for one in records])
    folder = RunFolder("old")
    folder.write("run.json", msgspec.json.encode(manifest))
    for record in records:
        folder.write(f"cases/{record.id}.json", msgspec.json.encode(record))

    frame = benchbed.load("old")
    assert list(frame.id) == manifest.cases and frame.k.nunique() == 2 and frame.speedup[1] == 1
    page = benchbed.report("old", "page.html").read_text()
    shown = cli("show", "old").stdout + cli("show", "old", format="json").stdout
    assert "refused" in shown and not leaks(shown + page + frame.to_csv(), *values)


def test_a_stored_case_is_never_run_with_its_stand_in():
    record = made_up(subject="train", own_axes=(("password", 1234),))
    folder = RunFolder(store("run", [record]))
    benchbed.load("run")
    assert folder.find_record(record.id) is None
    hiding.remember_cases([record.case])
    assert folder.find_record(record.id) == record
    assert list(folder.records([], pytest.fail)) == [record]
    for command in (["run"], ["verify"], ["gate", "--base=HEAD"]):
        done = cli(*command, "--", "python", "train.py", "--token", STAND_IN)
        assert done.returncode == 2 and "Put the real value in its place" in done.stderr


def test_an_error_about_the_command_does_not_quote_its_secret():
    done = cli("run", "python", "train.py", "--password", "swordfish")
    assert "put `--` before" in done.stderr and "swordfish" not in done.stderr
    with pytest.raises(benchbed.BenchbedError, match="cannot start") as error:
        benchbed.run(benchbed.script("DB_PASSWORD=marlinspike absent train.py"))
    assert "marlinspike" not in str(error.value)


def test_a_token_given_in_five_ways_is_not_in_the_run_the_report_or_the_gates_output(tmp_path):
    values = [f"{word}-9x" for word in ("flagvalue", "hydraword", "urlphrase", "inherited")]
    Path("project").mkdir()
    os.chdir("project")
    Path("train.py").write_text(TRAIN)
    git("init")
    git("add", "train.py")
    git("commit", "-m", "train")
    sweep, summary = tmp_path / "sweep.toml", tmp_path / "summary.md"
    sweep.write_text(f'[backends.numpy]\nenv = {{ LAB = "{TOKEN}" }}')
    command = ["--", "python", "train.py", "--fail", "--token", values[0], f"wandb.key={values[1]}"]
    command.append(f"https://me:{values[2]}@example.invalid/rows")
    env = os.environ | {"MY_API_KEY": values[3], "GITHUB_STEP_SUMMARY": str(summary)}

    outputs = []
    for words in (["run", "--out=../run"], ["gate", "--base=HEAD"], ["verify"]):
        forget()
        done = cli(*words, sweep, *BRIEFLY[:3], *command, env=env)
        outputs.append(done.stdout + done.stderr)
    forget()
    outputs.append(benchbed.report("../run", "../page.html").read_text())
    for output in (*outputs, everything_in("../run"), summary.read_text()):
        assert "refused" in output and "example.invalid/rows" in output
        assert not leaks(output, TOKEN, *values)


def test_a_run_resumes_with_its_real_secrets_once_they_are_given_again():
    Path("train.py").write_text(TRAIN)
    values = ["first-value-1", "other-value-2"]

    def run(*flags, token=None, rate="0.1"):
        forget()
        words = ["run", "--out=run", *flags]
        if token:
            words += [*BRIEFLY, "--no-stats", f"--set=k={','.join(values)}", "--", "python"]
            words += ["train.py", "--token", token, "--api-key={k}", "--lr", rate]
        return cli(*words)

    done = run("--rounds=1", token=TOKEN)
    alone = run("--resume")
    assert alone.returncode == 2 and "the script's command and the axis k" in alone.stderr
    changed = run("--resume", token=TOKEN, rate="0.2")
    assert changed.returncode == 2 and "has changed: the script's command" in changed.stderr
    assert run("--resume", "--rounds=2", token="renewed").returncode == 0
    frame = benchbed.load("run")
    assert list(frame.rounds) == [2, 2] and frame.k.nunique() == 2
    assert not leaks(everything_in("run") + done.stdout + done.stderr, TOKEN, *values)
    case = RunFolder("run").find_record(frame.id[0]).planned_case
    assert case.own_axes == (("k", values[0]),) and case.id == frame.id[0]


def test_a_script_in_a_file_of_subjects_keeps_its_secret_out_of_a_flame_graph():
    Path("train.py").write_text(TRAIN)
    script = f"benchbed.script('python train.py --token {TOKEN}')"
    Path("bench.py").write_text(f"import benchbed\ntrain = {script}")
    done = cli("profile", "bench.py", "--memory", "--out=graph.html", *BRIEFLY)
    page = Path("graph.html").read_text()
    assert done.returncode == 0 and "--token" in page and not leaks(page + done.stdout, TOKEN)


@needs("pytest_benchmark")
def test_the_fixture_keeps_secrets_out_of_test_names_and_failures(pytester, monkeypatch):
    monkeypatch.setenv("GIVEN", TOKEN)
    Path("train.py").write_text(TRAIN)
    pytester.makepyfile(
        """
        import os, benchbed, pytest

        script = benchbed.script("python train.py --fail {token}", token=os.environ["GIVEN"])

        @pytest.mark.benchbed(subject=script, backend="numpy")
        def test_it(benchbed_case):
            benchbed_case()
        """
    )
    done = pytester.runpytest_inprocess("-v", "-p", "no:xdist")
    assert "refused" in done.stdout.str() and not leaks(done.stdout.str(), TOKEN)


def test_the_whole_address_of_a_webhook_is_hidden():
    assert hide_words(["--slack-webhook", "http://127.0.0.1/T0/B0/abc"])[1] == STAND_IN


def test_after_ctrl_c_the_hint_asks_for_a_command_that_held_a_secret(capsys):
    run = store("run", [made_up()], sweep=Sweep(command=["python", "train.py", "--token", TOKEN]))
    with pytest.raises(typer.Exit), resumable(RunFolder(run), "run"):
        raise KeyboardInterrupt
    assert "repeat the command, and give it --resume --out run" in capsys.readouterr().err
