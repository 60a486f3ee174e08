"""The `benchbed_case` fixture, which hands a verified live worker to pytest-benchmark."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pytest

_DEFAULTS: dict[str, list] = {"batch_size": [100], "weights": ["dense"]}


def pytest_configure(config: Any) -> None:
    config.addinivalue_line(
        "markers", "benchbed(subject, **axes): run the test once for each case, with benchbed_case"
    )


def pytest_generate_tests(metafunc: Any) -> None:
    marker = metafunc.definition.get_closest_marker("benchbed")
    if not marker or "benchbed_case" not in metafunc.fixturenames:
        return
    from benchbed.store.hiding import hidden_errors, hide
    from benchbed.supervisor.host import Host
    from benchbed.sweep.options import read_sweep
    from benchbed.sweep.plan import plan

    options = {"device": "cpu"} | marker.kwargs
    subject = options.pop("subject") if "subject" in options else next(iter(marker.args), None)
    with hidden_errors(), Host(read_sweep(subject, options)) as host:
        cases = plan(host, _DEFAULTS)
    chosen = [(subject, options, case) for case in cases]
    names = [str(hide(case)).replace(" ", "-") for case in cases]
    metafunc.parametrize("benchbed_case", chosen, ids=names, indirect=True)


@pytest.fixture(scope="session")
def _benchbed_hosts() -> Iterator[dict]:
    hosts: dict = {}
    yield hosts
    for host in hosts.values():
        host.close()


@pytest.fixture
def benchbed_case(
    request: Any, benchmark: Any, _benchbed_hosts: dict
) -> Callable[..., dict[str, Any]]:
    """A fixture that measures one verified case through pytest-benchmark.

    Parameters
    ----------
    subject : function or path, optional
        As for `benchbed.run`. The default is the built-in model.
    **options
        The axes of the case, with one value each. Under `@pytest.mark.benchbed(subject=train)`,
        the test runs once for each of the subject's cases, and the fixture takes no arguments.

    Returns
    -------
    dict
        The benchmark's `extra_info`, with the speed and the allocations.

    Examples
    --------
    >>> def test_training(benchbed_case):
    ...     assert benchbed_case(train, batch_size=32)["alloc_bytes_per_step"] < 50e6
    """
    # Here, since every pytest run in the environment loads this module.
    import msgspec

    from benchbed.spec import Status
    from benchbed.store.hiding import hidden_errors, hide
    from benchbed.supervisor.host import Host
    from benchbed.supervisor.member import new_record
    from benchbed.supervisor.passes import Extras
    from benchbed.supervisor.rounds import lone_round
    from benchbed.sweep.options import read_sweep
    from benchbed.sweep.plan import plan

    @hidden_errors()
    def measure(subject: Any = None, /, **options: Any) -> dict[str, Any]:
        marked = getattr(request, "param", None)
        if marked and (subject or options):
            pytest.fail("under the benchbed marker, give the axes to the marker", pytrace=False)
        if marked:
            subject, options, _ = marked
        sweep = read_sweep(subject, {"device": "cpu"} | options)
        # Cases that differ in their axes alone share a host, and so its imports.
        key = msgspec.json.encode(
            [msgspec.structs.replace(sweep, axes={}, own_axes={}), sweep.axes.get("workload")]
        )
        if key not in _benchbed_hosts:
            _benchbed_hosts[key] = Host(sweep, compares=True)
        host = _benchbed_hosts[key].with_sweep(sweep)
        cases = [case for case in plan(host, _DEFAULTS) if not marked or case == marked[2]]
        if len(cases) != 1:
            pytest.fail(
                f"these axes make {len(cases)} cases, not one. For a test of each, put "
                "@pytest.mark.benchbed(subject=...) above the test, and call benchbed_case()",
                pytrace=False,
            )
        size = "" if cases[0].chooses_batch_size else f"batch {cases[0].batch_size}, "
        where = "GPU, " if cases[0].on_gpu else ""
        steps = host.kind.steps_a_call(cases[0])
        benchmark.group = benchmark.group or f"{size}{where}times are for {steps} steps"
        record = new_record(host, cases[0])
        lone_round(host, record, partial(_time, benchmark), Extras(allocations=True))
        record = hide(record)
        if record.status == Status.OK:
            benchmark.extra_info.update(_extra_info(record))
            return benchmark.extra_info

        benchmark.has_error = True  # keeps its timings out of tables and saved files
        if record.status == Status.UNSUPPORTED:
            pytest.skip(str(record.reason))
        pytest.fail(f"{hide(cases[0])}: {record.status}: {record.reason}", pytrace=False)

    return measure


def _time(benchmark: Any, member: Any) -> None:
    steps = member.host.kind.steps_a_call(member.record.case)
    member.warm_up_to(member.worker.steps_taken + steps)
    member.begin_timing(refill_steps=steps)
    if member.ok:
        with member.awake() as worker:
            benchmark(lambda: member.add(worker.run(steps)))


def _extra_info(record: Any) -> dict[str, Any]:
    from benchbed.analysis.rows import record_row

    measured = ("step_s", "samples_per_s", "allocs_per_step", "alloc_bytes_per_step")
    about = ("technique", "verification", "backend", "device", "weights", "batch_size")
    names = [*measured, "peak_rss_bytes", *about]
    if record.rounds[0].first_step:
        names += ["tokens_per_s", "first_timed_step", "last_timed_step", "timed_passes"]
    columns = record_row(record).to_columns(names)
    return {"steps_per_call": record.rounds[0].block_steps[0]} | columns
