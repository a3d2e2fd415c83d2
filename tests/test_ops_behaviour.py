"""What operators do besides computing values: errors, layouts, random draws, and what they lower to."""

import pytest
import torch
import torch.nn.functional as F

import tracecomp
from tracecomp.ir import Kind


def jit(fn):
    return tracecomp.jit(lambda *args: fn(*args), executors=["torch"], fallback="error")


def opaque_calls(trace):
    return [
        leaf.sym.name for bsym in trace.bound_symbols for leaf in bsym.leaves() if leaf.sym.kind is Kind.CALL
    ]


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


# Each takes a 3 x 3 table and three integers, and accepts [1, 2, 1].
CHECKED = {
    "index": (lambda x, i: x[i], [3, -4]),
    "two indices": (lambda x, i: x[torch.zeros_like(i), i], [3, -4]),
    "index_select": (lambda x, i: x.index_select(0, i), [3, -1]),
    "embedding": (lambda x, i: F.embedding(i, x), [3, -1]),
    "gather": (lambda x, i: x.gather(1, i[:, None]), [3, -1]),
    "take": (lambda x, i: x.take(i), [9, -10]),
    "scatter": (lambda x, i: x.scatter(1, i[:, None], 1.0), [3, -1]),
    "scatter_add": (lambda x, i: x.scatter_add(1, i[:, None], x[:, :1]), [3, -1]),
    "index_add": (lambda x, i: x.index_add(0, i, x), [3, -1]),
    "index_put": (lambda x, i: x.index_put((i,), x[0]), [3, -4]),
    "cross_entropy": (F.cross_entropy, [3, -1]),
    "floor division": (lambda x, i: x.long() // i, [0]),
    "remainder": (lambda x, i: x.long() % i, [0]),
    "binary_cross_entropy": (lambda x, i: F.binary_cross_entropy(i / 4, x[0].sigmoid()), [5, -1]),
}


@pytest.mark.parametrize("used", [True, False])
@pytest.mark.parametrize("name", CHECKED)
def test_bad_data_raises_as_in_eager_even_if_the_result_is_unused(name, used):
    op, bad_values = CHECKED[name]
    fn = op if used else lambda x, i: (op(x, i), x + 1)[1]
    jitted, x, good = tracecomp.jit(fn, executors=["torch"]), randn(3, 3), torch.tensor([1, 2, 1])
    torch.testing.assert_close(jitted(x, good), fn(x, good))
    assert tracecomp.stats(jitted).eager_calls == 0
    for value in bad_values:
        bad = torch.tensor([1, value, 1])
        with pytest.raises((IndexError, RuntimeError)) as eager:
            fn(x, bad)
        with pytest.raises(eager.type):
            jitted(x, bad)


VIEWS = {
    "diagonal": lambda x: x.diagonal(1, 1, 2),
    "diagonal of a transpose": lambda x: x.diagonal(-1, 2, 1),
    "unfold": lambda x: x.unfold(2, 2, 3),
    "split": lambda x: x.split(4, 2)[1],
    "stepped": lambda x: x.transpose(0, 2)[1::2, -3:, 0].unsqueeze(1),
    "expand": lambda x: x[:, :1].expand(5, -1, 3, -1),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_are_view_primitives_with_eager_strides(name):
    x, jitted = randn(2, 4, 6), jit(VIEWS[name])
    got, want = jitted(x), VIEWS[name](x)
    assert got.equal(want) and got.data_ptr() == want.data_ptr()
    leaves = [leaf for bsym in tracecomp.last_traces(jitted)[0].bound_symbols for leaf in bsym.leaves()]
    assert {leaf.sym.kind for leaf in leaves} == {Kind.VIEW}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_dropout_draws_as_eager_and_saves_a_byte_for_each_element(dtype, transposed):
    x = randn(30, 40).to(dtype)
    x = (x.t() if transposed else x).requires_grad_()

    def run(fn):
        saved = []
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = fn(x)
        return (y, torch.autograd.grad(y, x, y), torch.rand(3)), sum(tensor.nbytes for tensor in saved)

    (got, saved_bytes), (want, _) = run(jit(lambda x: F.dropout(x, 0.3))), run(lambda x: F.dropout(x, 0.3))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert saved_bytes == x.numel()


@pytest.mark.parametrize("transposed", [False, True])
def test_weight_gradients_come_in_the_weights_layout(transposed):
    weight = randn(4, 5).requires_grad_()
    x = randn(3, 5 if transposed else 4)
    y = jit(lambda x, weight: x @ (weight.t() if transposed else weight))(x, weight)
    assert torch.autograd.grad(y.sum(), weight)[0].stride() == weight.stride()


def test_list_operators_of_optimizers_lower_to_primitives():
    def update(weights, grads):
        torch._foreach_mul_(weights, 0.9)
        torch._foreach_lerp_(grads, weights, 0.1)
        roots = torch._foreach_sqrt(torch._foreach_abs(grads))
        torch._foreach_add_(roots, [0.1, 0.2])
        torch._foreach_addcdiv_(weights, grads, roots, [-0.1, -0.2])
        torch._foreach_addcmul_(grads, grads, roots, value=0.5)
        torch._foreach_add_(weights, grads, alpha=2)
        torch._foreach_zero_(roots)
        return weights, grads, roots

    def operands():
        return [randn(3), randn(2, 2, seed=1)], [randn(3, seed=2), randn(2, 2, seed=3)]

    jitted = jit(update)
    torch.testing.assert_close(jitted(*operands()), update(*operands()))
    assert not [name for name in opaque_calls(tracecomp.last_traces(jitted)[0]) if "foreach" in name]


@pytest.mark.parametrize("op", [torch.mm, torch.addmm, lambda a, b: a @ b[0], lambda a, b: a[0] @ b[0]])
def test_complex_products_differentiate_as_in_eager(op):
    operands = [torch.complex(randn(3, 3, seed=seed), randn(3, 3, seed=9 - seed)) for seed in range(3)]
    operands = [operand.requires_grad_() for operand in operands[: 3 if op is torch.addmm else 2]]
    got, want = (torch.autograd.grad(fn(*operands).abs().sum(), operands) for fn in (jit(op), op))
    torch.testing.assert_close(got, want)


def test_a_rule_does_not_serve_where_its_composite_declined():
    weight = randn(4, 3).requires_grad_()
    jit(lambda weight: F.embedding(torch.tensor([1, 2]), weight, sparse=True))(weight).sum().backward()
    assert weight.grad.is_sparse


RUNNING_STATISTICS = {
    "batch_norm": lambda x, w, *stats: F.batch_norm(x, *stats, w, training=True),
    "instance_norm": lambda x, w, *stats: F.instance_norm(x, *stats, w),
    "declared": lambda x, w, *stats: torch.ops.aten._native_batch_norm_legit(
        x, w, w, *stats, True, 0.1, 1e-5
    )[0],
    "evaluation": lambda x, w, *stats: torch.native_batch_norm(x, w, w, *stats, False, 0.1, 1e-5),
}


@pytest.mark.parametrize("name", RUNNING_STATISTICS)
def test_running_statistics_are_updated_and_get_no_history(name):
    def run(fn):
        statistics = torch.zeros(3), torch.ones(3)
        result = fn(randn(2, 3, 4).requires_grad_(), randn(3).requires_grad_(), *statistics)
        assert not any(statistic.requires_grad for statistic in statistics)
        return result, statistics

    torch.testing.assert_close(run(jit(RUNNING_STATISTICS[name])), run(RUNNING_STATISTICS[name]))


@pytest.mark.parametrize(
    "fn", [lambda x, y: x.conj() * y, lambda x, y: x.conj().imag * y, lambda x, y: torch.fft.hfft(x) * y[0]]
)
def test_gradients_flow_through_lazy_conjugates(fn):
    operands = [
        torch.complex(randn(3, seed=seed), randn(3, seed=9 - seed)).requires_grad_() for seed in (0, 1)
    ]
    got, want = (torch.autograd.grad(f(*operands).abs().sum(), operands) for f in (jit(fn), fn))
    torch.testing.assert_close(got, want)


def test_a_kernel_runs_once_when_only_backward_reads_one_of_its_results():
    jitted = jit(lambda x: F.scaled_dot_product_attention(x, x, x).topk(2).values)
    jitted(randn(1, 2, 3, 4).requires_grad_())
    calls = [
        name for name in opaque_calls(tracecomp.last_traces(jitted)[-1]) if "topk" in name or "flash" in name
    ]
    assert len(calls) == 2


def filled_row(x):
    result = x.new_zeros(x.shape)
    result[0, 1:] = x[1, 0, :] * 2
    return result


@pytest.mark.parametrize("fn", [filled_row, lambda x: F.pad(x, (1, 2), "circular")])
def test_a_fresh_tensor_gains_a_history_through_its_views(fn):
    x = randn(2, 3, 4).requires_grad_()
    got, want = (torch.autograd.grad(f(x).square().sum(), x) for f in (jit(fn), fn))
    torch.testing.assert_close(got, want)


def test_an_empty_operand_gets_a_gradient():
    x, y = randn(0, 3).requires_grad_(), randn(3).requires_grad_()
    jit(lambda x, y: F.pad(x, (0, 0, 1, 1)) * y)(x, y).sum().backward()
    assert x.grad.shape == x.shape


@pytest.mark.parametrize("key", ["CPU", "AutogradCPU"])
def test_an_operator_is_not_broken_up_where_another_kernel_goes_first(key):
    """Autograd has then seen it whole, so its parts would pass no gradient on."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            with torch._C._AutoDispatchBelowAutograd():
                return torch.ops.layered.product(x, y)

        @staticmethod
        def backward(ctx, g):
            return g * 3, g * 5

    with torch.library._scoped_library("layered", "DEF") as library:
        library.define("product(Tensor x, Tensor y) -> Tensor")
        library.impl("product", lambda x, y: x.sin() * y, "CompositeImplicitAutograd")
        library.impl("product", Kernel.apply, "AutogradCPU")
        if key == "CPU":
            library.impl("product", lambda x, y: x.cos() * y, "CPU")
        fn, args = (
            lambda x, y: torch.ops.layered.product(x * 2, y) + x,
            [randn(3, seed=n).requires_grad_() for n in (0, 1)],
        )
        results = [each(*args) for each in (tracecomp.jit(fn, executors=["torch"]), fn)]
        torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), args)) for y in results])
