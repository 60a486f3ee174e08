"""Reads the value of an axis or a setting, as it was typed in a flag, a file or Python."""

import os
import re
from collections.abc import Iterable
from typing import Any, Literal, get_args, get_origin

import msgspec

from benchbed.spec.backend import device_name
from benchbed.spec.case import Case
from benchbed.spec.errors import BenchbedError, unknown
from benchbed.spec.sweep import Sweep
from benchbed.spec.text import parse_bytes, parse_share

TYPES = {f.name: f.type for kind in (Case, Sweep) for f in msgspec.structs.fields(kind)}
PATH_SETTINGS = ("data", "init")


def axis_values(name: str, given: Any) -> list[Any]:
    if isinstance(given, str):
        values = [part for part in given.split(",") if part.strip()]
    else:
        values = list(given) if isinstance(given, Iterable) else [given]
    if name == "hidden" and len(values) > 1 and all(isinstance(v, int) for v in values):
        layers = "x".join(map(str, values))
        raise BenchbedError(
            f'hidden {values} is ambiguous: write "{layers}" for the layers of one model, '
            "or quote each width for a model each"
        )
    if not values:
        raise BenchbedError(f"{name} has no values")
    return list(dict.fromkeys(read_value(name, value) for value in values))


def read_value(name: str, given: Any) -> Any:
    if name in ("label", "drop") and isinstance(given, int | list | tuple):
        given = ",".join(map(str, [given] if isinstance(given, int) else given))
    value = given.item() if hasattr(given, "item") else given  # a NumPy scalar
    if isinstance(value, os.PathLike) or (name == "hidden" and type(value) is int):
        value = str(value)
    if isinstance(value, str) and name not in (*PATH_SETTINGS, "label", "drop"):
        value = _spelling(name, value.strip())
    try:
        value = msgspec.convert(value, TYPES[name], strict=False)
    except msgspec.ValidationError as error:
        if options := choices(TYPES[name]):
            raise unknown(name, given, options) from None
        expected = re.sub(r"`| \| null|, got .*", "", str(error)).lower()
        expected = expected.replace("float", "a number").replace("int", "a whole number")
        raise BenchbedError(f"{name} cannot be {given!r}: {expected}") from None
    if value is None:
        raise BenchbedError(f"{name} cannot be {given!r}")
    return value


def _spelling(name: str, text: str) -> Any:
    if name == "backend":
        return text if ":" in text else text.lower()
    if name in ("within", "target_accuracy") and text.endswith("%"):
        return parse_share(name, text)
    if name == "memory_limit":
        return parse_bytes(text)
    if name == "device":
        match = re.fullmatch(r"cpu|(gpu|cuda)(?::(\d{1,3}))?", text.lower())
        if not match:
            raise unknown("device", text, ["cpu", "gpu", "gpu:1"])
        return device_name(match[1] or "cpu", int(match[2] or 0))
    if name == "hidden":
        text = re.sub(r"\s*[x×]\s*", "x", text.lower())
        if not re.fullmatch(r"none|[1-9]\d{0,17}(x[1-9]\d{0,17})*", text):
            raise BenchbedError(f"hidden cannot be {text!r}: write widths like 300x100, or none")
    return re.sub(r"^\.(?=\d)", "0.", text.lower())


def choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for argument in get_args(annotation) for choice in choices(argument)]
