"""Tells a wrong result from one that is only rounded differently."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tracecomp.ir.proxy import map_leaves
from tracecomp.ops import prims

# Relative to an element's size plus the tensor's typical size.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
# How many times the effect of the inputs' last bit is still rounding. Half precision accumulates in float32.
_NOISE_MARGINS = {torch.float64: 16, torch.float32: 16}
_LEAST_NOISE_MARGIN = 2

# Takes arguments that it may overwrite, and names its results. A missing gradient is None.
Computation = Callable[[Any], dict[str, Tensor | None]]


def copied(tree: Any) -> Any:
    return map_leaves(Tensor, lambda tensor: prims.run_copy(tensor.detach(), tensor.stride()), tree)


def seeded_noise(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same numbers from -1 to 1 each time, drawn without touching torch's generator."""
    generator = torch.Generator().manual_seed(0)
    draws = [torch.rand(tensor.shape, generator=generator, device="cpu") * 2 - 1 for tensor in tensors]
    return [torch.empty_like(tensor).copy_(draw) for tensor, draw in zip(tensors, draws)]


def _jittered(tensor: Tensor) -> Tensor:
    if tensor.dtype not in _TOLERANCES:
        return copied(tensor)
    factor = 1 + seeded_noise([tensor])[0].sign() * torch.finfo(tensor.dtype).eps
    return prims.run_copy(tensor.detach() * factor, tensor.stride())


def _distance(got: Tensor, want: Tensor) -> Tensor:
    wide = torch.complex128 if want.is_complex() else torch.float64
    equal = (got == want) | (got.isnan() & want.isnan())
    distance = (got.to(wide) - want.to(wide)).abs().nan_to_num(torch.inf, torch.inf)
    return torch.where(equal, 0, distance if want.is_floating_point() else distance.clamp(min=1e-30))


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0)


def _outside_tolerance(distance: Tensor, want: Tensor) -> Tensor:
    tolerance = _TOLERANCES.get(want.real.dtype, 0)
    size = _finite(want.abs().double()) if tolerance else torch.zeros_like(distance)
    nonzero = size[size > 0]
    return distance > tolerance * (size + (nonzero.median() if nonzero.numel() else 0))


def first_difference(got: dict[str, Tensor | None], reference: Computation, arguments: Any) -> str | None:
    """Describes the first result that `reference(arguments)` does not confirm."""
    expected, shaken = reference(copied(arguments)), None
    if len(got) != len(expected):
        return f"it gives {list(got)}, and its reference {list(expected)}"
    for name, want in expected.items():
        value = got[name]
        if value is None and want is not None:
            value = torch.zeros_like(want)
        if value is None:
            continue
        want = torch.zeros_like(value) if want is None else want
        if (value.shape, value.dtype) != (want.shape, want.dtype):
            return f"{name} is {value.dtype}{list(value.shape)}, not {want.dtype}{list(want.shape)}"
        distance = _distance(value, want)
        wrong = _outside_tolerance(distance, want)
        if not wrong.any():
            continue
        # Where terms cancel or a threshold is near, the reference moves as far when its inputs are rounded.
        shaken = shaken or reference(map_leaves(Tensor, _jittered, arguments))
        moved, margin = shaken[name], _NOISE_MARGINS.get(want.real.dtype, _LEAST_NOISE_MARGIN)
        if moved is not None and distance.norm() <= margin * _finite(_distance(moved, want)).norm():
            continue
        worst = [int(i) for i in torch.unravel_index((distance * wrong).nan_to_num(0).argmax(), want.shape)]
        found, wanted = value[tuple(worst)].item(), want[tuple(worst)].item()
        count = f"{int(wrong.sum())} of {want.numel()} elements"
        return f"{name} differs in {count}; at {worst} it is {found:.7g}, not {wanted:.7g}"
    return None
