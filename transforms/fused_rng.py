"""`rng="fused"`: dropout's masks become pure functions of keys, which one small draw provides for the call.

A kernel then computes a mask where it needs it, and backward saves the keys in place of the mask.
"""

import collections
import math

import torch

from tracecomp.ir import BoundSymbol, Effect, Proxy, Symbol, Trace, layout
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import aten, symbol_for
from tracecomp.ops.dtypes import STORED
from tracecomp.ops.functional import on_copies
from tracecomp.ops.random import dropped
from tracecomp.transforms.dce import dce
from tracecomp.transforms.flatten import flatten, is_claimed


def _keys_shape(count: int, device: torch.device) -> Proxy:
    return Proxy((count, 2), torch.int32, device)


@Symbol.running(_keys_shape, effects=Effect.RANDOM, exact_strides=True)
def random_keys(count: int, device: torch.device) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, (count, 2), dtype=torch.int32, device=device)


# Dropout comes down to `bernoulli_` on the CPU. On a GPU it is one operator, unless it works in place or on
# whole channels.
_BERNOULLI = symbol_for(aten.bernoulli_.float)
_OPAQUE_BERNOULLI = on_copies(aten.bernoulli_.float, (0,))
_DROPOUT = symbol_for(aten.native_dropout.default)


def _is_draw(bsym: BoundSymbol) -> bool:
    if bsym.sym not in (_BERNOULLI, _OPAQUE_BERNOULLI, _DROPOUT) or not bsym.args[0].numel():
        return False
    a = bsym.args[0]
    if bsym.sym is _DROPOUT:
        return a.dtype in STORED and a.dtype.is_floating_point and bsym.args[2] is not False
    return a.dtype in STORED and not a.requires_grad and bsym.kwargs.get("generator") is None


def _holds_draw(bsym: BoundSymbol) -> bool:
    """Whether it is a call that can be opened, with a draw somewhere inside."""
    if Effect.RANDOM not in bsym.effects or is_claimed(bsym) or bsym.sym.has_gradient_rule:
        return False
    return any(_is_draw(step) or _holds_draw(step) for step in bsym.subsymbols)


def _mask(like: Proxy, keep: float, keys: Proxy) -> Proxy:
    """True with probability `keep`. Elements are counted in the order of `like`'s memory."""
    order = layout.memory_order(like.shape, like.strides)
    counter = prims.iota(like.numel(), like.device)
    first, second = (lang.expand(lang.narrow(keys, 0, place, 1), counter.shape) for place in (0, 1))
    if like.numel() > 2**32:
        second = second ^ lang.convert(lang.shift_right(counter, 32), torch.int32)
    bits = prims.random_bits(lang.convert(counter, torch.int32), first, second)
    mask = (bits & 2**31 - 1) <= math.ceil(keep * 2**31) - 1
    mask = lang.reshape(mask, [like.shape[dim] for dim in order])
    return lang.permute(mask, map(order.index, range(like.ndim)))


def fuse_random_draws(trace: Trace) -> Trace:
    bsyms = flatten(trace.bound_symbols, keep_whole=lambda bsym: not _holds_draw(bsym))
    counts = collections.Counter(bsym.args[0].device for bsym in bsyms if _is_draw(bsym))
    if not counts:
        return trace
    with trace.builder() as builder:
        tables = {device: random_keys(count, device) for device, count in counts.items()}

    def replace(bsym: BoundSymbol) -> object:
        if not _is_draw(bsym):
            return None
        a, probability = bsym.args[0], bsym.args[1] if len(bsym.args) > 1 else 0.5
        counts[a.device] -= 1
        keys = lang.reshape(lang.narrow(tables[a.device], 0, counts[a.device], 1), (2,))
        if bsym.sym is _DROPOUT:
            mask = _mask(a, 1 - probability, keys)
            return dropped(a, mask, probability), mask
        drawn = lang.convert(_mask(a, probability, keys), a.dtype)
        return drawn if bsym.sym is _BERNOULLI else (None, (drawn,))

    return dce(trace.replace(bound_symbols=[*builder.bound_symbols, *bsyms]).rewrite(replace))
