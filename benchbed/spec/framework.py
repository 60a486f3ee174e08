"""All that the harness knows of a framework, readable without importing it."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Framework:
    """A plug-in gives one through the entry-point group `benchbed.frameworks`."""

    name: str  # the value of the `backend` axis
    adapter: str  # module:attribute
    module: str | None = None  # what must be installed for it to run
    needs_gpu: bool = False  # so it joins a sweep by default only where there is one
    variables: Mapping[str, str] = field(default_factory=dict)  # defaults for a worker
    preloads: tuple[str, ...] = ()  # imported before the fork, so they must compute nothing
    compiler_preloads: tuple[str, ...] = ()  # the same, where code is compiled or optimised
    unused_imports: tuple[str, ...] = ()  # what the preloads would import, and the adapter ignores
    libraries: tuple[str, ...] = ()  # modules whose versions are stored
    sources: tuple[str, ...] = ()  # patterns, beside the adapter, of other files in its digest
    colour: str | None = None
    toolkit: str | None = None  # module:class that reads its live tensors, for users' subjects
    has_spinning_threads: bool = False  # its CPU threads keep a core busy while they wait
    gpu_name: str = "gpu"  # what `{device}` becomes in a script's command
    steering: tuple[str, ...] = ()  # variables that set its speed, and are stored with a run
    caches: tuple[str, ...] = ()  # variables that name a folder of compiled code
    caches_made_on_import: tuple[str, ...] = ()  # those of them whose folder an import creates
    host_pool: str | None = None  # module:function that finds a pool which malloc does not see
