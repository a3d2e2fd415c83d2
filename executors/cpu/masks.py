"""Dropout's masks, bit for bit as torch's CPU generator gives them, but drawn with vector instructions."""

import ctypes
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch

from tracecomp.executors.cpu import buffers, build
from tracecomp.ir import Shape, layout
from tracecomp.ops.random import bernoulli_mask

LEAST_ELEMENTS = 4096  # Below this, copying the generator's state costs more than is gained.
_STATE_BYTES = 5056
_lock = threading.Lock()
start_build = build.builder_of("twister.h")


def _fill(draw: Callable[..., None], mask: torch.Tensor, probability: float, generator: Any) -> torch.Tensor:
    before = generator.get_state()
    state = before.clone()
    draw(state.data_ptr(), mask.data_ptr(), mask.numel(), math.ceil(probability * 2**53))
    with _lock:
        if not torch.equal(before, generator.get_state()):  # Another thread has used these numbers.
            return mask.bernoulli_(probability, generator=generator)
        generator.set_state(state)
    return mask


@functools.cache
def _verified_draw() -> Callable[..., None] | None:
    """None unless it repeats this torch's own draws: some builds take them from MKL."""
    built = start_build().result()
    ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
    if isinstance(built, build.BuildError) or ours.get_state().numel() != _STATE_BYTES:
        return None
    draw = built.handle["draw"]
    draw.argtypes, draw.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_uint64], None
    got, expected = (torch.empty(41, 101, dtype=torch.bool, device="cpu").t() for _ in range(2))
    same = torch.equal(_fill(draw, got, 0.7, ours), expected.bernoulli_(0.7, generator=theirs))
    return draw if same and torch.equal(ours.get_state(), theirs.get_state()) else None


def draw_mask(shape: Shape, strides: Shape, probability: float, device: torch.device) -> torch.Tensor:
    count = math.prod(shape)
    draw = _verified_draw()
    if draw is None or not count or not 0 <= probability <= 1 or not layout.is_dense(shape, strides):
        return bernoulli_mask.fn(shape, strides, probability, device)
    mask = buffers.allocate(torch.bool, tuple(shape), tuple(strides), count)
    return _fill(draw, mask, probability, torch.default_generator)
