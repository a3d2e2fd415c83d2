"""Rules for operators that only CUDA has, run against CPU stand-ins that are registered under their schemas.

Torch's own gradient formulas call the same stand-ins, so eager mode shows which argument belongs where.
"""

import pytest
import torch

import tracecomp

aten = torch.ops.aten
cpu_attention = aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
LENGTHS = (3, 5)


def marks(*values):
    return [torch.tensor(value) for value in values]


def flash(q, k, v, dropout=0.0, causal=False, debug=False, *, scale=None):
    return *cpu_attention(q, k, v, 0.0, causal, scale=scale), None, None, *LENGTHS, *marks(3, 4, 5.0)


def flash_backward(
    g, q, k, v, out, lse, q_starts, k_starts, q_length, k_length, dropout, causal, *seed, scale
):
    assert (q_length, k_length, dropout, *seed) == (*LENGTHS, 0.25, 3, 4)
    return cpu_attention_backward(g, q, k, v, out, lse, 0.0, causal, scale=scale)


def efficient(q, k, v, bias, keeps_logsumexp, dropout=0.0, causal=False, *, scale=None):
    return *cpu_attention(q, k, v, 0.0, causal, attn_mask=bias, scale=scale), *marks(3, 4)


def efficient_backward(g, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False, *, scale):
    assert (seed, offset, dropout) == (3, 4, 0.25)
    grads = cpu_attention_backward(g, q, k, v, out, lse, 0.0, causal, attn_mask=bias, scale=scale)
    return *grads, bias * 2 if wanted[3] else None


def cudnn(q, k, v, bias, keeps_logsumexp, dropout=0.0, causal=False, debug=False, *, scale=None):
    outs = cpu_attention(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)
    return *outs, None, None, *LENGTHS, *marks(3, 4), None


def cudnn_backward(g, q, k, v, out, lse, seed, offset, bias, q_starts, k_starts, *rest, scale):
    assert (seed, offset, *rest[:3]) == (3, 4, *LENGTHS, 0.25)
    return cpu_attention_backward(g, q, k, v, out, lse, 0.0, rest[3], attn_mask=bias, scale=scale)


def batch_norm(*args):
    return *aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8)


@pytest.fixture(autouse=True)
def stand_ins():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cudnn_batch_norm", batch_norm, "CPU")
        for name in ("flash", "efficient", "cudnn"):
            for suffix in ("", "_backward"):
                library.impl(f"_scaled_dot_product_{name}_attention{suffix}", globals()[name + suffix], "CPU")
        yield


def run(fn, *shapes):
    generator = torch.Generator().manual_seed(0)
    operands = [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]
    result, *others = fn(*operands)
    return result, others, torch.autograd.grad(result.square().sum(), operands, allow_unused=True)


def jit(fn):
    return tracecomp.jit(fn, executors=["torch"], fallback="error")


ATTENTIONS = {
    "flash": lambda q, k, v, bias: aten._scaled_dot_product_flash_attention(q, k, v, 0.25, True, scale=0.3),
    "efficient": lambda *xs: aten._scaled_dot_product_efficient_attention(*xs, True, 0.25, True, scale=0.3),
    "cudnn": lambda *xs: aten._scaled_dot_product_cudnn_attention(*xs, True, 0.25, True, scale=0.3),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_rules_pass_what_torch_passes(name):
    def fn(q, k, v, bias):
        return ATTENTIONS[name](q, k, v, bias if name == "efficient" else bias.detach())[:1]

    jitted, shapes = jit(fn), [(1, 2, 3, 4), (1, 2, 5, 4), (1, 2, 5, 4), (1, 2, 3, 5)]
    torch.testing.assert_close(run(jitted, *shapes), run(fn, *shapes))
    assert f"{name}_attention_backward" in str(tracecomp.last_backward_traces(jitted)[-1])


@pytest.mark.parametrize("training", [True, False])
def test_cudnn_batch_norm_lowers_to_primitives(training):
    def using(op):
        def fn(x, weight, bias):
            statistics = torch.full((3,), 0.2), torch.full((3,), 0.7)
            return op(x, weight, bias, *statistics, training, 0.1, 1e-2)[0], *statistics

        return fn

    jitted, shapes = jit(using(aten.cudnn_batch_norm)), [(2, 3, 4), (3,), (3,)]
    torch.testing.assert_close(run(jitted, *shapes), run(using(aten.native_batch_norm), *shapes))
    assert "cudnn" not in "".join(map(repr, tracecomp.last_traces(jitted)[-1].bound_symbols))
