"""Every gradient rule against finite differences, in float64, to the second derivative."""

import contextlib
import functools
import math

import pytest
import torch
import torch.nn.functional as F

import tracecomp
from tracecomp.ops.aten import REGISTRY, aten

MATRIX, CUBE, IMAGE, VOLUME = (2, 3), (2, 3, 2), (1, 2, 4, 4), (1, 1, 2, 4, 4)
PICKS, ROWS = torch.tensor([[2, 0], [1, 1]]), torch.tensor([1, 0, 1])
DISTINCT, LABELS = torch.tensor([[2, 0], [0, 1]]), torch.tensor([2, -100])
CASES = {}


def case(name, fn, *shapes, twice=True, step=1e-6):
    """Operands are drawn from (-2, 2). `twice` is False where eager mode has no second derivative."""
    assert name not in CASES
    CASES[name] = fn, shapes, twice, step


def positive(x):
    return x * x + 0.5


def unit(x):
    return x.sigmoid()


def unary(name, *args, on=lambda x: x, shape=MATRIX, twice=True, **kwargs):
    fn = getattr(F, name, None) or getattr(torch, name, None) or getattr(torch.special, name)
    case(f"{name}{args or ''}{kwargs or ''}", lambda x: fn(on(x), *args, **kwargs), shape, twice=twice)


for name in (
    *("neg", "abs", "exp", "exp2", "expm1", "sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "asinh"),
    *("sigmoid", "erf", "erfc", "floor", "ceil", "trunc", "round", "sign", "sgn", "angle", "frac", "sinc"),
    *("relu", "gelu", "silu", "mish", "softplus", "elu", "celu", "leaky_relu", "hardtanh", "hardswish"),
    *("hardshrink", "softshrink", "logsigmoid", "sum", "prod", "max", "min", "var", "std", "var_mean"),
    *("std_mean", "clone", "t", "tril", "hardsigmoid"),
):
    unary(name)
for name in ("sqrt", "rsqrt", "reciprocal", "log", "log2", "log10", "log1p", "entr"):
    unary(name, on=positive)
for name in ("asin", "acos", "atanh", "logit"):
    unary(name, on=unit)
unary("acosh", on=lambda x: positive(x) + 1)
unary("logit", 0.3, on=unit)
unary("gelu", approximate="tanh")
unary("glu", 0)
for exponent in (0, 1, 2, 3, 4, -1, -2, 0.5, -0.5, 1.7):
    unary("pow", exponent, on=positive)
for name in ("max", "min", "amax", "amin", "logsumexp", "softmax", "log_softmax", "cumsum", "sort"):
    unary(name, 1)
for name, sizes in (
    ("split", 2),
    ("unsafe_split", 2),
    ("split", [1, 2]),
    ("unsafe_split_with_sizes", [1, 2]),
):
    split = functools.partial(getattr(torch, name), dim=1)
    case(f"{name} {sizes}", lambda x, split=split, sizes=sizes: torch.mul(*split(x, sizes)), MATRIX)
case("unbind", lambda x: torch.mul(*x.unbind()), MATRIX)
case("convert", lambda x: x.float().double(), MATRIX, step=0.1)
unary("topk", 2, 1)
unary("sort", stable=True)
unary("flip", (0, 1))
unary("clamp", -0.5, 0.5)
unary("clamp_min", 0.1)
unary("clamp_max", 0.1)
unary("div", 0.7, rounding_mode="floor")
for order in (1, 2, 0.5, 1.5, 3, math.inf, -math.inf):
    case(f"vector_norm {order}", functools.partial(torch.linalg.vector_norm, ord=order, dim=1), MATRIX)
case("norm", lambda x: (aten.norm.Scalar(x, 3), aten.norm.ScalarOpt_dim(x, 2, [1])), MATRIX)
case("part of a split", lambda x: x.split(1, 1)[1].sin(), MATRIX)
case("stepped slice", lambda x: x[:, 1::2].sin(), (2, 6))
case("safe softmax", lambda x: aten._safe_softmax(x, 1), MATRIX)
case("scalar division", lambda x: aten.div.Scalar_mode(x, 3, rounding_mode=None), MATRIX)

for name in (
    *("add", "sub", "mul", "div", "fmod", "remainder", "maximum", "minimum", "fmax", "atan2", "hypot"),
    *("fmin", "copysign", "logaddexp", "logaddexp2", "clamp_min", "clamp_max", "dist"),
):
    case(f"{name} of two", getattr(torch, name), MATRIX, (3,))
case("pow of two", lambda a, b: positive(a) ** b, MATRIX, (3,))
for fn in (torch.xlogy, torch.special.xlog1py):
    case(
        fn.__name__,
        lambda a, b, fn=fn: (fn(a, positive(b)), fn(2, positive(b)), fn(a, 2)),
        *(MATRIX, (3,)),
    )
case("prelu", F.prelu, MATRIX, (3,))
case("power of a number", lambda a: 2**a, MATRIX)
case("scalar overloads", lambda a: aten.div.Scalar(aten.mul.Scalar(a, 2), 3), MATRIX)
case("addcmul", functools.partial(torch.addcmul, value=0.3), MATRIX, (3,), (2, 1))
case("addcdiv", lambda a, b, c: a.addcdiv(b, positive(c), value=0.3), MATRIX, (3,), (2, 1))
case("clamp of three", torch.clamp, (2, 6), (6,), (2, 1))
case("where", lambda a, b: torch.where(a > 0, a * b, b), MATRIX, (3,))
case("cat", lambda a, b, c: torch.cat([a, b, c], 1), MATRIX, (2, 1), (2, 0))
case("roll", lambda a: a.roll(1, 1), MATRIX)


def overwrite(a, b):
    a = a.clone()
    a[0].copy_(b)
    a[:, 1].fill_(b[0])
    a[1, 2:].zero_()
    return a * a, b.clone().fill_(2) + aten.fill(b, 1) + aten.fill(a[0], b[1]) + aten.copy(b, a[1])


def untracked_write(a):
    a = a.clone()
    with torch.no_grad():
        a.add_(1)
    return a * a


case("overwrite", overwrite, MATRIX, (3,))
case("untracked write", untracked_write, MATRIX)
case("slice_scatter", lambda a, b: a.slice_scatter(b, 1, 0, 3, 2) ** 2, MATRIX, (2, 2))
case("select_scatter", lambda a, b: a.select_scatter(b, 1, -1) ** 2, MATRIX, (2,))
case("gather", lambda a: a.gather(1, PICKS) ** 2 + a.gather(1, PICKS[:, :1]), MATRIX)
case("index", lambda a: a[ROWS, ROWS] ** 2, CUBE)
case("embedding", lambda a: F.embedding(PICKS, a) ** 2, (3, 2))
case("index_add", lambda a, b: a.index_add(0, ROWS, b) ** 2, MATRIX, (3, 3))
case("index_copy", lambda a, b: a.index_copy(1, ROWS[:2], b) ** 2, MATRIX, (2, 2))
case("scatter", lambda a, b: a.scatter(1, DISTINCT, b) ** 2, MATRIX, (2, 2))
case("scatter_add", lambda a, b: a.scatter_add(1, PICKS, b) ** 2, MATRIX, (2, 2))

case("mm", lambda a, b: (a @ b.t(), a @ b.t().contiguous()), MATRIX, MATRIX)
case("addmm", functools.partial(torch.addmm, beta=0.5, alpha=2), (2,), MATRIX, (3, 2))
case("bmm", torch.bmm, CUBE, (2, 2, 3))
case("baddbmm", torch.baddbmm, (3,), CUBE, (2, 2, 3))
case("mv", torch.mv, MATRIX, (3,))
case("dot", torch.dot, (3,), (3,))
case("conv", lambda *xs: F.conv2d(*xs, stride=2, padding=1, groups=2), IMAGE, (2, 1, 3, 3), (2,))
case("transposed conv", lambda *xs: F.conv_transpose1d(*xs, 2, 1, 1), (1, 2, 3), (2, 1, 3), (1,))
attention = functools.partial(F.scaled_dot_product_attention, is_causal=True)
case("attention", attention, *[(1, 2, 3, 2)] * 3, twice=False)

case("layer_norm", lambda a, w, b: F.layer_norm(a, (3, 2), w, b), CUBE, (3, 2), (3, 2))
case("group_norm", lambda a, w, b: F.group_norm(a, 2, w, b), (2, 4, 3), (4,), (4,))


def batch_norm(training, tracks, a, weight, bias):
    statistics = [a.new_full((3,), value) if tracks else None for value in (0.2, 0.7)]
    return F.batch_norm(a, *statistics, weight, bias, training)


for mode in ((True, True), (True, False), (False, True)):
    case(f"batch_norm {mode}", functools.partial(batch_norm, *mode), CUBE, (3,), (3,))

CLASS_WEIGHTS = torch.tensor([0.5, 1.0, 2.0], dtype=torch.float64)
case("cross_entropy", lambda a: F.cross_entropy(a, LABELS, CLASS_WEIGHTS), MATRIX)
case("nll_loss2d", lambda a: F.nll_loss(a.sin(), PICKS, reduction="none"), CUBE)
for fn in (F.mse_loss, F.smooth_l1_loss, F.huber_loss):
    case(fn.__name__, fn, MATRIX, MATRIX)
case("bce", lambda a, b: F.binary_cross_entropy(unit(a), unit(b), CLASS_WEIGHTS), MATRIX, MATRIX)
for weights in (None, CLASS_WEIGHTS):
    loss = functools.partial(F.binary_cross_entropy_with_logits, pos_weight=weights)
    case(f"bce with logits {weights}", loss, MATRIX, MATRIX)

for rank, shape in ((2, IMAGE), (3, VOLUME)):
    for kind in ("max", "avg"):
        pool, adaptive = getattr(F, f"{kind}_pool{rank}d"), getattr(F, f"adaptive_{kind}_pool{rank}d")
        case(f"{kind}_pool{rank}d", lambda x, pool=pool: pool(x, 2, 1, 1) ** 2, shape)
        case(
            f"adaptive_{kind}_pool{rank}d", lambda x, pool=adaptive: pool(x, 2) ** 2 + pool(x, 3).sum(), shape
        )
for shape, modes in (
    ((1, 2, 3), ["linear"]),
    (IMAGE, ["bilinear", "bicubic"]),
    ((1, 1, 2, 2, 2), ["trilinear"]),
):
    for mode in ("nearest", "nearest-exact", *modes):
        case(
            f"{mode} {shape}", lambda x, mode=mode: F.interpolate(x, scale_factor=1.5, mode=mode) ** 2, shape
        )


def inner_gradient(x):
    y = F.relu(x) * F.hardtanh(x) * F.leaky_relu(x) + F.gelu(x).tanh().softmax(1).square()
    return torch.autograd.grad(y.sum(), x, create_graph=True)


case("inner gradient", inner_gradient, MATRIX)
case("dropout", lambda x: F.dropout(x, 0.5) * x + x.clone().bernoulli_(0.5), MATRIX)
for _name, _options in {"threshold": (0,), "hardtanh": (-1, 1), "leaky_relu": (0.1, False)}.items():
    _backward = getattr(torch.ops.aten, f"{_name}_backward")  # torch.func's gradients call these
    case(f"{_name}_backward", lambda g, x, op=_backward, more=_options: op(g, x, *more) * x, MATRIX, MATRIX)
case("native_dropout", lambda x: torch.native_dropout(x, 0.5, True)[0] * x, MATRIX)

# Rules that finite differences in float64 on a CPU cannot reach. tests/cuda covers them.
UNREACHABLE = {
    "prims.from_host": "CUDA only",
    "prims.transfer": "CUDA only",
    "aten._fused_rms_norm": "CUDA only",
    "aten.cudnn_batch_norm": "CUDA only",
    "aten._scaled_dot_product_flash_attention": "CUDA only",
    "aten._scaled_dot_product_efficient_attention": "CUDA only",
    "aten._scaled_dot_product_cudnn_attention": "CUDA only",
}


@contextlib.contextmanager
def rules_used():
    used = set()

    def spy(sym, rule, *args, **kwargs):
        used.add(sym)
        return rule(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for sym in REGISTRY:
            if sym.vjp is not None:
                patch.setattr(sym, "vjp", functools.partial(spy, sym, sym.vjp))
        yield used


@functools.cache
def check(name):
    """Checks one case, and returns the symbols whose rules that took."""
    fn, shapes, twice, step = CASES[name]
    generator = torch.Generator().manual_seed(0)
    draws = [torch.rand(shape, dtype=torch.float64, generator=generator) for shape in shapes]
    operands = [(4 * draw - 2).requires_grad_() for draw in draws]
    jitted = tracecomp.jit(lambda *args: fn(*args), executors=["torch"], fallback="error")

    def seeded(*args):
        torch.manual_seed(0)
        return jitted(*args)

    with rules_used() as used:
        assert torch.autograd.gradcheck(seeded, operands, eps=step, fast_mode=True)
        if twice:
            assert torch.autograd.gradgradcheck(seeded, operands, eps=step, fast_mode=True)
    return used


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(name):
    check(name)


def test_every_rule_is_checked():
    used = set().union(*map(check, CASES))
    unused = {repr(sym) for sym in REGISTRY if sym.vjp is not None and sym not in used}
    assert unused == set(UNREACHABLE)
