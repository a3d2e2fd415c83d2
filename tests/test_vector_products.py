"""Products with one row fuse with the work around them."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, jit

import tracecomp


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_one_row_network_is_one_kernel(dtype):
    def fn(x, rows_first, columns_first, bias):
        return torch.addmm(bias, F.silu(F.linear(x, rows_first)), columns_first).tanh()

    fast = jit(fn, executors=["cpu"])
    for _ in range(2):
        args = [torch.randn(shape, dtype=dtype) / 4 for shape in ((1, 37), (50, 37), (50, 19), (19,))]
        assert_same(fast(*args), fn(*args))
    assert [bsym.sym.is_fusion for bsym in tracecomp.last_traces(fast)[-1].bound_symbols] == [True]
