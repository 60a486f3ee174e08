"""The top of the page: the serious findings, and then the answers."""

from typing import NamedTuple

from benchbed.analysis.findings import DETECTORS
from benchbed.analysis.results import Results
from benchbed.analysis.summary import answer_of_search, as_section, others_too, summarize

_SERIOUS = [code for code, detector in DETECTORS.items() if detector.is_serious]


class Answer(NamedTuple):
    title: str
    sentences: list[str]
    code: str = ""


class PageAnswer(NamedTuple):
    serious: list[str]
    answers: list[Answer]
    notes: list[str]


def page_answer(results: Results) -> PageAnswer:
    """The terminal prints its notes under the answer. On the page, the plots come between them."""
    summary = summarize(results)
    serious = []
    for code in _SERIOUS:
        if sentence := _finding_in_words(results, code):
            serious.append(sentence)
    notes = [note for note in summary.notes if note.partition(": ")[0] not in _SERIOUS]
    answers = [Answer(*section) for section in summary.answers]
    for place, part in enumerate(answer_of_search(results)):  # these come first
        answers[place] = Answer(*as_section(part._replace(code="")), part.code)
    return PageAnswer(serious, answers, notes)


def _finding_in_words(results: Results, code: str) -> str | None:
    found = [finding for finding in results.findings if finding.code == code]
    if not found:
        return None
    first, *others = found
    sentence = f"{code}: {first.case}: {first.with_next_step}"
    if others:
        sentence += f" {others_too(len(others))}"
    return sentence
