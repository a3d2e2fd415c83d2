"""Ends a trace with the stores that make a call's writes to its inputs real."""

from tracecomp import torch_internals
from tracecomp.ir import Proxy
from tracecomp.ir.sizes import hint
from tracecomp.ops import boundary, prims
from tracecomp.tracer.errors import Untraceable
from tracecomp.tracer.recording.memory import Input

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
