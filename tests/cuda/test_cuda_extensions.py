"""Users' own Triton kernels, and exports of CUDA traces."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from cuda_support import jit, leaf, needs_simulator, triton_launches
from torch import nn
from torch.testing import assert_close

import tracecomp
from tracecomp.exporting import loader


def test_the_notebook_runs_on_the_gpu(tmp_path):
    notebook = json.loads((Path(__file__).parents[2] / "notebooks/8_triton_kernel.ipynb").read_text())
    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    (script := tmp_path / "notebook.py").write_text("\n".join(cells))
    names = runpy.run_path(str(script))
    steps = [bsym.sym.name for bsym in tracecomp.last_traces(names["fast"])[-1].bound_symbols]
    assert names["x"].is_cuda and steps.count("rms_norm") == 2
    assert tracecomp.stats(names["loss"]).cache_hits == 1


@triton.jit
def _put(place, value):
    tl.store(place, value)


@triton.heuristics({"SIZE": lambda arguments: arguments["x"].numel()})
@triton.jit
def _add_in_place(x, y, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    target = x + at
    _put(target, tl.load(target) + tl.load(y + at))


class AddInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, total, y):
        _add_in_place[(1,)](total, y)  # with no `mark_dirty`, as kernel libraries do
        return y * 2

    @staticmethod
    def backward(ctx, grad):
        return None, grad * 2


def test_a_kernel_that_writes_to_its_argument_does_so_once_for_each_call():
    compiled = jit(lambda total, y: AddInPlace.apply(total, y) + total)
    total, y = torch.zeros(8, device="cuda"), leaf(8)
    for calls in (1, 2):
        assert_close(compiled(total, y), y * (2 + calls))
        assert_close(total, y.detach() * calls)


def test_a_bare_launch_runs_eagerly_and_says_so():
    def f(total, y):
        _add_in_place[(1,)](total, y)
        return total * 2

    total, y = torch.zeros(8, device="cuda"), torch.ones(8, device="cuda")
    with pytest.warns(UserWarning, match=r"launches a Triton kernel \(.*test_cuda_extensions.py"):
        assert_close(tracecomp.jit(f)(total, y), y * 2)


@needs_simulator
def test_an_export_launches_its_triton_source(tmp_path):
    net = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32)).cuda()

    def f(x):
        return F.gelu(net(x))

    compiled = jit(f, executors=["triton"], dynamic=True)
    model = loader.load(tracecomp.export(compiled, leaf(4, 16)).save(tmp_path))
    assert any("@triton.jit" in path.read_text() for path in tmp_path.glob("kernels/*.py"))
    assert not any(
        "import tracecomp" in (t := p.read_text()) or "from tracecomp" in t for p in tmp_path.rglob("*.py")
    )
    for x in (leaf(9, 16), leaf(1, 16)):
        assert len(triton_launches(lambda: assert_close(model(x), f(x).detach()))) == 1
