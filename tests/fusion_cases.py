"""Programs that any fusing executor must run as eager mode does, forward and backward.

    @pytest.mark.parametrize("case", CASES, ids=str)
    def test_case(case):
        check(case, executors=["cpu"])

Sizes are odd on purpose, so that every loop has a tail.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import tracecomp
from tracecomp.ir import layout

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
SPECIAL = (0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e-30, 30.0, -110.0, 3e38, -3e38, math.inf, -math.inf, math.nan)
# Relative to the largest element of the expected tensor.
TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-11, torch.bfloat16: 4e-2, torch.float16: 5e-3}


@dataclass
class Case:
    name: str
    fn: Callable
    inputs: Callable  # gives new random arguments on each call
    backward: bool = True
    elementwise: bool = False  # whether each element's error is judged by that element's own size

    def __str__(self):
        return self.name


CASES: list[Case] = []


def case(inputs, dtypes=(torch.float32,), **options):
    """Registers a program once for each dtype. `inputs` takes a function like `torch.randn` of that dtype."""

    def register(fn):
        for dtype in dtypes:

            def make(dtype=dtype):
                return inputs(lambda *shape: _random(shape, dtype))

            name = f"{fn.__name__}-{str(dtype).removeprefix('torch.')}"
            CASES.append(Case(name, fn, make, **options))
        return fn

    return register


def _random(shape, dtype):
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=torch.float64).to(dtype)
    if dtype is torch.bool:
        return torch.rand(shape) < 0.5
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def _results(fn, case, seed, device):
    torch.manual_seed(seed)
    args = [arg.to(device) for arg in case.inputs()]
    leaves = [arg.requires_grad_() for arg in args if case.backward and arg.is_floating_point()]
    outputs = fn(*args)
    outputs = [] if outputs is None else [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    ends = [output for output in outputs if output.requires_grad]
    if not ends:
        return outputs, args
    cotangents = [_random(end.shape, end.dtype).to(device) for end in ends]
    return outputs, [*args, *torch.autograd.grad(ends, leaves, cotangents, allow_unused=True)]


def assert_matches(got, want, elementwise=False):
    if want is None or not want.is_floating_point():
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        return
    tolerance = TOLERANCES[want.dtype]
    finite = want.detach()[want.isfinite()]
    scale = 1e-2 if elementwise or not finite.numel() else finite.abs().max().item()
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def check(case, executors, device="cpu"):
    """Compares two calls with eager mode, the second from the cache, and returns the jitted function."""
    jitted = tracecomp.jit(case.fn, executors=executors, fallback="error")
    for seed in (0, 1):
        (outputs, others), (expected, expected_others) = (
            _results(fn, case, seed, device) for fn in (jitted, case.fn)
        )
        for got, want in zip([*outputs, *others], [*expected, *expected_others], strict=True):
            assert_matches(got, want, case.elementwise)
        for got, want in zip(outputs, expected):
            assert layout.same_layout(want.shape, got.stride(), want.stride())
    assert fusions(tracecomp.last_traces(jitted)[-1]), "nothing was fused"
    return jitted


def fusions(trace):
    return [bsym for bsym in trace.bound_symbols if bsym.sym.is_fusion]


# Pointwise work and broadcasts


@case(lambda new: (new(37, 83), new(83)), FLOATS)
def bias_gelu(x, bias):
    return F.gelu(x + bias, approximate="tanh")


@case(lambda new: [new(1031).abs() + 0.5 for _ in range(3)])
def option_price(spot, strike, years):
    spread = 0.3 * years.sqrt()
    d = ((spot / strike).log() + 0.065 * years) / spread
    return spot * torch.erf(d) - strike * torch.exp(-0.02 * years) * torch.erf(d - spread)


@case(lambda new: (new(5, 1, 19), new(7, 1), new()))
def broadcasts(a, b, scalar):
    return a * b.exp() + scalar, scalar.sin()


@case(lambda new: (new(45, 35), new(35, 45), new(90, 71)[::2, 1::2]), (torch.float32, torch.bfloat16))
def transposed_and_strided(a, b, c):
    return a + b.t() * c, b.t().contiguous()


@case(lambda new: (new(0, 5), new(5)))
def empty_operand(a, b):
    return (a + b).sum(0) + b.cos(), a * 2


def _special_pairs(new):
    values = torch.tensor(SPECIAL, dtype=new(1).dtype)
    return values[:, None].repeat(1, len(SPECIAL)), values.repeat(len(SPECIAL), 1)


@case(_special_pairs, FLOATS[:3], backward=False, elementwise=True)
def special_values(a, b):
    unary = a.exp(), a.log(), a.tanh(), a.sigmoid(), a.erf(), a.rsqrt(), a.floor(), a.relu(), 1 / -a
    binary = a / b, torch.maximum(a, b), torch.minimum(a, b), a < b, a != b, torch.where(a > 0, b, -math.inf)
    return *unary, *binary, a.amax(0), a.amin(1), a.clamp(-1, 1).sum(1)


@case(lambda new: (new(9, 21), new(9, 21)), INTEGERS)
def integers(a, b):
    odd = b | 1
    arithmetic = a * b - 3, a.abs(), torch.maximum(a, b), (a >> 1) // odd, (a >> 1) % odd, a ^ ~b
    return *arithmetic, a <= b, a.sum(1), a.amax(0), a.amin(1), a.double() / 3, a.to(torch.int8)


@case(lambda new: (new(11, 23), new(23)), (torch.bool,))
def masks(a, b):
    both = a & b
    return both | ~a, both.any(1), (a | b).all(0), both.sum(), torch.where(both, 1.5, -2.0)


@case(lambda new: (new(7, 29),))
def conversions(x):
    return (x.bfloat16() * 3).float() + x.half(), (x * 9).int(), x.double().sum(1), x.relu().bool()


# Reductions


@case(lambda new: (new(3, 13, 77), new(3, 13, 77), new(77), new(77)), FLOATS)
def residual_layer_norm(x, skip, weight, bias):
    return F.layer_norm(x + skip, (77,), weight, bias)


@case(lambda new: (new(19, 130), new(130)), (torch.float32, torch.bfloat16))
def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@case(lambda new: (new(2, 3, 35, 35), torch.ones(35, 35, dtype=torch.bool).triu(1)), FLOATS[::2])
def masked_softmax(scores, mask):
    return (scores * 0.125).masked_fill(mask, -math.inf).softmax(-1)


@case(lambda new: (new(3, 9, 21),))
def softmax_over_the_middle(x):
    return x.softmax(1)


@case(lambda new: (new(7, 5003), torch.tensor([3, -100, 5002, 0, 17, 4096, 99])), FLOATS[::2])
def cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels)


@case(lambda new: (new(3, 18, 5, 7), new(18), new(18)), (torch.float32, torch.bfloat16))
def group_norm_silu(x, weight, bias):
    return F.silu(F.group_norm(x, 3, weight, bias))


@case(lambda new: (new(5, 19, 3, 7), new(19), new(19)))
def batch_norm_relu(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True).relu()


@case(lambda new: (new(5, 19, 3, 7).contiguous(memory_format=torch.channels_last), new(19), new(19)))
def batch_norm_channels_last(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True).relu()


@case(lambda new: (new(7, 9, 33),))
def reductions_over_every_axis(x):
    y = x.tanh()
    return y.sum(0), y.amax(1), y.mean(2), y.sum((0, 2)), y.amin(), (1 + y / 8).prod(1)


@case(lambda new: (new(257, 301),))
def full_reduction_and_its_reader(x):
    return x / x.square().mean().sqrt()


@case(lambda new: (new(2, 45, 3),))
def pair_potential(points):
    gaps = points[:, :, None] - points[:, None]
    return (gaps.square().sum(-1) + 0.1).rsqrt().sum(-1)


@case(lambda new: (new(6, 35), new(35, 35), new(35), new(35)))
def norm_between_products(x, matrix, weight, bias):
    hidden = F.layer_norm(F.linear(x, matrix, bias).view(2, 3, 35), (35,), weight)
    return F.linear(F.gelu(hidden), matrix).square().mean()


# Views, concatenation and gathers


@case(lambda new: (new(13, 74),), (torch.float32, torch.bfloat16))
def swiglu(x):
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


@case(lambda new: (new(9, 76), new(9, 19)))
def lstm_cell(gates, cell):
    keep, forget, update, emit = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + keep.sigmoid() * update.tanh()
    return emit.sigmoid() * cell.tanh(), cell


@case(lambda new: (new(2, 7, 3, 22), new(7, 22), new(7, 22)), (torch.float32, torch.float16))
def rotary_embedding(q, cos, sin):
    q = q.transpose(1, 2)
    return q * cos + torch.cat((-q[..., 11:], q[..., :11]), dim=-1) * sin


@case(lambda new: (new(5, 26),))
def interleaved_rotation(x):
    return torch.stack((-x[:, 1::2], x[:, ::2]), dim=-1).flatten(-2) * x


@case(lambda new: (new(5, 7), new(5, 18), new(3, 25)))
def uneven_concatenation(a, b, c):
    return torch.cat([torch.cat([a.sin(), b], 1), c * 2]).softmax(1)


@case(lambda new: (new(17, 23),))
def stencil(x):
    for _ in range(3):
        x = F.pad((x[1:] - x[:-1]).tanh()[:, 1:], (1, 0, 0, 1)) + x
    return x


@case(lambda new: (new(6, 20), new(15, 8)))
def clashing_reshapes(a, b):
    return ((a - a.mean(1, keepdim=True)).reshape(15, 8) * b).t().reshape(10, 12).softmax(1)


@case(lambda new: (new(21, 21),))
def value_and_its_transpose(x):
    y = x.exp()
    return y + y.t()


@case(lambda new: (new(9, 31), torch.randint(31, (9, 40)), torch.randint(9, (13,))))
def gathers(x, columns, rows):
    return x.sin().gather(1, columns) * 2, F.embedding(rows, x).sum(1)


@case(
    lambda new: (new(6), torch.tensor([0, 20, 21, -1, 2**32 + 3, -(2**40)])), (torch.float32, torch.bfloat16)
)
def comparisons_with_positions(x, labels):
    positions = torch.arange(21, device=x.device)
    hot = torch.where(positions == labels[:, None], x[:, None], 0)
    return hot.sum(1), hot, positions < labels[:, None], positions[:, None] >= positions


@case(lambda new: (new(5, 23),))
def stepped_slices(x):
    return x[:, 2::3].sin(), x[1::3, 5:17:4] * 2, x[4::7, 1:22:2].exp()


# Writes to arguments


@case(lambda new: [new(7, 39).abs() for _ in range(4)], (torch.float32, torch.bfloat16), backward=False)
def adam_update(weight, grad, mean, square):
    mean.lerp_(grad, 0.1)
    square.mul_(0.999).addcmul_(grad, grad, value=0.001)
    weight.mul_(0.9999).addcdiv_(mean, square.sqrt() + 1e-8, value=-1e-3)


@case(lambda new: (new(19, 19), new(19, 19), new(50)), backward=False)
def writes_that_overlap_their_reads(a, b, c):
    old = a.clone()
    a.copy_(b.t() + a.t())
    b.copy_(old - old.mean(1, keepdim=True))
    c[1:] = c[:-1] * 2
    return old.sum(0)


CHANGING = {
    "norm": lambda x, w: F.gelu(F.layer_norm(x, (32,), w, w)) + x.shape[1],
    "softmax along a changing size": lambda x, w: x.transpose(1, 2).softmax(-1) * w.exp().mean(),
    "concatenation and mean": lambda x, w: torch.cat([x, x[:, :-1].exp()], 1).mean() * w,
    "two split reductions in turn": lambda x, w: x.flatten(0, 1).var(0) * w,
    "loss": lambda x, w: F.cross_entropy((x + w).flatten(0, 1), torch.arange(x.shape[0] * x.shape[1]) % 32),
}


def check_changing_sizes(fn, executor, device, monkeypatch, longest=300):
    """Once sizes are symbolic, the executor is given no more regions."""
    started, start = [], executor.start
    monkeypatch.setattr(executor, "start", lambda region: started.append(region) or start(region))
    jitted, counts = tracecomp.jit(fn, executors=[executor], fallback="error"), []
    for shape in ((3, 5), (4, 7), (2, 3), (5, 16), (2, longest)):
        args = [torch.randn(size, device=device, requires_grad=True) for size in ((*shape, 32), 32)]
        with device:
            results = [each(*args) for each in (jitted, fn)]
        got, want = ((y, *torch.autograd.grad(y.sin().sum(), args)) for y in results)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)
        counts.append(len(started))
    assert counts[0] < counts[1] == counts[-1]
