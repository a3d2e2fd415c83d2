"""A package that adds an executor, and tracecomp as a backend of torch.compile."""

import copy
import importlib.metadata
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from oracle import grads, jit, leaf
from torch import nn
from torch.testing import assert_close

import tracecomp

ROOT = Path(__file__).parent.parent


def test_an_installed_package_adds_an_executor(tmp_path, monkeypatch):
    def f(x):
        return (x - x.median()).abs().sum() * torch.median(x, dim=0).values

    with pytest.raises(ValueError, match="no executor named 'median'"):
        jit(f, executors=["median"])
    source = shutil.copytree(ROOT / "examples" / "plugin", tmp_path / "source")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site", source]
    subprocess.run(command, check=True, capture_output=True)
    monkeypatch.syspath_prepend(tmp_path / "site")

    compiled = jit(f, executors=["median"])
    for x in (leaf(5, 3), leaf(5, 3).round()):
        got, want = compiled(x), f(x)
        assert_close((got, torch.autograd.grad(got.sum(), x)), (want, torch.autograd.grad(want.sum(), x)))
    assert {row[:2] for row in tracecomp.check(compiled, x).agreed} == {
        ("forward", "median"),
        ("backward", "median"),
    }


@pytest.fixture
def backend():
    """Its name, where tracecomp is installed. In a bare checkout, what pyproject.toml maps it to."""
    group = "torch_dynamo_backends"
    if "tracecomp" in importlib.metadata.entry_points(group=group).names:
        return "tracecomp"
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][group]
    return importlib.metadata.EntryPoint("tracecomp", declared["tracecomp"], group).load()


class Chatty(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)

    def forward(self, x):
        hidden = self.norm(self.first(x)).tanh()
        print("halfway")
        return self.last(hidden).reshape(x.shape[0] * 2).sigmoid()


def test_torch_compile_runs_each_piece_through_tracecomp(backend, capsys):
    recorded = []

    class Spy(tracecomp.extend.Transform):
        def transform_trace(self, trace):
            recorded.extend(bsym.sym.name for bsym in trace.bound_symbols)
            return trace

    model = Chatty()
    twin, options = copy.deepcopy(model), {"executors": ["torch"], "fallback": "error", "transforms": [Spy()]}
    compiled = torch.compile(model, backend=backend, options=options)
    for rows in (4, 4, 6, 7):
        x = torch.randn(rows, 8)
        got, want = compiled(x), twin(x)
        assert_close(got, want)
        (got.square().sum() + want.square().sum()).backward()
    assert_close((grads(model), model.state_dict()), (grads(twin), twin.state_dict()))
    assert capsys.readouterr().out.count("halfway") == 8
    assert {"tanh", "sigmoid"} <= set(recorded)
