"""What a user writes to have their own code measured: `@subject`, and the `Step` it returns."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

AXES_ATTRIBUTE = "benchbed_axes"


@dataclass
class Step:
    """One training step, ready to be taken again and again.

    Parameters
    ----------
    run : callable
        Takes one step and returns its loss, as a tensor or a number. It is called as `run(batch)`
        if there are `batches`, and otherwise as `run()`.
    weights : module, collection of tensors, or callable
        What the step trains. If the step replaces its weights, as in JAX, give a function that
        returns the current ones.
    batches : iterable, optional
        The batches. It is started again at the end of each pass.
    trains : bool, default True
        With False, `run` returns its outputs and must leave the weights alone.
    samples : int or callable, optional
        The samples in one step, or a function that counts them in a batch. Without it, they are
        counted only where the batch's shapes agree with `batch_size`.
    tokens : int or callable, optional
        The same for tokens. It gives the column `tokens_per_s`.
    score : callable, optional
        Called with no arguments, with the clock stopped, and returns an accuracy from 0 to 1. It
        is asked after each epoch, and by the gate.

    Examples
    --------
    >>> benchbed.Step(step, model, batches=loader, samples=lambda batch: len(batch["labels"]))
    """

    run: Callable[..., Any]
    weights: Any
    _: KW_ONLY
    batches: Iterable[Any] | None = None
    trains: bool = True
    samples: int | Callable[[Any], Any] | None = None
    tokens: int | Callable[[Any], Any] | None = None
    score: Callable[[], Any] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.weights, Iterator):  # as `model.parameters()` is
            self.weights = list(self.weights)


def subject(function: Callable[..., Step] | None = None, /, **axes: Any) -> Any:
    """Mark a function that builds a model and returns a `Step`.

    Parameters
    ----------
    **axes
        The axes to sweep, each with a value or a list of values. `backend`, `device`,
        `batch_size`, `task`, `seed`, `threads` and `heap` have their usual meaning. Any other name
        is the subject's own axis. The function is given the axes that it names as parameters.

    Returns
    -------
    callable
        The same function, which you can still call yourself.

    Examples
    --------
    >>> @benchbed.subject(backend="torch", batch_size=[32, 256], width=128)
    ... def train(device, batch_size, width):
    ...     ...
    ...     return benchbed.Step(step, model)
    """

    def mark(function: Callable[..., Step]) -> Callable[..., Step]:
        setattr(function, AXES_ATTRIBUTE, axes)
        return function

    return mark(function) if function else mark
