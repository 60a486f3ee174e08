"""Accounts for each moment of a process. All but `_write` runs on the thread that trains.

The wait for batches is timed exactly. The other parts of the wall clock come from samples of the
stack. What the loop does in every step is training, and a pause that nothing explains is `other`.
"""

import copy
import gc
import os
import platform
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from benchbed.observer.finder import Steps
from benchbed.observer.memory.errors import is_out_of_memory
from benchbed.observer.memory.growth import Growth
from benchbed.observer.memory.shortage import STEPS_WITH_LEVELS, Circumstances
from benchbed.observer.places import is_users
from benchbed.observer.program import FRAMEWORKS
from benchbed.observer.ranks import (
    announced_rank,
    is_about_child,
    is_about_lost_peer,
    rank_and_ranks,
)
from benchbed.observer.seen import SeenStep
from benchbed.observer.timeline.background import Background, Samples
from benchbed.observer.timeline.journal import Journal, host_token
from benchbed.observer.timeline.memory import HostMemory
from benchbed.observer.timeline.readings import trained_tensors
from benchbed.observer.timeline.stacks import (
    CHECKPOINTS,
    COMPILING,
    DATA,
    DEBUGGER,
    EVALUATION,
    MODEL,
    TIMED_DATA,
    line_of,
)
from benchbed.observer.timeline.stretches import Stretch, Stretches
from benchbed.observer.timeline.training import Training

OTHER, START_UP = "other", "start-up"
_NAMED_PARTS = (COMPILING, CHECKPOINTS, EVALUATION, DATA)
_PAUSE_FACTOR, _LEAST_PAUSE_S = 2, 0.02
_PACE_OF_USUAL = 1.1  # by which the usual step's time follows each step
_SLOWER = 1.3
_LONGEST_UNSAMPLED_S = 0.25
_MOST_TRAININGS = 100
_FEWEST_STEPS = 3  # of a training. A GAN's second network appears sooner
_GROWTH_BYTES = 4 * 2**20
_LOOK_TO_COST = 500
_LONGEST_ENDING_S = 1.0
_MOST_RECOMPILES = 20


class Recorder:
    def __init__(self, steps: Steps, settings: dict[str, Any], fail: Callable) -> None:
        self._steps = steps
        self._origin = settings["origin"]
        self._journal = Journal(Path(settings["folder"]))
        self._writing = threading.Lock()
        self._stretches = Stretches()
        self._stretch: Stretch | None = None
        self._trainings: list[Training] = []
        self._memory = HostMemory()
        self._growth = Growth()
        self._circumstances = Circumstances()
        self._circumstances.steps = lambda: steps.count
        self._circumstances.weights = lambda: trained_tensors(steps.weights())
        self._level_at_look = self._next_growth_look_s = 0.0
        self._last_end_s = 0.0
        self._usual_s = self._pace_s = 0.0
        self._calls = self._usual_calls = 0
        self._progress: Any = None
        self._last_loss: Any = None
        self._gc_s = self._gc_began = 0.0
        self._state: dict[str, Any] = {"launch": settings["launch"], "pid": os.getpid()}
        self._state |= {"host": host_token(), "program": settings.get("name") or _program_name()}
        self._background = Background(steps, self._journal, self._tick, self._is_device_busy, fail)

    def _now_s(self) -> float:
        return time.monotonic() - self._origin

    def end_step(self, step: SeenStep) -> None:
        now_s = time.monotonic() - self._origin
        seconds = now_s - self._last_end_s
        stretch = self._stretch
        if stretch is None or (step.begins_training and self._may_begin_training()):
            self._begin_training(step, now_s)
            return
        training = self._trainings[-1]
        width_s = self._stretches.seconds
        if seconds >= width_s and stretch.steps:  # a long pause gets a stretch of its own
            stretch = self._close_stretch()
        stretch.steps += 1
        stretch.seconds += seconds
        if seconds > stretch.longest_s:
            stretch.longest_s = seconds
            self._background.longest_pause_s = max(self._background.longest_pause_s, seconds)
        if self._gc_s:
            stretch.gc_s += self._gc_s
            self._gc_s = 0.0
        self._last_end_s = now_s
        self._last_loss = step.losses[-1] if step.losses else None
        self._account(step, seconds, stretch)
        training.add(step, stretch)
        if training.step_count <= STEPS_WITH_LEVELS:
            self._note_level(training)
        if stretch.seconds >= width_s:
            self._close_stretch()

    def _is_device_busy(self) -> bool:
        return bool(self._trainings) and self._trainings[-1].readings.is_busy(self._last_loss)

    def _account(self, step: SeenStep, seconds: float, stretch: Stretch) -> None:
        """Most steps have no sample and no pause, and must cost next to nothing."""
        background = self._background
        explained_s, in_model_s = step.input_wait_s, 0.0
        stretch.parts[DATA] = stretch.parts.get(DATA, 0.0) + explained_s
        if background.samples:
            sampled_s, in_model_s = self._add_samples(stretch)
            explained_s += sampled_s
        calls = self._steps.model_calls - self._calls
        self._calls += calls
        earlier = self._progress
        if earlier is not None:
            self._progress = self._trainings[-1].readings.mark_progress()
        rest_s, usual_s = seconds - explained_s, self._usual_s or seconds
        if rest_s <= _PAUSE_FACTOR * usual_s or rest_s <= usual_s + _LEAST_PAUSE_S:
            self._usual_calls = calls
        elif calls > self._usual_calls and self._steps.leader.framework != "torch":
            stretch.add_part(EVALUATION, rest_s - usual_s)  # compiled calls that took no gradient
        elif (pause_s := rest_s - max(usual_s, in_model_s)) > 0:
            stretch.add_part(OTHER, pause_s)
            if pause_s < _LONGEST_UNSAMPLED_S:  # it may have been something that was missed
                background.look_closely(pause_s)
            if earlier and self._progress:
                self._discount_backlog(earlier, seconds, pause_s, stretch)
        # It rises slowly, so that no pause moves it far.
        if rest_s > usual_s:
            self._usual_s = (
                usual_s * _PACE_OF_USUAL if rest_s > usual_s * _PACE_OF_USUAL else rest_s
            )
        else:
            self._usual_s = rest_s if rest_s > usual_s / 2 else usual_s / 2 + 1e-6

    def _add_samples(self, stretch: Stretch) -> tuple[float, float]:
        """Gives the seconds that they explain, and those that they show inside the model."""
        explained_s = in_model_s = 0.0
        for activity, spent_s in self._background.take_samples().items():
            if activity.kind in _NAMED_PARTS:
                stretch.add_part(activity.kind, spent_s)
                if activity.is_loading:  # an evaluation's batches, whose wait was timed too
                    stretch.add_part(DATA, -spent_s)
                else:
                    explained_s += spent_s
            elif activity.kind == MODEL:
                in_model_s += spent_s
            if activity.kind not in (COMPILING, CHECKPOINTS, EVALUATION, DEBUGGER):
                stretch.lines[activity.line] = stretch.lines.get(activity.line, 0.0) + spent_s
        return explained_s, in_model_s

    def _discount_backlog(
        self, earlier: Any, seconds: float, pause_s: float, stretch: Stretch
    ) -> None:
        """The host runs ahead of a GPU. Its waits for the earlier steps count as training."""

        def discount(_: Stretch, on_device_s: list[float]) -> None:
            stretch.add_part(OTHER, -min(pause_s, max(0.0, seconds - on_device_s[0])))

        training = self._trainings[-1]
        pending = training.readings.device_seconds(earlier, self._progress)
        training.when_read(pending, stretch, discount)

    def _may_begin_training(self) -> bool:
        if len(self._trainings) >= _MOST_TRAININGS:
            self._trainings[-1].facts["has_later_models"] = True
            return False
        return self._trainings[-1].step_count >= _FEWEST_STEPS

    def _begin_training(self, step: SeenStep, now_s: float) -> None:
        """Its first stretch is its first step, with all the time that went before."""
        background = self._background
        background.thread = threading.get_ident()
        background.reader.note_loop(sys._getframe())
        before = _parts_of(background.take_samples())
        if self._trainings:
            after = {part: before[part] for part in (EVALUATION, CHECKPOINTS) if part in before}
            self._finish_training(after)
        else:
            self._begin_process()
        began_s = min(now_s, self._last_end_s)
        training = Training(self._steps, len(self._trainings), step)
        self._trainings.append(training)
        stretch = self._stretch = Stretch(training.number, 1, began_s, 1, now_s - began_s)
        stretch.parts[COMPILING] = min(before.get(COMPILING, 0.0), stretch.seconds)
        stretch.parts[START_UP] = stretch.seconds - stretch.parts[COMPILING]
        self._last_end_s = now_s
        self._usual_s = self._gc_s = 0.0
        self._calls = self._steps.model_calls
        training.add(step, stretch)
        following = self._close_stretch()
        # Finding the model takes a while, which is no part of the second step.
        own_s = self._now_s() - now_s
        stretch.seconds += own_s
        stretch.parts[START_UP] += own_s
        self._last_end_s = following.began_s = now_s + own_s
        background.take_samples()
        background.not_before = time.monotonic()
        self._write()

    def _begin_process(self) -> None:
        versions = {"python": platform.python_version()}
        for name in (*FRAMEWORKS, "keras", "numpy"):
            if version := getattr(sys.modules.get(name), "__version__", None):
                versions[name] = str(version)
        rank, ranks = rank_and_ranks()
        self._state |= {"versions": versions, "rank": rank, "ranks": ranks}
        gc.callbacks.append(self._time_collection)
        # A subclass of `Process` with a `run` of its own may end without `atexit`'s functions.
        processes = sys.modules.get("multiprocessing")
        if processes and processes.parent_process():
            import_module("multiprocessing.util").Finalize(
                None, self._steps.end_program, exitpriority=0
            )

    def _finish_training(self, parts_after: dict[str, float]) -> None:
        training, stretch = self._trainings[-1], self._stretch
        assert stretch
        self._steps.leader.add_late_samples(stretch)
        training.finish(stretch if stretch.steps else None)
        if stretch.steps:
            self._keep(stretch)
        self._stretch = None
        training.facts["after"] = parts_after
        self._last_end_s += sum(parts_after.values())

    def _close_stretch(self) -> Stretch:
        """Gives the next one."""
        stretch, training = self._stretch, self._trainings[-1]
        assert stretch
        self._steps.leader.add_late_samples(stretch)
        if training.step_count < 100:
            self._background.reader.note_loop(sys._getframe())
        training.close(stretch, is_current=True)
        for earlier in self._trainings[-2:-1]:
            earlier.collect()
        self._note_recompiles(training)
        self._note_pace(stretch)
        self._progress = self._progress or training.readings.mark_progress()
        following = Stretch(training.number, stretch.first_step + stretch.steps, self._last_end_s)
        self._stretch = following
        self._keep(stretch)
        self._note_level(training)
        self._look_for_growth(stretch, training)
        return following

    def _note_level(self, training: Training) -> None:
        on_device = training.device_bytes()
        self._circumstances.on_gpu = on_device is not None
        self._circumstances.note_level(self._steps.count, on_device or self._memory.read()[1])

    def _note_pace(self, stretch: Stretch) -> None:
        """Steps that have just become slower get more samples, by which to name their line."""
        if stretch.steps > 1:
            step_s = stretch.seconds / stretch.steps
            if step_s > _SLOWER * (self._pace_s or step_s):
                self._background.look_closely(stretch.seconds / 10)
            self._pace_s = 0.9 * (self._pace_s or step_s) + 0.1 * step_s

    def _keep(self, stretch: Stretch) -> None:
        stretch.rss_bytes, stretch.held_bytes = self._memory.read()
        self._stretches.add(stretch)

    def _time_collection(self, phase: str, _: dict) -> None:
        if phase == "start":
            self._gc_began = time.perf_counter()
        elif self._gc_began:
            self._gc_s += time.perf_counter() - self._gc_began

    def _note_recompiles(self, training: Training) -> None:
        if (framework := training.facts["framework"]) in FRAMEWORKS:
            module = import_module(f"benchbed.observer.{framework}.recompiles")
            if found := [one for one in module.compilations().take() if one.cause != "first"]:
                latest = [*training.facts.get("recompiles", []), *(one._asdict() for one in found)]
                training.facts["recompiles"] = latest[-_MOST_RECOMPILES:]

    def _look_for_growth(self, stretch: Stretch, training: Training) -> None:
        level = (stretch.held_bytes or 0) + (stretch.device_bytes or 0)
        self._level_at_look = min(self._level_at_look, level) or level
        began_s = self._now_s()
        if level < self._level_at_look + _GROWTH_BYTES or began_s < self._next_growth_look_s:
            return
        self._level_at_look = level
        if found := self._growth.look(sys._getframe(), self._steps.count):
            training.facts["growing"] = found
        self._next_growth_look_s = began_s + _LOOK_TO_COST * min(self._now_s() - began_s, 0.02)

    def end(self) -> None:
        """The program is over, so waiting for its last numbers delays no step."""
        if self._trainings:
            self._add_unfinished_step()
            after = _parts_of(self._background.take_samples())
            self._finish_training(after)
            deadline = time.monotonic() + _LONGEST_ENDING_S
            while not self._trainings[-1].collect() and time.monotonic() < deadline:
                time.sleep(0.005)
        elif rank := announced_rank() or rank_and_ranks()[0]:
            self._state["rank"] = rank
        self._state["has_ended"] = True
        self._state["error"] = _describe_error(self._steps.error)
        if self._steps.error and is_out_of_memory(self._steps.error):
            with suppress(Exception):  # a process without memory may fail again
                self._state["error"]["shortage"] = self._circumstances.of_error(self._steps.error)
        self.stop()
        if self._trainings or self._steps.model_calls or self._state["error"]:
            self._write()

    def _add_unfinished_step(self) -> None:
        """Where a step ends as the next one begins, the last one is given the usual time."""
        training, stretch = self._trainings[-1], self._stretch
        if stretch and self._steps.count > training.steps_before + training.step_count:
            seconds = min(self._usual_s, self._now_s() - self._last_end_s)
            stretch.steps += 1
            stretch.seconds += seconds
            self._last_end_s += seconds
            training.add(self._steps.current, stretch)

    def stop(self, because: str | None = None) -> None:
        self._background.is_stopped = True
        if self._time_collection in gc.callbacks:
            gc.callbacks.remove(self._time_collection)
        if because:
            self._state["why_stopped"] = because
            self._write()

    def _tick(self) -> None:
        if self._trainings:
            self._memory.look_at_helpers()
        if self._trainings or self._steps.model_calls:
            self._write()

    def _write(self) -> None:
        with self._writing:
            background = self._background
            state = self._state | {"seen_s": self._now_s(), "written": time.time()}
            state["trainings"] = [one.document() for one in list(self._trainings)]
            state["since_last_step"] = _parts_of(dict(background.samples))
            state["stalls"] = list(background.stalls)
            state["rss_bytes"] = self._memory.read()[0]
            state["model_calls"] = self._steps.model_calls
            closed, current = self._stretches.closed, copy.copy(self._stretch)
            if current:
                current.samples += self._trainings[-1].uncounted_samples()
            self._journal.write(closed, current, state)


def _parts_of(samples: Samples) -> dict[str, float]:
    parts: dict[str, float] = {}
    for activity, seconds in samples.items():
        kind = DATA if activity.kind == TIMED_DATA else activity.kind
        if kind in _NAMED_PARTS:
            parts[kind] = parts.get(kind, 0.0) + seconds
    return parts


def _program_name() -> str:
    main = sys.modules["__main__"]
    name = getattr(getattr(main, "__spec__", None), "name", None)
    file = getattr(main, "__file__", None) or sys.argv[0]
    return (name and name.removesuffix(".__main__")) or Path(file).name.strip("-") or "python"


def _describe_error(error: BaseException | None) -> dict[str, Any] | None:
    """Its message stays out of the files, since it may hold a secret."""
    if error is None:
        return None
    frames = list(traceback.walk_tb(error.__traceback__))
    users = [entry for entry in frames if is_users(entry[0].f_code.co_filename)]
    return {
        "kind": type(error).__name__,
        "line": line_of(*(users or frames)[-1]) if frames else None,
        "is_out_of_memory": is_out_of_memory(error),
        "is_in_script": bool(users) and 'File "' not in str(error),
        "follows_other_rank": is_about_lost_peer(str(error)) or is_about_child(error),
    }
