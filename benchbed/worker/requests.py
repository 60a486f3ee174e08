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
        arguments = self.read_arguments(owners)
        return getattr(owners[self.owner], self.method)(*arguments)

    def read_arguments(self, owners: Mapping[str, object]) -> list[Any]:
        """A worker refuses what it does not know, since it would otherwise run another case."""
        try:
            method = getattr(owners[self.owner], self.method)
            hints = _types(getattr(method, "__func__", method))
            types = [kind for name, kind in hints.items() if name != "return"]
            pairs = zip(self.arguments, types, strict=True)
            return [msgspec.json.decode(given, type=kind) for given, kind in pairs]
        except (AttributeError, LookupError, ValueError) as error:
            reason = f"the worker's benchbed does not know this request ({error})"
            advice = "Install the same release for both."
            raise CaseFailed(Status.UNAVAILABLE, f"{reason}. {advice}") from None


def result_of(method: Callable, sent: Any) -> Any:
    return msgspec.convert(sent, _types(method)["return"], str_keys=True)


_types: Callable[[Callable], dict[str, Any]] = cache(typing.get_type_hints)
