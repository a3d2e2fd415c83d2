"""The state that torch itself keeps: its modes and its generators."""

from collections.abc import Iterable

import torch

_DEVICES = ("cpu", "cuda")


def autocast_state() -> tuple[torch.dtype | None, ...]:
    return tuple(torch.get_autocast_dtype(d) if torch.is_autocast_enabled(d) else None for d in _DEVICES)


def set_autocast_state(state: tuple[torch.dtype | None, ...]) -> None:
    for device, dtype in zip(_DEVICES, state):
        torch.set_autocast_enabled(device, dtype is not None)
        if dtype is not None:
            torch.set_autocast_dtype(device, dtype)


class RandomState:
    """Where the default generators, and any others given, stand now."""

    def __init__(self, others: Iterable[torch.Generator] = ()) -> None:
        self.had_cuda = torch.cuda.is_initialized()
        generators = [
            torch.default_generator,
            *(torch.cuda.default_generators if self.had_cuda else ()),
            *others,
        ]
        if self.had_cuda and torch.cuda.is_current_stream_capturing():  # The graph owns the devices' states.
            generators = [generator for generator in generators if generator.device.type == "cpu"]
        self.states = [(generator, generator.get_state()) for generator in generators]

    def restore(self) -> None:
        if not self.had_cuda and torch.cuda.is_initialized():  # Its generators had drawn nothing.
            for generator in torch.cuda.default_generators:
                generator.manual_seed(generator.initial_seed())
        for generator, state in self.states:
            generator.set_state(state)
