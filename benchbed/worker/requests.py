"""A request names a method in the worker. The method's annotations say how its arguments and its
result are read, so the two sides share one typed definition."""

import typing
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import msgspec

from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed


class Request(msgspec.Struct):
    owner: str  # the name of the method's class
    method: str
    arguments: list[msgspec.Raw]

    @classmethod
    def of(cls, method: Callable, *arguments: Any) -> "Request":
        owner, name = method.__qualname__.split(".")
        return cls(owner, name, [msgspec.Raw(msgspec.json.encode(one)) for one in arguments])

    def answer(self, owners: Mapping[str, object]) -> object:
        """A worker refuses what it does not know, since it would otherwise run another case."""
        try:
            method = getattr(owners[self.owner], self.method)
            types = [kind for name, kind in _types(method.__func__).items() if name != "return"]
            arguments = []
            for given, kind in zip(self.arguments, types, strict=True):
                arguments.append(msgspec.json.decode(given, type=kind))
        except (AttributeError, LookupError, ValueError) as error:
            reason = f"the worker's benchbed does not know this request ({error})"
            advice = "Install the same release for both."
            raise CaseFailed(Status.UNAVAILABLE, f"{reason}. {advice}") from None
        return method(*arguments)


def result_of(method: Callable, sent: Any) -> Any:
    return msgspec.convert(sent, _types(method)["return"])


_types: Callable[[Callable], dict[str, Any]] = cache(typing.get_type_hints)
