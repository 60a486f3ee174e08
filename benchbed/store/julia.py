"""Julia's `@time` and `CUDA.@time` lines, as people paste them under headings."""

import math
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchbed.spec import BenchbedError
from benchbed.spec.text import read_text

_NUMBER = r"\d+(?:[.,]\d+)?(?:e[-+]?\d+)?"
_TIMING = re.compile(rf"(.*?)(?<![^\s:=>|*`])({_NUMBER})\s*seconds?((?:\s*\([^()]*\))*)", re.I)
_LOOKS_TIMED = re.compile(r"\d\s*(sec|[mµμun]?s\b)|\bseconds\s*\(|allocations?:|gc time", re.I)
_BATCH = re.compile(r"batch[\s_-]*(?:size)?\s*[:=]?\s*(\d+(?:,\d{3})*)", re.I)
_DEVICE = re.compile(r"\b(cpu|gpu|cuda)\b", re.I)
_ALLOCATIONS = re.compile(
    rf"({_NUMBER})\s*([kmgtp]?)\s*(cpu|gpu)?\s*allocations?\s*:\s*({_NUMBER})\s*(?:bytes?|([kmgtp])i?b)",
    re.I,
)
_SHARE = re.compile(rf"<?({_NUMBER})\s*%\s*(gc|compilation|memmgmt) time(:.*recompilation)?", re.I)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_POWERS = " kmgtp"

Row = dict[str, Any]


def read_julia(path: Path, warn: Callable[[str], None]) -> list[Row]:
    rows: list[Row] = []
    above: Row = {}
    for number, raw in enumerate(read_text(path).split("\n"), 1):
        line = unicodedata.normalize("NFKC", _COLOUR.sub("", raw)).strip(" \t>`|\ufeff\u200b")
        if _LOOKS_TIMED.search(line) and not line.startswith("#"):
            try:
                rows.append(above | _timing(line.rstrip(" .*;")))
            except ValueError as error:
                warn(
                    f"{path}, line {number}: looks like a timing, but {error}: {raw.strip()[:100]}"
                )
        else:
            above = _heading(line, above)
    if not rows:
        raise BenchbedError(f"{path}: not a run, a pytest-benchmark file or a log of @time lines")
    return rows


def _heading(line: str, above: Row) -> Row:
    """A short line that is marked as a heading names a framework, a device or a batch size."""
    words = line.strip("#*_=-: ")
    found = _axes(words)
    name = _BATCH.sub("", _DEVICE.sub("", words)).strip(" ()[],:-/").removesuffix(" on").strip()
    marked = line.startswith(("#", "**")) or line.endswith(":") or bool(found)
    if not name:
        return above | found
    short = len(name.split()) <= 3 and "@" not in name
    if short and (marked or re.fullmatch(r"[A-Z][\w.]*\w", name)):
        return {"backend": name} | found
    return above


def _axes(text: str) -> Row:
    found: Row = {}
    if device := _DEVICE.search(text):
        found["device"] = "cpu" if device[1].lower() == "cpu" else "gpu"
    if batch := _BATCH.search(text):
        found["batch_size"] = int(batch[1].replace(",", ""))
    return found


def _timing(line: str) -> Row:
    match = _TIMING.fullmatch(line)
    if not match or _LOOKS_TIMED.search(match[1]):
        raise ValueError("it is not of the form `1.5 seconds (...)`")
    label, seconds = match[1], _number(match[2])
    if re.search(r"\d $", _BATCH.sub("", label)) and re.match(r"\d{3}\b", match[2]):
        raise ValueError("a space splits its number")
    row = _axes(label) | {"train_s": seconds}
    if name := _BATCH.sub("", _DEVICE.sub("", label)).strip(" \t:,-*|`"):
        row["name"] = name
    for part in filter(str.strip, re.split(r"[()]|,\s+|;", match[3])):
        row |= _detail(part.strip(), seconds)
    return row


def _detail(part: str, seconds: float) -> Row:
    if match := _ALLOCATIONS.fullmatch(part):
        count, multiple, place, size, unit = (text.lower() for text in match.groups(""))
        prefix = "device_" if place == "gpu" else ""
        return {
            f"{prefix}allocs": round(_number(count) * 1000 ** _POWERS.index(multiple or " ")),
            # Old Julia wrote MB for MiB.
            f"{prefix}alloc_bytes": round(_number(size) * 1024 ** _POWERS.index(unit or " ")),
        }
    if match := _SHARE.fullmatch(part):
        share = _number(match[1]) / 100
        return {
            "gc": {"gc_share": share, "gc_s": share * seconds},
            "compilation": {"compile_s": share * seconds},
        }.get(match[2].lower(), {})
    if re.fullmatch(r"\d+ lock conflicts?", part, re.I):
        return {}
    raise ValueError(f"{part!r} cannot be read")


def _number(text: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"the comma in {text} may mark decimals or thousands")
    if not math.isfinite(number := float(text.replace(",", "."))):
        raise ValueError(f"{text} is out of range")
    return number
