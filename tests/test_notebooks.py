"""Runs every notebook, and checks what is stored in it."""

import re
import runpy
from pathlib import Path

import nbformat
import pytest

FOLDER = Path(__file__).parent.parent / "notebooks"
REFRESH = runpy.run_path(str(FOLDER / "refresh.py"))
each_notebook = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)


def outputs_of(notebook):
    return [output for cell in notebook.cells if cell.cell_type == "code" for output in cell.outputs]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    manager = REFRESH["start_kernel"](tmp_path_factory.mktemp("kernel"))
    yield manager
    manager.shutdown_kernel(now=True)


@each_notebook
def test_notebook_runs(path, kernel):
    outputs = outputs_of(REFRESH["executed"](path, kernel))
    assert any("text/html" in output.get("data", ()) for output in outputs)
    eager = [output for output in outputs if "runs eagerly" in output.get("text", "")]
    assert all("through_numpy" in output.text for output in eager)


@each_notebook
def test_notebook_can_be_read_without_running_it(path):
    assert outputs_of(nbformat.read(path, as_version=4)), "run notebooks/refresh.py"
    assert not re.search(r"site-packages|ipykernel_\d|[\s\"'(]/(home|root|tmp|work|Users)/", path.read_text())
