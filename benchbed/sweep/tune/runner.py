"""A search for each combination of the axes that are not searched."""

from msgspec.structs import replace

from benchbed.data.workloads import WORKLOADS
from benchbed.spec import BenchbedError, Case
from benchbed.spec.sweep import Sweep
from benchbed.store.folder import RunFolder
from benchbed.supervisor.host import Host
from benchbed.supervisor.stretches import round_length
from benchbed.sweep.own_plan import chosen
from benchbed.sweep.plan import plan
from benchbed.sweep.runner import begin_run
from benchbed.sweep.tune.accuracy import AccuracySearch
from benchbed.sweep.tune.batch_size import BatchSizeSearch
from benchbed.sweep.tune.tries import Tries, Tuning

MOST_EPOCHS = 20
_FIRST_SIZE, _LARGEST_SIZE, _TRY_SECONDS = 64, 2**24, 0.25
_BUDGET_A_SEARCH_S, _USUAL_ROUNDS = 300, 20  # of a user's code: eight tries, then four finalists
_SIZES = [16, 32, 64, 128, 256, 512, 1024, 2048, 4096]
_RATES = {
    "adam": [0.004 * 2**power for power in range(-5, 5)],
    "sgd": [0.2 * 2**power for power in range(-5, 5)],
}


def tune(sweep: Sweep, folder: RunFolder, resume: bool) -> list[tuple[Case, Tuning]]:
    """With `epochs`, which is then the most that a try may take, it searches for the accuracy."""
    if sweep.epochs and (
        sweep.subject
        or "infer" in sweep.axes.get("task", ())
        or "soak" in sweep.axes.get("workload", ())
    ):
        raise BenchbedError(
            "a target accuracy needs a built-in workload with test rows, in training"
        )
    if not (sweep.epochs or sweep.times_long_stretch):
        sweep = replace(sweep, seconds=sweep.seconds or _TRY_SECONDS)
    folder.check_usable(resume)
    with Host(sweep) as planning_host:
        cases = _starting_points(planning_host)
        # Memory is measured only where it can end the search, since that costs time.
        needs_memory = bool(sweep.memory_limit) or any(case.on_gpu for case in cases)
        host = planning_host.with_sweep(replace(sweep, stats=needs_memory and not sweep.epochs))
        budget_s = sweep.budget / len(cases) if sweep.budget else _BUDGET_A_SEARCH_S
        with folder.lock(resume):
            software = {c.backend: found for c in cases if (found := host.software(c.backend))}
            keeper = begin_run(folder, host, [], software, is_search=True)
            tries = Tries(host, folder, keeper, round_length(sweep, budget_s, _USUAL_ROUNDS))
            return [(host.resolve(case), _search(tries, case)) for case in cases]


def _starting_points(host: Host) -> list[Case]:
    searched = {"learning_rate": 3e-4} if host.sweep.epochs else {}
    starts: dict[Case, Case] = {}
    cases = plan(host, {"batch_size": [_FIRST_SIZE], "weights": ["dense"]})
    for case in sorted(cases, key=lambda case: case.batch_size):
        starts.setdefault(replace(case, batch_size=1, **searched), case)
    for subject in chosen(host.sweep, host.declarations()) if host.sweep.subject else ():
        if "batch_size" not in subject.parameters:
            raise BenchbedError(
                f"{subject.name} has no parameter batch_size, so there is nothing to tune"
            )
    return list(starts.values())


def _search(tries: Tries, case: Case) -> Tuning:
    sweep = tries.host.sweep
    rows = (
        _LARGEST_SIZE
        if case.subject
        else WORKLOADS[case.workload].shape(tries.host.inputs.data).rows
    )
    given = sweep.axes.get("batch_size", [])
    if sweep.epochs:
        sizes = given or [size for size in _SIZES if size <= rows] or [rows]
        rates = sweep.axes.get("learning_rate") or _RATES[case.optimizer]
        return AccuracySearch(tries, case, sizes, rates, rows).run()
    if len(given) > 1:
        return BatchSizeSearch(tries, case, max(given), "the largest size given").run()
    return BatchSizeSearch(
        tries, case, rows, "the largest size tried" if case.subject else "data"
    ).run()
