"""Where operators are easy to get subtly wrong: special values, promotion, rounding and integers."""

import itertools
import math
import operator

import pytest
import torch
import torch.nn.functional as F

import tracecomp
from tracecomp.ops.dtypes import rounded

SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, 3.0, -3.0, 6.0, 200.0, -200.0]
DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float32, torch.float64]


def jit(fn):
    return tracecomp.jit(lambda *args: fn(*args), executors=["torch"], fallback="error")


def lookup(name):
    return getattr(F, name, None) or getattr(torch, name, None) or getattr(torch.special, name)


def with_gradients(fn, *operands):
    operands = [operand.clone().requires_grad_() for operand in operands]
    result = fn(*operands)
    result = result if isinstance(result, torch.Tensor) else result[0]
    if not result.requires_grad:
        return result, ()
    cotangent = torch.linspace(1, 2, result.numel(), dtype=result.dtype).view(result.shape)
    return result, torch.autograd.grad(result, operands, cotangent, allow_unused=True)


def assert_matches(fn, *operands, signed_zeros=True):
    got, want = with_gradients(jit(fn), *operands), with_gradients(fn, *operands)
    torch.testing.assert_close(got, want, equal_nan=True)
    if signed_zeros:
        zeros = want[0] == 0
        assert got[0][zeros].signbit().tolist() == want[0][zeros].signbit().tolist()


UNARY = """
    abs neg sign sgn frac round floor ceil trunc sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p
    sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sigmoid erf erfc logit entr angle square
    deg2rad isnan isinf isposinf isneginf isfinite signbit nan_to_num logical_not relu relu6 gelu silu mish
    softplus elu celu selu leaky_relu hardtanh hardsigmoid hardswish hardshrink softshrink logsigmoid
    softsign
"""
BINARY = """
    add sub mul div fmod remainder pow atan2 hypot copysign logaddexp logaddexp2 xlogy xlog1py eq ne lt le
    gt ge logical_and logical_xor
"""


@pytest.mark.parametrize("name", UNARY.split())
def test_functions_of_special_values(name):
    values = torch.tensor(SPECIAL)
    if name == "gelu":  # Its result for infinity, and the signs of its zeros, vary with torch's library.
        assert_matches(lookup(name), values[values != math.inf], signed_zeros=False)
    else:
        assert_matches(lookup(name), values)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 2.5])
def test_powers_of_special_values(exponent):
    assert_matches(lambda x: x**exponent, torch.tensor(SPECIAL))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_changing_exponent_that_becomes_a_root(dtype):
    x, fn = torch.tensor([-math.inf, 4.0, 0.0], dtype=dtype), jit(operator.pow)
    for exponent in (1.25, 1.75, 2.25, 2.75, 0.5, -0.5, 0.0):
        torch.testing.assert_close(fn(x, exponent), x**exponent, equal_nan=True)


def test_an_infinite_input_leaves_the_gradient_of_prelus_weight_finite():
    assert_matches(F.prelu, torch.tensor([math.inf, 0.0, 1.0, -2.0]), torch.tensor([0.25]))


@pytest.mark.parametrize(
    "fn", [lambda x: torch.heaviside(x, x), lambda x: torch.remainder(5.0, x), lambda x: x // 2]
)
def test_a_backward_that_torch_lacks_raises(fn):
    x = torch.tensor([1.5, -2.0], requires_grad=True)
    for result in (fn(x), jit(fn)(x)):
        with pytest.raises(RuntimeError, match="not implemented"):
            result.sum().backward()


def test_zeros_that_come_from_arguments_keep_their_sign():
    assert_matches(lambda x: x.nan_to_num(-0.0), torch.tensor(SPECIAL))
    assert_matches(lambda x: x * torch.arange(0.0, -3, -1), torch.ones(3))


def test_an_operand_that_padding_cuts_away_gets_zeros_and_not_none():
    assert_matches(lambda x, y: F.pad(x, (2, -5), value=1.0) * y, torch.randn(5), torch.randn(2))


def special_pairs():
    return torch.tensor(list(itertools.product(SPECIAL, repeat=2))).t().contiguous()


@pytest.mark.parametrize("name", BINARY.split())
def test_functions_of_two_special_values(name):
    assert_matches(lookup(name), *special_pairs())


@pytest.mark.parametrize("name", ["maximum", "minimum", "fmax", "fmin", "clamp_min", "clamp_max"])
def test_ties_and_nan_in_selections(name):
    # Which of two zeros wins depends, in eager mode, on whether the element falls in a vector.
    assert_matches(lookup(name), *special_pairs(), signed_zeros=False)


@pytest.mark.parametrize("mode", ["floor", "trunc"])
def test_rounded_division_of_special_values(mode):
    assert_matches(lambda a, b: torch.div(a, b, rounding_mode=mode), *special_pairs())


def test_clamp_with_crossed_and_tied_bounds():
    triples = torch.tensor(list(itertools.product([math.nan, -1.0, 0.5, 2.0], repeat=3)))
    assert_matches(torch.clamp, *triples.t())
    assert_matches(lambda x, bound: x.clamp(min=bound) + 2 * x.clamp(max=bound), *triples.t()[:2])
    assert_matches(lambda x: x.clamp(-1, 0.5) + 2 * x.clamp_min(0.5) + 4 * x.clamp_max(2), triples)


@pytest.mark.parametrize("name", ["maximum", "minimum", "clamp_min", "clamp_max"])
def test_ties_in_lists_of_tensors(name):
    fn, x = getattr(torch, f"_foreach_{name}"), torch.tensor([0.0, 1.0, 2.0, math.nan])
    assert_matches(lambda x, y: fn([x], 1)[0] + 2 * fn([x], [y])[0], x, torch.ones(4))


REDUCTIONS = {
    **{name: lambda x, name=name: getattr(torch, name)(x, 1) for name in ("max", "min", "amax", "amin")},
    **{name: lambda x, name=name: getattr(torch, name)(x, 1) for name in ("argmax", "argmin", "any", "all")},
    **{name: lambda x, name=name: getattr(torch, name)(x, 1) for name in ("sum", "nansum", "var", "std")},
    **{name: lambda x, name=name: getattr(x, name)(1) for name in ("logsumexp", "softmax", "log_softmax")},
    **{f"norm {order}": lambda x, order=order: x.norm(order, 1) for order in (1, 2, 3, math.inf)},
    "safe softmax": lambda x: torch.ops.aten._safe_softmax(x, 1),
    "max_pool": lambda x: F.max_pool2d(x[None], 3, 2, 1),
    "max_pool indices": lambda x: F.max_pool2d(x[None], 3, 2, 1, return_indices=True)[1],
    "overall max": torch.max,
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_of_ties_and_special_values(name):
    rows = itertools.product([math.nan, -math.inf, math.inf, 0.0, 2.0], repeat=3)
    assert_matches(REDUCTIONS[name], torch.tensor(list(rows)), signed_zeros=False)


def test_product_of_rows_with_zeros():
    rows = torch.tensor(list(itertools.product([0.0, 2.0, -3.0], repeat=3)))
    assert_matches(lambda x: x.prod(1), rows)


@pytest.mark.parametrize("scale, offset", [(1e25, 0), (1e-25, 0), (1, 3e5)])
def test_deviation_of_huge_tiny_and_offset_data(scale, offset):
    x = torch.randn(96, generator=torch.Generator().manual_seed(0)) * scale + offset
    torch.testing.assert_close(jit(torch.std)(x), x.double().std().float(), rtol=1e-6, atol=0)


PROMOTED = [
    operator.add,
    operator.mul,
    operator.truediv,
    operator.lt,
    operator.eq,
    operator.mod,
    operator.pow,
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_promotion_with_tensors_scalar_tensors_and_numbers(dtype):
    x = torch.tensor([1, 3, 2]).to(dtype)
    others = [True, 3, 2.5, *(torch.tensor(v).to(other) for other in DTYPES for v in (2, [2, 1, 1]))]
    pairs = [pair for other in others for pair in ((x, other), (other, x), (x[0], other))]
    valid = []
    for op, pair in itertools.product(PROMOTED, pairs):
        try:
            op(*pair)
        except RuntimeError:
            continue
        valid.append((op, pair))

    def everything():
        return [op(*pair) for op, pair in valid]

    torch.testing.assert_close(jit(everything)(), everything())


HALF_PRECISION = {
    "scalars": lambda x, y: (x + 0.1234, 0.1234 - x, x * 0.1234, x / 0.1234, x % 0.1234, x > 0.1234),
    "scalar tensors": lambda x, y: [op(x, torch.tensor(0.1234)) for op in PROMOTED[:5]],
    "leading scalar tensor": lambda x, y: torch.tensor(0.1234) * x,
    "powers": lambda x, y: (x**2, x**3, x**-2),
    "three operands": lambda x, y: (
        x.lerp(y, 0.1234),
        x.addcmul(y, y, value=0.1),
        x.addcdiv(x, y, value=0.1),
    ),
    "chain": lambda x, y: (x * y + x) / y - x,
    "selections": lambda x, y: (
        x.clamp(-0.1234, 0.1234),
        x.masked_fill(y > 0, 0.1234),
        F.leaky_relu(x, 0.1234),
    ),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", HALF_PRECISION)
def test_half_precision_rounds_where_eager_does(name, dtype):
    x, y = (3 * torch.randn(2, 512, generator=torch.Generator().manual_seed(0))).to(dtype)
    x[0] = 0.1234
    fn = HALF_PRECISION[name]
    torch.testing.assert_close(jit(fn)(x, y), fn(x, y), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["mul", "div", "fmod", "atan2", "hypot", "logaddexp"])
def test_half_precision_gradients_round_before_they_are_summed(name):
    x, y = (3 * torch.randn(2, 4, 64, generator=torch.Generator().manual_seed(0))).bfloat16()
    got, want = (with_gradients(fn, x, y[0])[1] for fn in (jit(lookup(name)), lookup(name)))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_numbers_round_as_tensors_store_them(dtype):
    generator = torch.Generator().manual_seed(0)
    exponents = torch.randint(-160, 140, (500,), generator=generator)
    values = torch.randn(500, dtype=torch.float64, generator=generator) * 2.0 ** exponents.double()
    values = torch.cat([values, torch.tensor([65519.0, 65520.0, 1 + 2**-8, 1 + 3 * 2**-8, -math.inf])])
    assert [rounded(value, dtype) for value in values.tolist()] == values.to(dtype).tolist()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_integers_wrap_divide_and_shift_as_in_eager(dtype):
    limits = torch.iinfo(dtype)
    values = torch.tensor([limits.min + 1, limits.max, -7, -1, 1, 2, 7, limits.bits]).to(dtype)
    a, b = torch.cartesian_prod(values, values).t()

    def fn(a, b):
        divided = a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a // 3, a % 3, 100 // b
        wrapped = (
            a + b,
            a * b,
            a - b,
            -a,
            a + 300,
            a.add(b, alpha=3),
            a**2,
            a < 300,
            a.abs(),
            a.sum(),
            a.sign(),
        )
        return *divided, *wrapped, a << b, a >> b, a << 2, a >> 100, 1 << b

    torch.testing.assert_close(jit(fn)(a, b), fn(a, b), rtol=0, atol=0)


def test_the_gradient_of_tanh_keeps_its_digits_where_it_levels_off():
    x = torch.linspace(2, 6, 64, requires_grad=True)
    y = jit(torch.tanh)(x)
    exact = 1 - y.detach().double() ** 2
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0].double(), exact, rtol=3e-7, atol=0)
