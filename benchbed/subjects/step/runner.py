"""A user's step, built for one case and taken in blocks."""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from numbers import Real
from time import perf_counter
from typing import Any

from benchbed.backends.toolkit import Toolkit
from benchbed.observer.losses import keep
from benchbed.spec import Case, Status
from benchbed.spec.errors import CaseFailed
from benchbed.spec.step import Step
from benchbed.spec.text import listed
from benchbed.subjects.base import Done
from benchbed.subjects.step.counting import InferredSamples, StatedCount
from benchbed.subjects.step.feed import Feed
from benchbed.subjects.step.loading import declare, declared_values, seed_host
from benchbed.subjects.user.blame import blamed
from benchbed.subjects.user.stepper import Stepper, now


def seed_everything(toolkit: Toolkit, seed: int) -> None:
    seed_host(seed)
    if keras := sys.modules.get("keras"):
        keras.utils.set_random_seed(seed)
    toolkit.seed(seed)


def _require_function(step: Step) -> None:
    kind, form = type(step.run).__name__, "benchbed.Step(step, model)"
    if not callable(step.run):
        reason = f"Step was given a {kind} to run. Give it the function itself, uncalled: {form}"
        raise CaseFailed(Status.CRASHED, reason)
    is_model = hasattr(step.run, "parameters") or hasattr(step.run, "trainable_variables")
    if is_model and inspect.isfunction(step.weights):
        # A module may itself be the step, beside a function that returns the weights. Without
        # batches, such a step takes no arguments. With batches, that function must take none.
        if step.batches is None:
            called_bare = getattr(step.run, "forward", step.run)
        else:
            called_bare = step.weights
        try:
            inspect.signature(called_bare).bind()
        except TypeError:
            reason = f"Step was given the model ({kind}) first. The function comes first: {form}"
            raise CaseFailed(Status.CRASHED, reason) from None


class Runner(Stepper):
    def __init__(self, function: Callable, case: Case, toolkit: Toolkit) -> None:
        self.case, self.toolkit = case, toolkit
        seed_everything(toolkit, case.seed)
        with blamed():
            step = function(**_arguments(function, case, toolkit))
        if not isinstance(step, Step):
            kind = type(step).__name__
            raise CaseFailed(Status.CRASHED, f"{case.subject} returns {kind}, not a benchbed.Step")
        _require_function(step)
        self.step, self.trains = step, step.trains
        self.block_losses: list[Any] = []  # while a block is being taken
        self._loss_type: type | None = None
        has_batches = step.batches is not None
        with blamed():
            self.feed = None if step.batches is None else Feed(step.batches)

        declared = declare("", function)
        self.has_batch_size = "batch_size" in [*declared.axes, *declared.parameters]
        self.inferred: InferredSamples | None = None
        self._stated: dict[str, StatedCount] = {}
        for name, given in (("samples", step.samples), ("tokens", step.tokens)):
            if given is not None:
                self._stated[name] = StatedCount(name, given, has_batches)
        if step.samples is None:
            batch_size = case.batch_size if self.has_batch_size else None
            self.inferred = InferredSamples(batch_size, has_batches)
        self._counts_batches = any(count.function for count in self._stated.values())
        # If work goes on in the background, stopping the clock between steps would hide it.
        self.works_in_background = toolkit.is_asynchronous()

    @property
    def pass_steps(self) -> int | None:
        return self.feed.pass_steps if self.feed else None

    def holder(self) -> Any:
        return self.step.weights

    def take(self, steps: int, to_end_of_pass: bool = False) -> Done:
        """Take steps and wait for them. Without training, each loss is 0.

        The clock covers fetching the batches, the steps, and the wait for the device.
        """
        feed, run = self.feed, self.step.run
        tally = _Tally(self._stated)
        losses = self.block_losses = []
        ends_pass = False
        waited_before = feed.waited_s if feed else 0
        with blamed():
            began = now()
            for _ in range(steps):
                if feed:
                    batch = feed.take()
                    self._count(batch, feed.position == 1, tally)
                    result = run(batch)
                else:
                    result = run()
                losses.append(self._keep_loss(result) if self.trains else 0.0)
                if to_end_of_pass and feed and feed.at_end():
                    ends_pass = True
                    break
            self.result = losses[-1] if self.trains else result
            ended = self._wait()
            if self.trains:
                self.result = self.toolkit.detach(_loss_in(result))
            done = Done(self.toolkit.numbers(losses), samples=0, ends_epoch=ends_pass)
            tally.add_stated(len(losses), tally.uncounted_batches)

        self.block_losses = []
        done.seconds = ended - began - tally.counting_s
        done.samples, done.tokens = tally.totals["samples"], tally.totals.get("tokens")
        if feed:
            done.input_wait_s, done.pass_steps = feed.waited_s - waited_before, feed.pass_steps
        elif self.inferred:
            done.samples = len(losses) * self.case.batch_size
        return done

    def _count(self, batch: Any, starts_pass: bool, tally: "_Tally") -> None:
        if self.inferred:
            tally.totals["samples"] += self.inferred.count(batch, starts_pass)
        if not self._counts_batches:
            return
        if self.works_in_background:
            # It is counted after the block. A step may take items out of its batch, hence the copy.
            is_container = isinstance(batch, Mapping | list)
            tally.uncounted_batches.append(copy.copy(batch) if is_container else batch)
            return
        began = perf_counter()
        tally.add_stated(0, [batch])
        tally.counting_s += perf_counter() - began

    def _keep_loss(self, result: Any) -> Any:
        if type(result) is not self._loss_type or getattr(result, "ndim", None):
            loss = _loss_in(result)
            if loss is result:
                self._loss_type = type(result)
            result = loss
        return keep(result)


class _Tally:
    """The counts of one block."""

    def __init__(self, stated: dict[str, StatedCount]) -> None:
        self._stated = stated
        self.totals = dict.fromkeys(["samples", *stated], 0)
        self.uncounted_batches: list[Any] = []
        self.counting_s = 0.0

    def add_stated(self, steps: int, batches: list[Any]) -> None:
        """A count that is a number is added for `steps`, and a function for `batches`."""
        for name, count in self._stated.items():
            self.totals[name] += count.total(steps, batches)


def _loss_in(result: Any) -> Any:
    """The loss in what a step returned. Keras returns its metrics too, in a list or a dict."""
    if isinstance(result, Mapping):
        if "loss" not in result:
            keys = listed(list(map(repr, result))) or "no keys"
            raise CaseFailed(
                Status.CRASHED,
                f"the step returns a dict with {keys}, and none is named 'loss'. Return the loss "
                "itself, or name its key 'loss'",
            )
        result = result["loss"]
    elif isinstance(result, list | tuple) and result:
        result = result[0]
    shape = getattr(result, "shape", () if isinstance(result, Real) else None)
    if shape is None or (len(shape) and tuple(shape) != (1,)):
        what = type(result).__name__ if shape is None else f"shape {tuple(shape)}"
        raise CaseFailed(
            Status.CRASHED,
            f"the step returns {what}, not its loss as one number. If it only predicts, "
            "give the Step trains=False",
        )
    return result[0] if len(shape) else result


def _arguments(function: Callable, case: Case, toolkit: Toolkit) -> dict[str, Any]:
    declared = declared_values(function)
    values = {name: value for name, value in case.axes.items() if value is not None}
    values |= {name: declared.get(name, {}).get(value, value) for name, value in case.own_axes}
    values["device"] = toolkit.device
    return {name: values[name] for name in declare("", function).parameters if name in values}
