"""Finds the steps of a torch script, from its optimisers and its backward passes."""

import weakref
from collections import Counter, deque
from typing import Any

import torch
from torch import Tensor

from benchbed.observer.events import subscribe
from benchbed.observer.finder import StepFinder, Steps
from benchbed.observer.losses import keep
from benchbed.observer.rhythm import MOST_UPDATES_A_STEP
from benchbed.observer.seen import Call, Fetch, Training
from benchbed.observer.torch import events, models, private, trainers
from benchbed.observer.torch.calls import model_calls
from benchbed.observer.torch.loaders import loading

_MOST_PASSES_A_STEP = 4096
_GRAPHS_READ = 4


class _WaitingBatches:
    """The batches that were fetched since the last backward pass."""

    def __init__(self) -> None:
        self._fetches: deque[Fetch] = deque(maxlen=_MOST_PASSES_A_STEP)

    def add(self, fetch: Fetch) -> None:
        self._fetches.append(fetch)

    def doubt(self, *_: Any) -> None:
        """A pass has ended, or a model has run without gradients."""
        for fetch in reversed(self._fetches):
            if fetch.may_be_evaluation:
                break
            fetch.may_be_evaluation = True

    def take_trained(self) -> list[Fetch]:
        """At a backward pass: those that were for training."""
        waiting = list(self._fetches)
        self._fetches.clear()
        if len(waiting) < 2:
            return waiting
        likely = [fetch for fetch in waiting if not fetch.may_be_evaluation] or waiting
        counts = Counter(fetch.loader for fetch in likely)
        # Loaders that are zipped together give equally many batches.
        return [fetch for fetch in likely if counts[fetch.loader] == counts[likely[-1].loader]]


class TorchSteps(StepFinder):
    """A step ends with the update of the optimiser that was the last to appear, so that a GAN's two
    updates make one step. In a script without an optimiser, each backward pass ends a step."""

    framework = "torch"

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self._batches = _WaitingBatches()
        self._has_optimizer = steps.is_under_way and models.has_optimizer()
        self._is_evaluating = False
        self._trains_in_train_mode: weakref.ref | None = None  # the counted model, if it does
        self._is_optimizer_fresh = False  # one has been created since the last update
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._last_optimizer: int | None = None
        self._update_depth = 0
        self._is_repeating = False  # the model's calls repeat a batch that is already counted
        self._has_backward_pass = self._ends_after_backward = False  # in this step
        self._has_new_optimizer_alone = False
        self._scaled_loss: tuple[int, Tensor] | None = None
        self._leaves: dict[int, Tensor] = {}
        self._dtypes: set[str] = set()
        self._graphs_to_read = _GRAPHS_READ
        self._models: list[weakref.ref] = []
        self._last_weights: Any = None  # held, so that they can be checked after the program's end
        self._has_begun = self._is_lone_model_known = False
        self.subscriptions = subscribe(
            {
                loading.fetched: self._note_fetch,
                loading.pass_ended: self._batches.doubt,
                # Transforms are modules too, and are called for each sample.
                loading.wait_began: model_calls.pause_search,
                loading.wait_ended: self._end_wait,
                model_calls.trained: self._note_call,
                model_calls.evaluated: self._note_evaluation,
                events.backward.began: self._begin_backward,
                events.backward.ended: self._end_backward,
                events.optimizer_creation.before: self._note_optimizer,
                events.updates.began: self._begin_update,
                events.updates.ended: self._end_update,
                events.loss_scaling.after: self._note_scaling,
                # A scaler skips the update after an overflow. That is still a step.
                events.scaler_step.before: self._begin_update,
                events.scaler_step.after: self._end_scaler_step,
            }
        )

    def watch_only(self, model: int | None) -> None:
        self._graphs_to_read = 0
        if self._optimizers:
            self._leaves.clear()
        self._has_begun = True
        model_calls.watch_only(model)
        model_calls.trains_last_call = self.steps.has_one_call_a_pass

    def _end_wait(self, seconds: float) -> None:
        model_calls.resume_search()
        self.steps.current.input_wait_s += seconds

    def _note_fetch(self, fetch: Fetch) -> None:
        self.steps.last_fetch = fetch
        if self.steps.leader.framework in (None, self.framework):  # JAX may use torch's loader
            self._batches.add(fetch)

    def _note_evaluation(self, _: Any) -> None:
        self.steps.model_calls += 1
        self._is_evaluating = True
        self._batches.doubt()

    def _note_call(self, call: Call) -> None:
        self.steps.model_calls += 1
        self._is_evaluating = False
        if not self._is_repeating:
            call.updates_before = len(self.steps.current.updates)
            self.steps.current.calls.append(call)

    def _note_optimizer(self, *_: Any, **__: Any) -> None:
        self._has_optimizer = self.steps.has_optimizer = True
        self._last_weights = None  # the program may be done with that model
        self.planned_steps = None
        self._is_optimizer_fresh = True

    def _note_scaling(self, scaled: Any, scaler: Any, outputs: Any) -> None:
        if isinstance(outputs, Tensor):
            self._scaled_loss = id(scaled), outputs.detach()

    def _begin_update(self, *_: Any, **__: Any) -> None:
        self._update_depth += 1
        if self._last_optimizer is None or (self._is_optimizer_fresh and not self.steps.may_wait):
            planned = trainers.planned_steps()
            self.planned_steps = planned and self.steps.count + planned

    def _end_scaler_step(self, _: Any, scaler: Any, optimizer: Any, *__: Any, **___: Any) -> None:
        self._end_update(optimizer)

    def _end_update(self, optimizer: Any) -> None:
        self._update_depth -= 1
        if self._update_depth:
            return  # the scaler's step is still to end
        self._has_optimizer = True
        self._is_repeating = False
        step = self.steps.current
        step.updates.append(id(optimizer))
        if not self._has_backward_pass:
            step.fetches += self._batches.take_trained()
        is_new = id(optimizer) not in self._optimizers
        self._has_new_optimizer_alone = is_new and len(step.updates) == 1
        if is_new and not self.steps.may_wait and self._is_of_another_model(optimizer):
            self._follow_new_model()
        self._is_optimizer_fresh = False
        if is_new or step.updates.count(id(optimizer)) > MOST_UPDATES_A_STEP:
            self._optimizers[id(optimizer)] = optimizer
            self._last_optimizer = id(optimizer)
        if id(optimizer) != self._last_optimizer:
            return
        if events.backward.is_running:
            self._ends_after_backward = True
        else:
            self._end_step()

    def _end_step(self) -> None:
        self._has_backward_pass = False
        self.steps.end(self, self._has_new_optimizer_alone)

    def _is_of_another_model(self, optimizer: Any) -> bool:
        """The last model was not called in this step, as a GAN's critic would have been."""
        step = self.steps.current
        if self.steps.count < 2 or len(step.updates) > 1 or (step.calls and self._has_begun):
            return False
        if not self._has_begun and not self._is_optimizer_fresh:
            return False
        known = [model for reference in self._models if (model := reference()) is not None]
        weights = models.parameters_of(optimizer)
        return len(models.unowned(weights, known)) == len(weights)

    def _follow_new_model(self) -> None:
        self.begin_training()
        self._optimizers.clear()
        self._leaves.clear()
        self._models = []
        self._has_begun = self._is_lone_model_known = False
        model_calls.search_again()

    @property
    def is_evaluating(self) -> bool:
        model = self._trains_in_train_mode() if self._trains_in_train_mode else None
        return self._is_evaluating or (model is not None and not model.training)

    def learning_rate(self, is_cheap: bool) -> Any:
        optimizer = self._optimizers.get(self._last_optimizer or 0)
        rate = optimizer and optimizer.param_groups[0].get("lr")
        return keep(rate) if rate is not None else None

    def _begin_backward(self, loss: Tensor | None) -> None:
        self._is_evaluating = False
        self._has_backward_pass = True
        is_due = not self.steps.count % self.steps.loss_interval
        if is_due and loss is not None and not self._is_repeating:
            self._note_loss(loss)
        self.steps.current.fetches += self._batches.take_trained()

    def _end_backward(self) -> None:
        # L-BFGS evaluates the same batch again and again inside one update.
        self._is_repeating = self._update_depth > 0
        never_updates = self._has_optimizer and self._last_optimizer is None
        if never_updates and events.backward.count == _MOST_PASSES_A_STEP:
            self.steps.misused.publish(f"the script takes no training step. {self.why_no_step()}")
        if self._ends_after_backward or not self._has_optimizer:
            self._ends_after_backward = False
            self._end_step()

    def _note_loss(self, loss: Tensor) -> None:
        if self._graphs_to_read and loss.grad_fn:
            self._graphs_to_read -= 1
            leaves, dtypes = private.read_graph(loss)
            self._leaves.update({id(leaf): leaf for leaf in leaves})
            self._dtypes |= dtypes
        if self._scaled_loss and self._scaled_loss[0] == id(loss):
            loss = self._scaled_loss[1]
        if loss.numel() == 1 and (loss.is_cpu or not events.is_capturing()):
            self.steps.current.losses.append(keep(loss))

    def _trained_tensors(self) -> list[Tensor]:
        tensors = []
        for optimizer in self._optimizers.values():
            tensors += models.parameters_of(optimizer)
        if tensors:
            return tensors
        leaves = list(self._leaves.values())
        return [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)] or leaves

    def _trained_models(self) -> list[torch.nn.Module]:
        """The search is slow, so it is repeated only for tensors that no known model holds."""
        tensors = self._trained_tensors()
        known = [model for reference in self._models if (model := reference()) is not None]
        unowned = models.unowned(tensors, known)
        if any(isinstance(tensor, torch.nn.Parameter) for tensor in unowned):
            known = models.owners(tensors)
            self._models = [weakref.ref(model) for model in known]
        return known

    def weights(self) -> Any:
        if not self.steps.are_over:
            found = self._find_weights()
            self._trains_in_train_mode = None
            if isinstance(found, torch.nn.Module) and found.training:
                self._trains_in_train_mode = weakref.ref(models.unwrapped(found))
            if not self.steps.may_wait:  # a real run must be able to free its model
                return found
            self._last_weights = found
        return self._last_weights

    def _find_weights(self) -> Any:
        found = self._trained_models()
        loose = models.unowned(self._trained_tensors(), found)
        if len(found) == 1 and not loose:
            self._is_lone_model_known |= self._has_begun
            return found[0]
        # The weights of a model that was long alone keep their names when another one appears.
        named: dict[str, Any] = {"": found[0]} if found and self._is_lone_model_known else {}
        for model in found[len(named) :]:
            name = type(model).__name__
            named[f"{name}{len(named)}" if name in named else name] = model
        return named | {"tensors": loose} if named or loose else None

    def training(self) -> Training:
        optimizers = []
        for optimizer in self._optimizers.values():
            # Accelerate hands a scaler its own wrapper.
            optimizers.append(type(getattr(optimizer, "optimizer", optimizer)).__name__)
        names = [models.name_of(model) for model in self._trained_models()]
        if self._leaves and not self._has_optimizer:
            optimizers = ["no optimiser (each backward pass is taken for a step)"]
        return Training(names, optimizers, sorted(self._dtypes))

    def why_no_step(self) -> str | None:
        if passes := events.backward.count:
            return f"It ran {passes:,} backward passes, but never called an optimiser's step()"
        return None
