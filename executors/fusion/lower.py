"""Lowers a region to the loop IR: nests, then groups of nests, then a stage for each group."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence

from tracecomp.executors.fusion.loop_ir import (
    Axis,
    Buffer,
    Check,
    Index,
    Kernel,
    Limits,
    Pass,
    Role,
    Stage,
    Statement,
    Store,
    Value,
    Values,
    volume,
)
from tracecomp.executors.fusion.nests import TINY, Nests
from tracecomp.executors.fusion.region import Region
from tracecomp.executors.fusion.schedule import Access, Group, Placed, memory_order, schedule


def lower(region: Region, limits: Limits) -> Kernel:
    nests = Nests(region)
    groups = schedule(nests, limits)
    users: dict[Buffer | None, set[Group]] = defaultdict(set)
    for group in groups:
        for member in group.members:
            for access in member.accesses:
                users[access.buffer].add(group)
    inside = {b for b, found in users.items() if b and b.role is Role.TEMPORARY and len(found) == 1}
    stages = [_StageBuilder(group, inside, limits).build() for group in groups]

    stored = dict.fromkeys(store.buffer for stage in stages for each in stage.passes for store in each.stores)
    temporaries = [buffer for buffer in stored if buffer.role is Role.TEMPORARY]
    for buffers in (nests.inputs, nests.outputs, temporaries, *[stage.locals for stage in stages]):
        for number, buffer in enumerate(buffers):
            buffer.name = f"{buffer.role.value}{number}"
    written = [place for place, buffer in enumerate(nests.inputs) if buffer in stored]
    return Kernel(nests.inputs, nests.outputs, temporaries, stages, written, nests.errors)


class _StageBuilder:
    def __init__(self, group: Group, inside: Collection[Buffer], limits: Limits) -> None:
        self.group, self.inside, self.limits = group, inside, limits
        self.members = group.members
        self.fixed_rows = None if group.rows is None else set(group.rows)
        # A buffer that is only read at the points that wrote it can take any layout, or none.
        stores = {member.store for member in self.members}
        moved = {access.buffer for member in self.members for access in member.loads if access not in stores}
        self.private = {s.buffer for s in stores if s and s.buffer in inside and s.buffer not in moved}
        self.locals: dict[Access | Buffer, Buffer] = {}
        self.layouts: dict[Access, Index] = {}

    def build(self) -> Stage:
        while self._collapse_a_pair():
            pass
        passes: dict[tuple[int, frozenset[Axis]], list[Placed]] = defaultdict(list)
        for member in sorted(self.members, key=lambda member: self.group.levels[member.number]):
            passes[self.group.levels[member.number], frozenset(member.axes)].append(member)
        self.rows = self._choose_rows()
        self.pass_of = {member: key for key, members in passes.items() for member in members}
        built = [self._build_pass(members) for members in passes.values()]
        return Stage(self.rows, [each for each in built if each.statements], list(self.locals.values()))

    def _in_memory(self, members: Sequence[Placed]) -> list[Access]:
        return [a for member in members for a in member.accesses if a.buffer not in self.private]

    def _collapse_a_pair(self) -> bool:
        """Replaces two axes by one, if every index steps through them evenly."""
        axes = list(dict.fromkeys(axis for member in self.members for axis in member.axes))
        accesses = {access for member in self.members for access in member.accesses}
        rows = self.fixed_rows or ()

        def steps_evenly(access: Access, outer: Axis, inner: Axis) -> bool:
            outer_stride, inner_stride = access.position.stride(outer), access.position.stride(inner)
            if access.buffer in self.private:
                return bool(outer_stride) == bool(inner_stride)
            return outer_stride == inner_stride * inner.size

        for outer, inner in itertools.permutations(axes, 2):
            if (
                (outer in rows) == (inner in rows)
                and all(steps_evenly(access, outer, inner) for access in accesses)
                and all((outer in member.axes) == (inner in member.axes) for member in self.members)
            ):
                both = Axis(outer.size * inner.size)
                self.members = [m.substitute({outer: Index(), inner: Index.of(both)}) for m in self.members]
                if self.fixed_rows and inner in rows:
                    self.fixed_rows = self.fixed_rows - {outer, inner} | {both}
                return True
        return False

    def _choose_rows(self) -> list[Axis]:
        largest = max(self.members, key=lambda member: member.volume)
        order = memory_order(largest.axes, self._in_memory(self.members))
        if self.fixed_rows is not None:
            return [axis for axis in order if axis in self.fixed_rows]
        inner = order[order.index(_vector_axis(order)) :] if order else []
        reductions = [member for member in self.members if member.reduces]
        if reductions:
            widest = max(reductions, key=lambda member: member.accesses[-1].elements)
            results = widest.accesses[-1].elements
            # Workers that share a result each need a copy of it, so few results are shared and many are not.
            if results >= (
                self.limits.min_rows if inner[0] in widest.reduced else self.limits.max_column // 4
            ):
                inner += widest.reduced
        return [axis for axis in order if axis not in inner]

    def _pass_axes(self, members: Sequence[Placed]) -> list[Axis]:
        if self.limits.uniform_passes and len(members[0].axes) > len(self.rows):
            members = [member for member in self.members if len(member.axes) > len(self.rows)]
        order = memory_order(members[0].axes, self._in_memory(members))
        order = [axis for axis in order if axis not in self.rows]
        return sorted(order, key=lambda axis: axis is _vector_axis(order))

    def _build_pass(self, members: Sequence[Placed]) -> Pass:
        axes, values = self._pass_axes(members), Values()
        elsewhere = {a for m in self.members if self.pass_of[m] != self.pass_of[members[0]] for a in m.loads}
        at_hand: dict[Access, Value] = {}
        statements: list[Statement] = []
        for member in members:
            statement = member.nest.statement
            value = self._rebuild(member, values, at_hand)
            if isinstance(statement, Check):
                statements.append(Check(value, statement.error))
                continue
            store = member.accesses[-1]
            if not member.reduces:
                at_hand[store] = value
            if store.buffer in self.private:
                if store not in elsewhere:
                    continue
                kept = [axis for axis in axes if store.position.stride(axis)]
                self.layouts[store] = Index.dense(kept)
                self.locals[store] = Buffer(Role.LOCAL, statement.buffer.dtype, volume(kept))
            buffer, index = self._locate(store)
            assert buffer is not None
            statements.append(Store(buffer, index, value, statement.reduction))
        needed = {statement.value for statement in statements}
        for value in reversed(values.ordered):
            if value in needed:
                needed.update(value.operands)
        return Pass(axes, [value for value in values.ordered if value in needed], statements)

    def _rebuild(self, member: Placed, values: Values, at_hand: dict[Access, Value]) -> Value:
        """The value of the member's statement, in the stage's axes."""
        new: dict[Value, Value] = {}
        loads = iter(member.loads)
        for old in member.nest.values:
            if old.op == "constant":
                new[old] = values.constant(old.number, old.dtype)
            elif old.op not in ("load", "index"):
                new[old] = values.apply(old.op, old.dtype, *[new[operand] for operand in old.operands])
            elif (access := next(loads)) in at_hand:
                new[old] = at_hand[access]
            else:
                buffer, index = self._locate(access)
                gathered = {
                    a: Index.of(Axis(a.size, new[a.value])) for a in index.axes if a.value is not None
                }
                new[old] = values.at(buffer, index.substitute(gathered))
        return new[member.nest.statement.value]

    def _locate(self, access: Access) -> tuple[Buffer | None, Index]:
        """Where an access really goes. A buffer that stays inside the stage shrinks to one row's part."""
        buffer, index = access
        if buffer in self.private:
            return self.locals[access], self.layouts[access]
        if buffer is None or buffer not in self.inside:
            return buffer, index
        digits = [(axis, stride) for axis, stride in index.terms if axis in self.rows]

        def shrink(address: int) -> int:
            for axis, stride in digits:
                address = address // (stride * axis.size) * stride + address % stride
            return address

        terms = tuple((axis, shrink(stride)) for axis, stride in index.terms if axis not in self.rows)
        local = self.locals.setdefault(buffer, Buffer(Role.LOCAL, buffer.dtype, 0))
        index = Index(shrink(index.offset), terms)
        local.size = max(local.size, index.last + 1)
        return local, index


def _vector_axis(order: Sequence[Axis]) -> Axis:
    long_enough = [axis for axis in order if axis.size > TINY]
    return (long_enough or order)[-1]
