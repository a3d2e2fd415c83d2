"""Activation functions and gates, their gradients, and the backward operators that torch's formulas call."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tracecomp.ir import Proxy
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import Rule, aten, completed, composite, decline_if, gradient, symbol_for
from tracecomp.ops.dtypes import Number, as_number
from tracecomp.ops.lang import scaled, where
from tracecomp.ops.pointwise import elementwise, slope

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _backward(name: str) -> Callable[[Rule], Rule]:
    """One formula serves as the gradient rule of an operator and as the composite of its backward."""
    forward, backward = getattr(aten, name).default, getattr(aten, f"{name}_backward").default
    return lambda formula: elementwise(backward, arity=2)(slope(forward)(formula))


elementwise(aten.tanh_backward.default, arity=2)(lambda g, out: g * (1 - out * out))
elementwise(aten.sigmoid_backward.default, arity=2)(lambda g, out: g * (1 - out) * out)

elementwise(aten.relu.default)(lambda a: where(a < 0, 0, a))
slope(aten.relu.default, of_output=True)(lambda g, out: where(out <= 0, 0, g))


@composite(aten.threshold.default)
def _threshold(a: Proxy, threshold: Number, value: Number) -> Proxy:
    return where(a <= as_number(threshold, a.dtype), as_number(value, a.dtype), a)


@elementwise(aten.threshold_backward.default, arity=2)
def _threshold_backward(g: Proxy, a: Proxy, threshold: Number) -> Proxy:
    return where(a <= as_number(threshold, a.dtype), 0, g)


@elementwise(aten.gelu.default)
def _gelu(a: Proxy, *, approximate: str = "none") -> Proxy:
    if approximate == "tanh":
        return 0.5 * a * (1 + prims.tanh(a * (_GELU_SCALE + _GELU_SCALE * _GELU_CUBIC * (a * a))))
    return 0.5 * a * (1 + prims.erf(a * math.sqrt(0.5)))


@_backward("gelu")
def _gelu_slope(g: Proxy, a: Proxy, *, approximate: str = "none") -> Proxy:
    square = a * a
    if approximate == "tanh":
        tanh = prims.tanh(a * (_GELU_SCALE + _GELU_SCALE * _GELU_CUBIC * square))
        inner_slope = _GELU_SCALE + 3 * _GELU_SCALE * _GELU_CUBIC * square
        return g * (0.5 * (1 + tanh + a * (1 - tanh * tanh) * inner_slope))
    density = prims.exp(square * -0.5) * (1 / math.sqrt(2 * math.pi))
    return g * (0.5 * (1 + prims.erf(a * math.sqrt(0.5))) + a * density)


elementwise(aten.silu.default)(lambda a: a * prims.sigmoid(a))


@_backward("silu")
def _silu_slope(g: Proxy, a: Proxy) -> Proxy:
    gate = prims.sigmoid(a)
    return g * gate * (1 + a * (1 - gate))


elementwise(aten.mish.default)(lambda a: a * prims.tanh(prims.log1p(prims.exp(a))))


@_backward("mish")
def _mish_slope(g: Proxy, a: Proxy) -> Proxy:
    gate = prims.tanh(prims.log1p(prims.exp(a)))
    return g * (gate + a * prims.sigmoid(a) * (1 - gate * gate))


@elementwise(aten.softplus.default)
def _softplus(a: Proxy, beta: Number = 1, threshold: Number = 20) -> Proxy:
    steep = scaled(a, beta)
    smooth = prims.log1p(prims.exp(steep))
    return where(steep > threshold, a, smooth if beta == 1 else smooth / beta)


@_backward("softplus")
def _softplus_slope(g: Proxy, a: Proxy, beta: Number = 1, threshold: Number = 20) -> Proxy:
    steep = scaled(a, beta)
    return where(steep > threshold, g, g * prims.sigmoid(steep))


@elementwise(aten.elu.default)
def _elu(a: Proxy, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Proxy:
    return where(a < 0, scaled(prims.expm1(scaled(a, input_scale)), alpha * scale), scaled(a, scale))


@slope(aten.elu.default)
def _elu_slope(g: Proxy, a: Proxy, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Proxy:
    curve = prims.exp(scaled(a, input_scale))
    return where(a <= 0, scaled(g, input_scale * alpha * scale) * curve, scaled(g, scale))


@composite(aten.elu_backward.default)
def _elu_backward(
    g: Proxy, alpha: Number, scale: Number, input_scale: Number, is_result: bool, a: Proxy
) -> Proxy:
    decline_if(is_result)
    return lang.convert(_elu_slope(lang.widen(g), lang.widen(a), alpha, scale, input_scale), g.dtype)


elementwise(aten.celu.default)(lambda a, alpha=1.0: _elu(a, alpha, 1, 1 / alpha))
slope(aten.celu.default)(lambda g, a, alpha=1.0: _elu_slope(g, a, alpha, 1, 1 / alpha))

# Functions of a few pieces, each followed by its slope

elementwise(aten.leaky_relu.default)(lambda a, leak=0.01: where(a > 0, a, a * leak))
_backward("leaky_relu")(lambda g, a, leak=0.01, is_result=False: where(a > 0, g, g * leak))

elementwise(aten.hardsigmoid.default)(lambda a: lang.clamp(a + 3, 0, 6) / 6)
_backward("hardsigmoid")(lambda g, a: where(abs(a) < 3, g * (1 / 6), 0))

elementwise(aten.hardswish.default)(lambda a: a * lang.clamp(a + 3, 0, 6) / 6)
_backward("hardswish")(lambda g, a: where(a <= -3, 0, where(a < 3, g * (a * (1 / 3) + 0.5), g)))


elementwise(aten.hardtanh.default)(
    lambda a, low=-1, high=1: lang.clamp(a, as_number(low, a.dtype), as_number(high, a.dtype))
)
_backward("hardtanh")(lambda g, a, low=-1, high=1: where((a <= low) | (a >= high), 0, g))

elementwise(aten.softshrink.default, arity=2)(
    lambda a, width=0.5: where(a > width, a - width, where(a < -width, a + width, a * 0))
)
slope(aten.softshrink.default)(lambda g, a, width=0.5: where(abs(a) <= width, 0, g))

elementwise(aten.hardshrink.default, arity=2)(lambda a, width=0.5: where(abs(a) <= width, 0, a))
elementwise(aten._prelu_kernel.default, arity=2)(lambda a, weight: where(a > 0, a, a * weight))


@gradient(aten._prelu_kernel.default)
def _prelu_gradient(g: Proxy, out: Proxy, a: Proxy, weight: Proxy) -> Any:
    """Selects after it multiplies, or an infinite `a` would make the weight's gradient NaN."""
    return tuple(map(lang.gradient_for, (a, weight), (where(a > 0, g, g * weight), where(a > 0, 0, g * a))))


def _masking_gradient(backward: Any, gg: Proxy, out: Proxy, g: Proxy, a: Proxy, *options: Any) -> Any:
    """These scale `g` by a step function of `a`, which gets zeros, as in eager mode, and not None."""
    return lang.gradient_for(g, symbol_for(backward)(gg, a, *options)), lang.full_like(a, 0)


for _masking in (aten.threshold_backward, aten.hardtanh_backward, aten.leaky_relu_backward):
    gradient(_masking.default)(functools.partial(_masking_gradient, _masking.default))


def log_sigmoid(a: Proxy) -> Proxy:
    return lang.minimum(a, 0) - prims.log1p(prims.exp(-abs(a)))


@composite(aten.log_sigmoid_forward.default)
def _log_sigmoid_forward(a: Proxy) -> tuple[Proxy, Proxy]:
    wide = lang.widen(a)
    # Only the CPU kernel fills the buffer that torch's backward reads.
    buffer = prims.exp(-abs(wide)) if a.device.type == "cpu" else lang.full_like(a, 0, (0,))
    return lang.convert(log_sigmoid(wide), a.dtype), lang.convert(buffer, a.dtype)


@gradient(aten.log_sigmoid_forward.default, auxiliary_outputs=1)
def _log_sigmoid_gradient(g: Proxy, outs: Any, a: Proxy, *_: Any) -> Proxy:
    return lang.convert(lang.widen(g) * prims.sigmoid(-lang.widen(a)), a.dtype)


composite(aten.log_sigmoid_backward.default)(lambda g, a, buffer: _log_sigmoid_gradient(g, None, a))


def _halves(a: Proxy, dim: int) -> list[Proxy]:
    return [lang.widen(half) for half in lang.pieces(a, dim % a.ndim, [a.shape[dim] // 2] * 2)]


@composite(aten.glu.default)
def _glu(a: Proxy, dim: int = -1) -> Proxy:
    value, gate = _halves(a, dim)
    return lang.convert(value * prims.sigmoid(gate), a.dtype)


@gradient(aten.glu.default)
def _glu_gradient(g: Proxy, out: Proxy, a: Proxy, dim: int = -1) -> Proxy:
    value, gate = _halves(a, dim)
    gate = prims.sigmoid(gate)
    gated = lang.widen(g) * gate
    return lang.cat([lang.convert(x, a.dtype) for x in (gated, gated * (1 - gate) * value)], dim % a.ndim)


# The gates of LSTM and GRU cells are one operator each on CUDA. The CPU spells them out itself.


def _gates(count: int, from_input: Proxy, from_hidden: Proxy, biases: Sequence[Any]) -> list[Sequence[Proxy]]:
    """Each gate's share of the two products, with their biases added."""
    pairs = zip((from_input, from_hidden), completed(biases, None, None))
    totals = [lang.widen(x) if bias is None else lang.widen(x) + lang.widen(bias) for x, bias in pairs]
    return [lang.pieces(total, 1, [total.shape[1] // count] * count) for total in totals]


def _rounded(like: Proxy, *values: Proxy) -> tuple[Proxy, ...]:
    return tuple(lang.convert(value, like.dtype) for value in values)


@composite(aten._thnn_fused_lstm_cell.default)
def _lstm_cell(from_input: Proxy, from_hidden: Proxy, cell: Proxy, *biases: Any) -> tuple[Proxy, ...]:
    """The last result is what torch's own backward would read."""
    sums = [a + b for a, b in zip(*_gates(4, from_input, from_hidden, biases))]
    enter, forget, leave = (prims.sigmoid(sums[place]) for place in (0, 1, 3))
    new = prims.tanh(sums[2])
    state = forget * lang.widen(cell) + enter * new
    return _rounded(cell, leave * prims.tanh(state), state, lang.cat([enter, forget, new, leave], 1))


@composite(aten._thnn_fused_gru_cell.default)
def _gru_cell(from_input: Proxy, from_hidden: Proxy, hidden: Proxy, *biases: Any) -> tuple[Proxy, ...]:
    given, kept = _gates(3, from_input, from_hidden, biases)
    reset, keep = (prims.sigmoid(given[place] + kept[place]) for place in (0, 1))
    new, old = prims.tanh(given[2] + reset * kept[2]), lang.widen(hidden)
    return _rounded(hidden, new + keep * (old - new), lang.cat([reset, keep, new, old, kept[2]], 1))
