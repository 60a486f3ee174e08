"""Which code and library versions this process really imported."""

import hashlib
import platform
import sys
from pathlib import Path

from benchbed.observer.places import is_installed, original_path
from benchbed.spec import Framework
from benchbed.spec.record import Software

_PACKAGE = Path(__file__).resolve().parents[1]


def own_modules(adapter_module: str) -> dict[str, str]:
    """The files of the adapter's package, and of every module that no installer put in place."""
    package = adapter_module.partition(".")[0]
    files = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str):
            continue
        is_own = not is_installed(file)
        if (is_own or name.partition(".")[0] == package) and Path(file).is_file():
            files[name] = original_path(str(Path(file).resolve()))
    return files


def describe_software(
    modules: dict[str, str], frameworks: list[Framework], other_code: bytes = b""
) -> Software:
    """`modules` are those of `own_modules`. `other_code` is any that is in no file."""
    versions = {"python": platform.python_version()}
    for name in ["benchbed", *(name for one in frameworks for name in one.libraries)]:
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    outside = [path for path in map(Path, modules.values()) if not path.is_relative_to(_PACKAGE)]
    for one in frameworks:
        if adapter := modules.get(one.adapter.partition(":")[0]):
            outside += [file for glob in one.sources for file in Path(adapter).parent.glob(glob)]
    contents = sorted(path.read_bytes() for path in [*_PACKAGE.rglob("*.py"), *outside])
    digest = hashlib.sha256(b"\0".join([*contents, other_code]))
    return Software(versions=versions, code=digest.hexdigest()[:16])
