"""Prints reductions as C.

Along the vector axis, values gather in registers. Along other axes they gather in a *partial* array, of which
each task has its own; tasks' arrays are combined in a fixed order. Long float32 sums spill into float64 at
intervals, so that their error does not grow with their length.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tracecomp.executors.cpu.expressions import (
    MAX_LANES,
    Code,
    Lanes,
    computed,
    constant,
    conversion,
    operation,
)
from tracecomp.executors.fusion.loop_ir import Axis, Index, Role, Store, volume
from tracecomp.executors.fusion.nests import COMBINERS
from tracecomp.ir.sizes import is_symbolic

BLOCK = 2048  # Elements along the vector axis between two spills.
_ROWS_BETWEEN_SPILLS = 64
_ACROSS_LANES = {"sum": "sum", "prod": "prod", "amax": "max", "amin": "min"}


class Array(NamedTuple):
    name: str
    dtype: torch.dtype
    size: int


class Loops(NamedTuple):
    """The loops around a statement."""

    rows: Sequence[Axis]
    axes: Sequence[Axis]
    tiles: Axis | None  # the row axis that counts pieces of the vector axis
    span: int  # the most points of the vector axis that a row has
    start: str
    stop: str


def _may_exceed(count: int, limit: int) -> bool:
    return is_symbolic(count) or count > limit


def _identity(reduction: str, dtype: torch.dtype) -> str:
    if reduction in ("sum", "prod"):
        return constant(int(reduction == "prod"), dtype)
    if dtype.is_floating_point or dtype is torch.bool:
        least, greatest = (0, 1) if dtype is torch.bool else (-math.inf, math.inf)
    else:
        least, greatest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return constant(least if reduction == "amax" else greatest, dtype)


class Reduction:
    """One reducing statement. The sweep calls `enter` and `leave` around each of its loops."""

    def __init__(self, store: Store, number: int, loops: Loops, registers: int) -> None:
        assert store.reduction is not None
        self.store, self.kind, self.dtype, self.loops = store, store.reduction, store.buffer.dtype, loops
        self.vector_axis = loops.axes[-1] if loops.axes else None
        reduced = store.reduced([axis for axis in loops.rows if axis is not loops.tiles], loops.axes)
        if loops.tiles and self.vector_axis in reduced:
            reduced.append(loops.tiles)
        self.is_column = any(axis in reduced for axis in loops.rows)
        # The innermost loops, as far as they are all reduced, need no memory.
        self.depth = len(loops.axes) - len(list(itertools.takewhile(reduced.__contains__, loops.axes[::-1])))
        inner = loops.axes[self.depth :]
        self.outer = [axis for axis in (*loops.rows, *loops.axes[: self.depth]) if axis in reduced]
        scope = (*loops.rows, *loops.axes) if self.is_column else loops.axes
        self.kept = [axis for axis in scope if axis not in reduced and axis is not loops.tiles]

        is_float_sum = self.kind == "sum" and self.dtype.is_floating_point
        self.registers = [f"{self.kind}{number}{letter}" for letter in "abcd"[:registers]] if inner else []
        self.spills_registers = (
            is_float_sum and bool(inner) and _may_exceed(volume(inner[:-1]) * loops.span, 2 * BLOCK)
        )
        self.spills_partial = (
            is_float_sum and not inner and _may_exceed(volume(self.outer), 2 * _ROWS_BETWEEN_SPILLS)
        )
        self.wide = f"wide{number}"
        self.index = Index.dense(self.kept)
        size = volume(self.kept)
        self.in_tile = bool(loops.tiles) and not self.is_column and self.vector_axis in self.kept
        if self.in_tile:  # The array covers one tile.
            self.index = Index.dense([*self.kept[:-1], Axis(loops.span)])
            self.index = Index(0, (*self.index.terms[:-1], (self.kept[-1], 1)))
            size = volume(self.kept[:-1]) * loops.span
        partial_dtype = torch.float64 if is_float_sum and inner else self.dtype
        self.arrays = [Array(f"partial{number}", partial_dtype, size)] if self.outer or not inner else []
        if self.spills_partial:
            self.arrays.append(Array(self.wide, torch.float64, size))

    def _combine(self, dtype: torch.dtype, left: str, right: str) -> str:
        return operation(COMBINERS[self.kind], dtype, left, right)

    def _pointer(self, array: Array) -> str:
        return f"{array.name} - {self.loops.start}" if self.in_tile else array.name

    def _add_to(self, array: Array, lanes: Lanes, value: str) -> str:
        old = lanes.load(self._pointer(array), array.dtype, self.index)
        return lanes.store(
            self._pointer(array), array.dtype, self.index, self._combine(array.dtype, old, value)
        )

    def clear_arrays(self, code: Code) -> None:
        for name, dtype, size in self.arrays:  # Arrays are padded to whole vectors.
            fill = f"store_{computed(dtype)}({name} + k, {_identity(self.kind, dtype)});"
            code.add(f"for (i64 k = 0; k < {size}; k += LANES) {fill}")

    def enter(self, depth: int, code: Code) -> None:
        if depth == 0 and not self.is_column:
            self.clear_arrays(code)
        if depth == self.depth and self.registers:
            starts = ", ".join(f"{name} = {_identity(self.kind, self.dtype)}" for name in self.registers)
            code.add(f"v{computed(self.dtype)} {starts};")
            if self.spills_registers:
                code.add(f"vf64 {self.wide} = splat_f64(0);")

    def accumulate(self, lanes: Lanes, code: Code) -> None:
        value = lanes.values[self.store.value]
        if not self.registers:
            code.add(self._add_to(self.arrays[0], lanes, value))
            return
        value = lanes.or_else(value, self.dtype, _identity(self.kind, self.dtype))
        first, *others = self.registers
        result = self._combine(self.dtype, first, value)
        if not others or lanes.count:
            code.add(f"{first} = {result};")
            return
        # The registers take turns, so that each addition need not wait for the one before.
        moves = " ".join(f"{old} = {new};" for old, new in zip(self.registers, [*others, "next"]))
        code.add(f"{{ v{computed(self.dtype)} next = {result}; {moves} }}")

    def _in_registers(self) -> str:
        text, *others = self.registers
        for other in others:
            text = self._combine(self.dtype, text, other)
        return text

    def spill_registers(self, code: Code) -> None:
        if self.spills_registers:
            code.add(f"{self.wide} += {conversion(self._in_registers(), self.dtype, torch.float64)};")
            code.add(f"{' = '.join(self.registers)} = {constant(0, self.dtype)};")

    def leave(self, depth: int, lanes: Lanes, code: Code) -> None:
        if depth == self.depth and self.registers:
            dtype, text = (
                (torch.float64, self.wide) if self.spills_registers else (self.dtype, self._in_registers())
            )
            text = f"splat_{computed(dtype)}(reduce_{_ACROSS_LANES[self.kind]}_{computed(dtype)}({text}))"
            if self.arrays:
                code.add(self._add_to(self.arrays[0], lanes, conversion(text, dtype, self.arrays[0].dtype)))
            else:
                code.add(
                    lanes.assign(self.store.buffer, self.store.index, conversion(text, dtype, self.dtype))
                )
        if self.spills_partial and depth == max(len(self.loops.axes) - 1, 0):
            self._spill_partial(lanes, code)
        if depth == 0 and self.arrays and not self.is_column:
            self.write_result(lanes, code)

    def _spill_partial(self, lanes: Lanes, code: Code) -> None:
        partial, wide = self.arrays
        is_due = f"({lanes.offset(Index.dense(self.outer))} + 1) % {_ROWS_BETWEEN_SPILLS} == 0"
        with code.block(f"if ({is_due})"), contextlib.ExitStack() as stack:
            lanes = self._sweep(self.loops.axes[-1:], lanes, code, stack, in_row=True)
            value = lanes.load(self._pointer(partial), self.dtype, self.index)
            code.add(self._add_to(wide, lanes, conversion(value, self.dtype, wide.dtype)))
            code.add(lanes.store(self._pointer(partial), self.dtype, self.index, constant(0, self.dtype)))

    def _sweep(
        self, axes: Sequence[Axis], lanes: Lanes, code: Code, stack: contextlib.ExitStack, in_row: bool
    ) -> Lanes:
        """Opens loops over `axes`, the last a vector at a time."""
        if not axes:
            return lanes
        for axis in axes[:-1]:
            name = lanes.names[axis]
            stack.enter_context(code.block(f"for (i64 {name} = 0; {name} < {axis.size}; {name}++)"))
        name = lanes.names[axes[-1]]
        in_row &= axes[-1] is self.vector_axis
        start, stop = (self.loops.start, self.loops.stop) if in_row else ("0", str(axes[-1].size))
        stack.enter_context(code.block(f"for (i64 {name} = {start}; {name} < {stop}; {name} += LANES)"))
        if axes[-1].size % MAX_LANES == 0:
            return Lanes(lanes.names, axes[-1])
        code.add(f"i64 n = LESSER({stop} - {name}, LANES);")
        return Lanes(lanes.names, axes[-1], "n")

    def write_result(self, lanes: Lanes, code: Code) -> None:
        """From the arrays to the buffer. A column reduction reads those of every task, in `scratch`."""
        assert not (self.is_column and self.store.buffer.role is Role.LOCAL)
        dtype = self.arrays[-1].dtype
        with contextlib.ExitStack() as stack:
            if not self.kept:
                stack.enter_context(code.block())
            lanes = self._sweep(self.kept, lanes, code, stack, in_row=not self.is_column)
            code.add(f"v{computed(dtype)} result = {_identity(self.kind, dtype)};")
            for array in self.arrays:
                owner = "scratch[task]." if self.is_column else ""
                part = conversion(
                    lanes.load(owner + self._pointer(array), array.dtype, self.index), array.dtype, dtype
                )
                loop = "for (int task = 0; task < tasks; task++) " if self.is_column else ""
                code.add(f"{loop}result = {self._combine(dtype, 'result', part)};")
            code.add(
                lanes.assign(self.store.buffer, self.store.index, conversion("result", dtype, self.dtype))
            )
