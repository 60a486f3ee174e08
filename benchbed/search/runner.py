"""A search for each combination of the axes that are not searched."""

import time

from msgspec.structs import replace

from benchbed.search.accuracy import AccuracySearch
from benchbed.search.batch_size import BatchSizeSearch
from benchbed.search.budget import Budget
from benchbed.search.tries import Tries, Tuning
from benchbed.spec import Case
from benchbed.spec.sweep import Sweep
from benchbed.store.folder import RunFolder
from benchbed.supervisor.host import Host
from benchbed.supervisor.stretches import is_long, round_length
from benchbed.sweep.plan import expand, read_declarations
from benchbed.sweep.runner import begin_run

MOST_EPOCHS = 20
_FIRST_SIZE, _LARGEST_SIZE, _TRY_SECONDS = 64, 2**24, 0.25
_BUDGET_A_SEARCH_S, _USUAL_ROUNDS = 300, 20  # of a user's code: eight tries, then four finalists
_NO_LIMIT_S = 1e9
_SIZES = [16, 32, 64, 128, 256, 512, 1024, 2048, 4096]
_RATES = {
    "adam": [0.004 * 2**power for power in range(-5, 5)],
    "sgd": [0.2 * 2**power for power in range(-5, 5)],
}


def tune(sweep: Sweep, folder: RunFolder, resume: bool) -> list[tuple[Case, Tuning]]:
    """With `epochs`, which is then the most that a try may take, it searches for the accuracy."""
    began = time.monotonic()
    if not (sweep.epochs or is_long(sweep)):
        sweep = replace(sweep, seconds=sweep.seconds or _TRY_SECONDS)
    folder.check_usable(resume)
    with Host(sweep, compares=True) as planning_host:
        cases = _starting_points(planning_host)
        # Memory is measured only where it can end the search, since that costs time.
        needs_memory = bool(sweep.memory_limit) or any(case.on_gpu for case in cases)
        host = planning_host.with_sweep(replace(sweep, stats=needs_memory and not sweep.epochs))
        budget_s = sweep.budget / len(cases) if sweep.budget else _BUDGET_A_SEARCH_S
        with folder.lock(resume):
            software = {
                c.backend: found for c in cases if (found := host.servers.software(c.backend))
            }
            keeper = begin_run(folder, host, [], software, command="tune")
            tries = Tries(host, folder, keeper, round_length(sweep, budget_s, _USUAL_ROUNDS))
            answers = []
            for number, case in enumerate(cases):
                # A search also gets the time that the earlier ones have left over.
                budget = Budget(budget_s, began + number * budget_s)
                answers.append((host.settings.resolve(case), _search(tries, case, budget)))
            return answers


def _starting_points(host: Host) -> list[Case]:
    searched = {"learning_rate": 3e-4} if host.sweep.epochs else {}
    starts: dict[Case, Case] = {}
    declarations = read_declarations(host)
    host.kind.check_tunable(host.sweep, declarations)
    defaults: dict[str, list] = {"batch_size": [_FIRST_SIZE], "weights": ["dense"]}
    cases = expand(host.sweep, host.inputs, host.servers.devices, defaults, declarations)
    for case in sorted(cases, key=lambda case: case.batch_size):
        starts.setdefault(replace(case, batch_size=1, **searched), case)
    return list(starts.values())


def _search(tries: Tries, case: Case, budget: Budget) -> Tuning:
    sweep, rows = tries.host.sweep, tries.host.kind.rows(case, tries.host.inputs)
    given = sweep.axes.get("batch_size", [])
    limit = budget if sweep.budget else Budget(_NO_LIMIT_S)  # for a search for an accuracy
    if sweep.epochs and rows:
        sizes = given or [size for size in _SIZES if size <= rows] or [rows]
        rates = sweep.axes.get("learning_rate") or _RATES[case.optimizer]
        return AccuracySearch(tries, case, sizes, rates, rows, limit).run()
    if sweep.epochs:
        # Its learning rate is its own affair. As an axis, each value gets a search.
        return AccuracySearch(tries, case, given or _SIZES, [case.learning_rate], None, limit).run()
    if len(given) > 1:
        return BatchSizeSearch(tries, case, max(given), "the largest size given", budget).run()
    if rows:
        return BatchSizeSearch(tries, case, rows, "data", budget).run()
    return BatchSizeSearch(tries, case, _LARGEST_SIZE, "the largest size tried", budget).run()
