"""What `benchbed profile --memory` prints about the peak."""

from typing import Any

from benchbed.analysis.answers import Section
from benchbed.spec.text import format_bytes
from benchbed.views.tables import text_sections

_ROLE_NAMES = {"optimizer": "optimiser state"}


def peak_text(peak: dict[str, Any] | None) -> str:
    if not peak:
        return "What fills the peak is traced only in your own torch code, on the CPU."

    def listed(sizes: dict[str, int], after: str = "") -> list[str]:
        return [f"{format_bytes(size):>9}{after}  {name}" for name, size in sizes.items() if size]

    roles = {_ROLE_NAMES.get(role, role): size for role, size in peak["roles"].items()}
    title = f"In {peak['steps']:,} steps, the tensors took at most {format_bytes(peak['bytes'])}"
    sections = [
        Section(f'{title}, in the phase "{peak["phase"]}"', listed(roles)),
        Section("The part of that which belongs to a module", listed(peak["modules"])),
        Section(
            "By the line that made it, leaving out gradients and older tensors",
            listed(peak["lines"]),
        ),
        Section("The highest level in each phase", listed(peak["phases"])),
        Section(
            "Tensors that pile up, by the line that made them", listed(peak["kept"], " a step")
        ),
    ]
    return text_sections([one for one in sections if one.lines])
