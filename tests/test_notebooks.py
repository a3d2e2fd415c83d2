"""Runs every notebook. They share one kernel, since starting one takes longer than most of them."""

from pathlib import Path

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    sockets = str(tmp_path_factory.mktemp("kernel") / "ipc")
    manager = KernelManager(transport="ipc", ip=sockets, client_class="jupyter_client.AsyncKernelClient")
    manager.kernel_spec_manager.kernel_dirs = []  # This interpreter, whatever kernels the user has.
    manager.start_kernel(cwd=ROOT)
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs(path, kernel):
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in code), "notebooks are committed without outputs"
    notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f"))
    client = NotebookClient(notebook, km=kernel, timeout=300)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    outputs = [output for cell in code for output in cell.outputs]
    assert any("text/html" in output.get("data", ()) for output in outputs)
    eager = [output for output in outputs if "runs eagerly" in output.get("text", "")]
    assert all("chatty" in output.text for output in eager)
