"""Arithmetic on shapes and strides. The stride of a dimension of size 1 means nothing anywhere here."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tracecomp.ir.sizes import hint, hints, is_symbolic

Size: TypeAlias = int  # or a SymbolicInt, which behaves as one
Shape: TypeAlias = tuple[Size, ...]


def contiguous_strides(shape: Sequence[Size]) -> Shape:
    return strides_in_order(shape, range(len(shape)))


def strides_in_order(shape: Sequence[Size], order: Sequence[int]) -> Shape:
    """Dense strides, where `order` lists the dimensions from outermost to innermost."""
    strides, step = [1] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def memory_order(shape: Sequence[Size], *operands: Shape) -> list[int]:
    """Dimensions from outermost to innermost. As in torch, the first operand that tells two apart decides."""
    shape, operands = hints(shape), tuple(map(hints, operands))  # Any order would be correct.

    def compare(outer: int, inner: int) -> int:
        for strides in operands:
            if strides[outer] and strides[inner] and strides[outer] != strides[inner]:
                return strides[outer] - strides[inner]
        return 0

    order = [dim for dim in range(len(shape)) if shape[dim] != 1]
    for start in range(len(order) - 2, -1, -1):
        moving = start
        for other in range(start + 1, len(order)):
            verdict = compare(order[moving], order[other])
            if verdict > 0:
                break
            if verdict < 0:
                order[moving], order[other] = order[other], order[moving]
                moving = other
    placed = iter(order)
    return [dim if size == 1 else next(placed) for dim, size in enumerate(shape)]


def dense_strides(shape: Sequence[Size], *operands: Shape) -> Shape:
    """Strides without gaps or overlap that follow the operands' order in memory."""
    contiguous = contiguous_strides(shape)
    if not operands or hints(operands[0]) == hints(contiguous):
        return contiguous
    return strides_in_order(shape, memory_order(shape, *operands))


def same_shape(left: Shape, right: Shape) -> bool:
    """For shortcuts: where the answer is no, it leaves no guard that symbolic sizes must stay different."""
    return left is right or (hints(left) == hints(right) and left == right)


def same_layout(shape: Sequence[Size], left: Sequence[Size], right: Sequence[Size]) -> bool:
    return 0 in shape or all(a is b or n == 1 or a == b for n, a, b in zip(shape, left, right))


def generalize_strides(
    shape: Sequence[Size], observed: Sequence[int], on_gap: Callable[[int], Size] | None = None
) -> Shape | None:
    """Strides in terms of a symbolic `shape`, from those seen at its hints.

    A stride that leaves a gap after the dimensions inside it is `on_gap(dim)`, or makes the result None.
    """
    strides, reach = list(observed), 1
    if on_gap is None and not any(map(is_symbolic, shape)):
        return tuple(strides)
    for dim in sorted(range(len(shape)), key=observed.__getitem__):
        if hint(shape[dim]) < 2 or not observed[dim]:
            continue
        if observed[dim] == hint(reach):
            strides[dim] = reach
        elif on_gap is None:
            return None
        else:
            strides[dim] = on_gap(dim)
        reach = strides[dim] * shape[dim]
    return tuple(strides)


def is_dense(shape: Sequence[Size], strides: Shape) -> bool:
    return same_layout(shape, strides, dense_strides(shape, strides))


def extent(shape: Sequence[Size], strides: Sequence[Size]) -> Size:
    """How many elements of storage lie between the first element and the last, both included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def overlaps_itself(shape: Sequence[Size], strides: Sequence[Size]) -> bool:
    """False only if no two elements share an address."""
    reach = 1
    for stride, size in sorted((stride, size) for size, stride in zip(shape, strides) if size > 1):
        if stride < reach:
            return 0 not in shape
        reach += (size - 1) * stride
    return False


def view_strides(shape: Sequence[Size], strides: Sequence[Size], new_shape: Sequence[Size]) -> Shape | None:
    """The strides that show the same memory in `new_shape`, or None if that takes a copy."""
    if 0 in shape:
        return contiguous_strides(new_shape)
    runs: list[tuple[Size, Size]] = []  # Length and stride of each evenly spaced run, innermost last.
    for size, stride in zip(shape, strides):
        if size != 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size != 1:
            runs.append((size, stride))
    result, left, step = [], 1, 1
    for size in reversed(new_shape):
        if left == 1 and size != 1:
            left, step = runs.pop()
        if left % size:
            return None
        result.append(step)
        left, step = left // size, step * size
    return tuple(reversed(result))
