"""Finds the statements that a change touches. Comments, docstrings and formatting do not count."""

import ast
import copy
import difflib
from collections.abc import Iterator
from typing import NamedTuple

_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")
# These leave no trace of their own when they run.
_SILENT = (ast.Pass, ast.Global, ast.Nonlocal, ast.Try, ast.TryStar, ast.ExceptHandler)
_MAIN_GUARD = "if __name__ == '__main__':"


class Statement(NamedTuple):
    text: str  # without the statements inside it
    lines: range  # the same
    block: tuple[str, ...]  # the texts of the statements around it, outermost first
    main_line: int | None  # the first line under `if __name__ == "__main__":`, if it is there


def changed_statements(old_source: bytes, new_source: bytes) -> list[Statement]:
    """Those of the new source. A statement that was removed is represented by its neighbour."""
    old, new = _statements(old_source), _statements(new_source)
    before, after = ([(len(one.block), one.text) for one in side] for side in (old, new))
    matcher = difflib.SequenceMatcher(None, before, after, autojunk=False)
    changed = []
    for action, old_start, _, start, end in matcher.get_opcodes():
        if action == "delete":
            neighbours = new[max(0, start - 1) : start + 1]
            changed += [one for one in neighbours if one.block == old[old_start].block][:1]
        elif action != "equal":
            changed += new[start:end]
    return [one for one in dict.fromkeys(changed) if _can_be_seen(one)]


def _can_be_seen(statement: Statement) -> bool:
    """Numba and Triton compile a function without running it."""
    for header in statement.block:
        decorators = [line for line in header.splitlines() if line.startswith("@")]
        if "TYPE_CHECKING" in header or any(map(_is_compiled_unseen, decorators)):
            return False
    return True


def _is_compiled_unseen(decorator: str) -> bool:
    return any(word in decorator for word in ("jit", "vectorize")) and "jax" not in decorator


def _statements(source: bytes) -> list[Statement]:
    try:
        return list(_walk(ast.parse(source).body, (), None))
    except (SyntaxError, ValueError):  # it cannot have been imported
        return []


def _walk(nodes: list, block: tuple[str, ...], main_line: int | None) -> Iterator[Statement]:
    for node in nodes:
        header = copy.copy(node)
        blocks = {name: getattr(node, name) for name in _BLOCKS if getattr(node, name, None)}
        for name in blocks:
            setattr(header, name, [])
        text = ast.unparse(header).strip()
        if isinstance(node, ast.stmt) and not _is_silent(node):
            parts = [part for part in ast.walk(header) if part is not header]
            first = min(getattr(part, "lineno", node.lineno) for part in [node, *parts])
            last = max(getattr(part, "end_lineno", node.lineno) for part in parts or [node])
            yield Statement(text, range(first, max(last, node.lineno) + 1), block, main_line)
        for name, inner in blocks.items():
            is_main = text == _MAIN_GUARD and name == "body"
            inner_main = inner[0].lineno if is_main else main_line
            yield from _walk(inner, (*block, f"{text} {name}"), inner_main)


def _is_silent(node: ast.stmt) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    is_annotation = isinstance(node, ast.AnnAssign) and node.value is None
    return is_docstring or is_annotation or isinstance(node, _SILENT)
