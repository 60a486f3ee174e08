"""The registry of frameworks and adapters. Only `get` and `load` import a framework."""

import sys
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

from benchbed.backends.toolkit import Toolkit
from benchbed.probes import gpu
from benchbed.spec import Backend, BenchbedError, Framework, Status
from benchbed.spec.backend import HostPool
from benchbed.spec.errors import CaseFailed, unknown
from benchbed.spec.protocol import Job

__all__ = ["get"]

BUILT_IN: dict[str, Framework] = {
    name: import_module(f"{__name__}.{name}").FRAMEWORK
    for name in ("numpy", "torch", "tensorflow", "jax", "native")
}
FRAMEWORKS = tuple(name for name, framework in BUILT_IN.items() if framework.module == name)


def get(name: str) -> Backend:
    """Import an adapter, and its framework with it.

    Parameters
    ----------
    name : str
        A built-in name, a plug-in's name, or `module:attribute`.

    Returns
    -------
    benchbed.spec.Backend

    Examples
    --------
    >>> benchbed.backends.get("torch").devices()
    """
    found = resolve_name(target(name))
    is_instance = hasattr(found, "start") and not isinstance(found, type)
    return found if is_instance else found()


def load(name: str) -> Backend:
    """As `get`, in a worker: an adapter that is not there makes its case `unavailable`."""
    try:
        return get(name)
    except (ImportError, AttributeError, BenchbedError) as error:
        absent = getattr(error, "name", None)
        hint = f"; {install_hint(absent)}" if absent in FRAMEWORKS else ""
        if absent == "cupy":
            hint = "; add benchbed's extra cuda12 or cuda13, whichever your driver has"
        raise CaseFailed(Status.UNAVAILABLE, f"cannot load {name}: {error}{hint}") from None


def import_framework(name: str) -> None:
    """For a worker that was not forked from a server that had it."""
    if name in FRAMEWORKS:
        load(name)


def target(name: str) -> str:
    """The `module:attribute` that a name stands for."""
    module, _, attribute = name.partition(":")
    if all(part.isidentifier() for part in [*module.split("."), *attribute.split(".")]):
        return name
    if not (found := framework(name)):
        raise unknown("backend", name, [*BUILT_IN, *_plug_ins(), "module:attribute"])
    return found.adapter


def framework(name: str) -> Framework | None:
    return BUILT_IN.get(name) or (None if ":" in name else _plug_ins().get(name))


def cache_variables(folder: Path, adapter: str = "numpy") -> dict[str, str]:
    """The variables that have each compiler keep its code under this folder."""
    variables = {}
    for one in frameworks_for(adapter):
        for name in one.caches:
            variables[name] = str(folder / name)
    return variables


def own_cache_variables(job: Job) -> dict[str, str]:
    """Those that a worker sets for its case. The others stay as its fork server has set them."""
    variables = cache_variables(job.compile_cache, job.adapter)
    return {name: path for name, path in variables.items() if name not in job.shared_caches}


def frameworks_for(adapter: str) -> list[Framework]:
    """Those whose settings hold for an adapter: its own, and any that it may be built on."""
    own = None if adapter in BUILT_IN else framework(adapter)
    return [*BUILT_IN.values(), own] if own else list(BUILT_IN.values())


def imported() -> list[Framework]:
    """The built-in frameworks that this process uses, whichever adapter brought them in."""
    return [one for one in BUILT_IN.values() if one.module in sys.modules]


def toolkit_of(name: str) -> Toolkit:
    """How to read the live tensors of a framework. It imports that framework."""
    found = framework(name)
    if not (found and found.toolkit):
        names = ", ".join(name for name, one in BUILT_IN.items() if one.toolkit)
        raise CaseFailed(Status.UNSUPPORTED, f"a subject's backend is one of {names}, not {name}")
    return resolve_name(found.toolkit)()


def toolkits() -> list[Toolkit]:
    """Those of the frameworks that this process uses; NumPy's, if it uses none."""
    return [toolkit_of(one.name) for one in imported() if one.toolkit] or [Toolkit()]


def host_pool() -> HostPool | None:
    pools = (resolve_name(one.host_pool)() for one in imported() if one.host_pool)
    return next(filter(None, pools), None)


def installed() -> list[str]:
    return [name for name, one in (BUILT_IN | _plug_ins()).items() if _is_installed(one)]


def missing() -> list[str]:
    return [name for name in FRAMEWORKS if not _is_installed(BUILT_IN[name])]


def install_hint(*frameworks: str) -> str:
    return f"add with: pip install {' '.join(frameworks)}"


def _is_installed(one: Framework) -> bool:
    is_there = one.module is None or find_spec(one.module) is not None
    return is_there and (not one.needs_gpu or bool(gpu.visible_cards()))


def _plug_ins() -> dict[str, Framework]:
    return _plug_ins_on(tuple(sys.path))


@cache
def _plug_ins_on(import_path: tuple[str, ...]) -> dict[str, Framework]:
    found = {
        point.name: Framework(name=point.name, adapter=f"{point.module}:{point.attr or ''}")
        for point in entry_points(group="benchbed.backends")
    }
    for point in entry_points(group="benchbed.frameworks"):
        try:
            described = point.load()
            found[described.name] = described
        except Exception as error:
            raise BenchbedError(f"the plug-in {point.value} cannot be read: {error}") from None
    return {name: one for name, one in found.items() if name not in BUILT_IN}
