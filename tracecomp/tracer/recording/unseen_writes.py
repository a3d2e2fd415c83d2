"""Writes that no schema declares: to an operand, or through the pointer of a tensor that torch has made."""

from typing import Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir.proxy import tensors_in
from tracecomp.ops.aten import aten
from tracecomp.ops.functional import Place, argument_at
from tracecomp.tracer.knowledge import of_operators as facts


def written_places(op: Any, args: Any) -> tuple[Place, ...]:
    if op.overloadpacket in facts.BATCH_NORMS and args[5] and args[3] is not None:
        return (3, 4)
    if op.overloadpacket is aten.batch_norm_update_stats and args[1] is not None:
        return (1, 2)
    return torch_internals.written_arguments(op)


def written_tensors(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    return tensors_in([argument_at(args, kwargs, place) for place in written_places(op, args)])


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
