"""Text as people save it, and quantities as people write them."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import charset_normalizer
import humanfriendly

from benchbed.spec.errors import BenchbedError

_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_32"]
_PREFIXES = "KMGTP"


def user_path(given: str | os.PathLike) -> Path:
    """With `~` expanded. As in a shell, `~old` stays as it is unless there is such a user."""
    return Path(os.path.expanduser(given))  # noqa: PTH111


def encoding_of(content: bytes, path: Path) -> str:
    # No limit on how unlike prose it may be, since it is numbers and code.
    match = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=99).best()
    if match is None or "\0" in str(match).rstrip("\0"):
        raise BenchbedError(f"{path}: not a text file, or UTF-16 without a byte-order mark")
    return match.encoding.replace("utf_8", "utf_8_sig")


def read_text(path: Path) -> str:
    """A file's text with plain newlines, in whichever encoding it was saved."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BenchbedError(f"cannot read {path}: {error.strerror}") from None
    text = content.decode(encoding_of(content, path))
    return re.sub(r"\r+\n|\r", "\n", text).rstrip("\x1a")


def parse_bytes(text: str) -> int:
    """`512MiB` and `512M` count in 1024s, `512MB` in 1000s."""
    is_decimal = text.strip().lower().endswith(("kb", "mb", "gb", "tb", "pb"))
    try:
        return humanfriendly.parse_size(text, binary=not is_decimal)
    except humanfriendly.InvalidSize:
        raise BenchbedError(f"{text!r} is not a size: write it like 512MiB or 2GiB") from None


def format_bytes(size: float, digits: int = 1) -> str:
    for power, prefix in reversed(list(enumerate(_PREFIXES, 1))):
        if abs(size) >= 1024**power:
            return f"{size / 1024**power:.{digits}f} {prefix}iB"
    return f"{size:.0f} bytes"


def format_seconds(seconds: float) -> str:
    for scale, unit in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")):
        if abs(seconds) >= scale * 0.9995:
            return f"{seconds:,.0f} s" if abs(seconds) >= 100 else f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns" if seconds else "0 s"


def format_count(count: float) -> str:
    """A whole number, or three significant figures where that would lose some."""
    return f"{count:,.0f}" if abs(count) >= 99.95 else f"{count:.3g}"


def plus_minus(half_width: float) -> str:
    return "over ±100%" if half_width > 1 else f"±{half_width:.{1 if half_width < 0.0995 else 0}%}"


def parse_share(name: str, given: float | str) -> float:
    """`3%` or 0.03."""
    text = str(given).strip()
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not 0 < value < (math.inf if text.endswith("%") else 1):
        raise BenchbedError(f"{name} cannot be {given!r}: write it like 3% or 0.03")
    return value


def printable(text: str) -> str:
    """One line, in which no control character can drive a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", " ", text)


def listed(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
