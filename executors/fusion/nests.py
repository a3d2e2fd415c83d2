"""Turns a region into loop nests, one statement each, in which views and cheap values are index arithmetic.

A *root* is a value with a buffer and a nest of its own. Everything else is computed where it is read. Most of
those buffers vanish later, when the nests that write and read them end up in one sweep.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tracecomp.executors.fusion.loop_ir import (
    Axis,
    Buffer,
    Check,
    Index,
    Role,
    Statement,
    Store,
    Value,
    Values,
)
from tracecomp.executors.fusion.region import HOST_NUMBERS, Region
from tracecomp.ir import BoundSymbol, Kind, Proxy, layout
from tracecomp.ir.sizes import typical
from tracecomp.ops import prims
from tracecomp.ops.dtypes import HALVES, as_number

TINY = 4  # A reduction over so few elements is unrolled, and so short an axis is not vectorised.
COMBINERS = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}

# Costs are roughly in instructions.
_SIMPLE = {
    *("add", "sub", "mul", "neg", "abs", "maximum", "minimum", "where", "convert", "copy", "copysign"),
    *("eq", "ne", "lt", "le", "gt", "ge", "floor", "ceil", "trunc", "round", "signbit"),
    *("bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor", "shift_left", "shift_right"),
    *("constant", "index", "load", "full", "iota", "cat", "gather", "number", "from_host", *COMBINERS),
}
_EXPENSIVE = 12
_MAX_REPEATED = 8  # A value that costs more is computed once.
_ROUND_TRIP = 30  # of a value that is written to memory and read back by a later phase
_MAX_INLINED = 100  # Bounds the size of an expression, and so the depth of `_Evaluator`'s calls.
_MAX_PIECES = 16  # of a nest that reads concatenations

Coordinates = tuple[Index, ...]  # a position in a tensor: one index for each dimension


def cost_of(op: str) -> int:
    return 1 if op in _SIMPLE else _EXPENSIVE


@dataclass(frozen=True, eq=False)
class Nest:
    axes: Sequence[Axis]
    values: Sequence[Value]
    statement: Statement


class _Materialize(Exception):
    """A value cannot be computed at the place where it is read, so it has to become a root."""

    def __init__(self, proxy: Proxy) -> None:
        self.proxy = proxy


class _Refine(Exception):
    """An axis must be replaced for indices to stay affine. Each alternative is a piece of the nest."""

    def __init__(self, axis: Axis, alternatives: Sequence[Index], cause: Proxy) -> None:
        self.axis, self.alternatives, self.cause = axis, alternatives, cause


class Nests:
    """The nests of a region, each after those whose results it reads. Writes to inputs come last."""

    def __init__(self, region: Region, repeated: Collection[Proxy] = ()) -> None:
        """The values in `repeated` are computed wherever they are read."""
        self.repeatable: dict[Buffer, Proxy] = {}  # roots that cost less to repeat than to fetch from memory
        self.places: dict[Proxy, tuple[Proxy, int]] = {}  # each view's base, and its offset there
        self.producers: dict[Proxy, BoundSymbol] = {}
        steps = []
        for bsym in region.bound_symbols:
            if bsym.sym.kind is Kind.VIEW:
                base, offset = self.place(bsym.args[0])
                if bsym.sym is prims.narrow:
                    offset += bsym.args[2] * bsym.args[0].strides[bsym.args[1]]
                self.places[bsym.output] = base, offset
            else:
                steps.append(bsym)
                self.producers.update(dict.fromkeys(bsym.outputs, bsym))
        self.buffers = {proxy: buffer_for(proxy, Role.INPUT) for proxy in region.inputs}
        self.inputs = list(self.buffers.values())
        for proxy in region.outputs:
            self.buffers[self.place(proxy)[0]] = buffer_for(proxy, Role.OUTPUT)
        self.outputs = list(self.buffers.values())[len(self.inputs) :]
        first: dict[Proxy, Buffer] = {}
        for proxy, buffer in zip(region.inputs, self.inputs):
            buffer.overlaps = first.get(storage := region.storages.get(proxy, proxy))
            first.setdefault(storage, buffer)
        self.numbers = {b: buffer_for(b.output, Role.NUMBER) for b in steps if b.sym in HOST_NUMBERS}
        self.errors = [bsym.args[1:] for bsym in steps if bsym.sym is prims.require]
        self._checks = [bsym for bsym in steps if bsym.sym is prims.require]
        self._choose_roots(steps, repeated)

        # Backwards, since a nest may find that one of its operands has to be a root.
        self._writes: list[Nest] = []
        needed: set[Buffer | None] = set(self.outputs)
        found = []
        for bsym in reversed(steps):
            if bsym.effects or (bsym.output in self.buffers and self.buffers[bsym.output] in needed):
                found.append(self._nests(bsym))
                needed.update(value.buffer for nest in found[-1] for value in nest.values)
        self.nests = [nest for pieces in reversed(found) for nest in pieces] + self._writes[::-1]

    def place(self, proxy: Proxy) -> tuple[Proxy, int]:
        return self.places.get(proxy) or (proxy, 0)

    def _choose_roots(self, steps: Sequence[BoundSymbol], repeated: Collection[Proxy]) -> None:
        reads: Counter[Proxy] = Counter()  # how many times each element is read, or so
        for bsym in steps:
            for operand in set(bsym.inputs):
                repeats = math.prod(n for n, stride in zip(operand.shape, operand.strides) if not stride)
                if bsym.sym is prims.gather and operand is bsym.args[0]:
                    repeats = 2 * bsym.output.numel() // operand.numel()
                reads[self.place(operand)[0]] += typical(repeats)
        costs: dict[Proxy, int] = {}
        for bsym in steps:
            if not bsym.outputs:
                continue
            result = bsym.output
            operands = [costs.get(self.place(operand)[0], 1) for operand in set(bsym.inputs)]
            cost = cost_of(bsym.sym.name) + sum(operands)
            is_root = bsym.sym is prims.cat and len(bsym.inputs) > _MAX_PIECES // 2
            if bsym.sym.kind is Kind.REDUCTION:
                count = typical(bsym.args[0].numel() // result.numel())
                cost, is_root = cost * count, count > TINY
            is_shared = reads[result] > 1 and result not in repeated
            is_root |= cost > (_MAX_REPEATED if is_shared else _MAX_INLINED)
            if is_root and result not in self.buffers:
                self.buffers[result] = buffer_for(result, Role.TEMPORARY)
                if bsym.sym.kind is Kind.POINTWISE and cost <= _ROUND_TRIP and reads[result] <= TINY:
                    self.repeatable[self.buffers[result]] = result
            if result not in self.buffers:
                costs[result] = cost

    def _nests(self, bsym: BoundSymbol) -> list[Nest]:
        target = None
        if bsym.sym is prims.copy_:
            target = self._phase_write(bsym.args[0])
        while True:
            try:
                return self._pieces(bsym, target)
            except _Materialize as needed:
                self.buffers[needed.proxy] = buffer_for(needed.proxy, Role.TEMPORARY)

    def _phase_write(self, destination: Proxy) -> tuple[Buffer, Sequence[int]]:
        """A buffer for the new contents of `destination`, to be copied there once all else has read it."""
        strides = layout.dense_strides(destination.shape, destination.strides)
        staged = Buffer(Role.TEMPORARY, destination.dtype, destination.numel())
        coordinates = _whole(destination)
        base, offset = self.place(destination)
        value = Values().at(staged, Index.combine(0, zip(coordinates, strides)))
        store = Store(self.buffers[base], Index.combine(offset, zip(coordinates, destination.strides)), value)
        self._writes.append(Nest(_axes(coordinates), [value], store))
        return staged, strides

    def _pieces(self, bsym: BoundSymbol, target: tuple[Buffer, Sequence[int]] | None) -> list[Nest]:
        reduces = _is_loop_reduction(bsym)
        pending = [_whole(bsym.args[0] if reduces or bsym.effects else bsym.output)]
        pieces: list[Nest] = []
        limit = _MAX_PIECES + len(bsym.inputs)
        while pending:
            coordinates = pending.pop()
            try:
                evaluator = _Evaluator(self)
                statement = self._statement(bsym, target, coordinates, evaluator)
                pieces.append(_nest(_axes(coordinates), evaluator.values, statement))
            except _Refine as refine:
                count = len(refine.alternatives)
                # Each element is written by one statement, so a reduced axis cannot be cut.
                is_reduced = reduces and refine.axis in _axes([coordinates[dim] for dim in bsym.args[1]])
                if count > 1 and (is_reduced or len(pieces) + len(pending) + count > limit):
                    raise _Materialize(refine.cause) from None
                for replacement in reversed(refine.alternatives):
                    pending.append(tuple(i.substitute({refine.axis: replacement}) for i in coordinates))
        return pieces

    def _statement(
        self,
        bsym: BoundSymbol,
        target: tuple[Buffer, Sequence[int]] | None,
        coordinates: Coordinates,
        evaluator: _Evaluator,
    ) -> Statement:
        if bsym.sym is prims.require:
            return Check(evaluator.read(bsym.args[0], coordinates), self._checks.index(bsym))
        buffer, strides = target or (self.buffers[bsym.output], bsym.output.strides)
        reduction = None
        if target:
            value = evaluator.read(bsym.args[1], coordinates)
        elif _is_loop_reduction(bsym):
            value, reduction = evaluator.read(bsym.args[0], coordinates), bsym.sym.name
            strides = [0 if dim in bsym.args[1] else stride for dim, stride in enumerate(strides)]
        else:
            value = evaluator.compute(bsym, coordinates)
        return Store(buffer, Index.combine(0, zip(coordinates, strides)), value, reduction)


def _nest(axes: Sequence[Axis], values: Values, statement: Statement) -> Nest:
    if isinstance(statement, Store) and statement.reduction == "sum":
        axis, *others = statement.reduced((), axes)
        if not others and (total := _one_hot_sum(statement.value, axis, values)):
            total = values.apply(
                "add", total.dtype, total, values.constant(as_number(0, total.dtype), total.dtype)
            )
            axes, statement = statement.index.axes, Store(statement.buffer, statement.index, total)
    return Nest(axes, values.needed_by([statement.value]), statement)


def _one_hot_sum(value: Value, axis: Axis, values: Values) -> Value | None:
    """The sum of `where(axis == label, term, 0)`, which is what the gradient of a selection is made of."""
    if value.op == "convert":
        total = _one_hot_sum(value.operands[0], axis, values)
        return total and values.apply("convert", value.dtype, total)
    if value.op != "where" or value.operands[0].op != "eq":
        return None
    mask, term, zero = value.operands
    position, label = sorted(mask.operands, key=lambda operand: axis not in operand.axes)
    is_hot = position.op == "index" and position.index == Index.of(axis) and zero.number == 0
    if not is_hot or axis in term.axes | label.axes:
        return None
    bounds = [
        values.apply(op, torch.bool, label, values.constant(bound, torch.int64))
        for op, bound in (("ge", 0), ("lt", axis.size))
    ]
    return values.apply("where", value.dtype, values.apply("bitwise_and", torch.bool, *bounds), term, zero)


def buffer_for(proxy: Proxy, role: Role) -> Buffer:
    return Buffer(role, proxy.dtype, layout.extent(proxy.shape, proxy.strides))


def _whole(proxy: Proxy) -> Coordinates:
    return tuple(Index.of(Axis(size)) for size in proxy.shape)


def _axes(coordinates: Sequence[Index]) -> list[Axis]:
    return [axis for index in coordinates for axis in index.axes]


def _is_loop_reduction(bsym: BoundSymbol) -> bool:
    return bsym.sym.kind is Kind.REDUCTION and typical(bsym.args[0].numel() // bsym.output.numel()) > TINY


def _exactly(number: Any, dtype: torch.dtype) -> Any:
    """`number` as `dtype` holds it."""
    number = as_number(number, dtype)
    if not dtype.is_floating_point or dtype is torch.float64 or not number or not math.isfinite(number):
        return number
    return _rounded(number, dtype)


@functools.lru_cache(maxsize=1024)
def _rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


class _Evaluator:
    """Builds the expression of one nest."""

    def __init__(self, nests: Nests) -> None:
        self.nests, self.values = nests, Values()
        self.known: dict[tuple[Proxy, Coordinates], Value] = {}

    def constant(self, number: Any, dtype: torch.dtype) -> Value:
        return self.values.constant(_exactly(number, dtype), dtype)

    def read(self, proxy: Proxy, coordinates: Coordinates) -> Value:
        base, offset = self.nests.place(proxy)
        buffer = self.nests.buffers.get(base)
        if buffer is not None:
            return self.values.at(buffer, Index.combine(offset, zip(coordinates, proxy.strides)))
        producer = self.nests.producers[base]
        if base is not proxy and producer.sym is not prims.full:
            coordinates = _locate(Index.combine(offset, zip(coordinates, proxy.strides)), base)
        if (base, coordinates) not in self.known:
            self.known[base, coordinates] = self.compute(producer, coordinates)
        return self.known[base, coordinates]

    def compute(self, bsym: BoundSymbol, coordinates: Coordinates) -> Value:
        sym, args, dtype = bsym.sym, bsym.args, bsym.output.dtype
        if sym is prims.full:
            return self.constant(args[1], dtype)
        if sym in HOST_NUMBERS:
            return self.values.at(self.nests.numbers[bsym], Index())
        if sym is prims.iota:
            return self.values.at(None, coordinates[0])
        if sym is prims.copy:
            return self.read(args[0], coordinates)
        if sym is prims.convert:
            value = self.read(args[0], coordinates)
            if value.op == "constant" and value.dtype in HALVES and dtype is torch.float32:
                return self.constant(value.number, dtype)
            return self.values.apply("convert", dtype, value)
        if sym is prims.cat:
            return self._cat(bsym, coordinates)
        if sym is prims.gather:
            return self._gather(args[0], args[1], args[2], coordinates)
        if sym.kind is Kind.REDUCTION:
            return self._unrolled(bsym, coordinates)
        operand_dtype = dtype if sym is prims.where else bsym.inputs[0].dtype
        operands = [
            self.read(arg, coordinates) if isinstance(arg, Proxy) else self.constant(arg, operand_dtype)
            for arg in args
        ]
        return self.values.apply(sym.name, dtype, *operands)

    def _gather(self, source: Proxy, dim: int, indices: Proxy, coordinates: Coordinates) -> Value:
        position = self.read(indices, coordinates)
        for op, bound in (("maximum", 0), ("minimum", source.shape[dim] - 1)):
            position = self.values.apply(op, torch.int64, position, self.constant(bound, torch.int64))
        return self.read(source, _replaced(coordinates, dim, Index.of(Axis(source.shape[dim], position))))

    def _unrolled(self, bsym: BoundSymbol, coordinates: Coordinates) -> Value:
        operand, dims = bsym.args
        choices = [
            [Index(at) for at in range(operand.shape[dim])] if dim in dims else [index]
            for dim, index in enumerate(coordinates)
        ]
        terms = [self.read(operand, point) for point in itertools.product(*choices)]
        if bsym.sym is prims.sum:
            terms.append(self.constant(0, operand.dtype))  # A sum of negative zeros is positive.
        combine = functools.partial(self.values.apply, COMBINERS[bsym.sym.name], operand.dtype)
        return functools.reduce(combine, terms)

    def _cat(self, bsym: BoundSymbol, coordinates: Coordinates) -> Value:
        tensors, dim = bsym.args
        index = coordinates[dim]
        starts = list(itertools.accumulate((tensor.shape[dim] for tensor in tensors), initial=0))
        for tensor, start, end in zip(tensors, starts, starts[1:]):
            if start <= index.offset and index.last < end:
                return self.read(
                    tensor, _replaced(coordinates, dim, Index(index.offset - start, index.terms))
                )
        axis, stride = index.terms[0]
        if axis.value is not None:
            raise _Materialize(bsym.output)
        # A step of `axis` that straddles a border becomes a piece of its own, to be cut along the next axis.
        ahead = [start - index.offset for start in starts if index.offset < start <= index.last]
        cuts = {min((distance + up) // stride, axis.size) for distance in ahead for up in (0, stride - 1)}
        bounds = sorted({0, *cuts, axis.size})
        if len(bounds) == 2:
            bounds.insert(1, axis.size - 1)
        pieces = [
            Index(start, Index.of(Axis(end - start)).terms) for start, end in itertools.pairwise(bounds)
        ]
        raise _Refine(axis, pieces, bsym.output)


def _replaced(coordinates: Coordinates, dim: int, index: Index) -> Coordinates:
    return (*coordinates[:dim], index, *coordinates[dim + 1 :])


def _locate(address: Index, base: Proxy) -> Coordinates:
    """The position in `base` of the element at `address` in its memory."""
    dims = sorted((d for d, size in enumerate(base.shape) if size != 1), key=lambda d: -base.strides[d])
    terms: dict[int, list[tuple[Axis, int]]] = {dim: [] for dim in dims}
    for axis, stride in address.terms:
        dim = next((dim for dim in dims if base.strides[dim] <= stride), None)
        if dim is None or stride % base.strides[dim]:
            raise _Materialize(base)
        step, size = stride // base.strides[dim], base.shape[dim]
        if step * (axis.size - 1) >= size:  # The axis runs over several dimensions.
            inner = size // step
            if inner < 2 or size % step or axis.size % inner or axis.value is not None:
                raise _Materialize(base)
            raise _Refine(axis, [Index.dense([Axis(axis.size // inner), Axis(inner)])], base)
        terms[dim].append((axis, step))
    coordinates, rest = [Index()] * base.ndim, address.offset
    for dim in dims:
        start, rest = divmod(rest, base.strides[dim])
        coordinates[dim] = Index(start, tuple(terms[dim]))
        if coordinates[dim].last >= base.shape[dim]:
            raise _Materialize(base)
    return tuple(coordinates)
