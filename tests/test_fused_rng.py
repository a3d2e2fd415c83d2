"""`rng="fused"`: masks that kernels compute from a key."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F
from fusion_cases import fusions
from random_programs import build_trace
from torch.utils.checkpoint import checkpoint

import tracecomp
from tracecomp.ops import prims
from tracecomp.ops.aten import aten
from tracecomp.ops.functional import on_copies
from tracecomp.transforms.fused_rng import fuse_random_draws

pytestmark = pytest.mark.filterwarnings("error:tracecomp")


def jit(fn, executor="cpu", **options):
    return tracecomp.jit(fn, executors=[executor], rng="fused", fallback="error", **options)


def operators(trace):
    return [leaf.sym.name for bsym in trace.bound_symbols for leaf in bsym.leaves()]


def dropout_as_on_a_gpu(x, p):
    return torch.native_dropout(x, p, True)[0]


@pytest.mark.parametrize("dropout", [F.dropout, dropout_as_on_a_gpu])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_backward_recomputes_the_mask_from_two_saved_keys(dropout, dtype):
    x, saved = (torch.rand(300, 70, dtype=dtype) + 1).t().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = jit(lambda x: dropout(x, 0.25))(x)
    (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert [tensor.nbytes for tensor in saved] == [8]
    assert y.stride() == dropout(x, 0.25).stride()
    assert (y == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    torch.testing.assert_close(y, torch.where(y == 0, 0, x / 0.75))
    torch.testing.assert_close(gradient, (y != 0).to(dtype) / 0.75)


def test_one_draw_serves_all_masks_and_follows_the_seed():
    jitted, x = (
        jit(lambda x: (F.dropout(x), F.dropout(x), F.dropout2d(x.view(50, 40, 2, 2)))),
        torch.ones(8000),
    )
    torch.manual_seed(0)
    first, second = jitted(x), jitted(x)
    torch.manual_seed(0)
    torch.testing.assert_close(jitted(x), first, rtol=0, atol=0)
    for one, other in ((first[0], first[1]), (first[0], second[0])):
        assert (one == other).float().mean().item() == pytest.approx(0.5, abs=0.03)
    assert torch.equal(first[2].amax((2, 3)), first[2].amin((2, 3))) and 0.9 < first[2].mean() < 1.1
    trace = tracecomp.last_traces(jitted)[-1]
    assert operators(trace).count("random_keys") == 1 and "bernoulli_mask" not in operators(trace)


def gradient_and_value(executor, device="cpu"):
    jitted, x = jit(lambda x: F.dropout(x.sin(), 0.3), executor), torch.linspace(1, 2, 3001, device=device)
    torch.manual_seed(1)
    y = jitted(x.requires_grad_())
    assert executor == "torch" or fusions(tracecomp.last_traces(jitted)[-1])
    return y, *torch.autograd.grad(y.sum(), x)


def test_c_draws_what_torch_draws():
    torch.testing.assert_close(gradient_and_value("cpu"), gradient_and_value("torch"))


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_triton_draws_what_torch_draws():
    from triton_support import DEVICE, new_executor

    torch.testing.assert_close(
        gradient_and_value(new_executor(), DEVICE), gradient_and_value("torch", DEVICE)
    )


@pytest.mark.parametrize("keys", [(0, 0), (1, 0), (-5, 2**31 - 1)])
def test_every_bit_is_fair_and_unrelated_to_its_neighbours(keys):
    count = 1 << 16
    words = prims.random_bits(torch.arange(count, dtype=torch.int32), *keys)
    signs = ((words[:, None] >> torch.arange(32)) & 1) * 2.0 - 1
    statistics = [signs.mean(0), (signs.T @ signs / count - torch.eye(32)).flatten()]
    statistics += [(signs * signs.roll(lag, 0)).mean(0) for lag in (1, 2, 3, 64, 768, 4096)]
    assert torch.cat(statistics).abs().max() < 5 / count**0.5


@pytest.mark.parametrize("p", [0.0, 1.0])
def test_the_extreme_probabilities_are_exact(p):
    x = torch.randn(1000)
    assert torch.equal(jit(dropout_as_on_a_gpu, "torch")(x, p), x * (1 - p))
    assert torch.equal(jit(lambda x: x.clone().bernoulli_(p), "torch")(x), torch.full_like(x, p))


def test_a_checkpointed_block_sees_the_same_mask_twice():
    x, identity = torch.ones(40, 40, requires_grad=True), torch.eye(40)
    y = jit(lambda x: checkpoint(lambda x: F.dropout(x @ identity) ** 2, x, use_reentrant=False), "torch")(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def test_a_draw_that_stays_opaque_on_a_gpu_is_fused():
    def fn(x):
        return on_copies(aten.bernoulli_.float, (0,)).emit((x, 0.2), {}, (None, (x.like(),)))[1][0]

    x = torch.empty(10_000)
    trace = fuse_random_draws(build_trace(fn, x))
    assert "random_bits" in operators(trace)
    assert trace.python_callable()(x).mean().item() == pytest.approx(0.2, abs=0.03)


def test_other_draws_keep_their_own_generator():
    generator = torch.Generator()
    fn = lambda x: x.clone().bernoulli_(0.5, generator=generator)
    results = []
    for each in (fn, jit(fn, "torch")):
        generator.manual_seed(3)
        results.append(each(torch.ones(100)))
    assert torch.equal(*results)
