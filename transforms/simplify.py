"""Common-subexpression elimination and exact algebraic rewrites, in one sweep over primitives.

A value keeps its proxy or takes an earlier one's, so what the grad transform knows about it stays true.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from tracecomp.ir import BoundSymbol, Kind, Proxy, Symbol, Trace, layout
from tracecomp.ops import boundary, prims
from tracecomp.ops.dtypes import HALVES
from tracecomp.transforms.dce import live_part
from tracecomp.transforms.flatten import to_primitives

Producers = dict[Proxy, BoundSymbol]


class Rewrite(NamedTuple):
    """`outer(inner(x, ...), ...)` is `result(x, inner's other arguments, outer's other arguments)`.

    That is a value, or new arguments for `outer`, or None where the row does not apply. With no `inner`, `x`
    is simply the first argument.
    """

    outer: Symbol
    inner: Symbol | None
    result: Callable[..., Any]


def _permuted_twice(x: Proxy, first: tuple[int, ...], second: tuple[int, ...]) -> Any:
    dims = tuple(first[dim] for dim in second)
    return x if dims == tuple(range(len(dims))) else (x, dims)


def _converted_back(x: Proxy, there: torch.dtype, back: torch.dtype) -> Proxy | None:
    holds_exactly = torch.float64 if back is torch.float32 else torch.float32 if back in HALVES else None
    return x if back is x.dtype and (back is torch.bool or there is holds_exactly) else None


def _is_one(value: Any) -> bool:
    return not isinstance(value, Proxy) and value == 1


REWRITES = [
    Rewrite(prims.alias, None, lambda x: x),
    Rewrite(boundary.new_leaf, None, lambda x: x),  # Torch runs those that a gradient can still reach.
    Rewrite(prims.reshape, prims.reshape, lambda x, _, to: x if layout.same_shape(x.shape, to) else (x, to)),
    Rewrite(prims.permute, prims.permute, _permuted_twice),
    Rewrite(prims.convert, prims.convert, _converted_back),
    Rewrite(prims.copy, prims.copy, lambda x, _, strides: (x, strides)),
    Rewrite(prims.copy, None, lambda x, _: x),
    Rewrite(prims.mul, None, lambda a, b: a if _is_one(b) else b if _is_one(a) else None),
    Rewrite(prims.div, None, lambda a, b: a if _is_one(b) else None),
    Rewrite(prims.stop_gradient, prims.with_history, lambda x, _: (x,)),
]
_ROWS = {row.outer: [other for other in REWRITES if other.outer is row.outer] for row in REWRITES}


def _rewritten(bsym: BoundSymbol, producers: Producers) -> Any:
    """The result of the first row that applies. A value has to have the layout of the one it replaces."""
    for row in _ROWS.get(bsym.sym, ()):
        args = bsym.args
        if row.inner is not None:
            inner = producers.get(args[0])
            if inner is None or inner.sym is not row.inner:
                continue
            args = (*inner.args, *args[1:])
        result = row.result(*args)
        if type(result) is tuple or (result is not None and _interchangeable(bsym.output, result)):
            return result
    return None


def _constant(value: Any, producers: Producers) -> Any:
    """The number that fills `value`, if one does."""
    bsym = producers.get(value) if isinstance(value, Proxy) else None
    while bsym is not None and bsym.sym in (prims.expand, prims.reshape):
        bsym = producers.get(bsym.args[0])
    return bsym.args[1] if bsym and bsym.sym is prims.full and value.dtype not in HALVES else value


def _fold_constant_operand(bsym: BoundSymbol, producers: Producers) -> BoundSymbol:
    source = producers.get(bsym.args[0]) if bsym.sym in (prims.from_host, prims.transfer) else None
    if source is not None and source.sym.kind is Kind.FACTORY:  # It can as well be made where it is needed.
        return bsym.replace(sym=source.sym, args=(*source.args[:-1], bsym.args[1]))
    if bsym.sym.kind is not Kind.POINTWISE or len(bsym.inputs) < 2 or len(bsym.args) != 2:
        return bsym
    left, right = (_constant(arg, producers) for arg in bsym.args)
    return bsym if isinstance(left, Proxy) == isinstance(right, Proxy) else bsym.replace(args=(left, right))


def _key(value: Any) -> Any:
    kind = type(value)
    if kind is Proxy:
        return value.name
    if kind is int:
        return value
    if isinstance(value, (tuple, list)):
        return tuple(map(_key, value))
    return (kind, id(value) if isinstance(value, torch.Tensor) else repr(value))


def _interchangeable(old: Proxy, new: Proxy) -> bool:
    return layout.same_shape(old.shape, new.shape) and layout.same_layout(old.shape, old.strides, new.strides)


class Simplifier:
    """Remembers what it has seen, so that a backward shares values with its forward."""

    def __init__(self) -> None:
        self.replacements: dict[Proxy, Proxy] = {}
        self.producers: Producers = {}
        self._seen: dict[Any, BoundSymbol] = {}

    def run(self, bsyms: Iterable[BoundSymbol]) -> list[BoundSymbol]:
        kept = []
        for original in to_primitives(bsyms):
            if bsym := self._simplified(original.substitute(self.replacements)):
                self.producers.update(dict.fromkeys(bsym.outputs, bsym))
                kept.append(bsym)
        return kept

    def restore_names(self, outputs: Sequence[Proxy]) -> list[BoundSymbol]:
        """Defines again those of `outputs` that were replaced, since other traces know them by name."""
        renamed = [proxy for proxy in dict.fromkeys(outputs) if proxy in self.replacements]
        return [BoundSymbol(prims.alias, (self.replacements[proxy],), {}, proxy) for proxy in renamed]

    def _simplified(self, bsym: BoundSymbol) -> BoundSymbol | None:
        bsym = _fold_constant_operand(bsym, self.producers)
        while type(better := _rewritten(bsym, self.producers)) is tuple:
            bsym = bsym.replace(args=better)
        if better is not None:
            self.replacements[bsym.output] = better
            return None
        if bsym.effects and bsym.sym is not prims.require:
            return bsym
        strides = tuple(proxy.strides for proxy in bsym.outputs)
        key = (bsym.sym, _key(bsym.args), _key(tuple(bsym.kwargs.items())), strides)
        earlier = self._seen.setdefault(key, bsym)
        if earlier is bsym or bsym.all_output is not None or earlier.all_output is not None:
            return bsym
        self.replacements.update(zip(bsym.outputs, earlier.outputs))
        return None


def simplify(trace: Trace, simplifier: Simplifier | None = None) -> Trace:
    simplifier = simplifier or Simplifier()
    bsyms = simplifier.run(trace.bound_symbols) + simplifier.restore_names(trace.outputs)
    return trace.replace(name="simplify", bound_symbols=live_part(bsyms, trace.outputs))
