"""Pulls a case's levers on a user's code, in a worker."""

from collections.abc import Callable

from benchbed.backends.toolkit import Toolkit
from benchbed.observer.levers import Conditions, Lever, all_levers
from benchbed.probes.machine import allowed_cpus
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.levers import Offer, in_order, lever
from benchbed.spec.protocol import Job
from benchbed.subjects.user.blame import blamed
from benchbed.subjects.user.stepper import Stepper

_SETTINGS = {"trainer": "TrainingArguments(..., {})", "lightning": "Trainer(..., {})"}


class Levers:
    """Create it before the code builds anything. Call `pull` when the first step has ended."""

    def __init__(self, job: Job, toolkit: Toolkit) -> None:
        self._levers = [lever(name) for name in in_order(job.levers or [])]
        conditions = Conditions(
            on_gpu=job.case.on_gpu,
            count_cpus=lambda: len(allowed_cpus()),
            has_fixed_threads=job.has_fixed_threads,
            has_step_function=not job.command,
        )
        self.site = toolkit.site(conditions)
        for one in self._levers:
            if one.library not in ("keras", self.site.library):
                _refuse(one, f"it is for {one.library}")
            if one.comes_first:
                with blamed():
                    one.apply(self.site)

    def observe(self, runner: Stepper) -> None:
        """End the watching of the first step."""
        self.site.end_first_step()
        if runner.keras_dtypes():
            self.site.keras_model = runner.holder()

    def pull(self) -> None:
        wanted = []
        for one in self._levers:
            offer = self._offer(one)
            if offer.why_not and (one.comes_first or not offer.is_used):
                _refuse(one, offer.why_not)
            if not (one.comes_first or offer.is_used):
                wanted.append(one)
        with blamed():
            for one in wanted:
                one.apply(self.site)

    def wrap_step(self, run: Callable) -> Callable:
        for wrapper in self.site.step_wrappers:
            run = wrapper(run)
        return run

    def offers(self, names: list[str]) -> list[Offer]:
        """For the named levers, or else for all those of the code's library."""
        levers = [lever(name) for name in names]
        levers = levers or [one for one in all_levers().values() if one.library == self._library]
        return list(map(self._offer, levers))

    @property
    def _library(self) -> str | None:
        return self.site.library if self.site.keras_model is None else "keras"

    def _offer(self, one: Lever) -> Offer:
        site = self.site
        if one.library != self._library:
            return Offer(one.name, False, f"it is for {one.library}", "")
        argument = {"trainer": one.trainer_argument, "lightning": one.lightning_argument}
        lines = one.lines
        if given := argument.get(str(site.loop)):
            lines = _SETTINGS[str(site.loop)].format(given)
        return Offer(one.name, one.is_used(site), one.why_not(site), lines.format(site=site))


def _refuse(one: Lever, why: str) -> None:
    raise CaseFailed(Status.UNSUPPORTED, f"the lever {one.name} does not apply: {why}")
