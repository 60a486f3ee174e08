"""One model's training within a process: what it is, its samples, its losses and its weights."""

import math
from collections import deque
from collections.abc import Callable
from importlib import import_module
from typing import Any

from benchbed.observer.finder import Steps
from benchbed.observer.ranks import rank_and_ranks
from benchbed.observer.seen import SeenStep
from benchbed.observer.tally import Tally
from benchbed.observer.timeline.readings import (
    Pending,
    Readings,
    framework_of,
    readings_for,
    size_of,
    trained_tensors,
)
from benchbed.observer.timeline.stretches import Stretch

_FIRST_STEPS = 10
_EARLY_LOOKS = (3, 10, 60)  # at the weights, since a whole training may fit in one stretch
_STEPS_AT_A_TIME = 32
_MOST_LOSSES = 64  # of a stretch, that are kept as tensors
_LONGEST_LOOK_INTERVAL_S = 10.0
_LOSS_INTERVAL_S = 0.1  # on a GPU


class Training:
    """`facts` has the fields of `spec.timeline.Training`."""

    def __init__(self, steps: Steps, number: int, first: SeenStep) -> None:
        self.number = number
        self.step_count = 0
        self.steps_before = steps.count - 1  # of the process
        self.facts: dict[str, Any] = {"number": number, "steps_before": self.steps_before}
        self._steps = steps
        steps.loss_interval = 1
        self._first_steps: list[tuple[SeenStep, Stretch]] = []
        self._uncounted: list[SeenStep] = []
        self._tally: Tally | None = None
        self._losses: list[tuple[int, list[Any]]] = []  # of the open stretch, with their steps
        self._loss_stride = 1
        self._tokens: list[Any] = []
        self._waiting: deque[tuple[Pending, Stretch | None, Callable]] = deque()
        self._first_weights: list[float] | None = None
        self._next_look_s = 0.0
        self._on_device: Any = None  # something small, by which its memory is found
        self.readings = Readings()
        self._identify(first)
        self.rank_watch: Any = None
        if rank_and_ranks()[1] > 1:
            self.rank_watch = import_module("benchbed.observer.torch.ranks").RankWatch(steps)

    def document(self) -> dict[str, Any]:
        """Any thread may ask."""
        return self.facts | {"rank_facts": self.rank_watch and self.rank_watch.facts()}

    def _identify(self, step: SeenStep) -> None:
        weights = trained_tensors(self._steps.weights())
        tensors = [*weights[:1], *step.losses[:1]]
        framework = self._steps.best_informed().framework
        framework = framework or next(filter(None, map(framework_of, tensors)), "numpy")
        device = readings_for(framework).device_of(tensors[0]) if tensors else "cpu"
        self.readings = readings_for(framework, on_gpu=device == "gpu")
        self.facts |= {"framework": framework, "device": device}
        if weights:
            self.facts["parameters"] = sum(map(size_of, weights))
        if device == "gpu":
            self._on_device = min(weights or tensors, key=size_of)

    def add(self, step: SeenStep, stretch: Stretch) -> None:
        """Steps are counted some at a time, since code that has just run is much faster."""
        self.step_count += 1
        if self.rank_watch and not self._steps.are_over:
            self.rank_watch.end_step(step)
        if self.step_count in _EARLY_LOOKS and not self._steps.are_over:
            self._look_at_weights(stretch)
        if self._tally is None:
            self._keep_losses(self.step_count, step)
            self._first_steps.append((step, stretch))
            stretch.unread += 1
            if self.step_count == _FIRST_STEPS:
                self._settle()
            return
        self._uncounted.append(step)
        if len(self._uncounted) >= _STEPS_AT_A_TIME:
            self._count(stretch)

    def _count(self, stretch: Stretch) -> None:
        steps, self._uncounted = self._uncounted, []
        if not (steps and self._tally):
            return
        stretch.samples += self._tally.samples(steps, least=0)
        if self._counts_tokens and (tokens := self._tally.tokens(steps)) is not None:
            self._tokens.append(tokens)
        for number, step in enumerate(steps, self.step_count - len(steps) + 1):
            self._keep_losses(number, step)

    def uncounted_samples(self) -> int:
        """Those of the open stretch that it does not have yet. Any thread may ask."""
        return self._tally.samples(list(self._uncounted), least=0) if self._tally else 0

    def _keep_losses(self, number: int, step: SeenStep) -> None:
        if step.losses and (number % self._loss_stride == 0 or not self._losses):
            self._losses.append((number, step.losses))
            if len(self._losses) > _MOST_LOSSES and type(step.losses[0]) is not float:
                self._loss_stride *= 2
                del self._losses[1::2]

    def _settle(self) -> None:
        """The first steps show how to count. Until then, all of the model's calls are watched."""
        seen = [step for step, _ in self._first_steps]
        usual = seen[len(seen) // 3 :]
        steps = self._steps
        tally = self._tally = Tally(usual, None, steps.leader, whole=lambda _, value: int(value))
        place = tally.rule.place if tally.rule else None
        passes = [call.backward_pass for one in usual for call in place.calls(one)] if place else []
        calls = (
            sum(call.model == place.model for one in usual for call in one.calls) if place else 0
        )
        steps.has_one_call_a_pass = len(set(passes)) == calls == sum(len(s.losses) for s in usual)
        for finder in steps.finders:
            finder.watch_only(place.model if place else None)
        self._counts_tokens = tally.tokens(usual[-1:]) is not None
        for step, stretch in self._first_steps:
            # A model is found only during its first call, which may be after its first step began.
            stretch.unread -= 1
            counted = step if tally.can_count(step) else usual[0]
            stretch.samples += tally.samples((counted,), least=0)
            if self._counts_tokens and (tokens := tally.tokens((counted,))) is not None:
                self._read([tokens], stretch, _add_tokens)
        self._first_steps = []
        self.facts["batch_size"] = max(tally.usual_step(usual), default=None) or None
        self.facts["one_step"] = tally.describe(usual)
        if not steps.are_over or "models" not in self.facts:
            self._describe(seen[-1])

    def _describe(self, step: SeenStep) -> None:
        if not self._steps.are_over:
            self._identify(step)
        found = self._steps.best_informed().training()
        self.facts |= {"models": found.models, "optimizers": found.optimizers}

    def close(self, stretch: Stretch, is_current: bool) -> None:
        """`is_current` is false if the program has gone on to another model, or has ended."""
        self._count(stretch)
        if self._on_device is not None and self._tally:
            interval = int(_LOSS_INTERVAL_S * stretch.steps / max(stretch.seconds, 1e-9))
            self._steps.loss_interval = max(1, min(interval, self.step_count // 20))
        if self._losses:
            self._read_losses(stretch)
        if self._tokens:
            self._read([sum(self._tokens[1:], self._tokens[0])], stretch, _add_tokens)
            self._tokens = []
        if self._tally:
            self.facts["uncounted"] = self._tally.uncounted and self._tally.uncounted[0]
        if self._on_device is not None and (memory := self.readings.memory(self._on_device)):
            stretch.device_bytes = memory.in_use
            self.facts |= {"peak_device_bytes": memory.peak, "device_size_bytes": memory.size}
        if is_current:
            plan = self._steps.best_known_plan
            self.facts["planned_steps"] = plan and plan - self.steps_before
            self._look_at_weights(stretch)
        self.collect()

    def device_bytes(self) -> int | None:
        memory = None if self._on_device is None else self.readings.memory(self._on_device)
        return memory.in_use if memory else None

    def finish(self, last: Stretch | None) -> None:
        if self.rank_watch:
            self.rank_watch.collect()
            self.rank_watch.stop()
        if self._first_steps:
            self._settle()
        if last:
            self.close(last, is_current=False)

    def _look_at_weights(self, stretch: Stretch) -> None:
        finder = self._steps.best_informed()
        now_s = stretch.began_s + stretch.seconds
        is_due = now_s >= self._next_look_s or self.step_count in _EARLY_LOOKS
        if is_due and (weights := trained_tensors(self._steps.weights())):
            if "models" not in self.facts:
                self._describe(SeenStep())
            if pending := self.readings.sample(weights):
                self._waiting.append((pending, None, self._compare_weights(self.step_count)))
                self._next_look_s = now_s + min(now_s / 20, _LONGEST_LOOK_INTERVAL_S)
        if (rate := finder.learning_rate(is_cheap=not is_due)) is not None:
            self._read([rate], stretch, _set_learning_rate)

    def _compare_weights(self, step: int) -> Callable:
        def compare(_: None, numbers: list[float]) -> None:
            self._first_weights = self._first_weights or numbers
            self.facts["weights_are_finite"] = all(map(math.isfinite, numbers))
            self.facts["weights_seen_at"] = step
            self.facts.setdefault("weights_first_seen_at", step)
            if numbers != self._first_weights:
                self.facts["weights_moved"] = True

        return compare

    def _read_losses(self, stretch: Stretch) -> None:
        kept, self._losses = self._losses, []
        self._loss_stride = max(1, self._loss_stride // 2)

        def add_losses(_: Stretch, numbers: list[float]) -> None:
            parts = iter(numbers)
            losses = [(step, sum(next(parts, 0.0) for _ in own)) for step, own in kept]
            finite = [loss for _, loss in losses if math.isfinite(loss)]
            stretch.loss = sum(finite) / len(finite) if finite else None
            self.facts["loss_is_finite"] = math.isfinite(losses[-1][1])
            if len(finite) < len(losses):
                first = next(step for step, loss in losses if not math.isfinite(loss))
                self.facts.setdefault("not_finite_at", first)

        self._read([loss for _, own in kept for loss in own], stretch, add_losses)

    def _read(self, values: list[Any], stretch: Stretch, use: Callable) -> None:
        self.when_read(self.readings.numbers(values), stretch, use)

    def when_read(self, pending: Pending, stretch: Stretch, use: Callable) -> None:
        stretch.unread += 1
        self._waiting.append((pending, stretch, use))

    def collect(self) -> bool:
        """Use the readings that have arrived. False if some are still on their way."""
        while self._waiting:
            pending, stretch, use = self._waiting[0]
            if (numbers := pending()) is None:
                return False
            self._waiting.popleft()
            if numbers:
                use(stretch, numbers)
            if stretch:
                stretch.unread -= 1
        return True


def _add_tokens(stretch: Stretch, numbers: list[float]) -> None:
    stretch.tokens = (stretch.tokens or 0) + round(numbers[0])


def _set_learning_rate(stretch: Stretch, numbers: list[float]) -> None:
    stretch.learning_rate = numbers[0]
