"""Torch's fused optimizer steps, and the gradient scaler's operators.

Each composite returns new values for all the arguments that its schema says are written to.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tracecomp.ir import Proxy, layout
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import aten, composite
from tracecomp.ops.dtypes import HALVES, Operand, computed_in
from tracecomp.ops.lang import where

Tensors = Sequence[Proxy]


def _single(value: Any, dtype: torch.dtype) -> Any:
    """A tensor of one element as a 0-dim tensor of `dtype`. A number stays as it is."""
    return lang.convert(lang.reshape(value, ()), dtype) if isinstance(value, Proxy) else value


def _step_each(
    update: Callable[..., Tensors],
    lists: Sequence[Tensors],
    *,
    maximize: bool,
    grad_scale: Proxy | None = None,
    found_inf: Proxy | None = None,
) -> Any:
    """`lists` are the parameters, their gradients and each kind of state. A kind that is not in use is empty.

    `update(place, parameter, gradient, *state)` gets them widened, and returns the parameter and the state.
    """
    used = [tensors for tensors in lists if tensors]
    skipped = None if found_inf is None else _single(found_inf, torch.float32) == 1
    rows = []
    for place, old in enumerate(zip(*used)):
        shape, strides, dtype = old[0].shape, old[0].strides, computed_in(old[0].dtype)
        alike = all(x.shape == shape and layout.same_layout(shape, x.strides, strides) for x in old)
        if not alike or not layout.is_dense(shape, strides):
            return NotImplemented  # Torch's kernels pair elements by their place in memory.
        parameter, gradient, *state = (lang.convert(x, dtype) for x in old)
        if grad_scale is not None:
            gradient = gradient / _single(grad_scale, dtype)
        parameter, *state = update(place, parameter, -gradient if maximize else gradient, *state)
        new = [lang.convert(x, like.dtype) for x, like in zip((parameter, gradient, *state), old)]
        rows.append(new if skipped is None else [where(skipped, *pair) for pair in zip(old, new)])
    columns = iter(zip(*rows))
    return tuple(next(columns) if tensors else () for tensors in lists)


def _for_schedule(parameter: Proxy) -> torch.dtype:
    """The dtype in which torch's kernel works out a step size."""
    return torch.float64 if parameter.device.type == "cpu" else parameter.dtype


def _adam(
    *lists: Tensors,
    decoupled: bool,
    lr: Operand,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    **options: Any,
) -> Any:
    *written, steps = lists

    def update(place: int, x: Proxy, g: Proxy, mean: Proxy, square: Proxy, *peak: Proxy) -> Tensors:
        step, rate = (_single(value, _for_schedule(x)) for value in (steps[place], lr))
        if weight_decay != 0 and decoupled:
            x = x * _single(1 - rate * weight_decay, x.dtype)
        elif weight_decay != 0:
            g = g + x * weight_decay
        mean, square = mean + (g - mean) * (1 - beta1), square * beta2 + g * (1 - beta2) * g
        peak = tuple(where(old < square, square, old) for old in peak)
        size = _single(rate / (1 - lang.pow(beta1, step)), x.dtype)
        correction = _single(prims.sqrt(1 - lang.pow(beta2, step)), x.dtype)
        spread = prims.sqrt(peak[0] if amsgrad else square) / correction + eps
        return x - size * mean / spread, mean, square, *peak

    return _step_each(update, written, **options) if amsgrad == bool(written[4]) else NotImplemented


for _packet, _decoupled in ((aten._fused_adam_, False), (aten._fused_adamw_, True)):
    composite(_packet.default, _packet.tensor_lr)(functools.partial(_adam, decoupled=_decoupled))


@composite(aten._fused_sgd_.default, aten._fused_sgd_.tensor_lr)
def _sgd(
    *lists: Tensors,
    weight_decay: float,
    momentum: float,
    lr: Operand,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
    **options: Any,
) -> Any:
    if any(x.dtype in HALVES and x.device.type == "cpu" for x in lists[0]):
        return NotImplemented  # Before torch 2.14 that kernel does not follow this formula.

    def update(_place: int, x: Proxy, g: Proxy, *velocity: Proxy) -> Tensors:
        g = g + x * weight_decay if weight_decay != 0 else g
        if velocity:
            velocity = (g if is_first_step else velocity[0] * momentum + lang.scaled(g, 1 - dampening),)
            g = g + velocity[0] * momentum if nesterov else velocity[0]
        return x - g * _single(lr, x.dtype), *velocity

    return _step_each(update, lists, **options)


def _adagrad(
    *lists: Tensors, lr: Operand, lr_decay: float, weight_decay: float, eps: float, **options: Any
) -> Any:
    *written, steps = lists

    def update(place: int, x: Proxy, g: Proxy, total: Proxy) -> Tensors:
        step, rate = (_single(value, _for_schedule(x)) for value in (steps[place], lr))
        g = g + x * weight_decay if weight_decay != 0 else g
        total = total + g * g
        return x - _single(rate / (1 + (step - 1) * lr_decay), x.dtype) * g / (prims.sqrt(total) + eps), total

    return _step_each(update, written, **options)


composite(aten._fused_adagrad_.tensor_lr)(_adagrad)


@composite(aten._fused_adagrad_.default)
def _adagrad_with_steps(*lists: Tensors, **options: Any) -> Any:
    """This overload's schema says that it writes to the step counts, which it does not."""
    values = _adagrad(*lists, **options)
    return values if values is NotImplemented else (*values, lists[-1])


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
    grown, shrunk = (
        lang.convert(lang.convert(scale, torch.float64) * x, scale.dtype) for x in (growth, backoff)
    )
    scale = where(failed, shrunk, where(is_due & (abs(grown) < math.inf), grown, scale))
    return scale, where(failed | is_due, 0, streak + 1)
