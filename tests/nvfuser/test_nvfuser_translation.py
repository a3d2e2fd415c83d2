"""What the nvFuser executor declines, and the definitions that it prints. These need no nvFuser."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from random_programs import build_trace

from tracecomp.executors import registry
from tracecomp.executors.fusion.partition import partition
from tracecomp.executors.nvfuser import support
from tracecomp.executors.nvfuser.translate import translate
from tracecomp.ops import lang, prims

FLOATS, INTEGERS = torch.zeros(4, 6), torch.zeros(4, 6, dtype=torch.int32)


def source_of(fn, *tensors):
    (region,) = partition(build_trace(fn, *tensors), lambda bsym: True)
    return translate(region)


def test_importing_tracecomp_does_not_import_nvfuser():
    script = "import sys, tracecomp; tracecomp.jit(abs)(1); sys.exit('nvfuser_direct' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).returncode == 0


def test_asking_for_it_where_it_is_missing_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvfuser_direct", None)
    monkeypatch.delitem(sys.modules, "tracecomp.executors.nvfuser.executor", raising=False)
    with pytest.raises(ImportError, match=r"pip install 'tracecomp\[nvfuser\]'"):
        registry.resolve_executors(["nvfuser"], {"cuda"})


@pytest.mark.parametrize(
    ("fn", "tensor", "reason"),
    [
        (prims.neg, FLOATS.to("meta"), "on meta, not cpu"),
        (prims.neg, INTEGERS.to(torch.int8), "no torch.int8"),
        (prims.neg, FLOATS[:0], "empty"),
        (prims.neg, torch.zeros([1] * 9), "more than 8 dimensions"),
        (lambda x: prims.hypot(x, x), FLOATS, "no hypot"),
        (lambda x: prims.div(x, x), INTEGERS, "division by zero"),
        (lambda x: prims.fmod(x, x), INTEGERS, "division by zero"),
        (lambda x: prims.shift_left(x, x), INTEGERS, "shift"),
        (lambda x: prims.shift_right(x, 32), INTEGERS, "shift"),
        (lambda x: prims.narrow(x, 1, 0, 3, 2), FLOATS, "no step"),
        (lambda x: prims.cat([x] * 33, 0), FLOATS, "more than 32"),
        (lambda x: prims.copy(x, (12, 2)), FLOATS, "gaps"),
        (lambda x: prims.copy_(x, x), FLOATS, "write"),
        (lambda x: prims.require(x, ValueError, ""), FLOATS.bool(), "raise"),
    ],
)
def test_refusals_name_their_reason(fn, tensor, reason):
    (bsym,) = build_trace(fn, tensor).bound_symbols
    assert reason in support.why_not(bsym, "cpu")


@pytest.mark.parametrize(
    ("mean_dims", "divisor", "expected"),
    [([1], 6, "correction=0"), ([1], 5, "correction=1"), ([1], 7, None), ([0], 6, None)],
)
def test_only_a_variance_becomes_var_mean(mean_dims, divisor, expected):
    def fn(x):
        centered = x - lang.mean(x, mean_dims)
        return lang.sum(centered * centered, [1]) / divisor

    source = source_of(fn, FLOATS)
    assert expected in source if expected else "var_mean" not in source


def test_the_magnitude_of_zero_is_made_positive():
    """The evaluator cannot show this: only nvFuser's kernels compute abs(x) as x > 0 ? x : -x."""
    assert "fd.ops.add(T1, fd.define_scalar(0.0, DataType.Float))" in source_of(prims.abs, FLOATS)
