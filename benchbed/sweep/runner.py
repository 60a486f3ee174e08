"""A sweep from start to end: plan, check a resumed run, and measure what is missing."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec

from benchbed import backends
from benchbed.analysis.row import Row
from benchbed.analysis.speedups import check_baseline
from benchbed.probes.git import current_commit
from benchbed.spec import BenchbedError, Case, Status
from benchbed.spec.errors import FAILURES
from benchbed.spec.record import Manifest, Record, Software, tuning_differences, version_differences
from benchbed.spec.sweep import Sweep
from benchbed.store.folder import RunFolder
from benchbed.store.privacy import scrub, scrub_text
from benchbed.subjects import kind_of
from benchbed.supervisor.console import warn
from benchbed.supervisor.host import Host
from benchbed.supervisor.stretches import is_long
from benchbed.sweep.keeper import Keeper
from benchbed.sweep.plan import plan
from benchbed.sweep.progress import Progress
from benchbed.sweep.schedule import Schedule, default_budget

# What a resumed run must keep, beside its code, machine and inputs.
_FIXED_SETTINGS = ("round_seconds", "epochs", "stats", "memory_limit", "save_weights")


def run_sweep(
    sweep: Sweep,
    folder: RunFolder,
    resume: bool,
    client: Any = None,
    while_starting: Callable[[], object] = lambda: None,
) -> None:
    """`client` is a Dask client or a scheduler's address. Without one, cases run here.

    `while_starting` runs while the frameworks are imported, if there is a core to spare.
    """
    began = time.monotonic()
    folder.check_usable(resume)
    _require_made_by(folder, "run")
    with ExitStack() as stack:
        host = stack.enter_context(Host(sweep))
        if client is None:
            with ThreadPoolExecutor(1) as thread:
                if host.machine.cpus > 1:
                    thread.submit(while_starting)
                cluster, cases = None, plan(host)
            _mention_missing_frameworks(sweep)
            if note := exclusive_note(host, cases):
                warn(note)
        else:
            from benchbed.sweep.cluster import Cluster

            cluster = stack.enter_context(Cluster(client, host))
            cases = cluster.plan()
        check_baseline([Row.of_case(host.settings.resolve(case)) for case in cases], sweep.baseline)
        labels = dict.fromkeys(case.backend for case in cases)
        software = {
            name: found for name in labels if (found := (cluster or host.servers).software(name))
        }
        stack.enter_context(folder.lock(resume))
        keeper = begin_run(folder, host, cases, software, on_cluster=bool(cluster))
        with Progress(0) as progress:

            def keep(record: Record, weights: bytes | None) -> None:
                keeper.keep(record, weights)
                progress.finished(record)

            if cluster:
                owed = [case for case in cases if not _is_finished(usable(folder, case), sweep)]
                progress.extend(len(owed))
                cluster.run(owed, keep)
                return
            schedule = Schedule(host, cases, partial(usable, folder), keep, progress)
            schedule.run(began, default_budget(sweep, len(cases)))
        if outcome := schedule.outcome():
            warn(outcome)


def begin_run(
    folder: RunFolder,
    host: Host,
    cases: list[Case],
    software: dict[str, Software],
    on_cluster: bool = False,
    command: Literal["run", "tune", "faster"] = "run",
) -> Keeper:
    """Write the manifest. Raises BenchbedError if a stored run cannot go on with these."""
    commit, commit_time, dirty = current_commit()
    manifest = Manifest(
        started=datetime.now(UTC).isoformat(timespec="milliseconds"),
        commit=commit,
        commit_time=commit_time,
        dirty=dirty,
        sweep=host.sweep,
        directory=scrub_text(os.path.relpath(Path.cwd(), folder.path.resolve())),
        cases=[case.id for case in cases],
        inputs=host.inputs.digests,
        data=host.inputs.reading,
        machine=None if on_cluster else host.machine,
        software=software,
        command=command,
    )
    if folder.is_run:
        manifest = _continued(folder, manifest)
    keeper = Keeper(folder, host)
    folder.write_manifest(manifest)
    return keeper


def exclusive_note(host: Host, cases: list[Case]) -> str | None:
    for case in {(case.backend, case.device): case for case in cases}.values():
        if host.cards.is_exclusive(case):
            return (
                f"The {case.device} is in exclusive-process mode, so its cases run one after "
                "another, not in turns. That makes comparisons less sharp."
            )
    return None


def _mention_missing_frameworks(sweep: Sweep) -> None:
    missing = backends.missing()
    has_chosen = sweep.axes.get("backend") or sweep.backends or kind_of(sweep).declares_axes
    if missing and not has_chosen:
        warn(f"Not installed: {', '.join(missing)}; {backends.install_hint(*missing)}")


def _require_made_by(folder: RunFolder, command: str) -> None:
    if folder.is_run and (made_by := folder.read_manifest().command) != command:
        advice = "it cannot be resumed" if made_by == "watch" else "resume it with that"
        raise BenchbedError(f"{folder.path} was made by `benchbed {made_by}`: {advice}")


def _continued(folder: RunFolder, new: Manifest) -> Manifest:
    """The stored manifest with the new cases, unless old results would be served as new."""
    old = folder.read_manifest()
    _require_made_by(folder, new.command)
    changes = [
        f"{name.removeprefix('round_')} {getattr(old.sweep, name)} → {getattr(new.sweep, name)}"
        for name in _FIXED_SETTINGS
        if getattr(old.sweep, name) != getattr(new.sweep, name)
    ]
    if not changes and is_long(old.sweep) != is_long(new.sweep):
        changes.append(f"seconds {old.sweep.seconds or 'unset'} → {new.sweep.seconds or 'unset'}")
    if kind_of(new.sweep).usual_heap and ("heap" in old.sweep.axes) != ("heap" in new.sweep.axes):
        changes.append("whether heap is given")
    if old.sweep.command != scrub(new.sweep).command:
        changes.append("the script's command")
    for key, name in (("data", "the data"), ("init", "the starting weights")):
        if old.inputs.get(key) != new.inputs.get(key):
            changes.append(name)
    if str(old.machine) != str(new.machine):
        changes.append(f"the machine ({old.machine or 'a cluster'} → {new.machine or 'a cluster'})")
    for label in old.software.keys() & new.software.keys():
        changes += version_differences(old.software[label].versions, new.software[label].versions)
        changes += tuning_differences(old.software[label].tuning, new.software[label].tuning)
        if old.software[label].code != new.software[label].code:
            changes.append(
                f"the code of benchbed or of {new.sweep.subject or f'the adapter {label}'}"
            )
        if old.sweep.backends.get(label) != scrub(new.sweep).backends.get(label):
            changes.append(f"the environment of {label}")
    if changes:
        raise BenchbedError(
            f"cannot resume {folder.path}, since this has changed: "
            f"{'; '.join(dict.fromkeys(changes))}. Start a new run with another --out."
        )
    return msgspec.structs.replace(
        old,
        sweep=new.sweep,
        directory=new.directory,
        search=None,
        cases=list(dict.fromkeys(old.cases + new.cases)),
        software=old.software | new.software,
    )


def usable(folder: RunFolder, case: Case) -> Record | None:
    """The stored record, unless it is missing or failed, and so is to be measured anew."""
    record = folder.find_record(case.id)
    return None if record is None or record.status in FAILURES else record


def _is_finished(record: Record | None, sweep: Sweep) -> bool:
    if record is None:
        return False
    return record.status != Status.OK or len(record.rounds) >= (sweep.fixed_rounds or 2)
