"""Common-subexpression elimination and exact algebraic rewrites, in one sweep over primitives.

A value keeps its proxy or takes an earlier one's, so what the grad transform knows about it stays true.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tracecomp.ir import BoundSymbol, Kind, Proxy, Symbol, Trace, layout
from tracecomp.ops import prims
from tracecomp.ops.dtypes import HALVES
from tracecomp.transforms.dce import live_part
from tracecomp.transforms.flatten import to_primitives

Producers = dict[Proxy, BoundSymbol]
Rule = Callable[[BoundSymbol, Producers], "Proxy | BoundSymbol | None"]


def _made_by(sym: Symbol, value: Any, producers: Producers) -> BoundSymbol | None:
    bsym = producers.get(value) if isinstance(value, Proxy) else None
    return bsym if bsym is not None and bsym.sym is sym else None


def _operand(bsym: BoundSymbol, producers: Producers) -> Proxy:
    return bsym.args[0]


def _reshape(bsym: BoundSymbol, producers: Producers) -> Proxy | BoundSymbol | None:
    inner = _made_by(prims.reshape, bsym.args[0], producers)
    if inner is None:
        return None
    source, shape = inner.args[0], bsym.args[1]
    return source if layout.same_shape(source.shape, shape) else bsym.replace(args=(source, shape))


def _permute(bsym: BoundSymbol, producers: Producers) -> Proxy | BoundSymbol | None:
    inner = _made_by(prims.permute, bsym.args[0], producers)
    if inner is None:
        return None
    source, dims = inner.args[0], tuple(inner.args[1][dim] for dim in bsym.args[1])
    return source if dims == tuple(range(len(dims))) else bsym.replace(args=(source, dims))


def _convert(bsym: BoundSymbol, producers: Producers) -> Proxy | None:
    """There and back again, where the way there loses nothing."""
    inner = _made_by(prims.convert, bsym.args[0], producers)
    if inner is None or inner.args[0].dtype is not bsym.args[1]:
        return None
    narrow, wide = inner.args[0].dtype, inner.args[1]
    lossless = (
        wide is torch.float64 if narrow is torch.float32 else narrow in HALVES and wide is torch.float32
    )
    return inner.args[0] if lossless or narrow is torch.bool else None


def _copy(bsym: BoundSymbol, producers: Producers) -> Proxy | BoundSymbol:
    source = bsym.args[0]
    inner = _made_by(prims.copy, source, producers)
    return source if inner is None else bsym.replace(args=(inner.args[0], bsym.args[1]))


def _times_one(bsym: BoundSymbol, producers: Producers) -> Proxy | None:
    left, right = bsym.args
    if bsym.sym is prims.mul and isinstance(right, Proxy):
        left, right = right, left
    return left if not isinstance(right, Proxy) and right == 1 else None


def _stop_gradient(bsym: BoundSymbol, producers: Producers) -> BoundSymbol | None:
    inner = _made_by(prims.with_history, bsym.args[0], producers)
    return inner and bsym.replace(args=inner.args[:1])


_RULES: dict[Symbol, Rule] = {
    prims.alias: _operand,
    prims.reshape: _reshape,
    prims.permute: _permute,
    prims.convert: _convert,
    prims.copy: _copy,
    prims.mul: _times_one,
    prims.div: _times_one,
    prims.stop_gradient: _stop_gradient,
}


def _constant(value: Any, producers: Producers) -> Any:
    """The number that fills `value`, if one does."""
    bsym = producers.get(value) if isinstance(value, Proxy) else None
    while bsym is not None and bsym.sym in (prims.expand, prims.reshape):
        bsym = producers.get(bsym.args[0])
    filled = bsym is not None and bsym.sym is prims.full and value.dtype not in HALVES
    return bsym.args[1] if bsym is not None and filled else value


def _fold_constant_operand(bsym: BoundSymbol, producers: Producers) -> BoundSymbol:
    if bsym.sym.kind is not Kind.POINTWISE or len(bsym.inputs) < 2 or len(bsym.args) != 2:
        return bsym
    left, right = (_constant(arg, producers) for arg in bsym.args)
    if isinstance(left, Proxy) == isinstance(right, Proxy):
        return bsym
    return bsym.replace(args=(left, right))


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
        while (rule := _RULES.get(bsym.sym)) and (better := rule(bsym, self.producers)) is not None:
            if isinstance(better, BoundSymbol):
                bsym = better
            elif _interchangeable(bsym.output, better):
                self.replacements[bsym.output] = better
                return None
            else:
                break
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
