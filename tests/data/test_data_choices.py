"""What benchbed makes of a data file, how it says so, and how to overrule it."""

import gzip
import json
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import cli
from test_data import CLEAN, HEADER, LABELS, PIXELS, ROWS, assert_canonical, idx, read_labelled

from benchbed import BenchbedError


def test_the_reading_is_printed_and_stored(tiny):
    rows = [f"{i},{row},checked" for i, row in enumerate(ROWS)]
    Path("data.csv").write_text("\n".join([f"id,{HEADER},Remarks", *rows]))
    options = tiny | {"data": "data.csv"}
    assert "add --drop 'Remarks'" in cli("run", **options).stderr
    done = cli("run", out="run", drop="remarks", **options)
    assert "30 rows (a sixth held out to test), 6 features, 3 classes" in done.stderr
    stored = json.loads(Path("run/run.json").read_text())["data"]
    assert (stored["label"], stored["left_out"]) == ("label", ["id", "Remarks"])
    assert stored["divided_by"] == 255


def test_each_choice_can_be_overruled():
    Path("a.csv").write_text(
        "id,x,label\n" + "".join(f"{i},{i % 17},{'aAb'[i % 3]}\n" for i in range(30))
    )
    assert read_labelled("a.csv")["train_inputs"].max() == 1  # 0–16 is not taken for bytes
    assert read_labelled("a.csv", scale=2)["train_inputs"].max() == 8
    assert read_labelled("a.csv", drop="none")["train_inputs"].shape == (30, 2)
    assert read_labelled("a.csv")["train_labels"].max() == 1
    assert read_labelled("a.csv", label_case=True)["train_labels"].max() == 2
    assert (
        read_labelled("a.csv", "2", drop="label", scale=1, header=True)["train_labels"].max() == 16
    )
    Path("b.csv").write_text("\n".join(["0,1,2,3,4,5,6", *ROWS]))
    assert len(read_labelled("b.csv", header=False)["train_inputs"]) == 31


@pytest.mark.parametrize("header", ["id,x,z,class", "x,ID,z,class", "class,x,z,id"])
def test_an_id_is_left_out_wherever_it_stands(header):
    rows = [{"id": 7 * i % 30, "x": i / 30, "z": 0.5, "class": i % 3} for i in range(30)]
    lines = [",".join(str(row[name]) for name in header.lower().split(",")) for row in rows]
    Path("a.csv").write_text("\n".join([header, *lines]))
    assert read_labelled("a.csv")["train_inputs"].shape == (30, 2)
    assert read_labelled("a.csv", drop="none")["train_inputs"].shape == (30, 3)


def test_a_feature_named_index_whose_values_repeat_is_kept():
    Path("a.csv").write_text("x,index,class\n" + "0.5,1.5,a\n0.25,2.5,b\n" * 15)
    assert read_labelled("a.csv")["train_inputs"].shape == (30, 2)


@pytest.mark.parametrize("label_case", [False, True])
def test_a_decomposed_accent_is_the_same_label(label_case):
    labels = ["e\u0301clair", "fig", "\u00e9clair"] * 10
    Path("a.csv").write_text("x,class\n" + "".join(f"0.5,{one}\n" for one in labels), "utf-8")
    assert list(read_labelled("a.csv", label_case=label_case)["train_labels"][:3]) == [1, 0, 1]


def test_one_hot_columns_that_stop_being_so_are_named():
    Path("a.csv").write_text("".join(f"{i}.5,{i % 2},{1 - i % 2}\n" for i in range(300)) + "2,1,1")
    with pytest.raises(BenchbedError, match="line 301: the label columns 2, 3 are not one-hot"):
        read_labelled("a.csv", "last")


def test_the_relatives_of_mnist():
    pairs = {"train_images": PIXELS, "train_labels": LABELS[:, None]}
    np.savez("med.npz", **pairs, test_images=PIXELS[:4], test_labels=LABELS[:4, None])
    for folder in ("kmnist", "qmnist"):
        Path(folder).mkdir()
    np.savez("kmnist/k-train-imgs.npz", PIXELS)
    np.savez("kmnist/k-train-labels.npz", LABELS)
    facts = np.column_stack([LABELS, PIXELS, np.arange(30)]).astype(">i4")
    labels = b"\0\0\x0c\x02" + struct.pack(">2I", 30, 8) + facts.tobytes()
    Path("qmnist/qmnist-train-labels-idx2-int.gz").write_bytes(gzip.compress(labels))
    Path("qmnist/qmnist-train-images-idx3-ubyte").write_bytes(idx(PIXELS.reshape(30, 2, 3)))
    for path in ("med.npz", "kmnist", "qmnist"):
        assert_canonical(path)
    assert len(read_labelled("med.npz")["test_labels"]) == 4


@pytest.mark.parametrize("name", ["a.csv", "a.npz"])
def test_a_git_lfs_pointer_is_named(name):
    Path(name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n")
    with pytest.raises(BenchbedError, match="Git LFS pointer"):
        read_labelled(name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"])
def test_every_encoding_gives_the_same_names(encoding):
    Path("a.csv").write_bytes(CLEAN.replace("label", "Größe µ").encode(encoding))
    assert_canonical("a.csv", "größe µ")


def test_a_csv_streams():
    def peak(rows):
        Path("a.csv").write_text("".join(f"{'ab'[i % 2]}{',17' * 200}\n" for i in range(rows)))
        tracemalloc.start()
        read_labelled("a.csv")
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert 0.9 < (peak(2_000) - peak(1_000)) / (1_000 * 200 * 4) < 1.5


def test_a_csv_past_the_limit_is_refused_under_a_memory_cap():
    row = b"1" + b",0" * 2000 + b"\n"
    Path("a.csv.gz").write_bytes(gzip.compress(row * 10_000) * 110)  # 8.2 GiB as float32
    command = f"ulimit -d {2**20}; exec {sys.executable} -m benchbed run --data a.csv.gz"
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "the limit is 8 GiB" in done.stderr
