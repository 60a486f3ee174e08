"""Finds the steps of a loop in JAX, whether it uses Optax, Flax or updates of its own.

A compiled function that took a gradient while it was traced takes one in each later call. Arrays
never change, so there has been an update if such a call is given other weights than the last one.
A step therefore ends where the next one begins. The weights are then at hand, and not yet donated.
"""

import sys
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import jax

from benchbed.observer.events import subscribe
from benchbed.observer.finder import StepFinder, Steps
from benchbed.observer.jax.events import Call, transformed
from benchbed.observer.jax.gradients import SEVERAL_TIMES, Gradient, describe
from benchbed.observer.jax.trees import batch_place, leaves_of, loss_place, weight_places
from benchbed.observer.rhythm import MOST_UPDATES_A_STEP
from benchbed.observer.seen import Training

_MOST_MODELS = 4
_MOST_CALLS_A_STEP = 4096


@dataclass
class _Plan:
    """How to read the calls of one function. The places are among a call's leaves."""

    gradients: list[Gradient]
    leaf_count: int
    witness: int | None  # a weight, whose replacement shows an update
    batch: int | None
    loss: int | None = None

    @property
    def model(self) -> Any:
        return self.gradients[0].structure, self.gradients[0].shapes


class JaxSteps(StepFinder):
    """The first model that is trained sets the steps. A GAN's other network is a part of them."""

    framework = "jax"

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self._thread = threading.get_ident()
        self._open: list[list[Gradient]] = []  # for each call under way, the gradients inside it
        self._traced: weakref.WeakKeyDictionary[Any, dict] = weakref.WeakKeyDictionary()
        self._plans: dict[tuple, _Plan] = {}
        self._names: dict[Any, tuple[str, ...]] = {}
        self._models: dict[Any, Gradient] = {}
        self._leading: _Plan | None = None
        self._others_calls = self._gradient_count = 0  # the first since the leading model's last
        self._witness: Any = None
        self._calls_without_update = 0  # before the first step
        self._last_batch: Any = None
        self._entered: tuple[_Plan, list] | None = None  # the outermost call, with its leaves
        self._paused: Call | None = None
        self._places: dict[str, int] = {}
        self._weights: dict[str, Any] | None = None
        self.subscriptions = subscribe(
            {transformed.began: self._begin, transformed.ended: self._end}
        )

    @property
    def has_unfinished_step(self) -> bool:
        never_updates = not self.steps.count and self._calls_without_update > 1
        return self._witness is not None and not never_updates

    def watch_only(self, model: int | None) -> None:
        if self.steps.leader.states_everything:
            self.stop()

    def _begin(self, call: Call) -> None:
        if threading.get_ident() != self._thread:
            return
        if call.kind.endswith("grad"):
            is_traced = bool(self._open) or _has_tracer(call)
            own = [describe(call, is_traced, self._names)]
            self._gradient_count += 1
        else:
            own = self._known(call)
        if not self._open:
            self.steps.model_calls += 1
            self._entered = self._enter(call, own) if own else None
        self._open.append(own if call.kind.endswith("grad") else [])

    def _end(self, call: Call, result: Any) -> None:
        if threading.get_ident() != self._thread or not self._open:
            return
        gradients = self._open.pop()
        is_gradient = call.kind.endswith("grad")
        if is_gradient:
            gradients = gradients[:1]  # one inside it is a part of the loss
        elif gradients:
            gradients = _of_weights(gradients)
            self._remember(call, gradients)
        if self._open:
            self._open[-1] += gradients or self._known(call)
            return
        entered = self._entered
        self._entered = None
        if result is None:
            return
        if gradients and not is_gradient:  # it has just been traced, perhaps for the first time
            self._plans.pop(_key(call), None)
            leaves = leaves_of(call)
            entered = (self._plan(call, gradients, leaves), leaves) if entered else None
            entered = entered or self._enter(call, gradients)
        if entered:
            self._count(call, *entered, result)

    def _known(self, call: Call) -> list[Gradient]:
        try:
            return self._traced.get(_source(call.function), {}).get(_variant(call), [])
        except TypeError:  # it cannot be referred to weakly
            return []

    def _remember(self, call: Call, gradients: list[Gradient]) -> None:
        try:
            self._traced.setdefault(_source(call.function), {})[_variant(call)] = gradients
        except TypeError:
            return

    def _plan(self, call: Call, gradients: list[Gradient], leaves: list) -> _Plan:
        plan = self._plans.get(key := _key(call))
        model = gradients[0].structure, gradients[0].shapes
        if plan is None or plan.leaf_count != len(leaves) or plan.model != model:
            places = weight_places(call, gradients[:1]).values()
            witness = max(places, key=lambda place: leaves[place].size, default=None)
            plan = _Plan(gradients, len(leaves), witness, batch_place(call, gradients[0]))
            self._plans[key] = plan
            self._models |= {(one.structure, one.shapes): one for one in gradients}
            for old in list(self._models)[:-_MOST_MODELS]:
                del self._models[old]
        plan.gradients = gradients
        return plan

    def _enter(self, call: Call, gradients: list[Gradient]) -> tuple[_Plan, list] | None:
        leaves = leaves_of(call)
        plan = self._plan(call, gradients, leaves)
        if plan.witness is None or isinstance(leaves[plan.witness], jax.core.Tracer):
            return None
        if self._takes_lead(plan):
            witness = leaves[plan.witness]
            is_in_place = not isinstance(witness, jax.Array)  # a NumPy array may be changed so
            if self._witness and (is_in_place or witness is not self._witness()):
                self._end_step(call)
                leaves = leaves_of(call) if self._weights else leaves
                self._weights = None
            elif not self.steps.count:
                self._calls_without_update += 1
                if self._calls_without_update == _MOST_CALLS_A_STEP:
                    why = self.why_no_step()
                    self.steps.misused.publish(f"the script takes no training step. {why}")
            # A weak reference, or the old weight would outlive its step.
            self._witness = (lambda: None) if is_in_place else weakref.ref(leaves[plan.witness])
        return plan, leaves

    def _takes_lead(self, plan: _Plan) -> bool:
        leading = self._leading
        if leading and leading.model != plan.model:
            self._others_calls += 1
            is_likelier = leading.gradients[0].is_one_array and not plan.gradients[0].is_one_array
            if not is_likelier and self._others_calls <= MOST_UPDATES_A_STEP:
                return False
            if not is_likelier:
                self.begin_training()
            self.steps.current.samples = None
            self._witness = None
        self._leading = plan
        self._others_calls = 0
        return True

    def _end_step(self, next_call: Call) -> None:
        """The program may be paused here, and its weights replaced."""
        self._last_batch = None
        self._paused = next_call
        self.steps.end(self)
        self._paused = None
        if self._weights:
            leaves, structure = jax.tree.flatten((next_call.arguments, next_call.keywords))
            if any(leaves[self._places[name]] is not one for name, one in self._weights.items()):
                for name, weight in self._weights.items():
                    leaves[self._places[name]] = weight
                next_call.arguments, next_call.keywords = structure.unflatten(leaves)

    def _count(self, call: Call, plan: _Plan, leaves: list, result: Any) -> None:
        step = self.steps.current
        first = plan.gradients[0]
        if call.kind == "value_and_grad":
            step.losses.append(result[0][0] if call.options.get("has_aux") else result[0])
        elif call.kind != "grad":
            if plan.loss is None:
                place = loss_place(result, first.has_value)
                plan.loss = -1 if place is None else place
            if plan.loss >= 0:
                step.losses.append(jax.tree.leaves(result)[plan.loss])
        if not self._leading or plan.model != self._leading.model:
            return
        self.steps.take_last_fetch()
        models = [(one.structure, one.shapes) for one in plan.gradients]
        rows = SEVERAL_TIMES if len(set(models)) < len(models) else first.rows
        if isinstance(rows, str):
            self.give_up_counting(rows)
            return
        batch = None if plan.batch is None else leaves[plan.batch]
        if call.kind == "pmap":
            assert plan.witness is not None
            rows = len(leaves[plan.witness]) * (rows if batch is None else batch.shape[1])
        elif batch is not None:
            rows = batch.shape[0]
        if batch is None or batch is not self._last_batch:  # and not a second look at the same
            step.samples = (step.samples or 0) + rows
            step.batches = (step.batches or 0) + 1
        self._last_batch = batch

    def weights(self) -> Any:
        """Only while this finder has paused the program. At other times they may be donated."""
        if self._paused and self._weights is None:
            assert self._leading
            gradients = dict.fromkeys([*self._leading.gradients, *self._models.values()])
            distinct = {(one.structure, one.shapes): one for one in gradients}
            self._places = weight_places(self._paused, _of_weights(list(distinct.values())))
            leaves = leaves_of(self._paused)
            self._weights = {name: leaves[place] for name, place in self._places.items()}
        if not (self._paused and self._weights):
            return None
        # A function that had to be traced has already run, and may have used them up.
        arrays = [one for one in self._weights.values() if isinstance(one, jax.Array)]
        return None if any(one.is_deleted() for one in arrays) else self._weights

    @property
    def has_seen_training(self) -> bool:
        return self._leading is not None

    def training(self) -> Training:
        return Training([], ["Optax"] if "optax" in sys.modules else [], [])

    def why_no_step(self) -> str | None:
        if self._leading:
            return "It took gradients, but always of the same weights. Keep the updated ones"
        if self._gradient_count:
            return (
                "It took a gradient inside a loop of JAX's own, or in a function that was compiled "
                "ahead of time or is not given its weights. Call benchbed.mark(loss, samples=n) "
                "after each step"
            )
        return None


def _of_weights(gradients: list[Gradient]) -> list[Gradient]:
    return [one for one in gradients if not one.is_one_array] or gradients


def _has_tracer(call: Call) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves_of(call))


def _source(function: Any) -> Any:
    return getattr(function, "__func__", function)


def _key(call: Call) -> tuple:
    """A loop may make a new closure of the same code in each step."""
    function = _source(call.function)
    return call.kind, id(getattr(function, "__code__", function)), _variant(call)


def _variant(call: Call) -> tuple:
    """A static argument such as `training=False` gives the function another program."""
    if not any(name.startswith("static") and value for name, value in call.options.items()):
        return ()
    values = (*call.arguments, *call.keywords.values())
    return tuple(value for value in values if type(value) in (bool, str))
