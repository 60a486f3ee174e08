"""Text as people save it, and quantities as people write them."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import charset_normalizer
import humanfriendly

from benchbed.spec.errors import BenchbedError

_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_32"]
_PREFIXES = "KMGTP"
_WIDEST_PLUS_MINUS = 0.2  # beyond this, an interval is too lopsided for one figure to describe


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


def format_bytes(size: float, digits: int | None = None) -> str:
    """With so many digits after the point, or else with three significant figures."""
    for power, prefix in reversed(list(enumerate(_PREFIXES, 1))):
        if abs(size) >= 1024**power:
            scaled = size / 1024**power
            number = format_ratio(scaled) if digits is None else f"{scaled:.{digits}f}"
            return f"{number} {prefix}iB"
    return f"{size:.0f} bytes"


def format_seconds(seconds: float) -> str:
    for scale, unit in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")):
        if abs(seconds) >= scale * 0.9995:
            return f"{seconds:,.0f} s" if abs(seconds) >= 100 else f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns" if seconds else "0 s"


def format_duration(seconds: float) -> str:
    """For times that may be long, as in 42.1 s, 12 min 5 s and 31 h 20 min."""
    if seconds < 120:
        return format_seconds(seconds)
    if seconds < 3599.5:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    return "{:,} h {} min".format(*divmod(round(seconds / 60), 60))


def format_count(count: float) -> str:
    """Three significant figures, as in 94,300, 12 and 0.0123."""
    if abs(count) >= 99.95:
        return f"{float(f'{count:.3g}'):,.0f}"
    return f"{count:.3g}"


def format_ratio(ratio: float) -> str:
    """Three significant figures with their trailing zeros, as in 1.00, 0.450 and 120."""
    return format_count(ratio) if abs(ratio) >= 99.95 else f"{ratio:#.3g}"


def half_width(low: float, high: float) -> float:
    """The relative half width of an interval that is symmetric on a log scale."""
    return math.sqrt(high / low) - 1


def plus_minus(width: float) -> str:
    return f"±{width:.1%}" if width < 0.0995 else f"±{width:,.0%}"


def format_interval(low: float, high: float, show: Callable[[float], str]) -> str:
    """A narrow interval as a percentage, and a wide one as a range of figures."""
    width = half_width(low, high)
    if width <= _WIDEST_PLUS_MINUS:
        return plus_minus(width)
    return f"{show(low)} to {show(high)}"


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


def joined(names: Sequence[str], most: int = 4) -> str:
    """Names as a sentence lists them: "a, b and c"."""
    if len(names) > most or len(names) < 2:
        return listed(names, most)
    return f"{', '.join(names[:-1])} and {names[-1]}"


def counted_names(names: Sequence[str], most: int = 3) -> str:
    """The same for names that may repeat: "2 × Adam and SGD"."""
    counted = [f"{count} × {name}" if count > 1 else name for name, count in Counter(names).items()]
    return joined(counted, most)
