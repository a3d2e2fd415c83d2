"""Finds the groups of primitives that nvFuser has one operator for."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tracecomp.ir import BoundSymbol, Proxy, Symbol
from tracecomp.ops import prims

Producers = Mapping[Proxy, BoundSymbol]


class Variance(NamedTuple):
    operand: Proxy
    dims: tuple[int, ...]
    correction: int


def _arguments(sym: Symbol, value: Any, producers: Producers) -> tuple[Any, ...]:
    """What `sym` made `value` from, or nothing if something else made it."""
    bsym = producers.get(value) if isinstance(value, Proxy) else None
    return bsym.args if bsym is not None and bsym.sym is sym else ()


def _average(value: Any, producers: Producers) -> tuple[Proxy, tuple[int, ...], float] | None:
    """`(terms, dims, correction)`, if `value` is `sum(terms, dims) / (count - correction)`."""
    quotient = _arguments(prims.div, value, producers)
    if not quotient or isinstance(quotient[1], Proxy):
        return None
    total = _arguments(prims.sum, quotient[0], producers)
    if not total:
        return None
    terms, dims = total
    return terms, dims, math.prod(terms.shape[dim] for dim in dims) - quotient[1]


def variance(value: Proxy, producers: Producers) -> Variance | None:
    """Matches the average of the squares of `operand - mean(operand)`."""
    outer = _average(value, producers)
    if outer is None or outer[2] not in (0, 1):
        return None
    squares, dims, correction = outer
    factors = _arguments(prims.mul, squares, producers)
    difference = factors and factors[0] is factors[1] and _arguments(prims.sub, factors[0], producers)
    spread_mean = difference and _arguments(prims.expand, difference[1], producers)
    if not difference or not spread_mean:
        return None
    inner = _average(spread_mean[0], producers)
    if inner is None or inner[0] is not difference[0] or inner[1:] != (dims, 0):
        return None
    return Variance(inner[0], dims, int(correction))
