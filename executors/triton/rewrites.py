"""Rewrites of the loop IR for a GPU, where arithmetic is cheap and memory traffic and launches are not."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tracecomp.executors.fusion.loop_ir import (
    Axis,
    Buffer,
    Index,
    Phase,
    Role,
    Statement,
    Store,
    Sweep,
    Value,
    Values,
    operands_first,
    volume,
    weight,
)
from tracecomp.executors.fusion.schedule import Access
from tracecomp.ir.sizes import typical

SUM_EXP = "sum_exp"  # The reduction `sum(exp(value - amax(value)))`. That `amax` stands earlier in the sweep.
_MAX_RECOMPUTED = 64  # values in one expression
_MAX_REPEATS = 4  # How often an element is computed again, where once would do.

Loader = Callable[[Buffer, Index], Value | None]


def all_axes(phase: Phase) -> list[Axis]:
    return list(dict.fromkeys([*phase.rows, *(axis for sweep in phase.sweeps for axis in sweep.axes)]))


def loads(phase: Phase) -> list[Access]:
    return [Access(v.buffer, v.index) for sweep in phase.sweeps for v in sweep.values if v.buffer is not None]


def stores(phase: Phase) -> list[Store]:
    return [store for sweep in phase.sweeps for store in sweep.stores]


def _statements(sweep: Sweep, values: Values, load: Loader) -> list[Statement]:
    """Copied into `values`, so that equal expressions are one object in all sweeps of a phase."""
    new = values.copy(sweep.values, lambda v: (v.buffer and load(v.buffer, v.index)) or (v.buffer, v.index))
    return [replace(statement, value=new[statement.value]) for statement in sweep.statements]


def _phase(rows: Sequence[Axis], sweeps: Iterable[tuple[Sequence[Axis], Sequence[Statement]]]) -> Phase:
    built = [Sweep(axes, operands_first(s.value for s in found), found) for axes, found in sweeps if found]
    return Phase(rows, built)


def forward_stores(phase: Phase) -> Phase:
    """Replaces each load of what an earlier sweep computed by that expression.

    A row that fits in registers then keeps the value, and a longer one computes it again. All that passes
    still hand on are the results of reductions, whose LOCAL buffers get the rows in their index. Writes to
    inputs move to the end, since computing a value again must see the old contents.
    """
    values, rows = Values(), Index.dense(phase.rows)
    known: dict[tuple[Buffer, Index], Value] = {}
    sweeps: list[tuple[Sequence[Axis], list[Statement]]] = []
    writes: dict[bool, list[Statement]] = {True: [], False: []}  # by whether the sweep has axes
    for sweep in phase.sweeps:
        kept: list[Statement] = []
        for each in _statements(sweep, values, lambda buffer, index: known.get((buffer, index))):
            if not isinstance(each, Store):
                kept.append(each)
            elif each.buffer.role is Role.INPUT:
                writes[bool(sweep.axes)].append(each)
            elif each.reduction:
                index = rows if each.buffer.role is Role.LOCAL else each.index
                known[each.buffer, each.index] = values.at(each.buffer, index)
                kept.append(replace(each, index=index))
            else:
                known[each.buffer, each.index] = each.value
                kept += [each] * (each.buffer.role is not Role.LOCAL)
        sweeps.append((sweep.axes, kept))
    if writes[True]:
        next(kept for axes, kept in reversed(sweeps) if axes).extend(writes[True])
    if sweeps[-1][0]:
        sweeps.append(((), []))
    sweeps[-1][1].extend(writes[False])
    return _phase(phase.rows, sweeps)


def recompute_temporaries(phases: Sequence[Phase], overwritten: Collection[Buffer]) -> list[Phase]:
    """Computes a temporary where it is read, if that moves fewer bytes and its sources stay as they are."""
    phases = list(phases)
    for place in range(len(phases)):
        for buffer in dict.fromkeys(store.buffer for store in stores(phases[place])):
            writers = [store for phase in phases for store in stores(phase) if store.buffer is buffer]
            readers = [n for n, phase in enumerate(phases) if any(a.buffer is buffer for a in loads(phase))]
            reading = [phases[number] for number in readers]
            if len(writers) == 1 and _is_worth_recomputing(writers[0], reading, overwritten):
                for number in (place, *readers):
                    phases[number] = _without_buffer(phases[number], writers[0])
    return [phase for phase in phases if phase.sweeps]


def _is_worth_recomputing(store: Store, readers: Sequence[Phase], overwritten: Collection[Buffer]) -> bool:
    buffer, written = store.buffer, Access(store.buffer, store.index)
    if buffer.role is not Role.TEMPORARY or store.reduction:
        return False
    size = typical(buffer.size)
    for phase in readers:
        if size > 1 and weight(all_axes(phase)) > _MAX_REPEATS * size:
            return False
        reads = [access for access in loads(phase) if access.buffer is buffer]
        is_gathered = any(axis.value for access in reads for axis in access.position.axes)
        if is_gathered or any(access.footprint != written.footprint for access in reads):
            return False
    values = operands_first([store.value])
    sources = [(value.buffer, weight(value.axes)) for value in values if value.buffer is not None]
    is_gone = any(source.role is Role.LOCAL or source.memory in overwritten for source, _ in sources)
    if len(values) > _MAX_RECOMPUTED or is_gone:
        return False
    read_again = sum(count * source.dtype.itemsize for source, count in sources) * len(readers)
    return size == 1 or read_again <= size * buffer.dtype.itemsize * (len(readers) + 1)


def _without_buffer(phase: Phase, store: Store) -> Phase:
    values = Values()

    def load(buffer: Buffer, index: Index) -> Value | None:
        if buffer is not store.buffer:
            return None
        moved = {old: Index.of(new) for old, new in zip(store.index.axes, index.axes)}
        new = values.copy(operands_first([store.value]), lambda v: (v.buffer, v.index.substitute(moved)))
        return new[store.value]

    def is_kept(statement: Statement) -> bool:
        return not isinstance(statement, Store) or statement.buffer is not store.buffer

    sweeps = [(sweep.axes, list(filter(is_kept, _statements(sweep, values, load)))) for sweep in phase.sweeps]
    return _phase(phase.rows, sweeps)


def online_softmax(phase: Phase) -> Phase:
    """Moves `sum(exp(x - amax(x)))` into the sweep that finds the maximum, to read a long row once less."""
    sweeps = [(sweep.axes, list(sweep.statements)) for sweep in phase.sweeps]
    maxima: dict[tuple[Value, Buffer | None, Index], list[Statement]] = {}
    for sweep, (_, statements) in zip(phase.sweeps, sweeps):
        for store in sweep.stores:
            if set(store.index.axes) != set(phase.rows):
                continue
            if store.reduction == "amax":
                maxima[store.value, store.buffer, store.index] = statements
            elif store.reduction == "sum" and store.value.op == "exp" and store.value.operands[0].op == "sub":
                operand, shift = store.value.operands[0].operands
                if earlier := maxima.get((operand, shift.buffer, shift.index)):
                    statements.remove(store)
                    earlier.append(Store(store.buffer, store.index, operand, SUM_EXP))
    return _phase(phase.rows, sweeps)


class Partial(NamedTuple):
    """A reduction that was split: `buffer` holds so many `copies` of the results, one after another."""

    store: Store
    buffer: Buffer
    copies: int

    @property
    def results(self) -> int:
        return volume(self.store.index.axes)


def finish_reductions(partials: Sequence[Partial], later: Sequence[Phase]) -> list[Phase]:
    """The phases that follow one with split reductions.

    A reader that is small and pointwise adds up the copies itself, which saves a launch.
    """
    finishers: list[Phase] = []
    absorbed: dict[Phase, list[Partial]] = defaultdict(list)
    for partial in partials:
        store = partial.store
        readers = [phase for phase in later if any(access.buffer is store.buffer for access in loads(phase))]
        is_whole = store.buffer.size == partial.results
        able = [phase for phase in readers if is_whole and _can_absorb(phase, partial, absorbed[phase])]
        for phase in able:
            absorbed[phase].append(partial)
        if store.buffer.role is Role.TEMPORARY and able == readers:
            continue
        index = store.index
        if index.terms == Index.dense(index.axes).terms:  # One long axis takes wider loads.
            index = Index(index.offset, Index.of(Axis(partial.results)).terms)
        result = Values().at(store.buffer, Index.dense(index.axes))
        copy = _phase(index.axes, [((), [Store(store.buffer, index, result)])])
        finishers.append(_absorb(copy, [partial]))
    return finishers + [_absorb(phase, absorbed[phase]) if absorbed[phase] else phase for phase in later]


def _can_absorb(phase: Phase, partial: Partial, others: Sequence[Partial]) -> bool:
    if len(phase.sweeps) > 1 or any(store.reduction for store in stores(phase)):
        return False
    read = {access.position for access in loads(phase) if access.buffer is partial.store.buffer}
    is_gathered = any(axis.value for index in read for axis in index.axes)
    is_small = weight(all_axes(phase)) * len(read) <= _MAX_REPEATS * typical(partial.results)
    return is_small and not is_gathered and all(other.copies == partial.copies for other in others)


def _absorb(phase: Phase, partials: Sequence[Partial]) -> Phase:
    """`phase`, after a first sweep that reduces the copies of each element that it reads."""
    values, rows, copies = Values(), all_axes(phase), Axis(partials[0].copies)
    by_buffer = {partial.store.buffer: partial for partial in partials}
    totals: list[Statement] = []

    def load(buffer: Buffer, index: Index) -> Value | None:
        if buffer not in by_buffer:
            return None
        partial, total = by_buffer[buffer], Buffer(Role.LOCAL, buffer.dtype, 1)
        term = values.at(partial.buffer, Index.combine(0, [(index, 1), (Index.of(copies), partial.results)]))
        totals.append(Store(total, Index.dense(rows), term, partial.store.reduction))
        return values.at(total, Index.dense(rows))

    statements = _statements(phase.sweeps[0], values, load)
    return _phase(rows, [([copies], totals), ((), statements)])
