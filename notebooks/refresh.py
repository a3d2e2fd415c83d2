"""Runs the notebooks, and stores their outputs with no path of this machine: python notebooks/refresh.py"""

import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client import KernelManager
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parent
# A cell is compiled under a temporary name, such as /tmp/ipykernel_12/345.py.
CELL_FILE = re.compile(r"(?:/[\w./-]*/ipykernel_\d+/|\b)\d{5,}\.py")
LIBRARY_FOLDER = re.compile(r"/[\w./-]*/site-packages/")


def start_kernel(scratch: Path) -> KernelManager:
    """The notebooks share one, since starting it takes longer than most of them."""
    sockets = str(scratch / "ipc")
    manager = KernelManager(transport="ipc", ip=sockets, client_class="jupyter_client.AsyncKernelClient")
    manager.kernel_spec_manager.kernel_dirs = []  # This interpreter, whatever kernels the user has.
    on_the_cpu = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}  # An earlier one may import Triton.
    manager.start_kernel(cwd=FOLDER.parent, env={**os.environ, **on_the_cpu})
    return manager


def executed(path: Path, kernel: KernelManager) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f"))
    client = NotebookClient(notebook, km=kernel, timeout=300, record_timing=False, coalesce_streams=True)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    del notebook.cells[0]
    for count, cell in enumerate((cell for cell in notebook.cells if cell.cell_type == "code"), 1):
        # The progress line erases itself, which a stored output cannot.
        cell.outputs = [output for output in cell.outputs if output.get("text", "shown").strip()]
        for part in (cell, *(output for output in cell.outputs if "execution_count" in output)):
            part.execution_count = count
    return notebook


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        kernel = start_kernel(Path(scratch))
        try:
            for path in map(Path, sys.argv[1:]) if sys.argv[1:] else sorted(FOLDER.glob("*.ipynb")):
                text = CELL_FILE.sub("cell.py", nbformat.writes(executed(path, kernel)))
                path.write_text(LIBRARY_FOLDER.sub("", text).replace(f"{FOLDER.parent}/", "") + "\n")
        finally:
            kernel.shutdown_kernel(now=True)
