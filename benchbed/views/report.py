"""One self-contained HTML page."""

import re
import shlex
from pathlib import Path

import jinja2
import msgspec
from markupsafe import Markup, escape

from benchbed.analysis.results import Results
from benchbed.spec import BenchbedError
from benchbed.spec.sweep import SETTINGS, Sweep
from benchbed.spec.text import format_bytes
from benchbed.store.folder import write_file
from benchbed.views.page_answer import page_answer
from benchbed.views.report_data import page_data

_PAGE = Path(__file__).with_name("page")
# Each script uses what the ones before it define.
_SCRIPTS = (
    *("chart.umd.min.js", "figures.js", "speedups.js", "state.js", "views.js", "series.js"),
    *("looks.js", "scales.js", "names.js", "legend.js", "markings.js", "plots.js"),
    *("tooltip.js", "pointer.js", "table.js", "controls.js"),
)


def write_report(results: Results, out: Path, title: str | None) -> Path:
    if out.suffix.lower() not in (".html", ".htm"):  # so that a slip cannot overwrite a result
        raise BenchbedError(f"--out must name an .html file, not {out}")
    write_file(out, render_report(results, title).encode(errors="replace"))
    return out


def render_report(results: Results, title: str | None = None) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["bytes"] = format_bytes
    environment.filters["with_code"] = _with_code
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string((_PAGE / "report.html").read_text("utf-8")).render(
        title=title or _default_title(results),
        summary=page_answer(results),
        sources=results.sources,
        data=page_data(results),
        scripts=[(_PAGE / name).read_text("utf-8") for name in _SCRIPTS],
        style=(_PAGE / "page.css").read_text("utf-8"),
        command=command,
        backend_tables=backend_tables,
    )


def _with_code(text: str) -> Markup:
    """Text between backticks becomes code. All else stays text."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _default_title(results: Results) -> str:
    for axis in ("subject", "backend"):
        if names := list(dict.fromkeys(filter(None, (row.get(axis) for row in results.rows)))):
            return f"Benchmark of {', '.join(names[:5])}{' and more' if names[5:] else ''}"
    return "Benchmark results"


def command(sweep: Sweep, made_by: str = "run") -> str:
    words = ["benchbed", made_by]
    if made_by == "watch":
        return (
            f"benchbed watch -- {shlex.join(sweep.command)}"
            if sweep.command
            else "with benchbed.watch():"
        )
    left_out = {"run": (), "tune": ("stats",), "faster": ("stats", "baseline")}[made_by]
    if sweep.backends:
        words.append("backends.toml")
    elif sweep.subject and not sweep.command:
        words.append(shlex.quote(sweep.subject))
    for axis, values in sweep.axes.items():
        words += [_flag(axis), shlex.quote(",".join(map(str, values)))]
    for axis, values in sweep.own_axes.items():
        words += ["--set", shlex.quote(f"{axis}={','.join(map(str, values))}")]
    for name in SETTINGS:
        value = getattr(sweep, name)
        if value == getattr(Sweep(), name) or name in left_out:
            continue
        if isinstance(value, dict):
            value = ",".join(f"{axis}={one}" for axis, one in value.items())
        if isinstance(value, bool):
            words.append(_flag(name if value else f"no_{name}"))
        else:
            words += [_flag(name), shlex.quote(str(value))]
    if sweep.command:
        words += ["--", shlex.join(sweep.command)]
    return " ".join(words)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def backend_tables(sweep: Sweep) -> str:
    """The part of a sweep that flags cannot say."""
    tables = {
        label: {key: value for key, value in msgspec.structs.asdict(environment).items() if value}
        for label, environment in sweep.backends.items()
    }
    subject = {"subject": sweep.subject} if sweep.subject and not sweep.command else {}
    return msgspec.toml.encode(subject | {"backends": tables}).decode()
