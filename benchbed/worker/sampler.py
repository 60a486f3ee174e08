"""Samples the Python stack, to split a step's time by phase and by the user's own lines."""

import signal
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from types import CodeType, FrameType

from benchbed import backends
from benchbed.probes.software import is_users, original_path
from benchbed.spec.protocol import OTHER_PHASE, TimeSample
from benchbed.subjects.base import Subject

_INTERVAL_S = 0.001
_PHASES_IN_ANY_FRAMEWORK = (
    ("/benchbed/subjects/step/feed.py", "loading"),
    ("/keras/src/trainers/data_adapters/", "loading"),
    ("/keras/src/trainers/epoch_iterator.py", "loading"),
    ("/keras/src/optimizers/", "optimiser"),
    ("/keras/src/layers/layer.py:__call__", "forward"),
    # One program does the forward pass, the backward pass and the update.
    ("/tensorflow/python/eager/polymorphic_function/", "compiled step"),
    ("/keras/src/backend/jax/trainer.py:iterator_step", "compiled step"),
)
# Models and their gradients also run inside these, as a transform or a recomputation does.
_ENCLOSING_PHASES = ("loading", "backward")

# These count as part of the function around them.
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_WITHOUT_GRADIENTS = "forward, no gradients"  # as in evaluation

Frames = tuple[tuple[str, int, str], ...]  # file, line and function, outermost first
Place = tuple[str, Frames]  # a phase, and the user's frames


def sample_time(
    work: Callable[[], object], subject: Subject, waits_for_gpu: bool
) -> list[TimeSample]:
    """Python handles a signal once native code has returned, in the frame that called that code.
    So each sample is given all the time since the last one."""
    reader, seconds = _StackReader(), defaultdict[Place, float](float)
    toolkit, steps = subject.toolkit, defaultdict[Place, set[int]](set)
    is_sampling, last = False, perf_counter()

    def sample(_: int, frame: FrameType | None) -> None:
        nonlocal is_sampling, last
        if is_sampling:
            return
        is_sampling = True
        # Otherwise the kernels' time goes to whichever line next waits for them.
        if waits_for_gpu and subject.case.on_gpu:
            toolkit.wait()
        elapsed = perf_counter() - last
        phase, frames = reader.place_of(frame)
        if phase == "forward" and not toolkit.records_gradients(frame):
            phase = _WITHOUT_GRADIENTS
        seconds[phase, frames] += elapsed
        steps[phase, frames].add(subject.current_step())
        is_sampling, last = False, perf_counter()

    earlier_handler = signal.signal(signal.SIGALRM, toolkit.untraced(sample))
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, _INTERVAL_S, _INTERVAL_S)
    try:
        with toolkit.operators_as_calls():
            work()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier_handler)
    seconds[OTHER_PHASE, ()] += perf_counter() - last
    samples = []
    for (phase, frames), spent in seconds.items():
        file, line, function = frames[-1] if frames else (None, 0, "")
        seen_in, callers = sorted(steps[phase, frames]), list(frames[:-1])
        samples.append(TimeSample(phase, file, line, function, spent, seen_in, callers))
    return samples


class _StackReader:
    def __init__(self) -> None:
        self._patterns = list(_PHASES_IN_ANY_FRAMEWORK)
        for toolkit in backends.toolkits():
            self._patterns += toolkit.phases
        self._known: dict[CodeType, tuple[str | None, bool]] = {}

    def place_of(self, frame: FrameType | None) -> Place:
        """The innermost phase, and the user's frames."""
        phase, frames = None, []
        while frame:
            code = frame.f_code
            own_phase, is_users_code = self._read(code)
            if own_phase and (phase is None or own_phase in _ENCLOSING_PHASES):
                phase = own_phase
            if is_users_code and code.co_name not in _COMPREHENSIONS:
                line = frame.f_lineno or code.co_firstlineno
                frames.append((original_path(code.co_filename), line, code.co_name))
            frame = frame.f_back
        return phase or OTHER_PHASE, tuple(reversed(frames))

    def _read(self, code: CodeType) -> tuple[str | None, bool]:
        if code not in self._known:
            name = f"{code.co_filename}:{code.co_name}"
            phase = next((phase for pattern, phase in self._patterns if pattern in name), None)
            is_generated = "/compiled/" in name or "__autograph" in name
            is_users_code = is_users(code.co_filename) and not is_generated
            if phase is None and is_users_code and code.co_name in ("forward", "training_step"):
                phase = "forward"
            self._known[code] = phase, is_users_code
        return self._known[code]
