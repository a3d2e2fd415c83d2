"""Writes that no schema declares: to an operand, or through the pointer of a tensor that torch has made."""

from typing import Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ops.aten import aten
from tracecomp.ops.functional import Place
from tracecomp.tracer.recording.handlers import spellings

# In training, these update the running statistics.
_BATCH_NORMS = {aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm}
# Autograd neither counts these operators' writes as new versions, nor gives what they write a history.
UNTRACKED_WRITERS = {
    *(*_BATCH_NORMS, aten.batch_norm_update_stats),
    *(aten._native_batch_norm_legit, aten._batch_norm_with_update, aten.rrelu_with_noise),
}
# Composites that call one of those.
WRITE_INSIDE = {aten.batch_norm.default, aten.instance_norm.default, aten._batch_norm_impl_index.default}
# Composites that change their operands, or copies of them, with no operator. They are recorded as they are.
POINTER_WRITERS = {
    spelling: packet.default
    for name in (f"_sobol_engine_{part}" for part in ("draw", "ff_", "scramble_", "initialize_state_"))
    for packet in [getattr(aten, name)]
    for spelling in (getattr(torch, name), packet, packet.default)
}
# A trace has zeros for all of these.
_BLANKS = (
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "zeros",
    "zeros_like",
    "new_zeros",
)
BLANKS, BLANK_FACTORIES = {getattr(aten, name) for name in _BLANKS}, set(spellings(*_BLANKS))


def written_places(op: Any, args: Any) -> tuple[Place, ...]:
    if op.overloadpacket in _BATCH_NORMS and args[5] and args[3] is not None:
        return (3, 4)
    if op.overloadpacket is aten.batch_norm_update_stats and args[1] is not None:
        return (1, 2)
    return torch_internals.written_arguments(op)


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())


class Blanks:
    """The CPU tensors that the running torch function has allocated, and no operator has touched since."""

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def add(self, tensor: Tensor) -> None:
        with torch_internals.dispatch_modes_disabled():
            _bytes_of(tensor).zero_()
        self._tensors[torch_internals.storage_id(tensor)] = tensor

    def filled(self, among: list[Tensor] | None = None) -> list[Tensor]:
        """Those that C++ has filled through their pointers. All that are looked at cease to be blanks."""
        keys = list(self._tensors if among is None else map(torch_internals.storage_id, among))
        found = [self._tensors.pop(key) for key in keys if key in self._tensors]
        with torch_internals.dispatch_modes_disabled():
            return [tensor for tensor in found if tensor.numel() and _bytes_of(tensor).max()]
