"""What one untimed run of a user's code shows to a search for levers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchbed.analysis.lever_rounds import Combination
from benchbed.analysis.time_split import split_time
from benchbed.search.patches import Patch, write_patch
from benchbed.spec import BenchbedError, Case
from benchbed.spec.levers import Offer
from benchbed.subjects.base import Subject
from benchbed.supervisor.host import Host
from benchbed.supervisor.live import LiveWorker
from benchbed.supervisor.room import Room

_SAMPLED_S = 1.0


@dataclass
class Survey:
    offers: dict[str, Offer]
    description: str | None
    step_s: float
    prefetches: bool
    may_end: bool
    script: str | None  # the file that a patch's own lines go into
    project: Path
    pass_steps: int | None
    split: dict[str, Any] = field(default_factory=dict)  # as `profile` gives it
    host_syncs: list[str] = field(default_factory=list)

    @property
    def loading_share(self) -> float:
        phases = self.split.get("phases", ())
        return sum(one["share"] for one in phases if one["phase"] == "loading")

    def patch(self, combination: Combination, is_plain: bool = True) -> Patch | None:
        """None for a Step, and for a script that lies outside the project."""
        unknown = {name: Offer(name, False, None, "") for name in combination}
        offers = [(unknown | self.offers)[name] for name in combination]
        return write_patch(offers, self.script, self.project, is_plain) if offers else None


def survey_code(host: Host, plain: Case, allowed: list[str], worker: LiveWorker) -> Survey:
    opening = worker.open()
    if not opening.trains:
        raise BenchbedError("faster needs code that trains, and this step only predicts")
    worker.require_more_steps()  # the offers are made from the live model and optimiser
    offered = worker.call(Subject.offer_levers, allowed)
    survey = Survey(
        offers={offer.name: offer for offer in offered.levers},
        description=opening.description,
        step_s=worker.step_s,
        prefetches=opening.prefetches,
        may_end=opening.may_end,
        script=offered.script if opening.may_end else None,
        project=host.workspace.project,
        pass_steps=opening.pass_steps,
    )
    Room(host, plain).note_built(worker, opening.device_bytes, still_building=0)
    steps = worker.affordable(min(worker.block_steps(_SAMPLED_S), 1000), parts=2)
    if samples := worker.sample_time(steps):
        survey.split = split_time(samples, steps)
    if plain.on_gpu and (observation := worker.untimed_pass(Subject.observe)):
        survey.host_syncs = observation.host_syncs
    return survey
