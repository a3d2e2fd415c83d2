"""Reads transposed operands a square at a time, where a plain loop would gather them element by element."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from tracecomp.executors.cpu.expressions import MAX_LANES, Code, Lanes
from tracecomp.executors.fusion.loop_ir import Axis, Buffer, Index, Phase, Role, Sweep, Value
from tracecomp.ir.sizes import typical
from tracecomp.ops.dtypes import computed_in


def transposed_axis(phase: Phase, sweep: Sweep) -> Axis | None:
    """A row axis along which lies memory that the vector axis jumps through."""
    for _, index in sweep.accesses:
        if typical(index.stride(sweep.axes[-1])) >= MAX_LANES:
            axis, stride = index.terms[-1]
            if axis in phase.rows and typical(stride) < MAX_LANES <= typical(axis.size):
                return axis
    return None


class Transposer:
    """Every LANES rows, turns the next LANES rows of a tile into `buffers`, which the sweep then reads.

    `across` is the innermost row axis. The loads of `sweep` are redirected in place.
    """

    def __init__(self, sweep: Sweep, across: Axis, span: int) -> None:
        self.along, self.across, self.span = sweep.axes[-1], across, span
        self.line = Axis(MAX_LANES * span)  # where the current row starts in each buffer
        self.sources: dict[Buffer, tuple[Buffer, Index]] = {}
        for value in sweep.values:
            if value.buffer is not None and len(sweep.axes) == 1 and self._is_transposed(value):
                block = Buffer(Role.LOCAL, value.dtype, MAX_LANES * span, f"block{len(self.sources)}")
                self.sources[block] = value.buffer, value.index
                value.buffer, value.index = block, Index(0, ((self.line, 1), (self.along, 1)))

    def _is_transposed(self, value: Value) -> bool:
        is_plain = computed_in(value.dtype) is torch.float32 and not value.operands
        return (
            is_plain and value.index.stride(self.across) == 1 and typical(value.index.stride(self.along)) > 1
        )

    def before_rows(self, code: Code) -> None:
        code.add("u64 first_row = 0, end_row = 0; /* those that the blocks hold */")

    def start_row(self, names: Mapping[Axis, str], code: Code) -> None:
        along = names[self.along]
        with code.block("if (row >= end_row)"):
            code.add(f"i64 n = LESSER({self.across.size} - {names[self.across]}, LANES);")
            code.add("first_row = row, end_row = row + n;")
            for block, (buffer, index) in self.sources.items():
                reading = Lanes({**names, self.along: f"LESSER({along} + k, stop - 1)"}, self.across, "n")
                writing = Lanes({**names, self.line: f"k * {self.span} - start"}, self.along)
                target = Index(0, ((self.line, 1), (self.along, 1)))
                with code.block(f"for (i64 {along} = start; {along} < stop; {along} += LANES)"):
                    code.add("vf32 lines[LANES];")
                    with code.block('_Pragma("GCC unroll 16") for (int k = 0; k < LANES; k++)'):
                        code.add(f"__builtin_prefetch({reading.address(buffer.name, index)} + 32, 0, 2);")
                        code.add(f"lines[k] = {reading.load(buffer.name, buffer.dtype, index)};")
                    code.add("transpose_f32(lines);")
                    with code.block('_Pragma("GCC unroll 16") for (int k = 0; k < LANES; k++)'):
                        code.add(writing.assign(block, target, "lines[k]"))
        code.add(f"i64 {names[self.line]} = (row - first_row) * {self.span} - start;")
