"""Gives the command each signal exactly once, and ends as it did."""

import contextlib
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from typing import NoReturn

_PASSED_ON = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2),  # a scheduler's warnings, on which trainers save
)
_WITNESS_WAIT_S = 0.05


class Relay:
    """A signal to the whole process group, as Ctrl-C is, reaches the command by itself, and a
    second one would cut its clean-up short. A process cannot tell such a signal from its own, so an
    idle child is asked whether it got the signal too. Create it before any thread."""

    def __init__(self) -> None:
        self.deliver: Callable[[int], None] = sys.exit
        self.has_passed_stop = False
        self._wanted = [one for one in _PASSED_ON if signal.getsignal(one) != signal.SIG_IGN]
        questions, self._questions = os.pipe()
        self._answers, answers = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._wanted)
        self._witness = os.fork()
        if not self._witness:
            os.close(self._questions)
            _bear_witness(questions, answers)
        os.close(questions)
        os.close(answers)
        self._before = {one: signal.signal(one, self._pass_on) for one in self._wanted}
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _pass_on(self, number: int, _: object) -> None:
        self.has_passed_stop |= number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        with contextlib.suppress(OSError):
            os.write(self._questions, bytes([number]))
            if os.read(self._answers, 1) == b"y":
                return
        self.deliver(number)

    def close(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        os.close(self._questions)
        os.close(self._answers)
        os.waitpid(self._witness, 0)


def _bear_witness(questions: int, answers: int) -> NoReturn:
    try:
        while question := os.read(questions, 1):
            number = question[0]
            if number not in signal.sigpending():
                time.sleep(_WITNESS_WAIT_S)
            has_it = number in signal.sigpending()
            if has_it:
                signal.sigwait([number])
            os.write(answers, b"y" if has_it else b"n")
    finally:
        os._exit(0)


def end_like(exit_code: int) -> NoReturn:
    """A shell's loop stops at Ctrl-C only if its command has died of the signal."""
    if exit_code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -exit_code != signal.SIGKILL:
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
    sys.exit(exit_code if exit_code >= 0 else 128 - exit_code)
