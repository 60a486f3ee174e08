"""What comes before the table: the answers, and then the machine, the caveats and the problems."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from benchbed.analysis import answers, coverage
from benchbed.analysis.answers import Section
from benchbed.analysis.answers.levers import Part, lever_answer
from benchbed.analysis.answers.phrases import cases
from benchbed.analysis.findings import DETECTORS, Finding
from benchbed.analysis.labels import case_name, differing, group, naming_axes
from benchbed.analysis.lever_rounds import HOW_TRIES_COMPARE
from benchbed.analysis.ranks import rank_lines
from benchbed.analysis.results import Results
from benchbed.analysis.row import Row
from benchbed.analysis.scaling import scaling_answer
from benchbed.analysis.watched.answers import watched_answers
from benchbed.spec import Status
from benchbed.spec.case import subject_name
from benchbed.spec.errors import FAILURES
from benchbed.spec.levers import NONE
from benchbed.spec.protocol import HOOKS_PHASE
from benchbed.spec.text import format_seconds
from benchbed.subjects import kind_of

_MOST_PROBLEMS, _MOST_DETAILS, _LONGEST_REASON = 8, 8, 160
_MOST_JOBS = 3  # whose ranks are listed. The page has those of all
_LONG_SET_UP_S = 3
_NOTABLE_OVERHEAD = 0.03  # of a step's time
_STEP_THAT_HIDES_HOOKS_S = 0.003
_TUNED = (
    "Each framework ran in mode tuned: at its best, with a hand-written backward pass{} or one XLA "
    "loop. To see everyday code beside it, add --mode eager,tuned."
)


class Summary(NamedTuple):
    answers: list[Section]
    notes: list[str]


def summarize(results: Results) -> Summary:
    rows = results.rows
    if not rows:
        return Summary([], ["No case has been measured yet."])
    if all(source.is_watched for source in results.sources):
        return _summarize_watched(results)
    measured = [row for row in rows if not row.course]
    timed = [row for row in measured if row.verified]
    rankable = [row for row in timed if row.is_ranked and "stopped-updating" not in row.findings]
    counted = [row for row in rankable if row.samples_per_s]
    sized = [row for row in counted if "other-batch-size" not in row.findings]
    searched = answer_of_search(results)
    block = list(map(as_section, searched)) or [
        *answers.fastest(counted),
        *answers.time_a_step(timed),
        *answers.against_baseline(timed, results.baseline),
        *scaling_answer(timed),
        *answers.latency(timed),
        *answers.best_batch_size(sized),
        *answers.comparisons(rankable, results.baseline),
    ]
    block += [*answers.allocations(timed), *answers.checks(measured, results.baseline)]
    block += watched_answers(rows)

    notes = [_scope(rows), *_descriptions(rows), *mixture_warnings(rows)]
    own_modes = {row.get("mode") for row in timed} - {None}
    if own_modes == {"tuned"} and any(row.backend != "numpy" for row in timed):
        notes.append(_TUNED.format(", CUDA graphs" if any(row.on_gpu for row in timed) else ""))
    if searched:
        notes.append(HOW_TRIES_COMPARE)
    else:
        notes += answers.how_to_settle(rankable, results.baseline)
        notes += _unranked_rivals(timed, counted)
        notes += [*_several_runs(timed), *_coverage(results), *_set_up(timed)]
    notes += [*_uncounted(rows), *_hook_overhead(timed)]
    problems = list(_problems(results, _search_findings(results) if searched else results.findings))
    if len(problems) > _MOST_PROBLEMS:
        rest = ", ".join(line.partition(":")[0] for line in problems[_MOST_PROBLEMS - 1 :])
        problems[_MOST_PROBLEMS - 1 :] = [f"Also: {rest}. The table names the cases."]
    return Summary(block, notes + problems)


def _summarize_watched(results: Results) -> Summary:
    rows = results.rows
    block = list(watched_answers(rows))
    if unseen := [row for row in rows if not row.course and row.status not in FAILURES]:
        block.append(Section("Result", [f"{row.subject}: {row.reason}." for row in unseen]))
    machines = [f"It ran on {one}." for one in {row.machine for row in rows} if one]
    notes = [*_descriptions(rows), *(mixture_warnings(rows) or machines), *_uncounted(rows)]
    return Summary(block, [*_problems(results, results.findings), *notes])


def answer_of_search(results: Results) -> list[Part]:
    """That of `benchbed faster`, if these are all of one search's tries."""
    manifest = results.sources[0].manifest
    if len(results.sources) > 1 or not manifest or len(results.rows) < len(manifest.cases):
        return []
    return lever_answer(manifest.search, results.sources[0].records) if manifest.search else []


def as_section(part: Part) -> Section:
    return Section(part.title or "Result", [*filter(None, [part.headline]), *part.lines])


def _search_findings(results: Results) -> list[Finding]:
    """Those of the plain code and the recommendation, without advice that the search has tried."""
    manifest, axes = results.sources[0].manifest, naming_axes(results.rows)
    assert manifest and manifest.search
    kept = [r for r in results.rows if r.get("levers") in (NONE, manifest.search.recommended)]
    names = {case_name(row, axes) for row in kept}
    return [one for one in results.findings if one.case in names and one.code != "input-bound"]


def _several_runs(rows: list[Row]) -> Iterator[str]:
    if (count := len({row.run for row in rows if row.record})) > 1:
        yield (
            f"The cases come from {count:,} runs, which were not timed in turns. Each speed-up is "
            "against a case of the same run."
        )


def _descriptions(rows: list[Row]) -> Iterator[str]:
    """For the first two scripts, what their first case trains."""
    described = [row for row in rows if row.description]
    for first, *others in list(group(described, ["subject"]).values())[:2]:
        which = ""
        if any(other.description != first.description for other in others):
            which = f"With {case_name(first, differing([first, *others]))}, "
        name = subject_name(first.axes)
        if name == "notebook" and first.course:
            name = f"{'the' if which else 'The'} notebook"
        elif not name.endswith(".py"):  # a bare name, such as `train`, would read as a word
            name = f"{'the' if which else 'The'} script `{name}`"
        yield f"{which}{name} {first.description}"


def _coverage(results: Results) -> Iterator[str]:
    rows = [row for row in results.rows if row.first_timed_step and not row.course]
    if not rows:
        return
    axes = differing(rows)
    sentences = [f"The speeds cover {coverage.timed_steps(rows)}."]
    sentences += coverage.limits_of(rows, [case_name(row, axes) for row in rows])
    sweeps = [source.manifest.sweep for source in results.sources if source.manifest]
    could_go_on = [row for row in rows if not {"crashes-later", "ends-early"} & {*row.findings}]
    if any(map(coverage.is_cut_short, could_go_on)) and not any(one.epochs for one in sweeps):
        sentences.append(coverage.how_to_cover_more(any(sweep.seconds for sweep in sweeps)))
    if any(row.record and row.record.count_is_assumed for row in rows):
        sentences.append("With no shapes to check, a step is taken to hold batch_size samples.")
    yield " ".join(sentences)


def _uncounted(rows: list[Row]) -> Iterator[str]:
    uncounted = [row for row in rows if row.verified and row.record and row.record.uncounted]
    if not uncounted:
        return
    first, axes = uncounted[0], differing(rows)
    name, why = case_name(first, axes), (first.unmeasured or {})["samples_per_s"]
    which = f" for {_and_others(name, len(uncounted) - 1)}" if axes else ""
    example = f" In {name}," if len(uncounted) > 1 else " Here"
    shown = "so only the time a step is shown"
    yield f"The samples could not be counted{which}, {shown}.{example} {why}."


def _hook_overhead(rows: list[Row]) -> Iterator[str]:
    shares = {}
    for row in rows:
        if row.step_s and row.record and (split := row.record.time_split):
            shares[row] = split.seconds.get(HOOKS_PHASE, 0) / sum(split.seconds.values())
    if max(shares.values(), default=0) >= _NOTABLE_OVERHEAD:
        row = max(shares, key=shares.__getitem__)
        where = f" in {case_name(row, axes)}" if (axes := differing(rows)) else ""
        yield (
            f"benchbed's hooks take about {shares[row]:.0%} of a step's "
            f"{format_seconds(row.step_s or 0)}{where}. The script is that much quicker by itself."
        )
        return
    for row in rows:
        has_hooks = row.record and kind_of(row.record.case).has_hooks
        if has_hooks and row not in shares and row.step_s and row.step_s < _STEP_THAT_HIDES_HOOKS_S:
            yield (
                f"A step takes only {format_seconds(row.step_s)}, which includes benchbed's hooks. "
                "Their share was not measured in this run. In torch they take about 0.1 ms."
            )
            return


def _unranked_rivals(timed: list[Row], counted: list[Row]) -> Iterator[str]:
    """A winner has beaten only the cases that it could be compared with."""
    subjects = {row.subject for row in counted}
    rivals = [row for row in timed if row.subject in subjects]
    if left_out := len(rivals) - len(counted):
        yield f"{left_out} of the {len(rivals)} cases could not be ranked, and may be faster."


def _scope(rows: list[Row]) -> str:
    models = list(dict.fromkeys(map(_model, rows)))
    what = ", ".join(models[:2]) + (f" and {len(models) - 2} more" if len(models) > 2 else "")
    machines = {row.machine for row in rows if row.machine}
    where = f", on {machines.pop()}" if len(machines) == 1 else ""
    has_intervals = any(row.samples_per_s_low for row in rows)
    intervals = " A ± or a range after a figure is its 95% interval." if has_intervals else ""
    return f"{cases(len(rows))} of {what}{where}.{intervals}"


def _set_up(rows: list[Row]) -> Iterator[str]:
    slowest = max(rows, key=lambda row: row.compile_s or 0, default=None)
    if not (slowest and slowest.compile_s and slowest.compile_s >= _LONG_SET_UP_S):
        return
    who = case_name(slowest, ("subject", "backend", "device"))
    how = "timed once"
    if slowest.compiled_beside:
        how += ", while other cases were being built"
    yield (
        f"The speeds leave out set-up and compiling, which took up to "
        f"{format_seconds(slowest.compile_s)} ({who}; {how})."
    )


def _model(row: Row) -> str:
    if row.status == Status.IMPORTED:
        return "imported timings"
    return kind_of(row).describe(row.axes, has_own_data=bool(row.data))


def mixture_warnings(rows: list[Row]) -> list[str]:
    warnings = []
    if len(machines := sorted({row.machine for row in rows if row.machine})) > 1:
        warnings.append(
            f"These results come from {len(machines)} different machines "
            f"({'; '.join(machines[:3])}), so their speeds do not compare."
        )
    if len(precisions := sorted({str(p) for row in rows if (p := row.get("precision"))})) > 1:
        warnings.append(
            f"These results mix precisions ({', '.join(precisions)}), which are not the same work."
        )
    return warnings


def _problems(results: Results, findings: list[Finding]) -> Iterator[str]:
    """Worst first, with a line for each kind and one case as its example."""
    axes = naming_axes(results.rows)

    def line(kind: str, count: int, case: str, sentence: str) -> str:
        if count > 1:
            sentence = f"{sentence.rstrip('.')}. {others_too(count - 1)}"
        return f"{kind}: {case}: {sentence}"

    by_status = group(results.rows, ["status"])
    for status in Status:
        if status in FAILURES and (failed := by_status.get((status,))):
            reason = str(failed[0].reason)
            if len(failed) > 1 and len(reason) > _LONGEST_REASON:  # `details` has it in full
                reason = f"{reason[:_LONGEST_REASON]}…"
            yield line(status, len(failed), case_name(failed[0], axes), reason)
    if lacking := [row for row in results.rows if row.verification_note]:
        yield line(
            "no CPU twin",
            len(lacking),
            case_name(lacking[0], axes),
            f"{lacking[0].verification_note}.",
        )
    for code in DETECTORS:
        if found := [finding for finding in findings if finding.code == code]:
            # A search gives only some of its findings here, but the table has those of every try.
            count = sum(code in row.findings for row in results.rows)
            yield line(code, count, found[0].case, found[0].with_next_step)


def others_too(count: int) -> str:
    who = "One other case has" if count == 1 else f"{count:,} other cases have"
    return f"{who} this too: see the table."


def _and_others(case: str, others: int) -> str:
    return f"{case} and {others:,} more" if others else case


def details(rows: list[Row]) -> list[Section]:
    """How cases train, and why some have no figures. Cases that share a reason share a line."""
    axes, sections = naming_axes(rows), []
    # The summary gives the whole reason of a case that is alone with its status.
    counts = Counter(row.status for row in rows)
    explained = [row for row in rows if row.backend or row.status in FAILURES]
    repeated = {status for status in FAILURES if counts[status] > 1}
    for title, statuses in (("Failed", repeated), ("Unsupported", {Status.UNSUPPORTED})):
        alike = group((row for row in explained if row.status in statuses), ("status", "reason"))
        lines = [
            f"{_and_others(case_name(first, axes), len(rest))}: {first.status}: {first.reason}"
            for first, *rest in alike.values()
        ]
        if len(lines) > _MOST_DETAILS + 1:
            lines[_MOST_DETAILS:] = [f"and {len(lines) - _MOST_DETAILS:,} more."]
        sections += [Section(title, lines)] if lines else []
    for row in [row for row in rows if row.rank_uses][-_MOST_JOBS:]:
        sections.append(Section(f"The ranks of {case_name(row, axes)}", rank_lines(row.rank_uses)))
    for row in rows:
        if "stall" in row.findings and row.record and row.record.stacks:
            sections.append(Section("Stacks during the stall", row.record.stacks.splitlines()))
    compared = [row for row in rows if row.training]
    if compared:
        axes = differing(rows)
        lines = []
        for (verdict, note), same in group(compared, ["training", "training_note"]).items():
            names = "; ".join(case_name(row, axes) for row in same)
            lines.append(f"{names}: {verdict}. {note}")
        sections.insert(0, Section("Training, compared with the baseline", lines))
    return sections
