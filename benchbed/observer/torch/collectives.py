"""The events of a rank's waits for the other ranks.

The patches are on the methods of a process group. `torch.compile` recognises the functions of
`torch.distributed` by their identity, so those must stay as they are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchbed.observer.events import Event, Source
from benchbed.observer.patches import Patches
from benchbed.observer.torch import private
from benchbed.observer.torch.untracing import untraced

_COLLECTIVES = ("all", "_all", "barrier", "broadcast", "gather", "reduce", "_reduce", "scatter")
_MESSAGES = ("send", "recv")


class _Collectives(Source):
    def __init__(self) -> None:
        super().__init__()
        self.called = Event(self)  # with whether it is between two ranks only, and its arguments
        self.wait_began = Event(self)
        self.wait_ended = Event(self)

    def install(self, patches: Patches) -> None:
        group = torch.distributed.ProcessGroup
        for name in list(vars(group)):
            if name.startswith(_COLLECTIVES + _MESSAGES):
                handler = partial(self._call, name.startswith(_MESSAGES))
                patches.wrap(group, name, untraced(handler))
        patches.wrap(torch.distributed.Work, "wait", untraced(self.wait_for_ranks))
        patches.wrap(*private.buffer_broadcast(), untraced(self.wait_for_ranks))

    def _call(self, is_message: bool, original: Callable, *given: Any, **named: Any) -> Any:
        self.called.publish(is_message, given[1:])
        return self.wait_for_ranks(original, *given, **named)

    def wait_for_ranks(self, original: Callable, *given: Any, **named: Any) -> Any:
        self.wait_began.publish()
        try:
            return original(*given, **named)
        finally:
            self.wait_ended.publish()


collectives = _Collectives()
