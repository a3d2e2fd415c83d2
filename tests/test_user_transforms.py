"""Users' transforms, patterns, and the transforms that come with tracecomp."""

import copy
import gc

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from oracle import grads, jit, leaf
from torch import nn
from torch.testing import assert_close

import tracecomp
from tracecomp.exporting import loader
from tracecomp.extend import InvalidTrace, Transform, constant, prims, replace_pattern
from tracecomp.transforms.quantize import quantize


class Before(Transform):
    def __init__(self, apply):
        self.transform_trace = apply


class After(Transform):
    def __init__(self, apply):
        self.transform_after_autodiff = apply


def names(trace):
    return [bsym.sym.name for bsym in trace.bound_symbols]


def test_a_transform_after_autodiff_sees_forward_and_backward():
    def clip(trace):
        if trace.function != "backward":
            return trace
        return trace.rewrite(lambda b: (b.args[0] * b.args[1]).clamp(-1, 1) if b.sym is prims.mul else None)

    x, compiled = leaf(4), jit(lambda x: x * 5, transforms=[After(clip)])
    y = compiled(x)
    assert_close((y, torch.autograd.grad(y.sum(), x)[0]), (x * 5, torch.ones(4)))
    assert "After" in [trace.name for trace in tracecomp.last_backward_traces(compiled)]
    assert "After" not in [trace.name for trace in tracecomp.last_traces(compiled)]


def test_a_nested_rewrite_reaches_inside_calls_and_takes_constants():
    offsets = torch.arange(4.0)

    def shift(trace):
        return trace.rewrite(
            lambda b: b.args[0] + constant(offsets) if b.sym is prims.exp else None, nested=True
        )

    x = torch.randn(4)
    assert_close(jit(lambda x: x.exp() * 2, transforms=[Before(shift)])(x), (x + offsets) * 2)


@pytest.mark.parametrize("kind", [Before, After])
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda t: t.rewrite(lambda b: b.inputs[0].sum()), r"sin at .* gives f32\[4\], but its replacement"),
        (lambda t: t.replace(bound_symbols=t.bound_symbols[1:]), "has no value"),
        (lambda t: t.replace(bound_symbols=[*t.bound_symbols] * 2), "assigned a second time"),
        (lambda t: t.replace(output=()), "changes the trace's arguments or results"),
        (lambda t: None, "must return a Trace"),
        (lambda t: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_mistake_is_reported_with_the_name_of_its_pass(kind, mistake, message, monkeypatch):
    monkeypatch.delenv("TRACECOMP_VERIFY")
    with pytest.raises(InvalidTrace, match=f"{kind.__name__}.*{message}"):
        tracecomp.jit(lambda x: x.sin().cos(), transforms=[kind(mistake)])(torch.ones(4))


def matches(pattern, f):
    """What the pattern's parameters matched, for each match."""
    found = []

    def note(*values):
        found.append(values)

    jit(f, transforms=[Before(lambda trace: replace_pattern(trace, pattern, note))])(*torch.randn(2, 3, 3))
    return found


@pytest.mark.parametrize(
    ("pattern", "f", "expected"),
    [
        (lambda a, b: F.silu(a) * b, lambda x, y: F.silu(x) * y, True),
        (lambda a, b: F.silu(a) * b, lambda x, y: torch.mul(y, nn.functional.silu(x)), True),
        (lambda a, b: F.silu(a) * b, lambda x, y: F.silu(x) + y, False),
        (lambda a, b: a.exp() - b, lambda x, y: y - x.exp(), False),
        (lambda a: a * a.sigmoid(), lambda x, y: torch.sigmoid(x) * x, True),
        (lambda a: a * a.sigmoid(), lambda x, y: torch.sigmoid(x) * y, False),
        (lambda a: 1 - a.exp(), lambda x, y: 1 - x.exp(), True),
        (lambda a: 1 - a.exp(), lambda x, y: 2 - x.exp(), False),
        (lambda a: 2 * a**2, lambda x, y: x**2 * 2, True),
        (lambda a, b: a.exp() + b, lambda x, y: torch.add(x.exp(), y, alpha=2), False),
        (lambda a, dim: a.softmax(dim).log(), lambda x, y: F.softmax(x, dim=-1).log(), True),
        (lambda a: a.softmax(0).log(), lambda x, y: F.softmax(x, dim=-1).log(), False),
        (lambda a: F.gelu(a).neg(), lambda x, y: -F.gelu(x, approximate="tanh"), False),
        (lambda a, b: (a @ b).relu(), lambda x, y: F.relu(x @ y), True),
        (lambda a, b: torch.cat([a.exp(), b]), lambda x, y: torch.cat((x.exp(), y)), True),
        (lambda a: a.exp().sin(), lambda x, y: (e := x.exp()).sin() + e, False),
        (lambda a, b: a.exp() * b, lambda x, y: (e := x.exp()) * e, False),
    ],
)
def test_what_a_pattern_matches(pattern, f, expected):
    assert bool(matches(pattern, f)) == expected


def test_a_pattern_replaces_each_match_once_and_gradients_follow():
    rule = Before(lambda trace: replace_pattern(trace, lambda a: a.sin().sin(), lambda a: a.cos()))
    x = leaf(4)
    got, want = jit(lambda x: x.sin().sin().sin().sin().sin(), transforms=[rule])(x), x.cos().cos().sin()
    assert_close((got, torch.autograd.grad(got.sum(), x)), (want, torch.autograd.grad(want.sum(), x)))


def test_a_replaced_random_call_does_not_draw_as_well():
    def f(x):
        return F.dropout(x, 0.5) + x

    rule = Before(lambda t: replace_pattern(t, lambda a, p: F.dropout(a, p) + a, lambda a, p: a * 2))
    state = torch.get_rng_state()
    assert_close(jit(f, transforms=[rule])(torch.ones(8)), torch.full((8,), 2.0))
    assert torch.equal(state, torch.get_rng_state())


def test_a_pattern_matches_primitives_after_autodiff():
    rule = After(lambda trace: replace_pattern(trace, lambda a: a.exp().log(), lambda a: a))
    assert jit(lambda x: x.exp().log(), transforms=[rule])(torch.tensor([1000.0, 1.0])).tolist() == [1000, 1]


@pytest.mark.parametrize(
    ("pattern", "message"), [(lambda a: a, "result of one call"), (lambda a, b: a.exp(), "does not use .* b")]
)
def test_bad_patterns(pattern, message):
    with pytest.raises(InvalidTrace, match=message):
        matches(pattern, lambda x, y: x.exp())


def mlp(width=16, layers=3):
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.GELU())))


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (F.linear, [(2, 3, 8), (4, 8), (4,)]),
        (lambda a, b: torch.einsum("bij,bjk->bik", a, b), [(2, 3, 8), (2, 8, 4)]),
        (F.conv2d, [(2, 3, 6, 6), (4, 3, 3, 3)]),
        (F.scaled_dot_product_attention, [(1, 2, 6, 8)] * 3),
    ],
)
def test_autocast_computes_products_in_low_precision(f, shapes):
    args = [leaf(*shape) for shape in shapes]
    got = jit(lambda *args: f(*args).sin(), transforms=[tracecomp.Autocast()])(*args)
    want = f(*[arg.bfloat16() for arg in args]).float().sin()
    assert_close(got, want)
    assert not torch.allclose(got, f(*args).sin(), atol=1e-4)
    found, expected = (torch.autograd.grad(y.sum(), args) for y in (got, want))
    assert_close(found, expected, atol=0.05, rtol=0.02)


def test_autocast_leaves_other_dtypes_alone():
    a = torch.randn(4, 4, dtype=torch.float64)
    assert torch.equal(jit(torch.mm, transforms=[tracecomp.Autocast()])(a, a), a @ a)
    with pytest.raises(ValueError, match="bfloat16"):
        tracecomp.Autocast(torch.int8)


def test_offload_keeps_saved_tensors_in_files_until_backward(tmp_path):
    net, x = mlp(layers=6), torch.randn(64, 16)
    twin, compiled = copy.deepcopy(net), jit(net, transforms=[tracecomp.Offload(tmp_path, 1024, stages=3)])
    for _ in range(2):
        loss = compiled(x).sum()
        assert len(list(tmp_path.iterdir())) >= 6
        loss.backward()
        assert not list(tmp_path.iterdir())
        twin(x).sum().backward()
    assert_close(grads(net), grads(twin), atol=1e-4, rtol=1e-4)
    assert "offload" in str(tracecomp.explain(compiled))
    plain = jit(net)
    plain(x)
    assert tracecomp.memory_plot(compiled).peak < 0.8 * tracecomp.memory_plot(plain).peak

    compiled(x)  # A graph that never runs backward
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_offload_keeps_the_sign_of_a_lazily_conjugated_tensor(tmp_path):
    def f(z, weight):
        return (z.mH @ weight).sum()

    z, weight = torch.randn(2, 2, dtype=torch.complex64), leaf(2, 2, dtype=torch.complex64)
    results = jit(f, transforms=[tracecomp.Offload(tmp_path, 0)])(z, weight), f(z, weight)
    assert_close(*(torch.autograd.grad(result.real, weight) for result in results))


def test_offload_with_buffers_that_change_and_a_weight_written_too_early(tmp_path):
    net, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)), leaf(16, 8)
    twin, compiled = copy.deepcopy(net), jit(net, transforms=[tracecomp.Offload(tmp_path, 0)])
    for model in (compiled, twin):
        model(x).square().sum().backward()
    assert_close((net.state_dict(), grads(net)), (twin.state_dict(), grads(twin)), atol=1e-4, rtol=1e-4)
    loss = compiled(x).sum()
    with torch.no_grad():
        net[2].weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def rounded(net):
    twin = copy.deepcopy(net)
    for layer in twin[::2]:
        codes, scales = quantize(layer.weight)
        assert (codes * scales - layer.weight).abs().max() <= scales.max() * 0.501
        layer.weight.data = codes * scales
    return twin


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_int8_weights_follow_writes_to_the_weight(rows, mode):
    net = mlp(layers=2)
    compiled = jit(net, transforms=[tracecomp.Int8Weights()], executors=["cpu"])
    for _ in range(3):
        x, twin = torch.randn(rows, 16), rounded(net)
        with mode():
            assert_close((compiled(x), compiled(x)), (twin(x), twin(x)))
            assert not torch.allclose(compiled(x), net(x), atol=1e-5)
        with torch.no_grad():
            net[0].weight.mul_(-2)
    assert tracecomp.stats(compiled).cache_misses == 1


@pytest.mark.parametrize("frozen", [False, True])
def test_int8_weights_pass_gradients(frozen):
    net, x = mlp().requires_grad_(not frozen), leaf(2, 16)
    twin, compiled = rounded(net), jit(net, transforms=[tracecomp.Int8Weights()])
    with torch.inference_mode():
        compiled(x)
    wrt = [[x, *(p for p in model.parameters() if not frozen)] for model in (net, twin)]
    assert_close(torch.autograd.grad(compiled(x).sum(), wrt[0]), torch.autograd.grad(twin(x).sum(), wrt[1]))


@pytest.mark.parametrize("rows", [1, 4, 11, 300])
def test_int8_weights_are_never_written_out_as_floats(rows):
    net = nn.Sequential(nn.Linear(256, 323))
    compiled, x = jit(net, transforms=[tracecomp.Int8Weights()], executors=["cpu"]), torch.randn(rows, 256)
    assert_close(compiled(x), rounded(net)(x), rtol=1e-4, atol=1e-4)
    made = [proxy for bsym in tracecomp.last_traces(compiled)[-1].bound_symbols for proxy in bsym.outputs]
    assert {proxy.dtype for proxy in made if proxy.numel() == 256 * 323} == {torch.int8}


def test_int8_weights_round_a_tied_embedding_and_export_without_floats(tmp_path):
    net = nn.Sequential(nn.Embedding(10, 16), nn.Tanh(), nn.Linear(16, 10, bias=False))
    net[2].weight, tokens = net[0].weight, torch.randint(10, (3, 5))
    twin, compiled = rounded(net), jit(net, transforms=[tracecomp.Int8Weights()], dynamic=True)
    assert_close(*[torch.autograd.grad(model(tokens).sum(), model[0].weight) for model in (compiled, twin)])
    folder = tracecomp.export(compiled, tokens).save(tmp_path)
    stored = safetensors.torch.load_file(folder / "weights.safetensors")
    assert {name: t.dtype for name, t in stored.items()} == {
        "0.weight.codes": torch.int8,
        "0.weight.scales": torch.float32,
    }
    assert_close(loader.load(folder)(tokens.t()), twin(tokens.t()).detach())


def test_int8_weights_for_chosen_layers():
    compiled = jit(mlp(), transforms=[tracecomp.Int8Weights(lambda path: path.endswith(".2.weight"))])
    compiled(torch.randn(8, 16))
    assert names(tracecomp.last_traces(compiled)[-1]).count("quantized") == 1


@pytest.mark.parametrize(
    "transform", [tracecomp.Autocast(), tracecomp.Int8Weights(), tracecomp.Offload(None, 0)]
)
def test_shipped_transforms_keep_sizes_symbolic(transform):
    net = mlp(layers=2)
    compiled, static = (jit(net, transforms=[transform], dynamic=flag) for flag in (True, False))
    for rows in (5, 6, 9):
        x = leaf(rows, 16)
        assert_close(*[torch.autograd.grad(model(x).sum(), x) for model in (compiled, static)])
    assert tracecomp.stats(compiled).cache_misses == 1


@pytest.mark.parametrize(
    "read",
    [lambda a: a.flatten().sum(), lambda a: a.size(0), lambda a: F.kl_div(a, a * a, reduction="batchmean")],
)
def test_a_size_that_torch_reads_in_a_rewrite_is_guarded(read):
    rule = Before(lambda trace: trace.rewrite(lambda bsym: bsym.args[0] * read(bsym.args[0])))
    compiled = jit(lambda x: x.sin(), transforms=[rule], dynamic=True)
    for rows in (3, 4):
        x = torch.rand(rows, 2)
        assert_close(compiled(x), x * read(x))
