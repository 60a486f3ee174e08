"""Text as people save it, and quantities as people write them."""

import codecs
import re
from pathlib import Path

from benchbed.spec.errors import BenchbedError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_PREFIXES = "KMGTP"


def encoding_of(start: bytes, path: Path) -> str:
    """The encoding of a file that begins with these bytes."""
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if b"\0" in start:
        raise BenchbedError(f"{path}: not a text file, or UTF-16 without a byte-order mark")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def read_text(path: Path) -> str:
    """A file's text with plain newlines, in whichever encoding it was saved."""
    try:
        content = path.read_bytes()
        text = content.decode(encoding_of(content, path))
    except OSError as error:
        raise BenchbedError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise BenchbedError(f"{path}: not readable as text ({error.reason})") from None
    return re.sub(r"\r+\n|\r", "\n", text).rstrip("\x1a")


def parse_bytes(text: str) -> int:
    """`512MiB` and `512M` count in 1024s, `512MB` in 1000s."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGTP])(IB|B|I)?|B)?", text.strip().upper())
    if not match:
        raise BenchbedError(f"{text!r} is not a size: write it like 512MiB or 2GiB")
    number, prefix, unit = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return round(float(number) * (1000 if unit == "B" else 1024) ** power)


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


def printable(text: str) -> str:
    """One line, in which no control character can drive a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", " ", text)
