"""What is installed holds every source file, and works away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = {
    "tracecomp": "tracecomp",
    "transforms": "tracecomp/transforms",
    "executors": "tracecomp/executors",
}

FUSES = """
import torch, tracecomp
f = tracecomp.jit(lambda x: (x.sin() + 1).softmax(-1), fallback="error")
x = torch.randn(4, 33, requires_grad=True)
torch.testing.assert_close(f(x), (x.sin() + 1).softmax(-1))
assert tracecomp.stats(f).kernels_built
print(tracecomp.__file__)
"""


def source_files():
    """Under the names that they have once installed."""
    return {
        Path(installed, path.relative_to(ROOT / folder)).as_posix()
        for folder, installed in FOLDERS.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    }


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, so that it has only what both hold. Building litters, so it uses a copy."""
    copy = tmp_path_factory.mktemp("checkout")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=copy, check=True)
    with zipfile.ZipFile(next(copy.glob("dist/*.whl"))) as archive:
        yield archive


def test_package_list_is_complete():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    present = {".".join(Path(name).parent.parts) for name in source_files() if name.endswith(".py")}
    assert set(listed) == present


def test_links_lead_to_the_top_level_folders():
    for folder, installed in FOLDERS.items():
        assert (ROOT / installed).resolve() == (ROOT / folder).resolve()


def test_wheel_holds_every_source_file_and_no_other(wheel):
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == source_files()


def test_wheel_runs_the_readme_example_in_another_folder(wheel, tmp_path):
    wheel.extractall(installed := tmp_path / "installed")
    for folder in ("transforms", "executors"):  # A user's own modules must not be taken for ours.
        (tmp_path / f"{folder}.py").write_text("raise ImportError('this module belongs to the user')")
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[:1]
    (tmp_path / "main.py").write_text("\n".join([FUSES, *example]))
    environment = os.environ | {"PYTHONPATH": str(installed), "TRACECOMP_CACHE_DIR": str(tmp_path / "cache")}
    output = subprocess.check_output([sys.executable, "main.py"], cwd=tmp_path, env=environment, text=True)
    assert output.startswith(str(installed))
