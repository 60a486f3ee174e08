"""Users' data, as they really have it."""

import gzip
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchbed import BenchbedError
from benchbed.data import labelled, limits, prepared
from benchbed.data.workloads import WORKLOADS
from benchbed.spec.sweep import Sweep

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 6)).astype(np.uint8)
LABELS = np.arange(30, dtype=np.uint8) * 7 % 3
HEADER = "label," + ",".join(f"p{i}" for i in range(6))
ROWS = [",".join(map(str, [y, *x])) for x, y in zip(PIXELS, LABELS, strict=True)]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
SCALED = [
    ",".join([str(y), *(f"{v / 255:.5f}" for v in x)]) for x, y in zip(PIXELS, LABELS, strict=True)
]
LAST = [",".join([*row.split(",")[1:], row[0]]) for row in ROWS]


def read_labelled(path, label=None, **settings):
    return labelled.read_labelled(Path(path), Sweep(label=label, **settings))[0]


def assert_canonical(path, label=None):
    arrays = read_labelled(Path(path), label)
    assert np.array_equal(arrays["train_inputs"], PIXELS.astype(np.float32) / 255)
    assert np.array_equal(arrays["train_labels"], LABELS)


def idx(array):
    return (
        bytes([0, 0, 8, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.tobytes()
    )


def write_idx(
    folder, images="train-images-idx3-ubyte", labels="train-labels-idx1-ubyte", pack=bytes
):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, images).write_bytes(pack(idx(PIXELS.reshape(30, 2, 3))))
    Path(folder, labels).write_bytes(pack(idx(LABELS)))


VARIANTS = {
    "clean": CLEAN,
    "no header": "\n".join(ROWS),
    "label last": "\n".join(LAST),
    "label named": "\n".join(["a,b,c,d,e,f,Class", *LAST]),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "upper case": CLEAN.upper(),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", ", "),
    "0 to 1": "\n".join(SCALED),
    "decimal commas": "sep=;\n" + "\n".join([HEADER, *SCALED]).replace(",", ";").replace(".", ","),
    "blank rows": CLEAN.replace("\n", "\n,,,,,,\n\n", 3),
    "title": "Digits, as exported,,,,,\n\n" + CLEAN,
    "trailing comma": CLEAN.replace("\n", ",\n"),
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.split()),
    "index": "\n".join(["," + HEADER, *(f"{i * 2},{row}" for i, row in enumerate(ROWS))]),
    "bare index": "\n".join(f"{i + 1},{row}" for i, row in enumerate(ROWS)),
    "row names from R": "\n".join([HEADER, *(f'"r{i}",{row}' for i, row in enumerate(ROWS))]),
    "units": "\n".join([HEADER, "-,cm,cm,cm,g,g,", *ROWS]),
    "long labels": "\n".join([HEADER, *("2024010" + row for row in ROWS)]),
    "a class named none": "\n".join(
        [HEADER, *(("mild", "none", "severe")[int(r[0])] + r[1:] for r in ROWS)]
    ),
    "mixed case": "\n".join(("abc", "ABC")[i % 2][int(r[0])] + r[1:] for i, r in enumerate(ROWS)),
    "one-hot columns": "\n".join(
        row[2:] + (",1,0,0", ",0,1,0", ",0,0,1")[int(row[0])] for row in ROWS
    ),
    "one-hot text": "\n".join(row[2:] + (",001", ",010", ",100")[int(row[0])] for row in ROWS),
    "numbered header": "\n".join(["0,1,2,3,4,5,6", *ROWS]),
    "words for labels": "\n".join("abc"[int(row[0])] + row[1:] for row in ROWS),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_csv_variants_give_the_same_data(name):
    Path("data.csv").write_bytes(VARIANTS[name].encode())
    assert_canonical("data.csv")


def test_csv_in_utf16_and_gzip():
    Path("a.csv").write_bytes(CLEAN.encode("utf-16"))
    Path("b.CSV.gz").write_bytes(gzip.compress(CLEAN.encode()))
    assert_canonical("a.csv")
    assert_canonical("b.CSV.gz")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN + "1,2,,4,5,6,7", "line 32, column p1: a value is missing"),
        (CLEAN + "1,2,NaN,4,5,6,7", "line 32, column p1: a value is missing"),
        (CLEAN + ",2,3,4,5,6,7", "line 32, column label: a value is missing"),
        (CLEAN + "1,2,3", "line 32: 3 values .* truncated"),
        (CLEAN + "Total,2,3,4,5,6,7", "'Total' is not a number"),
        (CLEAN + '1,"1,234",3,4,5,6,7', "decimals or thousands"),
        (CLEAN + '1,"1,5",3.5,4,5,6,7', "must group thousands"),
        (CLEAN + "0.5,2,3,4,5,6,7", "must be classes"),
        ("0,5,1\n1,7,0\n1,9,1\n0,9,1", "--label first"),
        ("", "empty"),
        ("\0\1\2", "not a text file"),
    ],
)
def test_a_faulty_csv_names_the_file_and_the_fault(text, words):
    Path("data.csv").write_text(text)
    with pytest.raises(BenchbedError, match=f"data.csv.*{words}"):
        read_labelled(Path("data.csv"))


def test_the_label_option_settles_an_ambiguous_csv():
    Path("data.csv").write_text("a,b,c\n0,5,1\n1,7,0\n1,9,1")
    for label, expected in (("first", [0, 1, 1]), ("last", [1, 0, 1]), ("B", [0, 1, 2])):
        assert list(read_labelled(Path("data.csv"), label)["train_labels"]) == expected


@given(st.text('0123456789,;.\n"a -e', max_size=60))
def test_any_text_is_read_or_refused_clearly(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("csv") / "data.csv"
    path.write_text("1,2,3\n" + text)
    try:
        assert np.isfinite(read_labelled(path)["train_inputs"]).all()
    except BenchbedError as error:
        assert "data.csv" in str(error)


def test_idx_folders():
    write_idx("plain")
    write_idx("dotted", "Train-Images.idx3-ubyte", "train-labels.idx1-ubyte")
    write_idx("vision/MNIST/raw")
    write_idx(
        "vision/MNIST/raw",
        "train-images-idx3-ubyte.gz",
        "train-labels-idx1-ubyte.gz",
        gzip.compress,
    )
    for folder in ("plain", "dotted", "vision"):
        assert_canonical(folder)
    write_idx("vision/FashionMNIST/raw")
    with pytest.raises(BenchbedError, match="several data sets"):
        read_labelled(Path("vision"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (idx(LABELS)[:-3], "does not match the file's size"),
        (
            b"\0\0\x08\x01" + struct.pack("<I", 30) + LABELS.tobytes(),
            "does not match the file's size",
        ),
        (gzip.compress(idx(LABELS))[:-12], "truncated"),
        (gzip.compress(b"\0\0\x08\x02" + b"\x7f\xff\xff\xff" * 2), "the limit is 8 GiB"),
        (b"<html>Not found</html>", "it holds text"),
        (idx(LABELS[:20]), "has 20 labels"),
    ],
    # Not the bytes: gzip stamps the time, and parallel workers must agree on the ids.
    ids=lambda value: value if isinstance(value, str) else "file",
)
def test_a_faulty_idx_file_names_the_file_and_the_fault(content, words):
    write_idx("data")
    Path("data/train-labels-idx1-ubyte").write_bytes(content)
    with pytest.raises(BenchbedError, match=f"train-labels-idx1-ubyte.*{words}"):
        read_labelled(Path("data"))


def test_npz_files():
    np.savez(
        "keras.npz", x_train=PIXELS.reshape(30, 2, 3), y_train=LABELS, x_test=PIXELS, y_test=LABELS
    )
    np.savez_compressed("plain.npz", X=PIXELS / 255, y=np.eye(3)[LABELS])
    assert_canonical("keras.npz")
    assert_canonical("plain.npz")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_faulty_npz_files_are_refused_and_never_unpickled(monkeypatch):
    np.savez("pickle.npz", X=np.array([Trap()]), y=LABELS)
    np.savez("keys.npz", images=PIXELS)
    np.savez("nan.npz", X=np.where(PIXELS[4, 0] == PIXELS, np.nan, PIXELS), y=LABELS)
    Path("cut.npz").write_bytes(Path("nan.npz").read_bytes()[:300])
    with zipfile.ZipFile("huge.npz", "w") as archive, archive.open("X.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**12, 9)}
        np.lib.format.write_array_header_1_0(file, header)
    faults = {
        "pickle": "pickled",
        "keys": "it has: images",
        "nan": "missing",
        "cut": "truncated",
        "huge": "truncated",
    }
    for name, words in faults.items():
        with pytest.raises(BenchbedError, match=f"{name}.npz.*{words}"):
            read_labelled(Path(f"{name}.npz"))
    assert not Path("unpickled").exists()
    monkeypatch.setattr(limits, "MAX_DATA_BYTES", 100)
    with pytest.raises(BenchbedError, match="the limit is"):
        read_labelled(Path("nan.npz"))


def test_a_missing_test_split_is_made_from_the_seed():
    np.savez("data.npz", X=PIXELS, y=LABELS)
    prepared.write_arrays(Path("ready"), read_labelled(Path("data.npz")))
    workload = WORKLOADS["mnist"]
    (train, test), (_, same), (_, other) = (workload.load(Path("ready"), s) for s in (0, 0, 1))
    assert workload.shape(Path("ready")) == (25, 6, 3)
    assert len(np.unique(np.vstack([train.inputs, test.inputs]), axis=0)) == 30
    assert np.array_equal(test.inputs, same.inputs)
    assert not np.array_equal(test.inputs, other.inputs)


def test_a_damaged_cache_is_unpacked_again_from_checked_files(monkeypatch):
    monkeypatch.setenv("BENCHBED_CACHE", "cache")
    folder = prepared.prepare_mnist()
    (folder / "test_labels.npy").write_bytes(b"damaged")
    assert prepared.map_arrays(prepared.prepare_mnist())["test_labels"].shape == (10_000,)
    (folder / "test_labels.npy").unlink()
    monkeypatch.setitem(prepared.PUBLISHED_MD5, "t10k-labels-idx1-ubyte", "0")
    with pytest.raises(BenchbedError, match="fails its checksum"):
        prepared.prepare_mnist()
