"""Pulls a case's levers on a user's code, in a worker."""

import sys
from collections.abc import Callable
from pathlib import Path

from benchbed.backends.toolkit import Toolkit
from benchbed.observer.levers import (
    Conditions,
    Lever,
    all_levers,
    applied,
    pull,
    refuse,
    usable_cpus,
)
from benchbed.observer.places import is_users, original_path
from benchbed.spec.levers import Offer, Offers, are_rivals, in_order, lever
from benchbed.spec.protocol import Job
from benchbed.subjects.user.blame import blamed
from benchbed.subjects.user.stepper import Stepper


class Levers:
    """Create it before the code builds anything. Call `pull` when the first step has ended."""

    def __init__(self, job: Job, toolkit: Toolkit) -> None:
        self._levers = [lever(name) for name in in_order(job.levers or [])]
        conditions = Conditions(
            on_gpu=job.case.on_gpu,
            count_cpus=usable_cpus,
            has_fixed_threads=job.has_fixed_threads,
            has_step_function=not job.command,
        )
        self.site = toolkit.site(conditions)
        with blamed():
            for one in self._levers:
                if one.library not in ("keras", self.site.library):
                    refuse(one.name, f"it is for {one.library}")
                if one.comes_first:
                    one.apply(self.site)

    def observe(self, runner: Stepper) -> None:
        """End the watching of the first step."""
        self.site.end_first_step()
        if runner.keras_dtypes():
            self.site.keras_model = runner.holder()

    def pull(self) -> None:
        with blamed():
            for one in self._levers:
                why_not = self._offer(one).why_not
                if why_not and (one.comes_first or one.library != self._library):
                    refuse(one.name, why_not)
            pull(self.site, [one for one in self._levers if not one.comes_first])

    def wrap_step(self, run: Callable) -> Callable:
        for wrapper in self.site.step_wrappers:
            run = wrapper(run)
        return run

    def offers(self, names: list[str]) -> Offers:
        """For the named levers, or else for all those of the code's library."""
        levers = [lever(name) for name in names]
        levers = levers or [one for one in all_levers().values() if one.library == self._library]
        main = getattr(sys.modules["__main__"], "__file__", None) or ""
        script = original_path(str(Path(main).absolute())) if main and is_users(main) else None
        return Offers(list(map(self._offer, levers)), script)

    @property
    def _library(self) -> str | None:
        return self.site.library if self.site.keras_model is None else "keras"

    def _offer(self, one: Lever) -> Offer:
        site = self.site
        if one.library != self._library:
            return Offer(one.name, False, f"it is for {one.library}", "")
        is_used = one.name in applied or one.is_used(site)
        rivals = [name for name in applied if name != one.name and are_rivals(one.name, name)]
        why_not = f"the code applies {rivals[0]}" if rivals else one.why_not(site)
        return Offer(one.name, is_used, why_not, one.lines.format(site=site), one.edits(site))
