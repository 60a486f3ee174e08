"""Tells from an exception's type and message whether memory has run out."""

_SIGNS_OF_NO_MEMORY = (
    *("memoryerror", "out of memory", "resource_exhausted", "resourceexhausted"),
    *("can't allocate memory", "cannot allocate memory", "alloc_failed"),
)


def is_out_of_memory(error: BaseException) -> bool:
    text = " ".join(f"{type(error).__name__}: {error}".split()).lower()
    return any(sign in text for sign in _SIGNS_OF_NO_MEMORY)
