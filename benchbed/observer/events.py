"""Events, and the patches that publish them.

A patch is in place only while one of its events has a subscriber. So code that nobody watches, such
as the timed steps of a `Step`, runs as it does without benchbed.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from benchbed.observer.patches import Patches

_on_fault: Callable[[Exception], None] | None = None


@contextmanager
def diverted_faults(handler: Callable[[Exception], None]) -> Iterator[None]:
    """The handler is given each exception in the observer's code, and the program never sees it."""
    global _on_fault
    earlier, _on_fault = _on_fault, handler
    yield
    _on_fault = earlier


def shielded(function: Callable, *arguments: Any) -> Any:
    """For the observer's work outside a handler. It gives None after a fault."""
    try:
        return function(*arguments)
    except Exception as error:
        if _on_fault is None:
            raise
        _on_fault(error)
        return None


class Source:
    """The patches behind some events."""

    def __init__(self) -> None:
        self.subscribers = 0
        self._patches = Patches()

    def install(self, patches: Patches) -> None:
        """Called when the first subscriber arrives."""

    def add_subscriber(self) -> None:
        self.subscribers += 1
        if self.subscribers == 1:
            self.install(self._patches)

    def remove_subscriber(self) -> None:
        self.subscribers -= 1
        if not self.subscribers:
            self._patches.undo()


class Event:
    """Its handlers are called in the order in which they subscribed."""

    def __init__(self, source: Source | None = None) -> None:
        self.source = source or Source()
        # A tuple, because a script may be suspended in one handler while others come and go.
        self.handlers: tuple[Callable, ...] = ()

    def publish(self, /, *arguments: Any, **keywords: Any) -> None:
        for handler in self.handlers:
            try:
                handler(*arguments, **keywords)
            except Exception as error:
                if _on_fault is None:
                    raise
                _on_fault(error)


def subscribe(handlers: Mapping[Event, Callable]) -> ExitStack:
    """Close the result, or use it in a `with` block, to unsubscribe."""
    subscriptions = ExitStack()
    for event, handler in handlers.items():
        event.handlers += (handler,)
        event.source.add_subscriber()
        subscriptions.callback(_unsubscribe, event, handler)
    return subscriptions


def _unsubscribe(event: Event, handler: Callable) -> None:
    event.handlers = tuple(other for other in event.handlers if other is not handler)
    event.source.remove_subscriber()


class FunctionCalls(Source):
    """`before` is given a call's arguments, and `after` its result and then its arguments.

    `untraced` marks a function so that the framework's compiler runs it as plain Python.
    """

    def __init__(self, owner: Any, name: str, untraced: Callable | None = None) -> None:
        super().__init__()
        self.before = Event(self)
        self.after = Event(self)
        self._owner = owner
        self._name = name
        self._untraced = untraced

    def install(self, patches: Patches) -> None:
        handler = self._untraced(self._call) if self._untraced else self._call
        patches.wrap(self._owner, self._name, handler)

    def _call(self, original: Callable, /, *arguments: Any, **keywords: Any) -> Any:
        self.before.publish(*arguments, **keywords)
        result = original(*arguments, **keywords)
        self.after.publish(result, *arguments, **keywords)
        return result


class NestedCalls(Source):
    """Like FunctionCalls, but `ended` also follows an exception, with None for the result."""

    def __init__(self, owner: Any, name: str) -> None:
        super().__init__()
        self.began = Event(self)
        self.ended = Event(self)
        self._owner = owner
        self._name = name

    def install(self, patches: Patches) -> None:
        patches.wrap(self._owner, self._name, self._call_through)

    def _call_through(self, original: Callable, /, *arguments: Any, **keywords: Any) -> Any:
        self.began.publish(*arguments, **keywords)
        result = None
        try:
            result = original(*arguments, **keywords)
            return result
        finally:
            self.ended.publish(result, *arguments, **keywords)
