"""Reads the files of a watched run, which may still be growing, into one timeline a training."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import psutil

from benchbed.observer.timeline.journal import host_token
from benchbed.spec.timeline import (
    FOLDER,
    PARTS,
    START_UP,
    Launch,
    Process,
    Rank,
    Stacks,
    Stretch,
    Timeline,
)

Document = TypeVar("Document")
Warn = Callable[[str], None]

_LONGEST_SILENCE_S = 600  # of a living process on another machine, by the time of its file


class Watched(NamedTuple):
    launches: list[Launch]
    processes: list[Process]
    timelines: list[Timeline]


def read_watched(run: Path, warn: Warn) -> Watched:
    folder = run / FOLDER
    launches = {one.id: one for one in read_launches(run, warn)}
    processes = _read_all(folder, "process", Process, warn)
    ranks = []
    for name, process in processes.items():
        unknown = Launch(id=process.launch, host="", pid=0, program=process.program, started=0)
        launch = launches.setdefault(process.launch, unknown)
        is_running = not process.has_ended and _is_alive(
            process, launch, folder / f"{name}.process.json"
        )
        stretches = _read_stretches(folder / f"{name}.stretches.jsonl", warn) + process.latest
        for training in process.trainings:
            if own := _without_repeats([s for s in stretches if s.training == training.number]):
                goes_on = is_running and training is process.trainings[-1]
                ranks.append(
                    Rank(
                        launch=launch,
                        process=process,
                        training=training,
                        stretches=own,
                        is_running=goes_on,
                    )
                )
    ranks.sort(key=lambda rank: rank.launch.started + rank.stretches[0].ended_s)
    for launch in launches.values():
        _divide_wall_clock([rank for rank in ranks if rank.launch is launch], launch)
    stacks = list(_read_all(folder, "stacks", Stacks, warn).values())
    timelines = [Timeline(ranks=job, stacks=stacks) for job in _jobs(ranks)]
    return Watched(list(launches.values()), list(processes.values()), timelines)


def read_launches(run: Path, warn: Warn) -> list[Launch]:
    return list(_read_all(run / FOLDER, "launch", Launch, warn).values())


def is_under_way(launch: Launch) -> bool:
    """Another machine's launch is taken to go on until it says that it has ended."""
    if launch.wall_s is not None:
        return False
    return launch.host != host_token() or _has_lived_since(launch.pid, launch.started)


def _is_alive(process: Process, launch: Launch, file: Path) -> bool:
    if process.host == host_token():
        return _has_lived_since(process.pid, process.written)
    return launch.wall_s is None and time.time() - file.stat().st_mtime < _LONGEST_SILENCE_S


def _has_lived_since(pid: int, moment: float) -> bool:
    try:
        found = psutil.Process(pid)
        # Its start is reckoned from the time of the boot, which is known to a second or so.
        return found.create_time() < moment + 2 and found.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError, OverflowError):
        return False


def _read_all(folder: Path, kind: str, form: type[Document], warn: Warn) -> dict[str, Document]:
    documents = {}
    for path in sorted(folder.glob(f"[!.]*.{kind}.json")):
        try:
            documents[path.name.partition(".")[0]] = msgspec.json.decode(
                path.read_bytes(), type=form
            )
        except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
            warn(f"{path} is damaged ({error}); it is left out")
    return documents


def _read_stretches(path: Path, warn: Warn) -> list[Stretch]:
    stretches, decoder = [], msgspec.json.Decoder(Stretch)
    try:
        # A last line without its end was being written.
        for line in path.read_bytes().split(b"\n")[:-1]:
            stretches.append(decoder.decode(line))
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        warn(f"{path} is damaged ({error}); the steps from there on are left out")
    return stretches


def _without_repeats(stretches: list[Stretch]) -> list[Stretch]:
    """A process's two files are not written at one instant, so they may overlap."""
    kept: list[Stretch] = []
    for one in stretches:
        if one.first_step == (kept[-1].last_step + 1 if kept else 1):
            one.parts = parts_within(one.parts, one.seconds)
            kept.append(one)
    return kept


def parts_within(parts: dict[str, float], seconds: float) -> dict[str, float]:
    """Sampled parts can overshoot the time that holds them by a sample's length."""
    known = {part: max(0.0, spent) for part, spent in parts.items() if part in PARTS}
    total = sum(known.values())
    scale = seconds / total if total > seconds else 1.0
    return {part: spent * scale for part, spent in known.items()}


def _divide_wall_clock(ranks: list[Rank], launch: Launch) -> None:
    """Each training begins where the one before it ended, so that their times add up."""
    for rank in ranks:
        rank.ended_s = rank.stretches[-1].ended_s + sum((rank.training.after or {}).values())
        if rank.ends_process:
            rank.ended_s = max(rank.stretches[-1].ended_s, rank.process.seen_s)
    for rank in ranks:
        first = rank.stretches[0]
        earlier = [other.ended_s for other in ranks if other.ended_s < first.ended_s]
        rank.began_s = max([first.began_s, *earlier])
        if taken_s := rank.began_s - first.began_s:
            first.parts[START_UP] = first.parts.get(START_UP, 0.0) - taken_s
            first.began_s += taken_s
            first.seconds -= taken_s
            first.parts = parts_within(first.parts, first.seconds)
    last_start_s = max((rank.stretches[0].ended_s for rank in ranks), default=0)
    for rank in ranks:
        rank.ends_command = rank.ends_process and rank.ended_s >= last_start_s
        if rank.ends_command and launch.wall_s and not rank.process.why_stopped:
            rank.ended_s = max(rank.ended_s, launch.wall_s)


def _jobs(ranks: list[Rank]) -> list[list[Rank]]:
    """The nth training of each rank of a program belongs to one job."""
    jobs: dict[tuple, list[Rank]] = defaultdict(list)
    seen: Counter[tuple] = Counter()
    for rank in ranks:
        kind = rank.process.program, rank.process.ranks
        seen[*kind, rank.process.rank] += 1
        jobs[*kind, seen[*kind, rank.process.rank]].append(rank)
    return [sorted(job, key=lambda rank: rank.process.rank) for job in jobs.values()]
