"""Decides which nests share their loops.

Any one-to-one pairing of equally long axes is a correct way to line two nests up. Shared buffers suggest the
pairing; `_arrange` then works out which axes can be rows and how many sweeps the dependences call for.
"""

from __future__ import annotations

import functools
import graphlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tracecomp.executors.fusion.loop_ir import Axis, Buffer, Index, Limits, Role, Store, volume, weight
from tracecomp.executors.fusion.nests import TINY, Nest, Nests
from tracecomp.ir import layout
from tracecomp.ir.sizes import hint, is_symbolic, typical

_MUCH = 4  # How many times larger a nest is than one that counts as small beside it.


class Access(NamedTuple):
    buffer: Buffer | None  # None where the index itself is the value
    position: Index

    @property
    def elements(self) -> int:
        return weight(axis for axis in self.position.axes if axis.value is None)

    @property
    def footprint(self) -> Hashable:
        """Equal for accesses that touch the same elements."""
        return self.position.offset, tuple((axis.size, stride) for axis, stride in self.position.terms)


@dataclass(frozen=True, eq=False)
class Placed:
    """A nest, expressed in the axes of the group that it is in."""

    number: int
    nest: Nest
    axes: tuple[Axis, ...]
    placement: Mapping[Axis, Index]  # of each of the nest's own axes
    accesses: tuple[Access, ...]  # the store, if there is one, comes last

    @staticmethod
    def of(number: int, nest: Nest) -> Placed:
        accesses = [
            Access(value.buffer, value.index) for value in nest.values if value.op in ("load", "index")
        ]
        if isinstance(nest.statement, Store):
            accesses.append(Access(nest.statement.buffer, nest.statement.index))
        return Placed(number, nest, tuple(nest.axes), {a: Index.of(a) for a in nest.axes}, tuple(accesses))

    @property
    def store(self) -> Access | None:
        return self.accesses[-1] if isinstance(self.nest.statement, Store) else None

    @property
    def loads(self) -> Sequence[Access]:
        return self.accesses[:-1] if self.store else self.accesses

    @property
    def reduces(self) -> bool:
        return isinstance(self.nest.statement, Store) and self.nest.statement.reduction is not None

    @functools.cached_property
    def reduced(self) -> list[Axis]:
        return [axis for axis in self.axes if self.reduces and not self.accesses[-1].position.stride(axis)]

    @functools.cached_property
    def volume(self) -> int:
        return weight(self.axes)

    @functools.cached_property
    def lanes(self) -> list[Axis]:
        """Its innermost axes in memory, which have to stay inside a sweep to be vectorised."""
        order = memory_order(self.axes, self.accesses)
        count = next((n for n in range(1, len(order)) if weight(order[-n:]) > TINY), len(order))
        return order[len(order) - count :]

    def substitute(self, replacements: Mapping[Axis, Index]) -> Placed:
        axes = [new for axis in self.axes for new in (replacements.get(axis) or Index.of(axis)).axes]
        placement = {axis: index.substitute(replacements) for axis, index in self.placement.items()}
        accesses = [Access(buffer, index.substitute(replacements)) for buffer, index in self.accesses]
        return Placed(self.number, self.nest, tuple(axes), placement, tuple(accesses))


def memory_order(axes: Sequence[Axis], accesses: Iterable[Access]) -> list[Axis]:
    """`axes` from outermost to innermost, as the accesses that move the most bytes would have them."""
    weights: Counter[tuple[int, ...]] = Counter()
    for access in accesses:
        if access.buffer is not None:
            is_output = access.buffer.role is Role.OUTPUT  # Scattering costs more than gathering.
            moved = access.elements * access.buffer.dtype.itemsize * (4 if is_output else 1)
            weights[tuple(typical(access.position.stride(axis)) for axis in axes)] += moved
    strides = [pattern for pattern, _ in weights.most_common()]
    return [axes[dim] for dim in layout.memory_order([typical(axis.size) for axis in axes], *strides)]


@dataclass(eq=False)
class Group:
    """The nests of one phase."""

    members: list[Placed]  # in their original order
    levels: dict[int, int]  # Nests with the same level and the same axes share a sweep.
    rows: set[Axis] | None  # None if there is one sweep, which leaves the choice free

    @functools.cached_property
    def volume(self) -> int:
        return max(member.volume for member in self.members)

    @property
    def axes(self) -> list[Axis]:
        return list(dict.fromkeys(axis for member in self.members for axis in member.axes))


class _Dependence(NamedTuple):
    """An access that must come after an earlier nest's. Accesses are named by their place in the nest."""

    access: int
    earlier: int
    earlier_access: int


def _is_small(part: Group | Placed, whole: Group) -> bool:
    return _MUCH * part.volume <= whole.volume


def schedule(nests: Nests, limits: Limits) -> list[Group]:
    """Groups of nests, in an order in which they can run."""
    return _Scheduler(nests, limits).run()


def _factor(members: list[Placed]) -> None:
    """Splits axes wherever another nest's axes divide the same buffer, so that the parts can be paired."""
    borders: dict[Buffer | None, set[int]] = defaultdict(set)

    def note(member: Placed) -> None:
        for buffer, index in member.accesses:
            if buffer is not None:
                borders[buffer].update(
                    b for axis, stride in index.terms for b in (stride, stride * axis.size)
                )

    def find_split(member: Placed) -> dict[Axis, Index] | None:
        for buffer, index in member.accesses:
            for axis, stride in index.terms:
                for border in sorted(borders[buffer], key=typical) if axis.value is None else ():
                    if hint(inner := border // stride) < 1:  # A piece of a `cat` may turn out empty.
                        continue
                    if border % stride == 0 and inner not in (1, axis.size) and axis.size % inner == 0:
                        return {axis: Index.dense([Axis(axis.size // inner), Axis(inner)])}
        return None

    for member in members:
        note(member)
    changed = True
    while changed:
        changed = False
        for place in (*range(len(members)), *reversed(range(len(members)))):
            while split := find_split(members[place]):
                members[place], changed = members[place].substitute(split), True
                note(members[place])


def is_digit(axis: Axis, index: Index) -> bool:
    """Whether `axis` can be read back from the address: `index // stride % axis.size == axis`."""
    stride = index.stride(axis)
    period = stride * axis.size
    if not stride:
        return False
    below = [(other, step) for other, step in index.terms if other is not axis and step % period]
    return Index(index.offset % period, tuple(below)).last < stride


def _aligned(first: Access, second: Access) -> list[Axis]:
    """The axes along which the two accesses can meet only at equal positions."""
    if first.buffer is not second.buffer:
        return []
    one, other = first.position, second.position
    if one == other:
        return one.axes
    shared = [axis for axis, stride in one.terms if other.stride(axis) == stride]
    return [axis for axis in shared if is_digit(axis, one) and is_digit(axis, other)]


class _Scheduler:
    def __init__(self, nests: Nests, limits: Limits) -> None:
        self.limits = limits
        self.members = [Placed.of(number, nest) for number, nest in enumerate(nests.nests)]
        _factor(self.members)
        self.dependences = self._find_dependences()
        self.dependents: list[list[int]] = [[] for _ in self.members]
        for number, found in enumerate(self.dependences):
            for dependence in found:
                self.dependents[dependence.earlier].append(number)
        self.group_of = [Group([member], {member.number: 0}, None) for member in self.members]

    def _find_dependences(self) -> list[list[_Dependence]]:
        writers: dict[Buffer | None, list[Placed]] = defaultdict(list)
        readers: dict[Buffer, list[tuple[int, int]]] = defaultdict(list)  # of the inputs' memory
        result = []
        for member in self.members:
            found = []
            for place, access in enumerate(member.loads):
                candidates = writers[access.buffer]
                exact = [writer for writer in candidates if writer.accesses[-1].footprint == access.footprint]
                found += [_Dependence(place, writer.number, -1) for writer in exact or candidates]
                if access.buffer and access.buffer.role is Role.INPUT:
                    readers[access.buffer.memory].append((member.number, place))
            stored = member.store.buffer if member.store else None
            if stored and stored.role is Role.INPUT:
                found += [_Dependence(-1, *reader) for reader in readers[stored.memory]]
            elif stored:
                writers[stored].append(member)
            result.append(found)
        return result

    def run(self) -> list[Group]:
        """Large nests choose first, since a small one costs little on its own but could spoil their rows."""
        latest: dict[Buffer, list[int]] = defaultdict(list)  # the nests that have swept each buffer
        for member in sorted(self.members, key=lambda member: -member.volume):
            linked = sorted({each.earlier for each in self.dependences[member.number]}, reverse=True)
            linked.sort(key=lambda number: -self.group_of[number].volume)
            swept = [a.buffer for a in member.accesses if a.buffer and _MUCH * a.elements > member.volume]
            if self.limits.fewest_phases:
                linked += [
                    n for n in self.dependents[member.number] if self.members[n].volume > member.volume
                ]
            siblings = [number for buffer in swept for number in latest[buffer][:-3:-1]]
            tried = set()
            for number in linked + siblings:
                group, other = self.group_of[member.number], self.group_of[number]
                worthwhile = not _is_small(other, group) and (number in linked or not _is_small(group, other))
                if worthwhile and other is not group and other not in tried:
                    tried.add(other)
                    self._try_merge(other, group)
            for buffer in swept:
                latest[buffer].append(member.number)
        graph = {group: self._predecessors(group) for group in dict.fromkeys(self.group_of)}
        return list(graphlib.TopologicalSorter(graph).static_order())

    def _predecessors(self, group: Group) -> list[Group]:
        found = [d.earlier for member in group.members for d in self.dependences[member.number]]
        return [other for other in dict.fromkeys(self.group_of[n] for n in found) if other is not group]

    def _successors(self, group: Group) -> list[Group]:
        return [
            self.group_of[number] for member in group.members for number in self.dependents[member.number]
        ]

    def _between(self, first: Group, second: Group) -> list[Group]:
        """The other groups that have to run after one of the two and before the other."""

        def reachable(neighbours: Callable[[Group], list[Group]]) -> set[Group]:
            found, pending = {first, second}, [first, second]
            while pending:
                new = set(neighbours(pending.pop())) - found
                found |= new
                pending += new
            return found - {first, second}

        groups = reachable(self._predecessors) & reachable(self._successors)
        return sorted(groups, key=lambda group: group.members[0].number)

    def _try_merge(self, host: Group, guest: Group) -> None:
        between = self._between(host, guest)
        if not all(_is_small(group, host) and _is_small(group, guest) for group in between):
            return
        if len(guest.members) > len(host.members):
            host, guest = guest, host
        merged = host
        for group in (guest, *between):
            pairing = self._pair_axes(merged, group)
            members = merged.members + [member.substitute(pairing) for member in group.members]
            merged = Group(sorted(members, key=lambda member: member.number), {}, None)
        merged = self._arrange(merged.members)
        if merged.rows is None or self._is_good(merged, merged.rows, (host, guest)):
            for member in merged.members:
                self.group_of[member.number] = merged

    def _pair_axes(self, host: Group, guest: Group) -> dict[Axis, Index]:
        by_buffer: dict[Buffer | None, dict[Access, None]] = defaultdict(dict)
        for member in host.members:
            for access in member.accesses:
                by_buffer[access.buffer][access] = None
        stored = {member.store.buffer for member in (*host.members, *guest.members) if member.store}
        accesses = [access for member in guest.members for access in member.accesses if access.buffer]
        accesses.sort(key=lambda access: (access.buffer not in stored, -access.elements))
        candidates = [
            (axis, other)
            for access in accesses
            for known in by_buffer[access.buffer]
            for axis, stride in access.position.terms
            for other, other_stride in known.position.terms
            if stride == other_stride
        ]
        candidates += [(axis, other) for axis in reversed(guest.axes) for other in reversed(host.axes)]
        pairs: dict[Axis, Axis] = {}
        for axis, other in candidates:
            are_loops = axis.value is None and other.value is None
            if are_loops and axis.size == other.size and axis not in pairs and other not in pairs.values():
                pairs[axis] = other
        return {axis: Index.of(other) for axis, other in pairs.items()}

    def _arrange(self, members: list[Placed]) -> Group:
        by_number = {member.number: member for member in members}
        rows = set(members[0].axes).intersection(*[member.axes for member in members])
        levels = dict.fromkeys(by_number, 0)
        for member in members:
            for place, number, earlier_place in self.dependences[member.number]:
                if earlier := by_number.get(number):
                    access, earlier_access = member.accesses[place], earlier.accesses[earlier_place]
                    rows.intersection_update(_aligned(access, earlier_access))
                    same_point = access == earlier_access and set(member.axes) == set(earlier.axes)
                    waits = not same_point or (earlier.reduces and earlier_place == -1)
                    levels[member.number] = max(levels[member.number], levels[number] + waits)
        if not any(levels.values()) and all(len(member.axes) == len(rows) for member in members):
            return Group(members, levels, None)
        group = Group(members, levels, rows)
        large = [member for member in members if not _is_small(member, group)]
        length = volume(axis for axis in group.axes if axis not in rows)
        are_short = not is_symbolic(length) and length <= self.limits.max_strided_row
        if not (are_short and any(member.reduces and rows.isdisjoint(member.reduced) for member in large)):
            rows.difference_update(axis for member in large for axis in member.lanes)
        return group

    def _is_good(self, group: Group, rows: Collection[Axis], parts: Sequence[Group]) -> bool:
        count, limits = weight(rows), self.limits
        largest = max(group.members, key=lambda member: member.volume)
        measure = volume if limits.guards_long_rows else weight
        length = measure(axis for axis in largest.axes if axis not in rows)
        if length > limits.max_serial and measure(rows) < limits.min_rows:
            return False
        smaller, larger = sorted(parts, key=lambda part: part.volume)
        if larger.rows is not None and _is_small(smaller, larger) and count < weight(larger.rows):
            return False  # Longer rows would fall out of the cache, for little gain.
        columns = [member for member in group.members if any(axis in rows for axis in member.reduced)]
        if any(_is_small(each, group) or each.accesses[-1].elements > limits.max_column for each in columns):
            return False
        return not limits.uniform_sweeps or self._is_uniform(group, rows)

    def _is_uniform(self, group: Group, rows: Collection[Axis]) -> bool:
        by_number = {member.number: member for member in group.members}
        counts = (len(rows), len(group.axes))
        for member in group.members:
            if len(member.axes) not in counts:
                return False
            for place, number, earlier_place in self.dependences[member.number]:
                access = member.accesses[place]
                if number in by_number:
                    same_point = access == by_number[number].accesses[earlier_place]
                    partial = by_number[number].reduces and earlier_place == -1
                    if not same_point or len(access.position.terms) not in counts[: 1 if partial else 2]:
                        return False
        return True
