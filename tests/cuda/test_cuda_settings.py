"""CUDA's settings are guarded, and a block that switches one stays compiled."""

import torch
import torch.nn.functional as F
from cuda_support import jit
from torch.nn.attention import SDPBackend, sdpa_kernel

import tracecomp


def test_a_device_block_compiles():
    def fn(x):
        with torch.cuda.device(x.device), torch.cuda.device_of(x):
            torch.cuda.nvtx.mark("inside")
            return x + torch.eye(2, device="cuda")

    jitted = jit(fn)
    for x in torch.randn(2, 2, device="cuda"):
        torch.testing.assert_close(jitted(x), fn(x))


def test_the_order_of_attention_kernels_is_guarded():
    q = torch.randn(1, 2, 8, 16, device="cuda", dtype=torch.float16)
    F.scaled_dot_product_attention(q, q, q)  # Torch sets its own order on the first call.
    jitted = jit(lambda q: F.scaled_dot_product_attention(q, q, q), executors=["torch"])
    backends = [SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION]
    for order in (backends, backends[::-1], backends):
        with sdpa_kernel(order, set_priority=True):
            jitted(q)
        assert ("efficient" in tracecomp.last_traces(jitted)[0].python(3)) == (order[0] != SDPBackend.MATH)
