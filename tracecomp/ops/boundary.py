"""Symbols that only the tracer emits. They tie a trace to the caller's tensors and to torch's autograd."""

import functools
from typing import Any

import torch
from torch import Tensor

from tracecomp.ir import Effect, Proxy, Shape, Symbol, layout
from tracecomp.ir.proxy import tensors_in
from tracecomp.ops import prims
from tracecomp.ops.dtypes import STORED

_alias = functools.partial(Symbol, meta=Proxy.twin, module="boundary", aliases=True, exact_strides=True)

constant = Symbol("constant", Tensor.clone, Proxy.describing, "boundary", exact_strides=True)
copy_with_overlap = Symbol("copy_with_overlap", prims.run_copy, Proxy.twin, "boundary", exact_strides=True)

# Destinations of writes that autograd must not see. Only the first shares its operand's version counter.
detached = _alias("detached", Tensor.detach)
data_of = _alias("data_of", lambda tensor: tensor.data)
# An input, once a write to it has been made.
after_write = _alias("after_write", lambda tensor, _written: tensor)


@Symbol.running(module="boundary", effects=Effect.WRITES)
def relayout(tensor: Tensor, changes: Any) -> None:
    """Repeats `t_()` and its like on an input."""
    for op, args, kwargs in changes:
        op(tensor, *args, **kwargs)


@Symbol.running(module="boundary", effects=Effect.WRITES)
def last_save() -> None:
    """Calls the pack hook once more. A checkpoint's second run stops there, as at eager mode's last save."""
    with torch.enable_grad():
        torch.empty(0, device="cpu", requires_grad=True).exp()


WRITE_STEPS = (detached, data_of, prims.copy_, after_write, relayout, last_save)

# A tensor starts to require grad: one made during the call, or an input.
new_leaf = _alias("new_leaf", lambda tensor: tensor.detach().requires_grad_())
require_grad_ = _alias("require_grad_", Tensor.requires_grad_, effects=Effect.RAISES)
LEAF_MAKERS = (new_leaf, require_grad_)


def _strided_like(base: Proxy, shape: Shape, strides: Shape, offset: int) -> Proxy:
    return base.like(shape, strides=strides)


@Symbol.running(_strided_like, "boundary", aliases=True, exact_strides=True)
def strided_view(base: Tensor, shape: Shape, strides: Shape, offset: int) -> Tensor:
    return torch.as_strided(base, shape, strides, int(base.storage_offset()) + offset)


def take_strided(base: Proxy, shape: Shape, strides: Shape, offset: int) -> Proxy:
    can_be_alias = base.dtype in STORED and shape == base.shape and not offset
    if can_be_alias and layout.same_layout(shape, strides, base.strides):
        return prims.alias(base)
    return strided_view(base, shape, strides, offset)


@Symbol.running(Proxy.twin, "boundary")
def strided_scatter(base: Tensor, value: Tensor, strides: Shape, offset: int) -> Tensor:
    result = base.clone()  # `as_strided_scatter` gives `base` a wrong gradient.
    result.as_strided(value.shape, strides, offset).copy_(value)
    return result


@Symbol.running(module="boundary", effects=Effect.RAISES | Effect.GUARDS)
def guard_result(op: Any, expected: str, where: str, *args: Any, **kwargs: Any) -> None:
    if repr(op(*args, **kwargs)) != expected:
        raise prims.GuardFailed(f"the result of {op}, at {where}, is no longer {expected}")


@Symbol.running(module="boundary", effects=Effect.RAISES)
def check_shapes(op: Any, where: str, expected: list[Shape], results: Any) -> None:
    """Follows an operator for whose shapes there is no rule."""
    if [tensor.shape for tensor in tensors_in(results)] != expected:
        raise prims.GuardFailed(f"the shape of {op}'s result, at {where}, is no longer {expected}")
