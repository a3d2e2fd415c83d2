"""The loop IR: what a code generator prints. It names no target.

    for phase in kernel.phases:             one after another
        for each point of phase.rows:       in any order, or at once
            for sweep in phase.sweeps:      one after another
                for each point of sweep.axes:       in any order, or at once
                    sweep.statements, in order

A phase writes each element at most once. A sweep reads only what earlier phases wrote, or earlier sweeps of
the same row. In a phase with one sweep, the division into rows and sweep axes is only advice.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from tracecomp.ir.sizes import typical


@dataclass(eq=False)
class Axis:
    """A loop variable, from 0 to `size` - 1. With a `value` it is no loop, but a position read from data."""

    size: int
    value: Value | None = None  # int64, and already clamped to that range


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def weight(axes: Iterable[Axis]) -> int:
    """`volume`, for judging costs: it is a plain number also where sizes are symbolic."""
    return typical(volume(axes))


class Index(NamedTuple):
    """`offset + sum(axis * stride for axis, stride in terms)`. Strides are positive, largest first."""

    offset: int = 0
    terms: tuple[tuple[Axis, int], ...] = ()

    @staticmethod
    def of(axis: Axis) -> Index:
        return Index(0, ((axis, 1),) if axis.size != 1 else ())

    @staticmethod
    def combine(offset: int, scaled: Iterable[tuple[Index, int]]) -> Index:
        """`offset + sum(index * factor for index, factor in scaled)`."""
        strides: dict[Axis, int] = {}
        for index, factor in scaled:
            if factor:
                offset += index.offset * factor
                for axis, stride in index.terms:
                    strides[axis] = strides.get(axis, 0) + stride * factor
        return Index(offset, tuple(sorted(strides.items(), key=lambda term: -typical(term[1]))))

    @staticmethod
    def dense(axes: Sequence[Axis]) -> Index:
        """Counts the points of `axes`, the last one fastest."""
        return Index(0, tuple((axis, volume(axes[place + 1 :])) for place, axis in enumerate(axes)))

    @property
    def axes(self) -> list[Axis]:
        return [axis for axis, _ in self.terms]

    @property
    def last(self) -> int:
        """The greatest value."""
        return self.offset + sum((axis.size - 1) * stride for axis, stride in self.terms)

    def stride(self, axis: Axis) -> int:
        for other, stride in self.terms:
            if other is axis:
                return stride
        return 0

    def substitute(self, replacements: Mapping[Axis, Index]) -> Index:
        if not any(axis in replacements for axis, _ in self.terms):
            return self
        scaled = [(replacements.get(axis) or Index.of(axis), stride) for axis, stride in self.terms]
        return Index.combine(self.offset, scaled)


class Role(enum.Enum):
    INPUT = "in"  # also written, if it is the destination of a `copy_`
    OUTPUT = "out"
    TEMPORARY = "tmp"  # carries values from one phase to another
    NUMBER = "num"  # one element, passed by value
    LOCAL = "row"  # carries values between the sweeps of one row; its indices hold no row axis


@dataclass(eq=False)
class Buffer:
    role: Role
    dtype: torch.dtype
    size: int  # in elements, from the first one to the last
    name: str = ""
    overlaps: Buffer | None = None  # the first input that this one may share memory with

    @property
    def memory(self) -> Buffer:
        """Different for buffers that cannot overlap."""
        return self.overlaps or self


@dataclass(eq=False)
class Value:
    """One element for each point of `axes`. Equal expressions in a sweep are one object.

    `op` is the name of a pointwise primitive, applied to `operands`, or else:
        "constant"   `number`, which `dtype` holds exactly
        "index"      the value of `index`, as int64
        "load"       `buffer[index]`
    The operands of the last two are the values of the axes in `index` that are read from data.
    A half-precision value is only loaded, selected, converted and stored.
    """

    op: str
    dtype: torch.dtype
    operands: tuple[Value, ...] = ()
    number: Any = None
    buffer: Buffer | None = None
    index: Index = Index()  # noqa: RUF009
    axes: frozenset[Axis] = frozenset()  # the loops that it varies with


def operands_first(
    results: Iterable[Any], operands: Callable[[Any], Iterable[Any]] = attrgetter("operands")
) -> list[Any]:
    """`results` and all that they are made of."""
    ordered: dict[Any, None] = {}
    stack = list(results)[::-1]
    while stack:
        if missing := [operand for operand in operands(stack[-1]) if operand not in ordered]:
            stack += reversed(missing)
        else:
            ordered[stack.pop()] = None
    return list(ordered)


class Values:
    """Makes values, each once. `ordered` lists operands before their users."""

    def __init__(self) -> None:
        self._known: dict[Any, Value] = {}
        self._positions: dict[tuple[int, Value], Index] = {}

    @property
    def ordered(self) -> list[Value]:
        return list(self._known.values())

    def needed_by(self, results: Iterable[Value]) -> list[Value]:
        needed = set(results)
        for value in reversed(self.ordered):
            if value in needed:
                needed.update(value.operands)
        return [value for value in self.ordered if value in needed]

    def copy(
        self, olds: Iterable[Value], locate: Callable[[Value], Value | tuple[Buffer | None, Index]]
    ) -> dict[Value, Value]:
        """`olds` lists operands first. For a load or an index, `locate` gives its new place, or a value."""
        new: dict[Value, Value] = {}
        for old in olds:
            if old.op == "constant":
                new[old] = self.constant(old.number, old.dtype)
            elif old.op not in ("load", "index"):
                new[old] = self.apply(old.op, old.dtype, *[new[operand] for operand in old.operands])
            elif isinstance(place := locate(old), Value):
                new[old] = place
            else:
                keys = {
                    axis: (axis.size, new[axis.value]) for axis in place[1].axes if axis.value is not None
                }
                gathered = {
                    a: self._positions.setdefault(key, Index.of(Axis(*key))) for a, key in keys.items()
                }
                new[old] = self.at(place[0], place[1].substitute(gathered))
        return new

    def constant(self, number: Any, dtype: torch.dtype) -> Value:
        return self._known.setdefault((repr(number), dtype), Value("constant", dtype, number=number))

    def apply(self, op: str, dtype: torch.dtype, *operands: Value) -> Value:
        key = (op, dtype, operands)
        if key not in self._known:
            axes = frozenset[Axis]().union(*[operand.axes for operand in operands])
            self._known[key] = Value(op, dtype, operands, axes=axes)
        return self._known[key]

    def at(self, buffer: Buffer | None, index: Index) -> Value:
        """A load from `buffer`, or with None the index itself."""
        key = (buffer, index)
        if key not in self._known:
            operands = tuple(axis.value for axis in index.axes if axis.value is not None)
            loops = frozenset(axis for axis in index.axes if axis.value is None)
            axes = loops.union(*[operand.axes for operand in operands])
            op, dtype = ("index", torch.int64) if buffer is None else ("load", buffer.dtype)
            self._known[key] = Value(op, dtype, operands, buffer=buffer, index=index, axes=axes)
        return self._known[key]


@dataclass(frozen=True, eq=False)
class Store:
    """`buffer[index] = value`.

    With a `reduction` ("sum", "prod", "amax" or "amin"), the element gets that of `value` over every axis of
    the rows and the sweep that `index` lacks; a LOCAL buffer never reduces row axes. The result is complete
    after the sweep, or after the phase if a row axis is reduced: a column reduction.
    """

    buffer: Buffer
    index: Index
    value: Value
    reduction: str | None = None

    def reduced(self, rows: Sequence[Axis], axes: Sequence[Axis]) -> list[Axis]:
        """Which of the phase's `rows` and the sweep's `axes` are reduced."""
        loops = axes if self.buffer.role is Role.LOCAL else (*rows, *axes)
        return [axis for axis in loops if not self.index.stride(axis)] if self.reduction else []


@dataclass(frozen=True, eq=False)
class Check:
    """If `value` is false anywhere, the kernel runs to its end and then raises `Kernel.errors[error]`."""

    value: Value
    error: int


Statement = Store | Check


@dataclass(frozen=True, eq=False)
class Sweep:
    axes: Sequence[Axis]  # the last is the one to vectorise; with none, the sweep runs once for each row
    values: Sequence[Value]  # all that the statements need, operands first
    statements: Sequence[Statement]

    @property
    def stores(self) -> list[Store]:
        return [statement for statement in self.statements if isinstance(statement, Store)]

    @property
    def accesses(self) -> list[tuple[Buffer, Index]]:
        loads = [(value.buffer, value.index) for value in self.values if value.buffer is not None]
        return loads + [(store.buffer, store.index) for store in self.stores]


@dataclass(frozen=True, eq=False)
class Phase:
    rows: Sequence[Axis]  # outermost in memory first
    sweeps: Sequence[Sweep]
    locals: Sequence[Buffer] = ()


@dataclass(frozen=True, eq=False)
class Kernel:
    inputs: Sequence[Buffer]  # one for each input of the region; offset 0 is the tensor's first element
    outputs: Sequence[Buffer]  # one for each output of the region
    temporaries: Sequence[Buffer]
    phases: Sequence[Phase]
    written: Sequence[int] = ()  # the positions of the inputs that are overwritten
    errors: Sequence[tuple[type[Exception], str]] = field(default=())  # the first that applies is raised
    # For each NUMBER buffer: the input that it comes from, and whether that is a tensor or a Python number.
    numbers: Mapping[Buffer, tuple[Buffer, bool]] = field(default_factory=dict)


@dataclass(frozen=True)
class Limits:
    """What a target wants of a phase with several sweeps. Work that does not fit goes to another phase."""

    min_rows: int = 16  # A phase has at least this many rows,
    max_serial: int = 1 << 16  # or else rows of at most this many points.
    guards_long_rows: bool = False  # Whether symbolic sizes that break this rule get a kernel of their own.
    max_column: int = 1 << 16  # The most results of a column reduction, since each worker has a copy.
    max_strided_row: int = 0  # Rows this short may lie side by side in memory, one in each lane of a vector.
    # Whether every sweep must have the same axes or none, and read a value of an earlier sweep only at the
    # point that wrote it. A LOCAL buffer is then one scalar, or one value for each point of those axes.
    uniform_sweeps: bool = False
    # Whether a little work joins the large phase that reads it, where it can. That saves a launch, but the
    # work is then done row by row, not in vectors.
    fewest_phases: bool = False
    # Whether a later phase may reuse a dead temporary. Not for a target that reorders or rewrites phases.
    reuses_temporaries: bool = True
