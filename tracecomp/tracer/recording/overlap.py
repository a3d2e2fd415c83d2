"""Inputs that share memory while one is written. They are recorded as views of one flat input."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir import layout
from tracecomp.tracer.errors import Raised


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
        alike = all(t.dtype is group[0].dtype and not (t.is_neg() or t.is_conj()) for t in group)
        if len(group) > 1 and alike:
            start = min(int(t.storage_offset()) for t in group)
            stop = max(int(t.storage_offset()) + layout.extent(t.shape, t.stride()) for t in group)
            spans.update(dict.fromkeys(map(id, group), Span(storage, start, stop)))
    return spans


def flat_around(tensor: Tensor, before: int, length: int) -> Tensor:
    """`length` elements of the storage of `tensor`, starting `before` elements in front of it."""
    return torch.as_strided(tensor.detach(), (length,), (1,), int(tensor.storage_offset()) - before)
