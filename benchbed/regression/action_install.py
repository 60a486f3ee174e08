"""The action's first step: installs benchbed without changing any package that is already there.

It runs as a file before benchbed is installed, so it imports only the standard library.
"""

import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path


def constraints() -> str:
    """An upgraded NumPy would change what is measured."""
    versions: dict[str, str] = {}
    for found in distributions():
        versions.setdefault(str(found.name).lower().replace("_", "-"), found.version)
    versions.pop("benchbed", None)
    return "".join(f"{name}=={version}\n" for name, version in versions.items())


def installer() -> list[str]:
    """An environment that uv has made has no pip."""
    if not find_spec("pip"):
        if uv := shutil.which("uv"):
            return [uv, "pip", "install", "--python", sys.executable]
        subprocess.run([sys.executable, "-m", "ensurepip"], check=False)
    return [sys.executable, "-m", "pip", "install"]


def main() -> None:
    source = Path(__file__).resolve().parents[2]
    with tempfile.TemporaryDirectory() as folder:
        pins = Path(folder, "constraints.txt")
        pins.write_text(constraints())
        done = subprocess.run([*installer(), "--quiet", "--constraint", str(pins), str(source)])
    if done.returncode:
        print(
            "error: benchbed could not be installed beside your packages, which are left as they "
            "are. If one is too old for it, as shown above, upgrade it in an earlier step.",
            file=sys.stderr,
        )
        sys.exit(2)


if __name__ == "__main__":
    main()
