"""Does honest training raise no alarm, and is each planted bug still named?

    python benchmarks/calibrate_findings.py [--public DIR] [--only WORD ...]

Each training goes through `run` with one round and one thread, and through `verify` unless that is
slow. An honest one must have the status `ok` and no serious finding. A planted bug must get its own
finding, and no unrelated one.

The public scripts are run unedited from your own clones, at DIR/OWNER/NAME. `--list` says which
commit, data and packages each one needs. Those without a clone are skipped.
"""

import argparse
import contextlib
import io
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import benchbed
from benchbed.analysis.findings import DETECTORS
from benchbed.analysis.symptoms import NEXT_STEPS

TRAININGS = Path(__file__).absolute().with_name("varied_trainings.py")
OPTIONS = {"device": "cpu", "threads": 1}
# `verify` has only a note for these two.
NOTES = {"never moved": "unmoved", "no longer updated": "stopped-updating"}


@dataclass(frozen=True)
class Public:
    name: str
    repository: str
    commit: str
    folder: str
    command: str
    needs: str
    is_verified: bool = True  # `verify` takes a whole pass over the data, which can be slow
    backend: str = "torch"


CLEANRL = "vwxyzjn/cleanrl", "fe8d8a03c4"
EXAMPLES = "pytorch/examples", "77f55b9121"
GANS = "eriklindernoren/PyTorch-GAN", "36d3c77e5f"
GYM = "no data; gymnasium 0.29.1, tyro and tensorboard"

PUBLIC = [
    Public("CleanRL PPO", *CLEANRL, ".", "cleanrl/ppo.py", GYM),
    Public("CleanRL DQN", *CLEANRL, ".", "-m cleanrl.dqn --learning-starts 1000", GYM),
    Public(
        "CleanRL SAC",
        *CLEANRL,
        ".",
        "-m cleanrl.sac_continuous_action --env-id Pendulum-v1 --learning-starts 500",
        GYM,
    ),
    Public(
        "actor-critic", *EXAMPLES, "reinforcement_learning", "actor_critic.py", "no data; gymnasium"
    ),
    Public("VAE", *EXAMPLES, "vae", "main.py", "MNIST in ../data; torchvision"),
    Public(
        "forward-forward",
        *EXAMPLES,
        "mnist_forward_forward",
        "main.py --train_size 200",
        "MNIST in data; torchvision",
    ),
    Public(
        "WGAN-GP",
        *GANS,
        "implementations/wgan_gp",
        "wgan_gp.py",
        "MNIST in ../../data/mnist; torchvision",
        is_verified=False,
    ),
    Public(
        "InfoGAN",
        *GANS,
        "implementations/infogan",
        "infogan.py --batch_size 8",
        "MNIST in ../../data/mnist; torchvision",
        is_verified=False,
    ),
    Public(
        "Keras GAN",
        "keras-team/keras",
        "3422977a5e",
        "guides",
        "custom_train_step_in_tensorflow.py",  # three small models come before its GAN
        "MNIST in Keras's cache",
        is_verified=False,
        backend="tensorflow",
    ),
    Public(
        "sparsely gated experts",
        "davidmrau/mixture-of-experts",
        "f662999727",
        ".",
        "cifar10_example.py",
        "CIFAR-10 in data; torchvision",
        is_verified=False,
    ),
    Public(
        "PEFT LoRA",
        "huggingface/peft",
        "5d602fdbff",
        "examples/olora_finetuning",
        "olora_finetuning.py --base_model llama --data_path tasks --init_lora_weights gaussian "
        "--device_map cpu --dtype float32 --batch_size 4 --lora_r 4",
        "a small Llama with its tokenizer in llama, and tasks/train.jsonl with the fields "
        "instruction and output; peft and datasets",
        is_verified=False,
    ),
    Public(
        "tiny-diffusion",
        "tanelp/tiny-diffusion",
        "726b6bbbf2",
        ".",
        "ddpm.py",
        "its own data; scikit-learn",
    ),
    Public(
        "SimCLR",
        "sthalles/SimCLR",
        "1848fc934a",
        ".",
        "run.py -dataset-name cifar10 --batch-size 8 --workers 0",
        "CIFAR-10 in datasets; torchvision and tensorboard",
        is_verified=False,
    ),
    Public(
        "timm ResNet",
        "huggingface/pytorch-image-models",
        "aa4b5850c1",
        ".",
        "train.py --data-dir images --model resnet18 --num-classes 10 --img-size 32 "
        "--batch-size 8 --workers 1 --device cpu",
        "a folder for each of ten classes in images/train and images/validation; torchvision",
        is_verified=False,
    ),
]

HONEST = [
    "ppo",
    "gan",
    "late-critic",
    "keras-gan",
    "experts",
    "lora",
    "fine-tuning",
    "linear-probe",
    "unfreezing",
    "diffusion",
    "byol",
    "prototypes",
    "annealed-vae",
]

# A training with its bug, and the findings that it may raise. It must raise the first.
PLANTED = {
    "diffusion+ascent": ["loss-rises"],
    "lora+ascent": ["loss-rises"],
    "ppo+explosion": ["loss-rises"],
    "byol+bypassed-layer": ["unmoved"],
    "byol+fixed-target": ["unmoved"],
    "linear-probe+no-grad": ["unmoved"],
    "experts+bypassed-layer": ["unmoved"],
    "keras-gan+idle-generator": ["unmoved"],
    "gan+stale": ["stale-gradients", "loss-rises"],
    "ppo+stale": ["stale-gradients", "loss-rises"],
    "fine-tuning+eval": ["eval-mode"],
    "lora+eval": ["eval-mode"],
    "fine-tuning+forgotten-head": ["no-optimizer", "unmoved"],
    "experts+cancelled-router": ["zero-gradients", "unmoved"],
    "lora+both-zero": ["zero-gradients", "unmoved"],
    "diffusion+dead-units": ["zero-gradients", "unmoved"],
    "diffusion+overflow": ["skipped-updates"],
}
# `verify` takes one pass, which is 8 steps here. That is too few to tell whether a loss rises.
NAMED_BY_RUN_ALONE = {"ppo+explosion"}


def alarms(action: str, row: Any) -> tuple[set[str], list[str]]:
    """The row's refusal or its serious findings, and the reasons that it gives."""
    if row.status != "ok":
        return {row.status}, [row.reason]
    if action == "run":
        return {code for code in row.findings if DETECTORS[code].is_serious}, []
    signs = NOTES | {step: code for code, step in NEXT_STEPS.items()}
    return {code for words, code in signs.items() if words in " ".join(row.notes)}, list(row.notes)


def check(script: Any, expected: dict[str, list[str]], is_verified: bool = True) -> list[bool]:
    """`expected` names each of the script's cases, with the findings that it may raise."""
    frames, said = {}, io.StringIO()
    try:
        with (
            tempfile.TemporaryDirectory() as out,
            contextlib.redirect_stdout(said),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            frames["run"] = benchbed.run(script, out=out, rounds=1, **OPTIONS)
            if is_verified:
                frames["verify"] = benchbed.verify(script, **OPTIONS)
    except benchbed.BenchbedError as error:
        for name in expected:
            print(f"MISS {name:36} refused: {error}", flush=True)
        return [False] * len(expected)

    verdicts = []
    for name, allowed in expected.items():
        is_right, told, reasons = True, [], []
        for action, frame in frames.items():
            rows = frame[frame.variant == name] if "variant" in frame else frame
            (row,) = rows.itertuples()
            codes, its_reasons = alarms(action, row)
            may_be_quiet = action == "verify" and name in NAMED_BY_RUN_ALONE
            is_right &= codes <= set(allowed) and (may_be_quiet or set(allowed[:1]) <= codes)
            told.append(f"{action}: {', '.join(sorted(codes)) or 'quiet'}")
            reasons += its_reasons
        print(f"{'ok' if is_right else 'MISS':4} {name:36} {'; '.join(told)}", flush=True)
        if not is_right:
            print(*reasons, sep="\n", file=sys.stderr)
        verdicts.append(is_right)
    if not all(verdicts):
        print(said.getvalue(), file=sys.stderr, flush=True)
    return verdicts


def check_own(expected: dict[str, list[str]]) -> list[bool]:
    """They make one sweep, so that torch is imported once."""
    if not expected:
        return []
    command = ["python", TRAININGS.name, "{variant}"]
    with contextlib.chdir(TRAININGS.parent):
        return check(benchbed.script(command, variant=list(expected), backend="torch"), expected)


def why_skipped(script: Public, clones: Path | None) -> str | None:
    if not (clones and (clones / script.repository).is_dir()):
        return f"no clone of {script.repository}"
    question = ["git", "-C", clones / script.repository, "rev-parse", "HEAD"]
    head = subprocess.run(question, capture_output=True, text=True).stdout
    return None if head.startswith(script.commit) else f"its clone is not at {script.commit}"


def calibrate(clones: Path | None, words: list[str]) -> bool:
    def is_chosen(name: str) -> bool:
        return not words or any(word in name for word in words)

    own = check_own({name: [] for name in HONEST if is_chosen(f"own {name}")})
    planted = check_own({name: PLANTED[name] for name in PLANTED if is_chosen(f"planted {name}")})
    public, skipped = [], 0
    for one in PUBLIC:
        if not is_chosen(name := f"public {one.name}"):
            continue
        if reason := why_skipped(one, clones):
            print(f"skip {name:36} {reason}")
            skipped += 1
            continue
        with contextlib.chdir(clones / one.repository / one.folder):
            script = benchbed.script(f"python {one.command}", backend=one.backend)
            public += check(script, {name: []}, one.is_verified)
    print(
        f"{sum(public + own)} of {len(public + own)} honest trainings raised no alarm "
        f"({sum(public)} of {len(public)} public ones, with {skipped} more skipped). "
        f"{sum(planted)} of {len(planted)} planted bugs were named."
    )
    return all(public + own + planted)


def list_public() -> None:
    for script in PUBLIC:
        print(f"{script.name}: https://github.com/{script.repository} at {script.commit}")
        print(f"  in {script.folder}: python {script.command}\n  needs {script.needs}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--public", type=Path, metavar="DIR", help="the folder of your clones")
    parser.add_argument("--only", nargs="+", default=[], metavar="WORD", help="parts of names")
    parser.add_argument("--list", action="store_true", help="describe the public scripts")
    given = parser.parse_args()
    if given.list:
        list_public()
    else:
        sys.exit(0 if calibrate(given.public and given.public.absolute(), given.only) else 1)
