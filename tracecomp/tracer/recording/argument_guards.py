"""Guards for the errors that an operator raises for some sizes and numbers.

An opaque operator checks its own arguments each time that it runs. One with a rule was checked only on the
hints, and may be fused or dropped, so whatever its kernel would have refused has to fail a guard.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from tracecomp import torch_internals
from tracecomp.ir import Proxy, proxies_in
from tracecomp.ir.sizes import is_symbolic, map_symbolic, pin
from tracecomp.ops.aten import symbol_for
from tracecomp.ops.lang import resized
from tracecomp.ops.views import slice_range
from tracecomp.tracer.knowledge.of_operators import TAKE_ANY_NUMBER, packets


def _nonzero_divisor(a: Any, b: Any, **_: Any) -> bool:
    return not is_symbolic(b) or b != 0


def _product(a: Proxy, b: Proxy) -> bool:
    return a.shape[-1] == b.shape[max(b.ndim - 2, 0)] and (a.ndim < 3 or a.shape[0] == b.shape[0])


def _broadcasts_to(a: Proxy, shape: Any) -> bool:
    return all(old in (1, new) for old, new in zip(reversed(a.shape), reversed(shape)))


def _sum_and_product(addend: Proxy, a: Proxy, b: Proxy, **_: Any) -> bool:
    return _product(a, b) and _broadcasts_to(addend, (*a.shape[:-1], b.shape[-1]))


def _convolution(a: Proxy, weight: Proxy, bias: Proxy | None, *geometry: Any) -> bool:
    *_, transposed, _, groups = map_symbolic(pin, geometry)
    grouped = weight.shape[1] * groups
    inputs, outputs = (weight.shape[0], grouped) if transposed else (grouped, weight.shape[0])
    has_its_bias = bias is None or bias.shape[0] == outputs
    return a.shape[1] == inputs and not weight.shape[0] % groups and has_its_bias


def _attention(query: Proxy, key: Proxy, value: Proxy, *rest: Any, **options: Any) -> bool:
    scores = (*query.shape[:3], key.shape[2])
    alike = key.shape[:3] == value.shape[:3] and key.shape[::3] == query.shape[::3]
    return alike and all(_broadcasts_to(mask, scores) for mask in proxies_in((rest, options)))


def _labels(a: Proxy, target: Proxy, weight: Proxy | None, *_: Any) -> bool:
    if a.ndim == 1:
        return weight is None or weight.shape == a.shape
    return target.shape == (a.shape[0], *a.shape[2:]) and (weight is None or weight.numel() == a.shape[1])


def _slices(a: Proxy, dim: int, index: Proxy, source: Proxy, **_: Any) -> bool:
    return source.shape == resized(a.shape, dim % max(a.ndim, 1), index.numel())


def _scatter(a: Proxy, dim: int, index: Proxy, *_: Any, **_options: Any) -> bool:
    return all(at == dim % a.ndim or n <= size for at, (n, size) in enumerate(zip(index.shape, a.shape)))


def _position(a: Proxy, dim: int, index: Any) -> bool:
    return -a.shape[dim] <= index < a.shape[dim]


def _fills_slice(
    a: Proxy, source: Proxy, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> bool:
    return source.shape == resized(a.shape, dim % a.ndim, slice_range(a.shape[dim], start, end, step)[1])


def _normalized(a: Proxy, shape: Any, *parameters: Any) -> bool:
    return all(x.shape[x.ndim - len(shape) :] == tuple(shape) for x in (a, *proxies_in(parameters)))


# What a kernel requires and its rule does not look at. Where one does not hold, the arguments are pinned.
_BY_NAMES: dict[str, Callable[..., bool]] = {
    "remainder fmod floor_divide": _nonzero_divisor,
    "div": lambda a, b, rounding_mode=None: rounding_mode is None or _nonzero_divisor(a, b),
    # An integer has no negative powers.
    "pow _foreach_pow": lambda a, exponent: all(x.dtype.is_floating_point for x in proxies_in(a)),
    "mm bmm mv dot": _product,
    "addmm baddbmm": _sum_and_product,
    "addr": lambda a, left, right, **_: _broadcasts_to(a, left.shape + right.shape),
    "convolution": _convolution,
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention": _attention,
    "nll_loss_forward nll_loss2d_forward": _labels,
    "index_add index_copy": _slices,
    "scatter scatter_add": _scatter,
    "native_layer_norm _fused_rms_norm": _normalized,
    "select select_copy": _position,
    "select_scatter": lambda a, source, dim, index: _position(a, dim, index),
    "slice slice_copy": lambda a, dim=0, start=None, end=None, step=1: step > 0,
    "slice_scatter": _fills_slice,
    "split_with_sizes split_with_sizes_copy": lambda a, sizes, dim=0: sum(sizes) == a.shape[dim],
    "unsafe_split_with_sizes": lambda a, sizes, dim=0: sum(sizes) == a.shape[dim],
    "native_group_norm": lambda a, weight, bias, *sizes: math.prod(sizes[:3]) == a.numel(),
    "topk": lambda a, count, dim=-1, *_: not a.ndim or count <= a.shape[dim],
    "glu": lambda a, dim=-1: a.shape[dim] % 2 == 0,
    "linalg_cross": lambda a, b, dim=-1: a.shape[dim] == b.shape[dim] == 3,
    "bernoulli_": lambda a, p=0.5, **_: isinstance(p, Proxy) or 0 <= p <= 1,
}
_CONDITIONS = {packet: holds for names, holds in _BY_NAMES.items() for packet in packets(*names.split())}


def map_arguments(op: Any, fn: Callable[[str, Any], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Applies `fn(kind, number)` to each symbolic number, with the kind of argument that it is in."""
    kinds = torch_internals.argument_kinds(op)
    args = tuple(map_symbolic(functools.partial(fn, kind), arg) for (_, kind), arg in zip(kinds, args))
    named = {name: functools.partial(fn, kind) for name, kind in kinds} if kwargs else {}
    return args, {name: map_symbolic(named[name], arg) for name, arg in kwargs.items()}


def _fits(number: Any, dtype: torch.dtype) -> bool:
    if dtype in (torch.bool, torch.float64) or dtype.is_complex:
        return True
    if isinstance(number, int) and dtype in (torch.int64, torch.float32, torch.bfloat16):
        return True
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min <= number <= limits.max


def guard_arguments(op: Any, operands: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """The arguments of `op`, with plain numbers in place of those that had to be pinned."""
    written = torch_internals.written_arguments(op)
    forms = [form for form in (op, written and torch_internals.out_of_place_overload(op)) if form]
    if not any(sym.decomposition or sym.meta or sym.has_gradient_rule for sym in map(symbol_for, forms)):
        return operands, options
    families = [form.overloadpacket for form in forms]
    read = {name: value for name, value in options.items() if name not in written}
    holds = all(_CONDITIONS[packet](*operands, **read) for packet in families if packet in _CONDITIONS)
    if not holds:
        map_symbolic(pin, [proxy.shape for proxy in proxies_in((operands, options))])
    dtypes: set[Any] = {proxy.dtype for proxy in proxies_in(operands)} | {options.get("dtype")}
    takes_any = holds and not TAKE_ANY_NUMBER.isdisjoint(families)

    def admit(kind: str, number: Any) -> Any:
        if kind == "size" and holds:
            return number
        fits = kind != "scalar" or all(_fits(number, dtype) for dtype in dtypes - {None} or {torch.float32})
        return number if takes_any and fits else pin(number)

    return map_arguments(op, admit, operands, options)
