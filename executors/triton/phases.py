"""Prints one phase as the body of a Triton function.

A program holds a tile with one dimension for each axis whose block is wider than 1. It loops over some row
axes, and inside those over the axes of each sweep. A value is computed outside the loops it does not need.
"""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from tracecomp.executors.fusion.loop_ir import Axis, Buffer, Index, Phase, Role, Store, Sweep, Value, volume
from tracecomp.executors.fusion.nests import COMBINERS
from tracecomp.executors.fusion.schedule import Access
from tracecomp.executors.triton.expressions import by_value, constant, conversion, identity, operation
from tracecomp.executors.triton.rewrites import SUM_EXP, Partial, online_softmax
from tracecomp.executors.triton.tiling import Tiling
from tracecomp.ir.sizes import is_symbolic

_AXIS_NAMES = "ijklmnpqrstu"


class PhaseWriter:
    """`lines` read the variable `program`, which counts from 0, and the `buffers` and `sizes` by name."""

    def __init__(self, phase: Phase, tiling: Tiling, errors: Sequence[str], number: int) -> None:
        has_long_rows = any(tiling.looped(sweep.axes) for sweep in phase.sweeps) and len(phase.sweeps) > 1
        self.phase = online_softmax(phase) if has_long_rows else phase
        self.tiling, self.splits, self.errors, self.number = tiling, tiling.splits, errors, number
        self.lines: list[str] = []
        self.buffers: dict[Buffer, None] = {}
        self.sizes: dict[str, int] = {}
        self.partials: list[Partial] = []
        self.has_checks = False
        self.loaded: dict[str, Access] = {}  # by the line that loads it
        self.stored: list[Access] = []

        spare = (f"x{count}" for count in itertools.count())
        self._axes = dict(zip(self.splits, itertools.chain(_AXIS_NAMES, spare)))
        self._dims = [axis for axis, split in self.splits.items() if split.block > 1]
        self._row_loops = tiling.looped(phase.rows)
        indices = [value.index for sweep in phase.sweeps for value in sweep.values]
        indices += [store.index for sweep in phase.sweeps for store in sweep.stores]
        # Counting all points bounds each position, and the copies of a split reduction's results.
        self._is_wide = any(self._reach(i) >= 2**31 for i in {*indices, Index.dense(list(self.splits))})
        self._depth = 0
        self._counter = itertools.count()
        self._names: dict[Value, str] = {}
        self._results: dict[tuple[Buffer | None, Index], str] = {}
        self._accumulators: dict[Store, str] = {}
        self._write()
        self.reads = {access.buffer.memory for access in self.loaded.values() if access.buffer}
        self.writes = {access.buffer.memory for access in self.stored if access.buffer}

    def _add(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    def _assign(self, text: str, stem: str = "v") -> str:
        name = f"{stem}{next(self._counter)}"
        self._add(f"{name} = {text}")
        return name

    # Positions

    def _reach(self, index: Index) -> int:
        """The greatest value of `index`, in masked lanes too."""
        ends = [(self.splits[a].padded if a.value is None else a.size, stride) for a, stride in index.terms]
        return index.offset + sum((end - 1) * stride for end, stride in ends)

    def _widened(self, text: str) -> str:
        return f"tl.cast({text}, tl.int64)" if self._is_wide else text

    def _shape(self, axes: Collection[Axis]) -> str:
        return str([self.splits[axis].block if axis in axes else 1 for axis in self._dims])

    def _locate_program(self) -> None:
        shared = [axis for axis, split in self.splits.items() if split.pieces != 1]
        for place, axis in enumerate(shared):
            below = math.prod(self.splits[inner].pieces for inner in shared[place + 1 :])
            text = "program" + (f" // {below}" if below != 1 else "")
            text += f" % {self.splits[axis].pieces}" if place else ""
            self._add(f"{self._axes[axis]}_piece = {self._widened(text)}")
        for axis, split in self.splits.items():
            if split.steps == 1:
                self._define_axis(axis)

    def _block_number(self, axis: Axis) -> str:
        """Empty if the axis has one block."""
        name, split = self._axes[axis], self.splits[axis]
        step = self._widened(f"{name}_step")
        if split.pieces != 1:
            return f"({name}_piece * {split.steps} + {step})" if split.steps != 1 else f"{name}_piece"
        return step if split.steps != 1 else ""

    def _define_axis(self, axis: Axis) -> None:
        name, split, number = self._axes[axis], self.splits[axis], self._block_number(axis)
        terms = [_scaled(number, split.block)] if number else []
        if split.block > 1:
            spread = ", ".join(":" if dim is axis else "None" for dim in self._dims)
            lanes = self._widened(f"tl.arange(0, {split.block})")
            terms.append(f"{lanes}[{spread}]" if len(self._dims) > 1 else lanes)
        self._add(f"{name} = {' + '.join(terms)}")
        if split.padded == axis.size:
            return
        bound = str(axis.size)
        # As an argument, the outermost size leaves the code the same for many batch sizes.
        is_outermost = axis is next(iter(self.splits)) and not is_symbolic(axis.size)
        if is_outermost and split.steps == 1 and split.pieces != 1:
            bound = f"size{self.number}"
            self.sizes[bound] = axis.size
        self._add(f"{name}_inside = {name} < {bound}")

    def _mask(self, axes: Collection[Axis]) -> str:
        ragged = [axis for axis, split in self.splits.items() if axis in axes and split.padded != axis.size]
        return " & ".join(f"{self._axes[axis]}_inside" for axis in ragged)

    def _offset(self, index: Index) -> str:
        names = [self._axes[axis] if axis.value is None else self._names[axis.value] for axis in index.axes]
        terms = [_scaled(name, stride) for name, (_, stride) in zip(names, index.terms)]
        return " + ".join(terms + [str(index.offset)] * bool(index.offset or not terms))

    def _pointer(self, buffer: Buffer, offset: str) -> str:
        self.buffers[buffer] = None
        if offset == "0":
            return buffer.name
        return f"{buffer.name} + ({offset})" if " " in offset else f"{buffer.name} + {offset}"

    # Values

    def _define(self, values: Iterable[Value], outside: Collection[Axis] = ()) -> None:
        """Computes those of `values` that do not vary with the axes in `outside`."""
        for value in values:
            if value not in self._names and value.axes.isdisjoint(outside):
                result = self._results.get((value.buffer, value.index))
                self._names[value] = result or self._assign(self._expression(value))
                if value.buffer is not None and not result:
                    self.loaded[self.lines[-1].strip()] = Access(value.buffer, value.index)

    def _expression(self, value: Value) -> str:
        if value.op == "constant":
            return constant(value.number, value.dtype)
        if value.op == "index":
            return f"tl.cast({self._offset(value.index)}, tl.int64)"
        if value.buffer is not None:
            return self._load(value.buffer, value)
        operands = [self._names[operand] for operand in value.operands]
        if value.op == "convert":
            return conversion(operands[0], value.operands[0].dtype, value.dtype)
        return operation(value.op, value.operands[-1].dtype, *operands)

    def _load(self, buffer: Buffer, value: Value) -> str:
        pointer, mask = self._pointer(buffer, self._offset(value.index)), self._mask(value.index.axes)
        if buffer.role is Role.NUMBER:
            return by_value(buffer)
        lanes = self._dims[-1] if self._dims else None
        is_row = len(self.phase.sweeps) > 1 and lanes in self.phase.rows
        if lanes and not is_row and value.index.stride(lanes) == 1 and not value.axes >= {*self._dims}:
            # In the tile's shape, a bias gets wide loads and needs no trip through shared memory.
            pointer = f"tl.broadcast_to({pointer}, {self._shape(self._dims)})"
        return f"tl.load({pointer}, {mask})" if mask else f"tl.load({pointer})"

    def _store(self, buffer: Buffer, index: Index, name: str, first: str = "") -> None:
        offset = " + ".join(filter(None, (first, self._offset(index))))
        if self._dims and not any(axis in self._dims for axis in index.axes):
            offset += f" + tl.zeros({self._shape(())}, tl.int64)"  # The value may have the tile's rank.
        self.stored.append(Access(buffer, Index.dense([Axis(buffer.size)]) if first else index))
        arguments = self._pointer(buffer, offset), name, self._mask(index.axes)
        self._add(f"tl.store({', '.join(filter(None, arguments))})")

    # Loops

    def _write(self) -> None:
        self._locate_program()
        with contextlib.ExitStack() as rows:
            for level in range(len(self._row_loops)):
                rows.enter_context(self._level_of_nest(self.phase.sweeps, level))
            for sweep in self.phase.sweeps:
                with contextlib.ExitStack() as inner:
                    for level in range(len(self._row_loops), len(self._loops(sweep))):
                        inner.enter_context(self._level_of_nest([sweep], level))
                    self._body(sweep)

    def _loops(self, sweep: Sweep) -> list[Axis]:
        return self._row_loops + self.tiling.looped(sweep.axes)

    def _level(self, store: Store, sweep: Sweep) -> int:
        """How many loops lie outside the reduction's accumulator. All loops inside it are reduced."""
        kept = [place + 1 for place, axis in enumerate(self._loops(sweep)) if store.index.stride(axis)]
        return max(kept, default=0)

    def _reductions_at(self, sweeps: Sequence[Sweep], level: int) -> list[tuple[Store, Sweep]]:
        found = [(store, sweep) for sweep in sweeps for store in sweep.stores if store.reduction]
        return [pair for pair in found if self._level(*pair) == level]

    @contextlib.contextmanager
    def _level_of_nest(self, sweeps: Sequence[Sweep], level: int) -> Iterator[None]:
        """One loop, with the accumulators that live across it."""
        axis, reductions = self._loops(sweeps[0])[level], self._reductions_at(sweeps, level)
        for sweep in sweeps:
            self._define(sweep.values, outside=self._loops(sweep)[level:])
        for store, sweep in reductions:
            start = 0 if store.reduction == SUM_EXP else identity(str(store.reduction), store.value.dtype)
            shape = self._shape((*self.phase.rows, *sweep.axes))
            self._accumulators[store] = self._assign(constant(start, store.value.dtype, shape), "acc")
        self._add(f"for {self._axes[axis]}_step in range({self.splits[axis].steps}):")
        outside = dict(self._names)
        self._depth += 1
        self._define_axis(axis)
        yield
        self._depth -= 1
        self._names = outside
        for store, sweep in reductions:
            self._finish(store, sweep)

    def _body(self, sweep: Sweep) -> None:
        self._define(sweep.values)
        if any(store.buffer.role is Role.INPUT for store in sweep.stores):
            self._add("tl.debug_barrier()  # Another thread may have yet to read what this one overwrites.")
        # Backwards, so that an online softmax sees the maximum of the terms before the present one.
        for store in reversed(sweep.stores):
            if store in self._accumulators:
                self._accumulate(store, sweep)
        for statement in sweep.statements:
            name = self._names[statement.value]
            if not isinstance(statement, Store):
                self.has_checks, mask = True, self._mask(statement.value.axes)
                holds = f"{name} | (({mask}) == 0)" if mask else name
                self._add(f"tl.device_assert({holds}, {self.errors[statement.error]!a})")
            elif not statement.reduction:
                self._store(statement.buffer, statement.index, name)
        for store, _ in self._reductions_at([sweep], len(self._loops(sweep))):
            self._finish(store, sweep)

    # Reductions

    def _term(self, store: Store, sweep: Sweep) -> str:
        """The value to reduce, with the identity in lanes that lie outside."""
        name, mask = self._names[store.value], self._mask(self.tiling.reduced(store, sweep))
        reduction = "amax" if store.reduction == SUM_EXP else str(store.reduction)
        filler = constant(identity(reduction, store.value.dtype), store.value.dtype)
        return f"tl.where({mask}, {name}, {filler})" if mask else name

    def _maximum_beside(self, store: Store, sweep: Sweep) -> Store:
        found = (other for other in sweep.stores if other.reduction == "amax" and other.value is store.value)
        return next(other for other in found if set(other.index.axes) == set(store.index.axes))

    def _accumulate(self, store: Store, sweep: Sweep) -> None:
        total, term = self._accumulators[store], self._term(store, sweep)
        if store.reduction == SUM_EXP:
            largest = self._accumulators[self._maximum_beside(store, sweep)]
            self._add(f"{total} = fn.add_exp({total}, {largest}, {term})")
        else:
            combiner = COMBINERS[str(store.reduction)]
            self._add(f"{total} = {operation(combiner, store.value.dtype, total, term)}")

    def _finish(self, store: Store, sweep: Sweep) -> None:
        """Reduces across the tile."""
        reduction, dtype = str(store.reduction), store.value.dtype
        reduced = self.tiling.reduced(store, sweep)
        text = self._accumulators.get(store) or self._term(store, sweep)
        if reduction == SUM_EXP:
            maximum = self._maximum_beside(store, sweep)
            shift = f"{self._accumulators[maximum]} - {self._results[maximum.buffer, maximum.index]}"
            reduction, text = "sum", f"{text} * libdevice.exp({shift})"
        elif store not in self._accumulators and not store.value.axes >= {*reduced} & {*self._dims}:
            text = f"tl.broadcast_to({text}, {self._shape(self._dims)})"
        for dim, axis in enumerate(self._dims):
            if axis in reduced:
                text = f"tl.reduce({text}, {dim}, fn.{COMBINERS[reduction]}, keep_dims=True)"
        if reduction == "sum" and dtype.is_floating_point and store not in self._accumulators:
            text += " + 0.0"  # A sum of negative zeros is positive.
        self._store_result(store, sweep, self._assign(text))

    def _store_result(self, store: Store, sweep: Sweep, name: str) -> None:
        """Where programs or outer loops share a result, each writes a copy for a later phase to reduce."""
        dtype, reduced = store.value.dtype, self.tiling.reduced(store, sweep)
        outer = self._loops(sweep)[: self._level(store, sweep)]
        first, count, results = [], 1, volume(store.index.axes)
        for axis in reversed(reduced):
            split = self.splits[axis]
            copies = split.pieces * (split.steps if axis in outer else 1)
            if copies != 1:
                number = self._block_number(axis) if axis in outer else f"{self._axes[axis]}_piece"
                first.append(_scaled(number, count * results))
                count *= copies
        if count != 1:
            buffer = Buffer(Role.TEMPORARY, dtype, count * results, f"part{self.number}_{len(self.partials)}")
            self.partials.append(Partial(store, buffer, count))
            self._store(buffer, Index.dense(store.index.axes), name, " + ".join(first))
            return
        self._results[store.buffer, store.index] = name
        if store.buffer.role is not Role.LOCAL:
            self._store(store.buffer, store.index, name)


def _scaled(name: str, factor: int) -> str:
    return name if factor == 1 else f"{name} * {factor}"
