"""What is needed to say whether two versions of a user's code do the same training.

One run of the baseline, the leader, saves its starting weights and its first gradients. Each other
run follows it: it starts from those weights, and measures its distance from the leader.
"""

from enum import StrEnum

import msgspec

# The largest relative error of rounding one number.
ROUNDING = {
    "float64": 2.0**-53,
    "float32": 2.0**-24,
    "tf32": 2.0**-11,
    "float16": 2.0**-11,
    "bfloat16": 2.0**-8,
}
TO_THE_END_S = 1e9  # stands for no limit on a script's time
NOT_FINITE = 1e30  # stands for a NaN or an infinity, which JSON lacks


class Training(StrEnum):
    SAME = "same"
    CLOSE = "close"
    DIFFERENT = "different"
    UNKNOWN = "unknown"


class Comparison(msgspec.Struct, frozen=True):
    verdict: Training
    note: str
    baseline: str | None = None  # the id of the case that it was compared with
    is_whole: bool = False  # both scripts were seen to their end
    last_step: int | None = None  # up to which the two agree


class Symptoms(msgspec.Struct, kw_only=True):
    """Signs of a silent bug, seen in a few untimed steps. The lists hold names."""

    optimizers: int = 0
    never_cleared: list[str] = []  # tensors whose gradients
    zero_gradients: list[str] = []
    without_optimizer: list[str] = []
    may_rest: list[str] = []  # trained properly, although their updates may be too small to show
    has_fixed_task: bool = True  # one loss on a fixed data set, so that it should not rise
    in_eval_mode: list[str] = []  # layers
    scaler_updates: int = 0  # that a gradient scaler was asked for
    scaler_skips: int = 0

    def with_scaler_counts_of(self, longer_run: "Symptoms | None") -> "Symptoms":
        """A scaler rightly skips its first updates, so a few steps would give a false alarm."""
        if longer_run:
            self.scaler_updates = longer_run.scaler_updates
            self.scaler_skips = longer_run.scaler_skips
        return self


class WeightInfo(msgspec.Struct, array_like=True):
    shape: list[int]
    norm: float  # at the start
    dtype: str
    is_state: bool  # such as a running mean, which no optimiser moves
    is_trainable: bool
    mean: float
    deviation: float


class Reading(msgspec.Struct, array_like=True):
    """One tensor's gradient, update or output in one step."""

    norm: float
    distance: float = 0.0  # from the leader's
    scale: float = 1.0  # the multiple of the leader's that comes closest to it


class StepReadings(msgspec.Struct):
    number: int
    gradients: dict[str, Reading] = {}
    updates: dict[str, Reading] = {}
    outputs: dict[str, Reading] = {}  # of a step that only predicts


class Start(StrEnum):
    """How a follower's starting weights relate to the leader's."""

    SAME = "same"
    COPIED = "copied"
    OWN = "own"  # they differ, and were not or could not be replaced


Settings = dict[str, str]  # an optimiser's class and hyperparameters, as text


class Schedule(msgspec.Struct, kw_only=True):
    """The learning rates that a scheduler will give."""

    rates: list[tuple[int, float]]  # each with the step from which it holds
    last_step: int  # up to which it was followed


class Trace(msgspec.Struct, kw_only=True):
    """What one run showed. A follower's tensors have the leader's names, if they can be paired."""

    trains: bool = True
    first_step: int = 1  # that was recorded. A script takes some steps before its model is known
    starts_late: bool = False  # those steps changed the weights
    weights: dict[str, WeightInfo] = {}
    is_paired: bool = True
    start: Start = Start.SAME
    steps: list[StepReadings] = []  # the first few
    # Whether each of those updates was computed from the leader's gradients.
    used_leaders_gradients: bool = False
    skipped_updates: bool = False  # in those steps, by a gradient scaler
    settings: dict[str, Settings] = {}  # by tensor
    dropouts: list[str] = []  # each kind and rate in use, in words
    batches_a_step: int = 1  # Keras may take several
    draws: list[int] = []  # digests of the random generators' states, after building and each step
    has_gpu_generator: bool = False  # of its own, whose numbers the CPU cannot draw
    precision: str | None = "float32"  # the lowest in use. None if the framework does not show it
    allows_tf32: list[str] = []  # in these kinds of operator
    watched: str | None = None  # the tensor of `update_sizes`
    # How far running statistics and copies of the weights have moved. None if it cannot be told.
    state_after_first_steps: dict[str, float | None] = {}
    state_at_end: dict[str, float | None] = {}
    reseeded: dict[str, tuple[int, int]] = {}  # generators, with two steps that had the same seed
    alike_in_workers: list[str] = []  # generators that had the same seed in two loader processes
    may_end: bool = False
    ended_after: int | None = None  # the steps of a script that ran to its end
    planned_steps: int | None = None  # in all, if its trainer says so
    is_first_steps_only: bool = False  # so its schedule was not run ahead
    schedule: Schedule | None = None  # after the last step, if the code has not ended
    ranks: int = 1
    samples_a_step: int | None = None  # of all the ranks
    input_sums: list[float] = []  # for each rank: of the model's inputs in a script's first steps
    samplers: list[str] = []  # the kinds that shuffle its data
    has_batch_statistics: bool = False  # that each rank takes from its own samples
    # For every step, from `first_step` on:
    losses: list[float] = []  # the mean over the ranks
    learning_rates: list[float | None] = []
    update_sizes: list[float | None] = []
    step_draws: list[int] = []  # as `draws`

    @property
    def last_step(self) -> int:
        return self.first_step + len(self.losses) - 1


def last_common_step(leader: Trace, candidate: Trace) -> int:
    return leader.first_step + min(len(leader.losses), len(candidate.losses)) - 1


class Variation(msgspec.Struct, frozen=True, kw_only=True):
    """A harmless change to the baseline, which shows how much an honest version may differ."""

    in_float64: bool = False
    weight_noise: float = 0.0  # relative, on the starting weights
    noise_seed: int = 0
    seed_offset: int = 0
    keeps_own_start: bool = False
    keeps_own_gradients: bool = False
    takes_curve: bool = True


class Replay(msgspec.Struct, kw_only=True):
    """How to record one run."""

    folder: str  # for the leader's arrays
    leader: Trace | None = None  # None for the leader itself
    is_candidate: bool = False  # a follower is that, or else a variation of the baseline
    variation: Variation = Variation()
    curve_seconds: float = 0.0  # for which the leader goes on after the first steps
    script_seconds: float = 0.0  # the same for a script that is to be seen to its end, if it can be
    batches_a_step: int = 1
    across_devices: bool = False
    across_frameworks: bool = False
    without_compiler: bool = False
    without_autocast: bool = False
    freezes_batch_norm: bool = False
