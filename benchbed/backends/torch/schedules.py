"""Runs torch's learning rate schedulers ahead of the training."""

import time
import warnings
import weakref
from dataclasses import dataclass

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from benchbed.backends.torch import private
from benchbed.observer.objects import instances
from benchbed.spec.training import Schedule

_MOST_TICKS = 1_000_000


@dataclass
class _Pace:
    """When the code has called a scheduler's `step`."""

    last_epoch: int
    last_step: int = 0
    period: int | None = None


class Schedulers:
    """Those that exist when it is made. Code may step each one after every update or every epoch,
    so `note_step` watches how often it does."""

    def __init__(self) -> None:
        found = instances(LRScheduler)
        inner = {id(part) for one in found for part in private.inner_schedulers(one)}
        self._paces: weakref.WeakKeyDictionary[LRScheduler, _Pace] = weakref.WeakKeyDictionary()
        for one in found:
            # Where a plateau will come cannot be known without training.
            if id(one) not in inner and not isinstance(one, ReduceLROnPlateau):
                self._paces[one] = _Pace(one.last_epoch)

    def note_step(self, number: int) -> None:
        for scheduler, pace in self._paces.items():
            if scheduler.last_epoch != pace.last_epoch:
                pace.period = number - pace.last_step if pace.last_step else None
                pace.last_epoch = scheduler.last_epoch
                pace.last_step = number

    def run_ahead(self, last_step: int, pass_steps: int | None, seconds: float) -> Schedule | None:
        """It changes the optimisers' rates, so no training can follow."""
        due: dict[LRScheduler, int] = {}  # the step that first gets each one's next rate
        periods: dict[LRScheduler, int] = {}
        for scheduler, pace in self._paces.items():
            period = pace.period or pass_steps
            if period and (pace.last_step or 1) + period > last_step:  # it is still in use
                periods[scheduler] = period
                due[scheduler] = (pace.last_step or 1) + period
        if not due:
            return None
        optimizers = list(dict.fromkeys(scheduler.optimizer for scheduler in due))
        weights = [group_sizes(optimizer) for optimizer in optimizers]

        def rate() -> float:
            return sum(map(mean_learning_rate, optimizers, weights)) / len(optimizers)

        schedule = Schedule(rates=[(last_step, rate())], last_step=last_step)
        deadline = time.perf_counter() + seconds
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(_MOST_TICKS):
                scheduler = min(due, key=due.__getitem__)
                try:
                    scheduler.step()
                except Exception:  # as a one-cycle schedule does past its end
                    break
                step, now = due[scheduler], rate()
                due[scheduler] += periods[scheduler]
                schedule.last_step = step
                if now != schedule.rates[-1][1]:
                    schedule.rates.append((step, now))
                if time.perf_counter() > deadline:
                    break
        return schedule


def group_sizes(optimizer: Optimizer) -> list[int]:
    sizes = []
    for group in optimizer.param_groups:
        sizes.append(sum(weight.numel() for weight in group["params"] if weight.requires_grad))
    return sizes


def mean_learning_rate(optimizer: Optimizer, sizes: list[int] | None = None) -> float:
    """Over all its numbers, so that it does not matter how they are grouped."""
    sizes = sizes or group_sizes(optimizer)
    total = 0.0
    for group, size in zip(optimizer.param_groups, sizes, strict=True):
        total += size * float(group["lr"] or 0)
    return total / max(sum(sizes), 1)
