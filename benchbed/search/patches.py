"""Writes a combination of levers into a script's source, and keeps its formatting."""

import difflib
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import libcst as cst
from libcst import matchers
from libcst.metadata import MetadataWrapper, PositionProvider

from benchbed.analysis.answers.levers import git_flags
from benchbed.observer.edits import Edit
from benchbed.spec.levers import Offer, join_levers, lever
from benchbed.store.secrets import hide_text

_IMPORTS = cst.Import, cst.ImportFrom


class NotEditable(Exception):
    """The source is not as an edit needs it."""


@dataclass
class Patch:
    project: Path
    modules: dict[Path, cst.Module]  # the new version of each file

    @property
    def versions(self) -> dict[str, str]:
        return {str(file): module.code for file, module in self.modules.items()}

    def diff(self) -> bytes:
        """As `git apply` takes it, in the project's top folder. A secret cannot be hidden in a line
        that git must match, so the unchanged lines are left out if one of them has a secret."""
        with_context = self._diff(context=1)
        return self._diff(context=0) if _has_secret(with_context) else with_context

    def _diff(self, context: int) -> bytes:
        parts = []
        for file, module in sorted(self.modules.items()):
            name = bytes(file.relative_to(self.project))
            old, new = (
                re.findall(rb"[^\n]*\n|[^\n]+", c) for c in (file.read_bytes(), module.bytes)
            )
            names = b"a/" + name, b"b/" + name
            parts.append(b"diff --git %s %s\n" % names)
            for line in difflib.diff_bytes(difflib.unified_diff, old, new, *names, n=context):
                is_whole = line.endswith(b"\n")
                parts.append(line if is_whole else line + b"\n\\ No newline at end of file\n")
        return b"".join(parts)

    def command(self, saved: Path) -> str:
        """In a subfolder, git would silently skip the files that lie outside it."""
        flags = git_flags(self.text())
        if Path.cwd() == self.project:
            return shlex.join(["git", "apply", *flags, str(saved)])
        top = os.path.relpath(self.project)
        return shlex.join(["git", "-C", top, "apply", *flags, os.path.relpath(saved, top)])

    def text(self) -> str:
        """For people."""
        lines = self.diff().decode(errors="replace").splitlines()
        return "\n".join(line for line in lines if not line.startswith(("diff ", "--- ", "\\")))


def _has_secret(diff: bytes) -> bool:
    text = diff.decode(errors="replace")
    return hide_text(text) != text


def write_patch(
    offers: Sequence[Offer], script: str | None, project: Path, is_plain: bool = True
) -> Patch | None:
    """With `is_plain`, a lever is written as framework code wherever that is possible. The others
    go into one call of `benchbed.apply` in `script`. None if the project does not hold that."""
    if not (script and (main := Path(script).resolve()).is_relative_to(project)):
        return None
    # What `apply` puts around a model must see every other lever that is put there.
    wrappers = [offer for offer in offers if lever(offer.name).wraps_model]
    plain = [one for one in offers if is_plain and one.edits]
    plain = [one for one in plain if one not in wrappers or len(wrappers) == 1]
    try:
        plain = [offer for offer in plain if _is_possible(offer.edits, main, project)]
        modules = _edited([edit for offer in plain for edit in offer.edits], main, project)
        if rest := [offer.name for offer in offers if offer not in plain]:
            call = f'benchbed.apply("{join_levers(rest)}")'
            modules[main] = _with_statement(modules.get(main) or _parsed(main, project), call)
    except NotEditable:
        return None
    return Patch(project, modules)


def _is_possible(edits: Sequence[Edit], main: Path, project: Path) -> bool:
    try:
        return not _has_secret(Patch(project, _edited(edits, main, project)).diff())
    except NotEditable:
        return False


def _parsed(file: Path, project: Path) -> cst.Module:
    try:
        if file.is_relative_to(project):
            return cst.parse_module(file.read_bytes())
    except (OSError, ValueError, SyntaxError, cst.ParserSyntaxError):
        pass
    raise NotEditable


def _edited(edits: Sequence[Edit], main: Path, project: Path) -> dict[Path, cst.Module]:
    by_file: dict[Path, list[Edit]] = {}
    for edit in dict.fromkeys(edits):
        by_file.setdefault(Path(edit.place.file).resolve() if edit.place else main, []).append(edit)
    modules = {}
    for file, own in by_file.items():
        module = _parsed(file, project)
        editor = _CallEditor([edit for edit in own if edit.place], module.code)
        module = MetadataWrapper(module).visit(editor)
        if editor.left:
            raise NotEditable
        for edit in own:
            if edit.kind == "statement":
                setting = re.split(r"[ (]", edit.text)[0].rpartition(".")[2]
                if setting in module.code:  # the script's own line would overrule it
                    raise NotEditable
                module = _with_statement(module, edit.text)
            elif edit.kind == "autocast":
                module = _with_import(module, "torch")
        modules[file] = module
    return modules


class _CallEditor(cst.CSTTransformer):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, edits: list[Edit], source: str) -> None:
        super().__init__()
        self.left = edits
        self._lines = re.split(r"\r\n|\r|\n", source)

    def _take(self, call: cst.CSTNode, kind: str) -> list[Edit]:
        end = self.get_metadata(PositionProvider, call).end
        column = len(self._lines[end.line - 1][: end.column].encode())
        found = [
            e for e in self.left if e.place and (e.kind, *e.place[1:]) == (kind, end.line, column)
        ]
        self.left = [edit for edit in self.left if edit not in found]
        return found

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        for edit in self._take(original_node, "arguments"):
            callee = updated_node.func
            if getattr(getattr(callee, "attr", callee), "value", None) != edit.text:
                raise NotEditable  # the call is inside a library, which this line has called
            for name, value in edit.arguments:
                updated_node = _with_argument(updated_node, name, value, name in edit.given)
        return updated_node

    def leave_SimpleStatementLine(
        self, original_node: cst.SimpleStatementLine, updated_node: cst.SimpleStatementLine
    ) -> cst.BaseStatement:
        alone = matchers.SimpleStatementLine([matchers.Assign(value=matchers.Call())])
        if not matchers.matches(original_node, alone):
            return updated_node
        for edit in self._take(original_node.body[0].value, "autocast"):  # type: ignore[attr-defined]
            (assignment,) = updated_node.body
            widened = cst.Call(cst.Attribute(assignment.value, cst.Name("float")))  # type: ignore[attr-defined]
            line = updated_node.with_changes(body=[assignment.with_changes(value=widened)])
            block = cst.IndentedBlock([line.with_changes(leading_lines=[])])
            context = cst.parse_expression(f'torch.autocast("{edit.text}", torch.bfloat16)')
            return cst.With([cst.WithItem(context)], block, leading_lines=line.leading_lines)
        return updated_node


def _with_argument(call: cst.Call, name: str, source: str, is_given: bool) -> cst.Call:
    arguments, value = list(call.args), cst.parse_expression(source)
    named = [at for at, one in enumerate(arguments) if one.keyword and one.keyword.value == name]
    spread = [at for at, one in enumerate(arguments) if one.star == "**"]
    if named:
        arguments[named[0]] = arguments[named[0]].with_changes(value=value)
    elif len(spread) == 1:  # in another run, the dict may have this key
        given = arguments[spread[0]].value
        members = given.elements if isinstance(given, cst.Dict) else [cst.StarredDictElement(given)]
        merged = cst.Dict([*members, cst.DictElement(cst.SimpleString(f'"{name}"'), value)])
        arguments[spread[0]] = arguments[spread[0]].with_changes(value=merged)
    elif is_given or spread:
        raise NotEditable
    else:
        tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
        new = cst.Arg(value, cst.Name(name), tight)
        if arguments:  # it takes over the last one's ending, and so may get a line of its own
            last = arguments.pop()
            before = arguments[-1].comma if arguments else cst.MaybeSentinel.DEFAULT
            if not re.fullmatch(
                r".*,\s*\n\s*", cst.Module([]).code_for_node(cst.Arg(value, comma=before))
            ):
                before = cst.MaybeSentinel.DEFAULT
            new = new.with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)
            none = cst.SimpleWhitespace("")
            arguments.append(last.with_changes(comma=before, whitespace_after_arg=none))
        arguments.append(new)
    return call.with_changes(args=arguments)


def _after_imports(module: cst.Module) -> int:
    """The position after the script's docstring and first imports, and what stands among those."""
    position = 0
    for at, line in enumerate(module.body):
        first = line.body[0] if isinstance(line, cst.SimpleStatementLine) else line
        is_docstring = not at and matchers.matches(first, matchers.Expr(matchers.SimpleString()))
        if is_docstring or isinstance(first, _IMPORTS):
            position = at + 1
        elif not re.search(r"environ|sys\.path", module.code_for_node(line)):
            break
    return position


def _inserted(module: cst.Module, position: int, statement: str) -> cst.Module:
    line = cst.parse_statement(statement, module.config_for_parsing)
    return module.with_changes(body=[*module.body[:position], line, *module.body[position:]])


def _with_import(module: cst.Module, package: str) -> cst.Module:
    head = "".join(map(module.code_for_node, module.body[: _after_imports(module)]))
    if re.search(rf"(?m)^import (.+, *)?{package}(\.[\w.]+)? *(,|#|\r?$)", head):
        return module
    return _inserted(module, _after_imports(module), f"import {package}")


def _with_statement(module: cst.Module, statement: str) -> cst.Module:
    module = _with_import(module, statement.partition(".")[0])
    return _inserted(module, _after_imports(module), statement)
