"""What is known of each rank of a job, under `run` and under `watch` alike."""

import math
from collections.abc import Sequence

import msgspec


class RankFacts(msgspec.Struct, kw_only=True):
    """The observer writes these. Steps are counted from the training's first."""

    rank: int
    ranks: int
    peers: list[int] = []  # the ranks that share its batches out under DDP or FSDP, and itself
    has_ddp: bool = False
    is_split: bool = False  # its weights are shards, as under FSDP or tensor parallelism
    inputs: dict[int, float] = {}  # by step: a digest of the model's first input
    weights: dict[int, list[float]] = {}  # by step: some signed sums of the weights
    orders: list[int] = []  # a digest of the first batch in each pass that should be shuffled
    syncs_an_update: int = 0  # the backward passes in which DDP averages the gradients
    moves_tensors: bool = False  # its own code communicates more than a few numbers at a time
    sends_messages: bool = False  # to single ranks, as the stages of a pipeline do
    waits: dict[int, tuple[float, float]] = {}  # by step: seconds in collectives, and for data

    def has_inputs_of(self, other: "RankFacts") -> bool:
        steps = self.inputs.keys() & other.inputs.keys()
        pairs = [(self.inputs[step], other.inputs[step]) for step in steps]
        return bool(pairs) and all(math.isclose(*pair, rel_tol=1e-12) for pair in pairs)


class RankUse(msgspec.Struct, kw_only=True):
    """One rank's part in the timed steps."""

    facts: RankFacts
    steps: int = 0
    samples: int = 0
    peak_rss_bytes: int | None = None
    peak_device_bytes: int | None = None
    lines: dict[str, float] = {}  # seconds a step, of the user's slowest lines


WHY_UNCOUNTED = (
    "the ranks send tensors to each other, as in a pipeline, and may share their samples"
)


def counted_ranks(ranks: Sequence[RankFacts]) -> list[int] | None:
    """Those whose samples add up to the job's. Ranks that split a model among them train on the
    same samples. None if it cannot be told."""
    first = ranks[0]
    if first.peers:
        return [one.rank for one in ranks if one.rank in first.peers]
    if any(one.sends_messages for one in ranks):
        return None
    distinct: list[RankFacts] = []
    for one in ranks:
        shares_model = one.is_split or one.moves_tensors
        if not (shares_model and any(map(one.has_inputs_of, distinct))):
            distinct.append(one)
    return [one.rank for one in distinct]


SHARED_SAMPLES = "The ranks split the model and share those samples, so each is counted once."
