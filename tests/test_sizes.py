"""Symbolic sizes: one trace serves many, and whatever makes one concrete leaves a guard."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, jit, leaf
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracecomp
from tracecomp.ir.sizes import Sizes, hint

SHAPES = [(3, 5), (4, 7), (6, 9), (2, 16), (5, 5), (9, 2), (33, 70)]


def observe(fn, *args):
    result = fn(*args)
    ends = [t for t in (result if isinstance(result, tuple) else (result,)) if getattr(t, "requires_grad", 0)]
    inputs = [arg for arg in args if getattr(arg, "requires_grad", False)]
    total = sum(end.sin().sum() for end in ends)
    return result, ends and torch.autograd.grad(total, inputs, allow_unused=True)


def traces_for(fn, calls, **options):
    fast = jit(fn, **options)
    for args in calls:
        assert_same(observe(fast, *args), observe(fn, *args))
    return tracecomp.stats(fast).cache_misses


GENERAL = {
    "arithmetic on sizes": lambda x: x.sum(1) / x.shape[1] ** 0.5 + x.numel() // 3,
    "constants that torch supplies": lambda x: (
        x.square() + F.relu6(x) + F.softplus(x).norm(dim=1, keepdim=True)
    ),
    "reshapes": lambda x: x.reshape(-1, 2, 4).transpose(1, 2).flatten(1).view(x.size(0), x.size(1), 8),
    "slices": lambda x: x[:, -1] + x[:, : x.shape[1], None].sum((1, 2)) + x[-1, 0],
    "concatenation": lambda x: torch.cat([x, x.exp()], 1).softmax(1),
    "offsets": lambda x: x * x.unbind(2)[3][:, x.shape[1] - 1].storage_offset(),
    "differences": lambda x: x.diff(dim=1, prepend=x[:, :1] - 1).cumsum(1) + (x > 0).diff().any(),
    "factories": lambda x: x * torch.arange(x.shape[1])[:, None] + x.new_full((x.shape[0], 1, 1), x.shape[1]),
    "matrix products": lambda x: F.linear(x @ x.mT @ x, torch.ones(3, 8)).tanh(),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True),
    "norm and loss": lambda x: F.cross_entropy(F.layer_norm(x, (8,)).flatten(0, 1), x.argmax(-1).flatten()),
    "returned sizes": lambda x: (x + 1, x.shape, x.shape[0] * 2, x.shape[1] / 4),
    "checkpoint": lambda x: checkpoint(lambda t: t.sin().mean(1), x, use_reentrant=False),
}


@pytest.mark.parametrize("executor", ["torch", "cpu"])
@pytest.mark.parametrize("name", GENERAL)
def test_one_trace_serves_every_size(name, executor):
    calls = [(leaf(*shape, 8),) for shape in SHAPES]
    options = {"executors": [executor]}
    assert traces_for(GENERAL[name], calls[:2], **options) == 2
    assert traces_for(GENERAL[name], calls, **options) == 2


CONCRETE = {
    "a branch": lambda x: x.sum(0) if x.shape[0] > 4 else x.amax(0),
    "range": lambda x: sum(x[row] * row for row in range(x.shape[0])),
    "math": lambda x: x * math.lgamma(x.shape[1]),
    "a dict": lambda x: x * {4: 2.0, 9: 3.0}.get(x.shape[0], 1.0),
    "a string": lambda x: x * len(f"{x.shape[1]}"),
    "a list index": lambda x: x * list(range(100))[x.shape[0]],
    "the exact type": lambda x: x * (2 if type(x.shape[0]) is int else 3),
    "a slice that covers all": lambda x: x[:4, :7] * 2,
    "a number of pieces": lambda x: (*x.chunk(4, 1), *x.split(3, 1)),
    "an operator with no shape rule": lambda x: torch.linalg.svdvals(x),
    "a size kept as an output size": lambda x: F.adaptive_max_pool2d(x[None], (None, 3)),
    "indices that torch wraps": lambda x: x.take_along_dim(x.argsort(1), 1),
    "padding from a filter's size": lambda x: F.conv1d(x.transpose(1, 2), x.transpose(1, 2), padding="same"),
    "a lazy negation": lambda x: torch.complex(x, x.exp()).conj().imag.sin(),
    "a lazy conjugate": lambda x: (torch.complex(x, x.cos()).conj() * x).imag,
    "squeeze": lambda x: x[:, 1:].squeeze(),
    "an inner gradient": lambda x: torch.autograd.grad(x.sin().mean(), x, create_graph=True)[0],
}


@pytest.mark.parametrize("name", CONCRETE)
def test_nothing_is_baked_in_silently(name):
    assert traces_for(CONCRETE[name], [(leaf(*shape, 8),) for shape in SHAPES * 2]) <= len(SHAPES)


@torch.library.custom_op("test_sizes::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x, x]) + 1


@torch.library.custom_op("test_sizes::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


GRU, FILTERS = nn.GRU(8, 5), torch.randn(4, 1, 3, 3)
WORKED_OUT = {
    "interpolate": lambda x: F.interpolate(
        F.interpolate(x, scale_factor=1.5), size=x.shape[1], mode="linear"
    ),
    "a pyramid": lambda x: F.interpolate(F.conv2d(x.mT[:, None], FILTERS, None, 2, 1), size=x.mT.shape[1:]),
    "chunk": lambda x: x.chunk(2, 1),
    "unflatten": lambda x: x.flatten().unflatten(0, (2, -1)),
    "fftshift": lambda x: torch.fft.fftshift(x),
    "pooling": lambda x: (F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 2), F.avg_pool1d(x.mT, 1)),
    "a mean": lambda x: F.kl_div(x, x.softmax(-1), reduction="batchmean"),
    "a padding row": lambda x: F.embedding(torch.arange(x.shape[1]), x[0], padding_idx=-1),
    "operators with no rule": lambda x: (
        torch.fft.rfft(x, dim=1).abs(),
        x.median(0).values,
        torch.cdist(x, x),
    ),
    "a composite on plain sizes": lambda x: GRU(x)[0],
    "a custom operator": lambda x: twice(x.detach()).cumsum(0),
    "a custom size that data decides": lambda x: positive(x.detach()).exp(),
    "unique": lambda x: (x.detach() * 100).long().unique(return_counts=True),
}


@pytest.mark.parametrize("name", WORKED_OUT)
def test_sizes_that_torch_works_out_stay_general(name):
    shapes = [(3, 6), (4, 9), (5, 5), (6, 14), (9, 7), (8, 8), (7, 21)]
    assert traces_for(WORKED_OUT[name], [(leaf(*shape, 8),) for shape in shapes]) <= 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, n: x.unflatten(0, (2, -1)),
        lambda x, n: F.pad(x, (n, 1), value=2.0),
        lambda x, n: torch.roll(x, dims=(1, 0), shifts=(n, 2)),
        lambda x, n: torch.rsub(x, other=n, alpha=2),
        lambda x, n: x[n - 1 :].as_strided((2,), (1,)) + 1,
        lambda x, n: torch.fft.rfft(x, dim=0).abs(),
    ],
)
def test_equal_values_in_the_recorded_call_are_not_taken_for_one(fn):
    traces_for(fn, [(leaf(rows, 3), n) for rows, n in ((10, 5), (4, 2), (4, 3), (12, 2), (6, 4))])


def test_tensors_that_share_a_path_are_static_on_the_first_call():
    state = {torch.zeros(1): torch.ones(rows) for rows in (2, 3, 4)}
    fast = jit(lambda: [value + 1 for value in state.values()])
    fast()
    assert "f32[s" not in tracecomp.last_traces(fast)[0].python()


def test_a_measured_size_may_equal_that_of_an_input_that_is_used_later():
    calls = [(leaf(rows, 3), leaf(2 * rows, 3)) for rows in (4, 5, 6, 7)]
    assert traces_for(lambda x, y: twice(x.detach()) * y, calls) == 2


def test_experts_with_different_numbers_of_tokens():
    def route(x):
        out, chosen = torch.zeros_like(x), x.argmax(1)
        for expert in range(3):
            (tokens,) = torch.where(chosen == expert)
            out.index_add_(0, tokens, x[tokens].softmax(1) * expert)
        return out

    assert traces_for(route, [(leaf(60, 3),) for _ in range(8)]) <= 3


@pytest.mark.parametrize(("dynamic", "traces"), [(True, 1), (None, 2), (False, 4)])
def test_the_dynamic_option(dynamic, traces):
    calls = [(leaf(rows, 20), rows + 10, rows / 7 + 1) for rows in (3, 4, 5, 6)]
    assert traces_for(lambda x, shift, scale: (x + shift) * scale, calls, dynamic=dynamic) == traces


def test_sizes_zero_and_one_get_traces_of_their_own():
    calls = [(leaf(rows, 3), leaf(1, 3)) for rows in (4, 5, 1, 0, 6)]
    assert traces_for(lambda x, y: (x * y).squeeze(0), calls) == 4


def test_a_new_size_builds_no_kernel():
    fast = jit(lambda x, w: F.gelu(F.layer_norm(x, (24,), w)).softmax(1), executors=["cpu"])
    built = []
    for shape in SHAPES:
        fast(leaf(*shape, 24), leaf(24)).square().sum().backward()
        built.append(tracecomp.stats(fast).kernels_built)
    assert built[0] < built[1] == built[-1]


def test_backward_uses_the_sizes_of_its_own_call():
    def scenario(fn):
        inputs = [leaf(*shape) for shape in SHAPES]
        total = sum(fn(x).square().sum() for x in inputs)
        slopes = torch.autograd.grad(total, inputs, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), inputs)

    fn = lambda x: x.t().softmax(0).mean(1)
    torch.manual_seed(0)
    want = scenario(fn)
    torch.manual_seed(0)
    assert_same(scenario(jit(fn)), want)


class Tape(nn.Module):
    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("rows", torch.zeros(40, 3))

    def forward(self, x):
        start, self.length = self.length, self.length + x.shape[0]
        self.rows[start : self.length] = x
        return self.rows[: self.length].sum(0) / self.length


def test_a_counter_on_a_module_does_not_retrace():
    plain = Tape()
    fast = jit(copy.deepcopy(plain))
    for _ in range(12):
        x = torch.randn(2, 3)
        assert_same((fast(x), fast.length, fast.rows), (plain(x), plain.length, plain.rows))
    assert tracecomp.stats(fast).cache_misses <= 3


@pytest.mark.parametrize("fn", [lambda x: x[x > 0].exp().mean(), lambda x: x[(x > 0).nonzero()[:, 0]] * 2])
def test_sizes_that_depend_on_data(fn):
    signs = [torch.arange(30) < count for count in (5, 9, 12, 3, 20, 1, 7)]
    calls = [(torch.where(sign, 1.0, -1.0).mul(torch.rand(30) + 0.1).requires_grad_(),) for sign in signs]
    assert traces_for(fn, calls) == 3  # static, symbolic, and for a count of 1


def test_explain_tells_what_is_symbolic_and_which_line_pinned_the_rest():
    def fn(x):
        return x * range(9)[x.shape[0]]

    fast = jit(fn)
    fast(leaf(3, 5)), fast(leaf(4, 7))
    text = str(tracecomp.explain(fast))
    assert "args[0].shape[1]" in text and f"test_sizes.py:{fn.__code__.co_firstlineno + 1}" in text
    assert "f32[4, s1]" in tracecomp.last_traces(fast)[0].python()


_EXPRESSIONS = st.recursive(
    st.sampled_from(["a", "b", "2", "3", "(-1)"]),
    lambda inner: st.tuples(inner, st.sampled_from(["+", "-", "*", "//", "%", "<", "==", ">="]), inner).map(
        lambda parts: "({} {} {})".format(*parts)
    ),
    max_leaves=7,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(_EXPRESSIONS)
def test_symbolic_arithmetic_holds_wherever_its_guards_do(expression):
    sizes = Sizes()
    variables = {"a": sizes.variable(6, "a", minimum=2), "b": sizes.variable(4, "b", minimum=2)}
    try:
        result = eval(expression, variables)
    except ZeroDivisionError:
        return
    assert hint(result) == eval(expression, {"a": 6, "b": 4})
    holds, value = sizes.function(" and ".join(sizes.guards) or "True"), sizes.function(repr(result))
    for a, b in itertools.product(range(2, 9), repeat=2):
        if holds([a, b]):
            assert value([a, b]) == eval(expression, {"a": a, "b": b})


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True}, {"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["greedy", "sampled", "beams", "static cache"],
)
def test_generate(options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).eval()
    fast = jit(model)
    for length in (5, 11, 7):
        prompt, tokens = torch.randint(3, 50, (1, length)), []
        for each in (fast, model):
            torch.manual_seed(length)
            tokens.append(
                each.generate(prompt, min_new_tokens=8, max_new_tokens=8, pad_token_id=0, **options)
            )
        assert torch.equal(*tokens)
    assert tracecomp.stats(fast).cache_misses <= 5


@pytest.mark.parametrize("widths", [(7, 9, 8, 10), (8, 10, 7, 9)])
@pytest.mark.parametrize(
    "take",
    [
        lambda x: x[:, ::2].flatten(),
        lambda x: x[:, ::2].reshape(-1),
        lambda x: x[:, : x.shape[1] // 2 * 2].contiguous(),
        lambda x: x[:, : x.shape[1] // 2 * 2].to(memory_format=torch.contiguous_format),
    ],
)
def test_a_view_for_some_sizes_and_a_copy_for_others(take, widths):
    def fn(x):
        y = x + 1
        take(y).zero_()
        return y

    traces_for(fn, [(torch.randn(3, width),) for width in widths], dynamic=True)
