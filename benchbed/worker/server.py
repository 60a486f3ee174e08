"""The fork server. It imports a framework once, runs nothing in it, and forks fresh workers."""

import contextlib
import faulthandler
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from typing import Any, NoReturn, get_type_hints

import msgspec

from benchbed.spec import Status
from benchbed.spec.errors import CaseFailed
from benchbed.worker.process import end_with_driver
from benchbed.worker.protocol import PROTOCOL, Channel, Reply, Request
from benchbed.worker.session import Session

_OUT_OF_MEMORY = ("memoryerror", "out of memory", "resource_exhausted", "resourceexhausted",
                  "can't allocate memory", "cannot allocate memory", "alloc_failed")  # fmt: skip


def serve_forks(connection: socket.socket) -> None:
    channel = Channel(connection)
    channel.send(Reply(result=PROTOCOL))
    _serve(channel, _Server(channel))


class _Server:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def preload(self, modules: list[str]) -> None:
        # Elsewhere, system libraries that a framework loads do not survive a fork.
        for module in modules if sys.platform == "linux" else ():
            with contextlib.suppress(ImportError):  # the worker that needs it says so
                importlib.import_module(module)

    def fork(self) -> int:
        descriptors, self._channel.descriptors = self._channel.descriptors, []
        # Or a child's first full collection would walk, and so copy, every imported module.
        gc.freeze()
        pid = os.fork()
        if not pid:
            self._channel.connection.close()
            _become_worker(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        return pid

    def reap(self, pid: int) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _become_worker(connection: int, lifeline: int, log: int, stacks: int) -> NoReturn:
    try:
        end_with_driver(lifeline)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1, stacks)
        channel = Channel(socket.socket(fileno=connection))
        _serve(channel, Session(lambda phase: channel.send(Reply(phase=phase))))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve(channel: Channel, target: object) -> None:
    """Answer requests with the target's methods until the driver hangs up."""
    with contextlib.suppress(EOFError, ConnectionError):
        while line := channel.receive():
            channel.send(_answer(target, msgspec.json.decode(line, type=Request)))


def _answer(target: object, request: Request) -> Reply:
    method = getattr(target, request.method)
    types: dict[str, Any] = get_type_hints(method)
    try:
        arguments = {k: msgspec.convert(value, types[k]) for k, value in request.arguments.items()}
        return Reply(result=msgspec.to_builtins(method(**arguments)))
    except CaseFailed as failure:
        return Reply(failure=(failure.status, failure.reason))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        out_of_memory = any(sign in reason.lower() for sign in _OUT_OF_MEMORY)
        return Reply(
            failure=(Status.OUT_OF_MEMORY if out_of_memory else Status.CRASHED, reason[:500])
        )
