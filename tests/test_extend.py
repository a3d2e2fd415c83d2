"""Users' operators, gradient rules and executors, with eager mode as the oracle."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import jit, leaf
from torch.testing import assert_close

import tracecomp
from tracecomp.extend import (
    Fused,
    FusionExecutor,
    FusionFailed,
    InvalidTrace,
    Kind,
    OperatorExecutor,
    prims,
    register_augmented_forward,
    register_backward,
)


def through_numpy(fn):
    """A kernel that autograd cannot follow, and that counts its calls."""

    def kernel(*args):
        kernel.calls += 1
        return torch.as_tensor(fn(*[x.detach().numpy() if torch.is_tensor(x) else x for x in args]))

    kernel.calls = 0
    return kernel


def assert_like_eager(compiled, eager, *shapes):
    for _ in range(2):
        args = [leaf(*shape) for shape in shapes]
        got, want = compiled(*args), eager(*args)
        assert_close(got, want)
        cotangent = torch.randn_like(want)
        assert_close(torch.autograd.grad(got, args, cotangent), torch.autograd.grad(want, args, cotangent))


def names(trace):
    return [bsym.sym.name for bsym in trace.bound_symbols]


@pytest.fixture
def mine():
    return OperatorExecutor("mine")


@pytest.mark.parametrize("how", ["like", "meta"])
@pytest.mark.parametrize("target", [torch.tanh, torch.ops.aten.tanh.default, torch.ops.aten.tanh, prims.tanh])
def test_a_replaced_call_keeps_its_gradient(mine, target, how):
    kernel = through_numpy(np.tanh)
    rule = {"like": torch.tanh} if how == "like" else {"meta": lambda x: x.like()}
    mine.register_implementation(target, mine.register_operator("my_tanh", fn=kernel, **rule))

    def f(x):
        return torch.tanh(x * 2) * x

    compiled = jit(f, executors=[mine])
    assert_like_eager(compiled, f, (3, 4))
    assert kernel.calls >= 2 and "my_tanh" in names(tracecomp.last_traces(compiled)[-1])


def test_a_replaced_library_call_also_serves_backward(mine):
    product = mine.register_operator("my_mm", fn=through_numpy(np.matmul), like=torch.mm)
    mine.register_implementation(torch.ops.aten.mm.default, lambda a, b: product(a.contiguous(), b))
    compiled = jit(torch.matmul, executors=[mine])
    assert_like_eager(compiled, torch.matmul, (2, 3, 4), (4, 5))
    assert names(tracecomp.last_backward_traces(compiled)[-1]).count("my_mm") == 2


@pytest.mark.parametrize("target", [torch.lgamma, torch.ops.aten.lgamma.default])
def test_an_opaque_operator_can_be_replaced(mine, target):
    calls = []
    op = mine.register_operator("my_lgamma", fn=lambda x: calls.append(1) or x.lgamma(), like=torch.lgamma)
    mine.register_implementation(target, op)
    compiled = jit(lambda x: torch.lgamma(x.abs() + 1), executors=[mine])
    assert_like_eager(compiled, lambda x: torch.lgamma(x.abs() + 1), (5,))
    assert len(calls) == 2
    compiled(torch.rand(5))
    assert len(calls) == 3 and "lgamma" not in names(tracecomp.last_traces(compiled)[-1])


def test_the_first_executor_that_accepts_wins():
    executors, kernels = [], []
    for name, checker in (("picky", lambda x: x.ndim == 2), ("easy", None)):
        executors.append(OperatorExecutor(name))
        kernels.append(through_numpy(np.sin))
        op = executors[-1].register_operator("sin", fn=kernels[-1], like=torch.sin)
        executors[-1].register_implementation(torch.sin, op, checker=checker)
    compiled = jit(lambda x: torch.sin(x), executors=executors)
    assert_like_eager(compiled, torch.sin, (2, 2))
    assert [kernel.calls for kernel in kernels] == [2, 0]
    assert_like_eager(compiled, torch.sin, (2,))
    assert [kernel.calls for kernel in kernels] == [2, 2]


@pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["eager", "jitted"])
class TestAnOperatorMeansTheSameEverywhere:
    def test_gradient_from_like(self, mine, wrap):
        op = mine.register_operator("hypot", fn=through_numpy(np.hypot), like=torch.hypot)
        assert_like_eager(wrap(lambda a, b: op(a, b) * a), lambda a, b: a.hypot(b) * a, (4,), (3, 4))

    def test_rule_with_keywords(self, mine, wrap):
        op = mine.register_operator(
            "axpy",
            fn=lambda x, y, *, scale: x.detach() * scale + y.detach(),
            meta=lambda x, y, scale: x.like(),
        )
        register_backward(op)(lambda x, y, grad, scale: (grad * scale, grad))
        assert_like_eager(wrap(lambda a, b: op(y=b, x=a, scale=3)), lambda a, b: a * 3 + b, (4,), (4,))

    def test_rule_with_a_list_and_residuals(self, mine, wrap):
        op = mine.register_operator(
            "product", fn=lambda xs, k: (xs[0] * xs[1] * k).detach(), meta=lambda xs, k: xs[0].like()
        )
        register_augmented_forward(op)(lambda xs, k: (op(xs, k), (xs[0] * k, xs[1], k)))
        register_backward(op)(lambda scaled, second, k, grad: ([grad * second * k, grad * scaled],))
        assert_like_eager(wrap(lambda a, b: op([a, b], 2)), lambda a, b: a * b * 2, (4,), (4,))

    def test_no_rule_is_an_error_only_in_backward(self, mine, wrap):
        op = mine.register_operator("ruleless", fn=through_numpy(np.sin), meta=lambda x: x.like())
        x = leaf(3)
        y = wrap(lambda x: op(x) + x)(x)
        assert_close(y, x.sin() + x)
        with pytest.raises(InvalidTrace, match=r"mine\.ruleless has no gradient"):
            y.sum().backward()

    def test_random_operators_are_not_merged(self, mine, wrap):
        op = mine.register_operator("noise", fn=torch.rand_like, meta=lambda x: x.like(), random=True)
        x, compiled = torch.ones(4), wrap(lambda x: op(x) - op(x))
        torch.manual_seed(1)
        got = compiled(x)
        torch.manual_seed(1)
        assert_close(got, torch.rand_like(x) - torch.rand_like(x))

    def test_a_random_like_is_not_drawn_again_for_the_gradient(self, mine, wrap):
        op = mine.register_operator("drop", fn=F.dropout, like=F.dropout, random=True)
        x = torch.ones(64, requires_grad=True)
        y = wrap(lambda x: op(x))(x)
        assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def test_second_derivative_through_a_rule(mine):
    op = mine.register_operator("cube", fn=through_numpy(lambda x: x**3), meta=lambda x: x.like())
    register_backward(op)(lambda x, grad: 3 * x * x * grad)
    x = leaf(4)
    (slope,) = torch.autograd.grad(jit(lambda x: op(x))(x).sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(slope.sum(), x)[0], 6 * x)


def test_results_get_their_own_memory_and_the_declared_layout(mine):
    same = mine.register_operator("same", fn=lambda x: x, meta=lambda x: x.like())
    flipped = mine.register_operator("flipped", fn=lambda x: x.t().contiguous().t(), meta=lambda x: x.like())
    x = torch.randn(3, 4)
    first, second = jit(lambda x: (same(x), flipped(x).view(-1) + 1), executors=[mine, "cpu"])(x)
    assert_close((first, second), (x, x.flatten() + 1))
    assert first.data_ptr() != x.data_ptr()


def test_an_operator_under_sizes_that_change(mine):
    mine.register_implementation(torch.sin, mine.register_operator("sin", fn=torch.sin, like=torch.sin))
    compiled = jit(lambda x: torch.sin(x).sum(0), executors=[mine])
    for rows in range(2, 8):
        assert_like_eager(compiled, lambda x: x.sin().sum(0), (rows, 3))
    assert "Agree" in str(tracecomp.check(compiled, leaf(9, 3)))
    assert tracecomp.stats(compiled).cache_misses <= 2


def fail(*args, **kwargs):
    raise KeyError("oops")


@pytest.mark.parametrize(
    ("part", "mistake", "message"),
    [
        ("fn", lambda x: x[:2].clone(), r"bad, of the mine executor, must return f32\[4\]"),
        ("fn", lambda x: x.double(), r"bad, of the mine executor, must return f32\[4\]"),
        ("fn", lambda x: None, "bad, of the mine executor, must return 1 tensors"),
        ("meta", lambda x: x.like((2,)), r"mine executor: sin at .*test_extend.py:\d+ gives f32\[4\]"),
        ("meta", lambda x: 3, r"shape rule of mine\.bad: it must return proxies"),
        ("meta", fail, r"shape rule of mine\.bad: KeyError"),
        ("checker", fail, r"mine executor: in the checker for torch\.sin: KeyError"),
        ("forward", fail, r"augmented forward of mine\.bad: KeyError"),
        ("forward", lambda x: x.sin(), r"augmented forward of mine\.bad must return \(outputs"),
        ("backward", fail, r"backward of mine\.bad: KeyError"),
        ("backward", lambda x, g: (g, g), r"backward of mine\.bad gives 2 gradients for 1"),
        ("backward", lambda x, g: g.sum(), r"backward of mine\.bad gives .*f32\[\] as the gradient"),
        ("backward", lambda x, g: g * torch.ones(4), r"backward of mine\.bad: .*extend\.constant"),
    ],
)
def test_a_mistake_is_reported_by_name_and_not_run_eagerly(mine, part, mistake, message):
    parts = {"fn": torch.sin, "meta": lambda x: x.like(), "backward": lambda x, g: g * x.cos(), part: mistake}
    op = mine.register_operator("bad", fn=parts["fn"], meta=parts["meta"])
    register_backward(op)(parts["backward"])
    register_augmented_forward(op)(parts.get("forward", lambda x: (op(x), (x,))))
    mine.register_implementation(torch.sin, op, checker=parts.get("checker"))
    with pytest.raises(InvalidTrace, match=message):
        tracecomp.jit(lambda x: torch.sin(x), executors=[mine])(leaf(4))


def test_an_exception_in_a_kernel_keeps_its_type_and_names_the_kernel(mine):
    mine.register_implementation(torch.sin, mine.register_operator("bad", fn=fail, like=torch.sin))
    with pytest.raises(KeyError, match="bad, of the mine executor"):
        tracecomp.jit(lambda x: torch.sin(x), executors=[mine])(torch.ones(2))


def test_bad_registrations(mine):
    with pytest.raises(TypeError, match="either meta= or like="):
        mine.register_operator("op", fn=torch.sin)
    for target in (torch.nn.GELU(), dict, "gelu"):
        with pytest.raises(TypeError, match="never appears in a trace"):
            mine.register_implementation(target, torch.sin)
    with pytest.raises(TypeError, match="symbol from register_operator"):
        register_backward(prims.sin)


@torch.library.custom_op("tracecomp_tests::scaled_sine", mutates_args=())
def scaled_sine(x: torch.Tensor, scale: float) -> torch.Tensor:
    return torch.from_numpy(np.sin(x.detach().numpy()) * scale)


@torch.library.custom_op("tracecomp_tests::no_formula", mutates_args=())
def no_formula(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.sort(x.detach().numpy()))


@torch.library.custom_op("tracecomp_tests::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.numpy()[:] += x.numpy()


def _keep(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.scale = inputs[1]


scaled_sine.register_autograd(
    lambda ctx, grad: (grad * ctx.saved_tensors[0].cos() * ctx.scale, None), setup_context=_keep
)


def test_torch_library_operator_with_a_formula():
    def f(x):
        return scaled_sine(x * 2, 3.0) * x

    assert_like_eager(jit(f), f, (5,))


def test_torch_library_operator_without_a_formula():
    compiled = jit(lambda x: no_formula(x * 2) + 1)
    for x in (torch.randn(5), torch.randn(5), leaf(5)):
        y = compiled(x)
        assert_close(y, (x * 2).sort().values + 1)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        y.sum().backward()


def test_torch_library_operator_that_writes():
    total, compiled = torch.zeros(3), jit(lambda total, x: accumulate(total, x * 2))
    for _ in range(2):
        compiled(total, torch.ones(3))
    assert_close(total, torch.full((3,), 4.0))


def test_torch_library_operator_can_be_replaced(mine):
    mine.register_implementation(scaled_sine, lambda x, scale: x.sin() * scale)
    compiled = jit(lambda x: scaled_sine(x, 3.0), executors=[mine])
    assert_like_eager(compiled, lambda x: x.sin() * 3, (5,))
    assert "scaled_sine" not in names(tracecomp.last_traces(compiled)[-1])


class Interpreter(FusionExecutor):
    def __init__(self, finish=lambda results: results):
        super().__init__("interpreter")
        self.finish, self.regions = finish, []

    def declines(self, bsym):
        return None if bsym.sym.kind in (Kind.POINTWISE, Kind.VIEW) else "it is not pointwise"

    def compile(self, region):
        self.regions.append(region)
        run = region.as_trace().python_callable()
        return Fused(lambda *tensors: self.finish(run(*tensors)), source=f"# {region.name}")


def layers(x, w):
    for _ in range(3):
        x = (x @ w).tanh() * 2
    return x.sum(0)


def test_a_fusion_executor_compiles_equal_regions_once():
    executor = Interpreter()
    compiled = jit(layers, executors=[executor])
    compiled(torch.randn(3, 4), torch.randn(4, 4))
    kernels = [bsym.sym for bsym in tracecomp.last_traces(compiled)[-1].bound_symbols if bsym.sym.is_fusion]
    assert len(kernels) == 3 and len(executor.regions) == 1 and kernels[0].source == "# tanh_mul"
    assert "it is not pointwise" in str(tracecomp.explain(compiled))
    assert_like_eager(compiled, layers, (3, 4), (4, 4))


def test_a_fusion_executor_under_sizes_that_change():
    compiled = jit(layers, executors=[Interpreter()])
    for rows in range(2, 7):
        assert_like_eager(compiled, layers, (rows, 4), (4, 4))


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda results: (), "must return 1 tensors"),
        (lambda results: [results[0][0]], r"must return f32\[3, 4\]"),
    ],
)
def test_a_fusion_that_returns_the_wrong_thing_is_named(finish, message):
    with pytest.raises(InvalidTrace, match=f"tanh_mul, of the interpreter executor, {message}"):
        tracecomp.jit(layers, executors=[Interpreter(finish)])(torch.randn(3, 4), torch.randn(4, 4))


@pytest.mark.parametrize(
    ("compile", "message"), [(fail, "KeyError"), (lambda region: 3, "must return a function")]
)
def test_a_mistake_in_compile_is_named(compile, message):
    executor = Interpreter()
    executor.compile = compile
    with pytest.raises(InvalidTrace, match=f"in interpreter executor: .*{message}"):
        tracecomp.jit(layers, executors=[executor])(torch.randn(3, 4), torch.randn(4, 4))


def test_a_region_that_an_executor_gives_up_on_runs_through_torch():
    class Unlucky(Interpreter):
        def compile(self, region):
            raise FusionFailed("no compiler today")

    with pytest.warns(UserWarning, match="no compiler today"):
        assert_like_eager(jit(layers, executors=[Unlucky()]), layers, (3, 4), (4, 4))
