"""Cuts a program's run into steps. Each framework has a finder, and one of them ends the steps."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from benchbed.observer.events import Event
from benchbed.observer.seen import Fetch, SeenStep, Training


class StepFinder:
    """Watches one framework, from its creation until `stop`."""

    priority = 0
    replaces_others = False  # whether finders of a lower priority can stop once it leads
    framework: str | None = None
    why_uncounted: str | None = None
    pass_steps: int | None = None
    planned_steps: int | None = None  # of the whole program, if its one trainer says so
    states_everything = False  # the program gives the loss and the samples itself
    may_change_task = False  # so that an honest loss may rise

    def __init__(self, steps: "Steps") -> None:
        self.steps = steps
        self.subscriptions = ExitStack()
        self.is_stopped = False

    def stop(self) -> None:
        self.is_stopped = True
        self.subscriptions.close()

    @property
    def has_unfinished_step(self) -> bool:
        """For a finder that ends a step only where the next one begins."""
        return False

    @property
    def has_seen_training(self) -> bool:
        return self.weights() is not None

    @property
    def is_evaluating(self) -> bool:
        """It is asked from another thread."""
        return False

    def learning_rate(self, is_cheap: bool) -> Any:
        """A number or a tensor. With `is_cheap`, only if finding it takes next to no time."""
        return None

    def add_late_samples(self, stretch: Any) -> None:
        """Add to its `samples` those that were counted only after their steps had ended."""

    def begin_training(self) -> None:
        """The current step trains another model than the earlier ones."""
        self.steps.current.begins_training = bool(self.steps.count)

    def give_up_counting(self, reason: str) -> None:
        self.why_uncounted = self.why_uncounted or reason

    def watch_keras(self) -> None:
        """Keras has been imported, beside this finder's framework."""

    def weights(self) -> Any:
        """The models or tensors that are trained. It is asked only between steps."""
        return None

    def training(self) -> Training:
        return Training([], [], [])

    def finish_block(self, steps: list[SeenStep]) -> None:
        """With the clock stopped, add what could not be read without waiting for the device."""

    def watch_only(self, model: int | None) -> None:
        """The first steps are over. Keep only the hooks that counting this model's inputs needs."""

    def why_no_step(self) -> str | None:
        return None


class Steps:
    """Finders add what they see to `current`, and call `end` where a step ends."""

    def __init__(self, end_program: Callable[[], None] = lambda: None) -> None:
        self.end_program = end_program
        self.ended = Event()  # with the SeenStep. A handler may suspend the program
        self.misused = Event()  # with a sentence on the program's mistake
        self.unsupported = Event()  # with a sentence on why its steps cannot be followed
        self.current = SeenStep()
        self.count = 0
        self.is_under_way = False  # the program began before the observer did
        self.are_over = False  # the program has ended
        self.error: BaseException | None = None  # that has ended it
        self.may_wait = True  # for the device. False where the program's real run is followed
        self.loss_interval = 1  # in steps. Keeping a loss on a GPU takes a copy
        self.has_one_call_a_pass = False  # of the counted model, for each backward pass
        self.last_fetch: Fetch | None = None  # from any loader, until a finder takes it
        # For a program that shows no step:
        self.model_calls = 0
        self.has_optimizer = False
        self.batches_a_step = 1  # at least, for a comparison with a `fit` that takes several
        self.finders: list[StepFinder] = []
        self.leader = StepFinder(self)  # the one that ends the steps

    def offer_lead(self, finder: StepFinder) -> None:
        """From now on this finder ends the steps, unless one of a higher priority does."""
        if finder is self.leader or finder.priority < self.leader.priority:
            return
        if self.count and self.leader.has_unfinished_step:  # of an earlier training
            begins_training, self.current.begins_training = self.current.begins_training, False
            self.end(self.leader)
            self.current.begins_training = begins_training
        self.leader = finder
        for other in self.finders:
            if finder.replaces_others and other.priority < finder.priority:
                other.stop()

    def take_last_fetch(self) -> None:
        """At a gradient: the batch that came last is the one that is trained on."""
        if self.last_fetch:
            self.current.fetches.append(self.last_fetch)
            self.last_fetch = None

    def end(self, finder: StepFinder, may_continue_last: bool = False) -> None:
        """`may_continue_last` is for a step whose only update is by a new optimiser. After the
        program's first step, as in a GAN, that update is the rest of the same step."""
        self.offer_lead(finder)
        if finder is not self.leader:
            return
        step = self.current
        self.current = SeenStep()
        if may_continue_last and self.count == 1:
            self.current.fetches = step.fetches  # they still count towards the length of a pass
            return
        self.count += 1
        self.ended.publish(step)

    def best_informed(self) -> StepFinder:
        """The finder that knows the most about the model. A mark, for one, does not name it."""
        if self.leader.framework:
            return self.leader
        for finder in sorted(self.finders, key=lambda finder: -finder.priority):
            if finder.framework and finder.has_seen_training:
                return finder
        return self.leader

    @property
    def best_known_plan(self) -> int | None:
        return next(filter(None, (finder.planned_steps for finder in self.finders)), None)

    def weights(self) -> Any:
        given = self.leader.weights()
        return self.best_informed().weights() if given is None else given
