"""What decompositions and gradient rules are written in: primitives, with torch's broadcasting and promotion.

Each pointwise function rounds its result to the promoted dtype, as one eager operator would. To round once
after several steps, `widen` the operands first.
"""

import builtins
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tracecomp.ir import Proxy, Shape, Size, Symbol, layout
from tracecomp.ops import prims
from tracecomp.ops.dtypes import Number, Operand, as_number, computed_in, result_type

# Dtypes and layout


def convert(a: Proxy, dtype: torch.dtype) -> Proxy:
    return a if a.dtype is dtype else prims.convert(a, dtype)


def widen(a: Proxy) -> Proxy:
    return convert(a, computed_in(a.dtype))


def with_strides(a: Proxy, strides: Sequence[Size]) -> Proxy:
    """`a` in the given layout. Where a stride is 0, the values must not vary along that dimension."""
    if layout.same_layout(a.shape, a.strides, strides):
        return a
    distinct = a
    for dim, stride in enumerate(strides):
        if stride == 0:
            distinct = narrow(distinct, dim, 0, 1)
    return expand(prims.copy(distinct, tuple(stride or 1 for stride in strides)), a.shape)


def contiguous(a: Proxy) -> Proxy:
    return with_strides(a, layout.contiguous_strides(a.shape))


def full_like(a: Proxy, value: Number, shape: Sequence[Size] | None = None, dtype: Any = None) -> Proxy:
    dtype = dtype or a.dtype
    return prims.full(a.shape if shape is None else tuple(shape), as_number(value, dtype), dtype, a.device)


def positions(a: Proxy, dim: int) -> Proxy:
    """0, 1, 2, ... along `dim`, shaped to broadcast against `a`."""
    shape = [size if other == dim else 1 for other, size in enumerate(a.shape)]
    return reshape(prims.iota(a.shape[dim], a.device), shape)


# Shapes. Each returns its operand if there is nothing to do.


def canonical_dim(a: Proxy, dim: int) -> int:
    return dim % max(a.ndim, 1)


def reshape(a: Proxy, shape: Sequence[Size]) -> Proxy:
    shape = tuple(shape)
    if -1 in shape:
        shape = tuple(a.numel() // -math.prod(shape) if size == -1 else size for size in shape)
    if shape == a.shape:
        return a
    viewable = layout.view_strides(a.shape, a.strides, shape) is not None
    return prims.reshape(a if viewable else contiguous(a), shape)


def permute(a: Proxy, dims: Iterable[int]) -> Proxy:
    dims = tuple(dims)
    return a if dims == tuple(range(a.ndim)) else prims.permute(a, dims)


def transpose(a: Proxy, first: int = -2, second: int = -1) -> Proxy:
    dims = list(range(a.ndim))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return permute(a, dims)


def expand(a: Proxy, shape: Sequence[Size]) -> Proxy:
    shape = tuple(shape)
    if a.shape == shape:
        return a
    a = reshape(a, (1,) * (len(shape) - a.ndim) + a.shape)
    return a if a.shape == shape else prims.expand(a, shape)


def narrow(a: Proxy, dim: int, start: Size, length: Size, step: int = 1) -> Proxy:
    return a if length == a.shape[dim] else prims.narrow(a, dim, start, length, step)


def cat(tensors: Sequence[Proxy], dim: int) -> Proxy:
    filled = [tensor for tensor in tensors if tensor.shape[dim] != 0] or [tensors[0]]
    return filled[0] if len(filled) == 1 else prims.cat(filled, dim)


def pad(a: Proxy, dim: int, before: Size, after: Size, value: Number = 0) -> Proxy:
    def filler(length: Size) -> list[Proxy]:
        return [full_like(a, value, (*a.shape[:dim], length, *a.shape[dim + 1 :]))] if length else []

    return cat([*filler(before), a, *filler(after)], dim)


def broadcast_shapes(*shapes: Shape) -> Shape:
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    rank = max(map(len, shapes))
    columns = zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes])
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)


# Pointwise


def _conform(operands: Sequence[Operand], dtype: torch.dtype, shape: Shape) -> list[Operand]:
    return [
        expand(convert(operand, dtype), shape) if isinstance(operand, Proxy) else as_number(operand, dtype)
        for operand in operands
    ]


def _pointwise(prim: Symbol, to_float: bool = False, on_bool: Symbol | None = None) -> Callable[..., Proxy]:
    def apply(*operands: Operand) -> Proxy:
        dtype = result_type(*operands)
        if to_float and not dtype.is_floating_point:
            dtype = torch.get_default_dtype()
        shape = broadcast_shapes(*[operand.shape for operand in operands if isinstance(operand, Proxy)])
        promoted = [convert(x, dtype) if isinstance(x, Proxy) else x for x in operands]
        chosen = on_bool if dtype is torch.bool and on_bool else prim
        result = chosen(*_conform(promoted, computed_in(dtype), shape))
        return result if result.dtype is torch.bool else convert(result, dtype)

    return apply


neg, abs, sub, pow, fmod = map(_pointwise, (prims.neg, prims.abs, prims.sub, prims.pow, prims.fmod))
add, maximum = (_pointwise(prim, on_bool=prims.bitwise_or) for prim in (prims.add, prims.maximum))
mul, minimum = (_pointwise(prim, on_bool=prims.bitwise_and) for prim in (prims.mul, prims.minimum))
div = _pointwise(prims.div, to_float=True)
eq, ne, lt, le, gt, ge = map(_pointwise, (prims.eq, prims.ne, prims.lt, prims.le, prims.gt, prims.ge))
bitwise_not, bitwise_and = map(_pointwise, (prims.bitwise_not, prims.bitwise_and))
bitwise_or, bitwise_xor = map(_pointwise, (prims.bitwise_or, prims.bitwise_xor))


def where(mask: Proxy, a: Operand, b: Operand) -> Proxy:
    dtype = result_type(a, b)
    shape = broadcast_shapes(*[operand.shape for operand in (mask, a, b) if isinstance(operand, Proxy)])
    if not isinstance(a, Proxy) and not isinstance(b, Proxy):
        a = full_like(mask, a, shape, dtype)
    return prims.where(expand(mask, shape), *_conform((a, b), dtype, shape))


# Reductions keep their dimensions and their dtype.


def reduce(prim: Symbol, a: Proxy, dims: Iterable[int]) -> Proxy:
    dims = tuple(sorted(dim for dim in dims if a.shape[dim] != 1))
    return convert(prim(widen(a), dims), a.dtype) if dims else a


def sum(a: Proxy, dims: Iterable[int]) -> Proxy:
    return reduce(prims.sum, a, dims)


def mean(a: Proxy, dims: Sequence[int]) -> Proxy:
    return convert(sum(widen(a), dims) / math.prod(a.shape[dim] for dim in dims), a.dtype)


def sum_to(a: Proxy, shape: Shape) -> Proxy:
    """The gradient of a broadcast from `shape`."""
    padded = (1,) * (a.ndim - len(shape)) + shape
    return reshape(sum(a, [dim for dim, size in enumerate(padded) if size == 1]), shape)


def total(terms: Sequence[Proxy]) -> Proxy:
    return builtins.sum(terms[1:], terms[0])
