"""Launch shapes: how each axis of a phase is divided among programs, loop steps and the lanes of a tile.

The choice depends on the phase alone and not on the device, so sums are taken in one order everywhere.
A symbolic axis gets a fixed block, and its numbers of steps and pieces are worked out at each launch.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tracecomp.executors.fusion.loop_ir import Axis, Phase, Role, Store, Sweep, volume, weight
from tracecomp.executors.fusion.schedule import Access, memory_order
from tracecomp.executors.triton.rewrites import all_axes, loads, stores
from tracecomp.ir.sizes import is_symbolic, lesser, typical

MAX_COLUMN = 8192  # The longest row that stays in registers beside the accumulators of column reductions,
MAX_ROW = 16384  # and without them.
MAX_STRIDED_ROW = 512  # A tile holds several such rows side by side.
MIN_ROWS = 128  # With a program for each, so many rows fill an H100's 132 multiprocessors, or nearly.
_WARP = 32
_MAX_WARPS = 16
_LOAD_BYTES = 16
_ENOUGH_PROGRAMS = 512  # a few for each multiprocessor of the largest GPUs
_FEW_STEPS = 8  # A loop this short takes less time than the launch that would finish a split reduction.
_LEAST_PER_COPY = 16  # Each copy of a split reduction's results covers so many terms, to bound their traffic.
_LINE = 128  # elements: a run of memory that is read at full speed
_TRANSPOSE_SIDE = 64
_FEW_POINTS = 1 << 15  # A launch this small is bound by latency, not by bandwidth.


class Tuning(NamedTuple):
    """Factors on what the heuristics choose. Each is a power of two."""

    warps: float = 1
    per_thread: int = 1


@dataclass
class Split:
    """A position on an axis is `(piece * steps + step) * block + lane`. Each piece is another program's."""

    size: int
    block: int = 1
    steps: int = 1
    shares: int | None = None  # the number of pieces, once it is looped over

    @property
    def blocks(self) -> int:
        return _divide_up(self.size, self.block)

    @property
    def pieces(self) -> int:
        return self.blocks if self.shares is None else self.shares

    @property
    def padded(self) -> int:
        return self.pieces * self.steps * self.block


def _divide_up(total: int, part: int) -> int:
    return (total + part - 1) // part


def _power_of_two(size: int) -> int:
    return 1 << ((max(typical(size), _WARP) if is_symbolic(size) else size) - 1).bit_length()


def launch_warps(tilings: Sequence["Tiling"]) -> int:
    """A small launch spreads its tiles over more threads, which also makes its code shorter."""
    points = sum(tiling.programs * tiling.tile for tiling in tilings)
    if not is_symbolic(points) and points <= _FEW_POINTS:
        return min(max(max(tiling.tile for tiling in tilings) // _WARP, 1), _MAX_WARPS)
    return max(tiling.warps for tiling in tilings)


class Tiling:
    def __init__(self, phase: Phase, tuning: Tuning) -> None:
        self.phase, self.tuning = phase, tuning
        accesses = [*loads(phase), *[Access(store.buffer, store.index) for store in stores(phase)]]
        accesses = [a for a in dict.fromkeys(accesses) if a.buffer and a.buffer.role is not Role.LOCAL]
        self.axes = memory_order(all_axes(phase), accesses)
        self.splits = {axis: Split(axis.size) for axis in self.axes}  # outermost in memory first
        most = max((access.elements for access in accesses), default=1)
        self.large = [access for access in accesses if 4 * access.elements >= most]
        lanes = self.axes[-1:]
        widths = [a.buffer.dtype.itemsize for a in accesses if a.buffer and lanes == _unit_stride(a)]
        self.per_thread = _LOAD_BYTES // min([4, *widths]) * tuning.per_thread
        self._choose_splits()
        self.warps = min(max(self.tile // (_WARP * self.per_thread), 1), _MAX_WARPS)

    @property
    def programs(self) -> int:
        return math.prod(split.pieces for split in self.splits.values())

    @property
    def tile(self) -> int:
        return math.prod(split.block for split in self.splits.values())

    def looped(self, axes: Sequence[Axis]) -> list[Axis]:
        return [axis for axis, split in self.splits.items() if axis in axes and split.steps != 1]

    def reduced(self, store: Store, sweep: Sweep) -> list[Axis]:
        loops = (*self.phase.rows, *sweep.axes)
        return [axis for axis in self.axes if axis in loops and not store.index.stride(axis)]

    def _choose_splits(self) -> None:
        found = [(store, sweep) for sweep in self.phase.sweeps for store in sweep.stores if store.reduction]
        found.sort(key=lambda pair: -weight(pair[0].index.axes))  # Copies of many results cost most.
        reductions = [self.reduced(store, sweep) for store, sweep in found]
        if len(self.phase.sweeps) > 1:
            self._whole_rows(reductions)
        elif reductions:
            self._reduction(reductions)
        else:
            self._transposes()
            self._grow(self.axes, self._elements(4))

    def _elements(self, warps: int) -> int:
        """The size of a tile that gives each thread of so many warps one full load."""
        return min(int(warps * self.tuning.warps), _MAX_WARPS) * _WARP * self.per_thread

    def _grow(self, axes: Sequence[Axis], tile: int) -> None:
        """Widens blocks, innermost first, until the tile has that size or covers `axes`."""
        for axis in reversed(axes):
            split = self.splits[axis]
            block = split.block * max(tile // self.tile, 1)
            if len(self.axes) > 1 or not is_symbolic(axis.size):
                block = min(_power_of_two(axis.size), block)
            divisor = block
            while axis.size % divisor != 0:
                divisor //= 2
            if axis is not axes[0] and max(_LINE, split.block) <= divisor < block:
                block = divisor  # No lane is idle, and the next axis fills the tile.
            split.block = block

    def _transposes(self) -> None:
        """Makes the tile square if a large operand is contiguous along another axis than the rest."""
        for access in self.large:
            across = _unit_stride(access)
            if across and across[0] in self.axes[:-1] and access.position.stride(self.axes[-1]):
                self._grow(self.axes[-1:], _TRANSPOSE_SIDE)
                self._grow(across, self.tile * _TRANSPOSE_SIDE)
                return

    def _reduction(self, reductions: Sequence[list[Axis]]) -> None:
        self._transposes()
        tile = self._elements(8)
        for reduced in reductions:
            if self.axes[-1] not in reduced:  # Neighbours in memory go to different results.
                self._grow(self.axes[self.axes.index(reduced[-1]) + 1 :], _LINE)
                self._grow(reduced, tile)
        self._grow(reductions[0], tile)
        self._grow(self.axes, tile // 2)
        self._share_out(reductions[0])

    def _whole_rows(self, reductions: Sequence[list[Axis]]) -> None:
        rows = [axis for axis in self.axes if axis in self.phase.rows]
        inner = [axis for axis in self.axes if axis not in rows]
        columns = [found for reduced in reductions if (found := [axis for axis in reduced if axis in rows])]
        length = math.prod(_power_of_two(axis.size) for axis in inner)
        if rows and self.axes[-1] is rows[-1]:
            self._grow(rows[-1:], min(max(MAX_COLUMN // length, _LOAD_BYTES), _LINE // 2))
        length *= self.tile
        if length <= (MAX_COLUMN if columns else MAX_ROW) and not is_symbolic(volume(inner)):
            for axis in inner:
                self.splits[axis].block = _power_of_two(axis.size)
            self._grow(rows, self._elements(8 if columns else 4))
        else:
            self._grow(inner, self._elements(16 if weight(rows) < 2 * _ENOUGH_PROGRAMS else 8))
            self._loop(inner, pieces=1)
        if columns:
            self._share_out(columns[0])

    def _share_out(self, reduced: Sequence[Axis]) -> None:
        """Loops over `reduced`, in as many pieces as it takes to keep the device busy."""
        steps = math.prod(self.splits[axis].blocks for axis in reduced)
        others = typical(self.programs) // typical(steps)
        pieces = 1 if 2 * others >= _ENOUGH_PROGRAMS else _divide_up(_ENOUGH_PROGRAMS, others)
        if not is_symbolic(steps):
            pieces = 1 if steps <= _FEW_STEPS else max(min(pieces, volume(reduced) // _LEAST_PER_COPY), 1)
        self._loop(reduced, pieces)

    def _loop(self, axes: Iterable[Axis], pieces: int) -> None:
        for axis in axes:
            split = self.splits[axis]
            if is_symbolic(split.blocks) or is_symbolic(pieces):
                split.shares = 1 if 1 in (pieces, split.blocks) else lesser(split.blocks, pieces)
                split.steps = _divide_up(split.blocks, split.shares)
            else:
                least = _divide_up(split.blocks, pieces)
                even = (steps for steps in range(least, least * 3 // 2 + 1) if split.blocks % steps == 0)
                split.steps = next(even, least)
                split.shares = _divide_up(split.blocks, split.steps)
            pieces //= split.shares


def _unit_stride(access: Access) -> list[Axis]:
    return [axis for axis, stride in access.position.terms if stride == 1 and axis.value is None]
