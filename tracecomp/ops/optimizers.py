"""What optimizers call: torch's fused steps, the gradient scaler's operators, and operators on lists.

A composite of the first two kinds returns new values for all that its schema says is written to.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from tracecomp import torch_internals
from tracecomp.ir import Proxy, layout
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import HostNumbers, Rule, aten, composite, decline_if, symbol_for
from tracecomp.ops.dtypes import HALVES, computed_in
from tracecomp.ops.lang import where

Tensors = Sequence[Proxy]


def _single(value: Any, dtype: torch.dtype) -> Any:
    """A tensor of one element as a 0-dim tensor of `dtype`. A number stays as it is."""
    return lang.convert(lang.reshape(value, ()), dtype) if isinstance(value, Proxy) else value


def _fused_step(*overloads: Any, kinds: int) -> Callable[[Rule], Rule]:
    """For an operator on lists: the parameters, their gradients, `kinds` of state, and maybe step counts.

    `update(options, step, parameter, gradient, *state)` gets one entry of each list that is in use, widened,
    and returns the parameter and its state. `options` are the operator's keywords.
    """

    def decomposition(update: Rule, writes_steps: bool, *lists: Tensors, **keywords: Any) -> Any:
        written, steps = lists[: 2 + kinds], [step for tensors in lists[2 + kinds :] for step in tensors]
        scale, found_inf, rows = keywords.get("grad_scale"), keywords.get("found_inf"), []
        for place, old in enumerate(zip(*filter(None, written))):
            shape, strides, dtype = old[0].shape, old[0].strides, computed_in(old[0].dtype)
            alike = all(x.shape == shape and layout.same_layout(shape, x.strides, strides) for x in old)
            # Torch's kernels pair elements by their place in memory.
            decline_if(not alike or not layout.is_dense(shape, strides))
            # Before torch 2.14 that kernel does not follow the formula.
            decline_if(update is _sgd and old[0].dtype in HALVES and old[0].device.type == "cpu")
            x, g, *state = (lang.convert(value, dtype) for value in old)
            g = g if scale is None else g / _single(scale, dtype)
            precise = torch.float64 if x.device.type == "cpu" else dtype  # for a step size, as in torch
            options = SimpleNamespace(**keywords | {"lr": _single(keywords["lr"], precise)})
            step = _single(steps[place], precise) if steps else None
            x, *state = update(options, step, x, -g if options.maximize else g, *state)
            new = [lang.convert(value, like.dtype) for value, like in zip((x, g, *state), old)]
            if found_inf is not None:
                new = [where(_single(found_inf, torch.float32) == 1, *pair) for pair in zip(old, new)]
            rows.append(new)
        columns = iter(zip(*rows))
        return *(next(columns) if tensors else () for tensors in written), steps if writes_steps else ()

    def decorate(update: Rule) -> Rule:
        for overload in overloads:
            writes_steps = 2 + kinds in torch_internals.written_arguments(overload)  # It only says so.
            composite(overload)(functools.partial(decomposition, update, writes_steps))
        return update

    return decorate


def _decayed(g: Proxy, x: Proxy, weight_decay: float) -> Proxy:
    return g + x * weight_decay if weight_decay != 0 else g


@_fused_step(aten._fused_adam_.default, aten._fused_adam_.tensor_lr, kinds=3)
def _adam(options: Any, step: Proxy, x: Proxy, g: Proxy, mean: Proxy, square: Proxy, *peak: Proxy) -> Tensors:
    g, beta1, beta2 = _decayed(g, x, options.weight_decay), options.beta1, options.beta2
    mean, square = mean + (g - mean) * (1 - beta1), square * beta2 + g * (1 - beta2) * g
    peak = (where(peak[0] < square, square, peak[0]),) if options.amsgrad else peak
    size = _single(options.lr / (1 - lang.pow(beta1, step)), x.dtype)
    correction = _single(prims.sqrt(1 - lang.pow(beta2, step)), x.dtype)
    spread = prims.sqrt(peak[0] if options.amsgrad else square) / correction + options.eps
    return x - size * mean / spread, mean, square, *peak


@_fused_step(aten._fused_adamw_.default, aten._fused_adamw_.tensor_lr, kinds=3)
def _adamw(options: Any, step: Proxy, x: Proxy, *rest: Proxy) -> Tensors:
    x = lang.scaled(x, _single(1 - options.lr * options.weight_decay, x.dtype))
    options.weight_decay = 0
    return _adam(options, step, x, *rest)


@_fused_step(aten._fused_sgd_.default, aten._fused_sgd_.tensor_lr, kinds=1)
def _sgd(options: Any, _step: None, x: Proxy, g: Proxy, *velocity: Proxy) -> Tensors:
    g, momentum = _decayed(g, x, options.weight_decay), options.momentum
    if velocity:
        new = g if options.is_first_step else velocity[0] * momentum + lang.scaled(g, 1 - options.dampening)
        g, velocity = g + new * momentum if options.nesterov else new, (new,)
    return x - g * _single(options.lr, x.dtype), *velocity


@_fused_step(aten._fused_adagrad_.default, aten._fused_adagrad_.tensor_lr, kinds=1)
def _adagrad(options: Any, step: Proxy, x: Proxy, g: Proxy, total: Proxy) -> Tensors:
    g, size = _decayed(g, x, options.weight_decay), options.lr / (1 + (step - 1) * options.lr_decay)
    total = total + g * g
    return x - _single(size, x.dtype) * g / (prims.sqrt(total) + options.eps), total


@composite(aten._amp_foreach_non_finite_check_and_unscale_.default)
def _check_and_unscale(gradients: Tensors, found_inf: Proxy, inverse_scale: Proxy) -> Any:
    flags, unscaled = [], []
    for gradient in gradients:
        wide = lang.widen(gradient)
        unscaled.append(lang.convert(wide * _single(inverse_scale, wide.dtype), gradient.dtype))
        if gradient.numel():
            flags.append(lang.reshape(lang.reduce(prims.amin, abs(wide) < math.inf, range(wide.ndim)), ()))
    return unscaled, where(functools.reduce(operator.and_, flags), found_inf, 1) if flags else found_inf


@composite(aten._amp_update_scale_.default)
def _update_scale(
    scale: Proxy, streak: Proxy, found_inf: Proxy, growth: float, backoff: float, interval: int
) -> tuple[Proxy, Proxy]:
    failed, is_due = _single(found_inf, torch.float32) != 0, lang.reshape(streak, ()) + 1 == interval
    precise = lang.convert(scale, torch.float64)
    grown, shrunk = (lang.convert(precise * factor, scale.dtype) for factor in (growth, backoff))
    scale = where(failed, shrunk, where(is_due & (abs(grown) < math.inf), grown, scale))
    return scale, where(failed | is_due, 0, streak + 1)


# An operator on lists is its plain operator on every tensor.


def _foreach(name: str, variants: str, plain: Any, keyword: str = "", place: int = 0) -> None:
    """`plain` takes the argument at `place` under the name `keyword`."""
    overloads = [getattr(getattr(aten, f"_foreach_{name}"), variant) for variant in variants.split()]

    @composite(*overloads, host_numbers=HostNumbers.AS_GIVEN)
    def decomposition(*args: Any, **kwargs: Any) -> Any:
        count = next(len(arg) for arg in args if isinstance(arg, (list, tuple)))
        results = []
        for row in zip(*[arg if isinstance(arg, (list, tuple)) else [arg] * count for arg in args]):
            given = (row[:place], {keyword: row[place]}) if keyword and len(row) > place else (row, kwargs)
            results.append(symbol_for(plain).expand(*given))
        return tuple(results)


for _name in (
    *("abs", "neg", "sign", "ceil", "floor", "round", "trunc", "frac", "reciprocal", "sqrt", "rsqrt", "max"),
    *("exp", "expm1", "log", "log10", "log1p", "log2", "erf", "erfc", "sigmoid", "zero_", "copy_"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
):
    _foreach(_name, "default", getattr(aten, _name).default)
for _name in ("add", "mul", "div"):
    _foreach(_name, "Scalar List ScalarList Tensor", getattr(aten, _name).Tensor)
_foreach("sub", "Scalar List ScalarList", aten.sub.Tensor)
for _name in ("maximum", "minimum", "clamp_min", "clamp_max"):
    _foreach(_name, "Scalar List ScalarList", getattr(aten, _name).default)
for _name in ("addcmul", "addcdiv"):
    _foreach(_name, "Scalar ScalarList", getattr(aten, _name).default, "value", 3)
_foreach("lerp", "Scalar ScalarList", aten.lerp.Scalar)
_foreach("lerp", "List", aten.lerp.Tensor)
_foreach("pow", "Scalar ScalarList", aten.pow.Tensor_Scalar)
_foreach("pow", "List", aten.pow.Tensor_Tensor)
_foreach("pow", "ScalarAndTensor", aten.pow.Scalar)
_foreach("norm", "Scalar", aten.linalg_vector_norm.default, "dtype", 2)
