"""Finds the changed lines that the gate's steps never reach, in untimed runs of the head."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchbed.observer import environment, lines
from benchbed.regression.sides import Side
from benchbed.regression.statements import Statement, changed_statements
from benchbed.spec import Case
from benchbed.spec.errors import CaseFailed
from benchbed.spec.text import listed
from benchbed.supervisor.host import Host

_BLOCK_S = 0.5


class Reach(NamedTuple):
    """How far the gate has followed one case."""

    case: Case
    last_step: int
    has_ended: bool


class Unreached(NamedTuple):
    places: list[str]  # such as "train.py:12-14"
    note: str


def find_unreached(sides: Sequence[Side], reaches: Sequence[Reach]) -> Unreached | None:
    head = sides[1]
    waiting = _changes(*sides)
    if not (waiting and reaches and head.root):
        return None
    request = head.host.exchange / "changed-lines.json"
    wanted = {file: _lines_to_watch(statements) for file, statements in waiting.items()}
    request.write_text(json.dumps(wanted))
    variables = environment.variables(
        f"{lines.__name__}:follow_if_asked", head.host.servers.variables(reaches[0].case.backend)
    )
    # Compiled code does not run line by line.
    variables |= {lines.VARIABLE: str(request), "TORCHDYNAMO_DISABLE": "1"}
    host = head.host.with_sweep(head.host.sweep, variables)
    try:
        for reach in reaches:
            if _not_run(waiting, request):
                _follow(host, reach, waiting, request)
    except CaseFailed as failure:
        note = f"It is not known whether the changed lines ran: {failure.reason.rstrip('.')}."
        return Unreached([], note)

    places = []
    for file, statements in _not_run(waiting, request).items():
        name = Path(file).relative_to(head.root)
        places += [f"{name}:{span}" for span in _spans(statements)]
    if not places:
        return None
    when = "the whole script"
    if not all(reach.has_ended for reach in reaches):
        when = f"steps 1 to {max(reach.last_step for reach in reaches):,}"
    note = f"These changed lines never ran in {when}, so no verdict covers them: {listed(places)}."
    return Unreached(places, note)


def _changes(base: Side, head: Side) -> dict[str, list[Statement]]:
    """By path, in the modules that the head has imported."""
    if not (base.root and head.root):
        return {}
    changes = {}
    for name in head.changed:
        new, old = head.root / name, base.root / name
        if name not in head.imported or new.suffix != ".py":
            continue
        # A new file may be one of those that have gone, under another name.
        earlier = [old] if old.is_file() else [base.root / one for one in base.files - head.files]
        sources = [one.read_bytes() for one in earlier if one.suffix == ".py"] or [b""]
        found = [changed_statements(source, new.read_bytes()) for source in sources]
        if fewest := min(found, key=len):
            changes[str(new)] = fewest
    return changes


def _lines_to_watch(statements: list[Statement]) -> list[int]:
    watched = {line for one in statements for line in one.lines}
    return sorted(watched | {one.main_line for one in statements if one.main_line})


def _follow(host: Host, reach: Reach, waiting: dict[str, list[Statement]], request: Path) -> None:
    """Until every changed line has run, which is usually in the first step."""
    with host.start(reach.case) as worker:
        if reach.has_ended:
            worker.ends_after = reach.last_step
        worker.open()
        goal = reach.last_step + reach.has_ended
        while worker.steps_taken < goal and not worker.ended_after and _not_run(waiting, request):
            worker.run_up_to(min(goal - worker.steps_taken, worker.block_steps(_BLOCK_S)))


def _not_run(waiting: dict[str, list[Statement]], request: Path) -> dict[str, list[Statement]]:
    ran = lines.lines_that_ran(request)
    left: dict[str, list[Statement]] = {}
    for file, statements in waiting.items():
        for one in statements:
            is_for_other_use = one.main_line and (file, one.main_line) not in ran
            if not (is_for_other_use or any((file, line) in ran for line in one.lines)):
                left.setdefault(file, []).append(one)
    return left


def _spans(statements: list[Statement]) -> list[str]:
    """Neighbouring statements are named together."""
    spans: list[list[int]] = []
    for one in sorted(statements, key=lambda one: one.lines.start):
        if spans and one.lines.start <= spans[-1][1] + 1:
            spans[-1][1] = one.lines[-1]
        else:
            spans.append([one.lines.start, one.lines[-1]])
    return [str(first) if first == last else f"{first}-{last}" for first, last in spans]
