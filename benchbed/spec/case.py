"""A case: one point of a sweep. Its fields are the axes, the flags and the first columns."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta


@dataclass(frozen=True, eq=False)
class Axis:
    """With its field's type and default, all that the harness knows of an axis."""

    help: str
    sweep: tuple[Any, ...] = ()  # a sweep's values, if none is given and the default will not do
    only_with: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # values of other axes
    names_itself: bool = False  # whether a value is clear without the axis's name
    general: bool = False  # whether users' subjects have it too


Scalar = str | int | float | bool | None

_PATTERNED = {"weights": ("sparse", "masked")}
_BLOCK_PATTERNS = ("blocks", "magnitude-blocks")
_TRAINING = {"task": ("train",)}


class Case(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What to train, and where. Stored ids depend on these defaults, so they never change."""

    backend: Annotated[
        str,
        Axis(
            "numpy, torch, tensorflow, jax, native, a plug-in, or module:attribute",
            general=True,
            names_itself=True,
        ),
    ]
    device: Annotated[str, Axis("cpu, gpu, gpu:1", general=True, names_itself=True)] = "cpu"
    workload: Annotated[
        Literal["mnist", "soak", "shuffle-parity"], Axis("the data and the loss", names_itself=True)
    ] = "mnist"
    batch_size: Annotated[
        Annotated[int, Meta(ge=1, le=2**40)],
        Axis("samples a step", sweep=(100, 512, 1024, 2048), general=True),
    ] = 100
    weights: Annotated[
        Literal["dense", "sparse", "masked"],
        Axis(
            "how hidden layers are stored",
            sweep=("dense", "sparse"),
            names_itself=True,
        ),
    ] = "dense"
    density: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        Axis("share of weights that a sparse or masked layer keeps", (0.1,), _PATTERNED),
    ] = None
    pattern: Annotated[
        Literal["random", "magnitude", "blocks", "magnitude-blocks"] | None,
        Axis("which weights it keeps", ("random",), _PATTERNED),
    ] = None
    block_size: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Axis(
            "side of a pattern's square blocks",
            sweep=(64,),
            only_with=_PATTERNED | {"pattern": _BLOCK_PATTERNS},
        ),
    ] = None
    layout: Annotated[
        Literal["auto", "csr", "csc", "coo"] | None,
        Axis(
            "format of sparse weights",
            sweep=("auto",),
            only_with={"weights": ("sparse",)},
            names_itself=True,
        ),
    ] = None
    hidden: Annotated[str, Axis("hidden widths, such as 300x100, or none")] = "300x100"
    chains: Annotated[int, Meta(ge=1, le=1024), Axis("sub-networks whose logits are averaged")] = 1
    params: Annotated[
        Literal["separate", "flat"],
        Axis("a tensor each, or one vector for all", names_itself=True),
    ] = "separate"
    mode: Annotated[
        Literal["tuned", "compiled", "eager"],
        Axis("how the framework is driven", names_itself=True),
    ] = "tuned"
    precision: Annotated[
        Literal["float32", "float64", "tf32", "bfloat16"],
        Axis("the arithmetic", names_itself=True),
    ] = "float32"
    feed: Annotated[
        Literal["resident", "stream"],
        Axis("data on the device, or copied each step", only_with=_TRAINING, names_itself=True),
    ] = "resident"
    optimizer: Annotated[
        Literal["adam", "sgd"], Axis("the update rule", only_with=_TRAINING, names_itself=True)
    ] = "adam"
    learning_rate: Annotated[float, Meta(gt=0, le=1e30), Axis("step size", only_with=_TRAINING)] = (
        3e-4
    )
    seed: Annotated[
        int, Meta(ge=0, lt=2**32), Axis("sets weights, pattern and batch order", general=True)
    ] = 0
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None,
        Axis("CPU threads", general=True),
    ] = None
    heap: Annotated[
        Literal["steady", "default"],
        Axis("keep freed memory, or let glibc trim it", general=True),
    ] = "steady"
    task: Annotated[
        Literal["train", "infer"],
        Axis("a training step, or the forward pass alone", names_itself=True, general=True),
    ] = "train"
    # A user's own subject: its function's name, its file's name, and its own axes.
    subject: str | None = None
    source: str | None = None
    own_axes: tuple[tuple[str, Scalar], ...] = ()
    is_script: bool = False
    chooses_batch_size: bool = False  # a script without {batch_size}, so `batch_size` means nothing

    @property
    def id(self) -> str:
        """A name for files, which stays the same when a later release adds an axis."""
        values = msgspec.structs.asdict(self)
        chosen = {name: value for name, value in values.items() if value != DEFAULTS[name]}
        return hashlib.sha256(msgspec.json.encode(chosen, order="sorted")).hexdigest()[:16]

    @property
    def axes(self) -> dict[str, Any]:
        """The values by column. An axis that does not apply is None."""
        values = {
            name: getattr(self, name) if self._has(axis) else None for name, axis in AXES.items()
        }
        if self.chooses_batch_size:
            values["batch_size"] = None
        return values | {"subject": self.subject, "source": self.source} | dict(self.own_axes)

    def _has(self, axis: Axis) -> bool:
        if self.subject:
            return axis.general
        return all(getattr(self, name) in values for name, values in axis.only_with.items())

    @property
    def widths(self) -> list[int]:
        return [] if self.hidden == "none" else [int(width) for width in self.hidden.split("x")]

    @property
    def stores_blocks(self) -> bool:
        """With a named layout, a pattern of blocks is stored value by value, like any other."""
        return self.weights == "sparse" and bool(self.block_size) and self.layout == "auto"

    @property
    def stores_single_values(self) -> bool:
        return self.weights == "sparse" and not self.stores_blocks

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("gpu")

    @property
    def device_index(self) -> int:
        return int(self.device.partition(":")[2] or 0)

    @property
    def dtype(self) -> str:
        """The type of the stored parameters. The reduced precisions keep theirs in float32."""
        return "float64" if self.precision == "float64" else "float32"

    @property
    def longest_block(self) -> int:
        """The most steps that one call of `Trainer.train` is given."""
        return max(16, min(1024, 2**17 // self.batch_size))

    def __str__(self) -> str:
        shown = ("backend", "device", "weights", "batch_size", "threads")
        unusual = [
            f"{name}={value}"
            for name, axis in AXES.items()
            if name not in shown
            and (value := getattr(self, name)) not in (DEFAULTS[name], *axis.sweep)
        ]
        own = [f"{name}={value}" for name, value in self.own_axes]
        main = [self.backend, self.device, self.weights, f"batch {self.batch_size}"]
        if self.subject:
            main = [subject_name(self.axes), self.backend, self.device, main[-1]]
        if self.chooses_batch_size:
            main.pop()
        return " ".join(filter(None, main + unusual + own))


AXES: dict[str, Axis] = {
    field.name: about
    for field in msgspec.structs.fields(Case)
    for about in get_args(field.type)
    if isinstance(about, Axis)
}
DEFAULTS: dict[str, Any] = {field.name: field.default for field in msgspec.structs.fields(Case)}


def subject_name(axes: Mapping[str, Any]) -> str:
    """For people. A script's own name may hold a placeholder, as in `python {script}`."""

    def value(placeholder: re.Match) -> str:
        return Path(str(axes.get(placeholder[1].replace("-", "_"), placeholder[0]))).name

    return re.sub(r"\{([\w-]+)\}", value, str(axes.get("subject")))
