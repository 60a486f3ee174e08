"""Finds a user's subjects, in a worker, and reads what they declare."""

import contextlib
import importlib.util
import inspect
import os
import pickle
import random
import re
import sys
import traceback
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchbed import backends
from benchbed.probes import environment, sources
from benchbed.spec.case import Scalar
from benchbed.spec.protocol import Declaration, Preamble, SubjectCode, SubjectFile
from benchbed.spec.script import Script
from benchbed.spec.step import AXES_ATTRIBUTE
from benchbed.subjects.script.axes import declare as declare_script
from benchbed.subjects.user.blame import blamed


def read_preamble(code: SubjectCode, adapter: str) -> Preamble:
    """Run the user's file until it first imports a framework, and note the variables it has set."""
    _choose_keras_backend(adapter)
    stopper = _FrameworkStopper()
    sys.meta_path.insert(0, stopper)
    # A mistake in the file is reported when the whole file is loaded.
    with contextlib.suppress(BaseException):
        load_subjects(code, adapter)
    return stopper.preamble or stopper.preamble_so_far(None)


class _FrameworkStopper:
    """An import hook that stops the file at its first import of a framework."""

    class Stop(BaseException):
        pass

    def __init__(self) -> None:
        self._before = dict(os.environ)
        self.preamble: Preamble | None = None

    def preamble_so_far(self, framework: str | None) -> Preamble:
        return Preamble(environment.changes_since(self._before), framework)

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name not in backends.FRAMEWORKS:
            return
        # A library that only asks whether a framework is installed does not import it.
        stack = traceback.walk_stack(inspect.currentframe())
        if any(frame.f_code.co_name == "_find_and_load_unlocked" for frame, _ in islice(stack, 3)):
            self.preamble = self.preamble or self.preamble_so_far(name)
            raise self.Stop


def read_subject_file(code: SubjectCode, adapter: str) -> SubjectFile:
    environment.withdraw()
    _choose_keras_backend(adapter)
    before = dict(os.environ)
    declarations = []
    for name, subject in load_subjects(code, adapter).items():
        if isinstance(subject, Script):
            declarations.append(_declare_script(name, subject))
        else:
            declarations.append(declare(name, subject))
    return SubjectFile(declarations, environment.changes_since(before))


def _declare_script(name: str, script: Script) -> Declaration:
    axes = {axis: list(values) for axis, values in _stored_values(script.axes).items()}
    with blamed():
        return declare_script(name, script.command, axes)


def _choose_keras_backend(adapter: str) -> None:
    if adapter in backends.FRAMEWORKS:
        os.environ["KERAS_BACKEND"] = adapter


def load_subjects(code: SubjectCode, adapter: str) -> dict[str, Any]:
    """The subjects by name. It runs the user's file, so only a worker may call it."""
    environment.withdraw()
    _choose_keras_backend(adapter)
    with blamed():
        if code.function:
            function = pickle.loads(code.function)
            return {function.__name__: function}
        members = vars(_import(Path(str(code.file)))).items()
    subjects = {}
    for name, member in members:
        is_step = callable(member) and AXES_ATTRIBUTE in getattr(member, "__dict__", ())
        if is_step or type(member) is Script:
            subjects[name] = member
    return subjects


def module_name(file: str) -> str:
    """As `import` would name it, so that relative imports and loaders' processes work."""
    path = Path(file)
    return ".".join(path.with_suffix("").relative_to(import_root(path)).parts)


def import_root(file: Path) -> Path:
    return next(folder for folder in file.parents if not (folder / "__init__.py").exists())


def _import(file: Path) -> Any:
    name = module_name(str(file))
    sys.path.insert(0, str(import_root(file)))
    if "." in name:
        sys.path.append(str(file.parent))
        return importlib.import_module(name)
    specification = importlib.util.spec_from_file_location(name, file)
    assert specification and specification.loader
    module = importlib.util.module_from_spec(specification)
    sys.modules.setdefault(name, module)
    sources.note(str(file))
    specification.loader.exec_module(module)
    return module


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


def declared_values(function: Callable) -> dict[str, dict[Scalar, Any]]:
    """Each axis's values, by the form in which they are shown and stored."""
    return _stored_values(getattr(function, AXES_ATTRIBUTE))


def _stored_values(declared: dict[str, Any]) -> dict[str, dict[Scalar, Any]]:
    axes = {}
    for axis, given in declared.items():
        values = given if isinstance(given, list | tuple | range | np.ndarray) else [given]
        axes[axis] = _by_stored_form(list(values))
    return axes


def _by_stored_form(values: list[Any]) -> dict[Scalar, Any]:
    """Objects that read alike, as two lambdas do, are told apart by their place in the list."""
    forms = [_stored_form(value) for value in values]
    by_form = {}
    for place, (form, value) in enumerate(zip(forms, values, strict=True), 1):
        alike = [other for at, other in enumerate(values) if forms[at] == form]
        if not isinstance(value, Scalar | np.generic) and not _are_equal(alike):
            form = f"{form}#{place}"
        by_form[form] = value
    return by_form


def _are_equal(values: list[Any]) -> bool:
    try:
        return all(other is values[0] or other == values[0] for other in values)
    except (ValueError, RuntimeError):  # arrays compare element by element
        return False


def _stored_form(value: Any) -> Scalar:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Scalar):
        return value
    # Each process must find the same text, but addresses and the order of a set of words vary.
    if isinstance(value, set | frozenset) and any(isinstance(item, str) for item in value):
        return f"{{{', '.join(sorted(map(repr, value)))}}}"
    text = getattr(value, "__name__", None) or str(value)
    if text == object.__repr__(value):
        return type(value).__name__
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def declare(name: str, function: Callable) -> Declaration:
    axes = {axis: list(values) for axis, values in declared_values(function).items()}
    imported = backends.imported()
    if "backend" not in axes and len(imported) < 2:
        axes["backend"] = [imported[0].name if imported else "numpy"]

    accepted, required = [], []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.VAR_KEYWORD:
            accepted += list(axes)
        elif parameter.kind != parameter.VAR_POSITIONAL:
            accepted.append(parameter.name)
            if parameter.default is parameter.empty:
                required.append(parameter.name)
    return Declaration(name, axes, list(dict.fromkeys(accepted)), required)
