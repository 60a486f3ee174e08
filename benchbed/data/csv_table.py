"""A CSV's cells as float32 features and class numbers, written straight into their arrays."""

import csv
import gzip
import re
import unicodedata
import zlib
from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchbed.data.csv_roles import Roles, assign_roles
from benchbed.data.csv_rows import MISSING, CsvFile, is_number
from benchbed.data.limits import check_data_size
from benchbed.spec.errors import BenchbedError
from benchbed.spec.sweep import Sweep

_CLASS_LIKE = ("none", "-")  # a missing value among numbers, and a class among words


def read_csv_data(path: Path, sweep: Sweep) -> tuple[dict[str, NDArray], str, list[str]]:
    """The arrays, the label column's name, and the names of the columns left out."""
    try:
        file = CsvFile(path, sweep.header)
        most_rows = file.most_rows()
        check_data_size(path, (most_rows - file.head[0].number) * (file.width - 1))
        roles = assign_roles(file, sweep.label, sweep.drop)
        arrays = _Parser(file, roles).parse(most_rows, sweep.label_case)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise BenchbedError(f"{path}: the gzip data is truncated or damaged") from None
    except (csv.Error, UnicodeError) as error:
        raise BenchbedError(f"{path}: not readable as CSV ({error})") from None
    label = ", ".join(map(file.name, roles.label))
    left_out = list(map(file.name, roles.left_out))
    return arrays, f"{label} (one-hot)" if len(roles.label) > 1 else label, left_out


class _Parser:
    def __init__(self, file: CsvFile, roles: Roles) -> None:
        self._file, self._roles = file, roles
        self._marks: dict[str, tuple[int, str]] = {}  # the first number with a point, and a comma
        self._comma_is_decimal = False

    def parse(self, most_rows: int, keep_case: bool) -> dict[str, NDArray]:
        inputs = np.empty((most_rows, len(self._roles.features)), np.float32)
        codes, count = np.empty(most_rows, np.int32), 0
        spellings: dict[str, tuple[int, int]] = {}  # each label's code, and its first line
        with np.errstate(over="ignore"):
            for line, cells in self._file.rows():
                self._fill(inputs[count], line, [cells[c] for c in self._roles.features])
                label = self._label(line, cells)
                codes[count] = spellings.setdefault(label, (len(spellings), line))[0]
                count += 1
        self._check_marks()
        classes = self._classes({text: line for text, (_, line) in spellings.items()}, keep_case)
        return {"train_inputs": inputs[:count], "train_labels": classes[codes[:count]]}

    def _fill(self, row: NDArray, line: int, cells: list[str]) -> None:
        joined = "\0".join(cells)
        for mark in ".,":
            if mark in joined and mark not in self._marks:
                marked = [cell for cell in cells if mark in cell and is_number(cell)]
                self._marks |= {mark: (line, marked[0])} if marked else {}
        numbers = cells
        if "," in joined:
            numbers = joined.replace(",", ".").split("\0")
            self._comma_is_decimal = self._comma_is_decimal or any(
                "," in cell and not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell.strip())
                for cell in cells
            )
        try:
            row[:] = numbers
        except ValueError:
            row[:] = list(map(_number_or_nan, numbers))
        if not (finite := np.isfinite(row)).all():
            at = int(finite.argmin())
            column = self._roles.features[at]
            advice = f". To leave the column out, add --drop {self._file.name(column)!r}"
            raise self._bad_cell(line, column, cells[at].strip(), advice)

    def _check_marks(self) -> None:
        path = self._file.path
        if len(self._marks) == 2:
            (line, point), (other, comma) = self._marks["."], self._marks[","]
            raise BenchbedError(
                f"{path}: line {line} has {point!r} and line {other} has {comma!r}, so one "
                "mark must group thousands. Save the numbers without a thousands separator."
            )
        if "," in self._marks and not self._comma_is_decimal:
            line, cell = self._marks[","]
            raise BenchbedError(
                f"{path}, line {line}: the comma in {cell!r} may mark decimals or "
                "thousands. Save the numbers with a decimal point and no separator."
            )

    def _label(self, line: int, cells: list[str]) -> str:
        columns = self._roles.label
        if len(columns) == 1:
            return cells[columns[0]].strip()
        flags = [_number_or_nan(cells[column].replace(",", ".")) for column in columns]
        if flags.count(1) != 1 or flags.count(0) != len(flags) - 1:
            names = ", ".join(map(self._file.name, columns))
            raise BenchbedError(
                f"{self._file.path}, line {line}: the label columns {names} are not one-hot here. "
                "To take one column alone, give --label its name or number."
            )
        return str(flags.index(1))

    def _classes(self, first_lines: dict[str, int], keep_case: bool) -> NDArray:
        """The class of each spelling. Numbers are exact, since float32 would merge long ones."""
        numbers = {t for t in first_lines if np.isfinite(_number_or_nan(t.replace(",", ".")))}
        for text, line in first_lines.items():
            is_missing = text.lower() in MISSING and text.lower() not in _CLASS_LIKE
            if is_missing or (numbers and text not in numbers):
                raise self._bad_cell(line, self._roles.label[0], text)
        keys: dict[str, Decimal | str] = {}
        for text in first_lines:
            if not numbers:
                composed = unicodedata.normalize("NFC", text)
                keys[text] = composed if keep_case else " ".join(composed.casefold().split())
            elif float(text.replace(",", ".")).is_integer():
                keys[text] = Decimal(text.replace(",", "."))
            else:
                raise BenchbedError(f"{self._file.path}: labels must be classes, but one is {text}")
        composed_order = partial(unicodedata.normalize, "NFC")
        in_order = sorted(keys, key=lambda text: keys[text] if numbers else composed_order(text))
        ranks = {key: rank for rank, key in enumerate(dict.fromkeys(map(keys.get, in_order)))}
        return np.array([ranks[key] for key in keys.values()], np.int32)

    def _bad_cell(self, line: int, column: int, text: str, advice: str = "") -> BenchbedError:
        fault = "a value is missing" if text.lower() in MISSING else f"{text!r} is not a number"
        where = f"{self._file.path}, line {line}, column {self._file.name(column)}"
        return BenchbedError(f"{where}: {fault}{advice}")


def _number_or_nan(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return np.nan
