"""The sweep that a stored run goes on with, and the folder that its paths start from."""

import contextlib
import os
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchbed.spec import BenchbedError
from benchbed.spec.script import Script
from benchbed.spec.sweep import Sweep, split_subject
from benchbed.spec.text import joined, user_path
from benchbed.spec.values import PATH_SETTINGS
from benchbed.store.folder import RunFolder
from benchbed.store.hiding import hidden_parts
from benchbed.store.privacy import restore, restore_text
from benchbed.subjects.script.command import read_program
from benchbed.supervisor.console import warn
from benchbed.sweep.options import read_sweep

Source = str | os.PathLike | Callable | Script | None  # a sweep file, a file of subjects, or one


@contextlib.contextmanager
def sweep_for(
    folder: RunFolder, file: Source, options: dict[str, Any], resume: bool
) -> Iterator[Sweep]:
    """Within the block, the working directory is one from which the sweep's paths hold."""
    # A sweep file says everything anew.
    is_sweep_file = isinstance(file, str | os.PathLike) and ".py" not in Path(file).name.lower()
    if resume and not folder.is_run:
        warn(f"warning: there is no run in {folder.path} to resume, so a new one is started.")
    if not (resume and folder.is_run) or is_sweep_file:
        yield read_sweep(file, options)
        return

    manifest = folder.read_manifest()
    stored = restore(manifest.sweep)
    sweep = read_sweep(file, options, stored)
    if parts := [part for part in hidden_parts(sweep) if part in hidden_parts(stored)]:
        raise BenchbedError(
            f"cannot resume {folder.path} from its folder alone, because a secret in "
            f"{joined(parts)} was not stored. Repeat the command that began the run, with its "
            f"script or sweep file, and add --resume --out {shlex.quote(str(folder.path))}."
        )
    paths = _paths(sweep)
    if not paths or file or options.keys() & {"command", "subject", *PATH_SETTINGS}:
        yield sweep
        return

    # That folder comes first, since this one may hold another file of the same name.
    began_in = (folder.path.resolve() / restore_text(manifest.directory or ".")).resolve()
    is_elsewhere = manifest.directory and began_in != Path.cwd().resolve()
    missing = [path for path in paths if not _is_found(path, Path())]
    if is_elsewhere and all(_is_found(path, began_in) for path in paths):
        warn(f"Resuming in {began_in}, where the run began.")
        given, folder.path = folder.path, folder.path.absolute()
        try:
            with contextlib.chdir(began_in):
                yield sweep
        finally:
            folder.path = given
    elif not missing:
        yield sweep
    elif sweep.command and read_program(sweep.command).form == "module":
        yield sweep  # it may be installed
    else:
        raise BenchbedError(
            f"cannot resume {folder.path}: there is no {missing[0]} here. Resume from the folder "
            "in which the run began."
        )


def _paths(sweep: Sweep) -> list[str]:
    """The files and folders that the sweep reads. A module stands for its file or its package."""
    paths = [path for path in (sweep.data, sweep.init) if path]
    if sweep.command:
        program = read_program(sweep.command)
        if program.form != "installed":
            is_module = program.form == "module"
            paths.append(program.target.partition(".")[0] if is_module else program.target)
    elif (file := split_subject(sweep.subject or "")[0]).lower().endswith(".py"):
        paths.append(file)
    return [path for path in paths if "{" not in path]


def _is_found(path: str, directory: Path) -> bool:
    return any((directory / user_path(name)).exists() for name in (path, f"{path}.py"))
