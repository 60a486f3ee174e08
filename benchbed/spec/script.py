"""What a user writes to have a script measured: `script`, and `mark` inside it."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from benchbed.observer.marks import marked
from benchbed.spec.errors import BenchbedError


@dataclass
class Script:
    command: tuple[str, ...]
    axes: dict[str, Any] = field(default_factory=dict)


def script(command: str | Sequence[str | os.PathLike], **axes: Any) -> Script:
    """Describe a training script, to be measured without editing it.

    Parameters
    ----------
    command : str or list of str
        Any command that trains in Python, such as `python train.py` or `torchrun train.py`. It is
        split into words as a shell would split it, but no shell runs it. `{name}` stands for the
        value of the axis of that name.
    **axes
        The axes to sweep, each with a value or a list of values.

    Returns
    -------
    Script
        Give it to `run`, `tune`, `verify` or `profile`, or assign it to a name in `bench.py`.

    Examples
    --------
    >>> train = benchbed.script("python train.py --batch-size {batch_size}", batch_size=[32, 64])
    >>> benchbed.run(train)
    """
    try:
        words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    except (ValueError, TypeError) as error:
        raise BenchbedError(f"cannot read the command {command!r}: {error}") from None
    if not words:
        raise BenchbedError("the command is empty: give one such as `python train.py`")
    return Script(tuple(words), axes)


def mark(loss: Any = None, *, samples: Any = None, tokens: Any = None, weights: Any = None) -> None:
    """Mark the end of a training step in a script. Outside benchbed it does nothing.

    A loop in torch or a Keras `fit` needs no mark. If it has one, the mark overrides what benchbed
    would infer.

    Parameters
    ----------
    loss : tensor or number, optional
        The step's loss. A tensor also shows the device, and lets benchbed wait for it.
    samples : int, optional
        The samples that the step trained on.
    tokens : int, optional
        The same for tokens. It gives the column `tokens_per_s`.
    weights : module or collection of tensors, optional
        The weights after the step, so that benchbed can check that they change.

    Returns
    -------
    None

    Examples
    --------
    >>> for inputs, labels in batches:
    ...     params, loss = train_step(params, inputs, labels)
    ...     benchbed.mark(loss, samples=len(labels), weights=params)
    """
    marked.publish(loss, samples, tokens, weights)


def split_variables(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The variables that a command sets with its leading `NAME=value` words, and the rest of it."""
    settings = list(takewhile(re.compile(r"[A-Za-z_]\w*=").match, words))
    return dict(word.split("=", 1) for word in settings), list(words[len(settings) :])
