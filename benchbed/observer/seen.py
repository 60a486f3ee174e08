"""What is seen of a training step."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Input(NamedTuple):
    shape: tuple[int, ...]
    is_integer: bool
    is_computed: bool  # by another model, so it is not the data itself

    @property
    def sample_axes(self) -> range:
        """Those that could hold the samples. A sequence may be time-major, but the second axis of a
        matrix of floats holds its features, and so does an image's."""
        may_be_sequence = len(self.shape) in (3, 5) or self.is_integer
        return range(min(len(self.shape), 2 if may_be_sequence else 1))


@dataclass(slots=True)
class Call:
    """One call of a whole model."""

    model: int  # the same for all calls of one model
    inputs: dict[str, Input]
    has_embedding: bool = False
    has_padding_token: bool = False
    mask: Any = None  # a tensor that tells tokens from padding
    mask_marks_padding: bool = False
    backward_pass: int | None = None  # the first that reached its output
    # Each of these two differs between a step's calls if the weights changed in between.
    weights_version: int = 0
    updates_before: int = 0
    inner_batch_size: int | None = None  # as a layer with a known layout saw it


@dataclass(slots=True)
class Fetch:
    """One batch from a loader."""

    loader: int
    rows: int | None  # None if the data set makes its own batches
    is_exact: bool  # false if a short batch would go unnoticed
    batches_a_pass: int | None
    starts_pass: bool
    has_mask: bool
    has_new_data: bool  # it is the first batch that its data set has ever given
    may_be_evaluation: bool = False
    # If it starts a pass that a sampler shuffles by its epoch: the data set, and the rows' digest.
    order: tuple[int, int] | None = None


@dataclass(slots=True)
class SeenStep:
    """All that was seen between the ends of two steps."""

    losses: list[Any] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    fetches: list[Fetch] = field(default_factory=list)  # those that were trained on
    updates: list[int] = field(default_factory=list)  # an id for each optimiser's step
    input_wait_s: float = 0.0
    evaluation_s: float = 0.0
    begins_training: bool = False  # of another model than the earlier steps
    # Counts that are stated, and need not be inferred:
    samples: Any = None
    tokens: Any = None
    batches: int | None = None


class Training(NamedTuple):
    """What is being trained, in the framework's own names."""

    models: list[str]
    optimizers: list[str]
    dtypes: list[str]  # of the arithmetic, where that is known beside the weights' own
