"""A case: one point of a sweep. Its fields are the axes, the flags and the first columns."""

import hashlib
from typing import Annotated, Literal

import msgspec
from msgspec import Meta


class Case(msgspec.Struct, frozen=True, kw_only=True):
    """What to train, and where. Stored ids depend on these defaults, so they never change."""

    backend: Annotated[
        str, Meta(description="numpy, torch, tensorflow, jax, a plug-in, or module:attribute")
    ]
    device: Annotated[str, Meta(description="cpu, gpu, gpu:1; by default all that are found")] = (
        "cpu"
    )
    workload: Annotated[
        Literal["mnist", "soak", "shuffle-parity"], Meta(description="the data and the loss")
    ] = "mnist"
    batch_size: Annotated[int, Meta(ge=1, description="samples a step")] = 100
    weights: Annotated[
        Literal["dense", "sparse", "masked"], Meta(description="how hidden layers are stored")
    ] = "dense"
    density: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        Meta(description="share of weights that a sparse or masked layer keeps"),
    ] = None
    pattern: Annotated[
        Literal["random", "magnitude"] | None, Meta(description="which weights it keeps")
    ] = None
    layout: Annotated[
        Literal["auto", "csr", "csc", "coo"] | None, Meta(description="format of sparse weights")
    ] = None
    hidden: Annotated[str, Meta(description="hidden widths, such as 300x100, or none")] = "300x100"
    chains: Annotated[
        int, Meta(ge=1, le=1024, description="sub-networks whose logits are averaged")
    ] = 1
    params: Annotated[
        Literal["separate", "flat"], Meta(description="a tensor each, or one vector for all")
    ] = "separate"
    mode: Annotated[
        Literal["tuned", "compiled", "eager"], Meta(description="how the framework is driven")
    ] = "tuned"
    precision: Annotated[
        Literal["float32", "float64", "tf32", "bfloat16"], Meta(description="the arithmetic")
    ] = "float32"
    feed: Annotated[
        Literal["resident", "stream"], Meta(description="data on the device, or copied each step")
    ] = "resident"
    optimizer: Annotated[Literal["adam", "sgd"], Meta(description="the update rule")] = "adam"
    learning_rate: Annotated[float, Meta(gt=0, le=1e30, description="step size")] = 3e-4
    seed: Annotated[
        int, Meta(ge=0, lt=2**32, description="sets weights, pattern and batch order")
    ] = 0
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None,
        Meta(description="CPU threads; by default all that may be used"),
    ] = None
    heap: Annotated[
        Literal["steady", "default"], Meta(description="keep freed memory, or let glibc trim it")
    ] = "steady"

    @property
    def id(self) -> str:
        """A name for files, which stays the same when a later release adds an axis."""
        fields = msgspec.structs.fields(self)
        chosen = {f.name: v for f in fields if (v := getattr(self, f.name)) != f.default}
        return hashlib.sha256(msgspec.json.encode(chosen, order="sorted")).hexdigest()[:16]

    @property
    def widths(self) -> list[int]:
        return [] if self.hidden == "none" else [int(width) for width in self.hidden.split("x")]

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
        usual = {"density": 0.1, "pattern": "random", "layout": "auto"}
        unusual = [
            f"{field.name}={value}"
            for field in msgspec.structs.fields(self)
            if field.name not in shown
            and (value := getattr(self, field.name)) not in (field.default, usual.get(field.name))
        ]
        main = [self.backend, self.device, self.weights, f"batch {self.batch_size}"]
        return " ".join(main + unusual)


AXES: tuple[str, ...] = Case.__struct_fields__
