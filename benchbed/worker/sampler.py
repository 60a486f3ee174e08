"""Samples the Python stack, to split a step's time by phase and by the user's own lines."""

import math
import signal
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from time import perf_counter, sleep
from types import CodeType, FrameType

from benchbed import backends
from benchbed.observer.places import is_users, original_path
from benchbed.observer.program import untraced
from benchbed.probes import handoff
from benchbed.spec.protocol import HOOKS_PHASE, OTHER_PHASE, TimeSample
from benchbed.subjects.base import Subject

_INTERVAL_S = 0.001
_LATE_S = 0.0001  # about the time that a thread needs to wake
_OFF_THE_CLOCK = "benchbed's reading of a script's steps"
_PHASES_IN_ANY_FRAMEWORK = (
    ("/benchbed/subjects/script/runner.py:_read", _OFF_THE_CLOCK),
    ("/benchbed/probes/handoff.py", _OFF_THE_CLOCK),
    ("/benchbed/subjects/step/feed.py", "loading"),
    ("/keras/src/trainers/data_adapters/", "loading"),
    ("/keras/src/trainers/epoch_iterator.py", "loading"),
    ("/keras/src/optimizers/", "optimiser"),
    ("/keras/src/layers/layer.py:__call__", "forward"),
    ("/keras/src/callbacks/callback_list.py", "callbacks"),
    ("/trainer.py:evaluate", "validation"),
    # One program does the forward pass, the backward pass and the update.
    ("/tensorflow/python/eager/polymorphic_function/", "compiled step"),
    ("/keras/src/backend/jax/trainer.py:iterator_step", "compiled step"),
)
# Models and their gradients also run inside these, as a transform or a recomputation does.
_ENCLOSING_PHASES = ("loading", "backward", "validation", "callbacks", _OFF_THE_CLOCK)

_HOOK_FILES = ("/benchbed/observer/", *(f"/script/{n}.py" for n in ("loop", "forked", "launched")))

_WAITING_HOOKS = ("run_transformed", "wait_for_ranks")  # for JAX, and for the other ranks
_HOOK_WRAPPER = "/torch/_dynamo/eval_frame.py"  # which keeps the compiler out of a hook

# These count as part of the function around them.
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_WITHOUT_GRADIENTS = "forward, no gradients"  # as in evaluation

Frames = tuple[tuple[str, int, str], ...]  # file, line and function, outermost first
Place = tuple[str, Frames]  # a phase, and the user's frames


def sample_time(
    work: Callable[[], object], subject: Subject, waits_for_gpu: bool
) -> list[TimeSample]:
    sampler = _Sampler(subject, waits_for_gpu and subject.case.on_gpu)
    sampler.sample_during(work)
    samples = []
    for (phase, frames), spent in sampler.seconds.items():
        file, line, function = frames[-1] if frames else (None, 0, "")
        seen_in, callers = sorted(sampler.steps[phase, frames]), list(frames[:-1])
        samples.append(TimeSample(phase, file, line, function, spent, seen_in, callers))
    return samples


class _Sampler:
    """A timer's signal takes the samples, and each is given all the time since the last one.

    Python handles a signal only at a call or at the end of a loop's pass, which may be several
    lines after a slow `a @ b` or `a[rows]`. Such native code releases the GIL, so a second thread
    looks at the stack whenever the signal has had to wait.
    """

    def __init__(self, subject: Subject, waits_for_gpu: bool) -> None:
        self._subject, self._waits_for_gpu = subject, waits_for_gpu
        self._reader = _StackReader()
        self.seconds = defaultdict[Place, float](float)
        self.steps = defaultdict[Place, set[int]](set)
        self._seen_meanwhile: list[Place] = []
        self._seen_before: dict[tuple, list[Place]] = {}  # by where the signal was then handled
        self._is_sampling = self._is_done = False
        self._last = self._next_due = math.inf

    def sample_during(self, work: Callable[[], object]) -> None:
        stepping = handoff.call(threading.get_ident)
        watcher = threading.Thread(target=self._watch, args=(stepping,), daemon=True)
        handler = untraced(self._sample, self._subject.job.adapter)
        earlier = handoff.call(signal.signal, signal.SIGALRM, handler)
        signal.siginterrupt(signal.SIGALRM, False)
        self._last = perf_counter()
        self._next_due = self._last + _INTERVAL_S
        signal.setitimer(signal.ITIMER_REAL, _INTERVAL_S, _INTERVAL_S)
        watcher.start()
        try:
            work()
        finally:
            self._is_done = True
            signal.setitimer(signal.ITIMER_REAL, 0)
            handoff.call(signal.signal, signal.SIGALRM, earlier)
            self.seconds[OTHER_PHASE, ()] += perf_counter() - self._last
            watcher.join()

    def _sample(self, _: int, frame: FrameType | None) -> None:
        if self._is_sampling:
            return
        self._is_sampling, toolkit = True, self._subject.toolkit
        is_late = perf_counter() > self._next_due + _LATE_S
        # Otherwise the kernels' time goes to whichever line next waits for them.
        if self._waits_for_gpu:
            toolkit.wait()
        elapsed = perf_counter() - self._last
        places = self._places(frame, is_late)
        for (phase, frames), count in Counter(places).items():
            if phase == _OFF_THE_CLOCK:
                continue
            if phase == "forward" and not toolkit.records_gradients():
                phase = _WITHOUT_GRADIENTS
            self.seconds[phase, frames] += elapsed * count / len(places)
            self.steps[phase, frames].add(self._subject.current_step() or 0)
        self._last = perf_counter()
        self._next_due = self._last + _seconds_to_next_signal()
        self._is_sampling = False

    def _places(self, frame: FrameType | None, is_late: bool) -> list[Place]:
        """Where the time has gone. While all cores are busy the second thread often misses its
        turn, so a late signal goes to what it last saw on the way to the same instruction."""
        here = self._reader.place_of(frame)
        if (is_late or here[0] == "callbacks") and (callback := self._running_callback()):
            self._seen_meanwhile = []
            return [callback]
        instruction = here, frame and (frame.f_code, frame.f_lasti)
        seen, self._seen_meanwhile = self._seen_meanwhile, []
        if seen:
            self._seen_before[instruction] = seen
            return seen
        return self._seen_before.get(instruction, [here]) if is_late else [here]

    def _running_callback(self) -> Place | None:
        """Keras may run a callback on another thread, which then takes its time from this one."""
        if "keras" in sys.modules:
            for thread, frame in sys._current_frames().items():
                if thread != threading.get_ident():
                    phase, frames = self._reader.place_of(frame)
                    if phase == "callbacks" and frames:
                        return phase, frames
        return None

    def _watch(self, thread: int) -> None:
        while not self._is_done:
            sleep(_seconds_to_next_signal() or _INTERVAL_S)
            if perf_counter() > self._next_due and not self._is_sampling:
                self._seen_meanwhile.append(self._reader.place_of(sys._current_frames()[thread]))


def _seconds_to_next_signal() -> float:
    return signal.getitimer(signal.ITIMER_REAL)[0]


def _is_in_hook(frame: FrameType) -> bool:
    """The hooks call the functions that they watch, so only the innermost frame can tell."""
    if frame.f_code.co_filename.endswith(_HOOK_WRAPPER) and frame.f_back:
        frame = frame.f_back
    code = frame.f_code
    is_ours = any(part in code.co_filename for part in _HOOK_FILES)
    return is_ours and code.co_name not in _WAITING_HOOKS


class _StackReader:
    def __init__(self) -> None:
        self._patterns = list(_PHASES_IN_ANY_FRAMEWORK)
        for toolkit in backends.toolkits():
            self._patterns += toolkit.phases
        self._known: dict[CodeType, tuple[str | None, bool]] = {}

    def place_of(self, frame: FrameType | None) -> Place:
        """The innermost phase, and the user's frames."""
        phase, frames = HOOKS_PHASE if frame and _is_in_hook(frame) else None, []
        while frame:
            code = frame.f_code
            own_phase, is_users_frame = self._read(code)
            encloses = own_phase in _ENCLOSING_PHASES and phase != HOOKS_PHASE
            if own_phase and (phase is None or encloses):
                phase = own_phase
            if is_users_frame and code.co_name not in _COMPREHENSIONS:
                line = frame.f_lineno or code.co_firstlineno
                frames.append((original_path(code.co_filename), line, code.co_name))
            frame = frame.f_back
        return phase or OTHER_PHASE, tuple(reversed(frames))

    def _read(self, code: CodeType) -> tuple[str | None, bool]:
        if code not in self._known:
            name = f"{code.co_filename}:{code.co_name}"
            phase = next((phase for pattern, phase in self._patterns if pattern in name), None)
            is_generated = "/compiled/" in name or "__autograph" in name
            is_users_frame = is_users(code.co_filename) and not is_generated
            if phase is None and is_users_frame and code.co_name in ("forward", "training_step"):
                phase = "forward"
            self._known[code] = phase, is_users_frame
        return self._known[code]
