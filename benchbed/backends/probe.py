"""How a run is watched and steadied, so that its training can be compared with another's."""

from collections.abc import Callable
from typing import Any, Protocol

from benchbed.observer.dropout import replace_keras_dropout
from benchbed.observer.patches import Patches
from benchbed.spec.training import Replay, Schedule, Settings

# Given a weight and its gradient. It may give a gradient to use instead.
GradientHandler = Callable[[Any, Any], Any]


class Schedulers(Protocol):
    def note_step(self, number: int) -> None: ...

    def run_ahead(
        self, last_step: int, pass_steps: int | None, seconds: float
    ) -> Schedule | None: ...


class Probe:
    """Creating one patches the framework. This base class sees no gradients."""

    def __init__(self, replay: Replay, seed: int) -> None:
        self.replay, self.step_seed = replay, seed
        self.on_gradient: GradientHandler | None = None
        # While it is set, optimisers change neither the weights nor their own state.
        self.withholds_updates = False
        self.has_withheld = False
        self.has_unforced_update = False  # one that did not come from the gradients given to it
        self.has_gpu_generator = False
        self.settings: dict[int, Settings] = {}  # by the id of a weight
        self.dropouts: set[str] = set()
        self.samplers: set[str] = set()
        self.sampler_seeds: set[int] = set()  # that the code has given to DistributedSampler
        self.input_sum = 0.0  # over the calls of its models, for as long as those are watched
        self.patches = Patches()

    def replace_keras_dropout(self) -> None:
        if not self.replay.across_frameworks:
            replace_keras_dropout(self.patches, self.dropouts)

    @property
    def has_replaced_draws(self) -> bool:
        """Whether it stands in for a shuffle or for dropout, which would draw random numbers."""
        return bool(self.dropouts)

    def alike_in_workers(self) -> list[str]:
        """The generators that started from the same state in two of a loader's processes."""
        return []

    def copies_of(self, tensor: Any) -> list[Callable[[], Any]]:
        """Weak references to the other live tensors that equal this weight."""
        return []

    def begin(self, holder: Any) -> bool:
        """Call it before the first recorded step, with what holds the weights. Says whether the
        model normalises by the statistics of this process's batch."""
        return False

    def schedulers(self) -> Schedulers | None:
        """Call it once the code has built its optimisers."""
        return None

    def end_step(self) -> tuple[float | None, float | None]:
        """The loss that the step differentiated and its learning rate, where they were seen."""
        return None, None

    def switch_tf32_off(self) -> list[str]:
        """Gives the kinds of operator in which it was allowed."""
        return []

    def restore_tf32(self) -> None:
        pass

    def lowest_precision(self) -> str | None:
        """Of the arithmetic so far, apart from TF32. None if it cannot be seen."""
        return "float32"

    def random_state(self) -> bytes:
        """Of the framework's global generators. It is the same on any device until one draws."""
        return b""

    def compute_in_float64(self, tensors: list[Any]) -> bool:
        """Convert these weights, and whatever meets them. False if the framework cannot."""
        return False
