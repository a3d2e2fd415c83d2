"""Rehearses inside a user's CUDA graph capture, where every kernel that was launched would join the graph.

No value can be read during a capture anyway. So an operator on CUDA tensors only lays out its results, as
torch's fake tensors say that it would.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir.proxy import map_leaves, tensors_in
from tracecomp.torch_internals.catalogue import is_capturing

_LAUNCH_NOTHING = (torch.ops.aten._unsafe_view.default, torch.ops.aten.record_stream.default)


def without_launching() -> contextlib.AbstractContextManager[Any]:
    return _LayoutsOnly() if is_capturing() else contextlib.nullcontext()


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


class _LayoutsOnly(torch_internals.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._fake = torch_internals.fake_tensor_mode()
        with self._fake:  # What this imports changes torch's own globals, which the rehearsal must not see.
            torch.zeros(1, device="cpu").sin()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = {id(tensor): tensor for tensor in tensors_in((args, kwargs))}
        devices = [*(tensor.device for tensor in given.values()), torch.device(kwargs.get("device") or "cpu")]
        is_view = op.is_view or torch.Tag.inplace_view in op.tags or "unsafe_split" in op.__name__
        if is_view or op in _LAUNCH_NOTHING or all(device.type != "cuda" for device in devices):
            return op(*args, **kwargs)
        with self._fake:
            fakes = {key: _like(tensor) for key, tensor in given.items()}
            operands, options = map_leaves(Tensor, lambda tensor: fakes[id(tensor)], (args, kwargs))
            result = op(*operands, **options)
        originals = {id(fake): given[key] for key, fake in fakes.items()}

        def real(fake: Tensor) -> Tensor:
            if id(fake) not in originals:
                return _like(fake)
            tensor = originals[id(fake)]
            return tensor if tensor.shape == fake.shape else tensor.resize_(fake.shape)  # an `out=`

        return map_leaves(Tensor, real, result)
