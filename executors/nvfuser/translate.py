"""Prints a region as the Python function that fills in its FusionDefinition. That text is what runs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tracecomp.executors.fusion import Region
from tracecomp.executors.nvfuser.boundary import distinct_shape
from tracecomp.executors.nvfuser.support import DTYPES, POINTWISE, REDUCTIONS
from tracecomp.ir import BoundSymbol, Kind, Proxy, Shape, Symbol, layout
from tracecomp.ir.sizes import is_symbolic, typical
from tracecomp.ops import prims
from tracecomp.ops.dtypes import HALVES, Number, rounded

FUNCTION = "define_fusion"


@dataclass(frozen=True)
class _Value:
    """An nvFuser tensor. It may have size 1 where its proxy is larger: nvFuser broadcasts operands itself."""

    name: str
    shape: Shape
    dtype: torch.dtype

    def __repr__(self) -> str:
        return self.name


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


def _data_type(dtype: torch.dtype) -> _Text:
    return _Text(f"DataType.{DTYPES[dtype]}")


def _scalar(number: Number, dtype: torch.dtype) -> _Text:
    if is_symbolic(number):
        return _Text(repr(number))
    number = rounded(number, dtype)
    literal = repr(number) if math.isfinite(number) else f"float('{number}')"
    return _Text(f"fd.define_scalar({literal}, {_data_type(dtype)})")


def _widens(bsym: BoundSymbol) -> bool:
    return bsym.sym is prims.convert and bsym.output.dtype.itemsize > bsym.args[0].dtype.itemsize


def _broadcast(*shapes: Shape) -> list[int]:
    return [next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes)]


def _symbolic_layout(shape: Shape, strides: Shape) -> str:
    """A dimension counts as contiguous only if it is so for all sizes."""
    steps = [typical(stride) if size != 1 else math.inf for size, stride in zip(shape, strides)]
    order = sorted(range(len(shape)), key=lambda dim: -steps[dim])
    contiguity: list[bool | None] = []
    expected = 1
    for dim in reversed(order):
        contiguity.insert(0, None if shape[dim] == 1 else strides[dim] == expected)
        expected = expected if shape[dim] == 1 else strides[dim] * shape[dim]
    ranks = [len(order) - 1 - order.index(dim) for dim in range(len(order))]
    sizes = [-1 if is_symbolic(size) else size for size in shape]
    return f"shape={sizes}, contiguity={contiguity}, stride_order={ranks}"


def translate(region: Region, names: Mapping[int, str] | None = None) -> str:
    """The text depends on no proxy's name, so that equal regions have equal texts.

    `names` fills with the symbolic sizes as they are printed. They are the inputs that follow the tensors.
    """
    lines = _Translator(region).run()
    scalars = [f"{name} = fd.define_scalar(dtype=DataType.Int)" for name in (names or {}).values()]
    lines[len(region.inputs) : len(region.inputs)] = scalars
    return "\n    ".join([f"def {FUNCTION}(fd):", *lines]) + "\n"


class _Translator:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.producers = {bsym.output: bsym for bsym in region.bound_symbols}
        self.values: dict[Proxy, _Value] = {}
        self.lines: list[str] = []
        self.rules: dict[Symbol, Callable[..., _Value]] = {
            prims.reshape: self._reshape,
            prims.permute: self._permute,
            prims.narrow: self._narrow,
            prims.full: lambda shape, number, dtype, _: self._filled((1,) * len(shape), number, dtype),
            prims.iota: self._iota,
            prims.convert: lambda a, dtype: self._cast(self._read(a), dtype),
            prims.cat: self._cat,
            prims.gather: self._gather,
            **dict.fromkeys((prims.alias, prims.expand, prims.copy), lambda a, *_: self._read(a)),
        }

    def run(self) -> list[str]:
        for proxy in self.region.inputs:
            self.values[proxy] = self._input(proxy)
        for bsym in self.region.bound_symbols:
            if not _widens(bsym):
                self.values[bsym.output] = self._step(bsym)
        for proxy in self.region.outputs:
            self._output(proxy)
        return self.lines

    def _read(self, proxy: Proxy) -> _Value:
        """Each use gets a widening cast of its own: nvFuser's segmenter can fail on one that has many."""
        return self.values.get(proxy) or self._step(self.producers[proxy])

    def _assign(self, expression: str, shape: Sequence[int], dtype: torch.dtype) -> _Value:
        name = f"T{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return _Value(name, tuple(shape), dtype)

    def _call(self, op: str, *args: Any, shape: Sequence[int], dtype: torch.dtype) -> _Value:
        return self._assign(f"fd.ops.{op}({', '.join(map(repr, args))})", shape, dtype)

    def _view(self, op: str, a: _Value, *args: Any, shape: Sequence[int]) -> _Value:
        return self._call(op, a, *args, shape=shape, dtype=a.dtype)

    # The region's boundary

    def _input(self, proxy: Proxy) -> _Value:
        shape = distinct_shape(proxy)
        if any(map(is_symbolic, (*shape, *proxy.strides))):
            sizes = _symbolic_layout(shape, proxy.strides)
        else:
            sizes = f"sizes={list(shape)}, strides={list(proxy.strides)}, static_sizes=True"
        return self._assign(f"fd.define_tensor({sizes}, dtype={_data_type(proxy.dtype)})", shape, proxy.dtype)

    def _output(self, proxy: Proxy) -> None:
        """Ends with a selection that changes nothing. After a view, nvFuser would split the region into a
        kernel for each output, or return memory that an input or another output has.
        """
        value = self._whole(self._read(proxy), proxy.shape)
        value = self._pointwise("where", _scalar(True, torch.bool), value, value, dtype=proxy.dtype)
        if proxy.ndim > 1:
            order = layout.memory_order(proxy.shape, proxy.strides)
            self.lines.append(f"{value}.set_allocation_domain([{value}.axis(dim) for dim in {order}], True)")
        self.lines.append(f"fd.add_output({value})")

    def _whole(self, a: _Value, shape: Shape) -> _Value:
        """`a` with an element of its own at each position of `shape`."""
        if a.shape == shape:
            return a
        everywhere = self._filled(shape, True, torch.bool)
        return self._pointwise("where", everywhere, a, a, dtype=a.dtype)

    # Arithmetic

    def _step(self, bsym: BoundSymbol) -> _Value:
        if variance := self._variance(bsym.output):
            return variance
        if bsym.sym in self.rules:
            return self.rules[bsym.sym](*bsym.args)
        if bsym.sym.kind is Kind.REDUCTION:
            return self._reduce(bsym.sym, *bsym.args)
        dtype = bsym.inputs[-1].dtype
        operands = [self._read(x) if isinstance(x, Proxy) else _scalar(x, dtype) for x in bsym.args]
        result = self._pointwise(POINTWISE[bsym.sym], *operands, dtype=bsym.output.dtype)
        if bsym.sym is prims.abs and dtype.is_floating_point:  # nvFuser's kernels give -0.0 for abs(0.0).
            return self._pointwise("add", result, _scalar(0.0, dtype), dtype=dtype)
        return result

    def _pointwise(self, op: str, *operands: _Value | _Text, dtype: torch.dtype) -> _Value:
        shapes = [operand.shape for operand in operands if isinstance(operand, _Value)]
        return self._call(op, *operands, shape=_broadcast(*shapes), dtype=dtype)

    def _cast(self, a: _Value, dtype: torch.dtype) -> _Value:
        if (a.dtype in HALVES or dtype in HALVES) and torch.float32 not in (a.dtype, dtype):
            a = self._cast(a, torch.float32)  # As in torch.
        return self._call("cast", a, _data_type(dtype), shape=a.shape, dtype=dtype)

    def _along(self, a: Proxy, dims: Sequence[int]) -> _Value:
        """The value of `a`, at its full size in `dims`."""
        value = self._read(a)
        return self._whole(value, tuple(a.shape[d] if d in dims else n for d, n in enumerate(value.shape)))

    def _reduce(self, sym: Symbol, a: Proxy, dims: tuple[int, ...]) -> _Value:
        value = self._along(a, dims)
        dims = tuple(dim for dim in dims if a.shape[dim] != 1)
        if not dims:
            return value
        if a.dtype is torch.bool:
            value = self._cast(value, torch.int32)
        shape = [1 if dim in dims else size for dim, size in enumerate(value.shape)]
        result = self._call(REDUCTIONS[sym], value, list(dims), True, shape=shape, dtype=value.dtype)
        return self._cast(result, a.dtype) if a.dtype is torch.bool else result

    def _operands(self, sym: Symbol, value: Any) -> Sequence[Any]:
        """The two arguments from which `sym` made `value`. They are None if something else made it."""
        bsym = self.producers.get(value) if isinstance(value, Proxy) else None
        return bsym.args if bsym is not None and bsym.sym is sym else (None, None)

    def _average(self, value: Any) -> tuple[Any, Any, Any]:
        """`(terms, dims, correction)` for `sum(terms, dims) / (count - correction)`, and otherwise Nones."""
        total, divisor = self._operands(prims.div, value)
        terms, dims = self._operands(prims.sum, total)
        if terms is None or isinstance(divisor, Proxy):
            return None, None, None
        return terms, dims, math.prod(terms.shape[dim] for dim in dims) - divisor

    def _variance(self, result: Proxy) -> _Value | None:
        """One operator, if `result` is the average of the squares of `operand - mean(operand)`.

        The mean stays a sum, since a running mean turns an infinite element into NaN.
        """
        squares, dims, correction = self._average(result)
        left, right = self._operands(prims.mul, squares)
        operand, mean = self._operands(prims.sub, left if left is right else None)
        terms, *averaged = self._average(self._operands(prims.expand, mean)[0])
        if terms is None or terms is not operand or correction not in (0, 1) or averaged != [dims, 0]:
            return None
        value = self._along(operand, dims)
        shape = [1 if dim in dims else size for dim, size in enumerate(value.shape)]
        call = f"fd.ops.var_mean({value}, {list(dims)}, correction={int(correction)}, keepdim=True)"
        return self._assign(f"{call}[0]", shape, result.dtype)

    # Factories

    def _filled(self, shape: Shape, number: Number, dtype: torch.dtype) -> _Value:
        scalar = _scalar(number, dtype)
        return self._call("full", list(shape), scalar, _data_type(dtype), shape=shape, dtype=dtype)

    def _iota(self, length: int, _device: torch.device) -> _Value:
        bounds = [_scalar(number, torch.int64) for number in (length, 0, 1)]
        return self._call("iota", *bounds, _data_type(torch.int64), shape=[length], dtype=torch.int64)

    # Shapes

    def _reshape(self, a: Proxy, shape: Shape) -> _Value:
        value, target = self._read(a), list(shape)
        for old_dims, new_dims in _matching_runs(a.shape, shape):
            if all(value.shape[dim] == 1 for dim in old_dims):
                for dim in new_dims:
                    target[dim] = 1
            else:
                wanted = [a.shape[dim] if dim in old_dims else size for dim, size in enumerate(value.shape)]
                value = self._whole(value, tuple(wanted))
        return self._with_shape(value, tuple(target))

    def _with_shape(self, a: _Value, shape: Shape) -> _Value:
        """Dimensions of size 1 come and go by operators of their own, which do not hinder the schedulers."""
        if a.shape == shape:
            return a
        before, after = ([size for size in sizes if size != 1] for sizes in (a.shape, shape))
        if 1 in a.shape:
            a = self._view("squeeze", a, [dim for dim, size in enumerate(a.shape) if size == 1], shape=before)
        if before != after:
            a = self._view("reshape", a, after, shape=after)
        return self._view("broadcast", a, [size == 1 for size in shape], shape=shape) if 1 in shape else a

    def _permute(self, a: Proxy, dims: tuple[int, ...]) -> _Value:
        value = self._read(a)
        return self._view("permute", value, list(dims), shape=[value.shape[dim] for dim in dims])

    def _narrow(self, a: Proxy, dim: int, start: int, length: int, _step: int) -> _Value:
        value = self._read(a)
        if value.shape[dim] in (1, length):
            return value
        starts, ends, shape = [0] * a.ndim, list(value.shape), list(value.shape)
        starts[dim], ends[dim], shape[dim] = start, start + length, length
        return self._view("slice", value, starts, ends, shape=shape)

    def _cat(self, tensors: Sequence[Proxy], dim: int) -> _Value:
        pieces = [self._whole(self._read(tensor), tensor.shape) for tensor in tensors]
        if len(pieces) == 1:
            return pieces[0]
        shape = list(pieces[0].shape)
        shape[dim] = sum(tensor.shape[dim] for tensor in tensors)
        return self._call("cat", pieces, dim, shape=shape, dtype=pieces[0].dtype)

    def _gather(self, a: Proxy, dim: int, index: Proxy) -> _Value:
        source, positions = self._read(a), self._read(index)
        if source.shape[dim] == 1:
            return source
        for op, bound in (("maximum", 0), ("minimum", a.shape[dim] - 1)):
            positions = self._pointwise(op, positions, _scalar(bound, torch.int64), dtype=torch.int64)
        shape = _broadcast(source.shape, positions.shape)
        shape[dim] = positions.shape[dim]
        return self._call("take_along_axis", source, positions, dim, shape=shape, dtype=a.dtype)


def _matching_runs(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions that hold the same elements on both sides of a reshape."""
    left, right = ([dim for dim, size in enumerate(shape) if size != 1] for shape in (old, new))
    runs = []
    while left or right:
        old_dims: list[int] = []
        new_dims: list[int] = []
        excess = 0
        while (left or right) and (excess != 0 or not old_dims):
            new_is_shorter = not left or (right and typical(excess) > 0)
            shorter, rest = (new_dims, right) if new_is_shorter else (old_dims, left)
            shorter.append(rest.pop())
            excess = math.prod(old[dim] for dim in old_dims) - math.prod(new[dim] for dim in new_dims)
        runs.append((old_dims, new_dims))
    return runs
