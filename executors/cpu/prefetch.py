"""Chooses what each pass prefetches. The hardware alone leaves a third of a core's bandwidth unused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from tracecomp.executors.fusion.loop_ir import Buffer, Index, Pass, Role, Stage, volume

_STREAM_BYTES = 128 * 1024  # Less than this is likely to be in the cache already.
_NEAR_BYTES = 1536  # how far ahead is far enough
_FIRST_LEVEL_BYTES = 16 * 1024
_SECOND_LEVEL_BYTES = 400 * 1024


class Prefetch(NamedTuple):
    buffer: Buffer
    position: Index
    locality: int = 3  # of `__builtin_prefetch`: 3 is the first-level cache, 2 the second


def _streams(sweep: Pass) -> list[tuple[Buffer, Index]]:
    """The accesses that run through much memory in order."""
    return [
        (buffer, index)
        for buffer, index in dict.fromkeys(sweep.accesses)
        if buffer.role is not Role.LOCAL
        and sweep.axes
        and index.stride(sweep.axes[-1]) == 1
        and all(axis.value is None for axis in index.axes)
        and volume(index.axes) * buffer.dtype.itemsize >= _STREAM_BYTES
    ]


def _ahead(buffer: Buffer, index: Index, step: int = 1, locality: int = 3) -> Prefetch:
    """Some whole steps further on. Prefetching past the end of a buffer is harmless."""
    steps = -(-_NEAR_BYTES // (step * buffer.dtype.itemsize))
    return Prefetch(buffer, Index(index.offset + steps * step, index.terms), locality)


def _near(stage: Stage, sweep: Pass, buffer: Buffer, index: Index, is_tiled: bool) -> Prefetch:
    *outer, inner = (*stage.rows, *sweep.axes)
    if not is_tiled and inner.size * buffer.dtype.itemsize > 2 * _NEAR_BYTES:
        return _ahead(buffer, index)
    return _ahead(buffer, index, next((index.stride(axis) for axis in outer[::-1] if index.stride(axis)), 1))


def prefetches(stage: Stage, cost: Callable[[Pass], int], is_tiled: bool) -> dict[Pass, list[Prefetch]]:
    """`is_tiled` says that a row's successor is the same short piece of the next row."""
    found: dict[Pass, list[Prefetch]] = defaultdict(list)
    streams = list(dict.fromkeys(stream for sweep in stage.passes for stream in _streams(sweep)))
    row_bytes = sum(
        volume(axis for axis in index.axes if axis not in stage.rows) * buffer.dtype.itemsize
        for buffer, index in streams
    )
    if len(stage.passes) == 1 or not stage.rows or row_bytes > _SECOND_LEVEL_BYTES:
        for sweep in stage.passes:
            found[sweep] = [_near(stage, sweep, *stream, is_tiled) for stream in _streams(sweep)]
        return found
    # Later passes find the row in the cache. All passes share the fetching of the next row, by their length,
    # so that memory is busy throughout.
    for buffer, index in streams:
        if step := index.stride(stage.rows[-1]):
            loops = set(index.axes).difference(stage.rows)
            able = [sweep for sweep in stage.passes if set(sweep.axes) == loops and sweep.axes]
            able = [sweep for sweep in able if index.stride(sweep.axes[-1]) == 1]
            if able:
                chosen = min(able, key=lambda sweep: (len(found[sweep]) + 1) / cost(sweep))
                found[chosen].append(_ahead(buffer, index, step, 3 if row_bytes <= _FIRST_LEVEL_BYTES else 2))
    return found
