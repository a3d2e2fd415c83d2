"""The state that torch itself keeps: its modes and its generators."""

from collections.abc import Iterable

import torch

from tracecomp.torch_internals.catalogue import is_capturing

_DEVICES = ("cpu", "cuda")


def autocast_state() -> tuple[torch.dtype | None, ...]:
    return tuple(torch.get_autocast_dtype(d) if torch.is_autocast_enabled(d) else None for d in _DEVICES)


def set_autocast_state(state: tuple[torch.dtype | None, ...]) -> None:
    for device, dtype in zip(_DEVICES, state):
        torch.set_autocast_enabled(device, dtype is not None)
        if dtype is not None:
            torch.set_autocast_dtype(device, dtype)


def as_made_in(inference_mode: bool, tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, in an inference tensor or in a normal one."""
    if tensor.is_inference() == inference_mode:  # A view of an input is of that input's kind.
        return tensor
    with torch.inference_mode(inference_mode):
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return twin.set_(tensor.untyped_storage(), *layout).requires_grad_(tensor.requires_grad)


class RandomState:
    """Where the default generators, and any others given, stand now."""

    def __init__(self, others: Iterable[torch.Generator] = ()) -> None:
        self.had_cuda = torch.cuda.is_initialized()
        on_cuda = torch.cuda.default_generators if self.had_cuda else ()
        generators = [torch.default_generator, *on_cuda, *others]
        if is_capturing():  # The graph owns the devices' states.
            generators = [generator for generator in generators if generator.device.type == "cpu"]
        self.states = [(generator, generator.get_state()) for generator in generators]

    def restore(self) -> None:
        if not self.had_cuda and torch.cuda.is_initialized():  # Its generators had drawn nothing.
            for generator in torch.cuda.default_generators:
                generator.manual_seed(generator.initial_seed())
        for generator, state in self.states:
            generator.set_state(state)
