"""Rewrites of the loop IR for a GPU, where arithmetic is cheap and memory traffic and launches are not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tracecomp.executors.fusion.loop_ir import (
    Axis,
    Buffer,
    Index,
    Pass,
    Role,
    Stage,
    Statement,
    Store,
    Value,
    Values,
    volume,
    weight,
)
from tracecomp.executors.fusion.schedule import Access
from tracecomp.ir.sizes import typical

SUM_EXP = "sum_exp"  # The reduction `sum(exp(value - amax(value)))`. That `amax` stands earlier in the pass.
_MAX_RECOMPUTED = 64  # values in one expression
_MAX_REPEATS = 4  # How often an element is computed again, where once would do.

Loader = Callable[[Buffer, Index], Value | None]


def all_axes(stage: Stage) -> list[Axis]:
    return list(dict.fromkeys([*stage.rows, *(axis for sweep in stage.passes for axis in sweep.axes)]))


def loads(stage: Stage) -> list[Access]:
    return [Access(v.buffer, v.index) for sweep in stage.passes for v in sweep.values if v.buffer is not None]


def stores(stage: Stage) -> list[Store]:
    return [store for sweep in stage.passes for store in sweep.stores]


class _Copier(Values):
    """Copies expressions into one pool, so that equal ones are one object in all passes of a stage."""

    def __init__(self) -> None:
        super().__init__()
        self._gathered: dict[tuple[int, Value], Index] = {}

    def copy(
        self, olds: Iterable[Value], load: Loader | None = None, moved: Mapping[Axis, Index] | None = None
    ) -> dict[Value, Value]:
        """`load` may give a value to stand for a load, and `moved` replaces loop axes."""
        new: dict[Value, Value] = {}
        for old in olds:
            if old.op == "constant":
                new[old] = self.constant(old.number, old.dtype)
            elif old.op not in ("load", "index"):
                new[old] = self.apply(old.op, old.dtype, *[new[operand] for operand in old.operands])
            else:
                gathered = {a: self._position(a.size, new[a.value]) for a in old.index.axes if a.value}
                index = old.index.substitute({**(moved or {}), **gathered})
                found = load(old.buffer, index) if load and old.buffer else None
                new[old] = found or self.at(old.buffer, index)
        return new

    def _position(self, size: int, value: Value) -> Index:
        return self._gathered.setdefault((size, value), Index.of(Axis(size, value)))

    def statements(self, sweep: Pass, load: Loader) -> list[Statement]:
        new = self.copy(sweep.values, load)
        return [replace(statement, value=new[statement.value]) for statement in sweep.statements]


def _needed(results: Iterable[Value]) -> list[Value]:
    """`results` and all that they are made of, operands first."""
    ordered: dict[Value, None] = {}
    stack = list(results)[::-1]
    while stack:
        if missing := [operand for operand in stack[-1].operands if operand not in ordered]:
            stack += reversed(missing)
        else:
            ordered[stack.pop()] = None
    return list(ordered)


def _stage(rows: Sequence[Axis], passes: Iterable[tuple[Sequence[Axis], Sequence[Statement]]]) -> Stage:
    built = [Pass(axes, _needed(s.value for s in found), found) for axes, found in passes if found]
    return Stage(rows, built)


def forward_stores(stage: Stage) -> Stage:
    """Replaces each load of what an earlier pass computed by that expression.

    A row that fits in registers then keeps the value, and a longer one computes it again. All that passes
    still hand on are the results of reductions, whose LOCAL buffers get the rows in their index. Writes to
    inputs move to the end, since computing a value again must see the old contents.
    """
    copier, rows = _Copier(), Index.dense(stage.rows)
    known: dict[tuple[Buffer, Index], Value] = {}
    passes: list[tuple[Sequence[Axis], list[Statement]]] = []
    writes: dict[bool, list[Statement]] = {True: [], False: []}  # by whether the pass has axes
    for sweep in stage.passes:
        kept: list[Statement] = []
        for each in copier.statements(sweep, lambda buffer, index: known.get((buffer, index))):
            if not isinstance(each, Store):
                kept.append(each)
            elif each.buffer.role is Role.INPUT:
                writes[bool(sweep.axes)].append(each)
            elif each.reduction:
                index = rows if each.buffer.role is Role.LOCAL else each.index
                known[each.buffer, each.index] = copier.at(each.buffer, index)
                kept.append(replace(each, index=index))
            else:
                known[each.buffer, each.index] = each.value
                kept += [each] * (each.buffer.role is not Role.LOCAL)
        passes.append((sweep.axes, kept))
    if writes[True]:
        next(kept for axes, kept in reversed(passes) if axes).extend(writes[True])
    if passes[-1][0]:
        passes.append(((), []))
    passes[-1][1].extend(writes[False])
    return _stage(stage.rows, passes)


def recompute_temporaries(stages: Sequence[Stage]) -> list[Stage]:
    """Computes a temporary where it is read, if that moves fewer bytes. No input may be overwritten."""
    stages = list(stages)
    for place in range(len(stages)):
        for buffer in dict.fromkeys(store.buffer for store in stores(stages[place])):
            writers = [store for stage in stages for store in stores(stage) if store.buffer is buffer]
            readers = [n for n, stage in enumerate(stages) if any(a.buffer is buffer for a in loads(stage))]
            if len(writers) == 1 and _is_worth_recomputing(writers[0], [stages[n] for n in readers]):
                for number in (place, *readers):
                    stages[number] = _without_buffer(stages[number], writers[0])
    return [stage for stage in stages if stage.passes]


def _is_worth_recomputing(store: Store, readers: Sequence[Stage]) -> bool:
    buffer, written = store.buffer, Access(store.buffer, store.index)
    if buffer.role is not Role.TEMPORARY or store.reduction:
        return False
    size = typical(buffer.size)
    for stage in readers:
        if size > 1 and weight(all_axes(stage)) > _MAX_REPEATS * size:
            return False
        if any(access.buffer is buffer and access.footprint != written.footprint for access in loads(stage)):
            return False
    values = _needed([store.value])
    sources = [(value.buffer, weight(value.axes)) for value in values if value.buffer is not None]
    if len(values) > _MAX_RECOMPUTED or any(source.role is Role.LOCAL for source, _ in sources):
        return False
    read_again = sum(count * source.dtype.itemsize for source, count in sources) * len(readers)
    return size == 1 or read_again <= size * buffer.dtype.itemsize * (len(readers) + 1)


def _without_buffer(stage: Stage, store: Store) -> Stage:
    copier = _Copier()

    def load(buffer: Buffer, index: Index) -> Value | None:
        if buffer is not store.buffer:
            return None
        moved = {old: Index.of(new) for old, new in zip(store.index.axes, index.axes)}
        return copier.copy(_needed([store.value]), moved=moved)[store.value]

    def is_kept(statement: Statement) -> bool:
        return not isinstance(statement, Store) or statement.buffer is not store.buffer

    passes = [(sweep.axes, list(filter(is_kept, copier.statements(sweep, load)))) for sweep in stage.passes]
    return _stage(stage.rows, passes)


def online_softmax(stage: Stage) -> Stage:
    """Moves `sum(exp(x - amax(x)))` into the pass that finds the maximum, so a long row is read once less."""
    passes = [(sweep.axes, list(sweep.statements)) for sweep in stage.passes]
    maxima: dict[tuple[Value, Buffer | None, Index], list[Statement]] = {}
    for sweep, (_, statements) in zip(stage.passes, passes):
        for store in sweep.stores:
            if set(store.index.axes) != set(stage.rows):
                continue
            if store.reduction == "amax":
                maxima[store.value, store.buffer, store.index] = statements
            elif store.reduction == "sum" and store.value.op == "exp" and store.value.operands[0].op == "sub":
                operand, shift = store.value.operands[0].operands
                if earlier := maxima.get((operand, shift.buffer, shift.index)):
                    statements.remove(store)
                    earlier.append(Store(store.buffer, store.index, operand, SUM_EXP))
    return _stage(stage.rows, passes)


class Partial(NamedTuple):
    """A reduction that was split: `buffer` holds so many `copies` of the results, one after another."""

    store: Store
    buffer: Buffer
    copies: int

    @property
    def results(self) -> int:
        return volume(self.store.index.axes)


def finish_reductions(partials: Sequence[Partial], later: Sequence[Stage]) -> list[Stage]:
    """The stages that follow one with split reductions.

    Where all readers of a result are small and pointwise, they add up the copies, which saves a launch.
    """
    finishers: list[Stage] = []
    absorbed: dict[Stage, list[Partial]] = defaultdict(list)
    for partial in partials:
        store = partial.store
        readers = [stage for stage in later if any(access.buffer is store.buffer for access in loads(stage))]
        is_whole = store.buffer.role is Role.TEMPORARY and store.buffer.size == partial.results
        if is_whole and all(_can_absorb(stage, partial, absorbed[stage]) for stage in readers):
            for stage in readers:
                absorbed[stage].append(partial)
            continue
        index = store.index
        if index.terms == Index.dense(index.axes).terms:  # One long axis takes wider loads.
            index = Index(index.offset, Index.of(Axis(partial.results)).terms)
        result = Values().at(store.buffer, Index.dense(index.axes))
        copy = _stage(index.axes, [((), [Store(store.buffer, index, result)])])
        finishers.append(_absorb(copy, [partial]))
    return finishers + [_absorb(stage, absorbed[stage]) if absorbed[stage] else stage for stage in later]


def _can_absorb(stage: Stage, partial: Partial, others: Sequence[Partial]) -> bool:
    if len(stage.passes) > 1 or any(store.reduction for store in stores(stage)):
        return False
    read = {access.position for access in loads(stage) if access.buffer is partial.store.buffer}
    is_gathered = any(axis.value for index in read for axis in index.axes)
    is_small = weight(all_axes(stage)) * len(read) <= _MAX_REPEATS * typical(partial.results)
    return is_small and not is_gathered and all(other.copies == partial.copies for other in others)


def _absorb(stage: Stage, partials: Sequence[Partial]) -> Stage:
    """`stage`, after a first pass that reduces the copies of each element that it reads."""
    copier, rows, copies = _Copier(), all_axes(stage), Axis(partials[0].copies)
    by_buffer = {partial.store.buffer: partial for partial in partials}
    totals: list[Statement] = []

    def load(buffer: Buffer, index: Index) -> Value | None:
        if buffer not in by_buffer:
            return None
        partial, total = by_buffer[buffer], Buffer(Role.LOCAL, buffer.dtype, 1)
        term = copier.at(partial.buffer, Index.combine(0, [(index, 1), (Index.of(copies), partial.results)]))
        totals.append(Store(total, Index.dense(rows), term, partial.store.reduction))
        return copier.at(total, Index.dense(rows))

    statements = copier.statements(stage.passes[0], load)
    return _stage(rows, [([copies], totals), ((), statements)])
