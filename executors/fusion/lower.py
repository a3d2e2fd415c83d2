"""Lowers a region to the loop IR: nests, then groups of nests, then a phase for each group."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from tracecomp.executors.fusion.loop_ir import (
    Axis,
    Buffer,
    Check,
    Index,
    Kernel,
    Limits,
    Phase,
    Role,
    Statement,
    Store,
    Sweep,
    Value,
    Values,
    volume,
)
from tracecomp.executors.fusion.nests import TINY, Nests
from tracecomp.executors.fusion.region import Region
from tracecomp.executors.fusion.schedule import Access, Group, Placed, memory_order, schedule
from tracecomp.ir import Proxy
from tracecomp.ir.sizes import is_symbolic, typical
from tracecomp.ops import prims

_LARGE = 1 << 17  # elements


def lower(region: Region, limits: Limits) -> Kernel:
    nests = Nests(region)
    groups = schedule(nests, limits)
    users = _users(groups)
    if repeated := _better_repeated(nests, users):
        nests = Nests(region, repeated)
        groups = schedule(nests, limits)
        users = _users(groups)
    carried = {buffer: phases for buffer, phases in users.items() if len(phases) > 1}
    homes = _share_memory(carried) if limits.reuses_temporaries else {buffer: buffer for buffer in carried}
    inside = {buffer for buffer in users if buffer not in homes}
    phases = [_PhaseBuilder(group, inside, homes, limits).build() for group in groups]

    stored = dict.fromkeys(store.buffer for phase in phases for each in phase.sweeps for store in each.stores)
    temporaries = [buffer for buffer in stored if buffer.role is Role.TEMPORARY]
    numbers = {n: (nests.buffers[b.args[0]], b.sym is prims.from_host) for b, n in nests.numbers.items()}
    name_buffers(nests.inputs, nests.outputs, temporaries, numbers, *[phase.locals for phase in phases])
    written = [place for place, buffer in enumerate(nests.inputs) if buffer in stored]
    return Kernel(nests.inputs, nests.outputs, temporaries, phases, written, nests.errors, numbers)


def name_buffers(*groups: Iterable[Buffer]) -> None:
    for buffers in groups:
        for number, buffer in enumerate(buffers):
            buffer.name = f"{buffer.role.value}{number}"


def _users(groups: Sequence[Group]) -> dict[Buffer, list[int]]:
    """The phases that touch each temporary."""
    users: dict[Buffer, list[int]] = defaultdict(list)
    for number, group in enumerate(groups):
        for buffer in dict.fromkeys(access.buffer for member in group.members for access in member.accesses):
            if buffer is not None and buffer.role is Role.TEMPORARY:
                users[buffer].append(number)
    return users


def _better_repeated(nests: Nests, users: Mapping[Buffer, Sequence[int]]) -> set[Proxy]:
    """Large values that went to memory between phases, though made cheaply from at most two large ones."""
    operands: dict[Buffer, set[Buffer]] = defaultdict(set)
    for nest in nests.nests:
        store = nest.statement
        if isinstance(store, Store) and store.buffer in nests.repeatable and len(users[store.buffer]) > 1:
            loaded = [value.buffer for value in nest.values if value.buffer is not None]
            operands[store.buffer].update(
                buffer for buffer in loaded if 4 * typical(buffer.size) > typical(store.buffer.size)
            )
    return {
        nests.repeatable[b] for b, large in operands.items() if typical(b.size) >= _LARGE and len(large) <= 2
    }


def _is_about(size: int, other: int) -> bool:
    return size == other if is_symbolic(size) or is_symbolic(other) else size <= 2 * other <= 4 * size


def _share_memory(users: Mapping[Buffer, Sequence[int]]) -> dict[Buffer, Buffer]:
    """For each temporary, in order of first use, one that no later phase reads and that can hold it."""
    homes: dict[Buffer, Buffer] = {}
    busy_until: dict[Buffer, int] = {}
    for buffer, phases in users.items():
        idle = [home for home, last in busy_until.items() if last < phases[0] and home.dtype is buffer.dtype]
        home = next((home for home in idle if _is_about(home.size, buffer.size)), buffer)
        home.size = max(home.size, buffer.size)
        homes[buffer], busy_until[home] = home, phases[-1]
    return homes


class _PhaseBuilder:
    def __init__(
        self, group: Group, inside: Collection[Buffer], homes: Mapping[Buffer, Buffer], limits: Limits
    ) -> None:
        self.group, self.inside, self.homes, self.limits = group, inside, homes, limits
        self.members = group.members
        self.fixed_rows = None if group.rows is None else set(group.rows)
        # A buffer that is only read at the points that wrote it can take any layout, or none.
        stores = {member.store for member in self.members}
        moved = {access.buffer for member in self.members for access in member.loads if access not in stores}
        self.private = {s.buffer for s in stores if s and s.buffer in inside and s.buffer not in moved}
        self.locals: dict[Access | Buffer, Buffer] = {}
        self.layouts: dict[Access, Index] = {}

    def build(self) -> Phase:
        while self._collapse_a_pair():
            pass
        sweeps: dict[tuple[int, frozenset[Axis]], list[Placed]] = defaultdict(list)
        for member in sorted(self.members, key=lambda member: self.group.levels[member.number]):
            sweeps[self.group.levels[member.number], frozenset(member.axes)].append(member)
        self.rows = self._choose_rows()
        self.sweep_of = {member: key for key, members in sweeps.items() for member in members}
        built = [self._build_sweep(members) for members in sweeps.values()]
        return Phase(self.rows, [each for each in built if each.statements], list(self.locals.values()))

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

    def _sweep_axes(self, members: Sequence[Placed]) -> list[Axis]:
        if self.limits.uniform_sweeps and len(members[0].axes) > len(self.rows):
            members = [member for member in self.members if len(member.axes) > len(self.rows)]
        order = memory_order(members[0].axes, self._in_memory(members))
        order = [axis for axis in order if axis not in self.rows]
        return sorted(order, key=lambda axis: axis is _vector_axis(order))

    def _build_sweep(self, members: Sequence[Placed]) -> Sweep:
        axes, values = self._sweep_axes(members), Values()
        elsewhere = {
            a for m in self.members if self.sweep_of[m] != self.sweep_of[members[0]] for a in m.loads
        }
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
        return Sweep(axes, values.needed_by(statement.value for statement in statements), statements)

    def _rebuild(self, member: Placed, values: Values, at_hand: dict[Access, Value]) -> Value:
        """The value of the member's statement, in the phase's axes."""
        loads = iter(member.loads)
        new = values.copy(
            member.nest.values, lambda _: at_hand.get(load := next(loads)) or self._locate(load)
        )
        return new[member.nest.statement.value]

    def _locate(self, access: Access) -> tuple[Buffer | None, Index]:
        """Where an access really goes. A buffer that stays inside the phase shrinks to one row's part."""
        buffer, index = access
        if buffer in self.private:
            return self.locals[access], self.layouts[access]
        if buffer is None or buffer not in self.inside:
            return buffer and self.homes.get(buffer, buffer), index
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
    long_enough = [axis for axis in order if typical(axis.size) > TINY]
    return (long_enough or order)[-1]
