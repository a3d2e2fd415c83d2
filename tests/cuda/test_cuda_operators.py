"""The operators that only CUDA dispatches to: their values, gradients and layouts, and that they fuse."""

import copy

import pytest
import torch
import torch.nn.functional as F
from cuda_support import count_launches, count_syncs, jit, leaf, needs_simulator
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import tracecomp
from tracecomp.ir import Effect, Kind
from tracecomp.ir.proxy import tensors_in

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def observe(fn, args, leaves):
    torch.manual_seed(1)
    results = tensors_in([fn(*args)])
    seeds = [torch.randn(x.shape, dtype=x.dtype).to(x.device) for x in results]
    gradients = torch.autograd.grad(results, leaves, seeds)
    return [results, gradients, torch.rand(2, device="cuda")], [x.stride() for x in results]


def assert_agrees(jitted, fn, args, tolerance=None):
    """In results, gradients, strides and the random stream. A module is compared with a copy of itself."""
    given = [x for x in tensors_in(args) if x.requires_grad]
    (got, our_strides), (want, strides) = (
        observe(each, args, given + list(each.parameters() if isinstance(fn, nn.Module) else []))
        for each in (jitted, fn)
    )
    tolerance = tolerance or (5e-2 if any(x.dtype.itemsize == 2 for x in given) else 1e-4)
    assert_close(got, want, rtol=tolerance, atol=tolerance)
    assert our_strides == strides


def check(fn, *args, **options):
    jitted = jit(copy.deepcopy(fn), **options)
    assert_agrees(jitted, fn, args)
    return jitted


def left_to_torch(jitted):
    """The operators that forward and backward call, apart from views."""
    traces = tracecomp.last_traces(jitted)[-1], tracecomp.last_backward_traces(jitted)[-1]
    symbols = [bsym.sym for trace in traces for bsym in trace.bound_symbols]
    return [
        sym.name
        for sym in symbols
        if sym.module in ("aten", "kernels", "on_copies") and sym.kind is Kind.CALL
    ]


@DTYPES
def test_rms_norm_is_one_kernel_and_passes_its_gradient_on(dtype):
    jitted = check(
        lambda x, w: x + F.rms_norm(x * 2, (16,), w), leaf(4, 16, dtype=dtype), leaf(16, dtype=dtype)
    )
    assert not left_to_torch(jitted)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.ops.aten._fused_rms_norm(x, [4], None, None),
        lambda x: torch.native_group_norm(x, None, None, 2, 6, 4, 3, 1e-5),
    ],
    ids=["rms", "group"],
)
def test_a_norms_statistics_pass_their_gradient_on(fn):
    check(fn, leaf(2, 6, 4), executors=["torch"])


def test_rms_norm_has_a_second_derivative():
    def curvature(fn, x, w):
        (slope,) = torch.autograd.grad(fn(x, w).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, w))

    fn, args = lambda x, w: F.rms_norm(x, (8,), w), (leaf(3, 8), leaf(8))
    assert_close(curvature(jit(fn, executors=["torch"]), *args), curvature(fn, *args), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm2d(4),
        lambda: nn.BatchNorm2d(4).eval(),
        lambda: nn.BatchNorm2d(4, track_running_stats=False),
        lambda: nn.InstanceNorm2d(4, affine=True),
        lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    ],
    ids=["batch", "evaluating", "no statistics", "instance", "instance with statistics"],
)
def test_cudnns_batch_norm_lowers_to_primitives(make, layout):
    norm, x = make().cuda(), leaf(3, 4, 5, 2).contiguous(memory_format=layout)
    jitted = check(norm, x, executors=["torch"])
    assert_close(jitted.state_dict(), norm.state_dict())
    assert not left_to_torch(jitted)


def test_cudnns_scratch_memory_is_made_only_for_who_asks():
    def fn(x, w, b):
        return torch.cudnn_batch_norm(x, w, b, None, None, True, 0.1, 1e-5)

    args = leaf(3, 4, 5), leaf(4), leaf(4)
    assert_close(jit(fn, executors=["torch"])(*args)[:3], fn(*args)[:3])
    assert jit(fn, executors=["torch"])(*args)[3].shape == fn(*args)[3].shape


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
@pytest.mark.parametrize("bias", [True, False])
def test_a_recurrent_cell_leaves_only_its_products_to_torch(cell, bias):
    state = (leaf(3, 8), leaf(3, 8)) if cell is nn.LSTMCell else leaf(3, 8)
    jitted = check(cell(4, 8, bias).cuda(), leaf(3, 4), state, executors=["torch"])
    assert set(left_to_torch(jitted)) == {"mm"}


@pytest.mark.parametrize(
    ("dropout", "kernels"),
    [(F.dropout, ["native_dropout"]), (F.dropout1d, []), (lambda x: F.dropout(x, inplace=True), [])],
    ids=["plain", "channels", "in place"],
)
def test_dropout_draws_what_eager_mode_draws_on_changing_sizes(dropout, kernels):
    def fn(x):
        return dropout(x.sin()) * 2

    jitted = jit(fn, executors=["torch"])
    for rows in (3, 4, 9):
        assert_agrees(jitted, fn, [leaf(rows, 6, 8)])
    assert left_to_torch(jitted) == kernels
    assert dropout is F.dropout1d or tracecomp.stats(jitted).cache_misses == 2


ATTENTIONS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_serves_changing_lengths(name, dropout):
    def fn(packed):
        query, key, value = packed.transpose(1, 3).unbind(2)
        return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True, scale=0.3)

    jitted = jit(fn, executors=["torch"])
    with sdpa_kernel(ATTENTIONS[name]):
        for length in (5, 7, 32, 40):
            assert_agrees(jitted, fn, [leaf(2, length, 3, 2, 16, dtype=torch.bfloat16)])
    assert left_to_torch(jitted) == [
        f"_scaled_dot_product_{name}_attention{end}" for end in ("", "_backward")
    ]
    assert tracecomp.stats(jitted).cache_misses == 2
    effects = [bsym.effects for bsym in tracecomp.last_traces(jitted)[0].bound_symbols]
    assert any(Effect.RANDOM in each for each in effects) == bool(dropout)


@pytest.mark.parametrize("name", ["efficient", "cudnn"])
def test_attention_takes_a_bias(name):
    query, key, value = (leaf(2, 2, length, 16, dtype=torch.bfloat16) for length in (3, 5, 5))
    bias = leaf(2, 1, 3, 5, dtype=torch.bfloat16).detach().requires_grad_(name == "efficient")
    with sdpa_kernel(ATTENTIONS[name]):
        check(
            lambda *args: F.scaled_dot_product_attention(*args), query, key, value, bias, executors=["torch"]
        )


def with_constants(x):
    y = (x * torch.tensor(2.0)).sin() + torch.tensor(3).to(x)
    y[:, 0] = 0
    y[y > 3.5] = 0.5
    return torch.where(y > 0, y, torch.tensor(-1.0)).masked_fill(x > 1, torch.tensor(0.25)).cos()


@DTYPES
def test_a_constant_in_a_cpu_tensor_is_part_of_the_kernel(dtype):
    jitted = check(with_constants, leaf(4, 16, dtype=dtype))
    assert not left_to_torch(jitted) and "from_host" not in str(tracecomp.last_traces(jitted)[-1])


@needs_simulator
def test_constants_and_masked_assignment_take_one_launch_and_no_sync():
    jitted, x = jit(with_constants), leaf(4, 16)
    jitted(x)
    assert (count_launches(lambda: jitted(x)), count_syncs(lambda: jitted(x))) == (1, 0)


def test_a_number_on_the_host_may_change_and_gets_its_gradient_there():
    def fn(x, number):
        y = torch.lerp(x * number, x.sin(), number) / (number + 2)
        y[0] = number
        return y.clone().copy_(number) * y + number.cuda()

    jitted = jit(fn, executors=["torch"])
    for value in (0.25, 0.75):
        assert_agrees(jitted, fn, [leaf(3, 4), torch.tensor(value, requires_grad=True)])
    assert not left_to_torch(jitted) and tracecomp.stats(jitted).cache_misses == 1


def test_a_factor_on_the_host_is_not_rounded_to_half_precision():
    x, scale = torch.full((4,), 2**-10, dtype=torch.float16, device="cuda"), torch.tensor(2.0**17)
    assert jit(torch.mul, executors=["torch"])(x, scale).tolist() == (x * scale).tolist() == [128] * 4


def test_a_copy_to_the_host_stays_on_the_host():
    def fn(number, x):
        number.fill_(x.sum())
        return number.clone().copy_(x.amax()) * 2

    x = leaf(3).detach()
    assert_close(jit(fn, executors=["torch"])(torch.zeros(()), x), fn(torch.zeros(()), x))


def picks(x, labels):
    rows = torch.arange(x.shape[0])
    y = x * torch.ones(x.shape[0], 1).to(x.device)
    y[rows, labels] = 1.5
    return y.sin() + x[rows, labels].sum()


def test_positions_made_on_the_host_are_made_on_the_device_at_any_size():
    jitted = jit(picks, executors=["torch"])
    for rows in (3, 4, 7):
        assert_agrees(jitted, picks, [leaf(rows, 5), torch.randint(5, (rows,), device="cuda")])
    assert tracecomp.stats(jitted).cache_misses == 2
    assert "cpu" not in str(tracecomp.last_traces(jitted)[-1])


def test_copies_between_host_and_device_follow_values_sizes_and_layouts():
    def fn(x, weights, mask):
        y = x * weights.t().to("cuda", torch.float64)
        y[mask] = 0
        return y + x.clone().copy_(weights[:, 0]) * x.detach().t().cpu().sum(), y.cpu()

    jitted = jit(fn, executors=["torch"])
    for rows in (3, 4):
        assert_agrees(
            jitted, fn, [leaf(rows, 5), torch.randn(5, rows, requires_grad=True), torch.rand(rows) > 0.5]
        )
