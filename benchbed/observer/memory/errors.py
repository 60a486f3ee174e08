"""Reads from an exception's type and message whether memory has run out, and how much there was."""

import math
import re
from typing import Any

from benchbed.observer.memory.arrays import type_bytes

_SIGNS_OF_NO_MEMORY = (
    *("memoryerror", "out of memory", "resource_exhausted", "resourceexhausted"),
    *("can't allocate memory", "cannot allocate memory", "alloc_failed"),
)
_SIZE = r"(\d[\d,]*(?:\.\d*)?) ?(bytes|B|[KMGTPE]iB)"
# Only torch's message for a GPU has more than the request.
_FIGURES = {
    "requested": rf"allocat(?:e|ing) {_SIZE}",
    "card": rf"total capacity of {_SIZE}",
    "free": rf"of which {_SIZE} is free",
    "limit": rf"{_SIZE} allowed",
    "in_use": rf"{_SIZE} is allocated by PyTorch",
    "unused": rf"{_SIZE} is reserved by PyTorch but unallocated",
}
_TENSORFLOW_REQUEST = r"allocating tensor with shape ?\[([\d, ]*)\] and type (\w+)"
_TENSORFLOW_TYPES = {"float": "float32", "double": "float64", "half": "float16"}


def message_of(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def is_out_of_memory(error: BaseException) -> bool:
    text = message_of(error).lower()
    return any(sign in text for sign in _SIGNS_OF_NO_MEMORY)


def figures_in(message: str) -> dict[str, Any]:
    """In bytes, by the names of the fields of `spec.shortage.Shortage`."""
    figures = {}
    for name, pattern in _FIGURES.items():
        if found := re.search(pattern, message):
            power = "KMGTPE".find(found[2][0]) + 1
            figures[name] = round(float(found[1].replace(",", "")) * 1024**power)
    if found := re.search(_TENSORFLOW_REQUEST, message):
        values = math.prod(map(int, re.findall(r"\d+", found[1])))
        figures["requested"] = values * type_bytes(_TENSORFLOW_TYPES.get(found[2], found[2]))
    return figures
