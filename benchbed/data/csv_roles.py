"""Which of a CSV's columns are the label, the features, and no data at all."""

import re
from typing import NamedTuple

from benchbed.data.csv_rows import LABEL_NAMES, CsvFile, is_number
from benchbed.data.limits import MAX_CLASSES
from benchbed.spec.errors import BenchbedError, unknown

_INDEX_NAMES = ("", "unnamed: 0", "index", "id", "#")
_ROWS_TO_TELL = 10  # with fewer, a count or a one-hot pattern may be chance


class Roles(NamedTuple):
    label: list[int]  # one column, or several that are one-hot
    features: list[int]
    left_out: list[int]


def assign_roles(file: CsvFile, label: str | None, drop: str | None) -> Roles:
    """`label` and `drop` are the user's options. Raises BenchbedError where it cannot tell."""
    columns = list(range(file.width))
    keeps_all = (drop or "").strip().lower() == "none"
    if drop and not keeps_all:
        dropped = _chosen(file, drop, columns, "column to drop")
        columns = [column for column in columns if column not in dropped]
    while not keeps_all and len(columns) > 2 and _is_index(file, columns[0], label):
        columns.pop(0)
    for column in [] if keeps_all else columns[1:]:
        if len(columns) > 2 and _is_id(file, column, label):
            columns.remove(column)
    if len(columns) < 2:
        raise BenchbedError(f"{file.path}: a label and a feature must be left")
    if label and label.strip().lower() not in ("first", "last"):
        labels = _chosen(file, label, columns, "label column")
    else:
        column = _chosen(file, label, columns, "")[0] if label else _guess_label(file, columns)
        labels = _one_hot_group(file, column, columns)
    features = [column for column in columns if column not in labels]
    if not features:
        raise BenchbedError(f"{file.path}: a label and a feature must be left")
    return Roles(labels, features, sorted({*range(file.width)} - {*columns}))


def _chosen(file: CsvFile, given: str, columns: list[int], what: str) -> list[int]:
    """Columns by name, by number from 1, or `first` and `last`. Commas separate several."""
    named = {file.names[column].lower(): column for column in columns} if file.names else {}
    known = {str(column + 1): column for column in columns}
    known |= {"first": columns[0], "last": columns[-1]} | named
    words = [given] if given.strip().lower() in known else given.split(",")
    for word in words:
        if word.strip().lower() not in known:
            raise unknown(f"{what} in {file.path}:", word, ["first", "last", *list(named)[:20]])
    return sorted({known[word.strip().lower()] for word in words})


def _head(file: CsvFile, column: int) -> list[str]:
    return [line.cells[column].strip() for line in file.head if column < len(line.cells)]


def _is_index(file: CsvFile, column: int, label: str | None) -> bool:
    name = file.names[column].lower() if file.names else None
    if name in LABEL_NAMES or (label and label.lower() in (name, str(column + 1))):
        return False
    cells = _head(file, column)
    counts = ([str(start + row) for row in range(len(cells))] for start in (0, 1))
    whole = [cell.removesuffix(".0") for cell in cells]
    return name in _INDEX_NAMES or (len(cells) > _ROWS_TO_TELL and whole in counts)


def _is_id(file: CsvFile, column: int, label: str | None) -> bool:
    """Past the first column, it must both have an index's name and never repeat a value."""
    cells = _head(file, column)
    is_named = file.name(column).lower() in _INDEX_NAMES
    if not is_named or len(set(cells)) < len(cells):
        return False
    return _is_index(file, column, label)


def _guess_label(file: CsvFile, columns: list[int]) -> int:
    candidates = [column for column in columns if file.name(column).lower() in LABEL_NAMES]
    if not candidates:
        ends: dict[int, set[str]] = {columns[0]: set(), columns[-1]: set()}
        for _, cells in file.rows():  # all of them, since a file may be sorted by class
            for column, seen in ends.items():
                if len(seen) <= MAX_CLASSES:
                    seen.add(cells[column].strip())
        candidates = [column for column, seen in ends.items() if _look_like_classes(seen)]
    if len(candidates) != 1:
        raise BenchbedError(
            f"{file.path}: cannot tell which column holds the labels. "
            "Say so with --label first, --label last or --label NAME."
        )
    return candidates[0]


def _look_like_classes(cells: set[str]) -> bool:
    numeric = [cell.replace(",", ".") for cell in cells if is_number(cell)]
    if len(numeric) < len(cells) / 2:
        return True
    if len(cells) > 1 and all(re.fullmatch(r"0*10*", c) and len(c) == len(cells) for c in cells):
        return True  # one-hot, as text
    numbers = {float(cell) for cell in numeric if cell.count(".") < 2}
    whole = len(numbers) > 1 and all(number.is_integer() for number in numbers)
    return whole and max(numbers) - min(numbers) <= 2 * len(numbers)


def _one_hot_group(file: CsvFile, column: int, columns: list[int]) -> list[int]:
    """The columns at this end that hold a single 1 between them in each row, or just this one.
    As features, the others would give the label away."""
    if column not in (columns[0], columns[-1]) or len(file.head) < _ROWS_TO_TELL:
        return [column]
    group, ones = [], [0] * len(file.head)
    for other in (columns if column == columns[0] else columns[::-1])[:-1]:
        cells = _head(file, other)
        if len(cells) < len(ones) or not all(
            re.fullmatch(r"[01]([.,]0*(e\+0+)?)?", c) for c in cells
        ):
            break
        group.append(other)
        ones = [count + int(cell[0]) for count, cell in zip(ones, cells, strict=True)]
        if len(group) > 1 and set(ones) == {1}:
            return sorted(group)
    return [column]
