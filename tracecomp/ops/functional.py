"""Out-of-place forms of operators that write to their arguments."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from tracecomp import torch_internals
from tracecomp.ir import Effect, Proxy, Symbol, current_builder, layout, map_proxies, proxies_in
from tracecomp.ir.proxy import map_leaves
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import aten, symbol_for

Place = int | str  # of an argument: its position or its keyword
# Where each fused optimizer takes them.
_STEP_COUNTS = {aten._fused_adam_: 5, aten._fused_adamw_: 5, aten._fused_sgd_: None, aten._fused_adagrad_: 3}


def argument_at(args: Sequence[Any], kwargs: dict[str, Any], place: Place) -> Any:
    if isinstance(place, str):
        return kwargs.get(place)
    return args[place] if place < len(args) else None


def really_written(op: Any, places: tuple[Place, ...], kwargs: dict[str, Any]) -> tuple[Place, ...]:
    """A fused optimizer declares more writes than it makes."""
    if op.overloadpacket not in _STEP_COUNTS:
        return places
    gradients, steps = 1 if kwargs.get("grad_scale") is None else None, _STEP_COUNTS[op.overloadpacket]
    return tuple(place for place in places if place not in (gradients, steps))


def decompose_write(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], wanted: Collection[Place] | None = None
) -> list[Proxy] | None:
    """New values for the arguments that `op` writes to, or for those `wanted`, if a composite gives them."""
    places = torch_internals.written_arguments(op)
    targets = [(place, proxy) for place in places for proxy in proxies_in([argument_at(args, kwargs, place)])]
    # A composite registered for the in-place overload itself returns the new value and writes nothing.
    overload = op if symbol_for(op).decomposition else torch_internals.out_of_place_overload(op)
    if overload is None:
        return None
    sym, builder = symbol_for(overload), current_builder()
    with builder.nested() as emitted:
        values = proxies_in(sym.decompose(args, {k: v for k, v in kwargs.items() if k not in places}))
        if [(x.shape, x.device) for x in values] != [(x.shape, x.device) for _, x in targets]:
            return None
        values = [
            lang.with_strides(lang.convert(value, target.dtype), target.strides)
            for value, (place, target) in zip(values, targets)
            if wanted is None or place in wanted
        ]
    builder.bound_symbols += emitted
    return values


@functools.cache
def on_copies(op: Any, places: tuple[Place, ...]) -> Symbol:
    """A symbol that runs `op` on copies of the arguments at `places`, and gives (result, those copies)."""

    def private(tensor: torch.Tensor) -> torch.Tensor:
        dense = layout.is_dense(tensor.shape, tensor.stride())
        return tensor.clone() if dense else prims.run_copy(tensor, tensor.stride())

    def run(*args: Any, **kwargs: Any) -> Any:
        copies = {at: map_leaves(torch.Tensor, private, argument_at(args, kwargs, at)) for at in places}
        args = tuple(copies.get(place, arg) for place, arg in enumerate(args))
        result = op(*args, **{key: copies.get(key, arg) for key, arg in kwargs.items()})
        return result, tuple(copies.values())

    original = symbol_for(op)
    module = "on_copies" if op.namespace == "aten" else f"on_copies.{op.namespace}"
    return Symbol(original.name, run, module=module, effects=original.effects | Effect.RAISES)


def call_out_of_place(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Proxy:
    """The new value of the first argument of the in-place operator `op`."""
    if values := decompose_write(op, args, kwargs):
        return values[0]
    output = (None, map_proxies(Proxy.twin, (args[0],)))
    return on_copies(op, (0,)).emit(args, kwargs, output)[1][0]
