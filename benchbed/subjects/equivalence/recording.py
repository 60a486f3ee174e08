"""Records one run, in a worker: its first steps tensor by tensor, and then its curves.

In the first steps, a follower's gradients are measured and then replaced by the leader's. So every
step starts from the same weights, rounding does not build up, and the updates show the optimiser
alone.
"""

import math
import pickle
import random
import shutil
import sys
import time
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchbed.backends.toolkit import Toolkit
from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.protocol import Phase
from benchbed.spec.text import format_bytes
from benchbed.spec.training import (
    NOT_FINITE,
    ROUNDING,
    Replay,
    Schedule,
    Start,
    StepReadings,
    Trace,
)
from benchbed.subjects.base import Phases
from benchbed.subjects.equivalence.arrays import LeaderArrays, finite, norm, sample
from benchbed.subjects.equivalence.pairing import pair_weights
from benchbed.subjects.equivalence.ranks import OVERLAPPING
from benchbed.subjects.equivalence.schedules import keras_schedule
from benchbed.subjects.equivalence.seeding import SeedingWatch
from benchbed.subjects.equivalence.start import Weights
from benchbed.subjects.equivalence.state import StateWatch
from benchbed.subjects.user.stepper import Stepper

_UPDATES, _UPDATES_IF_LARGE = 5, 2
_LARGE_MODEL = 20e6  # trainable parameters
_MOST_FIRST_STEPS = 32  # gradients may accumulate over several steps
_LEAST_CURVE_STEPS, _MOST_CURVE_STEPS = 20, 500
_OVERTIME = 4  # times a curve's seconds, for a slow follower or for the fewest steps
_SHARE_FOR_SCHEDULE = 0.1  # of the curve's seconds
_STEPS_BETWEEN_LOOKS = 50
_LONGEST_SCHEDULE_S = 3.0
_LARGEST_WATCHED = 2**18  # numbers in the tensor whose update is measured in every step


class Recorder:
    """Create it before the user's code builds anything."""

    def __init__(self, replay: Replay, toolkit: Toolkit, seed: int, phase: Phases) -> None:
        self.probe = toolkit.probe(replay, seed)
        self._replay, self._leader = replay, replay.leader
        self._toolkit, self._seed, self._phase = toolkit, seed, phase
        self._arrays = LeaderArrays(replay.folder, is_leader=replay.leader is None)
        self._trace = Trace()
        self._seeding = SeedingWatch(self.probe)
        self._number = 0  # of the last step
        self._names: dict[int, str] = {}  # by the id of a tensor

    def record(self, runner: Stepper, steps_taken: int = 0) -> Trace:
        self._runner, self._weights, self._number = runner, Weights(runner), steps_taken
        trace = self._trace
        trace.trains, trace.first_step = runner.trains, steps_taken + 1
        trace.starts_late = steps_taken > 0 and not self.probe.has_withheld
        self.probe.withholds_updates = False
        self.probe.end_step()
        trace.draws.append(self._draws())
        with self._phase("compiling"):
            self._meet_ranks()
            state = StateWatch(self._weights, self._toolkit, self.probe)
            self._begin()
            self._schedulers = self.probe.schedulers()
            state.begin(weights_were_replaced=trace.start == Start.COPIED)
        self._take_first_steps()
        with self._phase("compiling"):
            trace.state_after_first_steps = trace.state_at_end = state.movements()
        self._take_curve(state)
        with self._phase("compiling"):
            # A script's end frees its objects, for which the last look during its steps stands.
            latest = trace.state_at_end if runner.has_ended else {}
            moved = state.movements().items()
            trace.state_at_end = {name: latest.get(name) if d is None else d for name, d in moved}
        trace.reseeded = self._seeding.repeats()
        trace.alike_in_workers = self.probe.alike_in_workers()
        trace.may_end = runner.may_end
        trace.ended_after = runner.ended_after
        trace.planned_steps = runner.planned_steps
        trace.is_first_steps_only = not self._replay.curve_seconds
        is_yardstick = self._leader and not self._replay.is_candidate
        if self._replay.curve_seconds and not (trace.ended_after or is_yardstick):
            with self._phase("compiling"):
                trace.schedule = self._schedule_ahead()
        return trace

    def _meet_ranks(self) -> None:
        """Every rank records, and the first one's trace stands for the job."""
        runner, trace = self._runner, self._trace
        self._arrays.saves = runner.rank == 0
        self._seeding.meet_ranks(runner)
        trace.has_batch_statistics = self.probe.begin(runner.holder())
        trace.input_sums = runner.gather(finite(self.probe.input_sum))
        trace.ranks = len(trace.input_sums)
        trace.samplers = sorted(self.probe.samplers)
        if trace.ranks == 1:
            return
        if len({str(seeds) for seeds in runner.gather(sorted(self.probe.sampler_seeds))}) > 1:
            trace.samplers.append(OVERLAPPING)
        weights = self._weights.now().values()
        is_split = any(hasattr(weight.tensor, "device_mesh") for weight in weights)
        own = [info.norm for info in self._weights.describe().values() if not info.is_state]
        if is_split or any(norms != own for norms in runner.gather(own)):
            reason = "its ranks hold different weights, as under FSDP or tensor parallelism"
            raise CaseFailed(Status.UNSUPPORTED, reason)

    def _schedule_ahead(self) -> Schedule | None:
        if self._runner.keras_dtypes():
            return keras_schedule(self._number)
        if self._schedulers is None:
            return None
        seconds = _SHARE_FOR_SCHEDULE * max(self._replay.curve_seconds, self._replay.script_seconds)
        seconds = min(seconds, _LONGEST_SCHEDULE_S)
        return self._schedulers.run_ahead(self._number, self._runner.pass_steps, seconds)

    def _begin(self) -> None:
        trace, weights, leader = self._trace, self._weights, self._leader
        trace.weights = weights.describe()
        trace.allows_tf32 = self.probe.switch_tf32_off()
        if leader is None:
            weights.renamed = {name: name for name in trace.weights}
            self._require_room()
            weights.save(self._arrays)
            return
        variation = self._replay.variation
        is_keras = all(weight.keras_variable is not None for weight in weights.now().values())
        is_port = self._replay.across_frameworks and self._replay.is_candidate
        names = pair_weights(trace.weights, leader.weights, by_name_alone=is_port)
        if names is None or (is_port and not is_keras):
            trace.is_paired, trace.start = False, Start.OWN
            return
        weights.renamed = names
        trace.weights = {names[name]: trace.weights[name] for name in names}
        trace.start = Start.OWN
        if not variation.keeps_own_start:
            trace.start = weights.follow(self._arrays, leader, trace.starts_late)
        if variation.weight_noise and not weights.disturb(variation):
            raise CaseFailed(Status.UNSUPPORTED, "its weights cannot be set")
        tensors = [weight.tensor for weight in weights.now().values()]
        if variation.in_float64 and (is_keras or not self.probe.compute_in_float64(tensors)):
            raise CaseFailed(Status.UNSUPPORTED, "it cannot be run in float64")

    def _trainable_numbers(self) -> int:
        weights = self._weights.now().values()
        return sum(math.prod(weight.tensor.shape) for weight in weights if weight.trainable)

    def _require_room(self) -> None:
        needed = 4 * self._trainable_numbers() * (1 + self._updates_wanted())
        if needed > shutil.disk_usage(self._replay.folder).free / 2:
            raise CaseFailed(
                Status.UNSUPPORTED,
                f"its weights and gradients take {format_bytes(needed)}, which is more than half "
                "of the free space for temporary files. Set TMPDIR to a larger disk",
            )

    def _updates_wanted(self) -> int:
        return _UPDATES_IF_LARGE if self._trainable_numbers() > _LARGE_MODEL else _UPDATES

    def _take_first_steps(self) -> None:
        trace, probe = self._trace, self.probe
        is_compared = trace.start != Start.OWN or self._weights.late_distance is not None
        self._names = {id(weight.tensor): name for name, weight in self._weights.now().items()}
        self._watched = self._watched_tensor() if trace.is_paired else None
        self._watched_values = self._read_watched()
        self._toolkit.take_scaler_counts()
        probe.on_gradient = self._exchange_gradient if is_compared else None
        before = self._samples() if is_compared else {}
        while self._runner.gather(self._wants_first_step())[0]:
            self._readings = step = StepReadings(self._number + 1)
            if not self._take_step():
                break
            trace.steps.append(step)
            trace.draws.append(self._draws())
            if is_compared and not trace.trains:
                self._read_outputs(step)
            elif is_compared:
                before = self._read_updates(step, before)
        probe.on_gradient = None
        if self._may_have_started_alike():
            trace.start = Start.SAME

        has_gradients = any(step.gradients for step in trace.steps)
        trace.used_leaders_gradients = has_gradients and not probe.has_unforced_update
        trace.skipped_updates = self._toolkit.take_scaler_counts()[1] > 0
        trace.has_gpu_generator = probe.has_gpu_generator
        trace.dropouts = sorted(probe.dropouts)
        if self._runner.keras_dtypes():
            trace.batches_a_step = getattr(self._runner.holder(), "steps_per_execution", 1)
        for key, settings in probe.settings.items():
            if key in self._names:
                trace.settings[self._names[key]] = settings
        trace.precision = self._lowest_precision()

    def _may_have_started_alike(self) -> bool:
        """For weights that were first seen after an update: whether the two versions' own updates
        are large enough to explain the distance between them."""
        distance, leader = self._weights.late_distance, self._leader
        if distance is None or not (leader and leader.steps and self._trace.steps):
            return False
        reach = 0.0
        for trace in (leader, self._trace):
            reach += math.hypot(*(update.norm for update in trace.steps[0].updates.values()))
        return distance <= reach

    def _wants_first_step(self) -> bool:
        steps = self._trace.steps
        if NOT_FINITE in self._trace.losses:
            return False
        if self._leader:
            return len(steps) < len(self._leader.steps)
        useful = 0
        for step in steps:
            has_moved = any(update.norm for update in step.updates.values())
            useful += bool(step.gradients or step.outputs or has_moved)
        return useful < self._updates_wanted() and len(steps) < _MOST_FIRST_STEPS

    def _exchange_gradient(self, tensor: Any, gradient: Any) -> NDArray | None:
        name = self._names.get(id(tensor))
        if name is None:
            return None
        key = f"gradient {self._readings.number} {name}"
        self._readings.gradients[name] = self._arrays.read(key, self._toolkit.to_host(gradient))
        leaders = None
        if self._leader and not self._replay.variation.keeps_own_gradients:
            leaders = self._arrays.load(key)
        if self._leader and leaders is None:
            self.probe.has_unforced_update = True
        return leaders

    def _samples(self) -> dict[str, NDArray]:
        samples = {}
        for name, weight in self._weights.now().items():
            if weight.trainable and self._trace.trains:
                samples[name] = sample(self._weights.values(weight))
        return samples

    def _read_updates(self, step: StepReadings, before: dict[str, NDArray]) -> dict[str, NDArray]:
        after = self._samples()
        for name in [name for name in after if name in before]:
            key = f"update {step.number} {name}"
            step.updates[name] = self._arrays.read(key, after[name] - before[name])
        return after

    def _read_outputs(self, step: StepReadings) -> None:
        for index, values in enumerate(self._runner.outputs(), 1):
            numbers = np.nan_to_num(sample(values), neginf=0)  # a masked logit is minus infinity
            step.outputs[str(index)] = self._arrays.read(f"output {step.number} {index}", numbers)

    def _take_curve(self, state: StateWatch) -> None:
        trace, leader, seconds = self._trace, self._leader, self._replay.curve_seconds
        if not (seconds and trace.trains and self._replay.variation.takes_curve):
            return
        if leader and trace.allows_tf32 != leader.allows_tf32:
            self.probe.restore_tf32()
        most_steps = _MOST_CURVE_STEPS
        if self._runner.may_end and self._replay.script_seconds:
            seconds = self._replay.script_seconds
            most_steps = sys.maxsize
        if leader:
            most_steps = len(leader.losses)
        if leader and leader.ended_after:  # one step more shows whether it ends there too
            most_steps = leader.ended_after - trace.first_step + 2
        began = time.perf_counter()
        while len(trace.losses) < most_steps and NOT_FINITE not in trace.losses[-1:]:
            may_overrun = leader or len(trace.losses) < _LEAST_CURVE_STEPS
            is_late = time.perf_counter() - began > seconds * (_OVERTIME if may_overrun else 1)
            if self._runner.gather(is_late)[0] or not self._take_step():
                return
            if self._runner.may_end and len(trace.losses) % _STEPS_BETWEEN_LOOKS == 0:
                trace.state_at_end = state.movements()

    def _take_step(self) -> bool:
        """False if the code has ended instead."""
        # Every step is seeded, so that an extra draw in one step does not change all the rest.
        seed = (self._seed * 1_000_003 + self._number + 1) % 2**32
        self.probe.step_seed = seed
        self._seeding.begin_step(seed, self._toolkit)
        phase: Phase = "running" if self._replay.without_compiler else "compiling"
        with self._phase(phase):
            done = self._runner.take(1)
        if self._runner.has_ended:
            return False
        self._number += 1
        self._seeding.end_step(self._number)
        if self._schedulers:
            # A Step ends after its scheduler's step, so the new rate is that of the next one.
            self._schedulers.note_step(self._number + (not self._runner.may_end))
        loss, learning_rate = self.probe.end_step()
        losses = self._runner.gather(float(done.losses[0]) if loss is None else loss)
        self._trace.losses.append(finite(sum(losses) / len(losses)))
        self._trace.step_draws.append(self._draws())
        self._trace.learning_rates.append(None if learning_rate is None else finite(learning_rate))
        before, after = self._watched_values, self._read_watched()
        self._trace.update_sizes.append(
            None if after is None or before is None else norm(after - before)
        )
        self._watched_values = after
        return True

    def _watched_tensor(self) -> str | None:
        if self._leader:
            return self._leader.watched
        sizes = {}
        for name, weight in self._weights.now().items():
            if weight.trainable and math.prod(weight.tensor.shape) <= _LARGEST_WATCHED:
                sizes[name] = math.prod(weight.tensor.shape)
        self._trace.watched = max(sizes, key=sizes.__getitem__, default=None)
        return self._trace.watched

    def _read_watched(self) -> Any:
        weight = self._weights.now().get(self._watched) if self._watched else None
        return None if weight is None else sample(self._weights.values(weight))

    def _draws(self) -> int:
        on_host = pickle.dumps((random.getstate(), np.random.get_state()))
        return zlib.crc32(on_host + self.probe.random_state())

    def _lowest_precision(self) -> str | None:
        seen = [self.probe.lowest_precision()]
        seen += [info.dtype for info in self._trace.weights.values() if not info.is_state]
        seen += self._runner.keras_dtypes()
        known = [name for name in seen if name in ROUNDING]
        lowest = max(known, key=ROUNDING.__getitem__, default="float32")
        is_hidden = seen[0] is None and not self._runner.keras_dtypes()
        return None if is_hidden and ROUNDING[lowest] <= ROUNDING["float32"] else lowest
