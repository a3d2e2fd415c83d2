"""Faster ways to make the library calls that are left once every executor has claimed its part."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracecomp.executors.cpu import buffers, masks
from tracecomp.executors.torch_executor import RESTRIDE
from tracecomp.ir import BoundSymbol, Proxy, Shape, Symbol, Trace, Uses, layout
from tracecomp.ops import indexing, linalg, prims
from tracecomp.ops.random import bernoulli_mask
from tracecomp.transforms.ownership import Bases


def _product(multiply: Callable[..., Tensor], *operands: Tensor, **scales: Any) -> Tensor:
    a, b = operands[-2:]
    # `data` drops the version count that writing leaves.
    return multiply(*operands, **scales, out=buffers.empty((*a.shape[:-1], b.shape[-1]), a.dtype)).data


def _full(shape: Shape, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return buffers.empty(shape, dtype).fill_(value).data


def _variant(sym: Symbol, fn: Callable[..., Any], module: str) -> Symbol:
    return Symbol(sym.name, fn, sym.meta, module, sym.kind, sym.effects, exact_strides=sym.exact_strides)


_PRODUCTS = (linalg.mm, linalg.bmm, linalg.addmm, linalg.baddbmm)
_POOLED = {prims.full: _variant(prims.full, _full, "pooled")}
_POOLED |= {sym: _variant(sym, functools.partial(_product, sym.fn), "pooled") for sym in _PRODUCTS}
_DRAW_MASK = _variant(bernoulli_mask, masks.draw_mask, "vectorized")
_INDEX_ADD = _variant(indexing.index_add, lambda a, *rest: a.index_add_(*rest).data, "in_place")
_MAKE_NEW_MEMORY = (*_POOLED, indexing.index_add)


class _Lifetimes:
    """Knows which values nothing else can see any more."""

    def __init__(self, trace: Trace, is_own_kernel: Callable[[Symbol], bool]) -> None:
        self.base = Bases(trace.bound_symbols)
        self.steps = [*trace.bound_symbols, None]
        self.uses = Uses(trace.bound_symbols, trace.outputs, lambda proxies: map(self.base, proxies))
        self.new: set[Proxy] = set()
        for bsym in trace.bound_symbols:
            renames = bsym.sym is RESTRIDE and bsym.args[0] in self.new
            if renames or bsym.sym in _MAKE_NEW_MEMORY or is_own_kernel(bsym.sym):
                self.new.update(bsym.outputs)
            elif not bsym.sym.aliases and bsym.sym.meta is None:  # An unknown callee may keep its operands.
                self.new.difference_update(bsym.inputs, map(self.base, bsym.inputs))

    def can_overwrite_first_operand(self, bsym: BoundSymbol) -> bool:
        target, *others = bsym.inputs
        memory = self.base(target)
        dies = self.steps[self.uses.last(memory)] is bsym and all(self.base(p) is not memory for p in others)
        fits = layout.same_layout(target.shape, target.strides, bsym.output.strides)
        return target in self.new and memory in self.new and dies and fits


def tune_library_calls(trace: Trace, is_own_kernel: Callable[[Symbol], bool]) -> Trace:
    lifetimes = functools.cache(lambda: _Lifetimes(trace, is_own_kernel))

    def faster(bsym: BoundSymbol) -> Symbol | None:
        if not isinstance(bsym.output, Proxy) or bsym.output.device.type != "cpu":
            return None
        if bsym.sym in _POOLED and bsym.output.nbytes >= buffers.POOLED_BYTES:
            return _POOLED[bsym.sym]
        if bsym.sym is bernoulli_mask and bsym.output.nbytes >= masks.LEAST_ELEMENTS:
            masks.start_build()
            return _DRAW_MASK
        if bsym.sym is indexing.index_add and lifetimes().can_overwrite_first_operand(bsym):
            return _INDEX_ADD
        return None

    chosen = {bsym: bsym.replace(sym=sym) for bsym in trace.bound_symbols if (sym := faster(bsym))}
    return trace.replace(bound_symbols=[chosen.get(b, b) for b in trace.bound_symbols]) if chosen else trace
