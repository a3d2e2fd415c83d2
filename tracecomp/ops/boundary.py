"""Symbols that only the tracer emits. They tie a trace to the caller's tensors and to torch's autograd."""

from typing import Any

import torch
from torch import Tensor

from tracecomp.ir import Effect, Proxy, Shape, Symbol, layout
from tracecomp.ir.proxy import map_leaves
from tracecomp.ops import prims
from tracecomp.ops.dtypes import STORED

_GUARD = Effect.RAISES | Effect.GUARDS


def _same_layout(a: Proxy, *_: object) -> Proxy:
    return a.like(strides=a.strides)


def _alias(name: str, fn: object, effects: Effect = Effect.NONE) -> Symbol:
    return Symbol(name, fn, _same_layout, "boundary", effects=effects, aliases=True, exact_strides=True)


constant = Symbol("constant", Tensor.clone, Proxy.describing, "boundary", exact_strides=True)

# Destinations of writes that autograd must not see. Only the first shares its operand's version counter.
detached = _alias("detached", Tensor.detach)
data_of = _alias("data_of", lambda tensor: tensor.data)
# An input, once a write to it has been made.
after_write = _alias("after_write", lambda tensor, _written: tensor)


def _run_relayout(tensor: Tensor, changes: Any) -> None:
    for op, args, kwargs in changes:
        op(tensor, *args, **kwargs)


# Repeats `t_()` and its like on an input.
relayout = Symbol("relayout", _run_relayout, module="boundary", effects=Effect.WRITES)


def _run_last_save() -> None:
    with torch.enable_grad():
        torch.empty(0, device="cpu", requires_grad=True).exp()


# Calls the pack hook once more. A checkpoint's second run stops there, as it would at eager mode's last save.
last_save = Symbol("last_save", _run_last_save, module="boundary", effects=Effect.WRITES)
WRITE_STEPS = (detached, data_of, prims.copy_, after_write, relayout, last_save)

# A tensor starts to require grad: one made during the call, or an input.
new_leaf = _alias("new_leaf", lambda tensor: tensor.detach().requires_grad_())
require_grad_ = _alias("require_grad_", Tensor.requires_grad_, Effect.RAISES)
LEAF_MAKERS = (new_leaf, require_grad_)


def _run_strided_view(base: Tensor, shape: Shape, strides: Shape, offset: int) -> Tensor:
    return torch.as_strided(base, shape, strides, int(base.storage_offset()) + offset)


strided_view = Symbol(
    "strided_view",
    _run_strided_view,
    lambda base, shape, strides, offset: base.like(shape, strides=strides),
    "boundary",
    aliases=True,
    exact_strides=True,
)


def take_strided(base: Proxy, shape: Shape, strides: Shape, offset: int) -> Proxy:
    if (
        base.dtype in STORED
        and shape == base.shape
        and not offset
        and layout.same_layout(shape, strides, base.strides)
    ):
        return prims.alias(base)
    return strided_view(base, shape, strides, offset)


def _run_strided_scatter(base: Tensor, value: Tensor, strides: Shape, offset: int) -> Tensor:
    result = base.clone()  # `as_strided_scatter` gives `base` a wrong gradient.
    result.as_strided(value.shape, strides, offset).copy_(value)
    return result


strided_scatter = Symbol("strided_scatter", _run_strided_scatter, _same_layout, "boundary")


def _run_guard_result(op: Any, expected: str, where: str, *args: Any, **kwargs: Any) -> None:
    if repr(op(*args, **kwargs)) != expected:
        raise prims.GuardFailed(f"the result of {op}, at {where}, is no longer {expected}")


guard_result = Symbol("guard_result", _run_guard_result, module="boundary", effects=_GUARD)


def _run_check_shapes(op: Any, where: str, expected: list[Shape], results: Any) -> None:
    shapes: list[Shape] = []
    map_leaves(Tensor, lambda tensor: shapes.append(tensor.shape), results)
    if shapes != expected:
        raise prims.GuardFailed(f"the shape of {op}'s result, at {where}, is no longer {expected}")


# Follows an operator for whose shapes there is no rule.
check_shapes = Symbol("check_shapes", _run_check_shapes, module="boundary", effects=Effect.RAISES)


copy_with_overlap = Symbol("copy_with_overlap", prims.run_copy, _same_layout, "boundary", exact_strides=True)
