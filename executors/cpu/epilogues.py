"""Finds the pointwise work that can finish an anchor's result while it is in the cache, and prints it as C.

The result is seen as a matrix in memory order. So is each other operand, with strides that may be 0.
"""

import heapq
import itertools
import math
from collections.abc import Container
from typing import Any, NamedTuple

import torch

from tracecomp.executors.cpu.expressions import Code, computed, constant, operation
from tracecomp.executors.fusion.nests import cost_of
from tracecomp.ir import BoundSymbol, Effect, Kind, Proxy, Shape, Size, Trace, Uses, layout
from tracecomp.ir.sizes import hint
from tracecomp.ops import prims

_VIEWS = (prims.reshape, prims.permute, prims.expand, prims.alias)  # They start where their operand does.
_MOST_STEPS = 48
_MOST_DEPTH = 6  # of a computation on vectors of columns, such as a batch norm's factor


class Graph:
    """A trace, as seen from an anchor."""

    def __init__(self, trace: Trace) -> None:
        self.steps = trace.bound_symbols
        self.uses = Uses(self.steps, trace.outputs)
        self._writes = list(itertools.accumulate(Effect.WRITES in bsym.effects for bsym in self.steps))
        self.in_memory = set(trace.outputs)  # whatever is fused
        for bsym in reversed(self.steps):
            passes_on = bsym.sym.kind is Kind.VIEW or bsym.sym in (prims.cat, prims.copy)
            if bsym.sym.kind is Kind.CALL or (passes_on and bsym.output in self.in_memory):
                self.in_memory.update(bsym.inputs)

    def can_join(self, place: int, anchor: int) -> bool:
        """A region runs at one place, so no write may come between its steps."""
        return place < len(self.steps) and self._writes[place] == self._writes[anchor]

    def maker(self, proxy: Proxy, anchor: int) -> BoundSymbol | None:
        place = self.uses.made_at.get(proxy)
        return self.steps[place] if place is not None and self.can_join(place, anchor) else None

    def base(self, proxy: Proxy, anchor: int, copied: list[BoundSymbol]) -> Proxy:
        """What `proxy` is a view of. The views are added to `copied`."""
        while (bsym := self.maker(proxy, anchor)) and bsym.sym in _VIEWS:
            copied.append(bsym)
            proxy = bsym.args[0]
        return proxy

    def is_at_hand(self, proxy: Proxy, anchor: int) -> bool:
        """Whether reading it is cheap. Otherwise its reader had better join the region that makes it."""
        base = self.base(proxy, anchor, [])
        maker = self.maker(base, anchor)
        is_made = (
            not maker or maker.sym.kind in (Kind.CALL, Kind.VIEW, Kind.FACTORY) or base in self.in_memory
        )
        return is_made or base.nbytes < proxy.nbytes


def _is_simple(bsym: BoundSymbol) -> bool:
    if bsym.sym.kind is not Kind.POINTWISE or prims.PRIMITIVES.get(bsym.sym.name) is not bsym.sym:
        return False
    plain = all(p.dtype in (torch.float32, torch.bool) for p in (*bsym.inputs, bsym.output))
    return plain and bsym.sym not in (prims.copy, prims.convert)


def _as_matrix(operand: Proxy, like: Proxy, matrix: Shape) -> Shape | None:
    order = layout.memory_order(like.shape, like.strides)
    shape, strides = ([sizes[dim] for dim in order] for sizes in (operand.shape, operand.strides))
    ends = itertools.accumulate(reversed(shape), lambda inner, size: inner * size)
    if not any(layout.same_shape((end,), matrix[1:]) for end in ends):  # A dimension straddles the rows.
        return (matrix[1], 1) if layout.same_layout(like.shape, like.strides, operand.strides) else None
    found = layout.view_strides(shape, strides, matrix)
    return found if found and type(found[1]) is int and found[1] <= 1 else None


def find_chain(graph: Graph, anchor: int, matrix: Shape, taken: Container[BoundSymbol]) -> list[BoundSymbol]:
    """The longest run of steps after the anchor that leaves one value, which has to be in memory anyway."""
    result = graph.steps[anchor].outputs[0]
    values, chain, best = {result}, list[BoundSymbol](), 0
    readers = list(graph.uses.read_at[result])
    while readers and graph.can_join(place := readers[0], anchor) and len(chain) < _MOST_STEPS:
        bsym = graph.steps[place]
        if _is_simple(bsym) and bsym not in taken:
            out = bsym.output
            fits = all(
                layout.same_layout(out.shape, p.strides, out.strides)
                if p in values
                else graph.is_at_hand(p, anchor) and _as_matrix(p, out, matrix)
                for p in bsym.inputs
            )
        else:
            fits = bsym.sym in _VIEWS and bsym.sym is not prims.expand
        if not fits:
            break
        while readers and readers[0] == place:
            heapq.heappop(readers)
        chain.append(bsym)
        values.add(bsym.output)
        is_kept = bsym.output in graph.in_memory and bsym.output.dtype is torch.float32
        if is_kept and not readers and bsym.sym.kind is Kind.POINTWISE:
            best = len(chain)
        for reader in graph.uses.read_at.get(bsym.output, ()):
            heapq.heappush(readers, reader)
    return chain[:best]


class Epilogue(NamedTuple):
    source: str  # defines `epilogue`, an `epilogue_function` of products.h
    operands: list[tuple[Proxy, Size]]  # each with the stride of its rows
    copied: list[BoundSymbol]  # the steps outside the chain that it computes too


def write_epilogue(graph: Graph, anchor: int, matrix: Shape, chain: list[BoundSymbol]) -> Epilogue:
    operands: list[tuple[Proxy, Size]] = []
    copied: list[BoundSymbol] = []
    head: list[str] = []
    each_column: list[str] = []
    each_row: list[str] = []  # in which @ stands for a letter, one for each row that is worked on at once
    numbers = itertools.count()

    def define(lines: list[str], dtype: torch.dtype, text: str) -> str:
        name = f"v{next(numbers)}{'@' if lines is each_row else ''}"
        lines.append(f"v{computed(dtype)} {name} = {text};")
        return name

    def apply(lines: list[str], bsym: BoundSymbol, name_of: Any) -> str:
        op, dtype, bound = bsym.sym.name, bsym.inputs[-1].dtype, bsym.args[-1]
        names = [name_of(arg) if isinstance(arg, Proxy) else constant(arg, dtype) for arg in bsym.args]
        if op in ("maximum", "minimum") and not isinstance(bound, Proxy) and not math.isnan(bound):
            op, names = "at_least" if op == "maximum" else "at_most", names[::-1]
        return define(lines, bsym.output.dtype, operation(op, dtype, *names))

    def read(proxy: Proxy, row: Size, column: int, depth: int = 0) -> str:
        base = graph.base(proxy, anchor, copied)
        maker, by_rows = graph.maker(base, anchor), type(row) is not int or row != 0
        if maker and maker.sym is prims.full:
            copied.append(maker)
            return constant(maker.args[1], base.dtype)
        long = [dim for dim, size in enumerate(base.shape) if hint(size) != 1]
        if maker and _is_simple(maker) and not by_rows and len(long) == column and depth < _MOST_DEPTH:
            steps = {p: p.strides[long[0]] if long else 0 for p in (*maker.inputs, base)}
            if all(type(step) is int and step <= 1 for step in steps.values()):
                copied.append(maker)
                return apply(each_column, maker, lambda p: read(p, 0, steps[p], depth + 1))
        graph.in_memory.add(base)
        at, kind = 2 * len(operands), computed(base.dtype)
        operands.append((base, row))
        element = "boolean" if base.dtype is torch.bool else kind
        start = f" + row * row{at}" * by_rows + " + column" * column
        head.extend([f"i64 row{at} = operands[{at + 1}];"] * by_rows)
        head.append(f"const {element} *in{at} = ({element} *)operands[{at}]{start};")
        address = f"in{at}" + f" + i@ * row{at}" * by_rows + " + j" * column
        load = f"load_{kind}_splat({address})" if not column else _load(kind, address)
        return define(each_row if by_rows else each_column, base.dtype, load)

    result = graph.steps[anchor].outputs[0]
    names = {result: define(each_row, result.dtype, _load("f32", "block + i@ * block_row + j"))}
    for bsym in chain:
        out = bsym.output

        def name_of(proxy: Proxy, out: Proxy = out) -> str:
            return names.get(proxy) or read(proxy, *_as_matrix(proxy, out, matrix))  # type: ignore[misc]

        names[out] = names[bsym.args[0]] if bsym.sym in _VIEWS else apply(each_row, bsym, name_of)
    each_row.append(f"store_some(block + i@ * block_row + j, {names[chain[-1].output]}, n);")
    # A processor cannot overlap long iterations by itself.
    letters = "abcd" if any(cost_of(b.sym.name) > 1 for b in chain if b.sym not in _VIEWS) else "ab"
    code = Code()
    code.add('#include "vector.h"', "")
    parameters = "const i64 *operands, f32 *block, i64 block_row, i64 row, i64 rows, i64 column, i64 columns"
    with code.block(f"void epilogue({parameters})"):
        code.add(*head)
        with code.block("for (i64 j = 0, n = columns; n > 0; j += LANES, n -= LANES)"):
            code.add(*each_column)
            with code.block(f"for (i64 i = 0; i < rows; i += {len(letters)})"):
                # Past the end the last row is repeated, which is harmless since all loads precede the stores.
                code.add(*[f"i64 i{x} = LESSER(i + {at}, rows - 1);" for at, x in enumerate(letters)])
                code.add(*[line.replace("@", letter) for line in each_row for letter in letters])
    return Epilogue("\n".join(code.lines) + "\n", operands, copied)


def _load(kind: str, address: str) -> str:
    return f"load_some({address}, n)" if kind == "f32" else f"load_{kind}_n({address}, LESSER(n, LANES))"
