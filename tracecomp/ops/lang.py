"""What decompositions and gradient rules are written in: primitives, with torch's broadcasting and promotion.

Each pointwise function rounds its result to the promoted dtype, as one eager operator would. To round once
after several steps, `widen` the operands first.
"""

import builtins
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from tracecomp.ir import Proxy, Shape, Size, Symbol, layout
from tracecomp.ir.sizes import is_symbolic
from tracecomp.ops import prims
from tracecomp.ops.dtypes import HALVES, Number, Operand, as_number, computed_in, result_type, rounded

# Dtypes and layout


def convert(a: Proxy, dtype: torch.dtype) -> Proxy:
    return a if a.dtype is dtype else prims.convert(a, dtype)


def widen(a: Proxy) -> Proxy:
    return convert(a, computed_in(a.dtype))


def moved(a: Proxy, device: torch.device) -> Proxy:
    if a.device == device:
        return a
    return (prims.transfer if a.shape or a.device.type != "cpu" else prims.from_host)(a, device)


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
    return prims.full(a.shape if shape is None else tuple(shape), stored(value, dtype), dtype, a.device)


def stored(value: Number, dtype: torch.dtype) -> Number:
    """`value` as an operand that stands for an element of `dtype`, even if the arithmetic is wider."""
    return rounded(value, dtype) if dtype in HALVES and not is_symbolic(value) else as_number(value, dtype)


def positions(a: Proxy, dim: int) -> Proxy:
    """0, 1, 2, ... along `dim`, shaped to broadcast against `a`."""
    return along(prims.iota(a.shape[dim], a.device), dim, a.ndim)


# Shapes. Each returns its operand if there is nothing to do.


def reshape(a: Proxy, shape: Sequence[Size]) -> Proxy:
    shape = tuple(shape)
    if -1 in shape:
        shape = tuple(a.numel() // -math.prod(shape) if size == -1 else size for size in shape)
    if layout.same_shape(shape, a.shape):
        return a
    viewable = layout.view_strides(a.shape, a.strides, shape) is not None
    return prims.reshape(a if viewable else contiguous(a), shape)


def unsqueeze(a: Proxy, dim: int) -> Proxy:
    dim %= a.ndim + 1
    return reshape(a, (*a.shape[:dim], 1, *a.shape[dim:]))


def squeeze(a: Proxy, dims: Collection[int]) -> Proxy:
    return reshape(a, [size for dim, size in enumerate(a.shape) if dim not in dims])


def resized(shape: Shape, dim: int, *sizes: Size) -> Shape:
    """`shape` with `sizes` in place of dimension `dim`."""
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


def along(vector: Proxy, dim: int, ndim: int) -> Proxy:
    """A vector shaped to broadcast along `dim`."""
    return reshape(vector, resized((1,) * ndim, dim, vector.numel()))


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
    if layout.same_shape(a.shape, shape):
        return a
    a = reshape(a, (1,) * (len(shape) - a.ndim) + a.shape)
    return a if layout.same_shape(a.shape, shape) else prims.expand(a, shape)


def narrow(a: Proxy, dim: int, start: Size, length: Size, step: int = 1) -> Proxy:
    return a if length == a.shape[dim] else prims.narrow(a, dim, start, length, step)


def pieces(a: Proxy, dim: int, lengths: Sequence[Size]) -> tuple[Proxy, ...]:
    return tuple(narrow(a, dim, *span) for span in zip(itertools.accumulate(lengths, initial=0), lengths))


def cat(tensors: Sequence[Proxy], dim: int) -> Proxy:
    filled = [tensor for tensor in tensors if tensor.shape[dim] != 0] or [tensors[0]]
    return filled[0] if len(filled) == 1 else prims.cat(filled, dim)


def pad(a: Proxy, dim: int, before: Size, after: Size, value: Number = 0) -> Proxy:
    def filler(length: Size) -> list[Proxy]:
        return [full_like(a, value, resized(a.shape, dim, length))] if length else []

    return cat([*filler(before), a, *filler(after)], dim)


def broadcast_shapes(*shapes: Shape) -> Shape:
    if all(layout.same_shape(shape, shapes[0]) for shape in shapes):
        return shapes[0]
    rank = max(map(len, shapes))
    columns = zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes])
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)


# Pointwise


def _conform(operands: Sequence[Operand], dtype: torch.dtype, shape: Shape) -> list[Operand]:
    return [
        expand(convert(operand, dtype), shape) if isinstance(operand, Proxy) else stored(operand, dtype)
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
log, trunc = (_pointwise(prim, to_float=True) for prim in (prims.log, prims.trunc))
quotient = _pointwise(prims.div)  # truncates on integers
atan2, copysign, hypot = (_pointwise(p, to_float=True) for p in (prims.atan2, prims.copysign, prims.hypot))
eq, ne, lt, le, gt, ge = map(_pointwise, (prims.eq, prims.ne, prims.lt, prims.le, prims.gt, prims.ge))
bitwise_not, bitwise_and = map(_pointwise, (prims.bitwise_not, prims.bitwise_and))
bitwise_or, bitwise_xor = map(_pointwise, (prims.bitwise_or, prims.bitwise_xor))
shift_left, shift_right = map(_pointwise, (prims.shift_left, prims.shift_right))


def where(mask: Proxy, a: Operand, b: Operand) -> Proxy:
    dtype = result_type(a, b)
    shape = broadcast_shapes(*[operand.shape for operand in (mask, a, b) if isinstance(operand, Proxy)])
    if not isinstance(a, Proxy) and not isinstance(b, Proxy):
        a = full_like(mask, a, shape, dtype)
    return prims.where(expand(mask, shape), *_conform((a, b), dtype, shape))


def clamp(a: Proxy, low: Operand | None = None, high: Operand | None = None) -> Proxy:
    a = a if low is None else maximum(a, low)
    return a if high is None else minimum(a, high)


def sign(a: Proxy) -> Proxy:
    return convert(a > 0, a.dtype) - convert(a < 0, a.dtype)


def truth(a: Proxy) -> Proxy:
    return a if a.dtype is torch.bool else a != 0


def scaled(a: Any, factor: Any) -> Any:
    """`a * factor`, with nothing emitted for the number 1 or for None."""
    return a if factor is None or (type(factor) in (bool, int, float) and factor == 1) else a * factor


def as_tensor(operand: Operand, like: Proxy) -> Proxy:
    return operand if isinstance(operand, Proxy) else full_like(like, operand)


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


def gradient_for(operand: Any, g: Proxy) -> Proxy | None:
    """Undoes the broadcast and promotion of `operand`, if it is a tensor."""
    return convert(sum_to(g, operand.shape), operand.dtype) if isinstance(operand, Proxy) else None


def require_within(index: Proxy, low: Size, high: Size, error: type[Exception], message: str) -> None:
    """Raises `error` at run time unless `low <= index < high`. Repeated elements are checked once."""
    if index.numel():
        for dim, stride in enumerate(index.strides):
            index = index if stride else narrow(index, dim, 0, 1)
        prims.require((index >= low) & (index < high), error, message)


def _take(a: Proxy, dim: int, index: Proxy) -> Proxy:
    shape = resized(a.shape, dim, *index.shape)
    if 0 in shape or 0 in a.shape:
        return full_like(a, 0, shape)
    sizes = index.shape or (1,)
    index = reshape(convert(index, torch.int64), resized((1,) * a.ndim, dim, *sizes))
    source = reshape(a, resized(a.shape, dim, *(1,) * (len(sizes) - 1), a.shape[dim]))
    source = expand(source, resized(a.shape, dim, *sizes[:-1], a.shape[dim]))
    index = expand(index, resized(a.shape, dim, *sizes))
    return reshape(prims.gather(source, dim + len(sizes) - 1, index), shape)


@Symbol.running(module="lang", decomposition=_take)
def take(a: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    """`a` with the dimensions of `index` in place of `dim`. Indices are clamped, not checked."""
    taken = a.index_select(dim, index.flatten().long().clamp(0, a.shape[dim] - 1))
    return taken.reshape(resized(a.shape, dim, *index.shape))
