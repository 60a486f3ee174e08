"""The notebooks run, and the docs name what exists."""

import inspect
import re
import runpy
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import PAGES, ROOT, needs

import benchbed
from benchbed.analysis.findings import DETECTORS
from benchbed.spec.case import AXES
from benchbed.spec.sweep import SETTINGS
from benchbed.testing import check_backend


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            # As GitHub makes them, without punctuation.
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_every_axis_setting_and_finding_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in (*AXES, *SETTINGS, *DETECTORS) if f"`{name}`" not in manual] == []


@needs("nbclient", "ipykernel")
@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_a_notebook_runs(notebook, reused_servers):
    if "import torch" in notebook.read_text() and not find_spec("torch"):
        pytest.skip("needs torch")
    shutil.copytree(ROOT / "results/reference", "results/reference")
    Path("notebooks").mkdir()
    executed = runpy.run_path(str(ROOT / "notebooks/execute.py"))["execute"](
        Path(shutil.copy(notebook, "notebooks"))
    )
    plots = [cell for cell in executed.cells if "benchbed.plot" in cell.source]
    images = {sum("image/png" in out.get("data", {}) for out in cell.outputs) for cell in plots}
    assert images == {1}
    assert "wrong-result" not in str(executed) and "crashed" not in str(executed)
    assert "image/png" in notebook.read_text()


@needs("nbclient", "ipykernel")
def test_an_interrupt_in_a_notebook_keeps_what_is_finished(tiny):
    import nbformat
    from nbclient import NotebookClient

    source = f"""
import os, pathlib, signal, threading, time, benchbed

def interrupt():
    while len(list(pathlib.Path("run/cases").glob("[!.]*"))) < 2:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)

threading.Thread(target=interrupt).start()
frame = benchbed.run(**{tiny!r}, seed=range(500), out="run")
assert 2 <= len(frame) < 500 and set(frame.status) == {{"ok"}}
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    outputs = str(NotebookClient(notebook, timeout=120).execute().cells[0].outputs)
    assert "<progress" in outputs
    assert "resume=True" in outputs


def test_every_public_function_documents_its_parameters_and_has_an_example():
    public = [getattr(benchbed, name) for name in benchbed.__all__]
    public += [getattr(benchbed.plot, name) for name in benchbed.plot.__all__]
    public += [benchbed.backends.get, check_backend]
    for function in filter(callable, public):
        if function is benchbed.BenchbedError:
            continue
        text = inspect.getdoc(function)
        described = " ".join(re.findall(r"^[*\w, ]+(?= :|$)", text, re.M))
        for name, parameter in inspect.signature(function).parameters.items():
            assert name in described or parameter.kind == parameter.POSITIONAL_ONLY, function
        assert ">>> " in text and ("Returns" in text or inspect.isclass(function)), function
