"""The table of the real tensors in a rehearsal, and the stand-ins that keep the caller's own untouched."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tracecomp import torch_internals
from tracecomp.ir import Proxy, Size, layout
from tracecomp.ir.proxy import map_leaves
from tracecomp.ir.sizes import hint, is_symbolic
from tracecomp.ops import boundary, differentiation, prims
from tracecomp.spilling import spill
from tracecomp.torch_internals.catalogue import is_capturing
from tracecomp.tracer.errors import NeedsAutograd, Raised, Untraceable
from tracecomp.tracer.recording.memory import Allocation, Input, Ref, Take
from tracecomp.tracer.watching.found import Found
from tracecomp.tracer.watching.snapshot import Snapshot

_LEAST_SPILLED_BYTES = 1 << 18


def with_dummy_history(tensor: Tensor) -> Tensor:
    """The same data in a tensor that requires grad and, not being a leaf, may be written to."""
    with torch.inference_mode(False):
        return differentiation.with_new_history(tensor.data)


def is_dense_tensor(tensor: Tensor) -> bool:
    hollow = tensor.is_meta or torch_internals.is_zero_tensor(tensor)
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or hollow)


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """None of them is a lazy negation or conjugate."""
    return not any(tensor.is_neg() or tensor.is_conj() for tensor in tensors)


def check_supported(tensor: Tensor, what: str) -> None:
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        raise Untraceable(f"{what} is a {type(tensor).__name__}, a tensor subclass", "Pass plain tensors")
    if not is_dense_tensor(tensor):
        raise Untraceable(f"{what} is sparse, nested, quantized or without memory", "Use dense tensors")


class TensorTable:
    def __init__(self, snapshot: Snapshot, full_autograd: bool, spans: dict[int, Span]) -> None:
        self.snapshot, self.tracks_grad = snapshot, full_autograd or torch.is_grad_enabled()
        self.spans = spans  # of the inputs that are known to overlap, by id
        self._flat_inputs: dict[Span, Input] = {}
        self.spills = full_autograd  # whether large tensors that are put aside leave their device's memory
        self.packs = 0  # how many tensors autograd has saved so far
        self.new_leaves: set[Proxy] = set()
        self.refs = WeakIdKeyDictionary()  # weak, so that intermediates die as they do in eager mode
        self.inputs: dict[int, Input] = {}  # by the id of the caller's tensor, and of its stand-in

    def all_inputs(self) -> list[Input]:
        return list(dict.fromkeys(self.inputs.values()))

    def stand_in(self, tensor: Tensor) -> Tensor:
        """What operators run on: for one of the caller's tensors, its data without its history."""
        if id(tensor) in self.inputs:
            return self.inputs[id(tensor)].stand_in
        node = self.snapshot.node_of(tensor)
        if node is None:
            return tensor
        with torch_internals.function_modes_disabled(), torch_internals.dispatch_modes_disabled():
            return self._add_input(node)

    @torch_internals.functorch_suspended()
    def _add_input(self, node: Found) -> Tensor:
        tensor, snapshot = node.value, self.snapshot
        if not is_dense_tensor(tensor):  # What is concluded from this call does not hold for dense ones.
            snapshot.guard(snapshot.source.call(is_dense_tensor, node.expression), node.path)
        check_supported(tensor, node.path)
        with torch.inference_mode(tensor.is_inference()):
            stand_in = tensor.data
            if tensor.requires_grad:
                stand_in = stand_in.requires_grad_() if tensor.is_leaf else with_dummy_history(tensor)
        proxy = snapshot.variables.describe_input(tensor, node.path, node.expression, node.is_argument)
        proxy.requires_grad = tensor.requires_grad and self.tracks_grad
        found = Input(node, stand_in, proxy, self.add(stand_in, proxy).buffer)
        found.buffer.input = self.inputs[id(tensor)] = self.inputs[id(stand_in)] = found
        if id(tensor) in self.spans and not proxy.requires_grad:
            self._rebase(found, self.spans[id(tensor)])
        return stand_in

    def _rebase(self, found: Input, span: Span) -> None:
        """Makes an input a view of the flat input that covers `span`."""
        node, shape, strides = found.node, found.proxy.shape, found.proxy.strides
        offset, length = int(node.value.storage_offset()) - span.start, span.stop - span.start
        if span not in self._flat_inputs:
            memory = flat_around(node.value, offset, length)
            fetch = self.snapshot.source.call(flat_around, node.expression, offset, length)
            self.snapshot.add_root(memory, f"the memory of {node.path}", parameter=fetch)
            self._flat_inputs[span] = self.inputs[id(self.stand_in(memory))]
        flat, expected = self._flat_inputs[span], offset * found.proxy.dtype.itemsize
        distance = f"{node.expression}.data_ptr() - {flat.node.expression}.data_ptr()"
        self.snapshot.guard(f"{distance} != {expected}", f"the place of {node.path} in memory")
        take = functools.partial(boundary.take_strided, shape=shape, strides=strides, offset=offset)
        self.add_view(found.stand_in, self.ref(flat.stand_in), take)
        found.is_rebased = True

    def original(self, tensor: Tensor) -> Tensor:
        found = self.inputs.get(id(tensor))
        return tensor if found is None else found.node.value

    def add(self, tensor: Tensor, proxy: Proxy) -> Ref:
        ref = self.refs[tensor] = Ref(Allocation(proxy, int(tensor.storage_offset())))
        if layout.overlaps_itself(proxy.shape, proxy.strides):
            ref.buffer.frozen = "a tensor whose elements share memory"
        return ref

    def add_view(self, tensor: Tensor, parent: Ref, take: Take | None, cut: str = "") -> Ref:
        ref = self.refs[tensor] = Ref(parent.buffer, parent, take, cut, piece=parent.piece)
        return ref

    def find(self, tensor: Tensor) -> Ref | None:
        return self.refs.get(self.stand_in(tensor))

    def ref(self, tensor: Tensor) -> Ref:
        ref = self.find(tensor)
        if ref is None:
            reason = "it uses a tensor of unknown origin, such as a cache or another thread"
            raise Untraceable(reason, "Pass the tensor as an argument")
        return ref

    def read(self, tensor: Tensor) -> Proxy:
        return self.ref(tensor).read()

    def operands(self, tree: Any, grad_enabled: bool) -> Any:
        return map_leaves(Tensor, lambda tensor: self.operand(tensor, grad_enabled), tree)

    def operand(self, tensor: Tensor, grad_enabled: bool) -> Proxy:
        """The proxy for `tensor`, through which a gradient flows exactly if it would in eager mode."""
        tensor = self.stand_in(tensor)
        ref = self.ref(tensor)
        proxy = ref.read()
        if not (grad_enabled and (tensor.requires_grad or (ref.hides_history and proxy.requires_grad))):
            if not proxy.requires_grad:
                return proxy
            constant = prims.stop_gradient(proxy)
            if grad_enabled and ref.parent is None:  # As for zeros_like(x), a write may give it a history.
                ref.rename(constant)
            return constant
        if proxy.requires_grad:
            return proxy
        if not self.tracks_grad:
            raise NeedsAutograd("it enables gradients")
        if not tensor.is_leaf:
            raise Untraceable("a tensor got its gradient function from code that cannot be seen")
        is_input = id(tensor) in self.inputs
        if is_input and self.inputs[id(tensor)].is_rebased:
            raise Untraceable("it differentiates an input that overlaps one that is written", "Pass a clone")
        leaf = (boundary.require_grad_ if is_input else boundary.new_leaf)(proxy)
        leaf.requires_grad = True
        ref.rename(leaf)
        self.new_leaves.add(leaf)
        if is_input or ref.parent is not None:
            ref.buffer.frozen = "a tensor that it has made require grad"
        return leaf

    def offset_in_buffer(self, tensor: Tensor) -> Size:
        ref = self.ref(tensor)
        observed, sizes = int(tensor.storage_offset()) - ref.buffer.offset, self.snapshot.variables.sizes
        if sizes.variables and hint(offset := ref.offset()) == observed:
            return offset or 0
        sizes.pin_all()  # It may follow from any of them.
        return observed

    def storage_offset(self, tensor: Tensor) -> Size:
        buffer = self.ref(tensor).buffer
        start, found = buffer.offset, buffer.input
        if found is not None:
            path, fetch = (f"{text}.storage_offset()" for text in (found.node.path, found.node.expression))
            start = self.snapshot.variables.number(start, path, fetch, is_argument=False)
            found.offset_matters |= not is_symbolic(start)
        return start + self.offset_in_buffer(tensor)

    def prepare_write(self, tensor: Tensor, check_saved: bool = True) -> None:
        ref = self.ref(tensor)
        saved = check_saved and ref.is_saved() and "a tensor that autograd has saved for backward"
        if target := ref.buffer.frozen or saved:
            raise Untraceable(f"it writes to {target}", "Write to a clone")
        if (found := ref.buffer.input) is None:
            return
        if tensor is found.node.value:
            raise Untraceable(f"it writes to {found.node.path} from code that cannot be seen")
        found.packs_at_writes.add(self.packs)
        if found.backup is None:
            found.backup = self.put_aside(found.node.value.data, will_change=True)

    def put_aside(self, tensor: Tensor, will_change: bool = False) -> Callable[[], Tensor]:
        """Rehearsing a whole step would otherwise need more memory than running it, checkpointed or not."""
        with torch_internals.dispatch_modes_disabled():
            if tensor.is_cuda and is_capturing():  # Inside a capture, nothing writes to it.
                return tensor.detach().detach
            is_large = self.spills and tensor.nbytes >= _LEAST_SPILLED_BYTES
            if is_large and torch_internals.has_plain_memory(tensor) and not tensor.is_conj():
                with contextlib.suppress(OSError), torch_internals.functorch_suspended():
                    return spill(tensor)
            return (tensor.detach().clone() if will_change else tensor.detach()).detach

    def restore(self) -> None:
        for found in reversed(self.all_inputs()):
            if found.backup is not None:
                with torch.inference_mode():  # Also inference tensors can be written to here.
                    found.node.value.data.copy_(found.backup())


# Inputs that share memory while one is written. They are recorded as views of one flat input.


class Span(NamedTuple):
    """A run of elements in a storage."""

    storage: int
    start: int
    stop: int


class InputsOverlap(Raised):
    """The call is rehearsed again, now that the span around each of those inputs is known."""

    def __init__(self, spans: dict[int, Span]) -> None:
        super().__init__("it writes to a tensor that shares memory with another input", "Pass a clone")
        self.spans = spans  # by the id of the tensor


def writes_overlap(tensors: Sequence[Tensor], spans: Sequence[tuple[int, bool]]) -> bool:
    """Whether a tensor that is written shares bytes with another. Each span is (bytes, is written)."""
    end_of_any = end_of_written = 0
    for start, (size, written) in sorted(zip(map(Tensor.data_ptr, tensors[: len(spans)]), spans)):
        if size and start < (end_of_any if written else end_of_written):
            return True
        end_of_any = max(end_of_any, start + size)
        end_of_written = max(end_of_written, start + size) if written else end_of_written
    return False


def shared_spans(tensors: Sequence[Tensor], written: Sequence[bool]) -> dict[int, Span]:
    """Leaves out the storages that nothing writes to, and those that one flat tensor cannot stand for."""
    groups: dict[int, list[Tensor]] = {}
    for tensor in filter(Tensor.numel, tensors):
        groups.setdefault(torch_internals.storage_id(tensor), []).append(tensor)
    spans = {}
    for storage in {torch_internals.storage_id(tensor) for tensor, flag in zip(tensors, written) if flag}:
        group = groups.get(storage, [])
        if len(group) > 1 and len({tensor.dtype for tensor in group}) == 1 and are_plain(group):
            start = min(int(t.storage_offset()) for t in group)
            stop = max(int(t.storage_offset()) + layout.extent(t.shape, t.stride()) for t in group)
            spans.update(dict.fromkeys(map(id, group), Span(storage, start, stop)))
    return spans


def flat_around(tensor: Tensor, before: int, length: int) -> Tensor:
    """`length` elements of the storage of `tensor`, starting `before` elements in front of it."""
    return torch.as_strided(tensor.detach(), (length,), (1,), int(tensor.storage_offset()) - before)
