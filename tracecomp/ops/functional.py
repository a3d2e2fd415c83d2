"""Out-of-place forms of operators that write to their arguments."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tracecomp import torch_internals
from tracecomp.ir import Effect, Proxy, Symbol, current_builder, layout, map_proxies, proxies_in
from tracecomp.ir.proxy import map_leaves
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import AtenSymbol, symbol_for

Place = int | str  # of an argument: its position or its keyword


def argument_at(args: Sequence[Any], kwargs: dict[str, Any], place: Place) -> Any:
    if isinstance(place, str):
        return kwargs.get(place)
    return args[place] if place < len(args) else None


def decompose_write(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Proxy] | None:
    """New values for the arguments that `op` writes to and returns, if a composite can give them."""
    places = torch_internals.written_arguments(op)
    targets = proxies_in([argument_at(args, kwargs, place) for place in places])
    # A composite registered for the in-place overload itself returns the new value and writes nothing.
    sym: AtenSymbol | None = symbol_for(op)
    if sym is not None and sym.decomposition is None:
        twin = torch_internals.out_of_place_overload(op)
        sym = twin and symbol_for(twin)
    if sym is None:
        return None
    builder = current_builder()
    with builder.nested() as emitted:
        values = proxies_in(sym.decompose(args, {k: v for k, v in kwargs.items() if k not in places}))
        if [value.shape for value in values] != [target.shape for target in targets]:
            return None
        values = [
            lang.with_strides(lang.convert(value, target.dtype), target.strides)
            for value, target in zip(values, targets)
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
        copies = {
            place: map_leaves(torch.Tensor, private, argument_at(args, kwargs, place)) for place in places
        }
        args = tuple(copies.get(place, arg) for place, arg in enumerate(args))
        result = op(*args, **{key: copies.get(key, arg) for key, arg in kwargs.items()})
        return result, tuple(copies.values())

    original = symbol_for(op)
    return Symbol(original.name, run, module="on_copies", effects=original.effects | Effect.RAISES)


def call_out_of_place(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Proxy:
    """The new value of the first argument of the in-place operator `op`."""
    if values := decompose_write(op, args, kwargs):
        return values[0]
    output = (None, map_proxies(lambda proxy: proxy.like(strides=proxy.strides), (args[0],)))
    return on_copies(op, (0,)).emit(args, kwargs, output)[1][0]
