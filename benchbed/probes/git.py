"""The repository around the working directory."""

import subprocess
from pathlib import Path

from benchbed.spec import BenchbedError


def git(
    *arguments: str, cwd: Path | None = None, env: dict[str, str] | None = None, strip: bool = True
) -> str:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=cwd,
            env=env,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise BenchbedError(f"cannot run git: {error.strerror}") from None
    if done.returncode:
        raise BenchbedError(f"git {arguments[0]} failed: {done.stderr.strip()}")
    return done.stdout.strip() if strip else done.stdout


def is_shallow() -> bool:
    return git("rev-parse", "--is-shallow-repository") == "true"


def current_commit() -> tuple[str | None, str | None, bool | None]:
    """The commit, its time, and whether tracked files differ from it."""
    try:
        commit, time = git("log", "-1", "--no-show-signature", "--format=%H %cI").split()
        return commit, time, bool(git("status", "--porcelain", "--untracked-files=no"))
    except BenchbedError:
        return None, None, None


def project_of(folder: Path) -> Path:
    """The top of the repository that holds a folder, or else the folder itself."""
    try:
        return Path(git("rev-parse", "--show-toplevel", cwd=folder)).resolve()
    except BenchbedError:
        return folder.resolve()
