"""Lets the worker and a launched script take turns, each on its own thread.

Signal handlers, profilers and torch's modes belong to one thread. So the worker sets them up
through `call` and `entered`, which do nothing special where the two share a thread.
"""

import _thread
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")

_tasks: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()  # None lets the script go on
_answers: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
_worker: int | None = None
script_thread: int | None = None


def is_worker() -> bool:
    return _thread.get_ident() == _worker


def begin(work: Callable[[], None]) -> None:
    """On the script's thread: start the worker, and wait for the script's next turn."""
    global script_thread
    script_thread = _thread.get_ident()

    def run() -> None:
        global _worker
        _worker = _thread.get_ident()
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGSEGV})
        _answers.get()
        work()

    # Not one of `threading`'s, which a script may list or join.
    _thread.start_new_thread(run, ())
    pause_script()


def pause_script() -> None:
    _answers.put((None, None))
    while task := _tasks.get():
        try:
            _answers.put((task(), None))
        except BaseException as error:
            _answers.put((None, error))


def resume_script() -> None:
    """It returns once the script has paused again."""
    _tasks.put(None)
    _answers.get()


def call(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call it on the thread that takes the steps."""
    if not is_worker():
        return function(*arguments)
    _tasks.put(partial(function, *arguments))
    result, error = _answers.get()
    if error:
        raise error
    return result


@contextmanager
def entered(context: AbstractContextManager[Result]) -> Iterator[Result]:
    with ExitStack() as stack:
        value = call(context.__enter__)
        stack.push(partial(call, context.__exit__))
        yield value
