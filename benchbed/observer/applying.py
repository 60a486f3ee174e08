"""Applies levers to a program that runs by itself, for `benchbed.apply` and `watch --levers`."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module

from benchbed.observer.events import subscribe
from benchbed.observer.imports import ImportWatcher
from benchbed.observer.levers import Conditions, Lever, applied, pull, usable_cpus


def apply_levers(levers: list[Lever]) -> None:
    """Each is applied once the program imports its library."""
    new = [one for one in levers if one.name not in applied]
    applied.update(one.name for one in new)
    for library in {one.library for one in new}:
        own = [one for one in new if one.library == library]
        ImportWatcher([library], lambda _: None, lambda _, own=own: _begin(own))  # type: ignore[misc]


def _begin(levers: list[Lever]) -> None:
    conditions = Conditions(None, usable_cpus, has_fixed_threads=False, has_step_function=False)
    if levers[0].library == "keras":
        site = import_module("benchbed.observer.levers").Site(conditions)
    else:
        site = import_module("benchbed.observer.torch.site").TorchSite(conditions)
    site.decline = _tell
    for one in levers:
        if one.comes_first:
            one.apply(site)
    if later := [one for one in levers if not one.comes_first]:

        def end_first_step() -> None:
            site.end_first_step()
            pull(site, later)

        site.begin_first_step()
        _after_first_step(lambda: bool(site.optimizers), end_first_step)


def _after_first_step(has_optimizer: Callable[[], bool], then: Callable[[], None]) -> None:
    events = import_module("benchbed.observer.torch.events")
    waiting = ExitStack()

    def end(*_: object) -> None:
        waiting.close()
        then()

    def end_without_optimizer() -> None:
        if not has_optimizer():
            end()

    handlers = {events.updates.ended: end, events.backward.ended: end_without_optimizer}
    waiting.enter_context(subscribe(handlers))


def _tell(name: str, why: str) -> None:
    print(f"benchbed: the lever {name} is not applied: {why}.", file=sys.stderr, flush=True)
