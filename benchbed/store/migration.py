"""Brings the documents of format 1 up to today's format. No other code knows of that format."""

import re
from typing import Any

Document = dict[str, Any]

_UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}


def migrate_record(record: Document) -> None:
    case = record["case"]
    rounds = record.get("rounds", [])
    for one in rounds:
        # The first release stored no count, and took each step to hold `batch_size` samples.
        if not one.get("block_samples"):
            size = case["batch_size"]
            one["block_samples"] = [steps * size for steps in one.get("block_steps", [])]
    # Before the timed steps were numbered, a batch's size was judged by the mean of those steps.
    if case.get("subject") and rounds and not record.get("uncounted"):
        first = rounds[0]
        if first["block_samples"] and not first.get("first_step"):
            record["first_batch"] = round(sum(first["block_samples"]) / sum(first["block_steps"]))


def migrate_manifest(manifest: Document) -> None:
    if manifest.get("searches_levers"):
        manifest["command"] = "faster"
    elif manifest.get("is_search"):
        manifest["command"] = "tune"
    if answer := manifest.get("answer"):
        manifest["search"] = _search_in(dict(answer))


def _search_in(answer: dict[str, list[str]]) -> Document:
    """Format 1 stored the sentences that `faster` printed, by their headings."""
    search: Document = {"code": {}, "not_tried": {}, "slow_lines": {}}
    for heading, lines in answer.items():
        if found := re.match(r"Recommended: (\S+), ", heading):
            search["recommended"] = found[1]
            search["code"][found[1]] = "\n".join(answer["Add to your code"])
            if any(line.startswith("Compiling took") for line in lines):
                search["compiling"] = [found[1]]
        elif found := re.match(r"The best that trains exactly the same: (\S+), ", heading):
            search["best_same"] = found[1]
            search["code"][found[1]] = "\n".join(lines)
    search["has_levers"] = "uses neither" not in "".join(answer.get("Nothing helped.", []))
    for line in answer.get("Not tried", []):
        names, _, reason = line.removesuffix(".").partition(": ")
        search["not_tried"] |= dict.fromkeys(names.split(", "), reason)
    for line in answer.get("What still limits the speed", []):
        if found := re.fullmatch(r"In each step, the host waits for the GPU at (.*)\.", line):
            search["host_syncs"] = [found[1]]
        elif found := re.match(r"(.*) takes ([\d.,]+) (\w+) a step outside the model", line):
            search["slow_lines"][found[1]] = float(found[2].replace(",", "")) * _UNITS[found[3]]
    return search
