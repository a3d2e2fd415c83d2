"""Functionalization: which proxy each real tensor stands for, as views are taken and memory is written.

A write gives the buffer a new value, and a view is taken again from that value when it is next read.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tracecomp import torch_internals
from tracecomp.ir import BoundSymbol, Kind, Proxy, Size, current_builder, layout
from tracecomp.ir.sizes import hint
from tracecomp.ops import boundary, lang, prims
from tracecomp.ops.aten import aten, symbol_for
from tracecomp.ops.dtypes import is_differentiable
from tracecomp.tracer.errors import Untraceable
from tracecomp.tracer.watching.found import Found

Take = Callable[[Proxy], Proxy]  # emits the steps that make a view


class Piece(NamedTuple):
    """One result of an `unsafe_split`, as recurrent cells make. Autograd counts its versions apart."""

    split: object
    place: int


@dataclass(eq=False)
class Input:
    node: Found
    stand_in: torch.Tensor
    proxy: Proxy
    buffer: Allocation
    backup: Callable[[], torch.Tensor] | None = None  # gives its data, from before the first write
    write_modes: set[str] = field(default_factory=set)
    layout_changes: list[tuple[Any, Any, Any]] = field(default_factory=list)  # such as t_()
    offset_matters: bool = False
    writes: list[tuple[Ref, Proxy]] = field(default_factory=list)  # each target, and the value stored in it
    packs_at_writes: set[int] = field(default_factory=set)  # how many tensors had been saved by then
    lent_at: int | None = None  # its buffer's version after the last autograd.Function that may keep it
    gets_new_data: bool = False  # by assignment to `.data`
    is_rebased: bool = False  # stands for a view of another input, which has the memory of several

    @property
    def is_tracked(self) -> bool:
        """Whether autograd follows the call's writes to it."""
        return "tracked" in self.write_modes and self.buffer.value.requires_grad


@dataclass(eq=False)
class Allocation:
    """A block of memory, as the tensor that first had it sees it."""

    value: Proxy
    offset: int = 0
    input: Input | None = None
    version: int = 0
    saved: set[Piece | None] = field(default_factory=set)  # by eager autograd; None is the whole of it
    packed: list[weakref.ref[Any]] = field(default_factory=list)  # if autograd really keeps them
    frozen: str = ""  # why a write could not be reproduced
    is_overwritten: bool = False  # The real memory no longer holds `value`.


@dataclass(eq=False)
class Ref:
    """A tensor: the whole of `buffer`, or else the view that `take` makes of `parent`."""

    buffer: Allocation
    parent: Ref | None = None
    take: Take | None = None
    cut: str = ""  # "detach" or "data", if autograd does not follow this step
    proxy: Proxy | None = None
    version: int = -1
    hides_history: bool = False  # made below autograd, so the tensor's requires_grad says nothing
    piece: Piece | None = None  # of the buffer, that it lies in

    def is_saved(self) -> bool:
        """Whether eager autograd has saved memory that a write to this tensor may change."""
        mine, packed = self.piece, self.buffer.packed
        if packed and all(tensor() is None for tensor in packed):  # A backward has released them.
            return False
        return any(
            mine is None or other is None or other == mine or other.split is not mine.split
            for other in self.buffer.saved
        )

    def chain(self) -> list[Ref]:
        refs = [self]
        while refs[-1].parent is not None:
            refs.append(refs[-1].parent)
        return refs

    def read(self) -> Proxy:
        stale, ref = [], self
        while ref.parent is not None and ref.version != self.buffer.version:
            stale.append(ref)
            ref = ref.parent
        proxy = self.buffer.value if ref.parent is None else ref.proxy
        assert proxy is not None
        for ref in reversed(stale):
            parent, proxy = proxy, ref.take(proxy) if ref.take else proxy
            if proxy is not parent:
                proxy.requires_grad = parent.requires_grad and not ref.cut and is_differentiable(proxy.dtype)
            ref.proxy, ref.version = proxy, self.buffer.version
        return proxy

    def steps(self) -> tuple[list[BoundSymbol], list[BoundSymbol]]:
        """All that `take` would emit, and those steps that lead to its view, from there back to `parent`."""
        view = self.parent.read() if self.parent else self.buffer.value
        with current_builder().nested() as emitted:
            view = self.take(view) if self.take else view
        steps, path = [leaf for bsym in emitted for leaf in bsym.leaves()], []
        for step in reversed(steps):
            if any(view is output for output in step.outputs):
                view = step.args[0]
                path.append(step)
        return steps, path

    def offset(self) -> Size | None:
        """From the start of `buffer`, in elements. None if a view on the way has no rule."""
        total = 0
        for ref in self.chain():
            for step in ref.steps()[1] if ref.take else ():
                if step.sym is prims.narrow:
                    total += step.args[2] * step.args[0].strides[step.args[1]]
                elif step.sym.kind is not Kind.VIEW:
                    return None
        return total

    def rename(self, proxy: Proxy) -> None:
        """The same value, under a proxy with another history."""
        if self.parent is None:
            self.buffer.value = proxy
        self.proxy = proxy

    def write(self, value: Proxy, grad_enabled: bool) -> None:
        buffer, chain = self.buffer, self.chain()
        cuts = {ref.cut for ref in chain}
        mode = "data" if "data" in cuts else "detach" if "detach" in cuts or not grad_enabled else "tracked"
        if mode != "tracked" and value.requires_grad:
            reason = "it writes a value that requires grad through a detached alias"
            raise Untraceable(reason, "Clone it first")
        if buffer.input is not None:
            buffer.input.writes.append((self, value))
        old, gains_history = buffer.value, value.requires_grad
        for ref in chain[:-1]:
            steps, path = ref.steps()
            current_builder().bound_symbols += steps
            value = functools.reduce(_undo, path, value)
        value = lang.with_strides(value, old.strides)
        value = prims.with_history(value, old) if mode != "tracked" and old.requires_grad else value
        value.requires_grad = gains_history or old.requires_grad
        buffer.value = value
        buffer.version += 1
        if buffer.input is not None:
            buffer.input.write_modes.add(mode)


def _undo(value: Proxy, step: BoundSymbol) -> Proxy:
    """The operand of `step`, with `value` in the place of the view that it makes."""
    source, *rest = step.args
    if step.sym in (prims.alias, prims.stop_gradient):
        return value
    if step.sym is prims.reshape:
        return lang.reshape(value, source.shape)
    if step.sym is prims.permute:
        return lang.permute(value, map(rest[0].index, range(source.ndim)))
    if step.sym is prims.narrow:
        dim, start, length, stride = rest
        stop = start + length * stride
        return symbol_for(aten.slice_scatter.default)(source, value, dim, start, stop, stride)
    if step.sym is symbol_for(aten.diagonal.default):
        return symbol_for(aten.diagonal_scatter.default)(source, value, *rest)
    if step.sym is boundary.strided_view and not layout.overlaps_itself(rest[0], rest[1]):
        return boundary.strided_scatter(source, value, *rest[1:])
    raise Untraceable(f"it writes through a view made by {step.sym.name}", "Write to the base tensor")


# The stores that end a trace, and make the call's writes to its inputs real

_MOST_SLICES = 8  # Each is a step of its own, where one store of the whole could be fused.


def commit(inputs: list[Input], packs: int) -> set[Proxy]:
    """Returns the values that have to be torch's own views of the caller's tensors.

    A checkpoint around the call repeats only the writes that come before the last of its `packs` saves.
    """
    if torch_internals.top_saved_tensor_hooks() is None or not packs:
        return _store(inputs)
    repeated = [found for found in inputs if min(found.packs_at_writes, default=packs) < packs]
    for found in repeated:
        if packs in found.packs_at_writes:
            path = found.node.path
            reason = f"under saved-tensor hooks, it writes to {path} before and after its last save"
            raise Untraceable(reason, "Write to it once")
    views = _store(repeated)
    if repeated:
        boundary.last_save.emit((), {}, None)
    return views | _store([found for found in inputs if found not in repeated])


def _store(inputs: list[Input]) -> set[Proxy]:
    views: set[Proxy] = set()
    # Autograd may refuse a write that it tracks, so those go first. Slices go last, as they end a kernel.
    for found in sorted(inputs, key=lambda found: (not found.is_tracked, _stores_slices(found))):
        if found.write_modes:
            written = _store_slices(found, views) if _stores_slices(found) else _store_whole(found)
            whole = boundary.after_write(found.proxy, written)
            whole.requires_grad = found.buffer.value.requires_grad
            found.buffer.value = whole
            found.buffer.version += 1
            views.add(whole)
        if found.layout_changes:
            if not found.write_modes:
                reason = f"it changes the shape of {found.node.path} in place"
                raise Untraceable(reason, "Use the out-of-place form")
            boundary.relayout.emit((found.buffer.value, tuple(found.layout_changes)), {}, None)
    return views


def _stores_slices(found: Input) -> bool:
    """Whether the call writes to a small part of an input that autograd does not follow."""
    if found.buffer.value.requires_grad or found.node.value.requires_grad or len(found.writes) > _MOST_SLICES:
        return False
    if found.lent_at is not None or any(step.cut for target, _ in found.writes for step in target.chain()):
        return False
    return 2 * sum(hint(value.numel()) for _, value in found.writes) <= hint(found.proxy.numel())


def _store_slices(found: Input, views: set[Proxy]) -> Proxy:
    for target, value in found.writes:
        destination = found.proxy
        for step in reversed(target.chain()):
            if step.take is not None:
                views.add(destination := step.take(destination))
        written = prims.copy_(destination, value)
    return written


def _store_whole(found: Input) -> Proxy:
    destination, value = found.proxy, found.buffer.value
    if found.is_tracked:
        return prims.copy_(destination, value)
    if found.write_modes == {"data"} or found.lent_at == found.buffer.version:  # Lending counted a version.
        destination = boundary.data_of(destination)
    elif found.node.value.requires_grad:
        destination = boundary.detached(destination)
    return prims.copy_(destination, prims.stop_gradient(value) if value.requires_grad else value)
