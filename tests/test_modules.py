"""Traces, views and extensions speak of the user's modules."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from oracle import jit, leaf
from torch import nn
from torch.testing import assert_close

import tracecomp
from tracecomp import extend


def rms_norm(x, weight, eps):
    return weight * x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps, self.spare = nn.Parameter(torch.randn(16)), 1e-5, 1.0

    def forward(self, x):
        return rms_norm(x, self.weight, self.eps)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = Norm(), Mlp()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def stack(layers=2):
    return nn.Sequential(*(Layer() for _ in range(layers)))


@pytest.fixture
def mine():
    return extend.OperatorExecutor("mine")


def counting(fn):
    """A kernel that autograd cannot follow."""

    def kernel(*args):
        kernel.calls += 1
        with torch.no_grad():
            return fn(*args)

    kernel.calls = 0
    return kernel


def assert_like_eager(compiled, net, x, tolerance=1e-4):
    got, want = compiled(x), net(x)
    assert_close(got, want, rtol=tolerance, atol=tolerance)
    wrt = [x, *net.parameters()]
    gradients = [torch.autograd.grad(y.float().mean(), wrt) for y in (got, want)]
    assert_close(*gradients, rtol=tolerance, atol=tolerance)


def rows_of(report, title):
    return next(table for table in report.tables() if table.title == title).rows


@pytest.fixture(scope="module")
def fused():
    compiled = jit(stack(6), executors=["cpu"])
    compiled(leaf(8, 16)).sum().backward()
    return compiled


def test_the_module_survives_into_kernels_and_the_backward(fused):
    first, last = tracecomp.last_traces(fused)[0], tracecomp.last_traces(fused)[-1]
    assert [b.module_path for b in first.bound_symbols if b.sym.name == "gelu"][:2] == ["0.mlp", "1.mlp"]
    for trace in (last, tracecomp.last_backward_traces(fused)[-1]):
        kernels = {bsym.module_path for bsym in trace.bound_symbols if bsym.sym.is_fusion}
        products = {bsym.module_path for bsym in trace.bound_symbols if bsym.sym.name.endswith("mm")}
        assert {"3.norm", "3.mlp"} <= kernels and {"3.mlp.up", "3.mlp.down"} <= products


def test_a_function_names_modules_as_it_reaches_them_also_after_an_error():
    net, broken = Mlp(), nn.Module()

    def f(x):
        try:
            broken(x)
        except NotImplementedError:
            return nn.Tanh()(net(x))

    compiled = jit(f)
    compiled(torch.randn(2, 16))
    paths = [bsym.module_path for bsym in tracecomp.last_traces(compiled)[0].bound_symbols]
    assert paths == ["net.up", "net", "net.down", ""]


def test_views_show_repeated_layers_once(fused):
    first = tracecomp.last_traces(fused)[0]._repr_html_()
    assert "[0-5] \N{MULTIPLICATION SIGN} 6" in first and first.count(">erf<") == 1
    for view in (tracecomp.dataflow(fused), tracecomp.last_backward_traces(fused)[-1]):
        assert "\N{MULTIPLICATION SIGN}" in view._repr_html_() and "3.mlp.up" not in view._repr_html_()


def test_layers_that_differ_are_all_shown():
    net = stack(2)
    net[1].norm.eps = 0.5
    compiled = jit(net)
    compiled(leaf(8, 16))
    assert tracecomp.last_traces(compiled)[0]._repr_html_().count(">erf<") == 2


def test_profile_and_memory_total_by_module(fused):
    report, memory = tracecomp.profile(fused, leaf(8, 16)), tracecomp.memory_plot(fused)
    inside = [
        r.seconds for r in report.rows if r.direction == "backward" and r.module_path.startswith("2.mlp")
    ]
    assert report.modules["2.mlp"]["backward"] == pytest.approx(sum(inside)) and len(inside) > 2
    assert ("[0-5].mlp.up", 6) in [row[:2] for row in rows_of(report, "Modules")]
    assert memory.modules["2.mlp.up"]["made in forward"] == 8 * 32 * 4
    assert memory.modules["2.mlp.up"]["made in backward"] >= 16 * 32 * 4
    assert "[0-5].mlp" in str(memory)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("target", ["class", "function", "transform"])
def test_a_whole_call_is_replaced_on_changing_sizes(mine, target, autocast):
    kernel, transforms = counting(rms_norm), []
    op = mine.register_operator("norm", fn=kernel, like=rms_norm)
    if target == "function":
        mine.register_implementation(rms_norm, op)
    elif target == "class":
        mine.register_implementation(Norm, lambda module, x: op(x, module.weight, module.eps))
    else:
        transforms = [extend.ReplaceCalls(Norm, lambda module, x: op(x, module.weight, module.eps))]
    net = stack()
    compiled = jit(net, executors=[mine], transforms=transforms)
    for rows in (3, 4, 5, 6):
        before = kernel.calls
        with torch.autocast("cpu", enabled=autocast):
            assert_like_eager(compiled, net, leaf(rows, 16), 3e-2 if autocast else 1e-4)
        assert kernel.calls == before + 2
    assert tracecomp.stats(compiled).cache_misses == 2


def test_a_replacement_calls_children_and_obeys_autocast(mine):
    kernel = counting(lambda x, w, b: F.gelu(F.linear(x, w, b)))
    op = mine.register_operator("up", fn=kernel, like=lambda x, w, b: F.gelu(F.linear(x, w, b)))
    mine.register_implementation(Mlp, lambda module, x: module.down(op(x, module.up.weight, module.up.bias)))
    mlp = Mlp()
    net = nn.Sequential(mlp, mlp)  # The second call uses the first one's casts of the weights.
    compiled = jit(net, executors=[mine])
    for length in (3, 4, 5):
        with torch.autocast("cpu"):
            assert_like_eager(compiled, net, leaf(2, length, 16), 3e-2)
    assert (kernel.calls, tracecomp.stats(compiled).cache_misses) == (6, 2)


@pytest.mark.parametrize(
    "like",
    [
        lambda x: x.view(x.shape[0], -1, 2).transpose(1, 2).softmax(-1).reshape(x.shape) / x.shape[1],
        lambda x: torch.cat([-x[:, x.shape[1] // 2 :], x[:, : x.shape[1] // 2]], 1) * x.shape[0] ** -0.5,
        lambda x: F.layer_norm(x @ x.t(), x.shape[:1]) + torch.arange(x.shape[0], device=x.device),
    ],
)
def test_like_keeps_sizes_symbolic(mine, like):
    op = mine.register_operator("op", fn=counting(like), like=like)
    compiled = jit(lambda x: op(x), executors=[mine], dynamic=True)
    for shape in ((3, 8), (5, 12), (4, 10)):
        assert_like_eager(
            compiled, type("Net", (nn.Module,), {"forward": staticmethod(like)})(), leaf(*shape)
        )
    assert tracecomp.stats(compiled).cache_misses == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("length", [31, 128])
def test_a_norms_root_rounds_as_in_eager_mode(length, dtype):
    x, cotangent = torch.rand(length, dtype=dtype).add(0.5).requires_grad_(), torch.randn(length, dtype=dtype)
    results = [(y := f(x), *torch.autograd.grad(y, x, cotangent)) for f in (jit(torch.rsqrt), torch.rsqrt)]
    assert_close(*results, rtol=0, atol=0)


def test_an_operator_that_is_called_directly_obeys_autocast(mine):
    op, x, w = mine.register_operator("product", fn=F.linear, like=F.linear), leaf(2, 4), leaf(3, 4)
    with torch.autocast("cpu"):
        assert_close(jit(lambda x: op(x, w))(x), F.linear(x, w))


def test_what_only_the_replacement_reads_is_guarded():
    net, x = Norm(), torch.randn(2, 16)
    compiled = jit(net, transforms=[extend.ReplaceCalls(Norm, lambda module, x: x * module.spare)])
    for net.spare in (2.0, 3.0, 4.0):
        assert_close(compiled(x), x * net.spare)


def test_an_operator_with_no_like_keeps_the_modules_gradient(mine):
    op = mine.register_operator("norm", fn=counting(rms_norm), meta=lambda x, *_: x.like())
    mine.register_implementation(Norm, lambda module, x: op(x, module.weight, module.eps))
    net = stack()
    assert_like_eager(jit(net, executors=[mine]), net, leaf(4, 16))


def test_a_subclass_and_a_sibling_closure_are_other_targets():
    def scaling(factor):
        return lambda x: x * factor

    double, triple, other = scaling(2), scaling(3), type("Other", (Norm,), {})()
    transforms = [extend.ReplaceCalls(double, torch.sin), extend.ReplaceCalls(Norm, lambda _, x: -x)]
    x = torch.randn(2, 16)
    with pytest.warns(UserWarning, match=r"ReplaceCalls\(Norm\) transform matched nothing"):
        assert_close(jit(lambda x: other(triple(double(x))), transforms=transforms)(x), other(3 * x.sin()))


def test_a_call_that_writes_to_its_argument_stays_and_says_why(mine):
    def bump(x):
        return x.add_(1) * 2

    mine.register_implementation(bump, lambda x: x * 0)
    x = torch.zeros(2)
    with pytest.warns(UserWarning, match="bump.*cannot be taken whole"):
        assert jit(bump, executors=[mine])(x).tolist() == [2, 2]
    assert x.tolist() == [1, 1]


def test_check_names_the_module_and_the_operator(mine):
    op = mine.register_operator("norm", fn=lambda *args: rms_norm(*args) * 1.1, like=rms_norm)
    mine.register_implementation(
        Norm, lambda module, x: op(x, module.weight, module.eps), checker=lambda module, x: module.eps > 0.1
    )
    net = stack()
    net[1].norm.eps = 0.5
    compiled = jit(net, executors=[mine])
    with pytest.raises(tracecomp.CheckFailed, match=r"in the module 1\.norm") as failure:
        tracecomp.check(compiled, leaf(4, 16))
    assert (failure.value.symbol, failure.value.module_path) == ("norm", "1.norm")
    report = tracecomp.explain(compiled)
    assert [(row[0], row[1], row[3]) for row in rows_of(report, "Claimed")] == [
        ("mine", "calls.Norm", "1.norm")
    ]
    assert [(row[1], row[3]) for row in rows_of(report, "Declined")] == [
        ("Norm", "its checker returned False")
    ]


def test_check_compares_a_replacement_with_the_module(mine):
    op = mine.register_operator("norm", fn=rms_norm, like=rms_norm)
    mine.register_implementation(Norm, lambda module, x: op(x, module.weight, module.spare))
    net = stack()
    with pytest.raises(tracecomp.CheckFailed, match=r"in place of calls\.Norm"):
        tracecomp.check(jit(net, executors=[mine]), leaf(4, 16))
    for layer in net:
        layer.norm.spare = layer.norm.eps
    assert ("backward", "mine") in [
        r[:2] for r in tracecomp.check(jit(net, executors=[mine]), leaf(4, 16)).agreed
    ]


@pytest.mark.parametrize("wrong", ["kernel", "augmented forward", "backward"])
def test_check_names_one_symbol_for_each_kind_of_mistake(mine, wrong):
    op = mine.register_operator("my_exp", fn=lambda x: x.exp() + (wrong == "kernel"), like=torch.exp)
    extend.register_augmented_forward(op)(lambda x: (op(x) + (wrong == "augmented forward"), (x.exp(),)))
    extend.register_backward(op)(lambda result, grad: grad * result + (wrong == "backward"))
    mine.register_implementation(torch.exp, op)
    with pytest.raises(tracecomp.CheckFailed, match=f"my_exp wrong.*{wrong.replace('kernel', 'forward')}"):
        tracecomp.check(jit(lambda x: torch.exp(x), executors=[mine]), leaf(4))


def test_an_extension_that_matches_nothing_warns_once_and_says_why(mine):
    mine.register_implementation(F.silu, torch.sigmoid)
    picky = extend.OperatorExecutor("picky")
    picky.register_implementation(F.gelu, torch.sigmoid, checker=lambda x: False)
    compiled = jit(Mlp(), executors=[mine, picky, "triton"], transforms=[extend.Transform()], dynamic=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled(leaf(2, 16)), compiled(leaf(3, 16))
    causes = ["Transform transform", "no call of silu", "checker returned False", "on cpu, not cuda"]
    assert len(caught) == 4 and all(cause in str(each.message) for cause, each in zip(causes, caught))


def test_an_executor_after_torch_warns_that_it_is_never_asked(mine):
    mine.register_implementation(torch.sin, torch.sin)
    with pytest.warns(UserWarning, match='matched nothing.*listed after "torch"'):
        jit(lambda x: x.sin(), executors=["torch", mine])(leaf(3))


@pytest.mark.filterwarnings("error")
def test_an_executor_that_serves_only_the_backward_or_direct_calls_has_applied(mine):
    mine.register_implementation(
        extend.prims.cos, mine.register_operator("cos", fn=torch.cos, like=torch.cos)
    )
    direct = extend.OperatorExecutor("direct")
    op = direct.register_operator("sign", fn=torch.sign, like=torch.sign)
    x = leaf(3)
    jit(lambda x: x.sin() + op(x.detach()), executors=[mine, direct])(x).sum().backward()
    assert_close(x.grad, x.cos())
